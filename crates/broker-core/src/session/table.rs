//! All sessions, by client id.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use segment_store::Offset;
use slab::Slab;

use super::{NEVER_EXPIRES, Session, SessionNumber};
use crate::access::Owner;
use crate::journal::{Gate, Journal};
use crate::record::Record;
use crate::time::{Deadlines, Timestamp};

/// Names a session in memory, for as long as it lasts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SessionId(u32);

#[derive(Debug, Default)]
pub(crate) struct Sessions {
    slots: Slab<Session>,
    by_client_id: HashMap<Arc<str>, SessionId>,
    expiries: Deadlines<SessionId>,
    with_unrecorded_progress: Vec<SessionId>,
    /// Client ids whose session or will has ended in memory, though not yet on disk.
    ending: HashMap<Arc<str>, Gate>,
    serial: u64,
}

impl Sessions {
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn find(&self, client_id: &str) -> Option<SessionId> {
        self.by_client_id.get(client_id).copied()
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

    /// Slots are numbered from zero to here, and a session keeps its slot.
    pub(crate) fn slot_count(&self) -> usize {
        self.slots.capacity()
    }

    pub(crate) fn id_at(&self, index: usize) -> Option<SessionId> {
        self.slots.contains(index).then_some(SessionId(index as u32))
    }

    pub(crate) fn get_mut(&mut self, id: SessionId) -> Option<&mut Session> {
        self.slots.get_mut(id.0 as usize)
    }

    /// Begins a session for a client id that has none.
    pub(crate) fn open(
        &mut self,
        journal: &mut Journal,
        client_id: Arc<str>,
        owner: Owner,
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
        let client_id = session.client_id.clone();
        let id =
            SessionId(self.slots.insert(session).try_into().expect("fewer than 2^32 sessions"));
        self.by_client_id.insert(client_id, id);
        id
    }

    pub(crate) fn remove(&mut self, id: SessionId) -> Session {
        let mut session = self.slots.remove(id.0 as usize);
        self.expiries.set(id, &mut session.expires_at, None);
        self.by_client_id.remove(&session.client_id);
        session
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

    /// Schedules or cancels a session's expiry, by its presence and the broker's `cap`.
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
