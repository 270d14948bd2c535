//! Connects to the remote broker over one link.

use std::collections::HashMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use broker_core::Settings;
use mqtt_client::{Backoff, Connection, Error, Options};
use mqtt_codec::{DEFAULT_MAX_REMAINING_BYTES, MAX_REMAINING_BYTES, Property, Version};
use mqtt_trunk::Offer;
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::task::spawn_blocking;

use super::budget::Ledger;
use super::forwarder::Negotiated;
use super::meter::Meter;
use super::plan::{LinkPlan, Plan};
use super::secrets::Secrets;

/// The longest fixed header. MQTT's Maximum Packet Size counts it, and `max_packet_bytes` does not.
const HEADER_BYTES: usize = 5;
/// A bridge reads packets of up to this many times `max_packet_bytes`: by default, any packet.
const OVERSIZE_FACTOR: usize = 4;
/// Without a trunk, only this Receive Maximum keeps a remote broker from filling the link.
const SMALL_RECEIVE_MAXIMUM: NonZeroU16 = NonZeroU16::new(12).unwrap();
/// After a broker has refused a CONNECT with offers in it, none are made for this long.
const OFFERS_PAUSE: Duration = Duration::from_secs(3600);
/// Past a budget, the wait after a refusal grows to this many times `max_retry_delay`.
const SPENT_RETRY_FACTOR: u32 = 120;

/// The version, whether the bridge bit was accepted, and whether the offers were. More is better.
type Protocol = (Version, bool, bool);

pub(super) struct Dialer {
    pub(super) plan: LinkPlan,
    pub(super) index: usize,
    pub(super) ledger: Arc<Ledger>,
    meter: Arc<Meter>,
    receive_maximum: NonZeroU16,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    secrets: Option<Secrets>,
    has_stale_secrets: bool,
    /// That of the last connection.
    protocol: Option<Protocol>,
    offers_refused_at: Option<Instant>,
    /// By the rank of the lane, until it next connects.
    refusals: HashMap<usize, Refusal>,
}

/// A lane's last refusal while a budget was spent. No budget limits its attempts then, so they are rare.
struct Refusal {
    cause: String,
    at: Instant,
    delay: Duration,
    backoff: Backoff,
}

impl State {
    fn note_refusal(&mut self, plan: &Plan, cause: String, at: Instant) {
        let mut backoff = match self.refusals.remove(&plan.rank) {
            Some(last) => last.backoff,
            None => {
                let times = |factor| plan.bridge.max_retry_delay.saturating_mul(factor);
                Backoff::new(times(2), times(SPENT_RETRY_FACTOR))
            }
        };
        let delay = backoff.next_delay();
        self.refusals.insert(plan.rank, Refusal { cause, at, delay, backoff });
    }

    /// The cause of a lane's last refusal, if it is too soon to try again.
    fn recent_refusal(&self, rank: usize, now: Instant) -> Option<String> {
        let last = self.refusals.get(&rank)?;
        (now - last.at < last.delay).then(|| last.cause.clone())
    }
}

/// A lane, as those who connect for it see it.
pub(super) struct Caller {
    pub(super) plan: Plan,
    pub(super) client_id: String,
    /// Whether it has been removed and has drained.
    pub(super) has_ended: AtomicBool,
    /// The protocol of its last connection. None if a CONNACK may have been lost since: only that
    /// CONNACK would have said that the remote broker had lost the session.
    unbroken: Mutex<Option<Protocol>>,
}

pub(super) enum Dialed {
    Plain(Connection, Negotiated),
    /// The remote broker has agreed to the offer.
    Trunk(Connection),
}

impl Caller {
    pub(super) fn new(plan: Plan, client_id: String) -> Self {
        Self { plan, client_id, has_ended: false.into(), unbroken: Mutex::default() }
    }
}

impl Dialer {
    pub(super) fn new(
        mut plan: LinkPlan,
        index: usize,
        ledger: Arc<Ledger>,
        settings: &Settings,
    ) -> Self {
        plan.options.max_packet_bytes = read_limit_bytes(settings);
        let meter = Arc::new(Meter::new(ledger.clone(), index, plan.max_bytes_per_second));
        let (receive_maximum, state) = (settings.receive_maximum, Mutex::default());
        Self { plan, index, ledger, meter, receive_maximum, state }
    }

    /// Connects for a lane, and with an `offer` for all the lanes in that. An exempt connection
    /// goes on once a budget is spent.
    pub(super) async fn connect(
        &self,
        lane: &Caller,
        offer: Option<&Offer>,
        is_exempt: bool,
    ) -> Result<Dialed, String> {
        let refusal = self.state.lock().recent_refusal(lane.plan.rank, Instant::now());
        if let Some(cause) = refusal.filter(|_| self.ledger.is_spent(self.index)) {
            return Err(cause);
        }
        let options = self.options(lane, offer).await?;
        let unbroken = *lane.unbroken.lock();
        let mut connection = self.open(&options, lane, is_exempt).await?;
        let mut has_session = connection.session_present();
        // A cut during CONNECT looks like a refusal, so confirm a downgrade once.
        if protocol(&connection) < self.expected(&options) {
            drop(connection);
            connection = self.open(&options, lane, is_exempt).await?;
            has_session &= connection.session_present();
        }
        let (protocol, mut state) = (protocol(&connection), self.state.lock());
        state.protocol = Some(protocol);
        state.refusals.remove(&lane.plan.rank);
        if options.compress && !connection.has_made_offers() {
            state.offers_refused_at = Some(Instant::now());
        }
        if offer.is_some() && Offer::is_agreed(connection.properties()) {
            return Ok(Dialed::Trunk(connection));
        }
        *lane.unbroken.lock() = Some(protocol);
        let is_unbroken = unbroken == Some(protocol);
        let negotiated = Negotiated { has_session, is_unbroken, ..negotiated(&connection, false) };
        Ok(Dialed::Plain(connection, negotiated))
    }

    /// Waits for the CONNACK of a lane in a trunk.
    pub(super) async fn resume(
        &self,
        lane: &Caller,
        stream: DuplexStream,
    ) -> Result<(Connection, Negotiated), mqtt_client::Error> {
        *lane.unbroken.lock() = None;
        let connection = Connection::resume(stream, &self.plan.options).await?;
        let negotiated = negotiated(&connection, true);
        Ok((connection, negotiated))
    }

    async fn options(&self, lane: &Caller, offer: Option<&Offer>) -> Result<Options, String> {
        let mut options = self.plan.options.clone();
        let is_stale = |state: &State| state.has_stale_secrets || state.secrets.is_none();
        if is_stale(&self.state.lock()) {
            let (bridge, url) = (lane.plan.bridge.clone(), options.url.clone());
            let secrets = spawn_blocking(move || bridge.read_secrets(&url)).await;
            let (mut new, mut state) =
                (secrets.map_err(|cause| cause.to_string())??, self.state.lock());
            if let Some(old) = state.secrets.take().filter(|old| old.tls_files == new.tls_files) {
                new.tls = old.tls;
            }
            (state.secrets, state.has_stale_secrets) = (Some(new), false);
        }
        let state = self.state.lock();
        if let Some(secrets) = &state.secrets {
            (options.credentials, options.tls) = (secrets.credentials.clone(), secrets.tls.clone());
        }
        options.compress &= state.offers_refused_at.is_none_or(|at| at.elapsed() > OFFERS_PAUSE);
        options.offers.extend(offer.filter(|_| options.compress).map(Offer::user_property));
        options.client_id.clone_from(&lane.client_id);
        let Plan { mappings, rank, .. } = &lane.plan;
        let is_limited = mappings[..*rank].iter().any(|urgent| !urgent.remote_filters.is_empty())
            || self.most_bytes_ahead().is_some();
        let most = if is_limited { SMALL_RECEIVE_MAXIMUM } else { NonZeroU16::MAX };
        let receive_maximum = Property::ReceiveMaximum(self.receive_maximum.min(most));
        options.properties.push(receive_maximum).expect("any number fits");
        Ok(options)
    }

    /// How much a remote broker may send that has not been read, under a budget or a rate cap.
    fn most_bytes_ahead(&self) -> Option<u32> {
        let budgets =
            [None, Some(self.index)].into_iter().filter_map(|link| self.ledger.status(link));
        let shares = budgets.map(|status| status.budget.bytes.get() / 400);
        let shares = shares.map(|bytes| bytes.try_into().unwrap_or(u32::MAX));
        shares.chain(self.plan.max_bytes_per_second.map(NonZeroU32::get)).min()
    }

    fn expected(&self, options: &Options) -> Protocol {
        let best = match options.version {
            None | Some(Version::V5) => (Version::V5, false, options.compress),
            Some(version) => (version, options.bridge, false),
        };
        self.state.lock().protocol.map_or(best, |last| last.min(best))
    }

    async fn open(
        &self,
        options: &Options,
        lane: &Caller,
        is_exempt: bool,
    ) -> Result<Connection, String> {
        let (url, has_reached, unbroken) =
            (&options.url, AtomicBool::new(false), *lane.unbroken.lock());
        // A larger buffer is left to the system, which grows it as the link needs.
        let buffer_bytes = self.most_bytes_ahead().filter(|bytes| *bytes < 128 << 10);
        let dial = || async {
            let socket = mqtt_client::dial_with(url.host(), url.port(), |socket| {
                buffer_bytes.map_or(Ok(()), |bytes| socket.set_recv_buffer_size(bytes.max(4096)))
            });
            let socket = socket.await?;
            has_reached.store(true, Relaxed);
            *lane.unbroken.lock() = None;
            Ok(self.meter.wrap(socket, is_exempt))
        };
        Connection::open_with(options, dial).await.map_err(|cause| {
            let is_spent = self.ledger.is_spent(self.index);
            let mut state = self.state.lock();
            state.has_stale_secrets |= has_reached.load(Relaxed);
            if matches!(cause, Error::Refused(_) | Error::Tls(_)) {
                *lane.unbroken.lock() = unbroken;
            }
            // The system's authorities may have changed, which no file of the bridge's shows.
            let is_untrusted = matches!(&cause, Error::Tls(mqtt_client::TlsError::Handshake(io)) if io.kind() == std::io::ErrorKind::InvalidData);
            if is_untrusted {
                state.secrets = None;
            }
            if is_spent && (is_untrusted || matches!(cause, Error::Refused(_))) {
                state.note_refusal(&lane.plan, cause.to_string(), Instant::now());
            }
            cause.to_string()
        })
    }
}

fn protocol(connection: &Connection) -> Protocol {
    (connection.version(), connection.is_bridge(), connection.has_made_offers())
}

fn negotiated(connection: &Connection, is_trunk: bool) -> Negotiated {
    let (limits, is_compressed) = (connection.limits(), is_trunk || connection.is_compressed());
    Negotiated {
        version: connection.version(),
        has_session: connection.session_present(),
        is_unbroken: false,
        echoes: connection.version() == Version::V3_1_1 && !connection.is_bridge(),
        is_compressed,
        is_trunk,
        receive_maximum: limits.receive_maximum,
        max_qos: limits.max_qos,
        retains: limits.retain_available,
        session_expiry_secs: connection.properties().iter().find_map(|property| match property {
            Property::SessionExpiryInterval(secs) => Some(secs).filter(|secs| *secs < u32::MAX),
            _ => None,
        }),
    }
}

/// A broker silently discards packets over the client's Maximum Packet Size [MQTT5-3.1.2-25]. So
/// the bridge reads longer ones than the core accepts, and makes dead letters of them.
fn read_limit_bytes(settings: &Settings) -> usize {
    let oversize = settings.max_packet_bytes.saturating_mul(OVERSIZE_FACTOR);
    oversize.clamp(DEFAULT_MAX_REMAINING_BYTES, MAX_REMAINING_BYTES) + HEADER_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_that_is_refused_past_its_budget_dials_a_few_dozen_times_a_day() {
        let mut bridge = crate::bridge::Bridge::new("shore", "tcp://shore");
        (bridge.outbound, bridge.max_retry_delay) = (vec!["#".into()], Duration::from_secs(30));
        let plan = bridge.plan(&[]).unwrap().0.remove(0);
        let (mut state, start, mut attempts) = (State::default(), Instant::now(), 0);
        for now in (0..24 * 3600).step_by(25).map(|secs| start + Duration::from_secs(secs)) {
            if state.recent_refusal(plan.rank, now).is_none() {
                state.note_refusal(&plan, "refused".into(), now);
                attempts += 1;
            }
        }
        assert!((24..60).contains(&attempts), "{attempts}");
    }

    #[test]
    fn by_default_no_packet_is_too_long_to_read() {
        assert_eq!(read_limit_bytes(&Settings::default()), MAX_REMAINING_BYTES + HEADER_BYTES);
    }
}
