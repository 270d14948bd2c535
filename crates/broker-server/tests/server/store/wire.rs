//! The packets of persistent clients at QoS 1 and 2, in MQTT 3.1.1.

use std::io::Read;

pub(super) const PUBACK: u8 = 0x40;
pub(super) const PUBREC: u8 = 0x50;
pub(super) const PUBREL: u8 = 0x62;
pub(super) const PUBCOMP: u8 = 0x70;
pub(super) const DISCONNECT: &[u8] = &[0xe0, 0];

/// A packet's first byte, and what follows its length.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Packet(pub(super) u8, pub(super) Vec<u8>);

impl Packet {
    pub(super) fn read(input: &mut impl Read) -> Self {
        let mut byte = || {
            let mut byte = [0];
            input.read_exact(&mut byte).unwrap();
            byte[0]
        };
        let (first, low) = (byte(), usize::from(byte()));
        let mut body = vec![0; if low < 128 { low } else { low - 128 + 128 * usize::from(byte()) }];
        input.read_exact(&mut body).unwrap();
        Self(first, body)
    }

    /// The packet id and payload of a PUBLISH at QoS 1 or 2.
    #[track_caller]
    pub(super) fn delivery(&self) -> (u16, String) {
        assert_eq!(self.0 >> 4, 3, "{self:?}");
        let (id, payload) = self.1[2 + usize::from(self.1[1])..].split_first_chunk().unwrap();
        (u16::from_be_bytes(*id), String::from_utf8_lossy(payload).into())
    }
}

/// Of up to 16 KiB.
pub(super) fn frame(first: u8, body: &[u8]) -> Vec<u8> {
    match body.len() {
        short @ ..128 => [&[first, short as u8], body].concat(),
        long => [&[first, long as u8 | 128, (long >> 7) as u8], body].concat(),
    }
}

/// Of up to 255 bytes.
pub(super) fn text(text: &str) -> Vec<u8> {
    [&[0, text.len() as u8], text.as_bytes()].concat()
}

pub(super) fn resume(client_id: &str) -> Vec<u8> {
    frame(0x10, &[text("MQTT"), vec![4, 0, 0, 0], text(client_id)].concat())
}

pub(super) fn subscribe(filter: &str, qos: u8) -> Vec<u8> {
    frame(0x82, &[vec![0, 1], text(filter), vec![qos]].concat())
}

pub(super) fn publish(topic: &str, qos: u8, id: u16, payload: impl AsRef<[u8]>) -> Vec<u8> {
    frame(0x30 | qos << 1, &[&text(topic), &id.to_be_bytes()[..], payload.as_ref()].concat())
}

pub(super) fn ack(kind: u8, id: u16) -> Vec<u8> {
    frame(kind, &id.to_be_bytes())
}

/// The same answer to each of `deliveries`.
pub(super) fn answer(kind: u8, deliveries: &[Packet]) -> Vec<u8> {
    deliveries.iter().flat_map(|packet| ack(kind, packet.delivery().0)).collect()
}
