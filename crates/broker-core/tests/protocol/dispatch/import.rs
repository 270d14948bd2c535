//! Another system's messages, checkpoints and marks.

use std::ops::Range;

use broker_core::dispatch::{Import, ImportMark, Pattern};
use mqtt_codec::Topic;

use super::{Consumer, NAME, churn, post, status};
use crate::harness::*;

/// The numbers in `range`, of which the dispatcher has passed those below `next`.
fn import(rig: &Rig, topic: &str, range: Range<usize>, next: usize) {
    let texts = numbers(range.clone());
    let payloads = Vec::from_iter(texts.iter().map(String::as_bytes));
    let checkpoints = [(NAME, next.clamp(range.start, range.end) - range.start)];
    let mark = ImportMark { position: range.end as u64, fingerprint: 7 };
    let mut import = Import::new(Topic::new(topic).unwrap(), &payloads, mark);
    import.checkpoints = &checkpoints;
    rig.queues(|queues| queues.import(&import, 1));
}

fn position(rig: &Rig, topic: &str) -> Option<u64> {
    rig.queues(|queues| queues.import_mark(Topic::new(topic).unwrap())).map(|mark| mark.position)
}

fn drain(rig: &Rig) -> Vec<String> {
    Consumer::with(rig, |settings| settings.patterns = vec![Pattern::new("a")]).drain()
}

#[test]
fn a_dispatcher_goes_on_from_its_checkpoint_wherever_that_lies_among_the_runs() {
    for next in 0..=6 {
        let rig = Rig::with_snapshots();
        let subscriber = rig.subscriber(v3(""), "#", 1);
        for run in [0..3, 3..3, 3..6] {
            import(&rig, "a", run, next);
            subscriber.expect_nothing();
        }
        assert!(!status(&rig).is_running);
        churn(&rig);
        rig.crash();
        assert_eq!(drain(&rig), numbers(next..6));
    }
}

#[test]
fn a_run_and_its_mark_survive_a_crash_together_or_not_at_all() {
    let rig = Rig::new();
    import(&rig, "a", 0..2, 1);
    rig.hold_syncs();
    import(&rig, "a", 2..4, 1);
    rig.crash();
    assert_eq!((position(&rig, "a"), position(&rig, "b")), (Some(2), None));
    assert_eq!(drain(&rig), ["1"]);
}

#[test]
fn a_dispatcher_that_is_owed_older_messages_loses_none_to_an_imported_checkpoint() {
    let rig = Rig::new();
    Consumer::start(&rig);
    post(&rig, "a", "owed");
    rig.restart();
    import(&rig, "a", 0..2, 2);
    assert_eq!(drain(&rig), ["owed", "0", "1"]);
}

#[test]
fn marks_outlast_their_messages_however_many_topics_there_are() {
    let rig = Rig::with_snapshots();
    (0..1500).for_each(|number| import(&rig, &number.to_string(), 0..1, 1));
    rig.advance(secs(8 * 24 * 3600));
    churn(&rig);
    rig.crash();
    assert_eq!(rig.stats().topic_queues, 0);
    assert!((0..1500).all(|number| position(&rig, &number.to_string()) == Some(1)));
}
