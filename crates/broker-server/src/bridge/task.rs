//! A bridge's life: connect, splice until either side ends, wait, and connect again.

use std::future::pending;
use std::pin::pin;
use std::time::{Duration, Instant};

use broker_core::dispatch::{BridgeSession, FarSession, Rejection};
use mqtt_client::{Connection, Event, SendError};
use mqtt_codec::{Packet, PacketId};
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{Instrument, debug, info, warn};

use super::far::Dialer;
use super::near::{self, Near};
use super::settings::{Plan, without_query};
use super::splice::{Ends, Greeting, Memory, Resumption, Splice};
use super::status::{BridgeState, Gauge};
use crate::Error;
use crate::engine::Engine;

/// With this much that the core has yet to read, the far end is not read either.
const MAX_UNREAD_BYTES: usize = 256 << 10;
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
}

/// Why a connection is over.
enum End {
    Far(mqtt_client::Error),
    /// The core closed it: storage has room again, or an operator asked.
    Near,
    Stopping,
}

impl Task {
    pub(super) fn new(engine: Engine, plan: Plan, gauge: Gauge) -> Self {
        let (dialer, memory) = (Dialer::new(&plan, engine.settings()), Memory::new(&plan.bridge));
        Self { engine, plan, gauge, dialer, memory }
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
        let resumption = self.session(|session| Resumption {
            far: session.far_session(),
            receipts: session.receipts(),
            spare_ids: session.spare_ids(),
            releases,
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
        let end = loop {
            splice.pump(&mut Wiring { engine, plan, far }, Instant::now());
            gauge.update(|status| splice.report(status));
            let (deadline, has_room) =
                (splice.deadline(), splice.for_core().0.len() < MAX_UNREAD_BYTES);
            // All that one read from the far end brought reaches the core together.
            tokio::select! {
                biased;
                () = &mut ending => break End::Stopping,
                event = far.next(), if has_room => match event {
                    Ok(Event::Packet(packet)) => splice.handle_far(&packet, Instant::now()),
                    Ok(Event::Confirmed) => splice.handle_confirmed(Instant::now()),
                    Ok(_) => {}
                    Err(cause) => break End::Far(cause),
                },
                bytes = near.exchange(splice.for_core()) => {
                    let (Some(bytes), now) = (bytes, Instant::now()) else { break End::Near };
                    near::packets(&bytes).for_each(|packet| splice.handle_core(&packet, now));
                }
                () = wait_until(deadline) => {}
            }
        };

        if let End::Far(cause) = &end {
            splice.handle_end(cause, &mut Wiring { engine, plan, far }, Instant::now());
        }
        let cause = match &end {
            End::Far(cause) => cause.to_string(),
            End::Near => "this broker ended the connection".into(),
            End::Stopping => "the bridge is stopping".into(),
        };
        gauge.update(|status| {
            splice.report(status);
            (status.version, status.is_compressed) = (None, false);
            if !splice.seems_full() {
                (status.state, status.last_error) = (BridgeState::Connecting, Some(cause.clone()));
            }
        });
        let has_worked = splice.has_carried() || began.elapsed() >= STEADY;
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
}

impl Ends for Wiring<'_> {
    fn send(&mut self, packet: &Packet<'_>) -> Result<(), SendError> {
        self.far.send(packet)
    }

    fn confirm(&mut self) {
        self.far.confirm();
    }

    fn set_window(&mut self, window: u16) {
        let _ =
            self.engine.queues(|queues| queues.bridge(&self.plan.bridge.name).set_window(window));
    }

    fn record(&mut self, far: &FarSession) {
        let _ =
            self.engine.queues(|queues| queues.bridge(&self.plan.bridge.name).set_far_session(far));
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
