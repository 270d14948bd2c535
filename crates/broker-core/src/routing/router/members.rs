//! The sessions in each shared group, online or not.
//!
//! A message that no online member may read waits if an offline member may read it, and is
//! otherwise skipped. If it were always skipped, anybody could empty a group by joining it.

use std::collections::BTreeMap;

use foldhash::HashMap;
use mqtt_codec::{Topic, TopicBuf};
use segment_store::{Offset, QueueId};

use crate::access::Rights;
use crate::ids::SessionId;

#[derive(Debug, Default)]
pub(crate) struct Members(HashMap<QueueId, Group>);

#[derive(Debug, Default)]
struct Group {
    sessions: BTreeMap<SessionId, Rights>,
    /// The offset and topic of the group's next message, if some member may not read it.
    restricted: Option<(Offset, TopicBuf)>,
}

impl Members {
    /// Adds a member, or replaces its rights.
    pub(crate) fn join(&mut self, queue: QueueId, session: SessionId, rights: Rights) {
        self.0.entry(queue).or_default().sessions.insert(session, rights);
    }

    pub(crate) fn leave(&mut self, queue: QueueId, session: SessionId) {
        let Some(group) = self.0.get_mut(&queue) else { return };
        group.sessions.remove(&session);
        if group.sessions.is_empty() {
            self.0.remove(&queue);
        }
    }

    pub(crate) fn any_may_read(&self, queue: QueueId, topic: Topic<'_>) -> bool {
        let mut all = self.0.get(&queue).into_iter().flat_map(|group| group.sessions.values());
        all.any(|rights| rights.may_read(topic))
    }

    pub(crate) fn count(&self, queue: QueueId) -> usize {
        self.0.get(&queue).map_or(0, |group| group.sessions.len())
    }

    pub(crate) fn restricted(&self, queue: QueueId) -> Option<&(Offset, TopicBuf)> {
        self.0.get(&queue)?.restricted.as_ref()
    }

    pub(crate) fn set_restricted(&mut self, queue: QueueId, message: Option<(Offset, TopicBuf)>) {
        if let Some(group) = self.0.get_mut(&queue) {
            group.restricted = message;
        }
    }
}
