//! Wills, from CONNECT until they are published or withdrawn.
//!
//! Every will is in the log, whether or not its session is, so that a restart announces the devices
//! that did not come back and no others.

use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mqtt_codec::{PropertiesBuf, Property, QoS, TopicBuf};

use crate::access::Owner;
use crate::journal::Journal;
use crate::message::Message;
use crate::record::Record;
use crate::time::{Deadlines, Timestamp};

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Will {
    /// Whose rights it is published with, as they are by then.
    pub(crate) owner: Owner,
    pub(crate) topic: TopicBuf,
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(crate) delay_secs: u32,
    /// The message's lifetime, which starts when it is published.
    pub(crate) expiry_secs: Option<u32>,
    pub(crate) properties: PropertiesBuf,
    pub(crate) payload: Box<[u8]>,
}

impl Will {
    pub(crate) fn new(will: &mqtt_codec::Will<'_>, owner: Owner) -> Self {
        let mqtt_codec::Will { topic, qos, retain, payload, .. } = *will;
        let (mut delay_secs, mut expiry_secs, mut properties) = (0, None, PropertiesBuf::new());
        for property in will.properties.iter() {
            match property {
                Property::WillDelayInterval(secs) => delay_secs = secs,
                Property::MessageExpiryInterval(secs) => expiry_secs = Some(secs),
                _ => {}
            }
        }
        Message::keep_forwarded(will.properties, &mut properties);
        let (topic, payload) = (topic.to_buf(), payload.into());
        Self { owner, topic, qos, retain, delay_secs, expiry_secs, properties, payload }
    }

    pub(crate) fn message(&self, now: Timestamp) -> Message<'_> {
        Message {
            topic: self.topic.as_topic(),
            qos: self.qos,
            retain: self.retain,
            expires_at: self.expiry_secs.map(|secs| now.after_secs(secs)),
            properties: self.properties.as_properties(),
            payload: &self.payload,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum WillChange {
    Set(Arc<Will>),
    /// Its connection has closed, and it waits for its delay.
    DueAt(Timestamp),
    /// Withdrawn. When a will is published instead, the message's own record clears it.
    Cleared,
}

#[derive(Debug)]
struct Entry {
    will: Arc<Will>,
    due: Option<Timestamp>,
    /// Its connection was lost to a restart of the broker, through no fault of the client's. The
    /// log still has the connection as open, so that the next restart grants the same grace.
    is_in_grace: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Wills {
    by_client_id: IndexMap<Arc<str>, Entry, RandomState>,
    deadlines: Deadlines<Arc<str>>,
}

impl Wills {
    pub(crate) fn len(&self) -> usize {
        self.by_client_id.len()
    }

    pub(crate) fn get(&self, client_id: &str) -> Option<&Arc<Will>> {
        self.by_client_id.get(client_id).map(|entry| &entry.will)
    }

    /// Whether the will only waits for its delay, which the end of its session cuts short.
    pub(crate) fn is_delayed(&self, client_id: &str) -> bool {
        self.by_client_id
            .get(client_id)
            .is_some_and(|entry| entry.due.is_some() && !entry.is_in_grace)
    }

    pub(crate) fn change(&mut self, journal: &mut Journal, client_id: &str, change: WillChange) {
        self.apply(client_id, &change);
        journal.append(&Record::Will(client_id, change));
    }

    pub(crate) fn apply(&mut self, client_id: &str, change: &WillChange) {
        match change {
            WillChange::Set(will) => {
                self.set_due(client_id, None);
                let entry = Entry { will: will.clone(), due: None, is_in_grace: false };
                self.by_client_id.insert(client_id.into(), entry);
            }
            WillChange::DueAt(due) => self.set_due(client_id, Some(*due)),
            WillChange::Cleared => {
                self.set_due(client_id, None);
                self.by_client_id.swap_remove(client_id);
            }
        }
    }

    /// After a restart, gives each client that was connected `grace` to return, or its will's delay
    /// if that is longer. `session_secs` says how long a client's session outlives its connection.
    pub(crate) fn start_grace(
        &mut self,
        now: Timestamp,
        grace: Duration,
        session_secs: impl Fn(&str) -> u32,
    ) {
        for (client_id, entry) in
            self.by_client_id.iter_mut().filter(|(_, entry)| entry.due.is_none())
        {
            let delay_secs = entry.will.delay_secs.min(session_secs(client_id));
            let due = now.after(grace).max(now.after_secs(delay_secs));
            entry.is_in_grace = true;
            self.deadlines.set(client_id.clone(), &mut entry.due, Some(due));
        }
    }

    pub(crate) fn pop_due(&mut self, now: Timestamp) -> Option<Arc<str>> {
        self.deadlines.pop_due(now)
    }

    /// Records the will at `index` again, for a snapshot.
    pub(crate) fn restate(&self, index: usize, journal: &mut Journal) {
        let Some((client_id, entry)) = self.by_client_id.get_index(index) else { return };
        journal.append(&Record::Will(client_id, WillChange::Set(entry.will.clone())));
        if let Some(due) = entry.due.filter(|_| !entry.is_in_grace) {
            journal.append(&Record::Will(client_id, WillChange::DueAt(due)));
        }
    }

    fn set_due(&mut self, client_id: &str, due: Option<Timestamp>) {
        if let Some((_, client_id, entry)) = self.by_client_id.get_full_mut(client_id) {
            self.deadlines.set(client_id.clone(), &mut entry.due, due);
        }
    }
}
