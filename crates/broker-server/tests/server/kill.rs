//! The promise, against the real process: killed again and again under load, it loses nothing that
//! it acknowledged, and repeats nothing at QoS 2.
//!
//! A round is one life of the process. It ends after a seeded number of steps of progress, and the
//! clients carry their state into the next. `KILL_SEED` and `KILL_ROUNDS` choose another run. What a
//! power cut would add, the loss of unsynced writes, is tested on the store's simulated disk.

mod bystanders;
mod inbox;
mod publisher;
mod round;
mod stream;
mod subscriber;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::{env, thread};

use fastrand::Rng;
use mqtt_codec::{QoS, Version};
use rustix::process::Signal;

use self::bystanders::Bystanders;
use self::publisher::Publisher;
use self::round::{Client, Round};
use self::stream::{PUBLISHERS, Stream};
use self::subscriber::Subscriber;
use crate::mqtt::Login;
use crate::process::{Folder, LOOPBACK, Process};

const SETTINGS: &str = "
[storage]
segment_max_bytes = '32KiB'
[mqtt]
connect_timeout = '1h'
";

/// Messages that each stream still sends after the last kill. A late repeat would come before them.
const LAST_MESSAGES: u32 = 3;

#[test]
fn killed_under_load_the_broker_keeps_all_that_it_acknowledged() {
    let number = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    run("", number("KILL_SEED", 1), number("KILL_ROUNDS", 40));
}

#[test]
#[should_panic(expected = "the session's presence")]
fn a_broker_in_memory_fails_the_kill_test() {
    run("--memory", 1, 1);
}

fn run(flags: &str, seed: u64, rounds: u64) {
    let (folder, mut rng) = (Folder::new(), Rng::with_seed(seed));
    let start = |will_grace: &str| {
        folder.write("broker.toml", format!("{SETTINGS}will_grace = '{will_grace}'"));
        let mut server = folder.start(&format!("{LOOPBACK} --config broker.toml {flags}"));
        let address = server.stderr.listening("tcp");
        (server, address)
    };

    let (mut server, mut address) = start("1h");
    let mut fleet = Fleet::enrol(address, &mut rng);
    let witness = Login::persistent(Version::V3_1_1, "witness");
    witness.open(address);
    let bystanders = Bystanders::leave_state(address);
    let mut segments_seen = BTreeSet::new();
    for number in 0..rounds {
        // Some lives end while the clients are still connecting, or resending.
        let most_steps = rng.choice([10, 300, 3000, 6000]).unwrap();
        let signal = if rng.u8(..8) == 0 { Signal::TERM } else { Signal::KILL };
        let round = Round::new(number, server.pid(), signal, rng.u64(1..most_steps));
        fleet.attend(&round, address, false);
        round.finish(server);

        (server, address) = start("1h");
        witness.resume(address);
        fleet.check_retained(address);
        segments_seen.extend(segments(&folder));
    }
    fleet.drain(rounds, server, address);

    let (server, address) = start("1h");
    fleet.check_retained(address);
    server.stop();

    let (server, address) = start("0s");
    bystanders.check(address);
    server.stop();
    let reclaimed = segments_seen.difference(&segments(&folder)).count();
    assert!(reclaimed as u64 > rounds / 2, "only {reclaimed} segments were reclaimed");
}

fn segments(folder: &Folder) -> BTreeSet<OsString> {
    let names = folder.path("data").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.as_encoded_bytes().ends_with(b".mmm")).collect()
}

struct Fleet {
    publishers: Vec<Publisher>,
    subscribers: Vec<Subscriber>,
    rng: Rng,
}

impl Fleet {
    fn enrol(address: SocketAddr, rng: &mut Rng) -> Self {
        let publishers = (0..PUBLISHERS).map(|index| Publisher::enrol(address, index, rng.fork()));
        let (publishers, subscribers) = (publishers.collect(), Subscriber::enrol_all(address, rng));
        Self { publishers, subscribers, rng: rng.fork() }
    }

    fn attend(&mut self, round: &Round, address: SocketAddr, is_last: bool) {
        let publishers = self.publishers.iter_mut().map(|publisher| publisher as &mut dyn Client);
        let subscribers = self.subscribers.iter_mut().filter_map(|subscriber| {
            (is_last || subscriber.attends(round.number)).then_some(subscriber as &mut dyn Client)
        });
        // All dial before any can end the process, whose port may then go to another test.
        let dial = |client: &dyn Client| {
            let count = if is_last || client.login().will.is_some() { 1 } else { 3 };
            (0..count).map(|_| client.login().dial(address)).collect()
        };
        let clients: Vec<_> =
            subscribers.chain(publishers).map(|client| (dial(client), client)).collect();
        thread::scope(|scope| {
            for (connections, client) in clients {
                let rng = self.rng.fork();
                scope.spawn(move || round.serve(client, connections, rng));
            }
        });
    }

    /// A last round, which ends when every message is acknowledged and has reached every inbox.
    fn drain(&mut self, number: u64, server: Process, address: SocketAddr) {
        let unacknowledged: u64 =
            self.publishers.iter_mut().map(|publisher| publisher.wind_down(LAST_MESSAGES)).sum();
        let missing = self.missing().len() as u64;
        let logins = (self.publishers.len() + self.subscribers.len()) as u64;
        let round =
            Round::new(number, server.pid(), Signal::KILL, logins + unacknowledged + missing);
        self.attend(&round, address, true);
        assert_eq!(self.missing(), BTreeSet::new(), "messages are lost");
        round.finish(server);
    }

    fn missing(&self) -> BTreeSet<String> {
        let totals = || self.publishers.iter().flat_map(Publisher::totals);
        self.subscribers.iter().flat_map(|subscriber| subscriber.missing(totals())).collect()
    }

    /// Each retained topic holds the last message that was acknowledged, or a later one.
    fn check_retained(&self, address: SocketAddr) {
        let auditor = Login::clean(Version::V3_1_1, "auditor").open(address);
        let mut auditor = auditor.subscribed(stream::FILTER, QoS::AtMostOnce);
        let mut owed: Vec<(Stream, u32)> = (self.publishers.iter())
            .flat_map(Publisher::last_acknowledged)
            .filter(|(stream, _)| stream.is_retained())
            .collect();
        while !owed.is_empty() {
            let message = auditor.receive();
            assert!(message.retain, "{message:?}");
            let (stream, number) = Stream::identify(&message);
            for (_, acknowledged) in owed.extract_if(.., |(owed_stream, _)| *owed_stream == stream)
            {
                assert!(number >= acknowledged, "{stream:?} retains {number}, not {acknowledged}");
            }
        }
    }
}
