//! Limits the rate of log lines that unauthenticated clients can cause.

use std::collections::HashMap;
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::network::network_of;

const INTERVAL: Duration = Duration::from_secs(5);
/// Past this many addresses, all are forgotten. At worst, some lines are then logged early.
const MAX_ADDRESSES: usize = 4096;

/// When the line was last written, and how many events have come since.
#[derive(Default)]
pub(crate) struct Throttle(Mutex<(Option<Instant>, u64)>);

impl Throttle {
    /// Counts an event. If a log line is due, returns the number of events since the last one.
    pub(crate) fn due(&self) -> Option<u64> {
        let (last, events) = &mut *self.0.lock();
        *events += 1;
        last.is_none_or(|last| last.elapsed() >= INTERVAL).then(|| {
            *last = Some(Instant::now());
            mem::take(events)
        })
    }
}

/// A throttle for each address, so that a noisy address does not hide the others from a tool that
/// bans addresses by the log.
#[derive(Default)]
pub struct ThrottleByAddress(Mutex<HashMap<IpAddr, Throttle>>);

impl ThrottleByAddress {
    /// Counts an event from `address`. If a log line is due, gives the number of events that it covers.
    pub fn due(&self, address: IpAddr) -> Option<u64> {
        let mut throttles = self.0.lock();
        if throttles.len() >= MAX_ADDRESSES {
            throttles.clear();
        }
        throttles.entry(network_of(address)).or_default().due()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_address_gets_its_own_line_in_bounded_memory() {
        let lines = ThrottleByAddress::default();
        let due = |number: u32| lines.due(IpAddr::V4(number.into()));
        assert_eq!([due(1), due(1), due(2)], [Some(1), None, Some(1)]);
        assert!((3..10_000).all(|number| due(number).is_some()));
        assert!(lines.0.lock().len() <= MAX_ADDRESSES);
    }
}
