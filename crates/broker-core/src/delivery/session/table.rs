//! All sessions, by client id and owner.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use segment_store::Offset;
use slab::Slab;

use super::{NEVER_EXPIRES, Session};
use crate::access::{ClientKey, Owner};
use crate::ids::{SessionId, SessionNumber};
use crate::log::{Gate, Journal, Record};
use crate::time::{Deadlines, Timestamp};

/// The estimated heap size of a session, besides its names and subscriptions.
const SESSION_MEMORY_BYTES: usize = 600;

#[derive(Debug, Default)]
pub(crate) struct Sessions {
    slots: Slab<Session>,
    /// One session of each client id, which is nearly always the only one.
    by_client_id: HashMap<Arc<str>, SessionId>,
    /// Any further sessions with the same client id, which belong to other owners.
    namesakes: BTreeMap<ClientKey, SessionId>,
    name_bytes: usize,
    expiries: Deadlines<SessionId>,
    with_unrecorded_progress: Vec<SessionId>,
    /// Client ids whose session or will has ended, with the gate that opens once that is durable.
    ending: HashMap<Arc<str>, Gate>,
    serial: u64,
}

impl Sessions {
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    /// The estimated heap size of the sessions, without their subscriptions.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.len() * SESSION_MEMORY_BYTES + self.name_bytes
    }

    pub(crate) fn find(&self, client: &ClientKey) -> Option<SessionId> {
        let first = *self.by_client_id.get(&client.client_id)?;
        let is_first = self[first].owner == client.owner;
        if is_first { Some(first) } else { self.namesakes.get(client).copied() }
    }

    /// The sessions of every owner that has one under `client_id`.
    pub(crate) fn with_client_id(&self, client_id: &str) -> impl Iterator<Item = SessionId> {
        self.by_client_id.get_key_value(client_id).into_iter().flat_map(|(client_id, first)| {
            let others = self.namesakes.range(ClientKey::first_of(client_id.clone())..);
            let others = others.take_while(move |(client, _)| client.client_id == *client_id);
            [*first].into_iter().chain(others.map(|(_, id)| *id))
        })
    }

    pub(crate) fn ids(&self) -> Vec<SessionId> {
        self.slots.iter().map(|(index, _)| SessionId(index as u32)).collect()
    }

    pub(crate) fn inflight_count(&self) -> usize {
        self.slots.iter().map(|(_, session)| session.inflight.len()).sum()
    }

    /// A number for an assigned client id, never the same twice in one run.
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// One more than the highest slot index. A session never changes its slot.
    pub(crate) fn slot_count(&self) -> usize {
        self.slots.capacity()
    }

    pub(crate) fn id_at(&self, index: usize) -> Option<SessionId> {
        self.slots.contains(index).then_some(SessionId(index as u32))
    }

    pub(crate) fn get_mut(&mut self, id: SessionId) -> Option<&mut Session> {
        self.slots.get_mut(id.0 as usize)
    }

    /// Creates a session for a client that has none.
    pub(crate) fn open(
        &mut self,
        journal: &mut Journal,
        ClientKey { client_id, owner }: ClientKey,
        persistent: bool,
    ) -> SessionId {
        let number = persistent.then(|| SessionNumber(journal.next_offset()));
        let session = Session::new(client_id, owner, number);
        session.record_opening(journal);
        self.insert(session)
    }

    pub(crate) fn end(&mut self, journal: &mut Journal, id: SessionId) -> Session {
        let session = self.remove(id);
        if let Some(number) = session.number {
            journal.append(&Record::SessionEnded(number));
            self.note_ending(session.client_id.clone(), journal.gate());
        }
        session
    }

    pub(crate) fn insert(&mut self, session: Session) -> SessionId {
        let id =
            SessionId(self.slots.insert(session).try_into().expect("fewer than 2^32 sessions"));
        self.add_to_index(id);
        id
    }

    pub(crate) fn remove(&mut self, id: SessionId) -> Session {
        self.remove_from_index(id);
        let mut session = self.slots.remove(id.0 as usize);
        self.expiries.set(id, &mut session.expires_at, None);
        session
    }

    /// Gives a session to `owner`, who must have no other under its client id.
    pub(crate) fn pass_to(&mut self, journal: &mut Journal, id: SessionId, owner: &Owner) {
        if self[id].owner == *owner {
            return;
        }
        // An anonymous client's QoS 2 ids could make the new owner's publishes look like repeats.
        if self[id].owner == Owner::Anybody {
            self[id].release_receipts(journal);
        }
        self.set_owner(id, owner.clone());
        self[id].record_opening(journal);
    }

    pub(crate) fn set_owner(&mut self, id: SessionId, owner: Owner) {
        self.remove_from_index(id);
        self[id].short_names = super::short_names(&self[id].client_id, &owner);
        self[id].owner = owner;
        self.add_to_index(id);
    }

    fn add_to_index(&mut self, id: SessionId) {
        let session = &self.slots[id.0 as usize];
        self.name_bytes += session.name_bytes();
        if *self.by_client_id.entry(session.client_id.clone()).or_insert(id) != id {
            self.namesakes.insert(session.key(), id);
        }
    }

    fn remove_from_index(&mut self, id: SessionId) {
        let client = self[id].key();
        self.name_bytes -= self[id].name_bytes();
        if self.by_client_id.get(&client.client_id) != Some(&id) {
            self.namesakes.remove(&client);
            return;
        }
        let next = self.with_client_id(&client.client_id).nth(1);
        match next {
            Some(next) => {
                self.namesakes.remove(&self[next].key());
                self.by_client_id.insert(client.client_id, next);
            }
            None => _ = self.by_client_id.remove(&client.client_id),
        }
    }

    pub(crate) fn note_ending(&mut self, client_id: Arc<str>, gate: Gate) {
        self.ending.insert(client_id, gate);
    }

    /// The gate for telling `client_id` that it has no session and no will.
    pub(crate) fn ending_gate(&self, client_id: &str) -> Gate {
        self.ending.get(client_id).copied().unwrap_or_default()
    }

    pub(crate) fn forget_ended(&mut self, durable: Offset) {
        if !self.ending.is_empty() {
            self.ending.retain(|_, gate| !gate.is_open(durable));
            self.ending.shrink_to_fit();
        }
    }

    /// Schedules or cancels a session's expiry, by its disconnect time, its interval and `cap`.
    pub(crate) fn schedule_expiry(&mut self, id: SessionId, cap: Option<Duration>) {
        let session = &mut self.slots[id.0 as usize];
        let cap = cap.filter(|_| session.owner != Owner::Bridge);
        let asked = Some(session.presence.expiry_secs).filter(|secs| *secs != NEVER_EXPIRES);
        let lifetime =
            asked.map(|secs| Duration::from_secs(secs.into())).into_iter().chain(cap).min();
        let due = session.presence.closed_at.zip(lifetime).map(|(at, lifetime)| at.after(lifetime));
        self.expiries.set(id, &mut session.expires_at, due);
    }

    pub(crate) fn pop_expired(&mut self, now: Timestamp) -> Option<SessionId> {
        self.expiries.pop_due(now)
    }

    #[inline]
    pub(crate) fn note_progress(&mut self, id: SessionId) {
        if !std::mem::replace(&mut self[id].has_unrecorded_progress, true) {
            self.with_unrecorded_progress.push(id);
        }
    }

    pub(crate) fn record_progress(&mut self, journal: &mut Journal) {
        for id in self.with_unrecorded_progress.drain(..) {
            let Some(session) = self.slots.get_mut(id.0 as usize) else { continue };
            if session.has_unrecorded_progress {
                session.record_progress(journal);
            }
            session.inflight.shrink_if_empty();
        }
    }
}

impl Index<SessionId> for Sessions {
    type Output = Session;

    #[inline]
    fn index(&self, id: SessionId) -> &Session {
        &self.slots[id.0 as usize]
    }
}

impl IndexMut<SessionId> for Sessions {
    #[inline]
    fn index_mut(&mut self, id: SessionId) -> &mut Session {
        &mut self.slots[id.0 as usize]
    }
}
