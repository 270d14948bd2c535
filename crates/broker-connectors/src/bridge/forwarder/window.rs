//! The congestion window: how many bytes of messages to keep in flight.
//!
//! With too few, the round trip limits the rate. With too many, they queue in front of the link and
//! delay pings and acknowledgements. So each acknowledgement measures the delivery rate, and the
//! window is that rate times twice the shortest round trip. It doubles until the link is full.
//!
//! A path that has become longer looks just like a queue. So now and then the window is drained,
//! and the round trip is measured again.

use std::time::{Duration, Instant};

const FIRST_BYTES: usize = 16 << 10;
const LEAST_BYTES: usize = 4 << 10;
/// Where lanes share the window, it starts and may stay lower, since an alarm queues behind it.
const SHARED_FIRST_BYTES: usize = 2 << 10;
const SHARED_LEAST_BYTES: usize = 1 << 10;
const MOST_BYTES: usize = 16 << 20;
/// Allows for the remote broker's disk syncs on a link whose round trip is almost zero.
const SLACK: Duration = Duration::from_millis(50);
/// The round trip is remeasured after this many. That idles the link for one, so it costs 1%.
const ROUND_TRIPS_TRUSTED: u32 = 100;

#[derive(Default)]
pub(crate) struct Window {
    least_bytes: usize,
    limit_bytes: usize,
    pub(crate) in_flight: usize,
    pub(crate) in_flight_bytes: usize,
    delivered_bytes: u64,
    /// The shortest round trip, and when to measure it again.
    round_trip: Option<(Duration, Instant)>,
    is_emptying: bool,
}

/// A message in flight, whose acknowledgement will measure the link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Flight {
    pub(super) began: Instant,
    pub(crate) bytes: usize,
    delivered_before: u64,
    remeasures: bool,
}

impl Window {
    pub(super) fn new() -> Self {
        Self { limit_bytes: FIRST_BYTES, least_bytes: LEAST_BYTES, ..Self::default() }
    }

    pub(crate) fn shared() -> Self {
        Self { limit_bytes: SHARED_FIRST_BYTES, least_bytes: SHARED_LEAST_BYTES, ..Self::default() }
    }

    pub(crate) fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// Whether it is being drained, to measure the round trip again.
    pub(crate) fn is_emptying(&self) -> bool {
        self.is_emptying
    }

    /// Two messages always fit, so that the link does not idle between large ones.
    pub(crate) fn has_room(&self) -> bool {
        self.in_flight < 2 || self.in_flight_bytes < self.limit_bytes
    }

    /// Whether a quarter of the window is free. Refilling it a message at a time would cost a
    /// flush, a TLS record and TCP headers for each message.
    pub(super) fn has_room_for_burst(&self) -> bool {
        self.in_flight < 2
            || (!self.is_emptying && self.in_flight_bytes <= self.limit_bytes / 4 * 3)
    }

    pub(super) fn round_trip(&self) -> Duration {
        self.round_trip.map_or(Duration::ZERO, |(shortest, _)| shortest)
    }

    pub(crate) fn on_sent(&mut self, bytes: usize, now: Instant) -> Flight {
        let remeasures = self.in_flight < 2 && std::mem::take(&mut self.is_emptying);
        if let Some((shortest, due)) = self.round_trip.as_mut().filter(|_| remeasures) {
            *due = trusted_until(*shortest, now);
        }
        (self.in_flight, self.in_flight_bytes) = (self.in_flight + 1, self.in_flight_bytes + bytes);
        Flight { began: now, bytes, delivered_before: self.delivered_bytes, remeasures }
    }

    /// Forgets a message whose connection has ended.
    pub(crate) fn on_lost(&mut self, flight: Flight) {
        self.in_flight -= 1;
        self.in_flight_bytes -= flight.bytes;
    }

    pub(crate) fn on_acked(&mut self, flight: Flight, now: Instant) {
        self.on_lost(flight);
        self.delivered_bytes += flight.bytes as u64;
        let elapsed = now.saturating_duration_since(flight.began).max(Duration::from_micros(1));
        let known =
            self.round_trip.filter(|(shortest, _)| *shortest < elapsed && !flight.remeasures);
        let (shortest, due) =
            *self.round_trip.insert(known.unwrap_or((elapsed, trusted_until(elapsed, now))));
        self.is_emptying = due <= now;

        let (target, delivered) =
            (2 * shortest + SLACK, self.delivered_bytes - flight.delivered_before);
        // At most double, since a very quick answer says little about the rate.
        let wanted = (delivered as f64 * target.div_duration_f64(elapsed).min(2.0)) as usize;
        // Never shrink on a quick answer: there may just have been little to send.
        let limit = if elapsed < target { wanted.max(self.limit_bytes) } else { wanted };
        self.limit_bytes = limit.clamp(self.least_bytes, MOST_BYTES);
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

    /// Simulates three minutes. Returns the last one's link use and longest wait for an answer.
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
                    window.on_sent(MESSAGE_BYTES, now),
                    link_free + round_trip_at(now - start),
                ));
            }
            let (flight, at) = flights.pop_front().unwrap();
            now = now.max(at);
            window.on_acked(flight, now);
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
