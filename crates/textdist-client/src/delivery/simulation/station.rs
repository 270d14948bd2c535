//! One machine, with its disk and its link to the broker.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use segment_store::Offset;

use crate::delivery::machine::{Machine, Saved, Transmit};

/// The body of each record.
pub(super) type Disk = BTreeMap<Offset, Vec<u8>>;

pub(super) struct Station<M> {
    machine: Option<M>,
    pub(super) disk: Disk,
    pub(super) max_packet_bytes: usize,
    connected: bool,
    will: Option<Transmit>,
    up: Pipe,
    down: Pipe,
}

/// One direction of a link: first in, first out, with a delay and a rate.
struct Pipe {
    delay: Duration,
    bytes_per_sec: u32,
    arrivals: VecDeque<(Instant, Transmit)>,
}

impl<M: Machine> Station<M> {
    pub(super) fn new(delay: Duration, bytes_per_sec: u32) -> Self {
        let [up, down] = [(); 2].map(|()| Pipe { delay, bytes_per_sec, arrivals: VecDeque::new() });
        let (disk, max_packet_bytes) = (Disk::new(), usize::MAX);
        Self { machine: None, disk, max_packet_bytes, connected: false, will: None, up, down }
    }

    pub(super) fn machine(&mut self) -> &mut M {
        self.machine.as_mut().unwrap()
    }

    /// Forgets all that is not on the disk.
    pub(super) fn restart(&mut self, start: impl FnOnce(M::Saved) -> M) {
        self.disconnect();
        let mut saved = M::Saved::default();
        self.disk.values().for_each(|body| saved.replay(body).unwrap());
        saved.unsaved().reset(self.disk.keys().last().map_or(Offset::ZERO, |last| last.next()));
        self.machine = Some(start(saved));
    }

    pub(super) fn connect(&mut self, now: Instant) {
        let max_packet_bytes = self.max_packet_bytes;
        (self.connected, self.will) = (true, self.machine().will());
        self.machine().handle_connected(max_packet_bytes, now);
    }

    /// Loses all that is on the link, and gives the will.
    pub(super) fn disconnect(&mut self) -> Option<Transmit> {
        if std::mem::take(&mut self.connected) {
            self.machine().handle_disconnected("cut");
        }
        self.up.arrivals.clear();
        self.down.arrivals.clear();
        self.will.take()
    }

    pub(super) fn commit(&mut self) {
        let batch = self.machine.as_mut().unwrap().saved().unsaved();
        self.disk.extend(batch.records().map(|record| (record.offset(), record.body().to_vec())));
        batch.reset(batch.next_offset());
    }

    /// Puts a message on the link, if this station subscribes to it.
    pub(super) fn offer(&mut self, message: &Transmit, now: Instant) {
        let topic = message.topic.as_topic();
        if self.connected && self.machine().filters().iter().any(|f| f.as_filter().matches(topic)) {
            self.down.push(message.clone(), now);
        }
    }

    /// One pass of the driver's loop. Returns what has reached the broker by `now`.
    pub(super) fn turn(&mut self, now: Instant, app: impl FnOnce(&mut M)) -> Vec<Transmit> {
        while let Some(message) = self.down.pop(now) {
            self.machine().handle_message(message.topic.as_str(), &message.payload, now);
        }
        app(self.machine());
        self.commit();
        let (machine, read) =
            (self.machine.as_mut().unwrap(), |at| Ok(self.disk.get(&at).cloned()));
        while self.connected
            && let Some(message) = machine.poll_transmit(now, &read).unwrap()
        {
            self.up.push(message, now);
        }
        self.commit();
        std::iter::from_fn(|| self.up.pop(now)).collect()
    }

    pub(super) fn next_event(&self) -> Option<Instant> {
        let timeout = self.machine.as_ref().filter(|_| self.connected).and_then(M::poll_timeout);
        let arrivals = [&self.up, &self.down].map(|pipe| pipe.arrivals.front().map(|&(at, _)| at));
        arrivals.into_iter().flatten().chain(timeout).min()
    }

    pub(super) fn on_its_way(&self) -> impl Iterator<Item = &[u8]> {
        self.down.arrivals.iter().map(|(_, message)| &message.payload[..])
    }
}

impl Pipe {
    fn push(&mut self, message: Transmit, now: Instant) {
        let bytes = 4 + message.topic.as_str().len() + message.payload.len();
        let earliest = now + self.delay;
        let start = self.arrivals.back().map_or(earliest, |&(last, _)| last.max(earliest));
        let sending = Duration::from_secs(bytes as u64) / self.bytes_per_sec;
        self.arrivals.push_back((start + sending, message));
    }

    fn pop(&mut self, now: Instant) -> Option<Transmit> {
        self.arrivals.pop_front_if(|(at, _)| *at <= now).map(|(_, message)| message)
    }
}
