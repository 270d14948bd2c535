//! A bridge's task: connect, forward until either connection ends, wait, and connect again.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::{Duration, Instant};

use broker_core::dispatch::BridgeSession;
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use mqtt_client::{Backoff, Connection, Event};
use mqtt_codec::Version;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{Instrument, debug, info, warn};

use super::engine_io::EngineIo;
use super::forwarder::{Forwarder, Io, Negotiated, RunState, StoredState};
use super::local::Local;
use super::remote::Dialer;
use super::settings::{Plan, without_query};
use super::status::{BridgeState, SharedStatus};
use crate::dispatcher::random_seed;

const DISCONNECT_TIMEOUT: Duration = Duration::from_millis(200);
/// A connection that lasts this long resets the backoff, even if it forwarded nothing.
const STABLE_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Task {
    engine: Engine,
    plan: Plan,
    status: SharedStatus,
    dialer: Dialer,
    backoff: Backoff,
    run: RunState,
    has_skipped_ids: bool,
}

enum End {
    Remote(mqtt_client::Error),
    /// The core disconnected: storage has room again, or an operator asked.
    Local,
    /// The bridge disconnects so that the remote broker resends its unacknowledged messages.
    Resend,
    Stopping,
}

impl Task {
    pub(super) fn new(engine: Engine, plan: Plan, status: SharedStatus) -> Self {
        let (dialer, run) = (Dialer::new(&plan, engine.settings()), RunState::default());
        Self { backoff: plan.backoff(), engine, plan, status, dialer, run, has_skipped_ids: false }
    }

    pub(super) async fn run(mut self, local: Local, ending: impl Future<Output = ()>) {
        self.run.has_new_id = local.has_new_id;
        let span = tracing::error_span!("bridge", name = self.plan.bridge.name);
        let running = async {
            let (mut local, mut ending, mut delay) = (Some(local), pin!(ending), Duration::ZERO);
            while self.engine.is_running() {
                let (mut local, mut remote, negotiated) = tokio::select! {
                    () = &mut ending => return,
                    connected = self.connect(local.take(), delay) => connected,
                };
                let Some(next) =
                    self.forward(&mut local, &mut remote, negotiated, &mut ending).await
                else {
                    return drop(timeout(DISCONNECT_TIMEOUT, remote.close()).await);
                };
                delay = next;
            }
        };
        running.instrument(span).await;
    }

    async fn connect(
        &mut self,
        mut local: Option<Local>,
        mut delay: Duration,
    ) -> (Local, Connection, Negotiated) {
        loop {
            let failure = match self.attempt(&mut local, delay).await {
                Ok(connected) => return connected,
                Err(cause) => cause,
            };
            // Warn once for each cause, not for each attempt: an outage may last weeks.
            let is_new = self.status.update(|status| {
                status.state = BridgeState::Connecting;
                status.last_error.replace(failure.clone()).is_none_or(|last| last != failure)
            });
            let url = without_query(&self.plan.options.url);
            if is_new {
                warn!(%url, cause = ?failure, "cannot connect, and will keep trying");
            } else {
                debug!(%url, cause = ?failure, "cannot connect");
            }
            delay = self.backoff.next_delay();
        }
    }

    async fn attempt(
        &mut self,
        kept: &mut Option<Local>,
        delay: Duration,
    ) -> Result<(Local, Connection, Negotiated), String> {
        let opened = match kept.take() {
            Some(local) => Ok(local),
            None => Local::open(&self.engine, &self.plan).await,
        };
        let client_id = self.session(|session| session.remote_session().client_id);
        let (mut local, client_id) = match opened.and_then(|local| Ok((local, client_id?))) {
            Ok(both) => both,
            Err(cause) => {
                sleep(delay).await;
                return Err(format!("cannot resume its session on this broker: {cause}"));
            }
        };
        let connecting = async {
            sleep(delay).await;
            let remote = self.dialer.connect(&client_id).await?;
            // In a cluster, a newer leader may already have finished the deliveries that this node
            // would resend. A commit proves that this node still leads, so any newer leader
            // connects after it and takes over the remote session.
            self.engine.confirm().await.map_err(|cause| cause.to_string())?;
            Ok(remote)
        };
        match tokio::select!(remote = connecting => Some(remote), () = local.idle() => None) {
            Some(Ok((remote, negotiated))) => Ok((local, remote, negotiated)),
            Some(Err(cause)) => {
                *kept = Some(local);
                Err(cause)
            }
            None => {
                self.run.is_subscribed = false;
                Err("its session on this broker was disconnected".into())
            }
        }
    }

    /// Forwards until a connection ends. Returns the delay before reconnecting, or none to stop.
    async fn forward(
        &mut self,
        local: &mut Local,
        remote: &mut Connection,
        negotiated: Negotiated,
        mut ending: impl Future<Output = ()> + Unpin,
    ) -> Option<Duration> {
        let releases = std::mem::take(&mut local.releases);
        // MQTT 3 cannot detect clones, so start at a random packet id to make clashes unlikely.
        if negotiated.version < Version::V5 && !std::mem::replace(&mut self.has_skipped_ids, true) {
            let _ = self.session(|session| session.skip_sequences(random_seed()));
        }
        let stored = self.session(|session| StoredState {
            session: session.remote_session(),
            markers: session.markers(),
            prefixes: session.prefixes(),
            receipts: session.receipts(),
            releases,
            deliveries: session.deliveries(),
            next_sequence: session.next_sequence(),
            log_end: session.log_end(),
        });
        let Self { engine, plan, status, run, .. } = self;
        let (version, compressed, began) =
            (negotiated.version, negotiated.is_compressed, Instant::now());
        let session_present = negotiated.has_session;
        info!(url = %without_query(&plan.options.url), %version, compressed, session_present, "connected to the remote broker");
        status.update(|status| {
            (status.version, status.is_compressed) = (Some(version), compressed);
            status.connections += 1;
        });

        let mut forwarder =
            Forwarder::new(plan, engine.settings(), run, negotiated, stored.ok()?, began);
        let mut io = EngineIo { engine, plan, remote, commits: VecDeque::new(), committed: 0 };
        let end = loop {
            forwarder.pump(&mut io, Instant::now());
            status.update(|status| forwarder.report(status));
            if forwarder.needs_resends() {
                break End::Resend;
            }
            let (deadline, has_room) = (forwarder.deadline(), forwarder.has_room());
            let receipt = io.commits.front().copied();
            let durable = async { engine.durable(receipt?).await.ok() };
            let due = async {
                sleep_until(deadline?.into()).await;
                Some(())
            };
            // The order is biased so that all packets of one socket read reach the core together.
            tokio::select! {
                biased;
                () = &mut ending => break End::Stopping,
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
                Some(()) = due => {}
            }
        };

        // With the window open, the last acknowledgements could start deliveries with stale ids.
        io.set_window(0);
        let cause = match &end {
            End::Remote(cause) => {
                forwarder.handle_end(cause, &mut io, Instant::now());
                cause.to_string()
            }
            End::Local => "this broker ended the connection".into(),
            End::Resend => "reconnecting so that the remote broker resends its messages".into(),
            End::Stopping => "the bridge is stopping".into(),
        };
        status.update(|status| {
            forwarder.report(status);
            (status.version, status.is_compressed) = (None, false);
            if !forwarder.seems_full() {
                (status.state, status.last_error) = (BridgeState::Connecting, Some(cause.clone()));
            }
        });
        let has_worked = forwarder.has_worked() || began.elapsed() >= STABLE_AFTER;
        local.close(std::mem::take(forwarder.for_core())).await;
        if matches!(end, End::Stopping) {
            return None;
        }
        warn!(?cause, "lost the connection to the remote broker");
        if has_worked {
            self.backoff.reset();
        }
        Some(if forwarder.is_trial_due() { Duration::ZERO } else { self.backoff.next_delay() })
    }

    fn session<T>(&self, action: impl FnOnce(&mut BridgeSession<'_>) -> T) -> Result<T, Error> {
        self.engine.queues(|queues| action(&mut queues.bridge(&self.plan.bridge.name)))
    }
}
