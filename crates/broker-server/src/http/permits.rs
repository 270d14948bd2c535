//! How many connections a port takes, in all and from one address.
//!
//! Past a limit there are a few spare permits, each for one request with a short timeout. So a
//! producer is told why it is refused, and health checks and the operator still get through.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use broker_runtime::network::network_of;
use parking_lot::Mutex;
use tracing::warn;

use super::{CLIENT_TIMEOUT, HttpSettings};

const SPARE_PERMITS: usize = 32;
/// Extra spare permits, for loopback clients only.
const LOOPBACK_PERMITS: usize = 16;
const SPARE_PERMITS_PER_ADDRESS: usize = 8;
const SPARE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Permits {
    max: usize,
    max_per_address: usize,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    all: Taken,
    by_network: HashMap<IpAddr, Taken>,
    past_limit: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Taken {
    ordinary: usize,
    spare: usize,
}

/// Counts one connection against the limits, until it is dropped.
pub(super) struct Permit {
    permits: Arc<Permits>,
    network: IpAddr,
    past_limit: Option<&'static str>,
}

impl Permits {
    pub(super) fn new(settings: &HttpSettings) -> Self {
        Self {
            max: settings.max_connections.get(),
            max_per_address: settings.max_connections_per_address.get(),
            counts: Mutex::default(),
        }
    }

    pub(super) fn take(self: &Arc<Self>, peer: SocketAddr) -> Option<Permit> {
        let network = network_of(peer.ip());
        let Counts { all, by_network, past_limit: times } = &mut *self.counts.lock();
        let from_network = by_network.get(&network).copied().unwrap_or_default();
        let past_limit = if all.ordinary >= self.max {
            Some("max_connections")
        } else {
            (from_network.ordinary >= self.max_per_address).then_some("max_connections_per_address")
        };
        if let Some(limit) = past_limit {
            *times += 1;
            if times.is_power_of_two() {
                warn!(%peer, limit, times = *times, "the HTTP port is at its limit");
            }
            let reserved = if peer.ip().is_loopback() { LOOPBACK_PERMITS } else { 0 };
            if all.spare >= SPARE_PERMITS + reserved
                || from_network.spare >= SPARE_PERMITS_PER_ADDRESS
            {
                return None;
            }
        }
        let permit = Permit { permits: self.clone(), network, past_limit };
        *permit.count_in(all) += 1;
        *permit.count_in(by_network.entry(network).or_default()) += 1;
        Some(permit)
    }

    pub(super) fn taken(&self) -> usize {
        self.counts.lock().all.ordinary
    }

    /// How many connections have arrived while a limit was reached.
    pub(super) fn past_limit(&self) -> u64 {
        self.counts.lock().past_limit
    }
}

impl Permit {
    /// For a spare permit, the setting whose limit was reached.
    pub(super) fn past_limit(&self) -> Option<&'static str> {
        self.past_limit
    }

    /// How long the client has for the TLS handshake, or for a request's headers.
    pub(super) fn header_timeout(&self) -> Duration {
        if self.past_limit.is_some() { SPARE_TIMEOUT } else { CLIENT_TIMEOUT }
    }

    fn count_in<'a>(&self, taken: &'a mut Taken) -> &'a mut usize {
        if self.past_limit.is_some() { &mut taken.spare } else { &mut taken.ordinary }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Counts { all, by_network, .. } = &mut *self.permits.counts.lock();
        let from_network = by_network.get_mut(&self.network).expect("this permit is counted there");
        *self.count_in(all) -= 1;
        *self.count_in(from_network) -= 1;
        if *from_network == Taken::default() {
            by_network.remove(&self.network);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    #[test]
    fn one_address_leaves_permits_to_others_and_all_of_them_leave_some_to_loopback() {
        let permits = Arc::new(Permits::new(&HttpSettings::default()));
        let take = |address: &str| permits.take(SocketAddr::new(address.parse().unwrap(), 1));
        let mut held = Vec::from_iter(iter::from_fn(|| take("2001:db8::1")));
        assert_eq!((permits.taken(), held.len()), (1024, 1024 + 8));
        assert!(take("2001:db8::2").is_none());
        assert_eq!(take("192.0.2.1").unwrap().past_limit(), None);

        for host in 1..=9 {
            held.extend(iter::from_fn(|| take(&format!("192.0.2.{host}"))));
        }
        assert_eq!(held.len(), 4096 + 32);
        for local in ["127.0.0.1", "::1"] {
            assert_eq!(take(local).unwrap().past_limit(), Some("max_connections"));
        }
        drop(held);
        assert!(permits.taken() == 0 && permits.counts.lock().by_network.is_empty());
    }
}
