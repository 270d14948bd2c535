//! Topic names, topic filters and matching.

use std::collections::{BTreeSet, HashSet};

use mqtt_codec::{Filter, FilterBuf, Topic, TopicBuf, TopicError};

fn matches(filter: &str, topic: &str) -> bool {
    Filter::new(filter).unwrap().matches(Topic::new(topic).unwrap())
}

/// [MQTT-4.7.3-1] [MQTT-4.7.3-2] [MQTT-4.7.3-3]
#[test]
fn names_and_filters_are_1_to_65535_bytes_without_null() {
    let long = "x".repeat(65_536);
    for (text, error) in [
        ("", Some(TopicError::Empty)),
        ("a\0", Some(TopicError::NullCharacter)),
        (&long, Some(TopicError::TooLong)),
        (&long[1..], None),
        ("/", None),
    ] {
        assert_eq!(Topic::new(text).err(), error);
        assert_eq!(Filter::new(text).err(), error);
    }
}

/// [MQTT-4.7.1-1] [MQTT-4.7.3-2]
#[test]
fn name_is_refused_for_just_three_characters_wherever_they_stand() {
    for character in '\0'..='\u{ff}' {
        let error = match character {
            '\0' => Some(TopicError::NullCharacter),
            '+' | '#' => Some(TopicError::WildcardInName),
            _ => None,
        };
        for (before, after) in (0..18).flat_map(|before| (0..18).map(move |after| (before, after)))
        {
            let name = format!("{}{character}{}", "a".repeat(before), "*".repeat(after));
            assert_eq!(Topic::new(&name).err(), error, "{name:?}");
        }
    }
}

/// [MQTT-4.7.1-2] [MQTT-4.7.1-3] [MQTT5-4.7.1-1] [MQTT5-4.7.1-2]
#[test]
fn wildcard_is_a_whole_level() {
    for filter in ["#", "+", "a/#", "+/+", "/+/", "+/tennis/players/#"] {
        assert!(Filter::new(filter).unwrap().has_wildcards());
    }
    assert!(!Filter::new("sport/tennis").unwrap().has_wildcards());
    for filter in ["a#", "#a", "##", "#/", "a/#/b", "$share/g/#/b"] {
        assert_eq!(Filter::new(filter), Err(TopicError::MisplacedMultiLevelWildcard));
    }
    for filter in ["a+", "+a", "++", "a/b+/c"] {
        assert_eq!(Filter::new(filter), Err(TopicError::MisplacedSingleLevelWildcard));
    }
}

/// [MQTT5-4.8.2-1] [MQTT5-4.8.2-2]
#[test]
fn shared_filter_has_a_group_and_a_filter() {
    let shared = |filter| Filter::new(filter).map(|f| f.shared().map(|(g, f)| (g, f.as_str())));
    assert_eq!(shared("$share/g/a/#"), Ok(Some(("g", "a/#"))));
    assert_eq!(shared("$share/g//"), Ok(Some(("g", "/"))));
    for filter in ["$share", "$shared/g/a", "$SHARE/g/a", "a/$share/g/b"] {
        assert_eq!(shared(filter), Ok(None));
    }
    for filter in ["$share/", "$share//a", "$share/+/a", "$share/g#/a", "$share/#"] {
        assert_eq!(shared(filter), Err(TopicError::InvalidShareName));
    }
    for filter in ["$share/g", "$share/g/"] {
        assert_eq!(shared(filter), Err(TopicError::MissingSharedFilter));
    }
    assert_eq!(shared("$share/g/$share/h/a"), Err(TopicError::NestedShare));
}

/// [MQTT-4.7.3-4]
#[test]
fn levels_match_exactly_or_by_wildcard() {
    assert!(matches("sport/#", "sport"));
    assert!(matches("sport/+", "sport/"));
    assert!(matches("+/+", "/finance"));
    assert!(!matches("sport/+", "sport"));
    assert!(!matches("+", "/finance"));
    assert!(!matches("sport", "Sport"));
}

/// [MQTT-4.7.2-1] [MQTT5-4.7.2-1]
#[test]
fn leading_wildcard_does_not_match_dollar_topics() {
    assert!(!matches("#", "$SYS/load"));
    assert!(!matches("+/load", "$SYS/load"));
    assert!(!matches("$share/g/#", "$SYS/load"));
    assert!(matches("$SYS/#", "$SYS/load"));
    assert!(matches("a/+", "a/$b"));
}

#[test]
fn matching_agrees_with_a_naive_matcher_on_all_short_inputs() {
    fn naive(filter: &[&str], topic: &[&str]) -> bool {
        match (filter, topic) {
            ([], []) | (["#"], _) => true,
            ([wanted, filter @ ..], [level, topic @ ..]) => {
                (*wanted == "+" || wanted == level) && naive(filter, topic)
            }
            _ => false,
        }
    }
    let topics = paths(&["", "a", "ab", "$a"]);
    for filter in paths(&["", "a", "$a", "+", "#"]) {
        if filter[..filter.len() - 1].contains(&"#") {
            continue;
        }
        let plain = filter.join("/");
        let shared = format!("$share/g/{plain}");
        for topic in &topics {
            let is_hidden = topic[0] == "$a" && filter[0] != "$a";
            let expected = !is_hidden && naive(&filter, topic);
            let topic = topic.join("/");
            assert_eq!(matches(&plain, &topic), expected, "{plain} against {topic}");
            assert_eq!(matches(&shared, &topic), expected, "{shared} against {topic}");
        }
    }
}

/// Every sequence of one to four of `levels`, but for the one that spells the empty string.
fn paths(levels: &[&'static str]) -> Vec<Vec<&'static str>> {
    let base = levels.len();
    let path = |depth, n: usize| (0..depth).map(|i| levels[n / base.pow(i) % base]).collect();
    (1..=4)
        .flat_map(|depth| (0..base.pow(depth)).map(move |n| path(depth, n)))
        .filter(|path: &Vec<_>| path != &[""])
        .collect()
}

#[test]
fn owned_forms_are_found_by_their_string() {
    let topic: TopicBuf = "a/b".parse().unwrap();
    assert_eq!(topic.as_topic(), Topic::new("a/b").unwrap());
    assert!(HashSet::from([topic]).contains("a/b"));

    let filters: BTreeSet<FilterBuf> = ["b", "a/#", "+"].map(|f| f.parse().unwrap()).into();
    assert_eq!(filters.iter().map(FilterBuf::as_str).collect::<Vec<_>>(), ["+", "a/#", "b"]);
    assert!(filters.contains("a/#"));
    assert_eq!("a/#".parse::<TopicBuf>(), Err(TopicError::WildcardInName));
}

#[test]
fn an_intersection_matches_exactly_the_topics_that_both_filters_match() {
    let names = |levels: &[&str]| {
        let mut all = Vec::from_iter(levels.iter().map(|level| level.to_string()));
        for index in 0..levels.len() * (1 + levels.len()) {
            all.extend(Vec::from_iter(
                levels.iter().map(|level| format!("{}/{level}", all[index])),
            ));
        }
        all
    };
    let (filters, topics) = (names(&["a", "$b", "+", "#"]), names(&["a", "$b", "c", ""]));
    let filters = Vec::from_iter(filters.iter().filter_map(|text| Filter::new(text).ok()));
    for (first, second) in filters.iter().flat_map(|a| filters.iter().map(move |b| (*a, *b))) {
        let both = first.intersection(second);
        for topic in topics.iter().filter_map(|text| Topic::new(text).ok()) {
            assert_eq!(
                both.as_ref().is_some_and(|both| both.as_filter().matches(topic)),
                first.matches(topic) && second.matches(topic),
                "{first} and {second} on {topic}"
            );
        }
    }
}

#[test]
fn control_characters_and_noncharacters_are_found_at_any_place_in_a_text() {
    let disallowed =
        "\u{1}\t\r\u{1f}\u{7f}\u{80}\u{9f}\u{fdd0}\u{fdef}\u{fffe}\u{ffff}\u{1fffe}\u{10ffff}";
    let allowed = " ~\u{a0}温\u{fdcf}\u{fdf0}\u{feff}\u{fffd}\u{10000}🚢";
    for (characters, is_allowed) in [(disallowed, false), (allowed, true)] {
        for character in characters.chars() {
            for (before, after) in
                (0..18).flat_map(|before| (0..18).map(move |after| (before, after)))
            {
                let text = format!("{}{character}{}", "a".repeat(before), "~".repeat(after));
                assert_eq!(mqtt_codec::check_text(&text).is_ok(), is_allowed, "{text:?}");
            }
        }
    }
}
