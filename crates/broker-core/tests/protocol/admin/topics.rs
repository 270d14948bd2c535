//! The topic table.

use std::collections::{BTreeMap, BTreeSet};

use broker_core::admin::{Branch, TopicLevel, TopicSearch, TopicStatus, TopicTotals};
use mqtt_codec::{Filter, TopicBuf};

use super::{admin, pages, topic, wall};
use crate::harness::*;

const ALL: TopicSearch<'_> = TopicSearch::Containing("");

fn names(rig: &Rig, search: TopicSearch<'_>, limit: usize) -> Vec<String> {
    let (all, _) = pages(|after: Option<TopicBuf>| {
        admin(rig, |admin| admin.topics(search, after.as_ref().map(TopicBuf::as_topic), limit))
    });
    all.iter().map(|status| status.topic.as_str().into()).collect()
}

fn status(rig: &Rig, name: &str) -> TopicStatus {
    admin(rig, |admin| admin.topic(topic(name))).expect(name)
}

/// All children of `parent`, and how many times the broker was held for them.
fn children(rig: &Rig, parent: Option<&str>, limit: usize) -> (Vec<Branch>, usize) {
    let mut steps = 0;
    let (all, _) = pages(|after: Option<TopicBuf>| {
        let mut level = TopicLevel::new(parent, after.as_ref().map(TopicBuf::as_topic), limit);
        loop {
            steps += 1;
            if let Some(page) = admin(rig, |admin| admin.read_topic_level(&mut level)) {
                return page;
            }
        }
    });
    (all, steps)
}

fn is_partial(rig: &Rig) -> bool {
    admin(rig, |admin| admin.are_topics_partial())
}

#[test]
fn a_quiet_broker_knows_each_topics_last_value_and_rate_before_anybody_asks() {
    let rig = Rig::new();
    let publisher = rig.connect(v3("p"));
    for second in 0..20 {
        publisher.publish_all(numbered("fast", 0, 0..4));
        publisher.publish_all(
            (second == 2)
                .then(|| [qos1("door", "open"), qos1("door", "shut").retained()])
                .into_iter()
                .flatten(),
        );
        rig.advance(secs(1));
    }
    let (fast, door) = (status(&rig, "fast"), status(&rig, "door"));
    assert_eq!((fast.messages, fast.messages_per_second), (80, Some(4.0)));
    assert_eq!((door.messages, door.messages_per_second), (2, Some(0.0)));
    let last = door.last.unwrap();
    assert_eq!(
        (&last.payload[..], last.time, last.may_be_outdated),
        (&b"shut"[..], wall(2), false)
    );
    assert!(!is_partial(&rig));
}

#[test]
fn a_busy_broker_samples_until_somebody_asks_and_says_so() {
    let rig = Rig::new();
    let publisher = rig.connect(v3("p"));
    publisher.publish_all(numbered("flood", 0, 0..40_000));
    publisher.publish_all((0..5).map(|number| qos0(&format!("rare/{number}"), "")));
    // Two topics may share a bit of the sample, though rarely.
    assert!(names(&rig, ALL, 10).len() >= 5);
    let sampled = status(&rig, "flood");
    assert!(sampled.messages < 33_000 && sampled.last.unwrap().may_be_outdated);
    assert_eq!(sampled.messages_per_second, None);

    rig.advance(secs(1));
    publisher.publish_all(numbered("flood", 0, 0..40_000));
    rig.advance(secs(1));
    let exact = status(&rig, "flood");
    assert_eq!(
        (exact.messages - sampled.messages, exact.messages_per_second),
        (40_000, Some(20_000.0))
    );
    assert_eq!(
        exact.last.map(|last| (last.payload, last.may_be_outdated)),
        Some(("39999".into(), false))
    );

    rig.advance(secs(30));
    publisher.publish_all(numbered("flood", 0, 0..40_000));
    assert!(status(&rig, "flood").messages - exact.messages < 33_000);
}

#[test]
fn retained_topics_are_listed_after_a_restart_and_until_they_are_deleted() {
    let rig = Rig::new();
    rig.publish_all([qos1("a", "kept").retained(), qos1("b", "passing"), qos1("c", "").retained()]);
    rig.restart();
    rig.publish(qos0("d", ""));
    assert_eq!(names(&rig, ALL, 1), ["a", "d"]);
    assert_eq!((status(&rig, "a").is_retained, status(&rig, "a").last), (true, None));
    admin(&rig, |admin| admin.delete_retained(topic("a")));
    assert_eq!(names(&rig, ALL, 1), ["d"]);
}

#[test]
fn a_payload_is_kept_up_to_64_kib() {
    let rig = Rig::new();
    for (bytes, kept_bytes) in [(65_536, 65_536), (70_000, 65_536), (0, 0)] {
        rig.publish(qos0("a", "x".repeat(bytes)));
        let last = status(&rig, "a").last.unwrap();
        assert_eq!((last.payload_bytes, last.payload.len()), (bytes, kept_bytes));
    }
}

#[test]
fn a_full_table_forgets_idle_topics_and_says_that_it_is_partial() {
    let rig = Rig::with(|settings| settings.max_topic_table_bytes = 50_000);
    let publisher = rig.connect(v3("p"));
    for number in 0..2000 {
        publisher.publish_all([qos0("busy", ""), qos0(&format!("once/{number:04}"), "")]);
    }
    let names = names(&rig, ALL, 100);
    assert!((100..250).contains(&names.len()) && is_partial(&rig), "{}", names.len());
    assert_eq!((status(&rig, "busy").messages, &**names.last().unwrap()), (2000, "once/1999"));
    assert_eq!(names[1], format!("once/{}", 2001 - names.len()));
}

#[test]
fn searches_and_levels_agree_with_the_topics_that_were_published() {
    // These sort on both sides of the separator, and of each other's subtrees.
    let levels = ["", "a", "a!", "a0", "B", "$c"];
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(4));
    let mut random = |more: &[&str]| {
        let choices = [&levels[..], more].concat();
        Vec::from_iter((0..rng.usize(1..=4)).map(|_| choices[rng.usize(..choices.len())])).join("/")
    };
    let published = Vec::from_iter((0..300).map(|_| random(&[])).filter(|name| !name.is_empty()));
    let message =
        |(index, name): (usize, &String)| Message { retain: index % 2 == 0, ..qos0(name, "x") };
    rig.publish_all(published.iter().enumerate().map(message));
    let all = BTreeSet::from_iter(published);

    assert!(
        names(&rig, TopicSearch::Containing("b/A"), 3)
            .iter()
            .eq(all.iter().filter(|name| name.contains("B/a")))
    );
    for text in Vec::from_iter((0..200).map(|_| random(&["+", "+", "#"]))) {
        let Ok(filter) = Filter::new(&text) else { continue };
        let expected = all.iter().filter(|name| filter.matches(topic(name)));
        assert!(names(&rig, TopicSearch::Matching(filter), 7).iter().eq(expected), "{filter}");
    }
    for parent in (0..100).map(|_| Some(random(&[]))).chain([None]) {
        let prefix = parent.as_ref().map_or(String::new(), |path| format!("{path}/"));
        let mut expected = BTreeMap::<String, (u64, bool)>::new();
        for rest in all.iter().filter_map(|name| name.strip_prefix(&prefix)) {
            let path = format!("{prefix}{}", rest.split('/').next().unwrap());
            let (count, is_topic) = expected.entry(path).or_default();
            (*count, *is_topic) = (*count + 1, *is_topic || !rest.contains('/'));
        }
        let found = children(&rig, parent.as_deref(), 2).0.into_iter();
        let mut found = Vec::from_iter(
            found.map(|branch| (branch.path, (branch.totals.topics, branch.topic.is_some()))),
        );
        found.sort();
        assert_eq!(found, Vec::from_iter(expected), "{parent:?}");
    }
}

#[test]
fn a_large_branch_is_summed_in_many_short_steps() {
    let rig = Rig::new();
    rig.publish_all((0..20_000).map(|number| qos0(&format!("fleet/{number}/x"), "")));
    rig.advance(secs(2));
    let (branches, steps) = children(&rig, None, 10);
    assert_eq!(
        (branches[0].totals.topics, branches[0].totals.messages_per_second),
        (20_000, Some(10_000.0))
    );
    assert!(steps >= 10, "{steps}");

    let mut totals = TopicTotals::default();
    let next = admin(&rig, |admin| admin.count_topics(ALL, None, &mut totals));
    assert!(next.is_some() && totals.topics <= 2048);
}

#[test]
fn a_historys_topics_are_found_again_after_a_restart_and_no_newer_value_is_replaced() {
    let rig = crate::history::keeping(Rig::new());
    rig.publish_all([qos0("ship/a", "first"), qos0("ship/b", "old"), qos0("shore", "unkept")]);
    rig.advance(secs(5));
    rig.publish(qos0("ship/a", "second"));
    rig.crash_for(secs(60));
    rig.publish(qos0("ship/b", "new"));
    assert!(is_partial(&rig));

    while let Some(read) = admin(&rig, |admin| admin.read_stored_topics()) {
        let mut found = read.run(&*rig.store()).unwrap();
        while !admin(&rig, |admin| admin.add_stored_topics(&mut found)) {}
    }
    assert_eq!(names(&rig, ALL, 10), ["ship/a", "ship/b"]);
    let last = |name| status(&rig, name).last.map(|last| (last.payload, last.time)).unwrap();
    assert_eq!(
        [last("ship/a"), last("ship/b")],
        [("second".into(), wall(5)), ("new".into(), wall(65))]
    );
    assert!(!is_partial(&rig));
}
