//! A publisher that keeps a window of messages in flight, and resends it when it reconnects.

use std::collections::VecDeque;
use std::net::SocketAddr;

use fastrand::Rng;
use mqtt_codec::{Ack, Packet, PacketId, QoS, SubscribeOptions, Version};

use super::round::Client;
use super::stream::{KINDS, Stream, login, version_of};
use crate::mqtt::{Connection, Event, Login, Publication};

const WINDOW: usize = 24;

pub(super) struct Publisher {
    login: Login,
    index: usize,
    rng: Rng,
    inflight: VecDeque<Inflight>,
    /// By kind: how many messages have been sent, will be, and have been acknowledged.
    sent: [u32; KINDS.len()],
    totals: [u32; KINDS.len()],
    acknowledged: [u32; KINDS.len()],
}

struct Inflight {
    id: PacketId,
    stream: Stream,
    number: u32,
    is_released: bool,
}

impl Publisher {
    pub(super) fn enrol(address: SocketAddr, index: usize, rng: Rng) -> Self {
        let login = login(version_of(index), "publisher", index);
        let mut connection = login.open(address);
        if login.version == Version::V5 {
            // It is sent nothing for as long as the broker remembers No Local.
            let options = SubscribeOptions::new(QoS::ExactlyOnce);
            let options = SubscribeOptions { no_local: true, ..options };
            connection.queue_subscribe(&format!("load/{index}/#"), options, None);
            connection.expect(Event::SubAck);
        }
        connection.disconnect();
        let (inflight, sent, acknowledged) = Default::default();
        Self { login, index, rng, inflight, sent, totals: [u32::MAX; _], acknowledged }
    }

    /// Ends each stream after `more` messages. Returns how many exchanges are left to finish.
    pub(super) fn wind_down(&mut self, more: u32) -> u64 {
        self.totals = self.sent.map(|sent| sent + more);
        self.inflight.len() as u64 + u64::from(more) * KINDS.len() as u64
    }

    pub(super) fn totals(&self) -> impl Iterator<Item = (Stream, u32)> {
        self.streams().zip(self.totals)
    }

    pub(super) fn last_acknowledged(&self) -> impl Iterator<Item = (Stream, u32)> {
        let counts = self.streams().zip(self.acknowledged);
        counts.filter_map(|(stream, count)| Some((stream, count.checked_sub(1)?)))
    }

    fn streams(&self) -> impl Iterator<Item = Stream> {
        (0..KINDS.len()).map(|kind| Stream { publisher: self.index, kind })
    }

    fn fill_window(&mut self, connection: &mut Connection) {
        while self.inflight.len() < WINDOW {
            let open =
                self.streams().filter(|stream| self.sent[stream.kind] < self.totals[stream.kind]);
            let open: Vec<_> = open.collect();
            let Some(stream) = self.rng.choice(open) else { return };
            // The lowest free id, so that one whose release the broker forgot swallows a message.
            let mut ids = (1..).filter_map(PacketId::new);
            let id = ids.find(|id| self.inflight.iter().all(|sent| sent.id != *id)).unwrap();
            let next = Inflight { id, stream, number: self.sent[stream.kind], is_released: false };
            self.sent[stream.kind] += 1;
            next.queue(connection, false);
            self.inflight.push_back(next);
        }
    }

    fn position(&self, id: PacketId, qos: QoS, is_released: bool) -> usize {
        let awaits = |own: &Inflight| (own.id, own.stream.qos(), own.is_released);
        let found = self.inflight.iter().position(|sent| awaits(sent) == (id, qos, is_released));
        found.unwrap_or_else(|| panic!("{} awaits no such reply to {id}", self.login.client_id))
    }

    /// Acknowledgements come in the order of their messages [MQTT-4.6.0-2] [MQTT-4.6.0-3].
    fn note_acknowledged(&mut self, position: usize) {
        let Inflight { stream, number, .. } = self.inflight[position];
        assert_eq!(number, self.acknowledged[stream.kind], "acknowledgements of {stream:?}");
        self.acknowledged[stream.kind] += 1;
    }
}

impl Client for Publisher {
    fn login(&self) -> &Login {
        &self.login
    }

    fn resume(&mut self, connection: &mut Connection) {
        self.inflight.iter().for_each(|sent| sent.queue(connection, true));
        self.fill_window(connection);
    }

    fn handle(&mut self, event: Event, connection: &mut Connection) -> bool {
        let finished = match event {
            Event::PubAck(id) => {
                let position = self.position(id, QoS::AtLeastOnce, false);
                self.note_acknowledged(position);
                position
            }
            Event::PubRec(id) => {
                let position = self.position(id, QoS::ExactlyOnce, false);
                self.note_acknowledged(position);
                self.inflight[position].is_released = true;
                self.inflight[position].queue(connection, false);
                return false;
            }
            Event::PubComp(id) => self.position(id, QoS::ExactlyOnce, true),
            other => panic!("{} was sent {other:?}", self.login.client_id),
        };
        self.inflight.remove(finished);
        self.fill_window(connection);
        true
    }
}

impl Inflight {
    fn queue(&self, connection: &mut Connection, dup: bool) {
        if self.is_released {
            return connection.queue(&Packet::PubRel(Ack::new(self.id)));
        }
        let message = Publication { id: self.id, dup, ..self.stream.message(self.number) };
        connection.queue(&message.packet());
    }
}
