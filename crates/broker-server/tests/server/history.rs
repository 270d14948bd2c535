//! Histories in the real process: replays, queries, exports, and changes to a backlog.

mod backlogs;
mod export;
mod library;
mod queries;
mod replay;
mod settings;

use std::io::Read;
use std::ops::Range;

use mqtt_codec::{QoS, Version};
use rustix::process::Signal;
use serde_json::Value;

use crate::http::Server;
use crate::mqtt::{Connection, Event, Login, Publication};
use crate::process::{Ended, Folder};

pub(crate) const SHIPS: &str = "[[history]]\nfilters = ['ship/#']\nkeep = '7d'\n";

impl Server {
    /// Publishes each number on `ship/0` to `ship/9` in turn, padded with spaces to `bytes`. Returns
    /// once all are on disk, and fails if any is refused.
    pub(crate) fn log(&self, numbers: Range<u64>, qos: QoS, bytes: usize) {
        let mut sensor = Login::clean(Version::V5, "sensor").open(self.mqtt);
        let mut unacknowledged = 0;
        for number in numbers.clone() {
            let is_last = number + 1 == numbers.end;
            let mut payload = number.to_string().into_bytes();
            payload.resize(bytes.max(payload.len()), b' ');
            let qos = if is_last { QoS::AtLeastOnce } else { qos };
            let mut message = Publication::new(&format!("ship/{}", number % 10), payload, qos);
            message.id = mqtt_codec::PacketId::new(unacknowledged + 1).unwrap();
            sensor.send(&message.packet());
            unacknowledged += u16::from(qos == QoS::AtLeastOnce);
            if unacknowledged == 100 || is_last {
                for _ in 0..std::mem::take(&mut unacknowledged) {
                    let answer = sensor.next();
                    assert!(matches!(answer, Event::PubAck(_)), "{answer:?} near {number}");
                }
            }
        }
        sensor.disconnect();
    }

    /// Runs `admin` with arguments that hold no spaces.
    #[track_caller]
    pub(crate) fn ask(&self, arguments: &str) -> Ended {
        self.admin(&Folder::new(), &Vec::from_iter(arguments.split_whitespace()))
    }

    /// What `admin` prints with `--json`.
    #[track_caller]
    pub(crate) fn items(&self, arguments: &str) -> Vec<Value> {
        let printed = self.ask(&format!("{arguments} --json")).succeeded().stdout;
        printed.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// The payloads of the messages that `admin` lists.
    #[track_caller]
    pub(crate) fn numbers(&self, arguments: &str) -> Vec<u64> {
        self.items(arguments).iter().map(|item| item["payload"].as_u64().unwrap()).collect()
    }

    /// Begins an export, and returns its headers and its body.
    #[track_caller]
    pub(crate) fn export(&self, query: &str) -> (http::HeaderMap, impl Read + use<>) {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let url = format!("http://{}/api/v1/messages/export?{query}", self.http.address);
        let (head, body) = agent.get(url).call().unwrap().into_parts();
        (head.headers, body.into_reader())
    }

    #[track_caller]
    pub(crate) fn reload_with(&mut self, folder: &Folder, configuration: &str) {
        folder.write("broker.toml", configuration);
        self.process.signal(Signal::HUP);
        assert!(self.process.stderr.wait_for("reloaded").contains("faults=0"));
    }
}

pub(crate) fn all(numbers: Range<u64>) -> Vec<u64> {
    numbers.collect()
}

fn number_of(payload: &[u8]) -> u64 {
    str::from_utf8(payload).unwrap().trim().parse().unwrap()
}

/// The numbers that a client receives, up to and including `last`.
#[track_caller]
pub(crate) fn receive_through(client: &mut Connection, last: u64) -> Vec<u64> {
    let mut numbers = Vec::new();
    while numbers.last() != Some(&last) {
        numbers.push(number_of(&client.receive().payload));
    }
    numbers
}
