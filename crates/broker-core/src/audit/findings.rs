//! What a sweep has found: the sum of all backlogs, and the largest of them.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::AddAssign;

use foldhash::HashMap;
use segment_store::Offset;

use super::Holder;
use crate::admin::Reader;
use crate::capacity::Account;
use crate::dispatch::DispatcherId;
use crate::journal::RECORD_OVERHEAD_BYTES;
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
    /// What the messages take in the store.
    fn footprint_bytes(&self) -> u64 {
        self.bytes + self.messages * RECORD_OVERHEAD_BYTES
    }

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
    /// For each queue that a large backlog is in, the footprint of the largest.
    large_queues: HashMap<Account, u64>,
}

impl Findings {
    /// Takes out the footprint of every backlog that is large enough to become oversized.
    pub(super) fn take_accounts(&mut self) -> HashMap<Account, u64> {
        let mut accounts = std::mem::take(&mut self.large_queues);
        for (id, figures) in &self.dispatchers {
            accounts.insert(Account::Dispatcher(*id), figures.footprint_bytes());
        }
        accounts
    }

    pub(super) fn add(&mut self, state: &State, holder: Holder, figures: Figures) {
        self.total += figures;
        if figures.messages == 0 {
            return;
        }
        self.readers += 1;
        if let Holder::Dispatcher(id, _) = holder {
            *self.dispatchers.entry(id).or_default() += figures;
        }
        if state.capacity.may_become_oversized(figures.footprint_bytes()) {
            for account in holder.accounts(state) {
                let largest_bytes = self.large_queues.entry(account).or_default();
                *largest_bytes = figures.footprint_bytes().max(*largest_bytes);
            }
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
