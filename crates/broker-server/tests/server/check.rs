//! Arguments, files and their precedence, seen through `check`, which opens no port.

use toml::{Table, toml};

use crate::process::{Folder, Process};

const FILE: &str = r#"
[storage]
data_dir = "store"
[http]
listen = "127.0.0.1:9001"
[[listener]]
url = "tcp://127.0.0.1:1001"
[[listener]]
url = "ws://127.0.0.1:1002"
"#;

/// What `check` prints, given these arguments and this `HROTTI_URL`.
pub(crate) fn settings(folder: &Folder, arguments: &str, hrotti_url: &str) -> Table {
    let mut command = folder.command(&format!("check {arguments}"));
    let ended = Process::spawn(command.env("HROTTI_URL", hrotti_url)).finish();
    ended.succeeded().stdout.parse().unwrap()
}

pub(crate) fn urls(settings: &Table) -> Vec<&str> {
    let listeners = settings["listener"].as_array().unwrap();
    listeners.iter().map(|listener| listener["url"].as_str().unwrap()).collect()
}

#[test]
fn with_no_arguments_the_defaults_apply_and_one_line_says_how_to_let_other_machines_in() {
    let folder = Folder::new();
    let data_dir = folder.path("data").display().to_string();
    let ended = folder.run("check").succeeded();
    // The limits on memory follow this machine's. The core's tests have their shares.
    let defaults = broker_server::Settings::default();
    let state_bytes = defaults.max_total_state_bytes as u64;
    let mut found = ended.stdout.parse::<Table>().unwrap();
    let shown = found["mqtt"].as_table_mut().unwrap().remove("max_total_state_bytes").unwrap();
    assert_eq!(shown.as_str().unwrap().parse::<bytesize::ByteSize>().unwrap().0, state_bytes);
    let size = |bytes: usize| match bytes >> 20 {
        1024 => "1GiB".to_owned(),
        mebibytes => format!("{mebibytes}MiB"),
    };
    let (packet, pending) = (size(defaults.max_packet_bytes), size(defaults.max_pending_bytes));
    let total_pending = size(defaults.max_total_pending_bytes);
    let topic_table = size(defaults.max_topic_table_bytes);
    let unfinished = size(defaults.max_total_unfinished_bytes);
    let bodies = size(broker_server::HttpSettings::default().max_total_body_bytes);
    let expected = toml! {
        [storage]
        data_dir = data_dir
        segment_max_bytes = "64MiB"
        sync = "always"
        retention = "7d"
        when_full = "refuse"
        max_forbidden_bytes = "16MiB"
        [mqtt]
        max_packet_bytes = packet
        max_inflight = 128
        receive_maximum = 1024
        max_pending_bytes = pending
        max_total_pending_bytes = total_pending
        max_total_unfinished_bytes = unfinished
        max_topic_table_bytes = topic_table
        max_subscriptions = 100_000
        max_connections = 1_000_000
        max_connections_per_address = 20_000
        max_greeting_bytes = "64MiB"
        sys_interval = "10s"
        max_topic_levels = 256
        topic_alias_maximum = 64
        connect_timeout = "10s"
        will_grace = "30s"
        [log]
        level = "info"
        format = "text"
        [auth]
        [http]
        listen = "127.0.0.1:8080"
        max_connections = 4096
        max_connections_per_address = 1024
        max_total_body_bytes = bodies
        [[listener]]
        url = "tcp://0.0.0.0:1883"
    };
    assert_eq!(found, expected);
    assert_eq!(ended.stderr.lines().count(), 1);
    assert!(ended.stderr.contains("only this machine may connect through tcp://0.0.0.0:1883"));
    assert!(ended.stderr.contains("--allow-anonymous"));
    assert!(!folder.path("data").exists());
    assert_eq!(folder.run("check --listen tcp://localhost").succeeded().stderr, "");
}

#[test]
fn flags_beat_the_environment_which_beats_the_file() {
    let folder = Folder::with("etc/broker.toml", FILE);
    let from_file = settings(&folder, "--config etc/broker.toml", "");
    assert_eq!(urls(&from_file), ["tcp://127.0.0.1:1001", "ws://127.0.0.1:1002"]);
    assert_eq!(from_file["storage"]["data_dir"].as_str(), folder.path("etc/store").to_str());
    assert_eq!(from_file["http"]["listen"].as_str(), Some("127.0.0.1:9001"));

    let from_environment = settings(&folder, "--config etc/broker.toml", "ws://[::1]:2");
    assert_eq!(urls(&from_environment), ["ws://[::1]:2"]);

    let flags = "--config etc/broker.toml --listen tcp://a:3 --listen ws://b:4 --data-dir here \
                 --http localhost:5";
    let from_flags = settings(&folder, flags, "ws://[::1]:2");
    assert_eq!(urls(&from_flags), ["tcp://a:3", "ws://b:4"]);
    assert_eq!(from_flags["storage"]["data_dir"].as_str(), folder.path("here").to_str());
    assert_eq!(from_flags["http"]["listen"].as_str(), Some("localhost:5"));
}

#[test]
fn the_output_loads_again_from_another_folder() {
    let folder = Folder::with("broker.toml", FILE);
    for flags in ["", "--config broker.toml", "--memory --no-http"] {
        let printed = folder.run(&format!("check {flags}")).succeeded().stdout;
        let elsewhere = Folder::with("saved.toml", &printed);
        assert_eq!(elsewhere.run("check --config saved.toml").succeeded().stdout, printed);
    }
}

#[test]
fn a_data_folder_flag_beats_memory_in_the_file() {
    let folder = Folder::with("broker.toml", "storage.memory = true");
    let memory = |flags| settings(&folder, flags, "")["storage"].get("memory").cloned();
    assert_eq!(memory("--config broker.toml"), Some(true.into()));
    assert_eq!(memory("--config broker.toml --data-dir here"), None);
}

#[test]
fn the_examples_in_the_manual_load() {
    let manual = include_str!("../../../../docs/reference/configuration.md");
    for (language, flag) in [("toml", "--config"), ("json", "-conf")] {
        let (_, example) = manual.split_once(&format!("```{language}\n")).unwrap();
        let folder = Folder::with("example", example.split_once("```").unwrap().0);
        let ended = folder.run(&format!("check {flag} example")).succeeded();
        assert!(!ended.stderr.contains("example:"), "{}", ended.stderr);
    }
}

#[test]
fn the_manual_names_every_key_that_an_error_lists() {
    let manual = include_str!("../../../../docs/reference/configuration.md");
    let sections = ["[storage]", "[mqtt]", "[auth]", "[http]", "[log]"];
    for section in sections.into_iter().chain(["[[listener]]", "[[dispatcher]]", "[[dead_letter]]"])
    {
        let error = Folder::with("file", format!("{section}\nx = 1")).run("check -c file").stderr;
        let (_, table) = manual.split_once(&format!("| `{section}` |")).unwrap();
        let table = table.split_once("\n\n").unwrap().0;
        for key in error.trim().split_once("this section has ").unwrap().1.split(", ") {
            assert!(table.contains(&format!("`{key}`")), "{section} {key}");
        }
    }
}

#[test]
fn mistakes_are_named_on_standard_error() {
    let folder = Folder::with("typo.toml", "[mqtt]\n\nmax_inflihgt = 1\n");
    folder.write("wide.toml", b"\xFF\xFE[\0x\0]\0");
    folder.write("latin.toml", b"storage.data_dir = 'caf\xE9'");
    for (arguments, parts) in [
        ("--config typo.toml", &["typo.toml:3: mqtt.max_inflihgt: unknown key"][..]),
        ("--config wide.toml", &["wide.toml:1: x: unknown key"]),
        ("--config latin.toml", &["latin.toml", "save the file as UTF-8"]),
        ("--config absent.toml", &["cannot read absent.toml", "No such file"]),
        ("--listen localhost:1883", &["--listen", "must start with tcp://"]),
        ("--listen tls://localhost", &["tls://localhost", "needs a cert and a key"]),
        ("--http 8080", &["--http", "HOST:PORT"]),
        ("--memory --data-dir here", &["--memory", "--data-dir"]),
        ("--no-http --http localhost:1", &["--no-http", "--http"]),
    ] {
        assert_eq!(folder.run(&format!("check {arguments}")).failed_with(parts).stdout, "");
    }
    Process::spawn(folder.command("check").env("HROTTI_URL", "udp://localhost"))
        .finish()
        .failed_with(&["HROTTI_URL", "udp://localhost"]);
}

#[test]
fn a_dead_letter_folder_that_cannot_be_made_fails_and_one_that_can_is_not_made() {
    let folder = Folder::with("file", "");
    let check = |dir: &str| {
        folder.write("a.toml", format!("[[dead_letter]]\nname = 'q'\ndir = '{dir}'\ncount = 1"));
        folder.run("check --config a.toml")
    };
    for dir in ["file", "file/letters"] {
        check(dir).failed_with(&["\"q\": cannot create", dir, "not a directory"]);
    }
    check("new/letters").succeeded();
    assert_eq!(std::fs::read_dir(folder.path("")).unwrap().count(), 2);
}

#[test]
fn mosquittos_file_gets_a_pointer_to_the_page_on_moving() {
    let text = "\u{feff}# Ours.\r\n\r\nlistener 1883\r\n  password_file\t/etc/a=b\r\n";
    let folder = Folder::with("mosquitto.conf", text);
    folder.run("check --config mosquitto.conf").failed_with(&[".conf:3: ", "docs/mosquitto.md"]);
    folder.write("own.toml", "[auth]\nallow_anonymous true\n");
    let ended = folder.run("check --config own.toml").failed_with(&["not valid TOML"]);
    assert!(!ended.stderr.contains("Mosquitto"));
}

#[test]
fn sessions_and_shared_groups_each_have_their_own_cap() {
    let text = "[storage]\nmax_backlog_bytes = '1MiB'\nmax_group_backlog_bytes = '2GiB'";
    let storage = &settings(&Folder::with("a.toml", text), "--config a.toml", "")["storage"];
    let caps = ["max_backlog_bytes", "max_group_backlog_bytes"].map(|key| storage[key].as_str());
    assert_eq!(caps, [Some("1MiB"), Some("2GiB")]);
}
