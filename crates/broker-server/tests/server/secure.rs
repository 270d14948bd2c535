//! TLS, logins, ACLs, limits and reloading, through the binary and real sockets.

mod acl;
pub(crate) mod authority;
pub(crate) mod default;
mod dispatchers;
mod embedding;
mod limits;
mod login;
mod mosquitto;
mod neighbours;
mod origins;
mod passwd;
mod records;
mod reload;
pub(crate) mod revocation;
pub(crate) mod tls;

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::process::Stdio;

use mqtt_codec::{QoS, ReasonCode, Version};
use rustix::process::Signal;

use crate::mqtt::{Connection, Event, Login, Publication};
use crate::process::{Ended, Folder, Process};

const START: &str = "--config broker.toml --no-http";
const TCP: &str = "[[listener]]\nurl = 'tcp://127.0.0.1:0'\n";
const PASSWORDS: &str = "auth.password_file = 'passwords'\n";
const ACL: &str = "auth.acl_file = 'acl'\n";

/// The binary, serving from a folder.
struct Site {
    server: Process,
    folder: Folder,
    /// Of the first listener.
    address: SocketAddr,
}

impl Site {
    fn start(folder: Folder, settings: &[&str]) -> Self {
        folder.write("broker.toml", settings.concat());
        Self::run(folder)
    }

    fn run(folder: Folder) -> Self {
        let mut server = folder.start(START);
        let line = server.stderr.wait_for("listening url=");
        let address = line.split('/').nth(2).unwrap().parse().unwrap();
        Self { server, folder, address }
    }

    /// With a password file, and these rules.
    fn with_acl(rules: &str) -> Self {
        let folder = with_users(&["alice", "bob"]);
        folder.write("acl", rules);
        Self::start(folder, &[PASSWORDS, ACL, TCP])
    }

    fn kill_and_restart(self) -> Self {
        drop(self.server);
        Self::run(self.folder)
    }

    #[track_caller]
    fn reload(&mut self) {
        self.server.signal(Signal::HUP);
        assert!(self.server.stderr.wait_for("reloaded").ends_with("faults=0"));
    }

    /// Reloads, and returns the line that reports the one fault.
    #[track_caller]
    fn fail_to_reload(&mut self) -> String {
        self.server.signal(Signal::HUP);
        let line = self.server.stderr.wait_for("the old ones stay in force");
        assert!(self.server.stderr.wait_for("reloaded").ends_with("faults=1"));
        line
    }

    fn edit(&self, name: &str, from: &str, to: &str) {
        let text = fs::read_to_string(self.folder.path(name)).unwrap();
        assert!(text.contains(from), "{text}");
        self.folder.write(name, text.replace(from, to));
    }

    /// A clean session of a user of [`with_users`].
    #[track_caller]
    fn connect(&self, user: &str) -> Connection {
        signed(Login::clean(Version::V5, user), user).open(self.address)
    }
}

fn password(user: &str) -> String {
    format!("hunter2-{user}")
}

fn signed(login: Login, user: &str) -> Login {
    login.as_user(user, &password(user))
}

pub(crate) fn with_users(users: &[&str]) -> Folder {
    let folder = Folder::new();
    for user in users {
        passwd(&folder, &format!("passwords {user}"), password(user)).succeeded();
    }
    folder
}

fn passwd(folder: &Folder, arguments: &str, input: impl AsRef<[u8]>) -> Ended {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(input.as_ref()).unwrap();
    drop(writer);
    Process::spawn(folder.command(&format!("passwd {arguments}")).stdin(Stdio::from(reader)))
        .finish()
}

#[track_caller]
fn assert_refused(login: &Login, address: SocketAddr, reason: ReasonCode) {
    let mut connection = login.dial(address);
    connection.expect(Event::Refused(reason));
    connection.expect(Event::Closed);
}

/// Of an MQTT 5 client.
#[track_caller]
fn assert_thrown_out(mut connection: Connection) {
    connection.expect(Event::Disconnect(ReasonCode::NOT_AUTHORIZED));
    connection.expect(Event::Closed);
}

fn message(topic: &str) -> Publication {
    Publication::new(topic, "text", QoS::AtLeastOnce)
}

/// Whether an MQTT 5 client's publish is accepted.
#[track_caller]
fn may_publish(connection: &mut Connection, topic: &str) -> bool {
    connection.send(&message(topic).packet());
    match connection.next() {
        Event::PubAck(_) => true,
        Event::Refused(ReasonCode::NOT_AUTHORIZED) => false,
        other => panic!("expected PUBACK, not {other:?}"),
    }
}
