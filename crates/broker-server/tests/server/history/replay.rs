//! Replays to MQTT clients, and what a history outlives.

use mqtt_codec::{Filter, Packet, Property, Subscribe, SubscribeOptions};

use super::*;
use crate::http::{PORTS, wait_until};
use crate::mqtt::{ID, VERSIONS, properties};

#[test]
fn a_persistent_session_resumes_its_replay_after_a_kill_and_joins_the_live_stream() {
    for version in VERSIONS {
        let (folder, filter) = (Folder::new(), "$replay/earliest/ship/#");
        let mut server = Server::start(&folder, SHIPS);
        server.log(0..3000, QoS::AtMostOnce, 0);
        let login = Login::persistent(version, "service");
        let mut client = login.open(server.mqtt).subscribed(filter, QoS::AtLeastOnce);
        assert_eq!(receive_through(&mut client, 999), all(0..1000));

        // The end of a connection records its progress, and the next acknowledgement commits that.
        drop(client);
        wait_until(|| server.http.list("sessions?client_id=service")[0]["connected"] == false);
        server.log(3000..3010, QoS::AtMostOnce, 0);
        let session = &server.http.list("sessions?client_id=service")[0];
        assert_eq!(session["replaying"], true);
        assert_eq!(session["filters"][0]["replay_from"], "earliest");
        assert!(session["filters"][0]["replay_offset"].is_u64(), "{session}");
        let mut client = login.resume(server.mqtt);
        receive_through(&mut client, 1200);
        server.kill();

        let mut server = Server::start(&folder, SHIPS);
        let mut client = login.resume(server.mqtt);
        server.log(3010..3020, QoS::AtMostOnce, 0);
        let rest = receive_through(&mut client, 3019);
        assert!((500..=1201).contains(&rest[0]), "it went on from {}", rest[0]);
        assert_eq!(rest, all(rest[0]..3020));

        let mut client = client.subscribed(filter, QoS::AtLeastOnce);
        server.log(3020..3021, QoS::AtLeastOnce, 0);
        assert_eq!(receive_through(&mut client, 3020), [3020], "subscribing again starts nothing");
        assert_eq!(server.http.list("sessions?client_id=service")[0]["replaying"], false);
    }
}

#[test]
fn mqtt_5_asks_by_a_property_and_is_told_the_time_and_offset_that_a_query_shows() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, SHIPS);
    server.log(0..30, QoS::AtLeastOnce, 0);
    let stored = server.items("messages ship/3");
    let mut client = Login::clean(Version::V5, "service").open(server.mqtt);
    let from = stored[1]["offset"].to_string();
    let asked = properties([Property::UserProperty("replay-from", &from)]);
    let filters = vec![(Filter::new("ship/3").unwrap(), SubscribeOptions::new(QoS::AtLeastOnce))];
    let subscribe = Subscribe { packet_id: ID, properties: asked.as_properties(), filters };
    client.send(&Packet::Subscribe(subscribe));
    client.expect(Event::SubAck);
    for item in &stored[1..] {
        let (message, offset) = (client.receive(), item["offset"].to_string());
        let told = Vec::from_iter(message.properties.as_properties().iter());
        let time = Property::UserProperty("holdfast-time", item["time"].as_str().unwrap());
        assert!(told.contains(&time), "{told:?}");
        assert!(told.contains(&Property::UserProperty("holdfast-offset", &offset)), "{told:?}");
    }
    client.ping();

    let metrics = server.http.request("GET /metrics", "", "").body;
    for series in [
        "holdfast_messages_replayed_total 2\n",
        "holdfast_history_gaps_total 0\n",
        "holdfast_history_messages{history=\"1\",filters=\"ship/#\"} 30\n",
    ] {
        assert!(metrics.contains(series), "{series} in {metrics}");
    }
}

#[test]
fn a_restored_backup_has_the_history_with_its_times_and_offsets() {
    let folder = Folder::new();
    let server = Server::start(&folder, &format!("storage.segment_max_bytes = '64KiB'\n{SHIPS}"));
    server.log(0..2000, QoS::AtMostOnce, 100);
    let before = server.items("messages ship/#");
    server.admin(&folder, &["backup", "copy"]).succeeded();
    server.log(2000..2010, QoS::AtLeastOnce, 0);
    server.kill();

    let restored = Server::of(folder.start(&format!("-c broker.toml --data-dir copy {PORTS}")));
    assert_eq!(before.len(), 2000);
    assert!(restored.items("messages ship/#") == before);
    let client = Login::clean(Version::V3_1_1, "service").open(restored.mqtt);
    let mut client = client.subscribed("$replay/-1h/ship/7", QoS::AtLeastOnce);
    assert_eq!(receive_through(&mut client, 1997), Vec::from_iter((7..2000).step_by(10)));
}

#[test]
fn a_small_store_takes_several_times_its_size_through_a_history_and_refuses_nothing() {
    for qos in [QoS::AtMostOnce, QoS::AtLeastOnce] {
        let folder = Folder::new();
        let mut server = Server::start(&folder, &format!("storage.max_bytes = '8MiB'\n{SHIPS}"));
        server.log(0..10_000, qos, 4096);
        let stats = server.http.api("GET", "stats").ok();
        assert_eq!(stats["refused"]["storage_full"], 0, "{stats}");
        assert!(stats["dropped"].as_object().unwrap().values().all(|count| count == 0), "{stats}");
        assert_eq!(stats["messages_stored"], 10_000);

        assert_eq!(server.numbers("messages ship/# --last 100"), all(9900..10_000));
        let warning = server.ask("messages ship/0 --from -1h --to 0").succeeded().stderr;
        assert!(warning.contains("the history reaches back only to"), "{warning}");
        assert!(server.items("histories")[0]["bytes"].as_u64().unwrap() < 8 << 20);
    }
}
