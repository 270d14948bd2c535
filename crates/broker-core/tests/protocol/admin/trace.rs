//! Following one client's packets.

use broker_core::access::{Login as Who, Refusal};
use broker_core::admin::{TraceCursor, TraceError, TraceKind, TracePage};

use super::{admin, wall};
use crate::harness::*;

struct Watcher {
    rig: Rig,
    cursor: TraceCursor,
}

impl Watcher {
    fn start(rig: &Rig) -> Self {
        Self {
            rig: rig.clone(),
            cursor: admin(rig, |admin| admin.trace("pump", None)).unwrap().next,
        }
    }

    fn page(&mut self) -> TracePage {
        let page = admin(&self.rig, |admin| admin.trace("pump", Some(self.cursor))).unwrap();
        self.cursor = page.next;
        page
    }

    fn lines(&mut self) -> Vec<String> {
        let lines = self.page().lines.into_iter().map(|line| match line.kind {
            TraceKind::Received(_) => format!("> {}", line.text),
            TraceKind::Sent(_) => format!("< {}", line.text),
            TraceKind::Note => line.text,
        });
        lines.collect()
    }

    #[track_caller]
    fn expect(&mut self, starts: &[&str]) {
        let lines = self.lines();
        let fits = lines.iter().zip(starts).all(|(line, start)| line.starts_with(start));
        assert!(fits && lines.len() == starts.len(), "{lines:#?}");
    }
}

#[test]
fn a_trace_follows_a_client_through_a_refusal_and_reconnects_and_shows_nobody_else() {
    let rig = Rig::new();
    let mut watcher = Watcher::start(&rig);
    rig.dial_as(Who::Refused(Refusal::BadCredentials), v3("pump"));
    watcher.expect(&["> CONNECT", "< CONNACK", "closed: the user name or password is wrong"]);

    let pump = rig.subscriber(v3("pump"), "a", 1);
    rig.publish(qos1("a", "hello"));
    pump.drain();
    pump.send(qos0("$SYS/x", "\u{1b}"));
    let _again = rig.connect(v3("pump"));
    watcher.expect(&[
        "> CONNECT",
        "< CONNACK",
        "> SUBSCRIBE id=1 filter=\"a\" qos=1",
        "< SUBACK",
        "< PUBLISH topic=\"a\" qos=1 id=1 bytes=5 payload=\"hello\"",
        "> PUBACK id=1",
        "> PUBLISH topic=\"$SYS/x\" qos=0 bytes=1 payload=\"\\u{1b}\"",
        "refused a PUBLISH",
        "> CONNECT",
        "closed: another connection took over",
        "< CONNACK",
    ]);
}

#[test]
fn an_mqtt_3_client_is_traced_with_only_what_it_is_sent() {
    let rig = Rig::new();
    let mut watcher = Watcher::start(&rig);
    rig.connect(v3("pump")).publish(qos1("unheard", ""));
    let lines = watcher.lines();
    assert_eq!(
        [&lines[1], &lines[3]],
        ["< CONNACK reason=\"Success\"", "< PUBACK id=1 reason=\"Success\""]
    );
}

#[test]
fn watchers_join_a_connected_client_and_each_reads_at_its_own_pace() {
    let rig = Rig::new();
    let pump = rig.connect(v3("pump"));
    let mut first = Watcher::start(&rig);
    pump.ping();
    let mut second = Watcher::start(&rig);
    rig.advance(secs(3));
    pump.ping();
    let times =
        |watcher: &mut Watcher| Vec::from_iter(watcher.page().lines.iter().map(|line| line.time));
    assert_eq!(times(&mut second), [wall(3); 2]);
    assert_eq!(times(&mut first), [wall(0), wall(0), wall(3), wall(3)]);
    first.expect(&[]);
}

#[test]
fn every_line_of_a_flood_is_either_read_or_counted_as_lost() {
    let rig = Rig::new();
    let pump = rig.connect(v3("pump"));
    let mut watcher = Watcher::start(&rig);
    pump.publish_all(numbered(&"t".repeat(200), 0, 0..25_000));
    rig.advance(secs(1));
    pump.publish(qos0(&"t".repeat(60_000), ""));
    let (mut read, mut lost, mut bytes) = (0, 0, 0);
    while let page = watcher.page()
        && !page.lines.is_empty()
    {
        assert!(page.lines.iter().all(|line| line.text.len() < 1100));
        bytes += page.lines.iter().map(|line| line.text.len()).sum::<usize>();
        (read, lost) = (read + page.lines.len() as u64, lost + page.lost);
    }
    assert_eq!(read + lost, 25_001);
    assert!((1 << 20..2 << 20).contains(&bytes), "{bytes}");
}

#[test]
fn a_trace_that_nobody_reads_ends_and_frees_its_place() {
    let rig = Rig::new();
    let pump = rig.connect(v3("pump"));
    let mut watcher = Watcher::start(&rig);
    let start =
        |client_id: usize| admin(&rig, |admin| admin.trace(&client_id.to_string(), None)).err();
    assert_eq!((1..16).find_map(start), None);
    assert_eq!(start(16), Some(TraceError::TooMany));

    rig.advance(secs(30));
    pump.ping();
    assert_eq!(start(16), None);
    assert!(watcher.page().is_restarted);
    pump.ping();
    watcher.expect(&["> PINGREQ", "< PINGRESP"]);
}
