//! `downbeat preview`: when a schedule would run, without a server.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use downbeat_core::Time;
use downbeat_core::calendar::Calendar;
use downbeat_core::cron::{Cron, DstMark, Gap, Repeat};
use downbeat_core::definition::Definition;
use downbeat_core::schedule::Schedule;
use downbeat_core::timetable::{PreviewedSlot, Timetable};
use downbeat_core::zone::Zone;
use serde::Serialize;
use serde_json::json;

use super::arguments::{now, time_or_age};
use super::exit::report_notes;
use crate::files;
use crate::terminal::{self, FAINT, Line, NOTABLE, STRONG, Table, words};

#[derive(Debug, clap::Args)]
pub struct Preview {
    /// Files and folders, with any calendars that they exclude; - is standard input
    #[arg(value_name = "FILE", required_unless_present = "cron", conflicts_with_all = ["cron", "zone", "gap", "repeat"])]
    paths: Vec<PathBuf>,
    /// Five fields as in Unix, six with seconds first, or a macro such as @daily
    #[arg(long, value_name = "EXPR", value_parser = Cron::parse)]
    cron: Option<Cron>,
    /// The zone of --cron, such as Europe/Berlin [default: UTC]
    #[arg(long, value_parser = Zone::parse)]
    zone: Option<Zone>,
    /// For --cron, a time that the clocks jump over: skip or run [default: skip]
    #[arg(long)]
    gap: Option<Gap>,
    /// For --cron, a time that the clocks show twice: once or twice [default: once]
    #[arg(long)]
    repeat: Option<Repeat>,
    /// Show slots after this time
    #[arg(long, value_name = "TIME", default_value = "now", value_parser = time_or_age)]
    from: Time,
    /// How many slots
    #[arg(long, short = 'n', value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    count: u32,
}

#[derive(Serialize)]
struct Previewed {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    description: String,
    /// When runs start.
    times: Vec<Time>,
    slots: Vec<LocalSlot>,
}

/// A slot as the clocks of its own zone show it.
#[derive(Serialize)]
pub struct LocalSlot {
    #[serde(flatten)]
    slot: PreviewedSlot,
    local: String,
    zone: String,
    #[serde(skip)]
    weekday: String,
    dst: Option<DstMark>,
}

impl Preview {
    pub fn run(self, json: bool) -> Result<()> {
        let previews = match &self.cron {
            Some(cron) => vec![Previewed { name: None, ..self.of(&self.schedule_of(cron)?, &[]) }],
            None => self.of_files()?,
        };
        match &previews[..] {
            [one] if json => terminal::print_json(one),
            several if json => terminal::print_json(&json!({"items": several})),
            _ => previews.iter().enumerate().for_each(|(index, preview)| preview.print(index)),
        }
        Ok(())
    }

    fn schedule_of(&self, cron: &Cron) -> Result<Schedule> {
        cron.caution().into_iter().for_each(terminal::warn);
        let definition = json!({
            "name": "preview",
            "cronExpression": cron.text(),
            "zoneId": self.zone.as_ref().map_or("UTC", Zone::name),
            "startWorkflowRequest": {"name": "preview"},
            "downbeat": {"dst": {"gap": self.gap.unwrap_or_default(), "repeat": self.repeat.unwrap_or_default()}},
        });
        Ok(Definition::from_value(definition)?.schedule)
    }

    fn of_files(&self) -> Result<Vec<Previewed>> {
        let files = files::read(&self.paths)?;
        report_notes(&files.passed_over, files.warnings());
        let (definitions, calendars) = (&files.parsed.definitions, &files.parsed.calendars);
        ensure!(!definitions.is_empty(), "there is no schedule to preview");
        for Schedule { name, policies, .. } in definitions.iter().map(|definition| &definition.schedule) {
            for absent in policies.exclude.iter().filter(|wanted| calendars.iter().all(|given| given.name != **wanted))
            {
                terminal::warn(format!("{name:?} excludes the calendar {absent:?}; add its file to see what it skips"));
            }
        }
        Ok(definitions.iter().map(|definition| self.of(&definition.schedule, calendars)).collect())
    }

    /// As if it were saved at `from`, which is what `every` counts from.
    fn of(&self, schedule: &Schedule, calendars: &[Calendar]) -> Previewed {
        let slots = Timetable { schedule, anchor: self.from }.preview(self.from, self.count as usize, calendars);
        Previewed {
            name: Some(schedule.name.to_string()),
            description: schedule.describe_trigger() + if schedule.paused { ", once it is resumed" } else { "" },
            times: slots.iter().filter_map(|slot| slot.starts_at).collect(),
            slots: slots.into_iter().map(|slot| LocalSlot::new(schedule, slot)).collect(),
        }
    }
}

impl Previewed {
    fn print(&self, index: usize) {
        terminal::separate(index);
        let name = self.name.as_ref().map(|name| Line::styled(STRONG, name) + " runs ");
        terminal::print(name.unwrap_or("Runs ".into()) + &self.description);
        if self.slots.is_empty() {
            terminal::print(Line::styled(FAINT, "It has no slot that can be known in advance."));
        }
        print_slots(&self.slots);
    }
}

impl LocalSlot {
    pub fn new(schedule: &Schedule, slot: PreviewedSlot) -> LocalSlot {
        let (zone, dst) = schedule.clock_of(slot.slot);
        let weekday = zone.local(slot.slot).strftime("%a").to_string();
        LocalSlot { local: zone.show(slot.slot), zone: zone.to_string(), weekday, dst, slot }
    }
}

pub fn print_slots(slots: &[LocalSlot]) {
    let (mut table, now) = (Table::default(), now());
    let has_local_time = slots.iter().any(|slot| !slot.local.ends_with("+00:00"));
    let has_several_zones = slots.iter().any(|slot| slot.zone != slots[0].zone);
    for LocalSlot { slot: PreviewedSlot { slot, starts_at, skipped }, local, zone, weekday, dst } in slots {
        let jitter = starts_at.filter(|start| start != slot).map(|start| words::length(start.since(*slot)));
        let notes = [
            skipped.as_ref().map(|reason| format!("skipped: {reason}")),
            dst.filter(|_| skipped.is_none()).map(|mark| format!("DST: {mark}")),
            jitter.map(|delay| format!("starts {delay} later, by jitter")),
        ];
        let cells = [
            Some(Line::from(weekday)),
            has_local_time.then(|| local.into()),
            has_several_zones.then(|| zone.into()),
            Some(slot.to_string().into()),
            Some(Line::styled(FAINT, words::relative(*slot, now))),
            Some(Line::styled(NOTABLE, notes.into_iter().flatten().collect::<Vec<_>>().join("; "))),
        ];
        table.row(cells.into_iter().flatten());
    }
    table.print();
}
