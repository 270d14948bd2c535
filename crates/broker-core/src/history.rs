//! Histories: readers that nobody reads on, and whose checkpoints follow the clock or a size.
//!
//! A history is a queue of the log. Its messages are stored once, with their time and publisher,
//! however many other queues they are in. Each is also in a queue for its topic, which makes one
//! topic quick to read and costs no memory. Replays and queries start behind a history's end.
//!
//! Only snapshots record that messages have been given up. After a crash they are given up again.

mod coverage;
mod limits;

use std::ops::Range;

use mqtt_codec::{Filter, FilterBuf};
use segment_store::{Offset, Pins, QueueId};

pub use self::coverage::Coverage;
pub(crate) use self::coverage::Unpinned;
use self::limits::Freeing;
use crate::ids::private_queue;
use crate::log::{Journal, RECORD_OVERHEAD_BYTES, Record, Selection, Slice, StoredHistory, Topics};
use crate::settings::History;
use crate::time::{Mark, Timestamp, millis};

/// A slice ends at this share of its history's size, or of the time that it keeps. So a history
/// has a few hundred slices, or a few thousand while it first grows, however many messages it has.
const SLICES_PER_HISTORY: u64 = 128;

const MIN_SLICE_BYTES: u64 = 1 << 10;

/// What a store adds to a message of a history: its frame, and the index rows of two queues.
const OVERHEAD_BYTES: u64 = RECORD_OVERHEAD_BYTES + 24;

#[derive(Debug)]
pub(crate) struct Kept {
    pub(crate) stored: StoredHistory,
    /// The sum of its slices' bytes.
    pub(crate) bytes: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Histories {
    /// Those in the settings, in that order, and then those that have left it and are not empty.
    list: Vec<Kept>,
    freeing: Freeing,
    pub(crate) unpinned: Unpinned,
}

impl Histories {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Kept> + Clone {
        self.list.iter()
    }

    pub(crate) fn restore(&mut self, stored: Vec<StoredHistory>) {
        let restore = |stored: StoredHistory| Kept {
            bytes: stored.slices.iter().map(|slice| slice.bytes).sum(),
            stored,
        };
        self.list = stored.into_iter().map(restore).collect();
    }

    /// Follows new settings. A history passes to a table with its topics, or else to the most generous
    /// one to which it loses nothing. With no such table it stops growing, and keeps its limits.
    pub(crate) fn configure(&mut self, wanted: &[History], journal: &mut Journal, now: Timestamp) {
        let before = self.stored();
        let here = Mark { offset: journal.next_offset(), at: now };
        let mut old = std::mem::take(&mut self.list);
        let mut heirs = Vec::from_iter(wanted.iter().map(|_| None));
        let tests: [fn(&Kept, &History) -> bool; 3] = [
            |kept, new| kept.has_topics_of(new) && kept.limits() == limits(new),
            Kept::has_topics_of,
            Kept::loses_nothing_to,
        ];
        for may_inherit in tests {
            for kept in std::mem::take(&mut old) {
                let free = heirs.iter_mut().zip(wanted).filter(|(heir, _)| heir.is_none());
                let fitting = free.filter(|(_, new)| may_inherit(&kept, new));
                match fitting.rev().max_by_key(|(_, new)| limits(new)) {
                    Some((heir, _)) => *heir = Some(kept),
                    None => old.push(kept),
                }
            }
        }
        for (index, (heir, new)) in heirs.into_iter().zip(wanted).enumerate() {
            let mut kept = heir.unwrap_or_else(|| Kept::new(index, here));
            kept.set_filters(&new.filters, here);
            (kept.stored.keep_ms, kept.stored.max_bytes) = (new.keep.map(millis), new.max_bytes);
            self.list.push(kept);
        }
        old.iter_mut().for_each(|kept| kept.set_filters(&[], here));
        self.list.extend(old.into_iter().filter(|kept| kept.bytes > 0));
        if self.stored() != before {
            journal.append(&Record::Histories(self.stored()));
        }
    }

    /// Counts a message in each history whose queue its record names.
    #[inline]
    pub(crate) fn add(
        &mut self,
        names: impl Fn(QueueId) -> bool,
        Mark { offset, at }: Mark,
        record_bytes: usize,
    ) {
        let (end, bytes) = (offset.next(), record_bytes as u64 + OVERHEAD_BYTES);
        for kept in self.list.iter_mut().filter(|kept| names(kept.stored.queue)) {
            let max_bytes = MIN_SLICE_BYTES.max(kept.bytes / SLICES_PER_HISTORY);
            let max_ms = kept.stored.keep_ms.unwrap_or(u64::MAX) / SLICES_PER_HISTORY;
            match kept.stored.slices.last_mut() {
                Some(last)
                    if last.bytes < max_bytes && millis(at.since(last.first_at)) <= max_ms =>
                {
                    (last.last_at, last.end) = (at, end);
                    (last.messages, last.bytes) = (last.messages + 1, last.bytes + bytes);
                }
                _ => {
                    let slice = Slice { first_at: at, last_at: at, end, messages: 1, bytes };
                    kept.stored.slices.push(slice);
                }
            }
            kept.bytes += bytes;
        }
    }

    /// Notes that a QoS 0 message for the histories of `queues` found no room in the store.
    pub(crate) fn note_missed(&mut self, queues: &[QueueId], Mark { offset, at }: Mark) {
        for kept in self.list.iter_mut().filter(|kept| queues.contains(&kept.stored.queue)) {
            kept.stored.whole_from = Mark { offset, at: Timestamp(at.0 + 1) };
        }
    }

    /// The queue of a history that still keeps `record`, if there is one.
    #[inline]
    pub(crate) fn keeper_of(&self, record: segment_store::Record<'_>) -> Option<QueueId> {
        let reaching = self.iter().filter(|kept| kept.stored.start <= record.offset());
        reaching
            .map(|kept| kept.stored.queue)
            .find(|history| record.queues().any(|q| q == *history))
    }

    /// The histories that may have messages of `topics`, or all of them for `None`.
    fn having<'a>(&'a self, topics: Option<&'a Topics>) -> impl Iterator<Item = &'a Kept> + Clone {
        let filters = topics.filter(|topics| topics.patterns.is_empty());
        self.iter().filter(move |kept| filters.is_none_or(|topics| kept.overlaps(&topics.filters)))
    }

    pub(crate) fn select(&self, topics: Option<Topics>, times: Range<Timestamp>) -> Selection {
        let having = self.having(topics.as_ref());
        let wanted = topics.as_ref().map_or(&[][..], |topics| &topics.filters);
        let is_wanted = |had| wanted.iter().any(|filter| contains(filter.as_filter(), had));
        let takes_all = having.clone().flat_map(Kept::all_filters).all(is_wanted);
        let histories = having.map(|kept| (kept.stored.queue, kept.stored.start)).collect();
        Selection { histories, topics: topics.filter(|_| !takes_all), times, backlog: Vec::new() }
    }

    /// All that the histories have of `topics`, and all that waits in the queues of `backlog`.
    pub(crate) fn select_with(&self, topics: Option<Topics>, backlog: Vec<QueueId>) -> Selection {
        Selection { backlog, ..self.select(topics, Selection::ALL_TIMES) }
    }

    /// No history that may have `topics` has a message at or past this offset.
    pub(crate) fn end(&self, topics: Option<&Topics>) -> Offset {
        self.having(topics).map(Kept::end).max().unwrap_or_default()
    }

    /// Writes and pins every history for a snapshot, and forgets those that have ended.
    pub(crate) fn write_snapshot(&mut self, journal: &mut Journal, pins: &mut Pins) {
        if self.is_empty() {
            return;
        }
        self.list.iter().for_each(|kept| self.unpinned.note(&kept.stored));
        self.list.retain(|kept| kept.bytes > 0 || !kept.stored.filters.is_empty());
        for Kept { stored, .. } in &mut self.list {
            stored.former_filters.retain(|(_, end)| *end > stored.start);
            pins.keep_from(stored.queue, stored.start);
        }
        journal.append(&Record::Histories(self.stored()));
    }

    fn stored(&self) -> Vec<StoredHistory> {
        self.iter().map(|kept| kept.stored.clone()).collect()
    }
}

impl Kept {
    /// An empty history, the one at `index` among those that are configured `here`.
    fn new(index: usize, here: Mark) -> Self {
        let stored = StoredHistory {
            queue: private_queue("history", &format!("{}.{index}", here.offset.get())),
            filters: Vec::new(),
            former_filters: Vec::new(),
            keep_ms: None,
            max_bytes: None,
            start: here.offset,
            whole_from: here,
            slices: Vec::new(),
        };
        Self { stored, bytes: 0 }
    }

    pub(crate) fn filters(&self) -> impl Iterator<Item = &FilterBuf> {
        self.stored.filters.iter().map(|(filter, _)| filter)
    }

    /// Its present and former filters, one of which matches each of its messages.
    pub(crate) fn all_filters(&self) -> impl Iterator<Item = &FilterBuf> {
        self.filters().chain(self.stored.former_filters.iter().map(|(filter, _)| filter))
    }

    fn overlaps(&self, filters: &[FilterBuf]) -> bool {
        let meets = |had: &FilterBuf| {
            filters.iter().any(|filter| filter.as_filter().intersection(had.as_filter()).is_some())
        };
        self.all_filters().any(meets)
    }

    /// Whether `new` takes just the topics that this history does, or did before it was removed.
    fn has_topics_of(&self, new: &History) -> bool {
        let is_removed = self.filters().next().is_none();
        let had = Vec::from_iter(self.all_filters().take(if is_removed {
            usize::MAX
        } else {
            self.stored.filters.len()
        }));
        let new = Vec::from_iter(&new.filters);
        let covers = |wide: &[&FilterBuf], narrow: &[&FilterBuf]| {
            narrow.iter().all(|one| wide.iter().any(|filter| contains(filter.as_filter(), one)))
        };
        covers(&had, &new) && covers(&new, &had)
    }

    /// Whether `new` shares a topic with this history, and would keep each message as long.
    fn loses_nothing_to(&self, new: &History) -> bool {
        let ((keep_ms, max_bytes), (new_keep_ms, new_max_bytes)) = (self.limits(), limits(new));
        self.overlaps(&new.filters) && keep_ms <= new_keep_ms && max_bytes <= new_max_bytes
    }

    fn limits(&self) -> (u64, u64) {
        (self.stored.keep_ms.unwrap_or(u64::MAX), self.stored.max_bytes.unwrap_or(u64::MAX))
    }

    fn end(&self) -> Offset {
        self.stored.slices.last().map_or(self.stored.start, |last| last.end)
    }

    /// An old filter that a new one contains stays, since its topics are whole from further back.
    fn set_filters(&mut self, new: &[FilterBuf], here: Mark) {
        let old = std::mem::take(&mut self.stored.filters);
        for filter in new {
            let wider = old.iter().filter(|(had, _)| contains(had.as_filter(), filter));
            let from = wider.map(|(_, from)| *from).min().unwrap_or(here);
            self.stored.filters.push((filter.clone(), from));
        }
        for (had, from) in old.into_iter().filter(|(had, _)| !new.contains(had)) {
            match new.iter().any(|filter| contains(filter.as_filter(), &had)) {
                true => self.stored.filters.push((had, from)),
                false => self.stored.former_filters.push((had, here.offset)),
            }
        }
    }
}

/// The milliseconds and bytes that `history` keeps at most.
fn limits(history: &History) -> (u64, u64) {
    (history.keep.map_or(u64::MAX, millis), history.max_bytes.unwrap_or(u64::MAX))
}

/// Whether `wide` matches every topic that `narrow` does.
fn contains(wide: Filter<'_>, narrow: &FilterBuf) -> bool {
    let narrow = narrow.as_filter();
    let narrow = narrow.shared().map_or(narrow, |(_, inner)| inner);
    wide.intersection(narrow).is_some_and(|both| both.as_filter() == narrow)
}
