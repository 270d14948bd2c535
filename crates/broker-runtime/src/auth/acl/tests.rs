use super::*;

const FILE: &str = "\
# For clients with no user.
topic read public/#

user alice
topic plant/#
topic deny plant/secret/#
topic write notes/+/in box
topic read $SYS/broker/uptime

user the admin
topic #

pattern readwrite home/%u/#
pattern write status/dev-%c
pattern deny plant/+/%u
pattern deny home/+/locked
pattern read %c/inbox
";

/// The client's rights on a topic, as `r`, `w`, both or neither.
fn rights(acl: &Acl, user: Option<&str>, client_id: &str, topic: &str) -> String {
    let permissions = acl.permissions(&Identity::new(user, client_id));
    let topic = Topic::new(topic).unwrap();
    let held = [('r', permissions.may_read(topic)), ('w', permissions.may_publish(topic))];
    held.into_iter().filter_map(|(letter, is_held)| is_held.then_some(letter)).collect()
}

#[test]
fn rules_decide_as_mosquittos_do_however_the_file_was_saved() {
    let saves: [fn(&str) -> Vec<u8>; 5] = [
        |text| text.into(),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| text.replace('\n', " \n\t").replace("topic ", "topic\t ").into(),
        |text| text.replace("deny ", "deny\u{a0}").trim().into(),
        |text| [b"# caf\xE9\n", text.as_bytes()].concat(),
    ];
    let (alice, admin) = (Some("alice"), Some("the admin"));
    for acl in saves.map(|save| Acl::parse(&save(FILE)).unwrap()) {
        for (user, client_id, topic, expected) in [
            (None, "c", "public", "r"),
            (None, "c", "home//x", ""),
            (alice, "c", "public/x", ""),
            (alice, "c", "plant/1", "rw"),
            (alice, "c", "plants", ""),
            (alice, "c", "plant/secret", ""),
            (alice, "c", "notes//in box", "w"),
            (alice, "c", "$SYS/broker/uptime", "r"),
            (admin, "c", "$SYS/broker/uptime", ""),
            // A user's `topic` grant overrides a `pattern` denial.
            (alice, "c", "plant/1/alice", "rw"),
            (alice, "c", "home/alice/locked", ""),
            (Some("bob"), "c", "home/bob/x", "rw"),
            (Some("bo"), "c", "home/bob/x", ""),
            (None, "7", "status/dev-7", "w"),
            (None, "7/8", "status/dev-7/8", "w"),
            (None, "", "status/dev-", ""),
            (None, "c", "c/inbox", "r"),
            (None, "$SYS", "$SYS/inbox", ""),
            (Some("+"), "c", "c/inbox", ""),
            (alice, "c#", "home/alice", ""),
            (alice, "c#", "plant/1", "rw"),
        ] {
            assert_eq!(
                rights(&acl, user, client_id, topic),
                expected,
                "{user:?} {client_id} {topic}"
            );
        }
    }
    assert_eq!(rights(&Acl::parse(b"").unwrap(), None, "c", "a"), "");
}

#[test]
fn the_trie_agrees_with_trying_each_rule_in_turn() {
    let words = ["a", "ab", "b", "c", "d", "e", "", "$s", "+", "%u", "%c", "a%c"];
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut path = |words: &[&str]| {
            let levels =
                Vec::from_iter((0..rng.usize(1..4)).map(|_| words[rng.usize(..words.len())]));
            (levels.join("/") + ["", "", "/#"][rng.usize(..3)], rng.usize(..8))
        };
        let rules = Vec::from_iter(
            (0..2 + seed % 40).map(|_| path(&words)).filter(|rule| !rule.0.is_empty()),
        );
        let access = |kind: usize| ["read", "write", "readwrite", "deny"][kind % 4];
        let lines = rules.iter().map(|(filter, kind)| {
            format!("{} {} {filter}\n", ["topic", "pattern"][kind / 4], access(*kind))
        });
        let acl = Acl::parse(format!("user a\n{}", String::from_iter(lines)).as_bytes()).unwrap();

        for (topic, _) in (0..60).map(|_| path(&words[..8])) {
            let Ok(topic) = Topic::new(&topic) else { continue };
            let decide = |list: usize, wanted: &str| {
                let matching = rules.iter().filter(|(filter, kind)| {
                    let filled = filter.replace("%u", "a").replace("%c", "b");
                    let filter = Filter::new([filter, &filled][list]).unwrap();
                    kind / 4 == list && filter.matches(topic)
                });
                let said = String::from_iter(matching.map(|(_, kind)| access(*kind)));
                (said.contains("deny") || said.contains(wanted)).then(|| !said.contains("deny"))
            };
            let held = ["read", "write"]
                .into_iter()
                .filter(|right| decide(0, right).or(decide(1, right)) == Some(true));
            let expected = String::from_iter(held.map(|right| &right[..1]));
            assert_eq!(
                rights(&acl, Some("a"), "b", topic.as_str()),
                expected,
                "seed {seed}: {topic}"
            );
        }
    }
}

#[test]
fn a_bad_line_is_refused_with_its_number_and_cause() {
    for (line, reason) in [
        (&b"user"[..], "name is missing"),
        (b"topic", "it is empty"),
        (b"topic raed a", "\"raed\" is not read, write, readwrite or deny"),
        (b"pattern read a/#/b", "must be the whole of the last level"),
        (b"topic read a # why", "a comment needs a line of its own"),
        (b"Topic read a", "starts with user, topic, pattern or #"),
        (b"topic deny caf\xE9", "save the file as UTF-8"),
        (b"# why\rtopic deny a", "carriage return"),
        (format!("topic {}", "/".repeat(256)).as_bytes(), "256 levels at most"),
    ] {
        let fault = Acl::parse(&[b"topic $share/#\n\n", line].concat()).err().unwrap();
        assert!(fault.number == 3 && fault.reason.contains(reason), "{fault:?}");
    }
}

#[test]
fn the_readable_scopes_of_a_filter_match_exactly_its_topics_that_may_be_read() {
    let mut rng = fastrand::Rng::with_seed(15);
    let mut name = |extra: &[&str]| {
        let levels = [&["a", "b", "c", "d", "e", "f", "", "$s"][..], extra].concat();
        Vec::from_iter((0..rng.usize(1..=3)).map(|_| levels[rng.usize(..levels.len())])).join("/")
    };
    let mut readable_count = 0;
    for round in 0..300 {
        let rules = (0..16).filter_map(|index| {
            let kind = [
                "topic read",
                "pattern read",
                "topic deny",
                "pattern deny",
                "topic write",
                "topic",
            ][index % 6];
            let rule = name(&["+", "+", "#", "#", "%u", "%c"]);
            check_rule(&rule).is_ok().then(|| format!("{kind} {rule}\n"))
        });
        let file = format!("user a\n{}", String::from_iter(rules));
        let identity = Identity::new(Some("a"), ["b", "b/c", "$s", ""][round % 4]);
        let permissions = Acl::parse(file.as_bytes()).unwrap().permissions(&identity);
        let filters = Vec::from_iter((0..10).map(|_| name(&["+", "+", "+", "#", "#", "#"])));
        for filter in filters.iter().filter_map(|text| Filter::new(text).ok()) {
            let scopes = permissions.readable(filter);
            for topic in Vec::from_iter((0..40).map(|_| name(&[])))
                .iter()
                .filter_map(|text| Topic::new(text).ok())
            {
                let matches = |part: &mqtt_codec::FilterBuf| part.as_filter().matches(topic);
                let is_kept = scopes
                    .iter()
                    .any(|scope| matches(&scope.filter) && !scope.except.iter().any(matches));
                assert_eq!(
                    is_kept,
                    filter.matches(topic) && permissions.may_read(topic),
                    "{topic} of {filter} as {identity:?}\n{file}"
                );
                readable_count += usize::from(is_kept);
            }
        }
    }
    assert!(readable_count > 1000, "only {readable_count} topics were readable");
}
