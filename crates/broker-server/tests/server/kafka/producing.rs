//! What reaches Kafka, through outages and refusals.

use std::collections::HashSet;
use std::fs;

use mqtt_codec::Property;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{Headers, OwnedMessage};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value;

use super::{dispatcher, gateway};
use crate::fleet::{
    Load, SHIPS, drained, failing_with, message, publish, publish_all, status_when,
};
use crate::http::Server;
use crate::process::{Folder, PATIENCE};
use crate::secure::authority::Authority;

const TOPIC: &str = "readings";
const PARTITIONS: i32 = 3;

struct Kafka(MockCluster<'static, DefaultProducerContext>);

impl Kafka {
    fn start(servers: i32) -> Self {
        let cluster = MockCluster::new(servers).unwrap();
        cluster.create_topic(TOPIC, PARTITIONS, servers).unwrap();
        Self(cluster)
    }

    fn settings(&self, keys: &str) -> String {
        dispatcher(&format!("kafka://{}/{TOPIC}", self.0.bootstrap_servers()), keys)
    }

    /// In order within each partition.
    fn records(&self) -> Vec<OwnedMessage> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.0.bootstrap_servers()).set("group.id", "test");
        config.set("enable.auto.commit", "false").set("fetch.wait.max.ms", "10");
        let (consumer, mut partitions): (BaseConsumer, _) =
            (config.create().unwrap(), TopicPartitionList::new());
        let mut count = 0;
        for partition in 0..PARTITIONS {
            count += consumer.fetch_watermarks(TOPIC, partition, PATIENCE).unwrap().1;
            partitions.add_partition_offset(TOPIC, partition, Offset::Offset(0)).unwrap();
        }
        consumer.assign(&partitions).unwrap();
        (0..count).map(|_| consumer.poll(PATIENCE).unwrap().unwrap().detach()).collect()
    }

    fn numbers(&self) -> Vec<u64> {
        let number = |record: &OwnedMessage| {
            serde_json::from_slice::<Value>(record.payload().unwrap()).unwrap()["n"].as_u64()
        };
        self.records().iter().map(|record| number(record).unwrap()).collect()
    }
}

#[test]
#[ignore = "starts a Kafka cluster"]
fn a_record_has_the_topic_as_its_key_and_the_properties_as_headers() {
    let (kafka, folder) = (Kafka::start(1), Folder::new());
    let mut server = Server::start(&folder, &kafka.settings(""));
    let properties = [
        Property::ContentType("image/png"),
        Property::CorrelationData(b"id"),
        Property::UserProperty("a", "1"),
        Property::UserProperty("a", "2"),
        Property::UserProperty("holdfast-user", "forged"),
    ];
    publish_all(server.mqtt, [message("ship/1", b"\xff\0").with(properties)]);
    drained(&mut server);
    let [record] = &kafka.records()[..] else { panic!("there is not one record") };
    assert_eq!([record.key().unwrap(), record.payload().unwrap()], [&b"ship/1"[..], b"\xff\0"]);
    let headers = Vec::from_iter(record.headers().unwrap().iter().map(|header| {
        format!("{}={}", header.key, String::from_utf8_lossy(header.value.unwrap()))
    }));
    assert_eq!(headers[..4], ["content-type=image/png", "mqtt-correlation-data=id", "a=1", "a=2"]);
    assert!(headers[4].starts_with("holdfast-offset="), "{headers:?}");
    assert!(!headers.concat().contains("forged"), "{headers:?}");

    server.process.stop();
    let mut server = Server::start(&folder, &kafka.settings("transform = '.payload[]'"));
    publish_all(server.mqtt, [message("ship/1", r#"["text", {"a": 1}]"#)]);
    drained(&mut server);
    let records = kafka.records();
    let values = Vec::from_iter(records[1..].iter().map(|record| record.payload().unwrap()));
    assert_eq!(values, [&b"text"[..], br#"{"a":1}"#]);
}

#[test]
#[ignore = "starts a Kafka cluster"]
fn outages_and_kills_under_load_lose_nothing_and_keep_each_topics_order() {
    let (kafka, folder) = (Kafka::start(3), Folder::new());
    let (settings, mut acknowledged) = (kafka.settings("timeout = '2s'"), Vec::new());
    for round in 0..4 {
        let mut server = Server::start(&folder, &settings);
        let load = Load::start(server.mqtt, round << 20);
        let wait_for_records = |server: &mut Server| {
            let before = status_when(server, |_| true)["acknowledged"].as_u64();
            status_when(server, |status| status["acknowledged"].as_u64() > before);
        };
        wait_for_records(&mut server);
        if round == 1 {
            kafka.0.broker_down(1).unwrap();
            (0..PARTITIONS).for_each(|at| kafka.0.partition_leader(TOPIC, at, Some(2)).unwrap());
        } else if round == 2 {
            (2..=3).for_each(|id| kafka.0.broker_down(id).unwrap());
            failing_with(&mut server, "cannot produce to Kafka");
            (1..=3).for_each(|id| kafka.0.broker_up(id).unwrap());
        }
        load.run_on();
        wait_for_records(&mut server);
        server.kill();
        acknowledged.extend(load.stop());
    }
    assert_eq!(drained(&mut Server::start(&folder, &settings))["dead_letters"], 0);
    let (mut seen, mut numbers) = (HashSet::new(), kafka.numbers());
    numbers.retain(|number| seen.insert(*number));
    assert_eq!(acknowledged.iter().find(|number| !seen.contains(number)), None);
    for ship in 0..SHIPS {
        assert!(numbers.iter().filter(|number| *number % SHIPS == ship).is_sorted(), "{ship}");
    }
}

#[test]
#[ignore = "starts a Kafka cluster"]
fn a_record_that_is_too_large_is_a_dead_letter_and_a_lack_of_rights_is_waited_for() {
    let (kafka, folder) = (Kafka::start(1), Folder::new());
    let mut server =
        Server::start(&folder, &kafka.settings("max_record_bytes = '2KiB'\nattempts = 1"));
    let fail = |error| kafka.0.request_errors(RDKafkaApiKey::Produce, &[error]);
    publish_all(server.mqtt, [message("ship/0", [0; 2048])]);
    publish(server.mqtt, 0..1);
    drained(&mut server);
    fail(RDKafkaRespErr::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE);
    publish(server.mqtt, 1..2);
    drained(&mut server);
    fail(RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED);
    publish(server.mqtt, 2..3);
    failing_with(&mut server, "authorization failed");
    drained(&mut server);

    assert_eq!(HashSet::<u64>::from_iter(kafka.numbers()), HashSet::from([0, 2]));
    let letters = Vec::from_iter(server.http.letters().iter().map(Value::to_string));
    assert_eq!(letters.len(), 2);
    assert!(letters[0].contains("max_record_bytes is 2048"), "{letters:?}");
    assert!(letters[1].contains("too large"), "{letters:?}");
}

#[test]
#[ignore = "starts a Kafka cluster"]
fn it_verifies_the_server_and_logs_in_by_each_mechanism() {
    let (kafka, folder, authority) = (Kafka::start(1), Folder::new(), Authority::new("fleet"));
    let address = kafka.0.bootstrap_servers().parse().unwrap();
    let address = gateway::start(address, &authority.issue("server"));
    folder.write("ca.pem", authority.pem());
    folder.write("other.pem", Authority::new("other").pem());
    folder.write("right", gateway::PASSWORD);
    folder.write("wrong", format!("not {}", gateway::PASSWORD));
    let url = format!("kafkas://{}@{address}/{TOPIC}", gateway::USER);
    for (number, (sasl, ca, password, cause)) in (0..).zip([
        ("plain", "ca.pem", "right", None),
        ("scram-sha-256", "ca.pem", "right", None),
        ("scram-sha-512", "ca.pem", "right", None),
        ("scram-sha-512", "ca.pem", "wrong", Some("wrong login")),
        ("plain", "other.pem", "right", Some("certificate verify failed")),
    ]) {
        let keys =
            format!("sasl = '{sasl}'\nca = '{ca}'\npassword_file = '{password}'\ntimeout = '2s'");
        let mut server = Server::start(&folder, &dispatcher(&url, &keys));
        publish(server.mqtt, number..number + 1);
        match cause {
            Some(cause) => _ = failing_with(&mut server, cause),
            None => _ = drained(&mut server),
        }
        assert!(!server.process.stop().stderr.contains(gateway::PASSWORD));
        fs::remove_dir_all(folder.path("data")).unwrap();
    }
    assert_eq!(HashSet::<u64>::from_iter(kafka.numbers()), HashSet::from([0, 1, 2]));
}

#[test]
#[ignore = "starts a Kafka cluster"]
fn many_outputs_cannot_multiply_a_messages_properties_without_bound() {
    let (kafka, folder) = (Kafka::start(1), Folder::new());
    let mut server = Server::start(&folder, &kafka.settings("transform = 'range(.payload)'"));
    let long = "x".repeat(45_000);
    let split =
        |outputs: &str| message("ship/1", outputs).with([Property::UserProperty("a", &long)]);
    publish_all(server.mqtt, [split("1000"), split("100")]);
    assert_eq!(drained(&mut server)["dead_letters"], 1);
    assert!(server.http.letters()[0].to_string().contains("over 16 MiB"));
    assert_eq!(kafka.records().len(), 100);
}
