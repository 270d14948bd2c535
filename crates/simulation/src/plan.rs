//! What a seed decides before its run begins.
//!
//! Each run omits some features altogether (swarm testing): a bug that needs a quiet subscriber or
//! a slow disk would rarely show in an even mix of everything.

mod history;

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::time::Duration;

use broker_core::access::{BridgeOptions, Login};
use broker_core::{Settings, WhenFull};
use fastrand::Rng;
use mqtt_codec::{QoS, Version};

pub(crate) use self::history::{GUEST, HistoryPlan, Kind, Reading};
use crate::chance::Chance;
use crate::report::Count;

pub(crate) const TOPICS: [&str; 6] = ["a/1", "a/2", "b/1", "b/2/x", "order.new", "order.paid"];
pub(crate) const FILTERS: [&str; 6] = ["#", "a/+", "+/1", "a/1", "b/#", "order.new"];
pub(crate) const GROUPS: [&str; 2] = ["$share/x/a/+", "$share/y/#"];

/// A session expiry interval that never ends.
pub(crate) const NEVER: u32 = u32::MAX;
/// No will, session or post of a run waits longer than this, and no message lives longer.
pub(crate) const LONGEST_WAIT_SECS: u32 = 30;

/// The Maximum Packet Size of a connection that has one.
pub(crate) const SMALL_PACKET_BYTES: NonZeroU32 = NonZeroU32::new(80).unwrap();
/// The smallest `max_bytes` that a log accepts.
pub(crate) const BOUND_BYTES: u64 = 1 << 20;

const CRASH_TRIGGERS: [Count; 7] = [
    Count::Connections,
    Count::SubscriptionChanges,
    Count::Releases,
    Count::RetainedDeliveries,
    Count::DowngradedDeliveries,
    Count::GroupDeliveries,
    Count::DeadLetters,
];

const LEVELS: [QoS; 3] = [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce];

#[derive(Debug, Clone)]
pub(crate) struct Plan {
    pub(crate) settings: Settings,
    pub(crate) segment_bytes: u64,
    pub(crate) snapshot_interval_bytes: u64,
    pub(crate) bound: Option<Bound>,
    pub(crate) has_sync_interval: bool,
    pub(crate) opening: Opening,
    pub(crate) steps: u32,
    pub(crate) weights: Vec<(Action, u32)>,
    pub(crate) power_cut_percent: u32,
    /// How often a disk fault also hits the recovery after a crash.
    pub(crate) strikes_recovery_one_in: u32,
    /// How often the wall clock is set anew while the broker is down.
    pub(crate) sets_clock_one_in: u32,
    /// An event after which the broker is often crashed at once, to catch an answer sent too early.
    pub(crate) crash_after: Option<Count>,
    pub(crate) topics: Vec<&'static str>,
    pub(crate) max_payload_bytes: usize,
    pub(crate) max_will_bytes: usize,
    /// NACKs in a row that make a dead letter. None for a run with no dispatchers.
    pub(crate) attempts: Option<NonZeroU32>,
    pub(crate) clients: Vec<Behaviour>,
    /// None for a run in which nobody reads a history.
    pub(crate) history: Option<HistoryPlan>,
}

/// What keeps the log within [`BOUND_BYTES`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bound {
    MaxBytes,
    SmallDisk,
}

/// A scripted start, to reach limits that random steps never would.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Opening {
    None,
    /// So many retained topics that a snapshot takes several batches.
    Crowd,
    /// So many deliveries during one stall of the disk that the reserved packet ids run out.
    Flood,
    /// A client lowers its Maximum Packet Size below an unfinished QoS 2 delivery.
    LoweredLimit,
    /// A backlog fills the store in stages, with a trickle of messages at each.
    Trickle,
    /// A history is sent several times what the store holds, and then a trickle.
    Overflow,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    ClientActs,
    ClientReads,
    SocketTurns,
    /// Every client and socket gets a turn, while the disk does nothing.
    NetworkRuns,
    LinkIsCut,
    CommitGoesOn,
    FetchGoesOn,
    Reclaim,
    ConsumerActs,
    OperatorActs,
    DiskStalls,
    Tick,
    TimeJumps,
    WallClockRewinds,
    WallClockAdvances,
    /// To 1970, years ahead, or right.
    WallClockIsSet,
    /// New access rules, which last until the broker restarts unless they forbid something.
    RulesChange,
    Crash,
    DiskFault,
    CleanStop,
}

/// How one client behaves. A `one_in` of 0 is never.
#[derive(Debug, Clone)]
pub(crate) struct Behaviour {
    pub(crate) version: Version,
    pub(crate) login: Login,
    /// The session expiry intervals that it asks for. In MQTT 3, 0 is a clean session.
    pub(crate) expiries_secs: &'static [u32],
    pub(crate) starts_clean_one_in: u32,
    pub(crate) keep_alive_secs: u16,
    pub(crate) receive_maximum: Option<NonZeroU16>,
    pub(crate) topic_aliases: u16,
    pub(crate) limits_packets_one_in: u32,
    pub(crate) socket_bytes: usize,
    pub(crate) has_will_one_in: u32,
    pub(crate) publishes_one_in: u32,
    pub(crate) publish_levels: &'static [QoS],
    pub(crate) retains_one_in: u32,
    pub(crate) filters: Vec<&'static str>,
    /// For a reader of the history, in place of `filters`.
    pub(crate) reading: Option<Reading>,
    pub(crate) subscribe_levels: &'static [QoS],
    pub(crate) resubscribes_one_in: u32,
    pub(crate) stops_reading_one_in: u32,
    pub(crate) leaves_one_in: u32,
    pub(crate) returns_one_in: u32,
    /// The client delays its acknowledgements, perhaps until its next connection.
    pub(crate) is_lazy: bool,
}

impl Plan {
    pub(crate) fn new(rng: &mut Rng) -> Self {
        // A fixed memory size, so that a seed replays on any machine.
        let mut settings = Settings::for_memory(16 << 30);
        settings.max_inflight = nonzero(rng.pick(&[1, 2, 5, 128]));
        settings.receive_maximum = nonzero(rng.pick(&[2, 8, 1024]));
        settings.max_pending_bytes = rng.pick(&[1, 300, 8 << 20, 8 << 20]);
        settings.max_queue_depth = NonZeroUsize::new(rng.pick(&[0, 0, 2]));
        settings.will_grace = Duration::from_secs(rng.pick(&[2, LONGEST_WAIT_SECS.into()]));
        settings.retention = Some(Duration::from_secs(LONGEST_WAIT_SECS.into()));
        settings.acknowledges_only_by_commit = rng.one_in(10);

        let segment_bytes = rng.pick(&[600, 2000, 2000, 6000, 20_000]);
        let opening =
            rng.pick_weighted(&[(Opening::None, 97), (Opening::Crowd, 2), (Opening::Flood, 1)]);
        let has_groups = rng.bool();
        let mut clients =
            Vec::from_iter((0..rng.u8(2..7)).map(|_| Behaviour::new(rng, has_groups)));
        // One client must keep its session and subscriptions, or few messages are ever guaranteed.
        clients[0].keep_session();
        clients[1].publishes_one_in = 1;
        if rng.one_in(4) {
            clients.push(Behaviour::bridge(rng));
        }
        let attempts = NonZeroU32::new(rng.pick(&[0, 0, 0, 1, 2, 3]));
        let plan = Self {
            settings,
            segment_bytes,
            bound: None,
            has_sync_interval: false,
            snapshot_interval_bytes: segment_bytes / 4 * rng.pick(&[3, 3, 1]),
            opening,
            steps: rng.u32(500..4000),
            weights: weights(rng, attempts.is_some()),
            power_cut_percent: rng.pick(&[30, 60, 100]),
            strikes_recovery_one_in: rng.pick(&[0, 2, 5]),
            sets_clock_one_in: rng.pick(&[0, 2, 6]),
            crash_after: rng.one_in(3).then(|| rng.pick(&CRASH_TRIGGERS)),
            topics: some_of(rng, &TOPICS),
            max_payload_bytes: rng.pick(&[10, 100, 100, 700]),
            max_will_bytes: 0,
            attempts,
            clients,
            history: None,
        };
        let mut plan = match rng.u8(..50) {
            0..6 => plan.with_low_disk(rng),
            6 => Self { opening: Opening::LoweredLimit, ..plan },
            7 => plan.with_dashboard(),
            8 => Self { opening: Opening::Trickle, ..plan.with_low_disk(rng) },
            9 => Self { opening: Opening::Overflow, ..plan.with_low_disk(rng) },
            _ => plan,
        };
        if plan.opening == Opening::None {
            plan.has_sync_interval = rng.one_in(8);
            let cap_bytes = (plan.max_payload_bytes as u64 + 200) * rng.pick(&[1, 3, 8]);
            plan.settings.max_backlog_bytes = rng.one_in(8).then_some(cap_bytes);
            if rng.u8(..5) < 2 {
                plan = plan.with_history(rng);
            }
        }
        if plan.opening == Opening::Overflow || (plan.opening == Opening::Trickle && rng.bool()) {
            plan.settings.history.push(history::history(&["$bulk", "$aside/0"]));
        }
        plan
    }

    /// Uses a clean QoS 0 subscriber that keeps resubscribing, and so getting retained messages.
    fn with_dashboard(mut self) -> Self {
        self.clients[0] = Behaviour {
            expiries_secs: &[0],
            filters: vec!["#"],
            subscribe_levels: &LEVELS[..1],
            resubscribes_one_in: 1,
            ..Behaviour::plain()
        };
        self.clients[1] = Behaviour {
            publishes_one_in: 1,
            publish_levels: &LEVELS[2..],
            retains_one_in: 4,
            returns_one_in: 4,
            ..Behaviour::plain()
        };
        Self { crash_after: Some(Count::DowngradedDeliveries), ..self }
    }

    /// Limits the disk space, and makes messages large enough to fill it.
    fn with_low_disk(mut self, rng: &mut Rng) -> Self {
        self.clients
            .iter_mut()
            .for_each(|client| client.socket_bytes = client.socket_bytes.max(20_000));
        self.settings.when_full = rng.pick(&[WhenFull::Refuse, WhenFull::DropOldest]);
        Self {
            bound: Some(rng.pick(&[Bound::MaxBytes, Bound::SmallDisk])),
            opening: Opening::None,
            segment_bytes: BOUND_BYTES / 16,
            snapshot_interval_bytes: BOUND_BYTES / 16 / 4 * 3,
            max_payload_bytes: 20_000,
            // A few such wills use up a full store's allowance, so that the next must wait.
            max_will_bytes: 8000,
            ..self
        }
    }
}

impl Behaviour {
    /// A client that keeps its session, and does only what it is told to.
    pub(crate) fn plain() -> Self {
        Self {
            version: Version::V3_1_1,
            login: Login::Unchecked,
            expiries_secs: &[NEVER],
            starts_clean_one_in: 0,
            keep_alive_secs: 0,
            receive_maximum: None,
            topic_aliases: 0,
            limits_packets_one_in: 0,
            socket_bytes: usize::MAX,
            has_will_one_in: 0,
            publishes_one_in: 0,
            publish_levels: &LEVELS,
            retains_one_in: 0,
            filters: Vec::new(),
            reading: None,
            subscribe_levels: &LEVELS,
            resubscribes_one_in: 0,
            stops_reading_one_in: 0,
            leaves_one_in: 0,
            returns_one_in: 1,
            is_lazy: false,
        }
    }

    fn new(rng: &mut Rng, has_groups: bool) -> Self {
        let version = rng.pick(&[Version::V3_1_1, Version::V5]);
        let expiries: &[&[u32]] = match version {
            Version::V5 => &[&[NEVER], &[NEVER], &[0], &[LONGEST_WAIT_SECS], &[0, 5, NEVER, NEVER]],
            _ => &[&[NEVER], &[NEVER], &[0], &[0, NEVER]],
        };
        // Only a subscription identifier tells a group's deliveries from a session's own.
        let filters = match (has_groups && !rng.one_in(3), version) {
            (false, _) => some_of(rng, &FILTERS),
            (true, Version::V5) => [some_of(rng, &GROUPS), some_of(rng, &FILTERS)].concat(),
            (true, _) => vec![rng.pick(&GROUPS)],
        };
        let levels = [&LEVELS[..], &LEVELS[1..], &LEVELS[..1], &LEVELS[1..2], &LEVELS[2..]];
        Self {
            version,
            login: if rng.bool() { Login::Unchecked } else { Login::User("fleet".into()) },
            expiries_secs: rng.pick(expiries),
            starts_clean_one_in: rng.pick(&[0, 0, 0, 6]),
            keep_alive_secs: rng.pick(&[0, 0, 10]),
            receive_maximum: NonZeroU16::new(rng.pick(&[0, 1, 3])),
            topic_aliases: rng.pick(&[0, 0, 2]),
            limits_packets_one_in: if version == Version::V5 && !has_groups {
                rng.pick(&[0, 0, 2])
            } else {
                0
            },
            socket_bytes: rng.pick(&[40, 400, usize::MAX, usize::MAX]),
            has_will_one_in: rng.pick(&[0, 1, 2]),
            publishes_one_in: rng.pick(&[0, 1, 2, 6]),
            publish_levels: rng.pick(&levels),
            retains_one_in: rng.pick(&[0, 2, 10]),
            filters,
            reading: None,
            subscribe_levels: rng.pick(&levels),
            resubscribes_one_in: rng.pick(&[0, 6, 30]),
            stops_reading_one_in: rng.pick(&[0, 0, 20]),
            leaves_one_in: rng.pick(&[0, 5, 20, 60]),
            returns_one_in: rng.pick(&[1, 1, 3, 40]),
            is_lazy: rng.one_in(3),
        }
    }

    /// The local end of a bridge, which gets every message at the QoS that it subscribed at.
    fn bridge(rng: &mut Rng) -> Self {
        let mut options = BridgeOptions::new(rng.pick(&[1, 3, 128]));
        options.keeps_qos0 = !rng.one_in(3);
        Self {
            login: Login::Bridge(options),
            expiries_secs: &[NEVER],
            starts_clean_one_in: 0,
            subscribe_levels: rng.pick(&[&LEVELS[1..2], &LEVELS[2..]]),
            ..Self::new(rng, false)
        }
    }

    /// For a bridge: messages of this QoS or higher are raised to the subscription's QoS.
    pub(crate) fn raises_from(&self) -> Option<QoS> {
        let Login::Bridge(options) = &self.login else { return None };
        Some(if options.keeps_qos0 { QoS::AtMostOnce } else { QoS::AtLeastOnce })
    }

    fn keep_session(&mut self) {
        self.expiries_secs = &[NEVER];
        (self.starts_clean_one_in, self.resubscribes_one_in) = (0, 0);
        if self.subscribe_levels.contains(&QoS::AtMostOnce) {
            self.subscribe_levels = &LEVELS[1..];
        }
    }
}

fn weights(rng: &mut Rng, has_consumers: bool) -> Vec<(Action, u32)> {
    let mut weigh = |action, choices: &[u32]| (action, rng.pick(choices));
    vec![
        weigh(Action::ClientActs, &[150, 300]),
        weigh(Action::ClientReads, &[100, 200]),
        weigh(Action::SocketTurns, &[100, 200]),
        weigh(Action::NetworkRuns, &[20, 100, 200]),
        weigh(Action::LinkIsCut, &[0, 2, 8]),
        weigh(Action::CommitGoesOn, &[60, 200, 400]),
        weigh(Action::FetchGoesOn, &[30, 200]),
        weigh(Action::Reclaim, &[5, 50]),
        weigh(Action::ConsumerActs, if has_consumers { &[60, 200] } else { &[0] }),
        weigh(Action::DiskStalls, &[0, 3, 10]),
        weigh(Action::Tick, &[10, 50]),
        weigh(Action::TimeJumps, &[0, 1, 4]),
        weigh(Action::WallClockRewinds, &[0, 0, 1]),
        weigh(Action::WallClockAdvances, &[0, 0, 1]),
        weigh(Action::WallClockIsSet, &[0, 0, 1]),
        weigh(Action::RulesChange, &[0, 0, 1, 6]),
        weigh(Action::Crash, &[0, 1, 2, 6]),
        weigh(Action::DiskFault, &[0, 1, 2, 6]),
        weigh(Action::CleanStop, &[0, 1]),
    ]
}

/// At least one of `all`.
fn some_of(rng: &mut Rng, all: &[&'static str]) -> Vec<&'static str> {
    let mut some = all.to_vec();
    rng.shuffle(&mut some);
    some.truncate(rng.usize(1..=all.len()));
    some
}

fn nonzero(count: u16) -> NonZeroU16 {
    NonZeroU16::new(count).expect("no limit is zero")
}
