//! The real process under a wrong wall clock. These tests need `faketime`.

use std::process::Command;

use mqtt_codec::{Property, QoS, Version};

use crate::history::{SHIPS, all, receive_through};
use crate::http::{PORTS, Server};
use crate::mqtt::{Login, Publication};
use crate::process::{Folder, Process};

const MONTH_SECS: u32 = 30 * 86_400;

/// Starts the broker with its wall clock set as `clock` says, in the syntax of `faketime -f`.
pub(crate) fn start_with_clock(folder: &Folder, configuration: &str, clock: &str) -> Server {
    // The command itself would stand between the test and the process that it must signal.
    let probe =
        Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).output();
    let library = String::from_utf8(probe.expect("faketime is installed").stdout).unwrap();
    folder.write("broker.toml", configuration);
    let mut command = folder.command(&format!("--config broker.toml {PORTS}"));
    command.env("LD_PRELOAD", library.trim()).env("FAKETIME", clock);
    Server::of(Process::spawn(command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("TZ", "UTC")))
}

pub(crate) fn lasting(client_id: &str, expiry_secs: u32) -> Login {
    Login { expiry_secs, ..Login::persistent(Version::V5, client_id) }
}

#[test]
#[ignore = "needs faketime"]
fn starts_in_1970_and_ten_years_ahead_lose_nothing_and_are_logged_and_a_later_outage_counts() {
    let folder = Folder::new();
    let mut server = start_with_clock(&folder, "", "@1970-01-01 00:00:20");
    lasting("month", MONTH_SECS).open(server.mqtt).subscribed("t", QoS::AtLeastOnce).disconnect();
    lasting("hour", 3600).open(server.mqtt).subscribed("t", QoS::AtLeastOnce).disconnect();
    let message = Publication::new("t", "kept", QoS::AtLeastOnce).retained();
    let message = message.with([Property::MessageExpiryInterval(MONTH_SECS)]);
    Login::clean(Version::V5, "sender").open(server.mqtt).publish(&message);
    server.http.post("order.new", 1);
    server.process.stop();

    for (clock, complaint, sessions) in [
        ("+0", Some("the clock is more than 28 days past the last run"), 2),
        ("+10y", Some("the clock is more than 28 days past the last run"), 2),
        ("+0", Some("the clock is behind where it was at the last run"), 2),
        ("+2d", None, 1),
    ] {
        let mut server = start_with_clock(&folder, "", clock);
        // A will that is delayed by a second shows that the broker has looked at its deadlines.
        let mut watcher = Login::clean(Version::V5, "watcher")
            .open(server.mqtt)
            .subscribed("tick", QoS::AtMostOnce);
        let will =
            Publication::new("tick", "", QoS::AtMostOnce).with([Property::WillDelayInterval(1)]);
        drop(lasting("timer", 1).with_will(will).open(server.mqtt));
        watcher.receive();
        let ids =
            server.http.list("sessions").into_iter().map(|session| session["client_id"].clone());
        assert_eq!(ids.filter(|id| id == "month" || id == "hour").count(), sessions, "{clock}");
        let log = server.process.stop().stderr;
        assert!(complaint.map_or(!log.contains("the clock"), |text| log.contains(text)), "{log}");
        assert!(!log.contains("passed their retention"), "{log}");
    }

    let server = start_with_clock(&folder, "", "+2d");
    assert_eq!(lasting("month", MONTH_SECS).resume(server.mqtt).receive().payload, b"kept");
    let mut reader =
        Login::clean(Version::V5, "reader").open(server.mqtt).subscribed("t", QoS::AtMostOnce);
    assert_eq!(reader.receive().payload, b"kept");
}

#[test]
#[ignore = "needs faketime"]
fn a_history_keeps_its_messages_and_their_order_through_starts_under_wrong_clocks() {
    let folder = Folder::new();
    let clocks = ["+0", "@1970-01-01 00:00:20", "+10y", "+0"];
    for (run, clock) in (0..).zip(clocks) {
        let server = start_with_clock(&folder, SHIPS, clock);
        server.log(run * 10..run * 10 + 10, QoS::AtMostOnce, 0);
        assert_eq!(server.numbers("messages ship/#"), all(0..run * 10 + 10), "{clock}");
        server.process.stop();
    }

    let server = start_with_clock(&folder, SHIPS, "+0");
    let stored = server.items("messages ship/#");
    let times = Vec::from_iter(stored.iter().map(|item| item["time"].as_str().unwrap()));
    assert!(times.is_sorted(), "{times:?}");
    assert_eq!(server.numbers("messages ship/# --from -1h"), all(0..40), "{times:?}");
    let client = Login::clean(Version::V3_1_1, "service").open(server.mqtt);
    let mut client = client.subscribed("$replay/-1h/ship/#", QoS::AtLeastOnce);
    assert_eq!(receive_through(&mut client, 39), all(0..40));
}
