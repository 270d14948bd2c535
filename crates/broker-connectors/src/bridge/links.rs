//! Chooses a bridge's link: connects over the best that is up, gives the lanes their passage on it,
//! and meanwhile keeps trying those that are better.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use mqtt_client::{Backoff, Connection};
use mqtt_trunk::{MAX_LANES, Memory, Offer, Trunk};
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::monitor::Monitor;
use super::passage::{Passage, Seat, Start};
use super::remote::{Caller, Dialed, Dialer};
use super::secrets::without_query;
use super::shared::{self, Shared};
use super::{Bridge, report};

/// A connection that lasts this long resets the backoff, even if it forwarded nothing.
pub(super) const STABLE_AFTER: Duration = Duration::from_secs(10);
/// How often a spent budget is checked for renewal.
const RENEWAL_POLL: Duration = Duration::from_secs(1);
/// A CONNECT on a better link ends the connection in use. Its CONNACK is awaited this much longer.
const TAKEOVER_WAIT: Duration = Duration::from_secs(2);
/// A trunk with a refused lane is opened again after this many of the longest retry delay.
const REFUSED_LANE_DELAYS: u32 = 4;

pub(super) struct Links {
    bridge: Bridge,
    monitor: Arc<Monitor>,
    /// Where each lane is told of a new passage.
    lanes: Vec<mpsc::UnboundedSender<(Seat, Start)>>,
    memory: Memory,
    health: Mutex<Vec<Health>>,
    is_trying_better: AtomicBool,
}

struct Health {
    has_failed: bool,
    /// For attempts while a worse link is in use.
    backoff: Backoff,
}

/// A link that has answered.
struct Opened {
    dialer: Arc<Dialer>,
    lanes: Vec<usize>,
    is_spent: bool,
    offer: Offer,
    dialed: Dialed,
}

/// A link's budgets, for its trunk.
struct TrunkBudget(Arc<Dialer>, Vec<bool>);

impl mqtt_trunk::Budget for TrunkBudget {
    fn remaining_bytes(&self) -> u64 {
        self.0.ledger.allowance(self.0.index).map_or(u64::MAX, |allowance| allowance.bytes)
    }

    fn is_exempt(&self, lane: usize) -> bool {
        self.1[lane]
    }
}

impl Links {
    pub(super) fn new(
        bridge: &Bridge,
        monitor: Arc<Monitor>,
        lanes: Vec<mpsc::UnboundedSender<(Seat, Start)>>,
    ) -> Self {
        let health =
            monitor.dialers.iter().map(|_| Health { has_failed: false, backoff: bridge.backoff() });
        Self {
            health: Mutex::new(health.collect()),
            memory: Memory::new(monitor.engine.settings().max_total_pending_bytes / 4),
            bridge: bridge.clone(),
            is_trying_better: false.into(),
            monitor,
            lanes,
        }
    }

    /// Never returns.
    pub(super) async fn run(&self) {
        let mut backoff = self.bridge.backoff();
        let mut opened = self.open_any(&mut backoff).await;
        loop {
            let (began, link) = (Instant::now(), opened.dialer.index);
            let (better, delay) = self.pass(opened).await;
            if began.elapsed() >= STABLE_AFTER {
                self.health.lock()[link].backoff.reset();
            }
            if delay.is_some() {
                backoff.reset();
            }
            opened = match better {
                Some(better) => better,
                None => {
                    sleep(delay.unwrap_or_else(|| backoff.next_delay())).await;
                    self.open_any(&mut backoff).await
                }
            };
        }
    }

    /// The ranks of the lanes that a link may carry now.
    fn lanes_on(&self, dialer: &Dialer, is_spent: bool) -> Vec<usize> {
        let all = dialer.plan.lanes.iter().map(|rank| &self.monitor.lanes[*rank]);
        let live = all.filter(|lane| !lane.has_ended.load(Relaxed));
        let mut lanes = Vec::from_iter(live.filter(|lane| lane.plan.lane.over_budget || !is_spent));
        // Removed lanes are just before the last. Those that do not fit wait for the others to end.
        while lanes.len() > MAX_LANES {
            lanes.remove(lanes.len() - 2);
        }
        lanes.iter().map(|lane| lane.plan.rank).collect()
    }

    /// Lower is better. A link whose budget is spent comes after those that can carry everything.
    fn rank(&self, dialer: &Dialer) -> (bool, usize) {
        (dialer.ledger.is_spent(dialer.index), dialer.index)
    }

    fn usable(&self) -> Vec<Arc<Dialer>> {
        let all = self.monitor.dialers.iter();
        let usable = all.filter(|dialer| !self.lanes_on(dialer, self.rank(dialer).0).is_empty());
        let mut usable = Vec::from_iter(usable.cloned());
        usable.sort_by_cached_key(|dialer| self.rank(dialer));
        usable
    }

    async fn open_any(&self, backoff: &mut Backoff) -> Opened {
        loop {
            let mut usable = self.usable();
            self.monitor.set_link(None, usable.first().is_none_or(|best| self.rank(best).0));
            // One that is known to be down may take long to fail, so it is tried from the next best.
            usable.sort_by_cached_key(|dialer| self.health.lock()[dialer.index].has_failed);
            for dialer in &usable {
                match self.open(dialer).await {
                    Ok(opened) => return opened,
                    Err(cause) => self.monitor.note_no_link(cause),
                }
            }
            sleep(if usable.is_empty() { RENEWAL_POLL } else { backoff.next_delay() }).await;
        }
    }

    async fn open_better(&self, in_use: &Dialer) -> Opened {
        loop {
            let mut better = self.usable();
            better.retain(|dialer| self.rank(dialer) < self.rank(in_use));
            if better.is_empty() {
                sleep(RENEWAL_POLL).await;
            }
            for dialer in better {
                let delay = self.health.lock()[dialer.index].backoff.next_delay();
                sleep(delay).await;
                self.is_trying_better.store(true, Relaxed);
                let opened = self.open(&dialer).await;
                self.is_trying_better.store(false, Relaxed);
                if let Ok(opened) = opened {
                    return opened;
                }
            }
        }
    }

    /// Connects as the link's last lane, which is usually the default one, and offers a trunk.
    async fn open(&self, dialer: &Arc<Dialer>) -> Result<Opened, String> {
        let (is_spent, _) = self.rank(dialer);
        let lanes = self.lanes_on(dialer, is_spent);
        let callers = Vec::from_iter(lanes.iter().map(|rank| &*self.monitor.lanes[*rank]));
        let names = callers.iter().map(|lane| lane.plan.lane.name.clone()).collect();
        let offer = Offer::new(names, self.monitor.engine.settings().receive_maximum);
        let is_exempt = callers.iter().any(|lane| lane.plan.lane.over_budget);
        let last: &Caller = callers.last().ok_or("its budget is spent")?;
        let dialed = match self.monitor.lanes.last().filter(|_| self.bridge.one_session) {
            Some(default) => dialer.connect(default, None, is_exempt).await,
            None => dialer.connect(last, Some(&offer), is_exempt).await,
        };
        self.health.lock()[dialer.index].has_failed = dialed.is_err();
        let dialed = dialed.inspect_err(|cause| {
            let url = without_query(&dialer.plan.options.url);
            // Warn once for each cause, not for each attempt: an outage may last weeks.
            if self.monitor.note_link_error(dialer.index, cause) {
                warn!(%url, ?cause, "cannot connect, and will keep trying");
            } else {
                debug!(%url, ?cause, "cannot connect");
            }
        })?;
        Ok(Opened { dialer: dialer.clone(), lanes, is_spent, offer, dialed })
    }

    /// Runs one passage. Returns a better link if that ended it, and the delay that a lane asks for.
    async fn pass(&self, opened: Opened) -> (Option<Opened>, Option<Duration>) {
        let Opened { dialer, lanes, is_spent, offer, dialed } = opened;
        let mut shared = None;
        let (trunk, control, starts) = match dialed {
            Dialed::Plain(connection, negotiated) if self.bridge.one_session => {
                let host = lanes.iter().position(|rank| *rank == self.lanes.len() - 1);
                let (carrier, streams) = Shared::new(connection, lanes.len(), host);
                shared = Some(carrier);
                let starts = streams.into_iter().enumerate().map(|(place, stream)| {
                    Start::Stream(
                        stream,
                        Some(shared::part_of(negotiated, lanes.len(), host == Some(place))),
                    )
                });
                (None, None, starts.collect())
            }
            Dialed::Plain(connection, negotiated) => {
                let others = lanes.iter().skip(1).map(|_| Start::Dial);
                let last = Start::Connected(Box::new((connection, negotiated)));
                (None, None, Vec::from_iter(others.chain([last])))
            }
            Dialed::Trunk(connection) => {
                let (trunk, streams, control) = self.trunk(connection, &dialer, &lanes, &offer);
                (
                    Some(trunk),
                    Some(control),
                    streams.into_iter().map(|stream| Start::Stream(stream, None)).collect(),
                )
            }
        };
        let is_joint = trunk.is_some() || shared.is_some();
        let passage =
            Arc::new(Passage::new(dialer.clone(), lanes, self.lanes.len(), control, is_joint));
        passage.state.send_modify(|state| state.is_spent = is_spent);
        self.monitor.set_link(Some(&passage), is_spent);
        // Every seat is taken before any can be given up, which might end the passage.
        let seats = Vec::from_iter(passage.lanes.iter().map(|rank| (*rank, passage.seat())));
        for ((rank, seat), start) in seats.into_iter().zip(starts) {
            let _ = self.lanes[rank].send((seat, start));
        }
        let carrying = async {
            // The lanes end when their streams do, once they have read what had come.
            let failure = match (trunk, shared) {
                (Some(trunk), _) => trunk.run().await.err().map(|cause| {
                    (matches!(cause, mqtt_trunk::Error::Silent(_)), cause.to_string())
                }),
                (_, Some(shared)) => shared.run().await.err().map(|cause| {
                    (matches!(cause, mqtt_client::Error::Silent(_)), cause.to_string())
                }),
                (None, None) => None,
            };
            if let Some((is_silent, cause)) = failure {
                passage
                    .state
                    .send_modify(|state| (state.is_silent, state.cause) = (is_silent, Some(cause)));
            }
            pending().await
        };
        self.is_trying_better.store(false, Relaxed);
        let retrying = async {
            passage.until(|state| state.has_refused_lane).await;
            sleep(self.bridge.max_retry_delay.saturating_mul(REFUSED_LANE_DELAYS)).await;
        };
        let mut trying = pin!(self.open_better(&dialer));
        let mut better = tokio::select! {
            biased;
            () = carrying => None,
            () = report::keep_sending(&self.monitor, &passage, self.bridge.report_interval) => None,
            () = passage.until(|state| state.is_over) => None,
            () = self.follow_budget(&passage) => None,
            () = retrying => None,
            better = &mut trying => Some(better),
        };
        passage.end();
        if better.is_none() && self.is_trying_better.load(Relaxed) {
            better = timeout(TAKEOVER_WAIT, trying).await.ok();
        }
        if let Some(better) = &better {
            info!(from = ?dialer.plan.name, to = ?better.dialer.plan.name, "moving to a better link");
        }
        let state = passage.state.borrow().clone();
        self.health.lock()[dialer.index].has_failed |= state.is_silent;
        self.monitor.set_link(None, state.is_spent);
        (better, state.delay)
    }

    fn trunk(
        &self,
        connection: Connection,
        dialer: &Arc<Dialer>,
        lanes: &[usize],
        offer: &Offer,
    ) -> (Trunk, Vec<DuplexStream>, mqtt_trunk::Control) {
        let exempt = lanes.iter().map(|rank| self.monitor.lanes[*rank].plan.lane.over_budget);
        let budget = dialer
            .ledger
            .allowance(dialer.index)
            .map(|_| TrunkBudget(dialer.clone(), exempt.collect()));
        let rates = dialer.plan.max_bytes_per_second.into_iter();
        let settings = mqtt_trunk::Dialed {
            keep_alive: Duration::from_secs(dialer.plan.options.keep_alive_secs.into()),
            patience: self.bridge.timeout,
            slowest_bytes_per_sec: rates.fold(self.bridge.min_bytes_per_second, Ord::min),
            max_packet_bytes: dialer.plan.options.max_packet_bytes,
            budget: budget.map(|budget| Box::new(budget) as _),
        };
        let (stream, unread) = connection.into_stream();
        let (trunk, streams, control) =
            Trunk::dialed(stream, &unread, offer, &self.memory, settings);
        // This goes before the first message can come, or a file might cross on two lanes.
        for (place, rank) in lanes.iter().enumerate() {
            let key = &self.monitor.lanes[*rank].plan.key;
            let ceded = self.monitor.engine.queues(|queues| queues.bridge(key).ceded());
            if let Some(ceded) = ceded.ok().filter(|ceded| !ceded.is_empty()) {
                control.skip(place, ceded);
            }
        }
        (trunk, streams, control)
    }

    /// Stops most lanes once a budget is spent. Returns when it has renewed, so that all can start.
    async fn follow_budget(&self, passage: &Passage) {
        let Dialer { ledger, index, .. } = &*passage.dialer;
        while !passage.state.borrow().is_spent && !ledger.is_spent(*index) {
            ledger.spent.notified().await;
        }
        passage.state.send_modify(|state| state.is_spent = true);
        self.monitor.set_over_budget();
        while ledger.is_spent(*index) {
            sleep(RENEWAL_POLL).await;
        }
        info!(link = ?passage.dialer.plan.name, "a budget has renewed");
    }
}
