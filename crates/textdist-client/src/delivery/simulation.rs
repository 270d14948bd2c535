//! Both machines over a simulated broker, link, disk and clock, and the tests that use them.
//!
//! Every test also checks that no link ever carries two copies of a text at once.

mod flow;
mod interference;
mod recovery;
mod station;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use station::Station;

use super::machine::Transmit;
use super::receiver::ReceiverMachine;
use super::sender::SenderMachine;
use crate::envelope::Sealer;
use crate::{Item, Key, MessageId, Settings, State, TextType, UserName, UserStatus};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

/// Decides what the broker passes on in place of a message.
type Interceptor = Box<dyn FnMut(Transmit) -> Option<Transmit>>;

struct World {
    start: Instant,
    now: Instant,
    /// The wall clock at `start`.
    unix_ms: u64,
    settings: Settings,
    shore: Station<SenderMachine>,
    ships: Vec<Ship>,
    interceptor: Interceptor,
    /// All that the two ends have published, and when it reached the broker.
    published: Vec<(Instant, Transmit)>,
}

struct Ship {
    name: UserName,
    key: Key,
    settings: Settings,
    station: Station<ReceiverMachine>,
    /// Whether the app is taking items.
    attentive: bool,
    shown: Vec<Item>,
}

impl World {
    /// A sender (the shore) and `ships` receivers, each on its own satellite link, all logged in.
    fn new(ships: u8) -> Self {
        Self::with(ships, |_| {})
    }

    fn with(ships: u8, adjust: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::new("tcp://broker".parse().unwrap());
        adjust(&mut settings);
        let ship = |number| Ship {
            name: format!("ship-{number}").parse().unwrap(),
            key: Key::from([number; 32]),
            settings: settings.clone(),
            station: Station::new(Duration::from_millis(300), 1200),
            attentive: true,
            shown: Vec::new(),
        };
        let start = Instant::now();
        let mut world = Self {
            start,
            now: start,
            unix_ms: 1_800_000_000_000,
            ships: (0..ships).map(ship).collect(),
            settings,
            shore: Station::new(Duration::from_millis(5), 1_000_000),
            interceptor: Box::new(Some),
            published: Vec::new(),
        };
        world.restart_shore();
        (0..ships.into()).for_each(|ship| world.restart_ship(ship));
        world.run(5 * SECOND);
        world
    }

    fn sender(&mut self) -> &mut SenderMachine {
        self.shore.machine()
    }

    /// Kills the sender if it runs, and starts it from its disk.
    fn restart_shore(&mut self) {
        self.shore.restart(|outbox| SenderMachine::new(&self.settings, outbox));
        for ship in &self.ships {
            self.shore.machine().add_user(ship.name.clone(), ship.key.clone());
        }
        self.shore.connect(self.now);
    }

    fn restart_ship(&mut self, index: usize) {
        self.cut(index);
        let Ship { name, key, settings, station, .. } = &mut self.ships[index];
        station.restart(|taken| ReceiverMachine::new(settings, name.clone(), key, taken));
        station.connect(self.now);
    }

    /// Breaks a ship's link. The broker notices, and publishes the will.
    fn cut(&mut self, ship: usize) {
        if let Some(will) = self.ships[ship].station.disconnect() {
            self.publish(will);
        }
    }

    fn reconnect(&mut self, ship: usize) {
        self.cut(ship);
        self.ships[ship].station.connect(self.now);
    }

    /// Sends to the first ship.
    fn send(&mut self, text: &str) -> MessageId {
        let to = [self.ships[0].name.clone()];
        let unix_ms = self.unix_ms + (self.now - self.start).as_millis() as u64;
        let id = self.sender().send(Some(&to), &TextType::default(), text, unix_ms).unwrap()[0].id;
        self.shore.commit();
        id
    }

    fn state(&mut self, id: MessageId) -> State {
        self.sender().message(id).unwrap().state
    }

    fn states<const N: usize>(&mut self, ids: [MessageId; N]) -> [State; N] {
        ids.map(|id| self.state(id))
    }

    fn user(&mut self, ship: usize) -> UserStatus {
        self.sender().status().users.swap_remove(ship)
    }

    /// What a ship's app has been given, with a gap as `"gap"`.
    fn shown(&self, ship: usize) -> Vec<&str> {
        let shown = self.ships[ship].shown.iter();
        shown.map(|item| if let Item::Text(text) = item { &text.text } else { "gap" }).collect()
    }

    fn envelope_times(&self) -> Vec<Instant> {
        let envelopes = self.published.iter().filter(|(_, message)| is_envelope(message));
        envelopes.map(|&(at, _)| at).collect()
    }

    fn intercept(&mut self, interceptor: impl FnMut(Transmit) -> Option<Transmit> + 'static) {
        self.interceptor = Box::new(interceptor);
    }

    /// Has the broker deliver a message that neither end has just sent.
    fn inject(&mut self, message: &Transmit) {
        self.shore.offer(message, self.now);
        self.ships.iter_mut().for_each(|ship| ship.station.offer(message, self.now));
    }

    fn run(&mut self, span: Duration) {
        let end = self.now + span;
        loop {
            let mut arrived = self.shore.turn(self.now, |_| {});
            for Ship { station, attentive, shown, .. } in &mut self.ships {
                arrived.extend(station.turn(self.now, |receiver| {
                    while let Some(item) = receiver.peek().filter(|_| *attentive) {
                        shown.push(item.clone());
                        receiver.take();
                    }
                }));
            }
            arrived.into_iter().for_each(|message| self.publish(message));
            let ships = self.ships.iter().filter_map(|ship| ship.station.next_event());
            match ships.chain(self.shore.next_event()).min() {
                Some(next) if next <= end => {
                    assert!(next > self.now, "a machine spins on a timeout that has passed");
                    self.now = next;
                }
                _ => return self.now = end,
            }
        }
    }

    fn publish(&mut self, message: Transmit) {
        self.published.push((self.now, message.clone()));
        let is_text = is_envelope(&message);
        let Some(message) = (self.interceptor)(message) else { return };
        self.inject(&message);
        self.ships.iter().filter(|_| is_text).for_each(Ship::assert_single_copies);
    }
}

impl Ship {
    fn assert_single_copies(&self) {
        let sealer = Sealer::new(&self.key, self.name.clone(), self.settings.profile);
        let mut seen = BTreeSet::new();
        for opened in self.station.on_its_way().flat_map(|payload| sealer.open(payload)) {
            let id = opened.header.id;
            assert!(seen.insert(id), "{id} is on the link twice");
        }
    }
}

fn is_envelope(message: &Transmit) -> bool {
    message.topic.as_str().contains("/user/") && message.payload[0] != 0xc1
}

fn is_from_ship(message: &Transmit) -> bool {
    !message.topic.as_str().contains("/user/")
}

/// A text that does not compress to less than about three quarters.
fn noise(bytes: usize, rng: &mut fastrand::Rng) -> String {
    (0..bytes).map(|_| rng.alphanumeric()).collect()
}
