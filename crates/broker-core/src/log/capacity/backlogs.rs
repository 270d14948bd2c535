//! Keeping one backlog from taking the whole store.
//!
//! Once the store is nearly full, a backlog that is many times the size of the room left is
//! *oversized*, and only the messages that would add to it are refused. So one backlog stops at
//! about 94% of the store and two at 97%, which leaves the rest to small or draining backlogs.
//!
//! A backlog's size is its last count plus all that was added since that count began. It may be too
//! high until the next count, which in a store this full is a fraction of a second away.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use segment_store::QueueId;

use crate::ids::{ConnectionId, DispatcherId};

/// A backlog is oversized at this many times the room that is left.
pub(super) const OVERSIZE_RATIO: u64 = 16;

/// Until the first count after a restart, bytes added to a backlog are multiplied by this. So a
/// backlog that the last run left oversized takes at most a fifth of the room.
const UNCOUNTED_WEIGHT: u64 = 4 * OVERSIZE_RATIO;

/// A backlog that stored messages are charged to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Account {
    /// The backlog of each session or group that reads this queue.
    Queue(QueueId),
    /// A dispatcher's backlog, in all its topics.
    Dispatcher(DispatcherId),
    /// The posts that are within their retention.
    Posts,
}

#[derive(Debug, Default)]
pub(crate) struct Backlogs {
    pub(super) counted: HashMap<Account, u64>,
    /// Bytes added after the last count began, and before the running count did.
    being_counted: HashMap<Account, u64>,
    added: HashMap<Account, u64>,
    /// The broker has started on a nearly full store, and its first count has not finished.
    pub(crate) awaits_first_count: bool,
    /// The size of [`Account::Posts`], which needs no count.
    pub(crate) post_bytes: u64,
    /// The oversized backlogs, each with the connections that were refused because of it.
    oversized: BTreeMap<Account, BTreeSet<ConnectionId>>,
}

impl Backlogs {
    pub(crate) fn oversized_count(&self) -> usize {
        self.oversized.len()
    }

    pub(crate) fn begin_count(&mut self) {
        self.being_counted = std::mem::take(&mut self.added);
    }

    pub(crate) fn finish_count(&mut self, counted: HashMap<Account, u64>) {
        (self.counted, self.being_counted) = (counted, HashMap::default());
        self.awaits_first_count = false;
    }

    pub(crate) fn add(&mut self, account: Account, bytes: u64) {
        *self.added.entry(account).or_default() += bytes;
    }

    pub(crate) fn is_oversized(&self, account: Account) -> bool {
        self.oversized.contains_key(&account)
    }

    pub(crate) fn mark_oversized(&mut self, account: Account) {
        self.oversized.entry(account).or_default();
    }

    pub(crate) fn note_refused(&mut self, account: Account, connection: ConnectionId) {
        self.oversized.entry(account).or_default().insert(connection);
    }

    pub(crate) fn size_bytes(&self, account: Account) -> u64 {
        if account == Account::Posts {
            return self.post_bytes;
        }
        let parts = [&self.counted, &self.being_counted, &self.added];
        let bytes: u64 = parts.iter().filter_map(|part| part.get(&account)).sum();
        if self.awaits_first_count { bytes.saturating_mul(UNCOUNTED_WEIGHT) } else { bytes }
    }

    /// Forgets all sizes. For a store that is far from full, where no count would correct them.
    pub(super) fn forget_sizes(&mut self) {
        (self.counted, self.being_counted, self.added, self.awaits_first_count) =
            Default::default();
    }

    /// Lets each oversized backlog take messages again if `may_grow` accepts its size. Returns the
    /// connections that had been refused because of those backlogs.
    pub(super) fn reopen(&mut self, may_grow: impl Fn(u64) -> bool) -> BTreeSet<ConnectionId> {
        let accounts = self.oversized.keys().copied();
        let reopened =
            Vec::from_iter(accounts.filter(|account| may_grow(self.size_bytes(*account))));
        if !reopened.is_empty() {
            tracing::warn!("storage has room again for a backlog that was oversized");
        }
        reopened.iter().filter_map(|account| self.oversized.remove(account)).flatten().collect()
    }
}
