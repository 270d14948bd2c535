//! Posting, dispatchers, dead letters and the move from mmmq, with a real consumer on loopback.

mod access;
pub(crate) mod client;
mod configuration;
pub(crate) mod consumer;
mod dead_letters;
mod dispatch;
mod embedding;
mod import;
mod ingest;
mod kill;
mod limits;
mod mmmq;
mod sinks;
mod time_series;
mod transforms;

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::Value;

use self::client::Client;
use crate::process::{Folder, PATIENCE, Process};

pub(crate) const PORTS: &str = "--listen tcp://127.0.0.1:0 --http 127.0.0.1:0";

/// The binary, serving. Dropping it is a kill.
pub(crate) struct Server {
    pub(crate) process: Process,
    pub(crate) mqtt: SocketAddr,
    pub(crate) http: Client,
}

impl Server {
    #[track_caller]
    pub(crate) fn start(folder: &Folder, configuration: &str) -> Self {
        folder.write("broker.toml", configuration);
        Self::of(folder.start(&format!("--config broker.toml {PORTS}")))
    }

    #[track_caller]
    pub(crate) fn of(mut process: Process) -> Self {
        let mqtt = process.stderr.listening("tcp");
        Self { http: Client::new(process.stderr.listening("http")), mqtt, process }
    }

    pub(crate) fn kill(self) {
        drop(self.process);
    }
}

/// A dispatcher called `orders` that takes `order.*`, with `more` keys or tables after it.
pub(crate) fn orders(url: &str, more: &str) -> String {
    format!("[[dispatcher]]\nname = 'orders'\nurl = '{url}'\npatterns = ['order.*']\n{more}\n")
}

/// Keys for [`orders`] that send each NACK at once to the file `dlq/dead-letters-lost.json`.
fn to_file(when: &str) -> String {
    format!(
        "attempts = 1\ndead_letters = ['lost']\n[[dead_letter]]\nname = 'lost'\ndir = 'dlq'\n{when}"
    )
}

const FILE: &str = "dlq/dead-letters-lost.json";

/// The whole lines of [`FILE`].
fn filed(folder: &Folder) -> Vec<Value> {
    let text = fs::read_to_string(folder.path(FILE)).unwrap_or_default();
    let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// The content of each letter.
fn contents(letters: &[Value]) -> Vec<u64> {
    letters.iter().map(|letter| letter["message"]["content"].as_u64().unwrap()).collect()
}

/// For what another process does, and announces to nobody.
#[track_caller]
pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never came true");
        thread::sleep(Duration::from_millis(2));
    }
}
