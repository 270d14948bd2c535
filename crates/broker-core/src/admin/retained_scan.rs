//! Counting or deleting the retained messages that match a filter, a page at a time.

use mqtt_codec::{FilterBuf, TopicBuf};
use segment_store::Offset;

use super::{Admin, MAX_ITEMS};
use crate::mqtt::State;
use crate::subscription::RetainedCursor;

/// A pass over the retained messages of a filter, from [`Admin::scan_retained`].
#[derive(Debug)]
pub struct RetainedScan {
    filter: FilterBuf,
    cursor: RetainedCursor,
    is_done: bool,
}

impl Admin<'_> {
    /// Begins a pass over the retained messages that `filter` matches now. With `through`, it takes
    /// only those whose [id](super::RetainedRead::id) is no higher.
    pub fn scan_retained(&self, filter: FilterBuf, through: Option<u64>) -> RetainedScan {
        let end = through.map_or(Offset::MAX, |last| Offset::new(last.saturating_add(1)));
        let as_of = end.min(self.state.cx.journal.next_offset());
        RetainedScan { filter, cursor: RetainedCursor { as_of, after: None }, is_done: false }
    }

    /// Counts the next page of a pass.
    pub fn count_retained(&self, scan: &mut RetainedScan) -> u64 {
        scan.next_page(self.state).len() as u64
    }

    /// Deletes the next page of a pass, as [`delete_retained`](Self::delete_retained) would, and
    /// returns how many messages that was.
    pub fn purge_retained(&mut self, scan: &mut RetainedScan) -> u64 {
        let page = scan.next_page(self.state);
        let State { cx, retained, .. } = &mut *self.state;
        for (topic, offset) in &page {
            retained.delete(&mut cx.journal, topic.as_topic());
            cx.note_released(*offset);
        }
        page.len() as u64
    }
}

impl RetainedScan {
    /// Whether the last page has been taken.
    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// An upper bound on the ids that it takes, below that of every later message.
    pub fn through(&self) -> u64 {
        self.cursor.as_of.get().saturating_sub(1)
    }

    fn next_page(&mut self, State { cx, retained, .. }: &State) -> Vec<(TopicBuf, Offset)> {
        if self.is_done {
            return Vec::new();
        }
        let step = retained.step(self.filter.as_filter(), &self.cursor, MAX_ITEMS, cx.clock.now());
        (self.is_done, self.cursor.after) = (step.resume_after.is_none(), step.resume_after);
        step.messages
    }
}
