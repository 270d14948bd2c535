//! The promise, under seeded schedules of late syncs, stale reads, lost links and crashes.
//!
//! Devices keep their side of a session as the standard asks. Whatever the schedule, each message
//! must reach each reader: in order, at least once at QoS 1, and exactly once at QoS 2.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;
use itertools::Itertools;

use crate::harness::*;

const PUBLISHERS: usize = 2;
const TOPICS: [&str; 3] = ["t/a", "t/b", "t/b/c"];

/// Each reader's filters, all of which together match every topic. The last two are one group.
const READERS: [&[(&str, u8)]; 5] = [
    &[("t/#", 2)],
    &[("t/+", 1), ("t/a", 2), ("t/b/#", 2), ("t/b", 0)],
    &[("#", 1)],
    &[("$share/g/t/#", 2)],
    &[("$share/g/t/#", 2)],
];

/// The filters that each of two more devices keeps taking up, changing and dropping.
const RESTLESS: [&[&str]; 2] = [&["t/#", "t/a", "+/b"], &["$share/h/t/#"]];

struct Device {
    login: Login,
    client: Client,
    /// Its PUBLISH and PUBREL packets that await an answer.
    unanswered: VecDeque<Packet>,
    /// The ids of QoS 2 deliveries that await their PUBREL.
    held: BTreeSet<u16>,
    received: Vec<Message>,
}

impl Device {
    fn new(rig: &Rig, login: Login, filters: &[(&str, u8)]) -> Self {
        let client = rig.connect(login.clone());
        filters.iter().for_each(|&(filter, qos)| client.subscribe(filter, qos));
        let (unanswered, held, received) = Default::default();
        Self { login, client, unanswered, held, received }
    }

    fn send(&self, packet: Packet) {
        if self.client.is_open() {
            self.client.send(packet);
        }
    }

    fn publish(&mut self, message: Message) {
        self.unanswered.push_back(message.clone().into());
        self.send(message.into());
    }

    /// What the old connection had not handled is lost, whether or not the broker knows it closed.
    fn reconnect(&mut self, rig: &Rig) {
        self.client = rig.dial(self.login.clone());
        self.client.send_all(self.unanswered.iter().cloned().map(|packet| match packet {
            Publish(message) => Publish(message.dup()),
            other => other,
        }));
    }

    /// Returns whether there was a packet to handle.
    fn handle_one(&mut self) -> bool {
        let Some(packet) = self.client.try_receive() else { return false };
        match packet {
            ConnAck(session_present, reason, _) => {
                assert_eq!((session_present, reason), (true, OK))
            }
            Publish(message) => self.receive(message),
            PubRel(id, _) => {
                self.held.remove(&id);
                self.send(PubComp(id, OK));
            }
            PubAck(id, _) | PubComp(id, _) => self.forget(id),
            PubRec(id, _) => {
                self.forget(id);
                self.unanswered.push_back(PubRel(id, OK));
                self.send(PubRel(id, OK));
            }
            SubAck(..) | UnsubAck(..) | Disconnect(Reason::SERVER_SHUTTING_DOWN, _) => {}
            other => panic!("{:?} got {other:?}", self.login),
        }
        true
    }

    fn receive(&mut self, message: Message) {
        let (id, qos) = (message.id, message.qos);
        // Subscribing again brings retained messages again, rightly.
        if (qos < 2 || self.held.insert(id)) && !message.retain {
            self.received.push(message);
        }
        if qos > 0 {
            self.send(if qos == 1 { PubAck(id, OK) } else { PubRec(id, OK) });
        }
    }

    fn forget(&mut self, id: u16) {
        let is_own = |packet: &Packet| match packet {
            Publish(Message { id: own, .. }) | PubRel(own, _) => *own == id,
            _ => false,
        };
        let index = self.unanswered.iter().position(is_own).expect("an answer has a question");
        self.unanswered.remove(index);
    }
}

struct World {
    rig: Rig,
    rng: Rng,
    /// The publishers, the readers, and then the restless.
    devices: Vec<Device>,
    /// A message's payload is its index here.
    published: Vec<(usize, Message)>,
}

impl World {
    fn new(rig: Rig, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let filters = [&[][..]; PUBLISHERS]
            .into_iter()
            .chain(READERS)
            .chain([&[][..]; RESTLESS.len()])
            .enumerate();
        let devices = filters.map(|(index, filters)| {
            let login = VERSIONS[rng.usize(..2)](&format!("d{index}")).persistent();
            Device::new(&rig, login.with(receive_maximum(rng.u16(1..6))), filters)
        });
        Self { devices: devices.collect(), rig, rng, published: Vec::new() }
    }

    fn step(&mut self) {
        let Self { rig, rng, devices, published } = self;
        rig.hold_syncs();
        rig.hold_fetches();
        let index = rng.usize(..devices.len());
        let device = &mut devices[index];
        match rng.u8(..100) {
            0..12 => {
                let (topic, count) = (rng.choice(TOPICS).unwrap(), published.len());
                let message = Message::new(topic, count, rng.u8(1..=2)).id(count as u16 + 1);
                let message = Message { retain: rng.u8(..4) == 0, ..message };
                published.push((index % PUBLISHERS, message.clone()));
                devices[index % PUBLISHERS].publish(message);
            }
            12..15 => {
                let which = rng.usize(..RESTLESS.len());
                let text = rng.choice(RESTLESS[which]).unwrap();
                devices[PUBLISHERS + READERS.len() + which].send(match rng.u8(..6) {
                    0 => Unsubscribe(1, vec![text]),
                    qos => Subscribe(1, vec![filter(text, (qos - 1).min(2))]),
                });
            }
            15..55 if !device.client.is_open() && rng.bool() => device.reconnect(rig),
            15..55 => (0..rng.u8(1..8)).for_each(|_| _ = device.handle_one()),
            55..60 => rig.start_sync(),
            60..73 => rig.sync(),
            73..77 => rig.start_fetches(),
            77..88 => rig.fetch(),
            88..91 => rig.advance(millis(rng.u64(..4000))),
            91 => device.client.vanish(),
            92 => device.reconnect(rig),
            93 => device.client.stop_reading(),
            94..97 => device.client.read_again(),
            97 => {
                // Subscribing again must disturb nothing.
                let own = index
                    .checked_sub(PUBLISHERS)
                    .and_then(|reader| rng.choice(*READERS.get(reader)?));
                own.inspect(|&&(text, qos)| device.send(Subscribe(1, vec![filter(text, qos)])));
            }
            _ => match rng.u8(..8) {
                0 | 1 => rig.crash(),
                2 => rig.crash_after_sync(),
                3 => rig.restart(),
                _ => {}
            },
        }
    }

    fn finish(&mut self) {
        self.rig.release_syncs();
        self.rig.release_fetches();
        for device in &mut self.devices {
            device.client.read_again();
            if !device.client.is_open() {
                device.reconnect(&self.rig);
            }
        }
        while self.devices.iter_mut().any(Device::handle_one) {}
    }

    fn check(&self, seed: u64) {
        assert!(self.devices.iter().all(|device| device.unanswered.is_empty()), "seed {seed}");
        assert_eq!(self.rig.stats().messages_inflight, 0, "seed {seed}");
        let (readers, restless) = self.devices[PUBLISHERS..].split_at(READERS.len());
        for Device { login, received, .. } in restless {
            let at_qos_2 = received.iter().filter(|message| message.qos == 2);
            let repeat = at_qos_2.duplicates_by(|message| &message.payload).next();
            assert_eq!(repeat, None, "seed {seed}: {login:?} got this twice");
        }
        let (alone, group) = readers.split_at(3);
        for (readers, granted) in alone.chunks(1).chain([group]).zip([2, 2, 1, 2]) {
            let received = readers.iter().flat_map(|reader| &reader.received);
            let indexes = received.map(|one| one.payload.parse::<usize>().unwrap()).collect_vec();
            let (counts, name) = (indexes.iter().counts(), &readers[0].login);
            for (index, (_, message)) in self.published.iter().enumerate() {
                let count = counts.get(&index).copied().unwrap_or(0);
                let is_right = if message.qos.min(granted) == 2 { count == 1 } else { count > 0 };
                assert!(is_right, "seed {seed}: {name:?} got {count} of {message:?}");
            }
            let mut newest = BTreeMap::new();
            for index in indexes.into_iter().unique().filter(|_| readers.len() == 1) {
                let (publisher, Message { topic, qos, .. }) = &self.published[index];
                let before = newest.insert((publisher, topic, qos), index);
                assert!(before < Some(index), "seed {seed}: {name:?} got {before:?}, then {index}");
            }
        }
    }
}

fn run(rig: Rig, seed: u64) {
    let mut world = World::new(rig, seed);
    (0..1500).for_each(|_| world.step());
    world.finish();
    world.check(seed);
}

#[test]
fn the_promise_holds_on_any_schedule() {
    (0..40).for_each(|seed| run(Rig::new(), seed));
}

#[test]
fn the_promise_holds_while_snapshots_reclaim_the_log() {
    (100..140).for_each(|seed| run(Rig::with_snapshots(), seed));
}

#[test]
fn the_promise_holds_when_one_message_fills_a_clients_memory() {
    (200..220).for_each(|seed| run(Rig::with(|settings| settings.max_pending_bytes = 1), seed));
}

#[test]
fn the_promise_holds_on_segment_files() {
    (300..303).for_each(|seed| run(Rig::on_disk(), seed));
}
