//! The sizes of a run of records, indexed so that measuring one reader's share takes few searches.
//!
//! A record that names several of a reader's queues is one message to it. So records are listed by
//! queue, and again by the set of queues that they name. A reader takes one queue's list whole, and
//! the lists of the sets that its other queues add. A queue's QoS 0 messages are listed apart, as
//! if in another queue, since most readers do not wait for them.

use std::ops::Range;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mqtt_codec::QoS;
use segment_store::{Offset, QueueId, Record};
use smallvec::SmallVec;

use super::Span;
use crate::log::LoggedMessage;
use crate::time::Timestamp;

/// Half of a queue: either its QoS 0 messages, or all its others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Part {
    queue: QueueId,
    is_qos0: bool,
}

#[derive(Debug, Default)]
pub(super) struct Block {
    offsets: Vec<Offset>,
    /// The records of each part, and the indices in `sets` of the sets that include the part.
    queues: HashMap<Part, (List, Vec<usize>)>,
    sets: IndexMap<SmallVec<[Part; 2]>, List, RandomState>,
}

#[derive(Debug, Default)]
struct List {
    /// Each record's offset, and the running total of bytes up to and including it.
    sums: Vec<(Offset, u64)>,
    /// The records that have not expired, and when they will.
    unexpired: Vec<(Offset, Option<Timestamp>)>,
}

/// The records of a block that name any of one reader's queues, in lists that do not overlap.
pub(super) struct Share<'a> {
    offsets: &'a [Offset],
    lists: SmallVec<[&'a List; 4]>,
}

impl Block {
    pub(super) fn len(&self) -> usize {
        self.offsets.len()
    }

    pub(super) fn push(
        &mut self,
        record: Record<'_>,
        queues: impl Iterator<Item = QueueId>,
        now: Timestamp,
    ) {
        let (offset, bytes) = (record.offset(), record.as_bytes().len() as u64);
        let message = LoggedMessage::new(record).map(|logged| logged.stored.message);
        let expires_at = message.and_then(|message| message.expires_at);
        let is_qos0 = message.is_some_and(|message| message.qos == QoS::AtMostOnce);
        let push = |list: &mut List| {
            list.sums.push((offset, list.sums.last().map_or(0, |(_, sum)| *sum) + bytes));
            list.unexpired
                .extend(expires_at.is_none_or(|at| at > now).then_some((offset, expires_at)));
        };
        let set = queues.map(|queue| Part { queue, is_qos0 }).collect();
        let known = self.sets.len();
        let entry = self.sets.entry(set);
        let index = entry.index();
        for queue in entry.key() {
            let (list, sets) = self.queues.entry(*queue).or_default();
            push(list);
            sets.extend((index == known).then_some(index));
        }
        push(entry.or_default());
        self.offsets.push(offset);
    }

    pub(super) fn share(&self, span: &Span) -> Share<'_> {
        let levels: &[bool] = if span.takes_qos0 { &[false, true] } else { &[false] };
        let present = || {
            let parts_of = |&queue| levels.iter().map(move |&is_qos0| Part { queue, is_qos0 });
            let parts = span.queues.iter().flat_map(parts_of);
            parts.filter_map(|part| self.queues.get_key_value(&part))
        };
        let mut lists = SmallVec::new();
        if let Some((widest, (list, _))) = present().max_by_key(|(_, (_, sets))| sets.len()) {
            let others = present().filter(|(queue, _)| *queue != widest);
            let mut indices: Vec<_> = others.flat_map(|(_, (_, sets))| sets).copied().collect();
            indices.sort_unstable();
            indices.dedup();
            let sets = indices.into_iter().filter_map(|index| self.sets.get_index(index));
            lists.extend(sets.filter(|(set, _)| !set.contains(widest)).map(|(_, list)| list));
            lists.push(list);
        }
        Share { offsets: &self.offsets, lists }
    }
}

impl Share<'_> {
    /// The messages in `range`, and their bytes.
    pub(super) fn size(&self, range: Range<Offset>) -> (u64, u64) {
        let below = |end: Offset| {
            self.lists.iter().fold((0, 0), |(messages, bytes), list| {
                let sums = &list.sums[..list.sums.partition_point(|(offset, _)| *offset < end)];
                (messages + sums.len() as u64, bytes + sums.last().map_or(0, |(_, sum)| *sum))
            })
        };
        let (before, all) = (below(range.start), below(range.end));
        (all.0 - before.0, all.1 - before.1)
    }

    /// The first message from `start` on that has not expired, and when it will.
    pub(super) fn first_unexpired(&self, start: Offset) -> Option<(Offset, Option<Timestamp>)> {
        let first = |list: &&List| {
            let index = list.unexpired.partition_point(|(offset, _)| *offset < start);
            list.unexpired.get(index).copied()
        };
        self.lists.iter().filter_map(first).min()
    }

    /// The first message at which the total size from `start` on reaches `bytes`.
    pub(super) fn reaching(&self, start: Offset, bytes: u64) -> Option<Offset> {
        let is_short = |last: &Offset| *last < start || self.size(start..last.next()).1 < bytes;
        self.offsets.get(self.offsets.partition_point(is_short)).copied()
    }
}
