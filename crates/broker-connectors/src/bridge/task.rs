//! A bridge's life: connect, splice until either side ends, wait, and connect again.

use std::collections::VecDeque;
use std::future::pending;
use std::pin::pin;
use std::time::{Duration, Instant};

use broker_core::dispatch::{
    BridgeSession, FarSession, Letters, Markers, Receipt, Rejection, bridge_client_id,
};
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use mqtt_client::{Connection, Event, SendError};
use mqtt_codec::{Packet, PacketId, Version};
use segment_store::Offset;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{Instrument, debug, info, warn};

use super::far::Dialer;
use super::near::Near;
use super::settings::{Plan, without_query};
use super::splice::{Commit, Ends, Greeting, Memory, NoLetter, Resumption, Splice};
use super::status::{BridgeState, Gauge};
use crate::dispatcher::random_seed;

/// With this many dead letters, no more are made of incoming messages. A remote broker that sends what
/// was never asked for must not fill the store.
const MAX_LETTERS: u64 = 10_000;
/// How long a stop waits for the far end to take its DISCONNECT.
const FAREWELL: Duration = Duration::from_millis(200);
/// A connection that lasts this long has worked, whether or not it carried anything.
const STEADY: Duration = Duration::from_secs(10);

pub(super) struct Task {
    engine: Engine,
    plan: Plan,
    gauge: Gauge,
    dialer: Dialer,
    memory: Memory,
    has_moved_ids: bool,
}

/// Why a connection is over.
enum End {
    Far(mqtt_client::Error),
    /// The core closed it: storage has room again, or an operator asked.
    Near,
    /// The remote broker is to send again what it has had no answer to.
    Resend,
    Stopping,
}

impl Task {
    pub(super) fn new(engine: Engine, plan: Plan, gauge: Gauge) -> Self {
        let (dialer, memory) = (Dialer::new(&plan, engine.settings()), Memory::new(&plan.bridge));
        Self { engine, plan, gauge, dialer, memory, has_moved_ids: false }
    }

    pub(super) async fn open_near(&self) -> Result<Near, Error> {
        Near::open(&self.engine, &self.plan).await
    }

    pub(super) async fn run(mut self, near: Near, ending: impl Future<Output = ()>) {
        self.memory.has_new_id = near.has_new_id;
        let span = tracing::error_span!("bridge", name = self.plan.bridge.name);
        let running = async {
            let (mut near, mut ending, mut delay) = (Some(near), pin!(ending), Duration::ZERO);
            while self.engine.is_running() {
                let (mut own, mut far, greeting) = tokio::select! {
                    () = &mut ending => return,
                    reached = self.reach(near.take(), delay) => reached,
                };
                let Some(next) = self.carry(&mut own, &mut far, greeting, &mut ending).await else {
                    return drop(timeout(FAREWELL, far.close()).await);
                };
                delay = next;
            }
        };
        running.instrument(span).await;
    }

    /// Tries until both sides are open, first after `delay`.
    async fn reach(
        &mut self,
        mut near: Option<Near>,
        mut delay: Duration,
    ) -> (Near, Connection, Greeting) {
        loop {
            let failure = match self.attempt(&mut near, delay).await {
                Ok(reached) => return reached,
                Err(cause) => cause,
            };
            // Weeks without a link are a line for each cause, not for each attempt.
            let is_news = self.gauge.update(|status| {
                status.state = BridgeState::Connecting;
                status.last_error.replace(failure.clone()).is_none_or(|last| last != failure)
            });
            let url = without_query(&self.plan.options.url);
            if is_news {
                warn!(%url, cause = ?failure, "cannot connect, and will keep trying");
            } else {
                debug!(%url, cause = ?failure, "cannot connect");
            }
            delay = self.memory.backoff.next_delay();
        }
    }

    async fn attempt(
        &mut self,
        kept: &mut Option<Near>,
        delay: Duration,
    ) -> Result<(Near, Connection, Greeting), String> {
        let opened = match kept.take() {
            Some(near) => Ok(near),
            None => self.open_near().await,
        };
        let client_id = self.session(|session| session.far_session().client_id);
        let (mut near, client_id) = match opened.and_then(|near| Ok((near, client_id?))) {
            Ok(both) => both,
            Err(cause) => {
                sleep(delay).await;
                return Err(format!("cannot resume its session on this broker: {cause}"));
            }
        };
        let connecting = async {
            sleep(delay).await;
            let far = self.dialer.connect(&client_id).await?;
            // A cluster's next leader may have used the far session, and finished what this one
            // would send again. After this commit, any other leader's connection replaces this one.
            self.engine.confirm().await.map_err(|cause| cause.to_string())?;
            Ok(far)
        };
        match tokio::select!(far = connecting => Some(far), () = near.idle() => None) {
            Some(Ok((far, greeting))) => Ok((near, far, greeting)),
            Some(Err(cause)) => {
                *kept = Some(near);
                Err(cause)
            }
            None => {
                self.memory.doubt_subscriptions();
                Err("its session on this broker was disconnected".into())
            }
        }
    }

    /// Returns how long to wait before the next connection, or none if there is to be none.
    async fn carry(
        &mut self,
        near: &mut Near,
        far: &mut Connection,
        greeting: Greeting,
        mut ending: impl Future<Output = ()> + Unpin,
    ) -> Option<Duration> {
        let releases = std::mem::take(&mut near.releases);
        // At MQTT 3 clones cannot be noticed, so each at least numbers its messages differently.
        if greeting.version < Version::V5 && !std::mem::replace(&mut self.has_moved_ids, true) {
            let _ = self.session(|session| session.skip_sequences(random_seed()));
        }
        let resumption = self.session(|session| Resumption {
            far: session.far_session(),
            markers: session.markers(),
            prefixes: session.prefixes(),
            receipts: session.receipts(),
            releases,
            deliveries: session.deliveries(),
            next_sequence: session.next_sequence(),
            log_end: session.log_end(),
        });
        let Self { engine, plan, gauge, memory, .. } = self;
        let (version, compressed, began) =
            (greeting.version, greeting.is_compressed, Instant::now());
        let session_present = greeting.has_session;
        info!(url = %without_query(&plan.options.url), %version, compressed, session_present, "connected to the far end");
        gauge.update(|status| {
            (status.version, status.is_compressed) = (Some(version), compressed);
            status.connections += 1;
        });

        let mut splice =
            Splice::new(plan, engine.settings(), memory, greeting, resumption.ok()?, began);
        let mut ends = Wiring { engine, plan, far, commits: VecDeque::new(), committed: 0 };
        let end = loop {
            splice.pump(&mut ends, Instant::now());
            gauge.update(|status| splice.report(status));
            if splice.needs_resends() {
                break End::Resend;
            }
            let (deadline, has_room) = (splice.deadline(), splice.has_room());
            let receipt = ends.commits.front().copied();
            // All that one read from the far end brought reaches the core together.
            tokio::select! {
                biased;
                () = &mut ending => break End::Stopping,
                Ok(()) = durable(engine, receipt) => {
                    ends.commits.pop_front();
                    ends.committed += 1;
                }
                event = ends.far.next(), if has_room => match event {
                    Ok(Event::Packet(packet)) => splice.handle_far(&packet, Instant::now()),
                    Ok(Event::Confirmed) => splice.handle_confirmed(Instant::now()),
                    Ok(_) => {}
                    Err(cause) => break End::Far(cause),
                },
                is_open = near.exchange(splice.for_core()) => {
                    if !is_open {
                        break End::Near;
                    }
                    let now = Instant::now();
                    near.read(|packet| splice.handle_core(&packet, now));
                }
                () = wait_until(deadline) => {}
            }
        };

        // The last acknowledgements must not start deliveries under packet ids that are in doubt.
        ends.set_window(0);
        if let End::Far(cause) = &end {
            splice.handle_end(cause, &mut ends, Instant::now());
        }
        let cause = match &end {
            End::Far(cause) => cause.to_string(),
            End::Near => "this broker ended the connection".into(),
            End::Resend => "the far end is to send its unanswered messages again".into(),
            End::Stopping => "the bridge is stopping".into(),
        };
        gauge.update(|status| {
            splice.report(status);
            (status.version, status.is_compressed) = (None, false);
            if !splice.seems_full() {
                (status.state, status.last_error) = (BridgeState::Connecting, Some(cause.clone()));
            }
        });
        // Clones take the session from each other. Longer waits give each a longer turn.
        let has_worked = (splice.has_carried() && !splice.is_cloned()) || began.elapsed() >= STEADY;
        near.close(std::mem::take(splice.for_core())).await;
        if matches!(end, End::Stopping) {
            return None;
        }
        warn!(?cause, "lost the far end");
        Some(memory.next_delay(has_worked))
    }

    fn session<T>(&self, action: impl FnOnce(&mut BridgeSession<'_>) -> T) -> Result<T, Error> {
        self.engine.queues(|queues| action(&mut queues.bridge(&self.plan.bridge.name)))
    }
}

async fn durable(engine: &Engine, receipt: Option<Receipt>) -> Result<(), Error> {
    match receipt {
        Some(receipt) => engine.durable(receipt).await,
        None => pending().await,
    }
}

async fn wait_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline.into()).await,
        None => pending().await,
    }
}

/// The real ends of a splice. A broker that is stopping ignores them, and closes the connection.
struct Wiring<'a> {
    engine: &'a Engine,
    plan: &'a Plan,
    far: &'a mut Connection,
    /// The commits that are awaited, and how many came before them.
    commits: VecDeque<Receipt>,
    committed: usize,
}

impl Wiring<'_> {
    fn session<T>(&self, action: impl FnOnce(&mut BridgeSession<'_>) -> T) -> Option<T> {
        self.engine.queues(|queues| action(&mut queues.bridge(&self.plan.bridge.name))).ok()
    }
}

impl Ends for Wiring<'_> {
    fn send(&mut self, packet: &Packet<'_>) -> Result<(), SendError> {
        self.far.send(packet)
    }

    fn confirm(&mut self) {
        self.far.confirm();
    }

    fn set_window(&mut self, window: u16) {
        self.session(|session| session.set_window(window));
    }

    fn spare_ids(&mut self) -> [PacketId; 4] {
        self.session(|session| session.spare_ids())
            .unwrap_or([0, 1, 2, 3].map(BridgeSession::packet_id))
    }

    fn record(&mut self, far: &FarSession, markers: &Markers) {
        self.session(|session| {
            session.set_far_session(far);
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

    fn set_aside_incoming(&mut self, rejection: Rejection<'_>) -> Result<(), NoLetter> {
        let super::Bridge { name, dead_letters, .. } = &self.plan.bridge;
        let kept = self.engine.queues(|queues| {
            if queues.count_letters(Letters::Dispatcher(&bridge_client_id(name))) >= MAX_LETTERS {
                return Err(NoLetter::TooMany);
            }
            let mut session = queues.bridge(name);
            let is_hopeless = rejection.payload.len() as u64 > session.store_bytes() / 2;
            let obstacle = if is_hopeless { NoLetter::TooLarge } else { NoLetter::NoRoomYet };
            session.set_aside_incoming(rejection, dead_letters).map_err(|_| obstacle)
        });
        kept.unwrap_or(Err(NoLetter::NoRoomYet))
    }

    fn set_aside(&mut self, rejection: Rejection<'_>, delivery: Option<PacketId>) -> bool {
        let super::Bridge { name, dead_letters, .. } = &self.plan.bridge;
        let kept = self.engine.queues(|queues| {
            let mut session = queues.bridge(name);
            session
                .set_aside(rejection, dead_letters)
                .map(|()| delivery.map(|id| session.let_go(id)))
        });
        matches!(kept, Ok(Ok(_)))
    }
}
