//! A broker in a process and a folder of its own, which can be stopped, copied and restored.

use std::collections::BTreeSet;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use mqtt_codec::{QoS, Version};
use serde_json::Value;

use super::packet_link::PacketLink;
use super::{api, table, until};
use crate::mqtt::{Connection, Login, Publication};
use crate::process::{Folder, Process};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Holdfast,
    /// It must be on the `PATH`.
    Mosquitto,
}

pub(super) struct Site {
    process: Option<Process>,
    kind: Kind,
    pub(super) folder: Folder,
    pub(super) mqtt: SocketAddr,
    pub(super) http: SocketAddr,
}

impl Site {
    pub(super) fn shore(kind: Kind) -> Self {
        Self::new(kind, String::new()).started()
    }

    /// It sends `ship/#` and fetches `orders/#` at QoS 2. It has not been started.
    pub(super) fn ship(link: &PacketLink, keys: &str) -> Self {
        let bridge = table(link.address) + "in = ['orders/#']\nqos = 2\ncompress = false\n";
        Self::new(Kind::Holdfast, bridge + keys)
    }

    pub(super) fn new(kind: Kind, settings: String) -> Self {
        let (folder, nowhere) = (Folder::with("settings", settings), ([127, 0, 0, 1], 0).into());
        Self { process: None, kind, folder, mqtt: nowhere, http: nowhere }
    }

    /// Lets its retries slow down, as they must if clones are to take turns. With the usual 20 ms, each
    /// would be taken over before its handshake ended, on a busy machine.
    pub(super) fn patient(self) -> Self {
        let settings = fs::read_to_string(self.folder.path("settings")).unwrap();
        self.folder.write("settings", settings.replace("'20ms'", "'4s'"));
        self
    }

    pub(super) fn started(mut self) -> Self {
        self.start();
        self
    }

    /// A process that still runs is killed first.
    pub(super) fn start(&mut self) {
        self.process = None;
        self.process = Some(match self.kind {
            Kind::Holdfast => self.start_holdfast(),
            Kind::Mosquitto => self.start_mosquitto(),
        });
    }

    /// Returns its log.
    pub(super) fn stop(&mut self) -> String {
        self.process.take().map(|process| process.stop().stderr).unwrap_or_default()
    }

    /// Stops it, and copies its data.
    pub(super) fn backup(&mut self) -> Folder {
        self.stop();
        let backup = Folder::new();
        copy(&self.folder.path("data"), &backup.path("data"));
        backup
    }

    /// Copies a running Holdfast's data, as an operator does.
    pub(super) fn backup_live(&self) -> Folder {
        let backup = Folder::new();
        backup.run(&format!("admin --server {} backup data", self.http)).succeeded();
        backup
    }

    /// Starts it on a copy of `backup`.
    pub(super) fn restore(&mut self, backup: &Folder) {
        self.wipe();
        copy(&backup.path("data"), &self.folder.path("data"));
        self.start();
    }

    pub(super) fn wipe(&mut self) {
        self.process = None;
        if self.folder.path("data").exists() {
            fs::remove_dir_all(self.folder.path("data")).unwrap();
        }
    }

    pub(super) fn publish(&self, topic: &str, numbers: Range<u32>) {
        let mut client = Login::clean(Version::V5, "publisher").open(self.mqtt);
        for number in numbers {
            client.publish(&Publication::new(topic, number.to_string(), QoS::ExactlyOnce));
        }
    }

    /// As [`Self::publish`], but it waits only for the last message.
    pub(super) fn flood(&self, topic: &str, numbers: Range<u32>) {
        let mut client = Login::clean(Version::V5, "publisher").open(self.mqtt);
        let message = |number: u32, qos| Publication::new(topic, number.to_string(), qos);
        for number in numbers.start..numbers.end - 1 {
            client.queue(&message(number, QoS::AtMostOnce).packet());
        }
        client.flush();
        client.publish(&message(numbers.end - 1, QoS::AtLeastOnce));
    }

    /// Leaves the session `reader` subscribed to `filter`.
    pub(super) fn add_reader(&self, filter: &str) {
        reader().open(self.mqtt).subscribed(filter, QoS::ExactlyOnce).disconnect();
    }

    pub(super) fn reader(&self) -> Connection {
        reader().resume(self.mqtt)
    }

    /// Reads until each of `numbers` has come, in any order and however often.
    #[track_caller]
    pub(super) fn expect_all(&self, numbers: Range<u32>) {
        let (mut reader, mut missing) = (self.reader(), BTreeSet::from_iter(numbers));
        while !missing.is_empty() {
            missing.remove(&number(&reader.receive()));
        }
    }

    /// Its bridge's entry in the API.
    pub(super) fn bridge(&self) -> Value {
        api(self.http, "GET", "bridges")["items"][0].take()
    }

    /// Waits for a count of its bridge to be `least` or more.
    #[track_caller]
    pub(super) fn await_count(&self, key: &str, least: u64) {
        until(|| self.bridge()[key].as_u64().filter(|count| *count >= least));
    }

    /// Waits for the remote broker to have read all that the bridge has sent so far.
    #[track_caller]
    pub(super) fn settle(&self) {
        let sent = self.bridge()["messages_sent"].as_u64().unwrap();
        self.publish("ship/settled", 0..1);
        self.await_count("messages_sent", sent + 1);
        until(|| (self.bridge()["backlog"]["inflight"] == 0).then_some(()));
    }

    fn start_holdfast(&mut self) -> Process {
        let settings = fs::read(self.folder.path("settings")).unwrap();
        self.folder.write("site.toml", settings);
        let mut process =
            self.folder.start("--listen tcp://127.0.0.1:0 --http 127.0.0.1:0 --config site.toml");
        self.mqtt = process.stderr.listening("tcp");
        self.http = process.stderr.listening("http");
        process
    }

    fn start_mosquitto(&mut self) -> Process {
        self.mqtt = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        fs::create_dir_all(self.folder.path("data")).unwrap();
        // `user root` keeps it from giving up the rights that it is started with.
        let settings = format!(
            "listener {} 127.0.0.1\nallow_anonymous true\nuser root\nmax_queued_messages 0\n\
             persistence true\npersistence_location data/\nconnection_messages false\n{}",
            self.mqtt.port(),
            fs::read_to_string(self.folder.path("settings")).unwrap(),
        );
        self.folder.write("mosquitto.conf", settings);
        let mut command = Command::new("mosquitto");
        command.args(["-c", "mosquitto.conf"]).current_dir(self.folder.path(""));
        let mut process = Process::spawn(&mut command);
        process.stderr.wait_for("running");
        process
    }
}

pub(super) fn number(message: &Publication) -> u32 {
    str::from_utf8(&message.payload).unwrap().parse().unwrap()
}

fn reader() -> Login {
    Login::persistent(Version::V5, "reader")
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}
