//! Whose turn it is among one dispatcher's topics.
//!
//! A busy topic is in exactly one place: leased, or in one of the lists here. Topics that wait
//! share batches. Those of a batch that was refused or failed stay in groups of their own, which
//! shrink until the topic at fault is alone.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use segment_store::{Offset, QueueId};
use smallvec::{SmallVec, smallvec};

use super::health::Health;
use crate::log::Page;
use crate::time::Timestamp;

/// The topics of one batch.
pub(super) type Group = SmallVec<[QueueId; 2]>;

#[derive(Debug, Default)]
pub(crate) struct Schedule {
    /// The topics that wait for a turn, each with the offset that must be durable first.
    waiting: VecDeque<(QueueId, Offset)>,
    /// Parts of refused batches, which are sent again at once.
    refused: VecDeque<Group>,
    /// Parts of failed batches, by when they are due and by their first topic.
    retries: BTreeMap<(Timestamp, QueueId), Group>,
    leased: usize,
    leased_retries: usize,
    leased_patient: usize,
    /// How many topics it takes to fill a batch, once that is known. A topic that is leased and
    /// does not fit waits for nothing.
    width: Option<usize>,
    took_newest: bool,
    pub(crate) health: Health,
    /// Partly dispatched pages, kept for their topics' next turns. At most `concurrency` are kept.
    pub(crate) pages: HashMap<QueueId, Page>,
}

/// One of a dispatcher's `concurrency` places, as a lease holds it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Permit {
    pub(super) is_retry: bool,
    /// Whether the request keeps its place however long others wait. Half of them at most do.
    pub(super) is_patient: bool,
    pub(super) since: Timestamp,
}

impl Schedule {
    pub(crate) fn push(&mut self, queue: QueueId, durable: Offset) {
        self.waiting.push_back((queue, durable));
    }

    pub(super) fn push_first(&mut self, queue: QueueId) {
        self.waiting.push_front((queue, Offset::ZERO));
    }

    pub(super) fn push_refused(&mut self, group: &[QueueId]) {
        self.refused.push_front(group.into());
    }

    pub(super) fn push_retry(&mut self, group: &[QueueId], due: Timestamp) {
        self.retries.insert((due, group[0]), group.into());
    }

    /// Ends the wait of a topic whose last dispatch failed.
    pub(crate) fn retry_now(&mut self, queue: QueueId) {
        let found = self.retries.extract_if(.., |_, group| group.contains(&queue)).next();
        self.refused.extend(found.map(|(_, group)| group));
    }

    /// Makes every retry due, since the outage that caused them has ended.
    pub(super) fn retry_all(&mut self, now: Timestamp) {
        let groups = std::mem::take(&mut self.retries).into_values();
        self.retries = groups.map(|group| ((now, group[0]), group)).collect();
    }

    /// The topics of the next batch, which holds `batch` messages at most.
    pub(super) fn lease(
        &mut self,
        concurrency: usize,
        batch: usize,
        now: Timestamp,
        durable: Offset,
    ) -> Option<(Group, Permit)> {
        if self.leased >= concurrency {
            return None;
        }
        let half = concurrency.div_ceil(2);
        let is_retry = self.leased_retries < half
            && self.retries.first_key_value().is_some_and(|((due, _), _)| *due <= now)
            && self.health.may_send(true, now);
        let group = if is_retry {
            self.retries.pop_first()?.1
        } else if self.health.may_send(false, now) {
            self.refused.pop_front().or_else(|| self.take_waiting(batch, durable))?
        } else {
            return None;
        };
        let is_patient = self.leased_patient < half;
        self.health.note_sent(is_retry, now);
        self.leased += 1;
        self.leased_retries += usize::from(is_retry);
        self.leased_patient += usize::from(is_patient);
        Some((group, Permit { is_retry, is_patient, since: now }))
    }

    /// While nothing is answered, every other turn goes to the topic that came last. So a sound
    /// topic does not queue behind all the bad ones.
    fn take_waiting(&mut self, batch: usize, durable: Offset) -> Option<Group> {
        let is_ready = |needed: Offset| needed <= durable;
        if self.health.is_in_doubt() && !self.took_newest {
            let newest = self.waiting.iter().rposition(|(_, needed)| is_ready(*needed))?;
            self.took_newest = true;
            return Some(smallvec![self.waiting.remove(newest)?.0]);
        }
        let oldest = std::iter::from_fn(|| self.waiting.pop_front_if(|(_, at)| is_ready(*at)));
        let group =
            Group::from_iter(oldest.map(|(queue, _)| queue).take(self.width.unwrap_or(batch)));
        self.took_newest &= group.is_empty();
        (!group.is_empty()).then_some(group)
    }

    /// Adapts the number of topics in a batch, given how many the last one had and could hold.
    pub(super) fn adapt_width(&mut self, leased: usize, used: usize, is_full: bool, batch: usize) {
        let width = self.width.unwrap_or(batch);
        if used < leased {
            self.width = Some(used.max(width.min(leased) / 2).max(1));
        } else if leased >= width && !is_full {
            self.width = Some(batch.min(width * 2));
        }
    }

    /// Whether more topics have messages than can be leased at once.
    pub(super) fn is_crowded(&self, concurrency: usize) -> bool {
        self.leased + self.waiting.len() > concurrency
    }

    /// Whether a request for this many topics hangs, and so holds up others.
    pub(super) fn is_in_the_way(
        &self,
        permit: Permit,
        topics: usize,
        concurrency: usize,
        waited: Duration,
        now: Timestamp,
    ) -> bool {
        let Self { health, .. } = self;
        // A destination that was slow for the last batch too is slow for all, and is waited for.
        let holds_up_its_batch =
            topics > 1 && !(permit.is_retry && health.was_silent_at(permit.since));
        let holds_up_the_waiting =
            !permit.is_patient && self.is_crowded(concurrency) && health.was_silent_at(now);
        waited >= health.patience() && (holds_up_its_batch || holds_up_the_waiting)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.refused.is_empty() && self.retries.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.leased == 0 && self.is_empty()
    }

    pub(super) fn end_lease(&mut self, permit: Permit) {
        self.leased -= 1;
        self.leased_retries -= usize::from(permit.is_retry);
        self.leased_patient -= usize::from(permit.is_patient);
    }
}
