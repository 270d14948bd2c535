//! Carries out the forwarder's side effects.

use std::collections::VecDeque;
use std::time::Instant;

use broker_core::dispatch::{
    BridgeSession, Letters, Markers, Receipt, Rejection, RemoteSession, bridge_client_id,
};
use broker_runtime::engine::Engine;
use mqtt_client::{Connection, SendError};
use mqtt_codec::{FilterBuf, Packet, PacketId};
use segment_store::Offset;

use super::forwarder::{Admission, Commit, Io, LetterError, SPARE_IDS};
use super::passage::Passage;
use super::plan::Plan;

/// With this many dead letters, no more are made of incoming messages, so that a remote broker
/// cannot fill the store with messages that nobody asked for.
const MAX_LETTERS: u64 = 10_000;
/// What a message in flight may cost beyond its own length: its header and its acknowledgements.
const FRAMING_BYTES: usize = 32;
/// A PUBREL and its PUBCOMP.
const RELEASE_BYTES: usize = 12;

/// Errors from a stopping engine are ignored, since it closes the local connection anyway.
pub(super) struct EngineIo<'a> {
    pub(super) engine: &'a Engine,
    pub(super) plan: &'a Plan,
    pub(super) passage: &'a Passage,
    pub(super) remote: &'a mut Connection,
    /// The commits that are not durable yet, oldest first.
    pub(super) commits: VecDeque<Receipt>,
    pub(super) committed: usize,
    /// Whether the lane waits for room on the link.
    pub(super) is_refused: bool,
}

impl EngineIo<'_> {
    pub(super) fn session<T>(&self, action: impl FnOnce(&mut BridgeSession<'_>) -> T) -> Option<T> {
        self.engine.queues(|queues| action(&mut queues.bridge(&self.plan.key))).ok()
    }

    /// Gives the other lanes the room that this one's connection had.
    pub(super) fn leave_pacer(&self) {
        self.passage.pacer.lock().set_in_flight(self.plan.rank, 0, None);
        self.passage.room.send_replace(());
    }
}

impl Io for EngineIo<'_> {
    fn send(&mut self, packet: &Packet<'_>) -> Result<(), SendError> {
        self.remote.send(packet)
    }

    fn ping(&mut self) {
        self.remote.confirm();
    }

    fn set_window(&mut self, window: u16) {
        self.session(|session| session.set_window(window));
    }

    fn spare_ids(&mut self) -> [PacketId; SPARE_IDS] {
        let any = || std::array::from_fn(|index| BridgeSession::packet_id(index as u64));
        self.session(|session| session.spare_ids()).unwrap_or_else(any)
    }

    fn admit(&mut self, bytes: usize, releasing: usize) -> Admission {
        let (Passage { dialer, trunk, pacer, .. }, bytes) = (self.passage, bytes as u64);
        if trunk.is_some() {
            return Admission::Now;
        }
        let allowance =
            dialer.ledger.allowance(dialer.index).filter(|_| !self.plan.lane.over_budget);
        let mut pacer = pacer.lock();
        // What is in flight may not have been written yet, and so may not have been charged. Its
        // answers are billed whether or not they are read, and for short messages outgrow the margin.
        let answer_bytes = pacer.in_flight() * FRAMING_BYTES + releasing * RELEASE_BYTES;
        let in_flight_bytes = (pacer.in_flight_bytes() + answer_bytes) as u64;
        let admission = match allowance {
            Some(left) if left.bytes > 0 && bytes > left.last_bytes => Admission::OverBudget,
            Some(left)
                if in_flight_bytes >= left.bytes || in_flight_bytes + bytes > left.last_bytes =>
            {
                Admission::Later
            }
            _ if pacer.admit(self.plan.rank) => Admission::Now,
            _ => Admission::Later,
        };
        self.is_refused = admission != Admission::Now;
        admission
    }

    fn note_sent(&mut self, bytes: usize, now: Instant) {
        if self.passage.trunk.is_none() {
            self.passage.pacer.lock().on_sent(self.plan.rank, bytes, now);
        }
    }

    fn note_in_flight(&mut self, count: usize, now: Instant) {
        self.is_refused = false;
        if self.passage.pacer.lock().set_in_flight(self.plan.rank, count, Some(now)) {
            self.passage.room.send_replace(());
        }
    }

    fn cede(&mut self, filters: &[FilterBuf]) {
        self.session(|session| session.set_ceded(filters));
        if let Some((trunk, place)) = self.passage.in_trunk(self.plan.rank) {
            trunk.skip(place, filters.into());
        }
    }

    fn record(&mut self, remote: &RemoteSession, markers: &Markers) {
        self.session(|session| {
            session.set_remote_session(remote);
            session.set_markers(markers);
        });
    }

    fn commit(&mut self) -> Commit {
        let Ok(receipt) = self.engine.queues(|queues| queues.receipt()) else {
            return Commit(usize::MAX);
        };
        self.commits.push_back(receipt);
        Commit(self.committed + self.commits.len())
    }

    fn is_committed(&self, commit: Commit) -> bool {
        commit.0 <= self.committed
    }

    fn count_stored_before(&mut self, deliveries: &[PacketId], end: Offset) -> usize {
        let count = |session: &mut BridgeSession<'_>| {
            deliveries.iter().filter(|id| session.is_stored_before(**id, end)).count()
        };
        self.session(count).unwrap_or(0)
    }

    fn dead_letter_incoming(&mut self, rejection: Rejection<'_>) -> Result<(), LetterError> {
        let super::Bridge { name, dead_letters, .. } = &self.plan.bridge;
        let kept = self.engine.queues(|queues| {
            if queues.count_letters(Letters::Dispatcher(&bridge_client_id(name))) >= MAX_LETTERS {
                return Err(LetterError::TooMany);
            }
            let mut session = queues.bridge(&self.plan.key);
            let is_hopeless = rejection.payload.len() as u64 > session.store_bytes() / 2;
            let obstacle = if is_hopeless { LetterError::TooLarge } else { LetterError::NoRoomYet };
            session.set_aside_incoming(rejection, dead_letters).map_err(|_| obstacle)
        });
        kept.unwrap_or(Err(LetterError::NoRoomYet))
    }

    fn dead_letter(&mut self, rejection: Rejection<'_>, delivery: Option<PacketId>) -> bool {
        let kept = self.session(|session| {
            let kept = session.set_aside(rejection, &self.plan.bridge.dead_letters);
            kept.map(|()| delivery.map(|id| session.give_up(id)))
        });
        matches!(kept, Some(Ok(_)))
    }
}
