//! Keeps file descriptors for the store, which stops the broker if it cannot open a file.
//!
//! The system gives out the lowest number that is free. So if every accepted socket above some number
//! is closed at once, the numbers from there to the limit stay free, whatever else is open.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use rlimit::Resource;

/// Descriptors kept for the store, reloads, backups and bridges.
const FOR_FILES: u64 = 64;
/// Descriptors kept for HTTP, so that an operator can still look at a broker that is full of clients.
const FOR_OPERATORS: u64 = 32;

/// How many descriptors are kept. It is global because the limit on open files is per process.
static RESERVED: AtomicU64 = AtomicU64::new(FOR_FILES);

/// Descriptors that are kept for outgoing connections, until this is dropped.
pub struct Reserved(u64);

impl Reserved {
    /// Keeps `count` descriptors from being used by accepted connections.
    pub fn new(count: usize) -> Self {
        let count = count.min(u16::MAX.into()) as u64;
        RESERVED.fetch_add(count, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// The kind of port that accepted a socket. MQTT ports leave more descriptors free than others.
#[derive(Clone, Copy)]
pub(super) enum PortKind {
    Any,
    Mqtt,
}

impl PortKind {
    pub(super) fn has_room_for(self, socket: &impl AsRawFd) -> bool {
        let limit = Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
        let reserved = RESERVED.load(Ordering::Relaxed).min(limit / 4);
        let for_others = match self {
            Self::Any => 0,
            Self::Mqtt => FOR_OPERATORS.min(limit / 8),
        };
        (socket.as_raw_fd() as u64) < limit - reserved - for_others
    }
}
