//! A lane's task: get a connection, forward until either side ends, and get another.

use std::collections::VecDeque;
use std::ops::Not;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use broker_core::dispatch::BridgeSession;
use broker_runtime::Error;
use broker_runtime::shutdown::Work;
use mqtt_client::{Backoff, Connection, Event};
use mqtt_codec::Version;
use tokio::sync::mpsc;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::engine_io::EngineIo;
use super::forwarder::{Forwarder, Io, Negotiated, RunState, StoredState};
use super::links::STABLE_AFTER;
use super::local::Local;
use super::monitor::Monitor;
use super::passage::{Passage, Seat, Start, State};
use super::remote::{Caller, Dialed};
use super::secrets::without_query;
use super::status::BridgeState;
use crate::dispatcher::random_seed;

const DISCONNECT_TIMEOUT: Duration = Duration::from_millis(200);
/// Once a budget is spent, a lane waits this long for the answers to what it has sent.
const LAST_ANSWERS: Duration = Duration::from_secs(3);
/// How often a lane looks at what changes without waking it: rests that end, and its last messages.
const POLL: Duration = Duration::from_millis(250);

pub(super) struct LaneTask {
    monitor: Arc<Monitor>,
    lane: Arc<Caller>,
    passages: mpsc::UnboundedReceiver<(Seat, Start)>,
    /// The passage in which the lane connects by itself, since there is no trunk.
    passage: Option<Arc<Passage>>,
    backoff: Backoff,
    run: RunState,
    has_skipped_ids: bool,
}

/// A lane's connection to the remote broker.
struct Line {
    seat: Seat,
    remote: Connection,
    negotiated: Negotiated,
}

enum End {
    Remote(mqtt_client::Error),
    /// The core disconnected: storage has room again, or an operator asked.
    Local,
    /// The forwarder needs a new connection, for this reason.
    Again(&'static str),
    /// The passage is over: another lane has lost the trunk, or the bridge has a better link.
    Over,
    Spent,
    /// The lane has been removed from the settings, and nothing is left in it.
    Drained,
    Stopping,
}

impl LaneTask {
    pub(super) fn new(
        monitor: Arc<Monitor>,
        lane: Arc<Caller>,
        passages: mpsc::UnboundedReceiver<(Seat, Start)>,
        run: RunState,
    ) -> Self {
        let backoff = lane.plan.backoff();
        Self { monitor, lane, passages, passage: None, backoff, run, has_skipped_ids: false }
    }

    pub(super) async fn run(mut self, local: Local, work: &Work) {
        let (mut local, mut delay) = (Some(local), Duration::ZERO);
        while self.monitor.engine.is_running() {
            let (mut local, mut line) = tokio::select! {
                () = work.ending() => return,
                connected = self.connect(local.take(), delay) => connected,
            };
            let end;
            (end, delay) = self.forward(&mut local, &mut line, work).await;
            let Line { mut seat, remote, .. } = line;
            seat.is_done = matches!(end, End::Spent | End::Drained | End::Stopping);
            match (end, seat.passage.in_trunk(self.lane.plan.rank)) {
                (End::Stopping, _) => {
                    return drop(timeout(DISCONNECT_TIMEOUT, remote.close()).await);
                }
                (End::Drained, _) => {
                    self.lane.has_ended.store(true, Relaxed);
                    let _ = self.session(|session| session.end());
                    info!("this lane has been removed, and has drained");
                    return drop(timeout(DISCONNECT_TIMEOUT, remote.end_session()).await);
                }
                (End::Spent, Some((trunk, place))) => trunk.close(place),
                (End::Over, _) => {}
                _ => seat.passage.state.send_modify(|state| state.delay = Some(delay)),
            }
        }
    }

    async fn connect(&mut self, mut kept: Option<Local>, mut delay: Duration) -> (Local, Line) {
        loop {
            let opened = match kept.take() {
                Some(local) => Ok(local),
                None => Local::open(&self.monitor.engine, &self.lane).await,
            };
            let cause = match opened {
                Ok(mut local) => {
                    match tokio::select!(line = self.attempt(delay) => Some(line), () = local.idle() => None)
                    {
                        Some(Ok(line)) => return (local, line),
                        Some(Err(cause)) => {
                            kept = Some(local);
                            cause
                        }
                        None => {
                            self.run.is_subscribed = false;
                            "its session on this broker was disconnected".into()
                        }
                    }
                }
                Err(cause) => {
                    sleep(delay).await;
                    while let Ok((seat, _)) = self.passages.try_recv() {
                        self.passage = seat.passage.is_joint.not().then(|| seat.passage.clone());
                    }
                    format!("cannot resume its session on this broker: {cause}")
                }
            };
            if self.monitor.note_lane_error(self.lane.plan.rank, &cause) {
                warn!(?cause, "cannot connect, and will keep trying");
            }
            delay = self.backoff.next_delay();
        }
    }

    /// Waits for the next passage, or `delay` within the present one, and connects.
    async fn attempt(&mut self, mut delay: Duration) -> Result<Line, String> {
        let (lane, is_exempt) = (&*self.lane, self.lane.plan.lane.over_budget);
        let is_closed = |state: &State| state.is_over || (state.is_spent && !is_exempt);
        loop {
            let (passage, mut seat, start) = match self.passage.clone() {
                Some(passage) => (passage, None, Start::Dial),
                None => {
                    let Some((seat, start)) = self.passages.recv().await else {
                        return Err("the bridge is stopping".into());
                    };
                    delay = Duration::ZERO;
                    (seat.passage.clone(), Some(seat), start)
                }
            };
            self.passage = passage.is_joint.not().then(|| passage.clone());
            let is_refused = AtomicBool::new(false);
            let connecting = async {
                let connected = match start {
                    Start::Connected(connected) => *connected,
                    Start::Stream(stream, shared) => {
                        let resumed = passage.dialer.resume(lane, stream).await;
                        let (connection, own) = resumed.map_err(|cause| {
                            is_refused.store(
                                matches!(cause, mqtt_client::Error::Refused { .. }),
                                Relaxed,
                            );
                            cause.to_string()
                        })?;
                        (connection, shared.unwrap_or(own))
                    }
                    Start::Dial => {
                        sleep(delay).await;
                        let dialed = passage.dialer.connect(lane, None, is_exempt).await;
                        match dialed.map_err(|cause| explain(lane, cause))? {
                            Dialed::Plain(connection, negotiated) => (connection, negotiated),
                            Dialed::Trunk(_) => unreachable!("no trunk was offered"),
                        }
                    }
                };
                // In a cluster, a newer leader may already have finished the deliveries that this
                // node would resend. A commit proves that this node still leads, so any newer leader
                // connects after it and takes over the remote session.
                self.monitor.engine.confirm().await.map_err(|cause| cause.to_string())?;
                Ok::<_, String>(connected)
            };
            tokio::select! {
                biased;
                () = passage.until(is_closed) => self.passage = None,
                connected = connecting => {
                    // The other lanes go on, and may be what makes room for this one.
                    if is_refused.load(Relaxed)
                        && let (Some(seat), Some((trunk, place))) = (&mut seat, passage.in_trunk(lane.plan.rank))
                    {
                        seat.is_done = true;
                        trunk.close(place);
                        passage.state.send_modify(|state| state.has_refused_lane = true);
                    }
                    let (remote, negotiated) = connected?;
                    return Ok(Line { seat: seat.unwrap_or_else(|| passage.seat()), remote, negotiated });
                }
            }
            seat.into_iter().for_each(|mut seat| seat.is_done = true);
        }
    }

    /// Forwards until a connection ends. Also returns how long to wait before the next.
    async fn forward(
        &mut self,
        local: &mut Local,
        line: &mut Line,
        work: &Work,
    ) -> (End, Duration) {
        let (negotiated, passage) = (line.negotiated, &*line.seat.passage);
        let Ok(stored) = self.stored(local, &negotiated, passage) else {
            return (End::Stopping, Duration::ZERO);
        };
        let Self { monitor, lane, run, .. } = self;
        let (engine, plan, began) = (&monitor.engine, &lane.plan, Instant::now());
        let Negotiated { version, is_compressed: compressed, has_session: session_present, .. } =
            negotiated;
        let url = without_query(&passage.dialer.plan.options.url);
        info!(%url, %version, compressed, session_present, "connected to the remote broker");
        monitor.update(plan.rank, |status| {
            (status.version, status.is_compressed) = (Some(version), compressed);
            status.connections += 1;
            if status.state == BridgeState::Connecting {
                status.state = BridgeState::Connected;
            }
        });

        let mut forwarder = Forwarder::new(plan, engine.settings(), run, negotiated, stored, began);
        let (remote, commits) = (&mut line.remote, VecDeque::new());
        let mut io =
            EngineIo { engine, plan, passage, remote, commits, committed: 0, is_refused: false };
        let (mut states, mut room) = (passage.state.subscribe(), passage.room.subscribe());
        let polls = plan.is_removed || plan.lane.min_interval.is_some();
        let (mut poll_at, mut leave_at) = (polls.then_some(began), None);
        let end = loop {
            let now = Instant::now();
            room.mark_unchanged();
            forwarder.pump(&mut io, now);
            monitor.update(plan.rank, |status| forwarder.report(status));
            if let Some(cause) = forwarder.needs_new_connection() {
                break End::Again(cause);
            }
            let state = states.borrow_and_update().clone();
            if state.is_over {
                break End::Over;
            }
            if state.is_spent && !plan.lane.over_budget {
                // Only a trunk can stop what comes in, other than by closing.
                let may_wait = negotiated.is_trunk
                    || (forwarder.is_sending() && plan.mapping.remote_filters.is_empty());
                if !may_wait || *leave_at.get_or_insert(now + LAST_ANSWERS) <= now {
                    break End::Spent;
                }
            }
            if poll_at.take_if(|at| *at <= now).is_some() {
                poll_at = Some(now + POLL);
                let is_drained = io.session(|session| {
                    session.pump();
                    session.is_drained()
                });
                if plan.is_removed && is_drained == Some(true) && forwarder.has_no_filters() {
                    break End::Drained;
                }
            }
            let deadline = [forwarder.deadline(), poll_at, leave_at].into_iter().flatten().min();
            let (has_room, receipt) = (forwarder.has_room(), io.commits.front().copied());
            let durable = async { engine.durable(receipt?).await.ok() };
            let due = async {
                sleep_until(deadline?.into()).await;
                Some(())
            };
            // The order is biased so that all packets of one socket read reach the core together.
            tokio::select! {
                biased;
                () = work.ending() => break End::Stopping,
                Some(()) = durable => {
                    io.commits.pop_front();
                    io.committed += 1;
                }
                event = io.remote.next(), if has_room => match event {
                    Ok(Event::Packet(packet)) => forwarder.handle_remote(&packet, Instant::now()),
                    Ok(Event::Confirmed) => forwarder.handle_pingresp(Instant::now()),
                    Ok(_) => {}
                    Err(cause) => break End::Remote(cause),
                },
                is_open = local.exchange(forwarder.for_core()) => {
                    if !is_open {
                        break End::Local;
                    }
                    let now = Instant::now();
                    local.input.read(|packet| forwarder.handle_core(&packet, now));
                }
                _ = states.changed() => {}
                _ = room.changed(), if io.is_refused => {}
                Some(()) = due => {}
            }
        };

        // With the window open, the last acknowledgements could start deliveries with stale ids.
        io.set_window(0);
        io.leave_pacer();
        let trunk_cause = passage.state.borrow().cause.clone();
        let cause = match &end {
            End::Remote(cause) => {
                let silence = mqtt_client::Error::Silent(Duration::ZERO);
                let cause = if passage.state.borrow().is_silent { &silence } else { cause };
                forwarder.handle_end(cause, &mut io, Instant::now());
                // With another link to go to, one silent lane is enough to leave this one.
                if matches!(cause, mqtt_client::Error::Silent(_)) && monitor.dialers.len() > 1 {
                    passage
                        .state
                        .send_modify(|state| (state.is_silent, state.is_over) = (true, true));
                }
                Some(trunk_cause.unwrap_or_else(|| cause.to_string()))
            }
            End::Local => Some("this broker ended the connection".into()),
            End::Again(cause) => Some((*cause).into()),
            End::Over | End::Spent | End::Drained | End::Stopping => None,
        };
        monitor.update(plan.rank, |status| {
            forwarder.report(status);
            (status.version, status.is_compressed) = (None, false);
            if !forwarder.seems_full() {
                status.state = BridgeState::Connecting;
                status.last_error = cause.clone().or(status.last_error.take());
            }
        });
        if let Some(cause) = cause {
            monitor.note_link_error(passage.dialer.index, &cause);
            warn!(?cause, "lost the connection to the remote broker");
        }
        let (has_worked, is_trial_due) = (forwarder.has_worked(), forwarder.is_trial_due());
        local.close(std::mem::take(forwarder.for_core())).await;
        if has_worked || began.elapsed() >= STABLE_AFTER {
            self.backoff.reset();
        }
        (end, if is_trial_due { Duration::ZERO } else { self.backoff.next_delay() })
    }

    fn stored(
        &mut self,
        local: &mut Local,
        remote: &Negotiated,
        passage: &Passage,
    ) -> Result<StoredState, Error> {
        // MQTT 3 cannot detect clones, so start at a random packet id to make clashes unlikely.
        if remote.version < Version::V5 && !std::mem::replace(&mut self.has_skipped_ids, true) {
            self.session(|session| session.skip_sequences(random_seed()))?;
        }
        self.session(|session| StoredState {
            session: session.remote_session(),
            markers: session.markers(),
            prefixes: session.prefixes(),
            ceded: session.ceded(),
            receipts: session.receipts(),
            releases: std::mem::take(&mut local.releases),
            deliveries: session.deliveries(),
            next_sequence: session.next_sequence(),
            log_end: session.log_end(),
            carried: passage.lanes.clone(),
        })
    }

    fn session<T>(&self, action: impl FnOnce(&mut BridgeSession<'_>) -> T) -> Result<T, Error> {
        self.monitor.engine.queues(|queues| action(&mut queues.bridge(&self.lane.plan.key)))
    }
}

/// A lane that is refused while its bridge is connected has most likely been refused for its id.
fn explain(lane: &Caller, cause: String) -> String {
    format!(
        "the lane {:?} cannot connect as {:?}: {cause}; if the remote broker allows only one session or \
         client id, set one_session = true",
        lane.plan.lane.name, lane.client_id,
    )
}
