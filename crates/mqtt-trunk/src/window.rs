//! How many bytes to keep in flight: enough to fill the link, and so few more that an urgent
//! message never queues for long.
//!
//! The bytes go in *batches*, each of which the other end acknowledges. An acknowledgement measures
//! the rate. The window is that rate times the shortest round trip, plus a queue of about one batch.
//! On a slow link only every other batch is acknowledged. The one between is taken to have arrived
//! when the rate says that it should have, and the next acknowledgement corrects any error.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

const FIRST_BYTES: usize = 2600;
pub(crate) const LEAST_BYTES: usize = 512;
pub(crate) const MOST_BYTES: usize = 16 << 20;
const MOST_BATCH_BYTES: usize = 64 << 10;
/// The queue is what the link carries in this time, up to `QUEUE_BYTES`. A shorter one would mean
/// smaller batches, and each batch costs a TLS record each way.
const QUEUE_SECS: f64 = 0.8;
const QUEUE_BYTES: f64 = 1600.0;
/// The queue also allows for a sixth of the round trip, and this much for busy machines.
const SLACK_SECS: f64 = 0.025;
/// A path that has become longer looks like a queue. So the link is drained and measured again
/// after this many round trips.
const ROUND_TRIPS_TRUSTED: u32 = 200;
/// Below this rate, in bytes a second, acknowledgements are a noticeable part of the bill.
const SLOW_RATE: f64 = 8000.0;
/// A new measurement counts only if fewer bytes than this came the other way meanwhile.
const QUIET_BYTES: u64 = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Ordinary,
    /// It asks for no acknowledgement.
    Unasked,
    /// A small batch, which is acknowledged at leisure and so measures nothing.
    Small,
    /// A small batch of this lane, which went without waiting for room.
    Express(usize),
    /// It is alone on the link, and measures the round trip.
    Probe,
}

struct Flight {
    kind: Kind,
    began: Instant,
    bytes: usize,
    delivered_before: u64,
    received_before: u64,
}

pub(crate) struct Window {
    limit_bytes: usize,
    batch_bytes: usize,
    /// A lower limit that a budget sets.
    pub(crate) cap_bytes: usize,
    flights: VecDeque<Flight>,
    /// Without express batches, which would otherwise keep the others from ever having room.
    in_flight_bytes: usize,
    delivered_bytes: u64,
    round_trip: Option<(Duration, Instant)>,
    is_draining: bool,
    /// The rate at the last measurement, and when that was.
    rate: Option<(f64, Instant)>,
}

impl Window {
    pub(crate) fn new() -> Self {
        Self {
            limit_bytes: FIRST_BYTES,
            batch_bytes: FIRST_BYTES / 2,
            cap_bytes: MOST_BYTES,
            flights: VecDeque::new(),
            in_flight_bytes: 0,
            delivered_bytes: 0,
            round_trip: None,
            is_draining: false,
            rate: None,
        }
    }

    pub(crate) fn round_trip(&self) -> Duration {
        self.round_trip.map_or(Duration::ZERO, |(shortest, _)| shortest)
    }

    pub(crate) fn in_flight_bytes(&self) -> usize {
        self.in_flight_bytes
    }

    /// When the oldest unacknowledged batch was sent.
    pub(crate) fn waiting_since(&self) -> Option<Instant> {
        self.flights.front().map(|flight| flight.began)
    }

    /// How large the next batch may be. None until there is room for most of a whole one.
    pub(crate) fn room_bytes(&self) -> Option<usize> {
        let limit = self.limit_bytes.min(self.cap_bytes.max(LEAST_BYTES));
        let batch = self.batch_bytes.min(limit / 2);
        let room = limit.saturating_sub(self.in_flight_bytes).min(batch);
        (room >= batch / 4 * 3 && !self.is_draining).then_some(room)
    }

    /// How many express batches of `lane` are in flight.
    pub(crate) fn expresses(&self, lane: usize) -> usize {
        self.flights.iter().filter(|flight| flight.kind == Kind::Express(lane)).count()
    }

    /// Whether the next batch need not be acknowledged.
    pub(crate) fn may_skip_ask(&self) -> bool {
        self.rate.is_some_and(|(rate, _)| rate < SLOW_RATE)
            && self.cap_bytes >= self.limit_bytes
            && self.flights.back().is_some_and(|last| last.kind == Kind::Ordinary)
    }

    /// Takes a batch that asked for no acknowledgement to have arrived, if it is time. Otherwise
    /// returns when it will be.
    pub(crate) fn presume(&mut self, now: Instant) -> Option<Instant> {
        let oldest = self.flights.front().filter(|oldest| oldest.kind == Kind::Unasked)?;
        let (rate, acked_at) = self.rate?;
        let start = acked_at.max(oldest.began + self.round_trip());
        let at = start + Duration::from_secs_f64(oldest.bytes as f64 / rate.max(1.0));
        if at <= now {
            self.land();
        }
        (at > now).then_some(at)
    }

    fn land(&mut self) -> Option<Flight> {
        let flight = self.flights.pop_front()?;
        self.in_flight_bytes -=
            if matches!(flight.kind, Kind::Express(_)) { 0 } else { flight.bytes };
        self.delivered_bytes += flight.bytes as u64;
        Some(flight)
    }

    pub(crate) fn wants_probe(&self) -> bool {
        self.is_draining
            && self.in_flight_bytes == 0
            && self.flights.iter().all(|flight| flight.kind != Kind::Probe)
    }

    /// `received_bytes` counts all that has come the other way.
    pub(crate) fn on_sent(&mut self, kind: Kind, bytes: usize, received_bytes: u64, now: Instant) {
        self.in_flight_bytes += if matches!(kind, Kind::Express(_)) { 0 } else { bytes };
        let (delivered_before, received_before) = (self.delivered_bytes, received_bytes);
        self.flights.push_back(Flight {
            kind,
            began: now,
            bytes,
            delivered_before,
            received_before,
        });
    }

    /// Returns false if no batch was in flight.
    pub(crate) fn on_acked(&mut self, received_bytes: u64, now: Instant) -> bool {
        let asked = std::iter::from_fn(|| self.land()).find(|flight| flight.kind != Kind::Unasked);
        let Some(flight) = asked else { return false };
        let elapsed = (now - flight.began).max(Duration::from_micros(1));
        let is_probe = flight.kind == Kind::Probe;
        let is_fresh = is_probe && received_bytes - flight.received_before < QUIET_BYTES;
        let (shortest, measured_at) = self.round_trip.get_or_insert((elapsed, now));
        *shortest = if is_fresh { elapsed } else { elapsed.min(*shortest) };
        if is_probe {
            (*measured_at, self.is_draining) = (now, false);
        } else if flight.kind == Kind::Ordinary {
            let trusted_for = (*shortest).max(Duration::from_millis(50)) * ROUND_TRIPS_TRUSTED;
            self.is_draining |= now - *measured_at > trusted_for && !self.flights.is_empty();
            let delivered = self.delivered_bytes - flight.delivered_before;
            self.resize(delivered as f64, elapsed, now);
        }
        true
    }

    fn resize(&mut self, delivered: f64, elapsed: Duration, now: Instant) {
        let (elapsed, shortest) = (elapsed.as_secs_f64(), self.round_trip().as_secs_f64());
        let rate = delivered / elapsed;
        self.rate = Some((rate, now));
        let (base, slack) =
            ((rate * QUEUE_SECS).min(QUEUE_BYTES), rate * (shortest / 6.0 + SLACK_SECS));
        let has_no_queue = elapsed < 1.1 * shortest + SLACK_SECS / 2.0;
        let wanted = if has_no_queue { 2.0 * delivered } else { rate * shortest + base + slack };
        let (wanted, old) = (wanted.min(2.0 * delivered) as usize, self.limit_bytes);
        // A quick answer never shrinks it: there may just have been little to send.
        let least = if wanted as f64 >= delivered { old } else { old / 2 };
        self.limit_bytes = wanted.max(least).clamp(LEAST_BYTES, MOST_BYTES);
        let batch = (0.9 * base + 0.3 * slack) as usize;
        self.batch_bytes =
            batch.max(self.limit_bytes / 12).clamp(LEAST_BYTES / 2, MOST_BATCH_BYTES);
    }
}
