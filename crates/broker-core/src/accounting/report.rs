//! What a pass has found: the sum of all backlogs, and the largest of them.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::context::Context;
use crate::delivery::{ReaderName, Readers};
use crate::ids::{DispatcherId, ReaderId};
use crate::log::Account;
use crate::reader::BacklogStats;

/// How many of the largest backlogs are named.
const LARGEST: usize = 20;

#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(crate) total: BacklogStats,
    /// Those that have messages waiting.
    pub(crate) readers: u64,
    /// By bytes, the largest first.
    pub(crate) largest: Vec<(ReaderName, BacklogStats)>,
    /// Each over all its topics.
    pub(crate) dispatchers: BTreeMap<DispatcherId, BacklogStats>,
    /// For each queue that a large backlog is in, the footprint of the largest.
    large_queues: HashMap<Account, u64>,
}

impl Report {
    /// Takes out the footprint of every backlog that is large enough to become oversized.
    pub(super) fn take_accounts(&mut self) -> HashMap<Account, u64> {
        let mut accounts = std::mem::take(&mut self.large_queues);
        for (id, figures) in &self.dispatchers {
            accounts.insert(Account::Dispatcher(*id), figures.footprint_bytes());
        }
        accounts
    }

    pub(super) fn add(
        &mut self,
        cx: &Context,
        readers: &mut Readers<'_>,
        id: ReaderId,
        figures: BacklogStats,
    ) {
        self.total += figures;
        if figures.messages == 0 {
            return;
        }
        self.readers += 1;
        if let ReaderId::Dispatcher(id, _) = id {
            *self.dispatchers.entry(id).or_default() += figures;
        }
        if cx.capacity.may_become_oversized(figures.footprint_bytes()) {
            for account in readers.open_queues(id).into_iter().map(Account::Queue) {
                let largest_bytes = self.large_queues.entry(account).or_default();
                *largest_bytes = figures.footprint_bytes().max(*largest_bytes);
            }
        }
        let rank = self.largest.partition_point(|(_, own)| own.bytes >= figures.bytes);
        if rank < LARGEST {
            let reader = readers.name(id);
            if self.largest.iter().all(|(known, _)| *known != reader) {
                self.largest.insert(rank, (reader, figures));
                self.largest.truncate(LARGEST);
            }
        }
    }
}
