//! Seeing into the running binary and changing it: the API, the metrics and `broker-server admin`.

mod api;
mod backup;
mod command;
mod confirmation;
mod description;
mod metrics;
mod publish;
mod search;
mod watching;

use mqtt_codec::{QoS, Version};
use serde_json::Value;

use crate::http::consumer::{ClosedPort, Consumer};
use crate::http::{Server, orders, wait_until};
use crate::mqtt::{Connection, Login, Publication};
use crate::process::{Ended, Folder, Process};

/// Legal as client ids and as topics, and awkward in a URL, a terminal or a label.
const AWKWARD_NAMES: [&str; 7] = [
    "..",
    "a/../b/",
    "%2F?x=1&y z",
    "\"quoted\" \\n\\",
    "two\nlines\r",
    "\x1b[2J\x1b]0;title\x07\u{9b}1m\u{202e}",
    "<script>선박</script>",
];

impl Server {
    #[track_caller]
    pub(crate) fn admin(&self, folder: &Folder, arguments: &[&str]) -> Ended {
        let mut command = folder.command(&format!("admin --server {}", self.http.address));
        Process::spawn(command.args(arguments)).finish()
    }

    /// Leaves a persistent session that is subscribed to `filter`.
    pub(crate) fn leave_session(&self, client_id: &str, filter: &str) {
        let login = Login::persistent(Version::V5, client_id);
        login.open(self.mqtt).subscribed(filter, QoS::AtLeastOnce).disconnect();
    }

    pub(crate) fn publish(&self, messages: impl IntoIterator<Item = Publication>) {
        let mut publisher = Login::clean(Version::V3_1_1, "publisher").open(self.mqtt);
        messages.into_iter().for_each(|message| publisher.publish(&message));
        publisher.disconnect();
    }

    /// The largest backlogs, once they have been counted to be as `is_expected` says.
    #[track_caller]
    fn backlogs_when(&mut self, is_expected: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let mut readers = Vec::new();
        wait_until(|| {
            readers = self.http.list("backlogs?");
            is_expected(&readers)
        });
        readers
    }
}

fn message(topic: &str, payload: impl Into<Vec<u8>>) -> Publication {
    Publication::new(topic, payload, QoS::AtLeastOnce)
}

fn texts<'a>(items: &'a [Value], field: &str) -> Vec<&'a str> {
    items.iter().map(|item| item[field].as_str().unwrap()).collect()
}

/// A broker with something in every list.
struct Busy {
    server: Server,
    folder: Folder,
    /// Of the dispatcher `orders`, which has four dead letters, and one message that is unanswered.
    _consumer: Consumer,
    /// Where the bridge `shore` fails to connect.
    _remote_broker: ClosedPort,
    /// The client `panel`.
    _client: Connection,
}

impl Busy {
    /// The session `pump` has three messages of 1,000 bytes waiting, the group two, the bridge one.
    fn start() -> Self {
        let (folder, consumer, remote_broker) =
            (Folder::new(), Consumer::start(), ClosedPort::new());
        let url = remote_broker.url().replace("http", "tcp");
        let queue = "[[dead_letter]]\nname = 'filed'\ndir = 'dlq'\ncount = 9";
        let bridge = format!(
            "attempts = 1\n{queue}\n[[bridge]]\nname = 'shore'\nurl = '{url}'\nout = ['ship/#']\n\
             [[history]]\nfilters = ['pump/#']"
        );
        let mut server = Server::start(&folder, &orders(&consumer.url, &bridge));
        for number in 0..4 {
            server.http.post("order.new", number);
            consumer.expect(number).nack();
        }
        server.http.status_at("dead_letters", 4);
        server.http.post("order.new", 4);

        server.leave_session("pump", "pump/#");
        server.leave_session("worker", "$share/crew/jobs");
        let topics = ["pump/1", "pump/2", "pump/3", "jobs", "jobs", "ship/log"];
        server.publish(topics.map(|topic| message(topic, [b'x'; 1000])));
        server.publish([message("state", "on").retained()]);
        let client = Login::clean(Version::V3_1_1, "panel").open(server.mqtt);
        let client = client.subscribed("alarm", QoS::AtMostOnce);
        server.backlogs_when(|readers| readers.len() == 4);
        Self { server, folder, _consumer: consumer, _remote_broker: remote_broker, _client: client }
    }
}
