//! Recognises a bridge's own messages when the remote broker sends them back.
//!
//! Usually it does not: the bridge asks for No Local, or sets Mosquitto's bridge bit. But those
//! cover only one session, so one lane's message may come back on another, and some brokers ignore
//! them. At MQTT 5 such a message is sent with a *tag*, a user property that only this bridge gives
//! to that topic and payload.
//!
//! At MQTT 3 each message sent cancels one incoming message with the same topic and payload. An echo
//! that is missed (evicted, or of a resend) is a local duplicate, but is not forwarded again.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};

use broker_core::dispatch::split_lane;
use mqtt_codec::{Property, Publish, QoS, Topic, Version};

use super::Context;

pub(super) const TAG_KEY: &str = "holdfast-origin";
/// The memory for noticing that a broker ignores No Local.
const WATCHED_BYTES: usize = 256 << 10;
/// Far more messages than a broker has in flight or queued for one client.
const MAX_AWAITED: usize = 1 << 16;
const ENTRY_BYTES: usize = 128;

/// Watches whether the remote broker honours No Local.
#[derive(Default)]
pub(super) struct NoLocal {
    untagged: Echoes,
    is_doubted: bool,
}

/// Prepares for the echo of an outgoing message, if there may be one. Returns its tag, if it needs one.
pub(super) fn expect(
    cx: &mut Context<'_>,
    topic: &str,
    payload: &[u8],
    is_resend: bool,
) -> Option<String> {
    let (remote, taker) = (cx.remote, cx.plan.taker_of(Topic::new(topic).ok()?)?);
    let comes_back = taker != cx.plan.rank || remote.echoes;
    if remote.version < Version::V5 {
        if comes_back && !is_resend {
            cx.run.siblings.echoes.lock().expect(topic, payload, cx.held_bytes());
        }
        return None;
    }
    // AWS IoT Core, which has no QoS 2, has been reported to ignore No Local.
    let is_doubted = cx.run.no_local.is_doubted || remote.max_qos < QoS::ExactlyOnce;
    if comes_back || is_doubted {
        return Some(tag(cx, topic, payload));
    }
    if !remote.is_compressed {
        cx.run.no_local.untagged.expect(topic, payload, WATCHED_BYTES);
    }
    None
}

/// Whether an incoming message is an echo of one of this bridge's.
pub(super) fn is_echo(cx: &mut Context<'_>, topic: &str, publish: &Publish<'_>) -> bool {
    if cx.run.no_local.untagged.take(topic, publish.payload) {
        // Somebody else may have published the same, so this one is kept.
        cx.run.no_local = NoLocal { is_doubted: true, ..NoLocal::default() };
        tracing::warn!(?topic, "the remote broker may ignore No Local, so messages will be tagged");
    }
    let is_tag = |property| matches!(property, Property::UserProperty(TAG_KEY, value) if value == tag(cx, topic, publish.payload));
    publish.properties.iter().any(is_tag)
        || cx.run.siblings.echoes.lock().take(topic, publish.payload)
}

fn tag(cx: &Context<'_>, topic: &str, payload: &[u8]) -> String {
    let (client_id, _) = split_lane(&cx.session.client_id);
    format!(
        "{:x}",
        BuildHasherDefault::<DefaultHasher>::default().hash_one((client_id, topic, payload))
    )
}

#[derive(Default)]
pub(super) struct Echoes {
    hasher: RandomState,
    /// The serial numbers of the messages with each hash, oldest first.
    by_hash: HashMap<u64, VecDeque<u64>>,
    by_serial: BTreeMap<u64, u64>,
    next_serial: u64,
}

impl Echoes {
    pub(super) fn expect(&mut self, remote_topic: &str, payload: &[u8], max_bytes: usize) {
        let hash = self.hasher.hash_one((remote_topic, payload));
        self.by_hash.entry(hash).or_default().push_back(self.next_serial);
        self.by_serial.insert(self.next_serial, hash);
        self.next_serial += 1;
        if self.by_serial.len() > MAX_AWAITED.min(max_bytes / ENTRY_BYTES)
            && let Some((_, &oldest)) = self.by_serial.first_key_value()
        {
            self.remove(oldest);
        }
    }

    /// Returns whether this message is an awaited echo, and stops awaiting it.
    pub(super) fn take(&mut self, remote_topic: &str, payload: &[u8]) -> bool {
        !self.by_hash.is_empty() && self.remove(self.hasher.hash_one((remote_topic, payload)))
    }

    fn remove(&mut self, hash: u64) -> bool {
        let Entry::Occupied(mut serials) = self.by_hash.entry(hash) else { return false };
        serials.get_mut().pop_front().and_then(|serial| self.by_serial.remove(&serial));
        if serials.get().is_empty() {
            serials.remove();
        }
        true
    }
}
