//! Who publishes what to whom, and the names of their topics and sessions.

use std::fmt::Display;
use std::ops::Range;

use mqtt_codec::QoS;

/// With [`Shape::Spread`], a topic ends in a device's number and a last level of these lengths.
const DEVICE_DIGITS: usize = 5;
const LEAF: &[u8; 9] = b"telemetry";
pub(super) const TAIL_BYTES: usize = DEVICE_DIGITS + 1 + LEAF.len();
/// A prime, so that a walk in these steps visits every device, and neighbours are far apart.
const DEVICE_STEP: u64 = 7919;
const ONE_WILDCARD_IN: usize = 10;

pub(crate) const PASSWORD: &str = "benchmark";

/// Who publishes what to whom. At QoS 1 and 2, the subscribers' sessions are persistent.
#[derive(Clone, Copy)]
pub(crate) struct Workload {
    /// Opens each topic and client id, so that several workloads can share a broker.
    pub(crate) fleet: &'static str,
    pub(crate) shape: Shape,
    pub(crate) dialect: Dialect,
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(crate) payload_bytes: usize,
    /// The most messages of one publisher that are not yet both acknowledged and delivered.
    pub(crate) window: usize,
}

impl Workload {
    pub(crate) const fn new(shape: Shape, qos: u8, payload_bytes: usize, window: usize) -> Self {
        let qos = QoS::from_level(qos).expect("a QoS is 0, 1 or 2");
        let dialect = Dialect::Plain;
        Self { fleet: "fleet", shape, dialect, qos, retain: false, payload_bytes, window }
    }

    pub(crate) fn publisher_id(&self, index: usize) -> String {
        format!("{}-pub{index}", self.fleet)
    }

    pub(crate) fn subscriber_id(&self, index: usize) -> String {
        format!("{}-sub{index}", self.fleet)
    }

    /// A site's topic. With [`Shape::Spread`], each message replaces its end with a [`tail`].
    pub(super) fn topic(&self, site: impl Display) -> String {
        match self.shape {
            Shape::Spread { .. } => self.device_topic(site, 0, "telemetry"),
            _ => format!("{}/site/{site}/telemetry", self.fleet),
        }
    }

    pub(super) fn filters(&self, subscriber: usize) -> Vec<String> {
        match self.shape {
            Shape::Pairs(_) => vec![self.topic(subscriber)],
            Shape::FanOut(_) => vec![self.topic(0)],
            Shape::FanIn(_) => vec![self.topic('+')],
            Shape::Spread { devices, .. } => {
                let leaf = |device| match (has_wildcard(device), (subscriber + device / 10) % 2) {
                    (false, _) => "telemetry",
                    (true, 0) => "+",
                    (true, _) => "#",
                };
                (0..devices).map(|n| self.device_topic(subscriber, n, leaf(n))).collect()
            }
        }
    }

    fn device_topic(&self, site: impl Display, device: usize, leaf: &str) -> String {
        format!("{}/site/{site}/{device:0DEVICE_DIGITS$}/{leaf}", self.fleet)
    }
}

/// How the clients speak to the broker.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    /// MQTT 3.1.1 over TCP.
    Plain,
    /// The same, with the client id as the user name, and [`PASSWORD`].
    LoggedIn,
    /// MQTT 5 over TCP, with four properties on each message.
    Mqtt5,
    /// MQTT 3.1.1 over WebSocket.
    WebSocket,
}

/// How publishers, each with its own topics, are joined to subscribers.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    /// This many publishers, with a subscriber each.
    Pairs(usize),
    /// One publisher, and this many subscribers.
    FanOut(usize),
    /// This many publishers, and one subscriber with a wildcard.
    FanIn(usize),
    /// Pairs that each have a subscription for each of many devices, a tenth of them wildcards.
    /// Every message goes to another device than the last.
    Spread { pairs: usize, devices: usize },
}

impl Shape {
    pub(crate) fn publishers(self) -> usize {
        match self {
            Self::Pairs(count) | Self::FanIn(count) | Self::Spread { pairs: count, .. } => count,
            Self::FanOut(_) => 1,
        }
    }

    pub(crate) fn subscribers(self) -> usize {
        match self {
            Self::Pairs(count) | Self::FanOut(count) | Self::Spread { pairs: count, .. } => count,
            Self::FanIn(_) => 1,
        }
    }

    /// How many subscribers get each message.
    pub(super) fn audience(self) -> u32 {
        if let Self::FanOut(count) = self { count as u32 } else { 1 }
    }

    /// The publishers that a subscriber hears.
    pub(super) fn sources(self, subscriber: usize) -> Range<usize> {
        match self {
            Self::Pairs(_) | Self::Spread { .. } => subscriber..subscriber + 1,
            Self::FanOut(_) | Self::FanIn(_) => 0..self.publishers(),
        }
    }
}

/// The end of a message's topic, with [`Shape::Spread`]. Under a wildcard the last level is the
/// sequence number, so that no broker has seen the topic before.
#[inline]
pub(super) fn tail(sequence: u64, devices: usize) -> [u8; TAIL_BYTES] {
    let device = sequence * DEVICE_STEP % devices as u64;
    let mut tail = [b'/'; TAIL_BYTES];
    put_digits(&mut tail[..DEVICE_DIGITS], device);
    let leaf = &mut tail[DEVICE_DIGITS + 1..];
    if has_wildcard(device as usize) {
        put_digits(leaf, sequence)
    } else {
        leaf.copy_from_slice(LEAF)
    }
    tail
}

fn has_wildcard(device: usize) -> bool {
    device.is_multiple_of(ONE_WILDCARD_IN)
}

fn put_digits(digits: &mut [u8], mut number: u64) {
    for digit in digits.iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_spread_uses_every_subscription_and_a_tenth_are_wildcards() {
        let devices = 1000;
        let filters = Workload::new(Shape::Spread { pairs: 1, devices }, 0, 16, 1).filters(0);
        let tails = (0..1000).map(|n| String::from_utf8(tail(n, devices).into()).unwrap());
        let topics: HashSet<_> = tails.map(|tail| format!("fleet/site/0/{tail}")).collect();
        let is_used = |filter: &String| match filter.strip_suffix(['+', '#']) {
            Some(prefix) => topics.iter().any(|topic| topic.starts_with(prefix)),
            None => topics.contains(filter),
        };
        assert!(filters.iter().all(is_used));
        assert_eq!(filters.iter().filter(|filter| filter.ends_with(['+', '#'])).count(), 100);
    }
}
