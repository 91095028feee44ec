//! Questions to the store. None of them locks or writes, so none can hold up a start.

mod cluster;
mod directory;
mod events;
mod executions;
mod history;
mod overview;
mod paging;
mod runs;
mod schedules;
mod search;
mod sessions;
mod slot;
mod wanted;

use parking_lot::Mutex;

pub use self::cluster::{Cluster, Node, Totals};
pub(crate) use self::directory::Directory;
pub use self::directory::ScheduleSort;
pub use self::events::{TraceEntry, WaitingEvent};
pub use self::executions::{ExecutionSearch, ExecutionSort};
pub use self::history::{AuditEntry, RunFilter};
pub use self::overview::{Load, OVERDUE_AFTER, Sample, Trouble, Troubles};
pub use self::paging::{Page, Scope};
pub use self::schedules::StoredSchedule;
pub use self::search::{ListedSchedule, ScheduleFilter, ScheduleStatus};
pub use self::slot::SlotRecords;
pub use self::wanted::{Hits, Slice, Wanted};
use crate::catalog::Catalog;
use crate::sql::Sql;

pub struct Reader<'a> {
    pub(crate) sql: &'a mut Sql,
    pub(crate) catalog: &'a Catalog,
    pub(crate) directory: &'a Mutex<Directory>,
}

impl Reader<'_> {
    /// For reading through [`crate::tables`].
    pub fn sql(&mut self) -> &mut Sql {
        self.sql
    }
}
