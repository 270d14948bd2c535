//! The codec's matcher, the router and the retained cursor each agree with a naive matcher.
//!
//! Each word of the input is tried as a filter and as a topic. Every third filter is unsubscribed.

#![no_main]

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use broker_core::Settings;
use holdfast_fuzz::{Rig, Socket, connect, decode_all, encode};
use libfuzzer_sys::fuzz_target;
use mqtt_codec::{
    Delivery, Filter, Packet, PacketId, Properties, PropertiesBuf, Property, Publish, QoS,
    Subscribe, SubscribeOptions, Topic, Unsubscribe, Version,
};

/// The number of a subscription, and a topic that came through it.
type Matches = Vec<(u32, String)>;

fuzz_target!(|input: &str| {
    let words = BTreeSet::from_iter(input.split(' ').take(16).filter(|word| word.len() < 200));
    for word in &words {
        assert_eq!(Topic::new(word).is_ok(), is_topic(word), "{word:?}");
        assert_eq!(Filter::new(word).is_ok(), is_filter(word), "{word:?}");
    }
    let topics = Vec::from_iter(words.iter().filter_map(|word| Topic::new(word).ok()));
    let filters = Vec::from_iter((1..).zip(words.iter().filter_map(|word| Filter::new(word).ok())));
    let expected = |is_wanted: &dyn Fn(u32, Filter<'_>) -> bool| {
        let mut expected = Matches::new();
        for &(number, filter) in
            filters.iter().filter(|(number, filter)| is_wanted(*number, *filter))
        {
            for &topic in &topics {
                let is_match = covers(filter.as_str(), topic.as_str());
                assert_eq!(filter.matches(topic), is_match, "{filter} on {topic}");
                let arrives = is_match && may_publish(topic.as_str());
                expected.extend(arrives.then(|| (number, topic.to_string())));
            }
        }
        expected
    };

    let mut settings = Settings::default();
    settings.sys_interval = None;
    let mut rig = Rig::new(settings);
    let mut socket = rig.accept();
    let mut exchange = |packets: Vec<Vec<u8>>| exchange(&mut rig, &mut socket, &packets.concat());
    exchange(vec![v5(Packet::Connect(Box::new(connect(Version::V5, "fuzz"))))]);
    exchange(topics.iter().map(|topic| publish(*topic, true)).collect());
    let retained =
        exchange(filters.iter().map(|(number, filter)| subscribe(*number, *filter)).collect());
    assert_eq!(retained, expected(&|_, filter| !filter.as_str().starts_with("$share/")));

    exchange(filters.iter().skip(2).step_by(3).map(|(_, filter)| unsubscribe(*filter)).collect());
    let live = exchange(topics.iter().map(|topic| publish(*topic, false)).collect());
    assert_eq!(live, expected(&|number, _| number % 3 != 0));
});

fn exchange(rig: &mut Rig, socket: &mut Socket, bytes: &[u8]) -> Matches {
    rig.send(socket, bytes);
    rig.run_store();
    while rig.receive(socket) {
        rig.run_store();
    }
    let mut matches = Matches::new();
    for (packet, _) in decode_all(&std::mem::take(&mut socket.received), Version::V5) {
        let Packet::Publish(Publish { topic: Some(topic), properties, .. }) = packet else {
            continue;
        };
        for property in properties.iter() {
            if let Property::SubscriptionIdentifier(number) = property {
                matches.push((number.get(), topic.to_string()));
            }
        }
    }
    matches.sort();
    matches
}

fn is_topic(name: &str) -> bool {
    !name.is_empty() && !name.contains(['\0', '+', '#'])
}

fn is_filter(filter: &str) -> bool {
    if let Some(shared) = filter.strip_prefix("$share/") {
        return shared.split_once('/').is_some_and(|(group, inner)| {
            is_topic(group) && !inner.starts_with("$share/") && is_filter(inner)
        });
    }
    let levels = Vec::from_iter(filter.split('/'));
    let is_level = |level: &&str| level.is_empty() || *level == "+" || is_topic(level);
    !filter.is_empty() && levels.strip_suffix(&["#"]).unwrap_or(&levels).iter().all(is_level)
}

fn may_publish(topic: &str) -> bool {
    match Vec::from_iter(topic.split('/'))[..] {
        ["$SYS", "broker", "connection", .., "state"] => true,
        ["$SYS", ..] | ["$bridge", _, ..] => false,
        _ => true,
    }
}

fn covers(filter: &str, topic: &str) -> bool {
    fn covers_levels(filter: &[&str], topic: &[&str]) -> bool {
        match (filter, topic) {
            (["#"], _) | ([], []) => true,
            ([wanted, filter @ ..], [level, topic @ ..]) => {
                (*wanted == "+" || wanted == level) && covers_levels(filter, topic)
            }
            _ => false,
        }
    }
    let shared_levels = if filter.starts_with("$share/") { 2 } else { 0 };
    let filter = Vec::from_iter(filter.split('/').skip(shared_levels));
    let is_hidden = topic.starts_with('$') && ["+", "#"].contains(&filter[0]);
    !is_hidden && covers_levels(&filter, &Vec::from_iter(topic.split('/')))
}

fn publish(topic: Topic<'_>, retain: bool) -> Vec<u8> {
    let (topic, delivery, properties) = (Some(topic), Delivery::AtMostOnce, Properties::EMPTY);
    v5(Packet::Publish(Publish { topic, delivery, dup: false, retain, properties, payload: b"x" }))
}

fn subscribe(number: u32, filter: Filter<'_>) -> Vec<u8> {
    let mut properties = PropertiesBuf::new();
    properties.push(Property::SubscriptionIdentifier(NonZeroU32::new(number).unwrap())).unwrap();
    let (packet_id, properties) = (PacketId::FIRST, properties.as_properties());
    let filters = vec![(filter, SubscribeOptions::new(QoS::AtMostOnce))];
    v5(Packet::Subscribe(Subscribe { packet_id, properties, filters }))
}

fn unsubscribe(filter: Filter<'_>) -> Vec<u8> {
    let (packet_id, properties) = (PacketId::FIRST, Properties::EMPTY);
    v5(Packet::Unsubscribe(Unsubscribe { packet_id, properties, filters: vec![filter] }))
}

fn v5(packet: Packet<'_>) -> Vec<u8> {
    encode(&packet, Version::V5)
}
