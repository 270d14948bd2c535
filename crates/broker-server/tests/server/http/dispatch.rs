//! What a consumer is sent, and what each kind of reply leads to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use rustls::ServerConfig;
use serde_json::json;

use super::client::envelope;
use super::consumer::{ACK, ClosedPort, Consumer, NACK, Request};
use super::{PORTS, Server, orders};
use crate::packets;
use crate::process::{Folder, Process};

#[test]
fn messages_go_in_order_over_one_connection_each_with_a_key_of_its_own() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, ""));
    for topic in ["order.new", "order.new.eu", "news"].repeat(20) {
        server.http.post(topic, 7);
    }
    let (mut keys, mut connections) = (BTreeSet::new(), BTreeSet::new());
    for _ in 0..20 {
        let request = consumer.next();
        assert_eq!(request.first_line, "POST /messages HTTP/1.1");
        assert_eq!(request.body, envelope("order.new", 7));
        connections.insert(request.connection);
        keys.insert(request.ack());
    }
    assert_eq!((keys.len(), connections.len()), (20, 1));
    assert_eq!(server.http.status_at("acknowledged", 20)["topics"], 1);
}

#[test]
fn an_mqtt_payload_goes_as_json_or_a_string_or_marked_base64() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let server = Server::start(&folder, &orders(&consumer.url, "filters = ['plant/+/alarm']"));
    let mut device = packets::Client::connect(server.mqtt, "device");
    device.send(&packets::publish("plant/7/noise", b"1"));
    for (payload, content) in [
        (&b"{\"b\": 1.0,\"a\":2}"[..], r#"{"b": 1.0,"a":2}"#),
        (b"too \"hot\"\n", r#""too \"hot\"\n""#),
        (b"1,\"topic\":2", r#""1,\"topic\":2""#),
        (b"", r#""""#),
        (b"\xff\x00\x01\x02", r#""/wABAg==","encoding":"base64""#),
    ] {
        device.send(&packets::publish("plant/7/alarm", payload));
        let request = consumer.next();
        assert_eq!(request.body, envelope("plant/7/alarm", content));
        request.ack();
    }
}

#[test]
fn every_reply_but_ack_and_nack_is_retried_under_the_same_key() {
    let (folder, consumer, elsewhere) = (Folder::new(), Consumer::start(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, "attempts = 1"));
    let redirect = format!("307 Temporary Redirect\r\nLocation: {}/messages", elsewhere.url);
    let padded = format!("{ACK}{}", " ".repeat(64 << 10));
    let failures: [(&dyn Fn(Request) -> String, &str); 8] = [
        (&|request| request.answer("503 Service Unavailable", ACK), "answered 503"),
        (&|request| request.answer("401 Unauthorized", NACK), "answered 401"),
        (&|request| request.answer(&redirect, ACK), "redirects are not followed"),
        (&|request| request.answer("200 OK", "thanks"), "needs ack = \"status\""),
        (&|request| request.answer("200 OK", r#"{"acknowledgement":"?"}"#), "no acknowledgement"),
        (&|request| request.answer("200 OK", &padded), "64 KiB at most"),
        (&|request| request.write("220 mail.example\r\n".into()), "no reply: invalid HTTP"),
        (&|request| request.key(), "no reply: connection closed"),
    ];
    // A topic for each, so that their delays run side by side.
    (0..8).for_each(|index| server.http.post(&format!("order.{index}"), index));
    let mut first: BTreeMap<_, _> =
        (0..8).map(|_| consumer.next()).map(|request| (request.content(), request)).collect();
    let mut keys = BTreeMap::new();
    for (index, (fail, cause)) in (0..).zip(failures) {
        keys.insert(index, fail(first.remove(&index).unwrap()));
        let status = server.http.status_at("failures", index + 1);
        assert!(status["last_failure"].as_str().unwrap().contains(cause), "{status}");
    }

    let again = (0..8).map(|_| consumer.next()).map(|request| (request.content(), request.ack()));
    assert_eq!(BTreeMap::from_iter(again), keys);
    assert_eq!(server.http.status_at("acknowledged", 8)["dead_letters"], 0);
    assert!(elsewhere.is_unused());
}

#[test]
fn a_consumer_that_refuses_connections_gets_everything_once_it_is_up() {
    let (folder, port) = (Folder::new(), ClosedPort::new());
    let mut server = Server::start(&folder, &orders(&port.url(), ""));
    (0..5).for_each(|number| server.http.post("order.new", number));
    server.process.stderr.wait_for("Connection refused");
    assert_eq!(server.http.status_at("failures", 1)["topics_failing"], 1);

    let consumer = port.open(None);
    (0..5).for_each(|number| drop(consumer.expect(number).ack()));
}

#[test]
fn a_hang_before_or_within_the_reply_times_out_and_is_retried() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, "timeout = '300ms'"));
    server.http.post("order.new", 1);
    let silent = consumer.expect(1);
    let key = consumer.expect(1).write("HTTP/1.1 200 OK\r\nContent-Length: 25\r\n\r\n{".into());
    assert_eq!(key, silent.key());
    assert_eq!(server.http.status_at("failures", 2)["last_failure"], "no whole reply in 300ms");
    assert_eq!(consumer.expect(1).ack(), key);
}

#[test]
fn a_stuck_topic_holds_up_no_other_and_concurrency_bounds_them() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, "concurrency = 2"));
    server.http.post("order.stuck", 100);
    let stuck = consumer.expect(100);
    server.http.post("order.stuck", 101);
    (0..10).for_each(|number| server.http.post(&format!("order.{number}"), number));
    for number in 0..10 {
        let request = consumer.expect(number);
        assert_eq!(server.http.status_at("acknowledged", number)["topics_behind"], 11 - number);
        assert!(consumer.is_unused());
        request.ack();
    }
    stuck.ack();
    consumer.expect(101);
}

#[test]
fn a_plain_webhook_answers_by_its_status() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, "ack = 'status'\nattempts = 1"));
    let statuses = [200, 202, 400, 422, 302, 401, 403, 404, 405, 407, 408, 410, 429, 500];
    statuses.iter().for_each(|status| server.http.post(&format!("order.{status}"), status));
    for request in statuses.map(|_| consumer.next()) {
        let status = format!("{} Whatever", request.content());
        request.answer(&status, &NACK.repeat(10_000));
    }

    let retried = BTreeSet::from_iter((0..10).map(|_| consumer.next()).map(|request| {
        let content = request.content();
        request.answer("204 No Content", "");
        content
    }));
    assert!(retried.iter().eq(&statuses[4..]), "{retried:?}");
    server.http.status_at("dead_letters", 2);
    assert_eq!(server.http.status_at("acknowledged", 12)["acknowledged"], 12);
    let causes = server.http.letters().into_iter().map(|letter| letter["cause"].to_string());
    let expected = ["400 Bad Request", "422 Unprocessable Entity"];
    let expected = expected.map(|status| format!("\"the consumer answered {status}\""));
    assert_eq!(BTreeSet::from_iter(causes), expected.into());
}

#[test]
fn a_message_that_gets_400_413_or_422_becomes_a_dead_letter_and_its_topic_flows_on() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, ""));
    for status in ["400 Bad Request", "413 Content Too Large", "422 Unprocessable Content"] {
        server.http.post("order.new", "null");
        server.http.post("order.new", 1);
        (0..3).for_each(|_| drop(consumer.next().answer(status, "<p>No content</p>")));
        consumer.expect(1).ack();
    }
    let status = server.http.status_at("acknowledged", 3);
    assert_eq!((&status["dead_letters"], &status["failures"]), (&json!(3), &json!(0)));
}

#[test]
fn retry_after_holds_back_every_topic_whether_it_is_seconds_or_a_date() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, "ack = 'status'"));
    let date = "Retry-After: Thu, 01 Jan 1970 00:00:02 GMT\r\nDate: Thu, 01 Jan 1970 00:00:00 GMT";
    for (round, header) in (1..).zip(["Retry-After: 2", date]) {
        server.http.post("order.a", 1);
        let (request, asked_at) = (consumer.expect(1), Instant::now());
        request.answer(&format!("429 Too Many Requests\r\n{header}"), "");
        server.http.status_at("failures", round);
        server.http.post("order.b", 2);
        for _ in 0..2 {
            let request = consumer.next();
            // The core's clock counts whole milliseconds.
            assert!(asked_at.elapsed() >= Duration::from_millis(1990), "{header}");
            request.answer("200 OK", "");
        }
        server.http.status_at("acknowledged", 2 * round);
    }
}

#[test]
fn large_messages_wait_on_disk_for_their_share_of_memory_and_hold_up_no_other() {
    let (folder, hanging, sound) = (Folder::new(), Consumer::start(), Consumer::start());
    let files = orders(&sound.url, "").replace("orders", "second").replace("order.*", "file.*");
    let limit = "[mqtt]\nmax_total_pending_bytes = '8MiB'\n";
    let mut server = Server::start(&folder, &format!("{limit}{}{files}", orders(&hanging.url, "")));
    let text = |bytes| format!("\"{}\"", "x".repeat(bytes));

    // A dispatcher's share is 1 MiB, and each of these takes 400 kB: its record, and its request.
    (0..12).for_each(|number| server.http.post(&format!("order.{number}"), text(200_000)));
    let mut held = vec![hanging.next(), hanging.next()];
    server.http.post("order.small", 1);
    hanging.expect(1).ack();
    server.http.post("file.a", text(200_000));
    sound.next().ack();
    let mut topics = BTreeSet::from_iter(held.iter().map(Request::topic));
    for _ in 2..12 {
        assert!(hanging.is_unused());
        held.remove(0).ack();
        held.push(hanging.next());
        topics.insert(held[1].topic());
    }
    assert_eq!(topics.len(), 12);

    server.http.post("file.larger-than-all-the-room", text(3 << 20));
    held.into_iter().map(Request::ack).for_each(drop);
    for _ in 0..3 {
        let request = sound.next();
        assert!(request.body.len() > 3 << 20);
        request.nack();
    }
    server.http.post("file.after-the-dead-letter", text(200_000));
    assert_eq!(sound.next().topic(), "file.after-the-dead-letter");
}

#[test]
fn secrets_reach_the_consumer_and_nowhere_else_and_no_proxy_is_used() {
    let (folder, consumer, proxy) = (Folder::new(), Consumer::start(), Consumer::start());
    let url = consumer.url.replace("//", "//me:s3cret%40@") + "/hook/s3cret?key=s3cret";
    folder.write("broker.toml", orders(&url, "attempts = 1\nheaders = { X-Key = 's3cret' }"));
    let mut command = folder.command(&format!("--config broker.toml {PORTS}"));
    command.envs(["http_proxy", "HTTP_PROXY", "all_proxy"].map(|name| (name, &proxy.url)));
    command.env_remove("no_proxy").env_remove("NO_PROXY").env("RUST_LOG", "trace");
    let mut server = Server::of(Process::spawn(&mut command));

    server.http.post("order.new", 1);
    let request = consumer.next();
    assert_eq!(request.first_line, "POST /hook/s3cret?key=s3cret HTTP/1.1");
    assert_eq!(request.headers["host"], consumer.url["http://".len()..]);
    assert_eq!(request.headers["authorization"], "Basic bWU6czNjcmV0QA==");
    assert_eq!(request.headers["x-key"], "s3cret");
    request.answer("404 s3cret", "there is no /hook/s3cret");
    consumer.next().nack();

    let api = format!("{} {:?}", server.http.status_at("dead_letters", 1), server.http.letters());
    let (log, check) =
        (server.process.stop(), folder.run("check --config broker.toml").succeeded());
    for text in [api, log.stderr, check.stdout, check.stderr] {
        assert!(!text.contains("s3cret") && !text.contains("bWU6"), "{text}");
    }
    assert!(proxy.is_unused());
}

#[test]
fn an_https_consumer_is_sent_nothing_until_its_certificate_is_trusted() {
    let issue = || rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let (own, other, folder) = (issue(), issue(), Folder::new());
    folder.write("own.pem", format!("\u{feff}{}", own.cert.pem().replace('\n', "\r\n")));
    folder.write("other.pem", other.cert.pem());
    let key = own.signing_key.serialize_der().try_into().unwrap();
    #[allow(deprecated, reason = "ring is the only provider")]
    let tls = ServerConfig::builder().with_no_client_auth();
    let tls = tls.with_single_cert(vec![own.cert.der().clone()], key).unwrap();
    let consumer = ClosedPort::new().open(Some(Arc::new(tls)));

    let mut server = Server::start(&folder, &orders(&consumer.url, "ca = 'other.pem'"));
    (0..2).for_each(|number| server.http.post("order.new", number));
    server.process.stderr.wait_for("invalid peer certificate");
    server.process.stop();
    assert!(consumer.is_unused());

    let server = Server::start(&folder, &orders(&consumer.url, "ca = 'own.pem'"));
    let first = consumer.expect(0);
    let connection = first.connection;
    first.ack();
    assert_eq!(consumer.expect(1).connection, connection);
    server.kill();

    // The system's authorities still count beside the file's.
    folder.write("broker.toml", orders(&consumer.url, "ca = 'other.pem'"));
    folder.write("system.pem", own.cert.pem());
    let mut command = folder.command(&format!("--config broker.toml {PORTS}"));
    let _server = Server::of(Process::spawn(command.env("SSL_CERT_FILE", "system.pem")));
    consumer.next();
}

#[test]
fn a_clean_stop_lets_a_dispatch_finish_and_does_not_wait_out_one_that_hangs() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let configuration = orders(&consumer.url, "timeout = '1h'");
    let mut server = Server::start(&folder, &configuration);
    server.http.post("order.a", 1);
    let finishing = consumer.expect(1);
    server.http.post("order.b", 2);
    let hanging = consumer.expect(2);
    server.process.signal(Signal::TERM);
    assert!(server.http.reply().is_err(), "an idle connection closes when the stop begins");
    finishing.ack();
    server.process.finish().succeeded();

    let mut server = Server::start(&folder, &configuration);
    assert_eq!(consumer.expect(2).ack(), hanging.key());
    server.http.post("order.a", 3);
    consumer.expect(3);
}

#[test]
fn a_dispatcher_that_leaves_the_configuration_keeps_its_place_until_it_is_dropped() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let configured = orders(&consumer.url, "start = 'latest'");
    Server::start(&folder, &configured).kill();

    let mut server = Server::start(&folder, "");
    server.http.post("order.new", 1);
    let log = server.process.stop().stderr;
    assert!(log.contains("not in the configuration"), "{log}");
    assert!(log.contains("admin dispatchers drop orders"), "{log}");

    let server = Server::start(&folder, &configured);
    let _unanswered = consumer.expect(1);
    server.kill();

    let server = Server::start(&folder, &configured.replace("order.*", "news.*"));
    assert!(server.process.stop().stderr.contains("topics that it no longer matches"));

    let mut server = Server::start(&folder, "");
    let dropped = server.http.api("DELETE", "dispatchers/orders").ok();
    assert_eq!(dropped, json!({ "dropped": 1, "running": false }));
    server.kill();

    let mut server = Server::start(&folder, "");
    server.http.api("DELETE", "dispatchers/orders").refused(404, "no dispatcher \"orders\"");
    assert!(!server.process.stop().stderr.contains("dispatcher"));
}
