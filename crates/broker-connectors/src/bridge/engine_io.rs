//! Carries out the forwarder's side effects.

use std::collections::VecDeque;

use broker_core::dispatch::{
    BridgeSession, Letters, Markers, Receipt, Rejection, RemoteSession, bridge_client_id,
};
use broker_runtime::engine::Engine;
use mqtt_client::{Connection, SendError};
use mqtt_codec::{Packet, PacketId};
use segment_store::Offset;

use super::forwarder::{Commit, Io, LetterError};
use super::settings::Plan;

/// With this many dead letters, no more are made of incoming messages, so that a remote broker
/// cannot fill the store with messages that nobody asked for.
const MAX_LETTERS: u64 = 10_000;

/// Errors from a stopping engine are ignored, since it closes the local connection anyway.
pub(super) struct EngineIo<'a> {
    pub(super) engine: &'a Engine,
    pub(super) plan: &'a Plan,
    pub(super) remote: &'a mut Connection,
    /// The commits that are not durable yet, oldest first.
    pub(super) commits: VecDeque<Receipt>,
    pub(super) committed: usize,
}

impl EngineIo<'_> {
    fn session<T>(&self, action: impl FnOnce(&mut BridgeSession<'_>) -> T) -> Option<T> {
        self.engine.queues(|queues| action(&mut queues.bridge(&self.plan.bridge.name))).ok()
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

    fn spare_ids(&mut self) -> [PacketId; 4] {
        self.session(|session| session.spare_ids())
            .unwrap_or([0, 1, 2, 3].map(BridgeSession::packet_id))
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
            let mut session = queues.bridge(name);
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
