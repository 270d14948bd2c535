//! Publishing through the API.

use mqtt_codec::{QoS, Version};
use serde_json::json;

use super::texts;
use crate::http::consumer::Consumer;
use crate::http::{Server, orders};
use crate::mqtt::Login;
use crate::process::Folder;

#[test]
fn a_published_message_is_retained_at_its_qos_through_a_kill() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    for qos in 0..3 {
        let topic = format!("valve/{qos}");
        let message = json!({
            "topic": topic, "payload": "/wA=", "encoding": "base64", "qos": qos, "retain": true,
        });
        assert_eq!(server.http.change("publish", &message).ok(), json!({ "published": 1 }));
    }
    server.kill();
    let mut server = Server::start(&folder, "");
    let kept = server.http.list("retained?");
    assert_eq!(texts(&kept, "preview"), ["/wA="; 3]);
    assert_eq!(Vec::from_iter(kept.iter().map(|message| message["qos"].clone())), [0, 1, 2]);
}

#[test]
fn a_published_message_reaches_subscribers_and_dispatchers_and_is_counted() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, ""));
    let subscriber = Login::clean(Version::V5, "panel").open(server.mqtt);
    let mut subscriber = subscriber.subscribed("order.new", QoS::AtLeastOnce);
    server.http.change("publish", &json!({ "topic": "order.new", "payload": "7" })).ok();
    assert_eq!(subscriber.receive().payload, b"7");
    consumer.expect(7).ack();
    server.http.status_at("acknowledged", 1);
    let stats = server.http.api("GET", "stats").ok();
    let counts = ["publishes_received", "publishes_sent", "messages_dispatched"];
    assert_eq!(counts.map(|name| stats[name].clone()), [1, 1, 1]);
}

#[test]
fn a_message_that_cannot_be_published_is_refused_with_its_cause() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "mqtt.max_packet_bytes = 2000");
    for (topic, more, status, cause) in [
        ("a/#", json!({}), 400, "wildcards"),
        ("$SYS/events/connected/a", json!({}), 400, "the broker's own"),
        ("a\u{7}", json!({}), 400, "cannot use the topic"),
        ("a", json!({ "qos": 3 }), 400, "0, 1 or 2"),
        ("a", json!({ "encoding": "base64" }), 400, "not base64"),
        ("a", json!({ "payload": "x".repeat(2000) }), 413, "max_packet_bytes"),
    ] {
        let mut message = json!({ "topic": topic, "payload": "!", "retain": true });
        message.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        server.http.change("publish", &message).refused(status, cause);
    }
    assert!(server.http.list("retained?").is_empty());
}
