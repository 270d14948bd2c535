//! What a pass has found: the sum of all backlogs, and the largest of them.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::delivery::{ReaderName, Readers};
use crate::ids::{DispatcherId, ReaderId};
use crate::log::Account;
use crate::reader::BacklogStats;

const LARGEST: usize = 20;

#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(crate) total: BacklogStats,
    /// How many readers have messages waiting.
    pub(crate) readers: u64,
    /// The largest backlogs by bytes, in descending order.
    pub(crate) largest: Vec<(ReaderName, BacklogStats)>,
    /// Each dispatcher's backlog, summed over its topics.
    pub(crate) dispatchers: BTreeMap<DispatcherId, BacklogStats>,
    /// For each queue that feeds a large backlog, the store space that the largest one takes.
    large_queues: HashMap<Account, u64>,
}

impl Report {
    /// Takes the store space used by each dispatcher's backlog and each of `large_queues`.
    pub(super) fn take_accounts(&mut self) -> HashMap<Account, u64> {
        let mut accounts = std::mem::take(&mut self.large_queues);
        for (id, stats) in &self.dispatchers {
            accounts.insert(Account::Dispatcher(*id), stats.footprint_bytes());
        }
        accounts
    }

    pub(super) fn add(&mut self, readers: &mut Readers<'_>, id: ReaderId, stats: BacklogStats) {
        self.total += stats;
        if stats.messages == 0 {
            return;
        }
        self.readers += 1;
        if let ReaderId::Dispatcher(id, _) = id {
            *self.dispatchers.entry(id).or_default() += stats;
        }
        if readers.cx.capacity.may_become_oversized(stats.footprint_bytes()) {
            for account in readers.open_queues(id).into_iter().map(Account::Queue) {
                let largest_bytes = self.large_queues.entry(account).or_default();
                *largest_bytes = stats.footprint_bytes().max(*largest_bytes);
            }
        }
        let rank = self.largest.partition_point(|(_, other)| other.bytes >= stats.bytes);
        if rank < LARGEST {
            let reader = readers.name(id);
            if self.largest.iter().all(|(known, _)| *known != reader) {
                self.largest.insert(rank, (reader, stats));
                self.largest.truncate(LARGEST);
            }
        }
    }
}
