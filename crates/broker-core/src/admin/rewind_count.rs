//! Counting what a rewind would send, outside the broker's lock.

use std::ops::{ControlFlow, Range};

use segment_store::Offset;

use super::detour::reach_of_rewind;
use super::{Admin, BacklogOf};
use crate::dispatch::{QueueError, rewind};
use crate::history::Coverage;
use crate::log::{Persistence, Result, Selection};
use crate::position::Position;

/// A count of a rewind's messages, from [`Admin::count_rewind`].
#[derive(Debug)]
pub struct RewindCount {
    selection: Selection,
    unread: Range<Offset>,
    messages: u64,
    coverage: Coverage,
}

impl Admin<'_> {
    /// Begins to count the durable messages that [`rewind`](Self::rewind) would take from the
    /// histories now, with those that the backlog has too. It changes nothing.
    pub fn count_rewind(
        &mut self,
        of: BacklogOf<'_>,
        position: Position,
    ) -> Result<RewindCount, QueueError> {
        let (topics, end) = match of {
            BacklogOf::Dispatcher(name, _) => {
                let found = self.state.dispatching.dispatchers.find(name);
                let definition = &found.ok_or(QueueError::UnknownDispatcher)?.definition;
                (Some(rewind::topics_of(definition)), Offset::MAX)
            }
            _ => {
                let id = self.readers_of(of)?[0];
                reach_of_rewind(self.state, id)
            }
        };
        let cx = &self.state.cx;
        let (replay, coverage) =
            cx.plan_replay(topics.as_ref(), position, end.min(cx.journal.durable()));
        if coverage == Coverage::Nothing {
            return Err(QueueError::NoHistory);
        }
        let selection = cx.histories.select(topics, replay.since..Selection::ALL_TIMES.end);
        Ok(RewindCount { selection, unread: replay.range, messages: 0, coverage })
    }
}

impl RewindCount {
    /// Counts a bounded amount more, which may wait for the disk.
    pub fn step(&mut self, persistence: &dyn Persistence) -> Result<()> {
        // The reader reports the damage that it meets.
        let (unread, damage) = (self.unread.clone(), &mut Vec::new());
        self.unread.start = self.selection.scan(persistence, unread, damage, |_| {
            self.messages += 1;
            ControlFlow::Continue(())
        })?;
        Ok(())
    }

    /// Whether every message has been counted.
    pub fn is_done(&self) -> bool {
        self.unread.is_empty()
    }

    /// How many have been counted so far.
    pub fn messages(&self) -> u64 {
        self.messages
    }

    /// How much of the rewind the histories have.
    pub fn coverage(&self) -> Coverage {
        self.coverage
    }
}
