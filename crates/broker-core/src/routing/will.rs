//! Wills, from CONNECT until they are published or withdrawn.
//!
//! Every will is in the log, even if its session is not. So after a restart the broker publishes
//! the wills of exactly those clients that do not return.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use crate::access::ClientKey;
use crate::log::{Journal, Record, Will, WillChange};
use crate::time::{Deadlines, Timestamp};

/// The estimated heap size of a will, besides its message and its client id.
const WILL_MEMORY_BYTES: usize = 300;

#[derive(Debug)]
struct Entry {
    will: Arc<Will>,
    due: Option<Timestamp>,
    /// Whether a broker restart cut the connection, and the client has `will_grace` to return. The
    /// deadline is not written to the log, so another restart gives the full grace again.
    is_in_grace: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Wills {
    by_client: BTreeMap<ClientKey, Entry>,
    deadlines: Deadlines<ClientKey>,
    memory_bytes: usize,
}

impl Wills {
    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub(crate) fn get(&self, client: &ClientKey) -> Option<&Arc<Will>> {
        self.by_client.get(client).map(|entry| &entry.will)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&ClientKey, &Will)> {
        self.by_client.iter().map(|(client, entry)| (client, &*entry.will))
    }

    /// The clients with this id that have a will.
    pub(crate) fn with_client_id(&self, client_id: &Arc<str>) -> impl Iterator<Item = &ClientKey> {
        let clients = self.by_client.range(ClientKey::first_of(client_id.clone())..);
        clients.map(|(client, _)| client).take_while(move |client| client.client_id == *client_id)
    }

    /// The clients whose wills are not yet due, since they were connected as far as the log knows.
    pub(crate) fn connected(&self) -> impl Iterator<Item = &ClientKey> {
        self.by_client.iter().filter(|(_, entry)| entry.due.is_none()).map(|(client, _)| client)
    }

    /// Whether the will only waits for its delay, which the end of its session cuts short.
    pub(crate) fn is_delayed(&self, client: &ClientKey) -> bool {
        self.by_client.get(client).is_some_and(|entry| entry.due.is_some() && !entry.is_in_grace)
    }

    pub(crate) fn change(&mut self, journal: &mut Journal, client: &ClientKey, change: WillChange) {
        self.apply(client, &change);
        record(journal, client, change);
    }

    pub(crate) fn apply(&mut self, client: &ClientKey, change: &WillChange) {
        match change {
            WillChange::Set(will) => {
                self.remove(client);
                self.memory_bytes += memory_bytes(client, will);
                let entry = Entry { will: will.clone(), due: None, is_in_grace: false };
                self.by_client.insert(client.clone(), entry);
            }
            WillChange::DueAt(due) => {
                if let Some(entry) = self.by_client.get_mut(client) {
                    self.deadlines.set(client.clone(), &mut entry.due, Some(*due));
                }
            }
            WillChange::Cleared => self.remove(client),
        }
    }

    /// Applies a format version 1 record, which has no owner: a client id had one will at most.
    pub(crate) fn apply_by_client_id(&mut self, client_id: &str, change: &WillChange) {
        let client_id = Arc::from(client_id);
        let client = self.with_client_id(&client_id).next().cloned();
        if let WillChange::Set(will) = change {
            client.iter().for_each(|client| self.remove(client));
            self.apply(&ClientKey { client_id, owner: will.owner.clone() }, change);
        } else if let Some(client) = client {
            self.apply(&client, change);
        }
    }

    /// After a restart, gives each client that was connected `grace` to return, or its will's delay
    /// if that is longer. `session_secs` says how long a client's session outlives its connection.
    pub(crate) fn start_grace(
        &mut self,
        now: Timestamp,
        grace: Duration,
        session_secs: impl Fn(&ClientKey) -> u32,
    ) {
        for (client, entry) in self.by_client.iter_mut().filter(|(_, entry)| entry.due.is_none()) {
            let delay_secs = entry.will.delay_secs.min(session_secs(client));
            let due = now.after(grace).max(now.after_secs(delay_secs));
            entry.is_in_grace = true;
            self.deadlines.set(client.clone(), &mut entry.due, Some(due));
        }
    }

    pub(crate) fn pop_due(&mut self, now: Timestamp) -> Option<ClientKey> {
        self.deadlines.pop_due(now)
    }

    /// Writes up to `limit` wills for a snapshot. Returns the client to continue after, unless none
    /// is left.
    pub(crate) fn write_snapshot(
        &self,
        after: Option<&ClientKey>,
        limit: usize,
        journal: &mut Journal,
    ) -> Option<ClientKey> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let page = self.by_client.range((start, Bound::Unbounded)).take(limit);
        for (client, entry) in page.clone() {
            record(journal, client, WillChange::Set(entry.will.clone()));
            if let Some(due) = entry.due.filter(|_| !entry.is_in_grace) {
                record(journal, client, WillChange::DueAt(due));
            }
        }
        page.map(|(client, _)| client).nth(limit - 1).cloned()
    }

    fn remove(&mut self, client: &ClientKey) {
        if let Some((client, mut entry)) = self.by_client.remove_entry(client) {
            self.memory_bytes -= memory_bytes(&client, &entry.will);
            self.deadlines.set(client, &mut entry.due, None);
        }
    }
}

fn record(journal: &mut Journal, client: &ClientKey, change: WillChange) {
    journal.append(&Record::Will(&client.client_id, client.owner.clone(), change));
}

fn memory_bytes(client: &ClientKey, will: &Will) -> usize {
    WILL_MEMORY_BYTES + client.client_id.len() + will.message(Timestamp::default()).len_bytes()
}
