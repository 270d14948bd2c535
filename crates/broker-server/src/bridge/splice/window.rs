//! How many bytes to have on their way.
//!
//! Too few, and the round trip sets the rate. Too many, and they queue in front of the link, where
//! pings and acknowledgements wait behind them. So each answer measures the rate of delivery, and
//! the window is what that rate carries in twice the shortest round trip. It doubles each round trip
//! until the link is full, and then stands.

use std::time::{Duration, Instant};

const FIRST_BYTES: usize = 16 << 10;
const LEAST_BYTES: usize = 4 << 10;
const MOST_BYTES: usize = 16 << 20;
/// Allows for the far end's syncs, where the round trip itself is next to nothing.
const SLACK: Duration = Duration::from_millis(50);

pub(super) struct Window {
    limit_bytes: usize,
    flying_bytes: usize,
    delivered_bytes: u64,
    round_trip: Option<Duration>,
}

/// A message on its way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Flight {
    pub(super) began: Instant,
    bytes: usize,
    delivered_before: u64,
}

impl Window {
    pub(super) fn new() -> Self {
        Self { limit_bytes: FIRST_BYTES, flying_bytes: 0, delivered_bytes: 0, round_trip: None }
    }

    pub(super) fn has_room(&self) -> bool {
        self.flying_bytes < self.limit_bytes
    }

    /// Sending a message for each answer would make every burst one message long, and a burst is
    /// what shares a flush, a TLS record and TCP's headers.
    pub(super) fn has_room_for_burst(&self) -> bool {
        self.flying_bytes <= self.limit_bytes / 4 * 3
    }

    /// The shortest seen.
    pub(super) fn round_trip(&self) -> Duration {
        self.round_trip.unwrap_or_default()
    }

    pub(super) fn launch(&mut self, bytes: usize, now: Instant) -> Flight {
        self.flying_bytes += bytes;
        Flight { began: now, bytes, delivered_before: self.delivered_bytes }
    }

    pub(super) fn land(&mut self, flight: Flight, now: Instant) {
        self.flying_bytes -= flight.bytes;
        self.delivered_bytes += flight.bytes as u64;
        let taken = now.saturating_duration_since(flight.began).max(Duration::from_micros(1));
        let mut shortest = self.round_trip.unwrap_or(taken).min(taken);
        if self.limit_bytes == LEAST_BYTES {
            // So small a window queues little, so the path itself has become longer.
            shortest = shortest.max(taken / 2);
        }
        self.round_trip = Some(shortest);
        let (target, delivered) =
            (2 * shortest + SLACK, self.delivered_bytes - flight.delivered_before);
        // Twice at most, since an answer that comes at once says little of the rate.
        let wanted = (delivered as f64 * target.div_duration_f64(taken).min(2.0)) as usize;
        // A quick answer with little delivered only means that there was little to send.
        let limit = if taken < target { wanted.max(self.limit_bytes) } else { wanted };
        self.limit_bytes = limit.clamp(LEAST_BYTES, MOST_BYTES);
    }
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
    fn it_recovers_when_the_path_becomes_much_longer() {
        let round_trip =
            |at: Duration| Duration::from_millis(if at.as_secs() < 10 { 30 } else { 700 });
        assert!(drain(64_000, round_trip).0 > 0.9);
    }
}
