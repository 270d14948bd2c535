//! A forwarder's initial and shared state.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use broker_core::Settings;
use broker_core::dispatch::{Markers, Prefixes, RemoteSession};
use mqtt_codec::{FilterBuf, PacketId, QoS, Version};
use parking_lot::Mutex;
use segment_store::Offset;

use super::echo::{Echoes, NoLocal};
use super::filters::Removal;
use super::handshake::MarkerSupport;
use super::parked::ParkedStages;
use super::poison::PoisonDetector;
use super::requests::Requests;
use super::stale_ids::{IdReleaser, StaleIds};
use super::{Io, ToCore};
use crate::bridge::plan::Plan;

/// A bridge holds at most `max_total_pending_bytes` divided by this in each direction, shared
/// equally between its lanes.
pub(super) const MEMORY_SHARE: usize = 16;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Negotiated {
    pub(crate) version: Version,
    pub(crate) has_session: bool,
    /// Whether a resumed session is certainly that of the last connection, with the same protocol.
    pub(crate) is_unbroken: bool,
    /// Whether the remote broker sends the bridge's own messages back.
    pub(crate) echoes: bool,
    /// Whether the connection is compressed, which also shows that the remote broker is Holdfast.
    pub(crate) is_compressed: bool,
    /// Whether it is a lane of a trunk, which does its own pacing.
    pub(crate) is_trunk: bool,
    pub(crate) receive_maximum: u16,
    pub(crate) max_qos: QoS,
    pub(crate) retains: bool,
    /// How long the remote broker keeps the session after a connection, unless that is for ever.
    pub(crate) session_expiry_secs: Option<u32>,
}

/// What the core has stored from earlier connections.
#[derive(Default)]
pub(crate) struct StoredState {
    pub(crate) session: RemoteSession,
    pub(crate) markers: Markers,
    pub(crate) prefixes: Prefixes,
    pub(crate) ceded: Vec<FilterBuf>,
    pub(crate) receipts: Vec<PacketId>,
    pub(crate) releases: Vec<PacketId>,
    /// Each unfinished delivery, and whether it is to be resent at QoS 2.
    pub(crate) deliveries: Vec<(PacketId, bool)>,
    pub(crate) next_sequence: u64,
    pub(crate) log_end: Offset,
    /// The ranks of the lanes that the link carries.
    pub(crate) carried: Vec<usize>,
}

/// What the lanes of one bridge know of each other.
#[derive(Default)]
pub(crate) struct Siblings {
    /// The ranks of the lanes whose filters the remote broker has granted in this run.
    pub(super) subscribed: Mutex<BTreeSet<usize>>,
    /// What one lane sends may come back on another.
    pub(super) echoes: Mutex<Echoes>,
}

/// What a lane keeps in memory between connections. Losing it costs only time and duplicates.
#[derive(Default)]
pub(crate) struct RunState {
    /// Whether the client id was generated in this run, so that no other store can have used it.
    pub(super) has_new_id: bool,
    pub(super) stale: StaleIds,
    /// After a restore, messages stored before this offset may have been sent already.
    pub(super) repeats_end: Option<Offset>,
    pub(super) marker_support: MarkerSupport,
    pub(crate) is_subscribed: bool,
    pub(super) removal: Removal,
    pub(super) has_warned_of_window: bool,
    pub(super) poison: PoisonDetector,
    pub(super) parked_stages: ParkedStages,
    pub(super) no_local: NoLocal,
    /// Whether an MQTT 3 broker has answered a SUBSCRIBE at QoS 2, once that is known.
    pub(super) has_qos2: Option<bool>,
    pub(super) has_warned_of_expiry: bool,
    pub(super) siblings: Arc<Siblings>,
}

impl RunState {
    pub(crate) fn new(has_new_id: bool, siblings: Arc<Siblings>) -> Self {
        Self { has_new_id, siblings, ..Self::default() }
    }
}

pub(super) struct Context<'a> {
    pub(super) plan: &'a Plan,
    pub(super) settings: &'a Settings,
    pub(super) remote: Negotiated,
    pub(super) run: &'a mut RunState,
    pub(super) session: RemoteSession,
    pub(super) markers: Markers,
    /// Whether `session` or `markers` has changed since it was last stored.
    pub(super) is_unrecorded: bool,
    pub(super) prefixes: Prefixes,
    /// The remote filters whose messages come on more urgent lanes too, and are thrown away here.
    pub(super) ceded: Vec<FilterBuf>,
    pub(super) carried: Vec<usize>,
    pub(super) releaser: IdReleaser,
    /// The end of the log when the connection began.
    pub(super) log_end: Offset,
    /// Which part sent each unanswered ping.
    pub(super) pings: VecDeque<Ping>,
    pub(super) requests: Requests,
    pub(super) to_core: ToCore,
    pub(super) counters: Counters,
    /// Messages that this connection has forwarded at QoS 1 or 2, in either direction.
    pub(super) forwarded: u64,
    pub(super) has_progressed: bool,
    pub(super) is_cloned: bool,
}

pub(super) enum Ping {
    Outbound,
    Filters,
    /// It follows a SUBSCRIBE at QoS 2 that has had no answer.
    Qos2,
}

/// Counts not yet added to the bridge's status.
#[derive(Default)]
pub(super) struct Counters {
    pub(super) sent: u64,
    pub(super) received: u64,
    pub(super) dropped: u64,
    pub(super) repeats: u64,
    pub(super) restores: u64,
    pub(super) clones: u64,
    pub(super) error: Option<String>,
}

impl Context<'_> {
    pub(super) fn warn(&mut self, what: String) {
        tracing::warn!("{what}");
        self.counters.error = Some(what);
    }

    pub(super) fn record(&mut self, io: &mut impl Io) {
        if std::mem::take(&mut self.is_unrecorded) {
            io.record(&self.session, &self.markers);
        }
    }

    pub(super) fn ping(&mut self, asker: Ping, io: &mut impl Io) {
        self.pings.push_back(asker);
        io.ping();
    }

    /// The most bytes of messages to hold for one direction. One message always fits.
    pub(super) fn held_bytes(&self) -> usize {
        (self.settings.max_total_pending_bytes / MEMORY_SHARE / self.plan.mappings.len()).max(1)
    }
}
