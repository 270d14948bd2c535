//! A running bridge's parts, and its status, which its task writes and the API reads.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use broker_core::admin::Backlog;
use broker_core::dispatch::{DEFAULT_LANE, Letters, bridge_client_id, lane_id};
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use parking_lot::Mutex;

use super::passage::Passage;
use super::remote::{Caller, Dialer};
use super::secrets::without_query;
use super::status::{BridgeState, BridgeStatus, LaneStatus, LinkStatus};

pub(super) struct Monitor {
    pub(super) engine: Engine,
    name: String,
    /// By rank.
    pub(super) lanes: Vec<Arc<Caller>>,
    pub(super) dialers: Vec<Arc<Dialer>>,
    board: Mutex<Board>,
}

#[derive(Clone)]
struct Board {
    /// Each lane's state and counts, as if it were a bridge.
    lanes: Vec<BridgeStatus>,
    /// The ranks of the lanes whose first attempt in this passage is not over.
    starting: Vec<usize>,
    link: Option<usize>,
    link_errors: Vec<Option<String>>,
    lane_errors: Vec<Option<String>>,
    is_over_budget: bool,
    last_error: Option<String>,
    state: (BridgeState, Instant),
}

impl Board {
    fn is_connected(&self) -> bool {
        self.starting.is_empty() && self.lanes.iter().any(|lane| lane.state.is_connected())
    }

    fn state(&self) -> BridgeState {
        match self.lanes.iter().any(|lane| lane.state == BridgeState::FarEndFull) {
            _ if self.is_over_budget => BridgeState::OverBudget,
            true => BridgeState::FarEndFull,
            false if self.is_connected() => BridgeState::Connected,
            false => BridgeState::Connecting,
        }
    }
}

impl Monitor {
    pub(super) fn new(
        engine: &Engine,
        name: &str,
        lanes: Vec<Arc<Caller>>,
        dialers: Vec<Arc<Dialer>>,
    ) -> Self {
        let lane = BridgeStatus { state: BridgeState::Connecting, ..BridgeStatus::default() };
        let board = Mutex::new(Board {
            lanes: vec![lane; lanes.len()],
            starting: Vec::new(),
            link: None,
            link_errors: vec![None; dialers.len()],
            lane_errors: vec![None; lanes.len()],
            is_over_budget: false,
            last_error: None,
            state: (BridgeState::Connecting, Instant::now()),
        });
        Self { engine: engine.clone(), name: name.into(), lanes, dialers, board }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Board) -> T) -> T {
        let mut board = self.board.lock();
        let result = change(&mut board);
        if board.state() != board.state.0 {
            board.state = (board.state(), Instant::now());
        }
        result
    }

    /// Changes the status of a lane that has had a connection.
    pub(super) fn update(&self, rank: usize, change: impl FnOnce(&mut BridgeStatus)) {
        self.change(|board| {
            change(&mut board.lanes[rank]);
            board.starting.retain(|other| *other != rank);
            board.lane_errors[rank] = None;
            board.last_error = board.lanes[rank].last_error.take().or(board.last_error.take());
        });
    }

    /// Notes that a lane could not connect. Returns whether that is for a new cause.
    pub(super) fn note_lane_error(&self, rank: usize, cause: &str) -> bool {
        self.change(|board| {
            (board.lanes[rank].state, board.last_error) =
                (BridgeState::Connecting, Some(cause.into()));
            board.starting.retain(|other| *other != rank);
            board.lane_errors[rank].replace(cause.into()).is_none_or(|last| last != cause)
        })
    }

    /// Returns whether the link's last error was a different one.
    pub(super) fn note_link_error(&self, link: usize, cause: &str) -> bool {
        self.change(|board| {
            board.link_errors[link].replace(cause.into()).is_none_or(|last| last != cause)
        })
    }

    /// Notes that a link has failed while none is in use.
    pub(super) fn note_no_link(&self, cause: String) {
        self.change(|board| {
            board.lanes.iter_mut().for_each(|lane| lane.state = BridgeState::Connecting);
            board.last_error = Some(cause);
        });
    }

    pub(super) fn set_link(&self, passage: Option<&Passage>, is_over_budget: bool) {
        self.change(|board| {
            board.starting = passage.map(|passage| passage.lanes.clone()).unwrap_or_default();
            (board.link, board.is_over_budget) =
                (passage.map(|passage| passage.dialer.index), is_over_budget);
        });
    }

    pub(super) fn set_over_budget(&self) {
        self.change(|board| (board.is_over_budget, board.starting) = (true, Vec::new()));
    }

    pub(super) fn is_connected(&self) -> bool {
        self.board.lock().is_connected()
    }

    pub(super) fn read(&self) -> Result<BridgeStatus, Error> {
        let board = self.board.lock().clone();
        let live = self.lanes.iter().filter(|lane| !lane.has_ended.load(Relaxed));
        let lanes = live.map(|lane| {
            let (plan, counts) = (&lane.plan, &board.lanes[lane.plan.rank]);
            LaneStatus {
                name: plan.lane.name.clone(),
                is_removed: plan.is_removed,
                is_connected: counts.version.is_some(),
                messages_sent: counts.messages_sent,
                messages_received: counts.messages_received,
                ..LaneStatus::default()
            }
        });
        let links = Vec::from_iter(self.dialers.iter().map(|dialer| self.link(dialer, &board)));
        let sum = |count: fn(&BridgeStatus) -> u64| board.lanes.iter().map(count).sum();
        let status = BridgeStatus {
            name: self.name.clone(),
            url: Some(links[board.link.unwrap_or(0)].url.clone()),
            state: board.state.0,
            is_connected: board.is_connected(),
            state_age: board.state.1.elapsed(),
            last_error: board.last_error.clone(),
            version: board.lanes.iter().find_map(|lane| lane.version),
            is_compressed: board.lanes.iter().any(|lane| lane.is_compressed),
            link_bytes_sent: links.iter().map(|link| link.bytes_sent).sum(),
            link_bytes_received: links.iter().map(|link| link.bytes_received).sum(),
            messages_sent: sum(|lane| lane.messages_sent),
            messages_received: sum(|lane| lane.messages_received),
            messages_dropped: sum(|lane| lane.messages_dropped),
            possible_repeats: sum(|lane| lane.possible_repeats),
            // One restore or one clone is noticed by each lane.
            restores_noticed: board
                .lanes
                .iter()
                .map(|lane| lane.restores_noticed)
                .max()
                .unwrap_or(0),
            clones_noticed: board.lanes.iter().map(|lane| lane.clones_noticed).max().unwrap_or(0),
            connections: board.lanes.iter().map(|lane| lane.connections).max().unwrap_or(0),
            lanes: lanes.collect(),
            budget: self.dialers[0].ledger.status(None),
            links,
            ..BridgeStatus::default()
        };
        with_stored(&self.engine, status)
    }

    fn link(&self, dialer: &Dialer, board: &Board) -> LinkStatus {
        let (plan, index) = (&dialer.plan, dialer.index);
        let lanes = plan.lanes.iter().map(|rank| &self.lanes[*rank].plan);
        LinkStatus {
            name: plan.name.clone(),
            url: without_query(&plan.options.url),
            is_in_use: board.link == Some(index),
            lanes: lanes
                .filter(|lane| !lane.is_removed)
                .map(|lane| lane.lane.name.clone())
                .collect(),
            budget: dialer.ledger.status(Some(index)),
            max_bytes_per_second: plan.max_bytes_per_second,
            bytes_sent: plan.options.traffic.sent_bytes(),
            bytes_received: plan.options.traffic.received_bytes(),
            last_error: board.link_errors[index].clone(),
        }
    }
}

/// The status of a bridge that is not running, with a lane for each session that it has left.
pub(super) fn read_removed(engine: &Engine, name: String) -> Result<BridgeStatus, Error> {
    let lanes = engine.queues(|queues| {
        let own = queues.bridge(&name);
        Vec::from_iter(own.lanes().into_iter().chain(own.exists().then(|| DEFAULT_LANE.into())))
    })?;
    let lanes = lanes.into_iter().map(|name| LaneStatus {
        name,
        is_removed: true,
        ..LaneStatus::default()
    });
    with_stored(engine, BridgeStatus { name, lanes: lanes.collect(), ..BridgeStatus::default() })
}

/// Adds what the core knows: the backlogs, the replaced messages and the dead letters.
fn with_stored(engine: &Engine, mut status: BridgeStatus) -> Result<BridgeStatus, Error> {
    let now = Instant::now();
    engine.core(|core| {
        for lane in &mut status.lanes {
            let key = lane_id(&status.name, &lane.name);
            let session = core.admin(now).session(bridge_client_id(&key).as_str());
            lane.backlog = session.map(|session| session.backlog).unwrap_or_default();
            lane.messages_replaced = core.queues(now).bridge(&key).replaced();
            status.messages_replaced += lane.messages_replaced;
            add(&mut status.backlog, &lane.backlog);
        }
        let letters = bridge_client_id(&status.name);
        status.dead_letters = core.queues(now).count_letters(Letters::Dispatcher(&letters));
        status
    })
}

fn add(total: &mut Backlog, part: &Backlog) {
    total.messages += part.messages;
    total.bytes += part.bytes;
    total.in_flight += part.in_flight;
    total.oldest_age = total.oldest_age.max(part.oldest_age);
    total.is_growing |= part.is_growing;
}
