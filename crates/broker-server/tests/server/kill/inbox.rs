//! What an application has been given, and the judge of whether the promise holds.

use std::collections::{HashMap, HashSet};

use mqtt_codec::QoS;

use super::stream::Stream;

/// Belongs to one session, or to all the members of a shared group.
pub(super) struct Inbox {
    name: String,
    /// The members of a group race each other, so it has no order.
    is_ordered: bool,
    received: HashMap<Stream, HashSet<u32>>,
}

impl Inbox {
    pub(super) fn new(name: &str, is_ordered: bool) -> Self {
        Self { name: name.into(), is_ordered, received: HashMap::new() }
    }

    /// Takes a message that was delivered at `qos`, and returns whether it is new.
    pub(super) fn accept(&mut self, stream: Stream, number: u32, qos: QoS) -> bool {
        let (name, received) = (&self.name, self.received.entry(stream).or_default());
        let next = received.len() as u32;
        assert!(!self.is_ordered || number <= next, "{name}: {stream:?} skips {next} for {number}");
        let is_new = received.insert(number);
        assert!(is_new || qos == QoS::AtLeastOnce, "{name}: {stream:?} repeats {number} at QoS 2");
        is_new
    }

    /// A line for each message that has not come, given how many each stream has.
    pub(super) fn missing(&self, totals: impl Iterator<Item = (Stream, u32)>) -> Vec<String> {
        let all = totals.flat_map(|(stream, total)| (0..total).map(move |number| (stream, number)));
        all.filter(|(stream, number)| {
            !self.received.get(stream).is_some_and(|numbers| numbers.contains(number))
        })
        .map(|(stream, number)| format!("{}: {stream:?} {number}", self.name))
        .collect()
    }
}
