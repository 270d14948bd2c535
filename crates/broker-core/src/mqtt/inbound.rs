//! Turns a connection's bytes into packets, apart from the broker so that it needs no lock.

use mqtt_codec::{Packet, Version};

use super::violation::Violation;
use crate::settings::Settings;

/// The most filters in one SUBSCRIBE or UNSUBSCRIBE, which bounds its time under the lock.
const MAX_FILTERS: usize = 65_535;

/// Frames and validates what one connection sends.
///
/// Only the bytes of an unfinished packet are kept: an idle connection owns no buffer,
/// and a declared length reserves nothing.
#[derive(Debug)]
pub struct Inbound {
    unfinished: Vec<u8>,
    version: Option<Version>,
    max_packet_bytes: usize,
    failed: bool,
}

/// Everything that one read brought, for [`Broker::handle_packets`](crate::Broker::handle_packets).
#[derive(Debug)]
pub struct Packets<'a> {
    pub(crate) list: Vec<Packet<'a>>,
    /// What was wrong with the bytes after the last packet.
    pub(crate) error: Option<Violation>,
    pub(crate) read_bytes: usize,
    /// The bytes of a partly received packet that follows those in `list`.
    pub(crate) unfinished_bytes: usize,
}

impl Inbound {
    /// The largest remaining length accepted from a client until it has sent its CONNECT.
    pub const MAX_CONNECT_BYTES: usize = 1 << 20;

    /// A decoder for a new connection.
    pub fn new(settings: &Settings) -> Self {
        let max_packet_bytes = settings.max_packet_bytes;
        Self { unfinished: Vec::new(), version: None, max_packet_bytes, failed: false }
    }

    /// Calls `handle` with the packets that `bytes` complete. Bytes after a bad packet are ignored.
    pub fn read<T>(&mut self, bytes: &[u8], handle: impl FnOnce(&Packets<'_>) -> T) -> T {
        let mut joined = std::mem::take(&mut self.unfinished);
        let input = if joined.is_empty() {
            bytes
        } else {
            // Grow by a quarter, not double: the memory limit counts length, not capacity.
            if joined.capacity() - joined.len() < bytes.len() {
                joined.reserve_exact(bytes.len().max(joined.len() / 4));
            }
            joined.extend_from_slice(bytes);
            &joined
        };
        let mut packets =
            Packets { list: Vec::new(), error: None, read_bytes: bytes.len(), unfinished_bytes: 0 };
        let rest = self.decode(input, &mut packets);
        packets.unfinished_bytes = rest.len();
        let result = handle(&packets);
        // A long packet is gathered in place: copying it at each read would take quadratic time.
        self.unfinished = if packets.list.is_empty() && rest.len() == joined.len() {
            joined
        } else {
            rest.to_vec()
        };
        result
    }

    fn decode<'a>(&mut self, mut input: &'a [u8], packets: &mut Packets<'a>) -> &'a [u8] {
        while !self.failed {
            let (version, limit) = match self.version {
                Some(version) => (version, self.max_packet_bytes),
                None => (Version::V3_1_1, self.max_packet_bytes.min(Self::MAX_CONNECT_BYTES)),
            };
            match Packet::decode(input, version, limit) {
                Ok(Some((packet, _))) if count_filters(&packet) > MAX_FILTERS => {
                    (packets.error, self.failed) =
                        (Some(Violation::TooManyFilters(MAX_FILTERS)), true);
                }
                Ok(Some((packet, length))) => {
                    if let Packet::Connect(connect) = &packet {
                        self.version.get_or_insert(connect.version);
                    }
                    if packets.list.is_empty() {
                        // Packets that arrive together tend to be of similar size.
                        packets.list.reserve(input.len() / length);
                    }
                    packets.list.push(packet);
                    input = &input[length..];
                }
                Ok(None) => return input,
                Err(error) => {
                    packets.error = Some(match (self.version, input) {
                        (None, [0x16, 0x03, ..] | [0x16]) => Violation::Tls,
                        (None, [b'A'..=b'Z', b'A'..=b'Z', ..]) => Violation::Http,
                        _ => Violation::Malformed(error),
                    });
                    self.failed = true;
                }
            }
        }
        &[]
    }
}

#[inline]
fn count_filters(packet: &Packet<'_>) -> usize {
    match packet {
        Packet::Subscribe(request) => request.filters.len(),
        Packet::Unsubscribe(request) => request.filters.len(),
        _ => 0,
    }
}
