//! Thins out a line that strangers can cause at any rate.

use std::mem;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const INTERVAL: Duration = Duration::from_secs(5);

/// When the line was last written, and how many events have come since.
#[derive(Default)]
pub(crate) struct Throttle(Mutex<(Option<Instant>, u64)>);

impl Throttle {
    /// Counts an event. If a line is due, gives the number of events that it stands for.
    pub(crate) fn due(&self) -> Option<u64> {
        let (last, events) = &mut *self.0.lock();
        *events += 1;
        last.is_none_or(|last| last.elapsed() >= INTERVAL).then(|| {
            *last = Some(Instant::now());
            mem::take(events)
        })
    }
}
