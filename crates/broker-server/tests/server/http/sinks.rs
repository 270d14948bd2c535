//! Transforms and batches on their way to a webhook, back into MQTT, and to a program's own sink.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::mpsc;

use broker_server::sink::{Batch, Sink, SinkError};
use broker_server::{Dispatcher, MemoryPersistence};
use serde_json::{Value, json};

use super::consumer::{Consumer, Request};
use super::{Server, contents, orders};
use crate::process::{Folder, PATIENCE};
use crate::{embedded, packets};

fn accept(request: Request) -> String {
    let body = request.body.clone();
    request.answer("204 No Content", "");
    body
}

/// Posts the numbers before the dispatcher exists, so that they all wait for its first batch.
fn with_backlog(folder: &Folder, contents: &[&str], configuration: &str) -> Server {
    let mut server = Server::start(folder, "");
    contents.iter().for_each(|content| server.http.post("order.new", content));
    server.kill();
    Server::start(folder, configuration)
}

#[test]
fn a_chat_webhook_gets_a_request_for_each_output() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let keys = r#"filters = ['alarm/#']
        transform = '{text: "\(.client_id) on \(.topic): \(.payload[])", at: (.time | type)}'"#;
    let server = Server::start(&folder, &orders(&consumer.url, keys));
    let mut device = packets::Client::connect(server.mqtt, "pump");
    device.send(&packets::publish("alarm/1", b"[]"));
    device.send(&packets::publish("alarm/1", br#"["hot","dry"]"#));
    let mut keys = BTreeSet::new();
    for word in ["hot", "dry"] {
        let request = consumer.next();
        assert_eq!(request.first_line, "POST / HTTP/1.1");
        assert!(!request.headers.contains_key("mmmq-consumer-id") && keys.insert(request.key()));
        assert_eq!(
            accept(request),
            format!(r#"{{"text":"pump on alarm/1: {word}","at":"string"}}"#)
        );
    }
}

#[test]
fn a_split_message_is_retried_from_the_output_that_failed() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let configuration = orders(&consumer.url, "transform = '.payload[]'");
    let _server = with_backlog(&folder, &["[1,2,3]", "[4,5]"], &configuration);
    assert_eq!(accept(consumer.next()), "1");
    consumer.next().answer("500 Oops", "");
    for body in ["2", "3", "4", "5"] {
        assert_eq!(accept(consumer.next()), body);
    }
}

#[test]
fn a_transform_sees_a_message_exactly_as_a_batch_without_one_sends_it() {
    let (folder, plain, identity) = (Folder::new(), Consumer::start(), Consumer::start());
    let keys = "filters = ['a']\nbatch = 1\n";
    let second =
        orders(&identity.url, &format!("{keys}transform = '.'")).replace("'orders'", "'b'");
    let server = Server::start(&folder, &(orders(&plain.url, keys) + &second));
    let mut device = packets::Client::connect(server.mqtt, "device");
    for payload in [&br#"{"a":[1.50,"x"]}"#[..], b"NaN", b"", b"\xff\x00"] {
        device.send(&packets::publish("a", payload));
        assert_eq!(accept(identity.next()), accept(plain.next()));
    }
}

#[test]
fn a_batch_goes_as_an_array_and_its_one_bad_message_is_set_aside() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let configuration = orders(&consumer.url, "batch = 100\ntransform = '.payload'");
    let mut server = with_backlog(&folder, &["1", "2", "3", "4", "5", "6"], &configuration);
    let mut taken = Vec::new();
    while taken.len() < 5 {
        let request = consumer.next();
        let sent: Vec<u64> = serde_json::from_str(&request.body).unwrap();
        if sent.contains(&4) {
            request.answer("400 Bad Request", "");
        } else {
            taken.extend(sent);
            accept(request);
        }
    }
    assert_eq!(taken, [1, 2, 3, 5, 6]);
    assert_eq!(contents(&server.http.letters()), [4]);
}

#[test]
fn lines_are_unquoted_and_a_message_that_cannot_make_one_is_a_dead_letter_with_the_cause() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let keys = r#"batch = 100
        format = 'lines'
        transform = '.payload | if . == 0 then def f: f; f else .[] end'"#;
    let posts = [r#"["a \"b\"",{"c":1}]"#, "7", "0", r#"["two\nlines"]"#, "[2.50]"];
    let mut server = with_backlog(&folder, &posts, &orders(&consumer.url, keys));
    let mut body = String::new();
    while !body.ends_with("2.50\n") {
        let request = consumer.next();
        assert_eq!(request.headers["content-type"], "text/plain; charset=utf-8");
        body += &accept(request);
    }
    assert_eq!(body, "a \"b\"\n{\"c\":1}\n2.50\n");
    let letters = server.http.letters();
    assert_eq!(letters.len(), 3);
    for (letter, cause) in letters.iter().zip(["cannot use 7", "more than 1 s", "line break"]) {
        assert!(letter["cause"].as_str().unwrap().contains(cause), "{letter}");
    }
    let status = server.http.status_at("acknowledged", 2);
    assert!(status["state"] == "idle" && status["last_failure_at"].is_string(), "{status}");
    let metrics = server.http.request("GET /metrics", "", "").body;
    assert!(metrics.contains(r#"dispatcher_info{dispatcher="orders",state="idle""#), "{metrics}");
    assert!(metrics.contains(r#"last_failure="dead letter""#), "{metrics}");
}

#[test]
fn a_payload_cannot_add_a_line_without_batches_either() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let keys = "format = 'lines'\ntransform = '.payload[]'";
    let posts = [r#"["never","two\nlines"]"#, r#"["sound"]"#];
    let mut server = with_backlog(&folder, &posts, &orders(&consumer.url, keys));
    assert_eq!(accept(consumer.next()), "sound\n");
    assert!(server.http.letters()[0]["cause"].as_str().unwrap().contains("line break"));
}

#[test]
fn more_topics_hang_than_there_are_places_and_a_sound_one_still_goes() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server =
        Server::start(&folder, &orders(&consumer.url, "concurrency = 4\ntimeout = '1h'"));
    (0..40).for_each(|number| server.http.post(&format!("order.{number}"), number));
    server.http.post("order.sound", 100);
    let mut hanging = Vec::new();
    while hanging.last().map(Request::content) != Some(100) {
        hanging.push(consumer.next());
    }
    assert!(hanging.len() < 20, "it waited for {} others", hanging.len());
}

fn local(name: &str, filter: &str, transform: &str) -> String {
    format!(
        "[[dispatcher]]\nname = '{name}'\nurl = 'local:'\nfilters = ['{filter}']\ntransform = '{transform}'\n"
    )
}

#[test]
fn outputs_are_published_here_and_a_loop_is_cut() {
    let folder = Folder::new();
    let shrink = local("a", "ship/#", r#".payload[] | {topic: "ship/\(.to)", payload: .v}"#);
    let mut server = Server::start(&folder, &shrink);
    let mut watcher = packets::Client::connect(server.mqtt, "watcher");
    watcher.exchange(&packets::subscribe("ship/small"), packets::SUBACK);
    server.http.post("ship/raw", r##"[{"to":"small","v":"never"},{"to":"#","v":1}]"##);
    server.http.post("ship/raw", r#"[{"to":"small","v":"text"},{"to":"small","v":{"n":1.50}}]"#);
    watcher.expect(&packets::publish("ship/small", b"text"));
    watcher.expect(&packets::publish("ship/small", br#"{"n":1.50}"#));
    let status = server.http.status_at("loops_cut", 2);
    assert_eq!((&status["acknowledged"], &status["dead_letters"]), (&json!(1), &json!(1)));
}

#[test]
fn an_output_past_max_packet_bytes_is_a_dead_letter() {
    let folder = Folder::new();
    let grow = local("a", "raw", r#"{topic: "grown", payload: ("x" * .payload)}"#);
    let mut server = Server::start(&folder, &format!("mqtt.max_packet_bytes = 2000\n{grow}"));
    server.http.post("raw", 1992);
    server.http.post("raw", 1991);
    assert_eq!(server.http.status_at("acknowledged", 1)["dead_letters"], 1);
}

#[test]
fn kills_lose_nothing_that_passes_through_a_local_dispatcher() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let configuration = local("a", "raw", r#"{topic: "order.new", payload}"#)
        + &orders(&consumer.url, "batch = 100\ntransform = '.payload'");
    for round in 0..5 {
        let mut server = Server::start(&folder, &configuration);
        (0..10).for_each(|number| server.http.post("raw", round * 10 + number));
        server.kill();
    }
    let (_server, mut seen) = (Server::start(&folder, &configuration), BTreeSet::new());
    while seen.len() < 50 {
        seen.extend(serde_json::from_str::<Vec<u64>>(&accept(consumer.next())).unwrap());
    }
    assert!(seen.into_iter().eq(0..50));
}

#[test]
fn settings_that_do_not_fit_the_destination_are_refused() {
    for (text, fault) in [
        (orders("local:", ""), "it needs a transform"),
        (orders("local:a/b", "transform = '.'"), "the transform chooses each topic"),
        (orders("local:", "transform = '.'\nformat = 'lines'"), "`format` is only for"),
        (orders("http://a", "batch = 0"), "dispatcher.batch"),
    ] {
        Folder::with("broker.toml", text).run("check --config broker.toml").failed_with(&[fault]);
    }
}

#[test]
fn many_bad_messages_are_set_aside_without_sending_the_rest_again_for_each() {
    /// Refuses all but one message. Reports the size of each refused batch, and then `None`.
    struct Picky(mpsc::Sender<Option<usize>>);

    impl Sink for Picky {
        async fn send(&self, batch: &Batch) -> Result<(), SinkError> {
            let item = batch.items.iter().position(|item| item.message.payload != b"1");
            let _ = self.0.send(item.map(|_| batch.items.len()));
            item.map_or(Ok(()), |_| Err(SinkError::Refused { cause: "bad".into(), item }))
        }
    }

    let (broker, (sender, sizes)) = (embedded::start(MemoryPersistence::new()), mpsc::channel());
    for content in ["0"; 100].into_iter().chain(["1"]) {
        broker.post("a", content).unwrap();
    }
    let mut dispatcher = Dispatcher::new("picky", "");
    dispatcher.filters.push("a".into());
    dispatcher.batch = NonZeroUsize::new(200);
    broker.add_sink(&dispatcher, Picky(sender)).unwrap();
    let refused = Vec::from_iter(std::iter::from_fn(|| sizes.recv_timeout(PATIENCE).unwrap()));
    assert_eq!(refused.len(), 100);
    assert!(refused.iter().sum::<usize>() < 600, "{refused:?}");
}

#[test]
fn a_programs_own_sink_gets_batches_and_may_name_a_bad_message() {
    struct Odd(mpsc::Sender<Vec<Value>>);

    impl Sink for Odd {
        async fn send(&self, batch: &Batch) -> Result<(), SinkError> {
            if let Some(index) = batch.items.iter().position(|item| item.message.payload == b"2") {
                return Err(SinkError::Refused { cause: "even".into(), item: Some(index) });
            }
            let outputs = batch.outputs().map(|(_, json)| serde_json::from_str(json).unwrap());
            self.0.send(outputs.collect()).map_err(|gone| SinkError::Unavailable(gone.to_string()))
        }
    }

    let (broker, (sender, batches)) = (embedded::start(MemoryPersistence::new()), mpsc::channel());
    for number in ["1", "2", "3"] {
        broker.post("a", number).unwrap();
    }
    let mut dispatcher = Dispatcher::new("odd", "");
    dispatcher.filters.push("a".into());
    (dispatcher.batch, dispatcher.transform) = (NonZeroUsize::new(10), Some(".payload".into()));
    broker.add_sink(&dispatcher, Odd(sender)).unwrap();
    assert_eq!(batches.recv_timeout(PATIENCE).unwrap(), [1, 3]);
}
