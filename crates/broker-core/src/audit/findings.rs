//! What a sweep has found: the sum of all backlogs, and the largest of them.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::AddAssign;

use segment_store::Offset;

use super::Holder;
use crate::admin::Reader;
use crate::dispatch::DispatcherId;
use crate::state::State;

/// How many of the largest backlogs are named.
const LARGEST: usize = 20;

/// One backlog, or the sum of several.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Figures {
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
    pub(crate) in_flight: u64,
    pub(crate) oldest: Option<Offset>,
    pub(super) growth: i64,
    pub(super) has_growing: bool,
}

impl Figures {
    pub(crate) fn is_growing(&self) -> bool {
        match self.growth.cmp(&0) {
            Ordering::Equal => self.has_growing,
            sign => sign.is_gt(),
        }
    }
}

impl AddAssign for Figures {
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
        self.in_flight += other.in_flight;
        self.oldest = self.oldest.into_iter().chain(other.oldest).min();
        self.growth += other.growth;
        self.has_growing |= other.has_growing;
    }
}

#[derive(Debug, Default)]
pub(crate) struct Findings {
    pub(crate) total: Figures,
    /// Those that have messages waiting.
    pub(crate) readers: u64,
    /// By bytes, the largest first.
    pub(crate) largest: Vec<(Reader, Figures)>,
    /// Each over all its topics.
    pub(crate) dispatchers: BTreeMap<DispatcherId, Figures>,
}

impl Findings {
    pub(super) fn add(&mut self, state: &State, holder: Holder, figures: Figures) {
        self.total += figures;
        if figures.messages == 0 {
            return;
        }
        self.readers += 1;
        if let Holder::Dispatcher(id, _) = holder {
            *self.dispatchers.entry(id).or_default() += figures;
        }
        let rank = self.largest.partition_point(|(_, own)| own.bytes >= figures.bytes);
        if rank < LARGEST {
            let reader = holder.name(state);
            if self.largest.iter().all(|(known, _)| *known != reader) {
                self.largest.insert(rank, (reader, figures));
                self.largest.truncate(LARGEST);
            }
        }
    }
}
