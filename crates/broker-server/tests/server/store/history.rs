//! The life of a broker that leaves every kind of record behind, over several segments and snapshots.
//!
//! The committed fixtures were made by this, so what it names here must stay.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use broker_core::ConnectionId;
use broker_core::access::{Authorizer, BridgeOptions, Identity, Login, Permissions, Scope};
use broker_core::dispatch::{
    Answer, DispatcherId, DispatcherSettings, FORBIDDEN, Import, ImportMark, Letters, Markers,
    Pattern, Prefixes, Rejection, RemoteSession, bridge_client_id,
};
use mqtt_codec::{Filter, PropertiesBuf, Property, Topic};

use super::driver::Driver;
use super::wire::{self, DISCONNECT, PUBCOMP, PUBREC, PUBREL, ack, frame, publish, text};
use super::{Files, read_files};
use crate::packets::{connect, retain};

pub(super) const SEGMENT_BYTES: u64 = 6 << 10;
pub(super) const ROUNDS: u32 = 30;

/// The packet id that the client `sender` has not released, and its payload.
pub(super) const HELD: (u16, &str) = (77, "<held>");
/// What the client `holder` has been sent at QoS 2, and has not answered.
pub(super) const IN_FLIGHT: &str = "<in flight>";
/// What waits for the bridge `shore`.
pub(super) const RAISED: &str = "<raised>";
/// What waits for the shared group of the client `deckhand`.
pub(super) const CHORE: &str = "<chore>";
pub(super) const AWKWARD: &str = "two\nlines \"quoted\" \u{1b}[31m ü";
pub(super) const MARK: ImportMark = ImportMark { position: 5, fingerprint: 6 };

/// What waits for the client `absent`.
pub(super) fn reading(round: u32) -> String {
    format!("<reading {round} {}>", "r".repeat(100))
}

/// What is retained under `state/`.
pub(super) fn state(round: u32) -> String {
    format!("<state {round}>")
}

/// The folder that it leaves, without the files that hold no data.
pub(super) fn files() -> Files {
    let dir = tempfile::tempdir().unwrap();
    live(dir.path());
    let mut files = read_files(dir.path());
    files.retain(|name, _| !["lock", "reserve"].contains(&name.as_str()));
    files
}

fn live(dir: &Path) {
    let mut driver = Driver::open(dir, SEGMENT_BYTES);
    let sender = driver.connect(&wire::resume("sender"));
    let absent = driver.subscribe("absent", "fleet/#", 1);
    driver.hang_up(absent);
    driver.send(sender, &publish("fleet/held", 2, HELD.0, HELD.1));
    leave_exchanges_open(&mut driver, sender, "holder", IN_FLIGHT);
    let deckhand = driver.subscribe("deckhand", "$share/crew/chores", 1);
    driver.hang_up(deckhand);
    driver.send(sender, &publish("chores", 1, 1, CHORE));
    leave_dispatching_undone(&mut driver);
    leave_owned_sessions(&mut driver, sender);
    leave_a_restricted_user(&mut driver, sender);
    for round in 0..ROUNDS {
        driver.send(sender, &publish("fleet/7", 1, 1, reading(round)));
        driver.send(sender, &retain(&format!("state/{round:02}"), state(round).as_bytes()));
        driver.send(sender, &retain("noise", &[b'n'; 1000]));
    }
    // No snapshot restates these, so they come last.
    leave_exchanges_open(&mut driver, sender, "latecomer", "<late>");
    come_and_go(&mut driver, sender);
    driver.stop();
}

/// Leaves a subscriber with one delivery completed, one released, and one that it has not answered.
fn leave_exchanges_open(driver: &mut Driver, sender: ConnectionId, client_id: &str, last: &str) {
    let topic = format!("exact/{client_id}");
    let subscriber = driver.subscribe(client_id, &topic, 2);
    for (payload, answers) in
        [("done", &[PUBREC, PUBCOMP][..]), ("released", &[PUBREC]), (last, &[])]
    {
        driver.send(sender, &publish(&topic, 2, 2, payload));
        driver.send(sender, &ack(PUBREL, 2));
        let (id, _) = driver.send(subscriber, &[])[0].delivery();
        answers.iter().for_each(|answer| drop(driver.send(subscriber, &ack(*answer, id))));
    }
    driver.hang_up(subscriber);
}

/// Each with its client id.
pub(super) fn owners() -> [(Login, String); 3] {
    [
        (Login::User("alice".into()), "hers".into()),
        (Login::Embedded, "program".into()),
        (Login::Bridge(BridgeOptions::new(8)), bridge_client_id("shore")),
    ]
}

/// Only the bridge keeps the message, which is at QoS 0.
fn leave_owned_sessions(driver: &mut Driver, sender: ConnectionId) {
    for (login, client_id) in owners() {
        let id = driver.log_in(login, &wire::resume(&client_id));
        driver.send(id, &wire::subscribe("ashore", 1));
        driver.hang_up(id);
    }
    driver.send(sender, &frame(0x30, &[text("ashore"), RAISED.into()].concat()));

    let mut properties = PropertiesBuf::new();
    properties.push(Property::ContentType("text/plain")).unwrap();
    let rejection = Rejection {
        topic: Topic::new("ashore").unwrap(),
        properties: properties.as_properties(),
        payload: b"unwelcome",
        cause: "turned away",
        attempts: 1,
    };
    driver.queues().bridge("shore").set_aside(rejection, &[]).unwrap();
    driver.queues().bridge("shore").set_remote_session(&remote_session());
    let (markers, prefixes) = bridge_state();
    driver.queues().bridge("shore").set_markers(&markers);
    driver.queues().bridge("shore").set_prefixes(&prefixes);
}

pub(super) fn bridge_state() -> (Markers, Prefixes) {
    let (mut markers, mut prefixes) = (Markers::default(), Prefixes::default());
    (markers.tokens, markers.generation) = (vec![Default::default()], 3);
    prefixes.remote.push("fleet/7/".into());
    (markers, prefixes)
}

/// Keeps the user `carol` to the topics under her name.
struct Rules;

struct Rights {
    is_restricted: bool,
}

impl Authorizer for Rules {
    fn permissions(&self, client: &Identity<'_>) -> Box<dyn Permissions> {
        Box::new(Rights { is_restricted: client.user == Some("carol") })
    }
}

impl Permissions for Rights {
    fn may_publish(&self, topic: Topic<'_>) -> bool {
        self.may_read(topic)
    }

    fn may_read(&self, topic: Topic<'_>) -> bool {
        !self.is_restricted || topic.as_str().starts_with("carol/")
    }

    fn readable(&self, filter: Filter<'_>) -> Vec<Scope> {
        let own = if self.is_restricted { "carol/#" } else { filter.as_str() };
        vec![Scope::new(own.parse().unwrap(), Vec::new())]
    }
}

/// Leaves `carol` a narrowed subscription with one message, and two forbidden publishes.
fn leave_a_restricted_user(driver: &mut Driver, sender: ConnectionId) {
    driver.broker.set_authorizer(Some(Arc::new(Rules)));
    let carol = driver.log_in(Login::User("carol".into()), &wire::resume("narrow"));
    driver.send(carol, &wire::subscribe("#", 1));
    for payload in ["purged", "kept"] {
        driver.send(carol, &publish("elsewhere", 1, 1, payload));
    }
    driver.hang_up(carol);
    driver.send(sender, &publish("carol/1", 1, 1, "hers"));
}

pub(super) fn remote_session() -> RemoteSession {
    let mut remote = RemoteSession::default();
    (remote.url, remote.client_id, remote.has_own_ids) =
        ("tls://shore:8883".into(), "ship-7".into(), true);
    remote.filters.push("orders/#".parse().unwrap());
    remote
}

pub(super) fn register(driver: &mut Driver, name: &str, pattern: &str) -> DispatcherId {
    let mut settings = DispatcherSettings::new(name);
    (settings.patterns, settings.attempts) = (vec![Pattern::new(pattern)], NonZeroU32::MIN);
    settings.dead_letters.push("filed".into());
    driver.queues().register(settings, 7).unwrap()
}

/// Answers the next message of a dispatcher, and returns its payload.
pub(super) fn answer(driver: &mut Driver, dispatcher: DispatcherId, answer: Answer) -> Vec<u8> {
    let turn = driver.queues().poll_lease(dispatcher).unwrap().read(&driver.store).unwrap();
    let payload = turn.dispatch().unwrap().payload.to_vec();
    driver.queues().finish(turn, answer);
    payload
}

fn leave_dispatching_undone(driver: &mut Driver) {
    let orders = register(driver, "orders", "order.*");
    for payload in ["taken", "refused", "waiting"] {
        driver.queues().post(Topic::new("order.new").unwrap(), payload.as_bytes()).unwrap();
    }
    answer(driver, orders, Answer::Ack);
    answer(driver, orders, Answer::Nack("out of stock".into()));

    let retries = register(driver, "retries", "retry");
    driver.queues().post(Topic::new("retry").unwrap(), b"replayed").unwrap();
    answer(driver, retries, Answer::Nack("not now".into()));
    let read = driver.queues().read_letters(Letters::Dispatcher("retries"), 0..u64::MAX, 1);
    let page = read.run(&driver.store).unwrap();
    driver.queues().replay_letters(&page).unwrap();

    let topic = Topic::new("legacy").unwrap();
    let mut import = Import::new(topic, &[b"old"], MARK);
    import.checkpoints = &[("former", 0)];
    driver.queues().import(&import, 8);
}

fn come_and_go(driver: &mut Driver, sender: ConnectionId) {
    let member = driver.subscribe("member", "$share/crew/jobs", 2);
    driver.send(sender, &publish("jobs", 2, 3, "job"));
    driver.send(member, &frame(0xa2, &[vec![0, 1], text("$share/crew/jobs")].concat()));
    driver.hang_up(member);
    let member = driver.connect(&connect("member"));
    driver.hang_up(member);

    // MQTT 5: a session of an hour, and a will with a user property that waits for `delay`.
    let with_will = |client_id, delay: u8| {
        let session = vec![5, 0x0c, 0, 0, 5, 0x11, 0, 0, 0x0e, 0x10];
        let will = [vec![12, 0x18, 0, 0, 0, delay, 0x26], text("k"), text("v")].concat();
        frame(
            0x10,
            &[text("MQTT"), session, text(client_id), will, text("wills"), text("gone")].concat(),
        )
    };
    let watcher = driver.subscribe("watcher", "wills", 1);
    driver.hang_up(watcher);
    for (client_id, delay, last_words) in
        [("polite", 0, DISCONNECT), ("dead", 0, &[]), ("slow", 200, &[])]
    {
        let id = driver.connect(&with_will(client_id, delay));
        driver.send(id, last_words);
        driver.hang_up(id);
    }

    driver.send(sender, &retain("odd/text", AWKWARD.as_bytes()));
    driver.send(sender, &retain("odd/bytes", &[0xff, 0, 0xfe]));
    let alarms = register(driver, "alarms", "alarm");
    driver.send(sender, &publish("alarm", 1, 1, "fire"));
    answer(driver, alarms, Answer::Ack);
    driver.queues().drop_checkpoints("former").unwrap();
    let read = driver.queues().read_letters(Letters::Dispatcher(FORBIDDEN), 0..u64::MAX, 1);
    let page = read.run(&driver.store).unwrap();
    driver.queues().remove_letters(&page);
    driver.pass(Duration::from_secs(11));
}
