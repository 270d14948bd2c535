//! A *passage*: one spell of a bridge's use of one link, and what its lanes share meanwhile.
//!
//! With a trunk, or with `one_session`, it lasts as long as that connection. Otherwise each lane connects and reconnects
//! by itself, and the passage lasts until none is connected.

use std::sync::Arc;
use std::time::Duration;

use mqtt_client::Connection;
use mqtt_trunk::Control;
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::sync::watch;

use super::forwarder::Negotiated;
use super::pacer::Pacer;
use super::remote::Dialer;

pub(super) struct Passage {
    pub(super) dialer: Arc<Dialer>,
    /// The ranks of the lanes that it carries, in the order of a trunk's offer.
    pub(super) lanes: Vec<usize>,
    pub(super) trunk: Option<Control>,
    /// Whether all its lanes go over one connection, and none may connect by itself.
    pub(super) is_joint: bool,
    pub(super) pacer: Mutex<Pacer>,
    /// Changes whenever a lane that the pacer has refused should ask again.
    pub(super) room: watch::Sender<()>,
    pub(super) state: watch::Sender<State>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct State {
    pub(super) is_over: bool,
    /// Whether a budget is spent, so that only the lanes with `over_budget` go on.
    pub(super) is_spent: bool,
    /// Whether the link has gone silent, so that another should be tried first.
    pub(super) is_silent: bool,
    /// How long to wait before the next passage, if a lane has said.
    pub(super) delay: Option<Duration>,
    /// Why the trunk ended, which its lanes cannot see.
    pub(super) cause: Option<String>,
    /// Whether a lane of the trunk was refused. Only a new trunk can try it again.
    pub(super) has_refused_lane: bool,
    seats: usize,
}

/// How a lane gets its first connection in a passage.
pub(super) enum Start {
    Connected(Box<(Connection, Negotiated)>),
    /// A lane of a trunk, or with what was negotiated for it, of a shared connection.
    Stream(DuplexStream, Option<Negotiated>),
    Dial,
}

/// Held by a lane while it is connected, or on its first attempt.
pub(super) struct Seat {
    pub(super) passage: Arc<Passage>,
    /// Whether the lane is done with the passage. Otherwise a joint one must end, so that the lane can
    /// be opened again in the next.
    pub(super) is_done: bool,
}

impl Passage {
    pub(super) fn new(
        dialer: Arc<Dialer>,
        lanes: Vec<usize>,
        all_lanes: usize,
        trunk: Option<Control>,
        is_joint: bool,
    ) -> Self {
        let (pacer, room, state) =
            (Mutex::new(Pacer::new(all_lanes)), Default::default(), Default::default());
        Self { dialer, lanes, trunk, is_joint, pacer, room, state }
    }

    pub(super) fn seat(self: &Arc<Self>) -> Seat {
        self.state.send_modify(|state| state.seats += 1);
        Seat { passage: self.clone(), is_done: false }
    }

    pub(super) fn end(&self) {
        self.state.send_modify(|state| state.is_over = true);
    }

    pub(super) async fn until(&self, is_wanted: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(is_wanted).await;
    }

    /// The trunk, and the place in it of the lane of this rank.
    pub(super) fn in_trunk(&self, rank: usize) -> Option<(&Control, usize)> {
        self.trunk.as_ref().zip(self.lanes.iter().position(|lane| *lane == rank))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let ends_all = self.passage.is_joint && !self.is_done;
        self.passage.state.send_modify(|state| {
            state.seats -= 1;
            state.is_over |= state.seats == 0 || ends_all;
        });
    }
}
