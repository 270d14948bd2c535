//! Whatever clients send, in whatever order, the broker answers within the protocol and the terms
//! of each connection, invents no message, can read its own log, and keeps its state over a stop.

#![no_main]

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;
use std::time::Duration;

use arbitrary::Arbitrary;
use broker_core::{History, Settings};
use holdfast_fuzz::{Request, Rig, Socket, decode_all};
use libfuzzer_sys::fuzz_target;
use mqtt_codec::{Delivery, Packet, PacketId, Property, Version};

#[derive(Debug, Arbitrary)]
enum Step<'a> {
    Send(u8, Request<'a>),
    /// Bytes, in pieces of this size.
    SendBytes(u8, u8, &'a [u8]),
    Receive(u8),
    Hang(u8),
    RunStore,
    Wait(u8),
    Crash,
}

struct Client {
    socket: Socket,
    sent: Vec<u8>,
    /// How much of `sent` has been looked at.
    decoded_bytes: usize,
    version: Version,
    max_packet_bytes: usize,
    max_alias: u16,
    has_connack: bool,
    /// How many of each answer its requests have earned.
    earned: BTreeMap<(&'static str, PacketId), u32>,
    packet_ids: Vec<PacketId>,
    aliases: BTreeSet<NonZeroU16>,
}

/// Every payload that was published, or left in a will.
type Payloads = BTreeSet<Vec<u8>>;

fuzz_target!(|steps: Vec<Step<'_>>| {
    let mut settings = Settings::default();
    settings.max_inflight = NonZeroU16::new(3).unwrap();
    settings.receive_maximum = NonZeroU16::new(4).unwrap();
    (settings.max_pending_bytes, settings.topic_alias_maximum) = (100, 2);
    settings.max_topic_levels = 4.try_into().unwrap();
    let mut history = History::new(["a/+".parse().unwrap()]);
    history.keep = Some(Duration::from_secs(100));
    settings.history = vec![history];
    let (mut rig, mut payloads) = (Rig::new(settings), Payloads::new());
    let mut clients: [Option<Client>; 4] = Default::default();

    for step in &steps {
        match *step {
            Step::Send(slot, _)
            | Step::SendBytes(slot, ..)
            | Step::Receive(slot)
            | Step::Hang(slot) => {
                let slot = &mut clients[usize::from(slot % 4)];
                let client = slot.get_or_insert_with(|| Client::new(rig.accept()));
                match *step {
                    Step::Send(_, ref request) => {
                        let bytes = request.to_bytes(client.version, &client.packet_ids);
                        client.send(&mut rig, &bytes, u8::MAX, &mut payloads);
                    }
                    Step::SendBytes(_, piece, bytes) => {
                        client.send(&mut rig, bytes, piece, &mut payloads)
                    }
                    _ => client.receive(&mut rig, &payloads),
                }
                if matches!(step, Step::Hang(_)) || rig.is_closed(&client.socket) {
                    rig.release(slot.take().unwrap().socket);
                }
            }
            Step::RunStore => rig.run_store(),
            Step::Wait(secs) => rig.wait(Duration::from_secs(secs.into())),
            Step::Crash => {
                clients = Default::default();
                rig.restart();
            }
        }
    }

    rig.run_store();
    for mut client in clients.into_iter().flatten() {
        client.receive(&mut rig, &payloads);
        rig.release(client.socket);
    }
    // Until all that can expire has, so that only a fault can change the counts.
    for _ in 0..3 {
        rig.wait(Duration::from_secs(u64::from(u32::MAX) + 1));
        rig.run_store();
    }
    let state = |rig: &Rig| {
        let stats = rig.broker.stats();
        assert_eq!((stats.clients_connected, stats.corrupt_records), (0, 0));
        (stats.clients_total, stats.subscriptions, stats.retained_messages, stats.messages_inflight)
    };
    let before = state(&rig);
    rig.broker.stop(rig.now());
    rig.run_store();
    rig.restart();
    assert_eq!(state(&rig), before);
});

impl Client {
    fn new(socket: Socket) -> Self {
        Self {
            socket,
            sent: Vec::new(),
            decoded_bytes: 0,
            version: Version::V3_1_1,
            max_packet_bytes: usize::MAX,
            max_alias: 0,
            has_connack: false,
            earned: BTreeMap::new(),
            packet_ids: Vec::new(),
            aliases: BTreeSet::new(),
        }
    }

    fn send(&mut self, rig: &mut Rig, bytes: &[u8], piece: u8, payloads: &mut Payloads) {
        bytes.chunks(piece.max(1).into()).for_each(|piece| rig.send(&mut self.socket, piece));
        let sent = [&std::mem::take(&mut self.sent), bytes].concat();
        while let Ok(Some((packet, length))) =
            Packet::decode(&sent[self.decoded_bytes..], self.version, usize::MAX)
        {
            self.note(&packet, payloads);
            self.decoded_bytes += length;
        }
        self.sent = sent;
    }

    fn note(&mut self, packet: &Packet<'_>, payloads: &mut Payloads) {
        let answer = match packet {
            Packet::Connect(connect) if self.decoded_bytes == 0 => {
                self.version = connect.version;
                payloads.extend(connect.will.map(|will| will.payload.to_vec()));
                return connect.properties.iter().for_each(|property| match property {
                    Property::MaximumPacketSize(most) => {
                        self.max_packet_bytes = most.get() as usize
                    }
                    Property::TopicAliasMaximum(most) => self.max_alias = most,
                    _ => {}
                });
            }
            Packet::Publish(publish) => {
                payloads.insert(publish.payload.to_vec());
                match publish.delivery {
                    Delivery::AtMostOnce => return,
                    Delivery::AtLeastOnce(id) => ("PUBACK", id),
                    Delivery::ExactlyOnce(id) => ("PUBREC", id),
                }
            }
            Packet::PubRel(ack) => ("PUBCOMP", ack.packet_id),
            Packet::Subscribe(request) => ("SUBACK", request.packet_id),
            Packet::Unsubscribe(request) => ("UNSUBACK", request.packet_id),
            Packet::PingReq => ("PINGRESP", PacketId::FIRST),
            _ => return,
        };
        *self.earned.entry(answer).or_default() += 1;
    }

    fn receive(&mut self, rig: &mut Rig, payloads: &Payloads) {
        rig.receive(&mut self.socket);
        let received = std::mem::take(&mut self.socket.received);
        for (packet, length) in decode_all(&received, self.version) {
            assert!(length <= self.max_packet_bytes, "{packet} is too large");
            // [MQTT-3.2.0-1] [MQTT5-3.2.0-2]
            let is_first = !std::mem::replace(&mut self.has_connack, true);
            assert_eq!(matches!(packet, Packet::ConnAck(_)), is_first, "{packet} is out of turn");
            let id = match &packet {
                Packet::PubAck(ack) | Packet::PubRec(ack) | Packet::PubComp(ack) => ack.packet_id,
                Packet::SubAck(ack) | Packet::UnsubAck(ack) => ack.packet_id,
                Packet::PingResp => PacketId::FIRST,
                other => {
                    self.check_unasked(other, payloads);
                    continue;
                }
            };
            let earned = self.earned.entry((packet.name(), id)).or_default();
            *earned = earned.checked_sub(1).unwrap_or_else(|| panic!("nothing asked for {packet}"));
        }
    }

    fn check_unasked(&mut self, packet: &Packet<'_>, payloads: &Payloads) {
        match packet {
            Packet::Publish(publish) => {
                assert!(payloads.contains(publish.payload), "nobody sent {packet}");
                self.packet_ids.extend(publish.delivery.packet_id());
                for property in publish.properties.iter() {
                    if let Property::TopicAlias(alias) = property {
                        self.aliases.extend(publish.topic.map(|_| alias));
                        assert!(alias.get() <= self.max_alias && self.aliases.contains(&alias));
                    }
                }
            }
            Packet::PubRel(ack) => self.packet_ids.push(ack.packet_id),
            Packet::ConnAck(_) => {}
            Packet::Disconnect(_) if self.version == Version::V5 => {}
            _ => panic!("no broker sends {packet}"),
        }
    }
}
