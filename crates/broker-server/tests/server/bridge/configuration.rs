//! The `[[bridge]]` table, the transports and the secrets.

use broker_server::{MemoryPersistence, QoS};
use mqtt_codec::Version::V5;
use rustix::process::Signal;

use super::{expect_numbers, table};
use crate::embedded::serve;
use crate::mqtt::{Login, Publication};
use crate::process::{Folder, LOOPBACK};
use crate::secure::authority::Authority;

const LANE: &str = "[[bridge.lane]]\nname = 'a'\nout = ['a/#']\n";
const LINK: &str = "[[bridge.link]]\nurl = 'tcp://ship:hunter2@shore.example'\n";
const START: &str = "[[bridge]]\nname = 'shore'\n";
const USUAL: &str = "url = 'tcp://shore.example'\nout = ['ship/#']\n";
/// The password is `hunter2`.
const PASSWORD_LINE: &str = "ship-7:$6$MDEyMzQ1Njc4OWFi$Kgl3AxuVCetFEGDDZOAh44c3ssh9wvPft10MPC9Tjr1rwsIDmYUEICH/zUOFhM8vCQKmMb8nXrQTl7q2T8alUw==";

#[test]
fn check_shows_the_defaults_and_no_secret() {
    let tables = format!(
        "{START}{USUAL}username = 'ship'\npassword = 'hunter2'\n\
         [[bridge]]\nname = 'web'\nurl = 'ws://ship:hunter2@shore.example/mqtt?token=hunter2'\nin = ['#']"
    );
    let shown = Folder::with("ship.toml", tables).run("check --config ship.toml").succeeded();
    assert!(!format!("{shown:?}").contains("hunter2"), "{shown:?}");
    for line in
        ["url = \"tcp://shore.example:1883\"", "qos = 1", "compress = true", "keep_qos0 = true"]
    {
        assert!(shown.stdout.contains(line), "{shown:?}");
    }
    Folder::with("ship.toml", shown.stdout)
        .run("check --config ship.toml")
        .failed_with(&["has hidden"]);
}

#[test]
fn check_warns_of_a_filter_that_an_earlier_lane_covers() {
    let narrow = "[[bridge.lane]]\nname = 'b'\nout = ['a/b/#']\n";
    for (lanes, is_covered) in [([LANE, narrow], true), ([narrow, LANE], false)] {
        let folder = Folder::with("ship.toml", format!("{START}{USUAL}{}", lanes.concat()));
        let shown = folder.run("check --config ship.toml").succeeded();
        assert_eq!(
            shown.stderr.contains("gets nothing for its out filter"),
            is_covered,
            "{shown:?}"
        );
    }
}

#[test]
fn a_table_that_cannot_work_is_refused_with_its_cause() {
    for (keys, cause) in [
        ("out = ['#']".into(), "bridge.url: this key is missing"),
        ("url = 'http://ship:hunter2@shore'".into(), "starts with tcp://"),
        ("url = 'tcp://shore'".into(), "needs filters"),
        (format!("{USUAL}in = ['a/#/b']"), "\"a/#/b\" is not a filter"),
        (format!("{USUAL}in = ['$share/g/a']"), "shared subscription"),
        (format!("{USUAL}qos = 3"), "bridge.qos: must be from 0 to 2"),
        (format!("{USUAL}budget = '5MB'"), "bridge.budget: write it as { bytes ="),
        (format!("{USUAL}budget = {{ bytes = '5MB', per = 'week' }}"), "is not one of day, month"),
        (format!("{USUAL}[bridge.lane]\nname = 'a'"), "write each bridge.lane as [[bridge.lane]]"),
        (format!("{USUAL}{LANE}latest = true"), ":8: bridge.lane.latest: unknown key"),
        (format!("{USUAL}{LANE}min_interval = '5m'"), "so it needs latest_only = true"),
        (format!("{USUAL}{LANE}{LANE}"), "lane \"a\": there is another of that name"),
        (format!("{USUAL}[[bridge.lane]]\nname = 'default'"), "that name is taken"),
        (format!("{USUAL}{LINK}"), "it has both a url and links"),
        (format!("{LANE}{LINK}lanes = ['b']"), "lists the lane \"b\", which does not exist"),
        (format!("out = ['#']\n{LANE}{LINK}lanes = ['a']"), "no link carries the lane \"default\""),
        (
            format!("{LANE}over_budget = true\n{LINK}lanes = ['default']"),
            "no link carries the lane \"a\"",
        ),
        (format!("{LANE}{LINK}{LINK}"), "two links are called"),
        (format!("{USUAL}remote_prefix = 'fleet/7'"), "write \"fleet/7/\""),
        (format!("{USUAL}remote_prefix = 'fleet/+/'"), "cannot start a topic"),
        (format!("{USUAL}password = 'hunter2'"), "needs a username"),
        (format!("{USUAL}username = 'a'\npassword_file = 'nowhere'"), "cannot read"),
        (format!("{USUAL}username = 'a'\npassword_file = 'ship.toml'"), "the password alone"),
        (format!("{USUAL}ca = 'ship.toml'"), "need a tls://"),
        (format!("{USUAL}dead_letters = ['refused']"), "no [[dead_letter]]"),
        (format!("{USUAL}{START}{USUAL}"), "another of that name"),
    ] {
        let folder = Folder::with("ship.toml", START.to_owned() + &keys);
        let ended = folder.run("check --config ship.toml").failed_with(&["ship.toml:", cause]);
        assert!(!ended.stderr.contains("hunter2"), "{ended:?}");
    }
}

#[test]
fn a_reload_adds_moves_and_removes_a_bridge_without_a_loss_and_leaves_an_unchanged_one_alone() {
    let [(first, first_address), (second, second_address)] =
        [(); 2].map(|()| serve(MemoryPersistence::new()));
    let [mut old, mut new] = [&first, &second].map(|shore| shore.subscribe("ship/#").unwrap());
    let folder = Folder::with("ship.toml", "");
    let mut ship = folder.start(&format!("{LOOPBACK} --config ship.toml"));
    let mut sensor = Login::clean(V5, "sensor").open(ship.stderr.listening("tcp"));
    let mut reload_and_publish = |tables: String, number: u32| {
        folder.write("ship.toml", tables);
        ship.signal(Signal::HUP);
        assert!(ship.stderr.wait_for("reloaded").contains("faults=0"));
        sensor.publish(&Publication::new("ship/log", number.to_string(), QoS::AtLeastOnce));
    };
    for number in 0..2 {
        reload_and_publish(table(first_address), number);
        expect_numbers(&mut old, number..number + 1);
    }
    reload_and_publish(String::new(), 2);
    reload_and_publish(table(second_address), 3);
    expect_numbers(&mut new, 2..4);
    assert_eq!(first.stats().publishes_received, 2);
    assert_eq!(ship.stop().stderr.matches("connected to the remote broker").count(), 2);
}

#[test]
fn it_logs_in_over_each_transport_and_takes_up_a_mended_password_by_itself() {
    let (folder, authority) = (Folder::new(), Authority::new("fleet"));
    authority.equip(&folder);
    authority.issue("ship-7").save(&folder, "ship");
    folder.write("passwords", PASSWORD_LINE);
    let tls = "cert = 'server.pem'\nkey = 'server.key'\nclient_ca = 'ca.pem'\n";
    let listeners = [("tcp", ""), ("ws", ""), ("tls", tls), ("wss", tls)];
    let tables = listeners
        .map(|(scheme, keys)| format!("[[listener]]\nurl = '{scheme}://127.0.0.1:0'\n{keys}"));
    folder.write(
        "shore.toml",
        format!("[auth]\npassword_file = 'passwords'\nallow_anonymous = true\n{}", tables.concat()),
    );
    let mut shore = folder.start("--config shore.toml --memory --no-http");
    let addresses = listeners.map(|(scheme, _)| (scheme, shore.stderr.listening(scheme)));
    let mut office =
        Login::clean(V5, "office").open(addresses[0].1).subscribed("#", QoS::AtLeastOnce);

    for (scheme, address) in addresses {
        let tls = if ["tls", "wss"].contains(&scheme) {
            "ca = 'ca.pem'\ncert = 'ship.pem'\nkey = 'ship.key'"
        } else {
            ""
        };
        let keys =
            "out = ['#']\nusername = 'ship-7'\npassword_file = 'secret'\nmax_retry_delay = '50ms'";
        folder.write("ship.toml", format!("{START}url = '{scheme}://{address}'\n{keys}\n{tls}"));
        folder.write("secret", if scheme == "tcp" { "hunter1" } else { "hunter2" });
        let mut ship = folder.start(&format!("--config ship.toml --memory {LOOPBACK}"));
        let mut sensor = Login::clean(V5, "sensor").open(ship.stderr.listening("tcp"));
        sensor.publish(&Publication::new("log", scheme, QoS::AtLeastOnce));
        if scheme == "tcp" {
            shore.stderr.wait_for("refusing a login");
            folder.write("secret", "\u{feff}hunter2\r\n");
        }
        assert_eq!(office.receive().payload, scheme.as_bytes());
        let log = ship.stop().stderr;
        assert!(log.contains("compressed=true") && !log.contains("hunter"), "{log}");
    }
}
