//! `POST /messages`.

use broker_server::{Broker, HttpSettings, MemoryPersistence, Persistence, Settings};

use super::client::{Client, JSON, envelope};
use super::consumer::Consumer;
use super::{Server, orders, wait_until};
use crate::embedded::{self, receive};
use crate::faulty_store::{Call, Fault, FaultyStore};
use crate::process::Folder;

fn serve(store: impl Persistence) -> (Broker, Client) {
    let broker = embedded::start(store);
    let client = Client::new(broker.listen_http("127.0.0.1:0", &HttpSettings::default()).unwrap());
    (broker, client)
}

#[test]
fn content_reaches_consumers_and_subscribers_byte_for_byte_from_both_paths() {
    let (consumer, (broker, mut client)) = (Consumer::start(), serve(MemoryPersistence::new()));
    super::embedding::dispatch_all(&broker, &consumer);
    let mut subscription = broker.subscribe("#").unwrap();
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let large = format!("\"{}\"", "é".repeat(1 << 20));
    let odd = "{\"z\": 1.50,\n \"a\":123456789012345678901234567890, \"z\":[1e999, -0, \"\\u00e9\\ud800\"]}";
    for (index, content) in [odd, "null", "\"\"", &deep, &large].into_iter().enumerate() {
        let route = ["POST /messages", "POST /mmmq/messages"][index % 2];
        client.request(route, JSON, envelope("주문.new", content)).acknowledged();

        let message = receive(&mut subscription);
        assert!(message.topic == "주문.new" && message.payload == content.as_bytes(), "{index}");
        let request = consumer.next();
        assert!(request.body == envelope("주문.new", content), "{index}");
        request.ack();
    }
}

#[test]
fn a_post_is_taken_however_its_producer_spells_it() {
    let (broker, mut client) = serve(MemoryPersistence::new());
    let mut subscription = broker.subscribe("a.é").unwrap();
    let plain = envelope("a.é", 1);
    for (content_type, body) in [
        ("Application/JSON;charset=UTF-8", plain.clone()),
        ("application/vnd.orders+json", format!("\u{feff}\r\n {plain}\r\n")),
        ("application/json", r#"{"id":7,"content" : 1 ,"topic":{"v":2,"name":"a.\u00e9"}}"#.into()),
    ] {
        let headers = format!("Content-Type: {content_type}\r\n");
        client.request("POST /messages", &headers, body).acknowledged();
        assert_eq!(receive(&mut subscription).payload, b"1");
    }

    let head = "Transfer-Encoding: chunked\r\nExpect: 100-continue";
    client.write(format!("POST /messages HTTP/1.1\r\n{JSON}{head}\r\n\r\n")).unwrap();
    assert_eq!(client.reply().unwrap().status(), 100);
    client
        .write(format!("1\r\n{{\r\n{:x}\r\n{}\r\n0\r\n\r\n", plain.len() - 1, &plain[1..]))
        .unwrap();
    client.reply().unwrap().acknowledged();
}

#[test]
fn a_bad_post_is_refused_with_its_cause_and_stores_nothing() {
    let (broker, mut client) = serve(MemoryPersistence::new());
    for (body, cause) in [
        ("".into(), "not a JSON object"),
        (r#"[{"name":"a"},1]"#.into(), "not a JSON object"),
        (envelope("a", "{1}"), "not valid JSON: key must be a string at line 1 column 34"),
        (envelope("a", 1) + "{}", "trailing characters"),
        (envelope("a", r#"1,"content":2"#), "duplicate field `content`"),
        (r#"{"content":1}"#.into(), "names no topic"),
        (r#"{"topic":"a","content":1}"#.into(), "names no topic"),
        (r#"{"topic":["a"],"content":1}"#.into(), "names no topic"),
        (r#"{"topic":{"name":null},"content":1}"#.into(), "names no topic"),
        (r#"{"topic":{"name":"a"},"contents":1}"#.into(), "has no \"content\""),
        (envelope("", 1), "topic: it is empty"),
        (envelope("a/+", 1), "wildcards"),
        (envelope("#", 1), "wildcards"),
        (envelope("a\\u0000", 1), "null character"),
        (envelope(&"a".repeat(65_536), 1), "longer than 65535"),
        (envelope(&"/".repeat(256), 1), "max_topic_levels"),
    ] {
        client.request("POST /messages", JSON, body).refused(400, cause);
    }
    client.request("POST /messages", JSON, b"{\"content\":\"\xe9\"}").refused(400, "not UTF-8");

    for (route, headers, status, cause) in [
        ("POST /messages", "", 415, "must be application/json"),
        ("POST /messages", "Content-Type: text/plain; a=application/json\r\n", 415, "Content-Type"),
        ("POST /messages", &format!("{JSON}Content-Encoding: gzip\r\n"), 415, "Content-Encoding"),
        ("PUT /messages", JSON, 405, "takes no PUT"),
        ("POST /message", JSON, 404, "go to /messages"),
    ] {
        Client::new(client.address)
            .request(route, headers, envelope("a", 1))
            .refused(status, cause);
    }
    assert_eq!((broker.stats().posts_stored, broker.stats().topic_queues), (0, 0));
}

#[test]
fn a_body_past_the_limit_is_refused_as_soon_as_that_is_known() {
    let mut settings = Settings::default();
    settings.max_packet_bytes = 1000;
    let broker = Broker::start(MemoryPersistence::new(), settings).unwrap();
    let address = broker.listen_http("127.0.0.1:0", &HttpSettings::default()).unwrap();
    let padded = |bytes: usize| envelope("a", 1) + &" ".repeat(bytes - envelope("a", 1).len());
    Client::new(address).request("POST /messages", JSON, padded(1000)).acknowledged();

    for unfinished in [
        "Content-Length: 1001\r\n\r\n".into(),
        "Content-Length: 9000000000000000000\r\nExpect: 100-continue\r\n\r\n".into(),
        format!("Transfer-Encoding: chunked\r\n\r\nffff\r\n{}", padded(1001)),
    ] {
        let mut client = Client::new(address);
        client.write(format!("POST /messages HTTP/1.1\r\n{JSON}{unfinished}")).unwrap();
        client.reply().unwrap().refused(413, "max_packet_bytes, 1000 bytes");
    }
    // More than the sockets hold, from a client that reads only once it has written everything.
    Client::new(address).request("POST /messages", JSON, padded(32 << 20)).refused(413, "larger");
}

#[test]
fn ack_waits_for_the_sync_and_a_failed_one_is_never_acknowledged() {
    for is_mended in [true, false] {
        let store = FaultyStore::default();
        let (broker, mut client) = serve(store.clone());
        store.set(Call::Commit, Fault::Hold);
        client.send("POST /messages", JSON, envelope("a", 1).as_bytes()).unwrap();
        wait_until(|| broker.stats().posts_stored == 1);

        if is_mended {
            store.mend();
            client.reply().unwrap().acknowledged();
        } else {
            store.set(Call::Commit, Fault::Fail);
            assert_eq!(client.reply().unwrap().ok()["acknowledgement"], "NACK");
            assert_eq!(client.try_post("a", 2).unwrap().ok()["acknowledgement"], "NACK");
            assert_eq!(client.request("GET /readyz", "", "").status(), 503);
        }
    }
}

#[test]
fn a_full_store_answers_nack_and_takes_posts_again_once_its_consumer_has_drained_it() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let storage = "[storage]\nmax_bytes = '4MiB'\nsegment_max_bytes = '128KiB'\nretention = '0s'";
    let mut server = Server::start(&folder, &orders(&consumer.url, storage));
    server.http.post("order.bad", format!("[{}]", " ".repeat(400_000)));
    (0..3).for_each(|_| drop(consumer.next().nack()));
    let mut admin = Client::new(server.http.address);
    let mut post = |number: u64| {
        let reply = server.http.try_post("order.new", format!("[{number}{:20000}]", "")).unwrap();
        reply.ok()
    };
    let (stored, refusal) = (0..2000)
        .map(|number| (number, post(number)))
        .find(|(_, reply)| reply["acknowledgement"] != "ACK")
        .expect("the store fills up");
    assert_eq!([&refusal["acknowledgement"], &refusal["reason"]], ["NACK", "storage is full"]);
    wait_until(|| admin.request("GET /readyz", "", "").status() == 503);
    admin.api("POST", "dead-letters/replay?dispatcher=orders").refused(507, "storage is full");

    for number in 0..stored {
        let request = consumer.next();
        assert_eq!(request.json()["content"][0], number);
        request.ack();
    }
    wait_until(|| post(0)["acknowledgement"] == "ACK");
    assert_eq!(admin.letters().len(), 1);
}

#[test]
fn web_pages_never_post_or_administer_and_proxies_post_only_where_allowed() {
    for allow_anonymous in [false, true] {
        let folder = Folder::new();
        let keys =
            format!("[http]\nallow_anonymous = {allow_anonymous}\nhosts = ['broker.example']");
        let server = Server::start(&folder, &keys);
        let request = |route, headers: &str| {
            let headers = format!("{headers}\r\nContent-Type: application/json\r\n");
            Client::new(server.http.address).request(route, &headers, envelope("a", 1))
        };
        for page in [
            "Host: localhost\r\nOrigin: https://site.example",
            "Host: site.example\r\nOrigin: http://site.example",
        ] {
            request("POST /messages", page).refused(403, "another site");
            request("POST /api/v1/dead-letters/1/replay", page).refused(403, "another site");
        }
        assert_eq!(request("POST /messages", "Host: site.example").status(), 403);
        for proxy in ["Host: broker.example", "Host: localhost\r\nX-Forwarded-For: 192.0.2.7"] {
            match request("POST /messages", proxy) {
                reply if allow_anonymous => reply.acknowledged(),
                reply => reply.refused(403, "allow_anonymous = true"),
            }
            request("GET /api/v1/dead-letters", proxy).refused(403, "loopback alone");
        }
    }
}
