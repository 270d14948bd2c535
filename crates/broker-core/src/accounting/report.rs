//! What a pass has found: the sum of all backlogs, the largest, and the fastest growing.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::delivery::{ReaderName, Readers};
use crate::ids::{DispatcherId, ReaderId};
use crate::log::Account;
use crate::reader::BacklogStats;

/// How many readers a ranking names.
const RANKED: usize = 20;

type Ranking = Vec<(ReaderName, BacklogStats)>;

#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(crate) total: BacklogStats,
    /// The store space of the backlogs that may hold events.
    pub(crate) event_bytes: u64,
    /// How many readers have messages waiting.
    pub(crate) readers: u64,
    /// The largest backlogs by bytes and then by messages in flight, in descending order.
    pub(crate) largest: Ranking,
    /// The growing backlogs that have gained the most messages, in descending order.
    pub(crate) fastest_growing: Ranking,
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
        if stats.messages + stats.in_flight > 0 {
            rank(&mut self.largest, readers, id, stats, |stats| (stats.bytes, stats.in_flight));
        }
        if stats.messages == 0 {
            return;
        }
        if stats.is_growing() {
            rank(&mut self.fastest_growing, readers, id, stats, |stats| stats.growth);
        }
        self.readers += 1;
        if readers.may_hold_events(id) {
            self.event_bytes += stats.footprint_bytes();
        }
        if let ReaderId::Dispatcher(id, _) = id {
            *self.dispatchers.entry(id).or_default() += stats;
        }
        if readers.cx.capacity.may_become_oversized(stats.footprint_bytes()) {
            for account in readers.open_queues(id).into_iter().map(Account::Queue) {
                let largest_bytes = self.large_queues.entry(account).or_default();
                *largest_bytes = stats.footprint_bytes().max(*largest_bytes);
            }
        }
    }
}

/// Adds a reader to `ranking` if it scores high enough. A pass may visit a reader twice.
fn rank<Score: Ord>(
    ranking: &mut Ranking,
    readers: &Readers<'_>,
    id: ReaderId,
    stats: BacklogStats,
    score: impl Fn(&BacklogStats) -> Score,
) {
    let place = ranking.partition_point(|(_, other)| score(other) >= score(&stats));
    if place < RANKED {
        let reader = readers.name(id);
        if ranking.iter().all(|(known, _)| *known != reader) {
            ranking.insert(place, (reader, stats));
            ranking.truncate(RANKED);
        }
    }
}
