//! Shared subscriptions. A group is one reader of the log, however many members it has.
//!
//! A QoS 1 message is *lent* to a member, and returns if the member leaves without acknowledging
//! it. A QoS 2 message is *handed over* for good, and stays with the member's session
//! [MQTT5-4.8.2-4]. A group lasts while any session subscribes to it, online or not. After a
//! restart it also lasts for `will_grace`, so that members without persistent sessions can rejoin.

pub(super) mod reader;
mod replay;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mqtt_codec::FilterBuf;
use segment_store::{Offset, Pins, QueueId};

use crate::connection::SharedPayload;
use crate::log::{GroupProgress, Journal, Record, StoredReader};
use crate::reader::Reader;
use crate::time::Timestamp;

/// A live QoS 0 message, held in memory until its group has taken the stored ones below `mark`.
#[derive(Debug)]
pub(crate) struct DeferredMessage {
    pub(crate) mark: Offset,
    /// The message, encoded as a record.
    pub(crate) record: Arc<SharedPayload>,
}

impl DeferredMessage {
    /// The message's size, plus an estimate for its two allocations and its list entry.
    fn memory_bytes(&self) -> usize {
        self.record.bytes.len() + 96
    }
}

#[derive(Debug)]
pub(crate) struct SharedGroup {
    /// The whole of `$share/group/filter`.
    pub(crate) filter: FilterBuf,
    pub(crate) reader: Reader,
    /// The next message is too large for members whose Maximum Packet Size is this or less.
    pub(crate) too_small_bytes: u32,
    lent: BTreeSet<Offset>,
    returned: BTreeSet<Offset>,
    /// QoS 2 messages past the checkpoint that a member already has. A crash can rewind it.
    handed_over: BTreeSet<Offset>,
    deferred: VecDeque<DeferredMessage>,
    deferred_bytes: usize,
}

impl SharedGroup {
    #[inline]
    pub(crate) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub(crate) fn deferred_bytes(&self) -> usize {
        self.deferred_bytes
    }

    pub(crate) fn defer(&mut self, message: DeferredMessage) {
        self.deferred_bytes += message.memory_bytes();
        self.deferred.push_back(message);
    }

    /// Removes the oldest deferred message, if the group has `reached` its mark.
    pub(crate) fn pop_deferred(&mut self, reached: Offset) -> Option<DeferredMessage> {
        let message = self.deferred.pop_front_if(|message| message.mark <= reached)?;
        self.deferred_bytes -= message.memory_bytes();
        Some(message)
    }

    /// Whether a new message may go straight to a member, with none waiting before it.
    pub(crate) fn is_caught_up(&self) -> bool {
        self.reader.is_live() && self.returned.is_empty()
    }

    pub(crate) fn returned(&self) -> impl Iterator<Item = Offset> {
        self.returned.iter().copied()
    }

    /// Whether the message at `offset` was handed over before a crash.
    pub(crate) fn was_handed_over(&self, offset: Offset) -> bool {
        self.handed_over.contains(&offset)
    }

    pub(crate) fn unsettled_count(&self) -> usize {
        self.lent.len() + self.returned.len()
    }

    /// The messages that were sent to a member and not acknowledged, oldest first.
    pub(crate) fn unsettled(&self) -> impl Iterator<Item = Offset> {
        self.lent.union(&self.returned).copied()
    }

    pub(crate) fn is_unsettled(&self, offset: Offset) -> bool {
        self.lent.contains(&offset) || self.returned.contains(&offset)
    }

    /// The history's queue for the unsettled message at `offset`, if a rewind brought it.
    pub(crate) fn replayed_through(&self, offset: Offset) -> Option<QueueId> {
        self.reader.detour()?.replayed.get(&offset).copied()
    }

    /// Takes an unsettled message away from the members. Returns whether there was one.
    pub(crate) fn withdraw(&mut self, offset: Offset) -> bool {
        self.lent.remove(&offset) || self.returned.remove(&offset)
    }

    fn forget_settled_replays(&mut self) {
        if self.reader.detour().is_some() {
            let is_unsettled = |at: &Offset| self.lent.contains(at) || self.returned.contains(at);
            self.reader.detour_mut().replayed.retain(|offset, _| is_unsettled(offset));
        }
    }

    pub(crate) fn record(&mut self, journal: &mut Journal) {
        journal.append(&Record::Group(GroupProgress {
            filter: self.filter.clone(),
            checkpoint: self.reader.checkpoint(journal),
            unsettled: self.unsettled().collect(),
            handed_over: self.handed_over.iter().copied().collect(),
        }));
        self.forget_settled_replays();
        let name = StoredReader::Group(QueueId::named(self.filter.as_str()));
        self.reader.record_detour(name, journal);
    }
}

/// All groups, by queue.
#[derive(Debug, Default)]
pub(crate) struct SharedGroups {
    by_queue: IndexMap<QueueId, SharedGroup, RandomState>,
    with_unrecorded_progress: BTreeSet<QueueId>,
    /// Groups kept until `grace_end` after a restart, by an extra subscription count in the router.
    in_grace: Vec<FilterBuf>,
    grace_end: Timestamp,
}

impl SharedGroups {
    pub(crate) fn len(&self) -> usize {
        self.by_queue.len()
    }

    pub(crate) fn queue_at(&self, index: usize) -> Option<QueueId> {
        self.by_queue.get_index(index).map(|(queue, _)| *queue)
    }

    pub(crate) fn get(&self, queue: QueueId) -> Option<&SharedGroup> {
        self.by_queue.get(&queue)
    }

    pub(crate) fn get_mut(&mut self, queue: QueueId) -> Option<&mut SharedGroup> {
        self.by_queue.get_mut(&queue)
    }

    /// Creates a group that reads from `start`, unless it exists.
    pub(crate) fn open(&mut self, journal: &mut Journal, filter: &FilterBuf, start: Offset) {
        if self.get(QueueId::named(filter.as_str())).is_none() {
            let (filter, unsettled, handed_over) = (filter.clone(), Vec::new(), Vec::new());
            let progress = GroupProgress { filter, checkpoint: start, unsettled, handed_over };
            self.apply(&progress);
            journal.append(&Record::Group(progress));
        }
    }

    pub(crate) fn apply(&mut self, progress: &GroupProgress) {
        let group = SharedGroup {
            filter: progress.filter.clone(),
            reader: Reader::behind(progress.checkpoint),
            too_small_bytes: 0,
            lent: BTreeSet::new(),
            returned: progress.unsettled.iter().copied().collect(),
            handed_over: progress.handed_over.iter().copied().collect(),
            deferred: VecDeque::new(),
            deferred_bytes: 0,
        };
        self.by_queue.insert(QueueId::named(progress.filter.as_str()), group);
    }

    pub(crate) fn apply_end(&mut self, queue: QueueId) -> Option<SharedGroup> {
        self.by_queue.swap_remove(&queue)
    }

    /// Starts a grace period for every group, until `end`, and returns their filters.
    pub(crate) fn start_grace(&mut self, end: Timestamp) -> &[FilterBuf] {
        self.in_grace = self.by_queue.values().map(|group| group.filter.clone()).collect();
        self.grace_end = end;
        &self.in_grace
    }

    pub(crate) fn in_grace_count(&self) -> usize {
        self.in_grace.len()
    }

    pub(crate) fn end_grace(&mut self, now: Timestamp) -> Vec<FilterBuf> {
        if now >= self.grace_end { std::mem::take(&mut self.in_grace) } else { Vec::new() }
    }

    /// Notes that the message at `offset` no longer waits for a member.
    pub(crate) fn pass(&mut self, queue: QueueId, offset: Offset) {
        if self.get_mut(queue).is_some_and(|group| group.returned.remove(&offset)) {
            self.note_progress(queue);
        } else {
            self.pass_below(queue, offset.next());
        }
    }

    /// Moves the checkpoint to `end`. Messages that members have returned still wait.
    pub(crate) fn pass_below(&mut self, queue: QueueId, end: Offset) {
        let Some(group) = self.get_mut(queue) else { return };
        group.reader.advance_to(end);
        while group.handed_over.first().is_some_and(|first| *first < end) {
            group.handed_over.pop_first();
        }
        self.note_progress(queue);
    }

    pub(crate) fn lend(&mut self, queue: QueueId, offset: Offset) {
        if let Some(group) = self.get_mut(queue) {
            group.lent.insert(offset);
            self.note_progress(queue);
        }
    }

    pub(crate) fn hand_over(&mut self, journal: &mut Journal, queue: QueueId, offset: Offset) {
        journal.append(&Record::GroupHandover(queue, offset));
        self.apply_handover(queue, offset);
        self.note_progress(queue);
    }

    pub(crate) fn apply_handover(&mut self, queue: QueueId, offset: Offset) {
        let Some(group) = self.get_mut(queue) else { return };
        group.returned.remove(&offset);
        if group.reader.behind_at().is_some_and(|checkpoint| offset >= checkpoint) {
            group.handed_over.insert(offset);
        }
    }

    /// Forgets a lent message that its member has acknowledged.
    pub(crate) fn settle(&mut self, queue: QueueId, offset: Offset) {
        if self.get_mut(queue).is_some_and(|group| group.lent.remove(&offset)) {
            self.note_progress(queue);
        }
    }

    /// Requeues a lent message whose member left without acknowledging it.
    pub(crate) fn take_back(&mut self, queue: QueueId, offset: Offset) {
        if let Some(group) = self.get_mut(queue) {
            group.returned.extend(group.lent.take(&offset));
        }
    }

    pub(crate) fn note_progress(&mut self, queue: QueueId) {
        self.with_unrecorded_progress.insert(queue);
    }

    pub(crate) fn record_progress(&mut self, journal: &mut Journal) {
        for queue in std::mem::take(&mut self.with_unrecorded_progress) {
            self.get_mut(queue).into_iter().for_each(|group| group.record(journal));
        }
    }

    /// Writes and pins the group at `index` for a snapshot. Returns its lowest pinned offset.
    pub(crate) fn write_snapshot(
        &mut self,
        index: usize,
        journal: &mut Journal,
        pins: &mut Pins,
    ) -> Option<Offset> {
        let (&queue, group) = self.by_queue.get_index_mut(index)?;
        let checkpoint = group.reader.checkpoint(journal);
        pins.keep_from(queue, checkpoint);
        group
            .unsettled()
            .for_each(|offset| pins.keep(group.replayed_through(offset).unwrap_or(queue), offset));
        group.record(journal);
        group.unsettled().take(1).chain([checkpoint]).min()
    }
}
