//! Recognises a bridge's own messages when the remote broker sends them back. This is only the
//! fallback for MQTT 3.1.1 without the bridge bit: at MQTT 5, `subscription_options` in
//! `forwarder.rs` asks for No Local.
//!
//! Each message sent cancels one incoming message with the same topic and payload. An echo that is
//! missed (evicted, or of a resend) is a local duplicate, but is not forwarded again.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};

/// Far more messages than a broker has in flight or queued for one client.
const MAX_AWAITED: usize = 1 << 16;
const ENTRY_BYTES: usize = 128;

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
