//! Shares a link between lanes that each have a connection of their own, as they do without a trunk.
//!
//! The connections meet in the link's one queue, so they share one window, which goes to the most
//! urgent lane that waits. A lane with nothing in flight may always send one message. That lets an
//! alarm go at once, and is also the share that keeps a lower lane from starving.

use std::collections::VecDeque;
use std::time::Instant;

use super::forwarder::{Flight, Window};

pub(super) struct Pacer {
    window: Window,
    lanes: Vec<Share>,
}

#[derive(Default)]
struct Share {
    flights: VecDeque<Flight>,
    bytes: usize,
    is_waiting: bool,
}

impl Pacer {
    pub(super) fn new(lanes: usize) -> Self {
        Self { window: Window::shared(), lanes: (0..lanes).map(|_| Share::default()).collect() }
    }

    pub(super) fn in_flight(&self) -> usize {
        self.window.in_flight
    }

    pub(super) fn in_flight_bytes(&self) -> usize {
        self.window.in_flight_bytes
    }

    /// Whether the lane of this rank may send a message now.
    pub(super) fn admit(&mut self, rank: usize) -> bool {
        let (window, urgent) = (&self.window, &self.lanes[..rank]);
        let own = &self.lanes[rank];
        let urgent_bytes = own.bytes + urgent.iter().map(|lane| lane.bytes).sum::<usize>();
        let has_turn = window.has_room() && !urgent.iter().any(|lane| lane.is_waiting);
        let is_admitted = match window.is_emptying() {
            _ if self.lanes.len() == 1 => true,
            true => window.in_flight < 2 || (rank == 0 && own.flights.is_empty()),
            false => own.flights.is_empty() || has_turn || urgent_bytes < window.limit_bytes() / 2,
        };
        self.lanes[rank].is_waiting = !is_admitted;
        is_admitted
    }

    pub(super) fn on_sent(&mut self, rank: usize, bytes: usize, now: Instant) {
        let lane = &mut self.lanes[rank];
        lane.flights.push_back(self.window.on_sent(bytes, now));
        lane.bytes += bytes;
    }

    /// Notes that a lane has only `count` messages left in flight, and waits no longer unless it
    /// asks again. With `now`, the others have been answered. Returns whether there were any.
    pub(super) fn set_in_flight(
        &mut self,
        rank: usize,
        count: usize,
        now: Option<Instant>,
    ) -> bool {
        let lane = &mut self.lanes[rank];
        let ended = lane.flights.len().saturating_sub(count);
        for flight in lane.flights.drain(..ended) {
            lane.bytes -= flight.bytes;
            match now {
                Some(now) => self.window.on_acked(flight, now),
                None => self.window.on_lost(flight),
            }
        }
        lane.is_waiting = false;
        ended > 0
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_alarm_waits_for_little_and_the_last_lane_gets_a_share_of_a_slow_link() {
        let (start, each) = (Instant::now(), Duration::from_millis(100));
        let (mut pacer, mut answers, mut free_at) = (Pacer::new(3), VecDeque::new(), start);
        let (mut in_flight, mut sent, mut longest) = ([0; 3], [0; 3], Duration::ZERO);
        for tick in 0..18_000 {
            let now = start + Duration::from_millis(10 * tick);
            while let Some((_, rank)) = answers.pop_front_if(|(at, _)| *at <= now) {
                in_flight[rank as usize] -= 1;
            }
            for (rank, count) in in_flight.into_iter().enumerate() {
                pacer.set_in_flight(rank, count, Some(now));
            }
            for rank in 0..3 {
                let mut wanted = if rank == 0 { u32::from(tick % 333 == 332) } else { u32::MAX };
                while wanted > 0 && pacer.admit(rank) {
                    pacer.on_sent(rank, 200, now);
                    free_at = free_at.max(now) + each;
                    answers.push_back((free_at + Duration::from_millis(600), rank as u8));
                    (in_flight[rank], sent[rank], wanted) =
                        (in_flight[rank] + 1, sent[rank] + 1, wanted - 1);
                    longest = if rank == 0 { longest.max(free_at - now) } else { longest };
                }
            }
        }
        assert!(sent[0] == 54 && longest < Duration::from_millis(1300), "{sent:?} {longest:?}");
        assert!(sent[1] > 1400 && (60..250).contains(&sent[2]), "{sent:?}");
    }
}
