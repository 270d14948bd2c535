//! A broker with everything around it simulated: the clock, the disk and the clients.
//!
//! After each step of a test the [`Rig`] does all the work that the broker asks for, so a reply is
//! there by the next line. A test that cares about the order holds syncs or fetches back.

mod client;
mod driver;
mod packet;
mod request;
mod rig;
pub(crate) mod rights;
mod space;
mod store;

use std::num::NonZero;
use std::ops::Range;
use std::time::Duration;

pub(crate) use mqtt_codec::Property::*;
pub(crate) use mqtt_codec::ReasonCode as Reason;

pub(crate) use self::client::Client;
pub(crate) use self::packet::Packet::{self, *};
pub(crate) use self::packet::{Message, qos0, qos1, qos2};
pub(crate) use self::request::{Login, filter, v3, v5, v31};
pub(crate) use self::rig::Rig;

pub(crate) const OK: Reason = Reason::SUCCESS;

/// Each version that has all of 3.1.1's rules.
pub(crate) const VERSIONS: [fn(&str) -> Login; 2] = [v3, v5];

pub(crate) const fn secs(secs: u64) -> Duration {
    Duration::from_secs(secs)
}

pub(crate) const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn nonzero<T: TryInto<N>, N>(number: T) -> N {
    number.try_into().ok().expect("not zero")
}

pub(crate) fn receive_maximum(most: u16) -> mqtt_codec::Property<'static> {
    ReceiveMaximum(NonZero::new(most).unwrap())
}

pub(crate) fn maximum_packet_size(bytes: u32) -> mqtt_codec::Property<'static> {
    MaximumPacketSize(NonZero::new(bytes).unwrap())
}

/// Payloads that count through `range`.
pub(crate) fn numbers(range: Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

/// Messages whose payloads are [`numbers`].
pub(crate) fn numbered(topic: &str, qos: u8, range: Range<usize>) -> Vec<Message> {
    range.map(|number| Message::new(topic, number, qos)).collect()
}

pub(crate) fn payloads(messages: &[Message]) -> Vec<&str> {
    messages.iter().map(|message| &*message.payload).collect()
}
