//! Tasks made of tasks: lists, loops and forks.

use downbeat_core::expr::Datum;

use super::scope::{Scope, Trail};
use super::state::{Branch, Cursor, Loop};
use super::{Advance, Machine};
use crate::error::Standard;
use crate::program::{Flow, Task};
use crate::template::{Template, bounded};

impl<'a> Machine<'a> {
    /// Ends with `Continue` after the last task, or with the `Exit` or `End` that left the list.
    pub(super) fn list(&mut self, tasks: &'a [Task], cursor: &mut Cursor, trail: &Trail) -> Advance {
        while let Some(task) = tasks.get(cursor.position) {
            if cursor.current.is_none() && self.should_give_way() {
                return Ok(None);
            }
            let advance = self.task(task, &mut cursor.current, &cursor.data, trail.down(cursor.turn))?;
            let Some((output, flow)) = advance else { return Ok(None) };
            cursor.position = match flow {
                Flow::Continue | Flow::Skipped => cursor.position + 1,
                Flow::To(position) => position,
                Flow::Exit | Flow::End => return Ok(Some((output, flow))),
            };
            cursor.data = output;
            cursor.turn += 1;
        }
        Ok(Some((cursor.data.clone(), Flow::Continue)))
    }

    /// Each round's output is the next one's input.
    pub(super) fn repeat(
        &mut self,
        condition: Option<&Template>,
        body: &'a [Task],
        state: &mut Loop,
        scope: &Scope,
    ) -> Advance {
        let not_an_array =
            || Standard::Expression.error(format_args!("`for.in` gave {}, not an array", state.items.kind()));
        let items = state.items.as_array().ok_or_else(not_an_array)?;
        while let Some(item) = items.get(state.index) {
            let locals = [scope.trail.locals, &[item.clone(), state.index.into()]].concat();
            let scope = scope.with_locals(&locals);
            if !state.admitted && !self.holds(condition, &state.cursor.data, &scope)? {
                break;
            }
            state.admitted = true;
            match self.list(body, &mut state.cursor, &scope.trail.down(state.index))? {
                Some((output, Flow::Continue)) => state.cursor = Cursor::new(output),
                waiting_or_left => return Ok(waiting_or_left),
            }
            state.index += 1;
            state.admitted = false;
        }
        Ok(Some((state.cursor.data.clone(), Flow::Continue)))
    }

    /// Whatever ends the fork drops the other branches' frames, which cancels their calls.
    pub(super) fn fork(&mut self, tasks: &'a [Task], compete: bool, branches: &mut [Branch], scope: &Scope) -> Advance {
        for (position, (task, branch)) in tasks.iter().zip(branches.iter_mut()).enumerate() {
            let Branch::Running(slot) = branch else { continue };
            // Each branch has a slice of its own, so that a long one starves no other.
            let outer = self.slice;
            self.begin_slice();
            let advance = self.task(task, slot, scope.input, scope.trail.down(position));
            self.slice = outer;
            match advance {
                Ok(None) => {}
                Ok(Some((output, flow))) if flow == Flow::End || compete && flow != Flow::Skipped => {
                    return Ok(Some((output, flow)));
                }
                Ok(Some((output, _))) => *branch = Branch::Done(output),
                Err(error) if compete && !self.is_exhausted() => *branch = Branch::Failed(error),
                Err(error) => return Err(error),
            }
        }
        if branches.iter().any(|branch| matches!(branch, Branch::Running(_))) {
            return Ok(None);
        }
        let outputs = branches.iter().map(|branch| match branch {
            Branch::Failed(error) => Err(error.clone()),
            Branch::Done(output) => Ok(output.clone()),
            Branch::Running(_) => Ok(Datum::Null),
        });
        let outputs = outputs.collect::<Result<_, _>>()?;
        // A race comes this far only if every branch was skipped.
        Ok(Some((if compete { scope.input.clone() } else { bounded(outputs)? }, Flow::Continue)))
    }
}
