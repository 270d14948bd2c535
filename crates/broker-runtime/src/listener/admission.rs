//! How many connections there may be, and how much memory they may take before they have logged in.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;
use tracing::warn;

use crate::network::network_of;
use crate::throttle::Throttle;

/// Room for an ordinary handshake, certificates included. It does not count against
/// `max_greeting_bytes`, so clients that use up that budget shut out only other large handshakes.
const FREE_HANDSHAKE_BYTES: usize = 16 << 10;

/// Bounds on MQTT connections, over all listeners. Start from the default and change fields.
///
/// A connection past one of them is closed at once, with no CONNACK.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionLimits {
    /// Open connections, logged in or not. The limit on open files may allow fewer.
    pub max_connections: usize,
    /// Connections from one IPv4 address, or one IPv6 /64.
    pub max_connections_per_address: usize,
    /// The total bytes that connections may send before they log in, not counting 16 KiB each.
    pub max_greeting_bytes: usize,
}

impl Default for ConnectionLimits {
    fn default() -> Self {
        Self {
            max_connections: 1_000_000,
            max_connections_per_address: 20_000,
            max_greeting_bytes: broker_core::Settings::usable_memory_bytes()
                .div_ceil(32 << 20)
                .clamp(2, 64)
                << 20,
        }
    }
}

/// Counts MQTT connections against the [`ConnectionLimits`].
#[derive(Default)]
pub struct Admission {
    counts: Mutex<Counts>,
    refused: AtomicU64,
    abandoned: AtomicU64,
    reports: [Throttle; 4],
}

#[derive(Default)]
struct Counts {
    limits: ConnectionLimits,
    connections: usize,
    by_network: HashMap<IpAddr, usize>,
    handshake_bytes: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Limit {
    Connections,
    PerAddress,
    HandshakeBytes,
    OpenFiles,
}

impl Admission {
    /// Open connections are not affected.
    pub(super) fn set_limits(&self, limits: ConnectionLimits) {
        self.counts.lock().limits = limits;
    }

    /// How many connections have been closed for being past a limit.
    pub fn refused(&self) -> u64 {
        self.refused.load(Ordering::Relaxed)
    }

    /// How many clients have left while their passwords waited to be checked.
    pub fn abandoned(&self) -> u64 {
        self.abandoned.load(Ordering::Relaxed)
    }

    /// Always logs, as a refusal does, since the login may have been a guess at a password.
    pub(super) fn report_abandoned(&self, peer: SocketAddr, client_id: &str) {
        self.abandoned.fetch_add(1, Ordering::Relaxed);
        warn!(%peer, ?client_id, "a login was abandoned");
    }

    pub(super) fn permit(self: &Arc<Self>) -> Result<Permit, Limit> {
        let mut counts = self.counts.lock();
        if counts.connections >= counts.limits.max_connections {
            return Err(Limit::Connections);
        }
        counts.connections += 1;
        Ok(Permit { admission: self.clone(), network: None })
    }

    pub(super) fn read_budget(self: &Arc<Self>) -> Arc<ReadBudget> {
        Arc::new(ReadBudget { admission: self.clone(), read_bytes: 0.into() })
    }

    pub(super) fn report(&self, limit: Limit, peer: SocketAddr) {
        self.refused.fetch_add(1, Ordering::Relaxed);
        if let Some(refused) = self.reports[limit as usize].due() {
            let limit = match limit {
                Limit::Connections => "max_connections",
                Limit::PerAddress => "max_connections_per_address",
                Limit::HandshakeBytes => "max_greeting_bytes",
                Limit::OpenFiles => "the limit on open files",
            };
            warn!(%peer, refused, "refusing connections: {limit} has been reached");
        }
    }
}

/// Counts one connection against the limits, until it is dropped.
pub(super) struct Permit {
    admission: Arc<Admission>,
    network: Option<IpAddr>,
}

impl Permit {
    /// Counts the connection for `address`. Call it once, after any PROXY header has been read.
    pub(super) fn assign(&mut self, address: IpAddr) -> Result<(), Limit> {
        let network = network_of(address);
        let Counts { limits, by_network, .. } = &mut *self.admission.counts.lock();
        if by_network.get(&network).copied().unwrap_or(0) >= limits.max_connections_per_address {
            return Err(Limit::PerAddress);
        }
        *by_network.entry(network).or_default() += 1;
        self.network = Some(network);
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = self.admission.counts.lock();
        counts.connections -= 1;
        if let Some(Entry::Occupied(mut count)) =
            self.network.map(|network| counts.by_network.entry(network))
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

/// Counts what one handshake has read against `max_greeting_bytes`, until it is dropped. TLS and
/// WebSocket buffer no more than they have read, so counting at the socket bounds their memory too.
pub(super) struct ReadBudget {
    admission: Arc<Admission>,
    read_bytes: AtomicUsize,
}

impl ReadBudget {
    pub(super) fn charge(&self, bytes: usize) -> io::Result<()> {
        let before = self.read_bytes.fetch_add(bytes, Ordering::Relaxed);
        let charged = excess(before + bytes) - excess(before);
        if charged > 0 {
            let mut counts = self.admission.counts.lock();
            counts.handshake_bytes += charged;
            if counts.handshake_bytes > counts.limits.max_greeting_bytes {
                return Err(io::ErrorKind::QuotaExceeded.into());
            }
        }
        Ok(())
    }
}

impl Drop for ReadBudget {
    fn drop(&mut self) {
        let charged = excess(*self.read_bytes.get_mut());
        if charged > 0 {
            self.admission.counts.lock().handshake_bytes -= charged;
        }
    }
}

fn excess(read_bytes: usize) -> usize {
    read_bytes.saturating_sub(FREE_HANDSHAKE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admission(change: fn(&mut ConnectionLimits)) -> Arc<Admission> {
        let admission = Arc::<Admission>::default();
        change(&mut admission.counts.lock().limits);
        admission
    }

    #[test]
    fn an_ipv6_network_counts_as_one_address_and_leaves_nothing_behind() {
        let admission = admission(|limits| limits.max_connections_per_address = 1);
        let enter = |address: &str| {
            let mut permit = admission.permit().ok()?;
            permit.assign(address.parse().unwrap()).ok().map(|()| permit)
        };
        let permits = ["2001:db8::1", "2001:db8::2:1", "2001:db8:0:1::1", "192.0.2.1"].map(enter);
        assert_eq!(permits.each_ref().map(Option::is_some), [true, false, true, true]);
        drop(permits);
        let counts = admission.counts.lock();
        assert_eq!((counts.connections, counts.by_network.len()), (0, 0));
    }

    #[test]
    fn a_spent_budget_still_lets_ordinary_handshakes_in_and_is_given_back() {
        let admission = admission(|limits| limits.max_greeting_bytes = 100);
        let (large, ordinary) = (admission.read_budget(), admission.read_budget());
        large.charge(FREE_HANDSHAKE_BYTES + 100).unwrap();
        ordinary.charge(FREE_HANDSHAKE_BYTES).unwrap();
        ordinary.charge(1).unwrap_err();
        drop((large, ordinary));
        assert_eq!(admission.counts.lock().handshake_bytes, 0);
    }
}
