//! Dispatchers into librdkafka's mock cluster, which speaks Kafka's protocol on loopback:
//! `cargo test --features kafka --test server -- --ignored kafka::`.

#[cfg(feature = "kafka")]
mod gateway;
#[cfg(feature = "kafka")]
mod producing;

use crate::process::Folder;

fn dispatcher(url: &str, keys: &str) -> String {
    format!("[[dispatcher]]\nname = 'fleet'\nurl = '{url}'\nfilters = ['ship/#']\n{keys}\n")
}

#[test]
fn check_says_whether_the_build_has_kafka() {
    let settings = dispatcher("kafkas://me:s3cret@127.0.0.1:1/readings", "sasl = 'scram-sha-512'");
    let ended = Folder::with("broker.toml", settings).run("check --config broker.toml");
    assert!(!format!("{ended:?}").contains("s3cret"), "{ended:?}");
    match cfg!(feature = "kafka") {
        true => assert!(ended.succeeded().stdout.contains("sasl = \"scram-sha-512\"")),
        false => _ = ended.failed_with(&["this build has no Kafka", "--features kafka"]),
    }
}
