//! How many bytes to have on their way.
//!
//! Too few, and the round trip sets the rate. Too many, and they queue in front of the link, where
//! pings and acknowledgements wait behind them. So each answer measures the rate of delivery, and
//! the window is what that rate carries in twice the shortest round trip. It doubles each round trip
//! until the link is full, and then stands.
//!
//! A path that has become longer looks just like a queue. So now and then the window is let run
//! empty, and the round trip is measured afresh.

use std::time::{Duration, Instant};

const FIRST_BYTES: usize = 16 << 10;
const LEAST_BYTES: usize = 4 << 10;
const MOST_BYTES: usize = 16 << 20;
/// Allows for the far end's syncs, where the round trip itself is next to nothing.
const SLACK: Duration = Duration::from_millis(50);
/// Measuring afresh idles the link for a round trip, so once in this many costs 1% of it.
const ROUND_TRIPS_TRUSTED: u32 = 100;

pub(super) struct Window {
    limit_bytes: usize,
    flying: usize,
    flying_bytes: usize,
    delivered_bytes: u64,
    /// The shortest, and when it is to be measured afresh.
    round_trip: Option<(Duration, Instant)>,
    is_emptying: bool,
}

/// A message on its way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Flight {
    pub(super) began: Instant,
    bytes: usize,
    delivered_before: u64,
    measures_afresh: bool,
}

impl Window {
    pub(super) fn new() -> Self {
        let (flying, flying_bytes, delivered_bytes, round_trip, is_emptying) = Default::default();
        Self {
            limit_bytes: FIRST_BYTES,
            flying,
            flying_bytes,
            delivered_bytes,
            round_trip,
            is_emptying,
        }
    }

    /// How many messages are on their way.
    pub(super) fn flying(&self) -> usize {
        self.flying
    }

    pub(super) fn flying_bytes(&self) -> usize {
        self.flying_bytes
    }

    /// Two messages always fit, so that the link does not idle between large ones.
    pub(super) fn has_room(&self) -> bool {
        self.flying < 2 || self.flying_bytes < self.limit_bytes
    }

    /// Sending a message for each answer would make every burst one message long, and a burst is
    /// what shares a flush, a TLS record and TCP's headers.
    pub(super) fn has_room_for_burst(&self) -> bool {
        self.flying < 2 || (!self.is_emptying && self.flying_bytes <= self.limit_bytes / 4 * 3)
    }

    pub(super) fn round_trip(&self) -> Duration {
        self.round_trip.map_or(Duration::ZERO, |(shortest, _)| shortest)
    }

    pub(super) fn launch(&mut self, bytes: usize, now: Instant) -> Flight {
        let measures_afresh = std::mem::take(&mut self.is_emptying);
        if let Some((shortest, due)) = self.round_trip.as_mut().filter(|_| measures_afresh) {
            *due = trusted_until(*shortest, now);
        }
        (self.flying, self.flying_bytes) = (self.flying + 1, self.flying_bytes + bytes);
        Flight { began: now, bytes, delivered_before: self.delivered_bytes, measures_afresh }
    }

    pub(super) fn land(&mut self, flight: Flight, now: Instant) {
        (self.flying, self.flying_bytes) = (self.flying - 1, self.flying_bytes - flight.bytes);
        self.delivered_bytes += flight.bytes as u64;
        let taken = now.saturating_duration_since(flight.began).max(Duration::from_micros(1));
        let known = self.round_trip.filter(|own| own.0 < taken && !flight.measures_afresh);
        let (shortest, due) =
            *self.round_trip.insert(known.unwrap_or((taken, trusted_until(taken, now))));
        self.is_emptying = due <= now;

        let (target, delivered) =
            (2 * shortest + SLACK, self.delivered_bytes - flight.delivered_before);
        // Twice at most, since an answer that comes at once says little of the rate.
        let wanted = (delivered as f64 * target.div_duration_f64(taken).min(2.0)) as usize;
        // A quick answer with little delivered only means that there was little to send.
        let limit = if taken < target { wanted.max(self.limit_bytes) } else { wanted };
        self.limit_bytes = limit.clamp(LEAST_BYTES, MOST_BYTES);
    }
}

fn trusted_until(round_trip: Duration, now: Instant) -> Instant {
    now + round_trip.max(SLACK) * ROUND_TRIPS_TRUSTED
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const MESSAGE_BYTES: usize = 250;

    /// The share of the link used, and the longest wait for an answer, in the last of three minutes.
    fn drain(bytes_per_sec: u32, round_trip_at: impl Fn(Duration) -> Duration) -> (f64, Duration) {
        let (start, each) =
            (Instant::now(), Duration::from_secs(MESSAGE_BYTES as u64) / bytes_per_sec);
        let (mut window, mut flights) = (Window::new(), VecDeque::new());
        let (mut now, mut link_free, mut answered, mut longest) = (start, start, 0, Duration::ZERO);
        while now - start < Duration::from_secs(180) {
            let may_send = window.has_room_for_burst();
            while may_send && window.has_room() {
                link_free = link_free.max(now) + each;
                flights.push_back((
                    window.launch(MESSAGE_BYTES, now),
                    link_free + round_trip_at(now - start),
                ));
            }
            let (flight, at) = flights.pop_front().unwrap();
            now = now.max(at);
            window.land(flight, now);
            if now - start >= Duration::from_secs(120) {
                (answered, longest) = (answered + 1, longest.max(now - flight.began));
            }
        }
        ((each * answered).as_secs_f64() / 60.0, longest)
    }

    #[test]
    fn it_fills_a_link_of_any_speed_and_keeps_its_queue_short() {
        for (bytes_per_sec, most_secs) in [(300, 20), (2000, 3), (16_000, 2), (1_250_000, 2)] {
            let (used, longest) = drain(bytes_per_sec, |_| Duration::from_millis(600));
            assert!(used > 0.97, "{used} of {bytes_per_sec} B/s");
            assert!(longest.as_secs() < most_secs, "{longest:?} at {bytes_per_sec} B/s");
        }
    }

    #[test]
    fn it_recovers_when_the_path_becomes_longer() {
        for (before, after) in [(30, 60), (30, 100), (30, 700), (300, 500), (300, 650), (300, 1500)]
        {
            let millis = |at: Duration| if at.as_secs() < 10 { before } else { after };
            let (used, _) = drain(64_000, |at| Duration::from_millis(millis(at)));
            assert!(used > 0.95, "{used} after {before} ms became {after}");
        }
    }
}
