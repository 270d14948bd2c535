//! Beside the real Mosquitto and its tools, which these tests need on the `PATH`.

use std::net::TcpListener;
use std::process::Command;

use super::authority::Authority;
use super::tls::{BY_CERTIFICATE, TLS};
use super::*;

const RULES: &str = "\
topic read open/#
topic write open/in

user watcher
topic #
topic $x/#

user alice
topic plant/#
topic deny plant/secret/#
topic write notes/+/in box
topic read $x/a

user bob
topic deny home/bob/b
topic read +/1

user alice
topic read

pattern readwrite home/%u/#
pattern write status/dev-%c
pattern read %c/inbox
pattern deny plant/+/%u
pattern deny home/+/locked
pattern read all/+
";

const TOPICS: &str = "open,open/in,open/1,plant,plant/1,plant/secret,plant/secret/1,plant/1/alice,\
    notes/1/in box,notes//in box,$x/a,$x/1,read,home/alice,home/alice/locked,home/bob/a,home/bob/b,\
    home//a,home/%u/a,status/dev-c,status/dev-c/d,c/inbox,c/d/inbox,all/a,all/a/b,/1";

fn tool(folder: &Folder, command: &str) -> Process {
    let mut words = command.split(' ');
    Process::spawn(Command::new(words.next().unwrap()).args(words).current_dir(folder.path("")))
}

/// The topics that a client gets, and those on which it is heard.
fn rights(address: SocketAddr, login: &Login) -> [Vec<String>; 2] {
    let watcher = signed(Login::clean(Version::V3_1_1, "watcher"), "watcher");
    [(&watcher, login), (login, &watcher)].map(|(sender, reader)| {
        let reader = reader.open(address).subscribed("#", QoS::AtMostOnce);
        let (mut reader, mut sender) =
            (reader.subscribed("$x/#", QoS::AtMostOnce), sender.open(address));
        TOPICS.split(',').for_each(|topic| sender.publish(&message(topic)));
        sender.disconnect();
        reader.send(&mqtt_codec::Packet::PingReq);
        let topics = Vec::from_iter(std::iter::from_fn(|| match reader.next() {
            Event::Publish(message) => Some(message.topic),
            _ => None,
        }));
        reader.disconnect();
        topics
    })
}

#[test]
#[ignore = "needs Mosquitto"]
fn both_brokers_read_each_others_passwords_and_grant_the_same() {
    let folder = with_users(&["watcher", "c+"]);
    for (user, hash) in [("alice", "sha512"), ("bob", "sha512-pbkdf2")] {
        let command = format!("mosquitto_passwd -H {hash} -b passwords {user} {}", password(user));
        tool(&folder, &command).finish().succeeded();
    }
    folder.write("acl", RULES);
    let theirs = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    // As root it would otherwise become a user who cannot read the files.
    let settings = "user root\nallow_anonymous true\npassword_file passwords\nacl_file acl\nset_tcp_nodelay true";
    folder.write("mosquitto.conf", format!("{settings}\nlistener {} 127.0.0.1\n", theirs.port()));
    let mut mosquitto = tool(&folder, "mosquitto -c mosquitto.conf");
    mosquitto.stderr.wait_for("running");
    let site = Site::start(folder, &[PASSWORDS, ACL, "auth.allow_anonymous = true\n", TCP]);

    let mut granted = 0;
    for client_id in ["c", "c/d", "c#"] {
        let login = Login::clean(Version::V3_1_1, client_id);
        let users = ["alice", "bob", "c+"].map(|user| signed(login.clone(), user));
        for login in users.iter().chain([&login]) {
            let expected = rights(theirs, login);
            assert_eq!(rights(site.address, login), expected, "{login:?}");
            granted += expected.concat().len();
        }
    }
    assert!(granted > 50, "{granted}");
}

#[test]
#[ignore = "needs Mosquitto and OpenSSL"]
fn a_version_1_certificate_serves_the_broker_and_is_explained_for_a_client() {
    let folder = Folder::new();
    for command in [
        "openssl ecparam -genkey -name prime256v1 -out server.key",
        "openssl req -new -key server.key -subj /CN=localhost -out request",
        "openssl x509 -req -in request -signkey server.key -out server.pem",
    ] {
        tool(&folder, command).finish().succeeded();
    }
    let text = tool(&folder, "openssl x509 -in server.pem -text").finish().stdout;
    let mut site =
        Site::start(folder, &[TLS, "client_ca = 'server.pem'\nclient_cert_optional = true"]);
    let port = site.address.port();
    let publish =
        format!("mosquitto_pub -h 127.0.0.1 -p {port} --cafile server.pem --insecure -t t -n -q 1");
    tool(&site.folder, &publish).finish().succeeded();
    // From 3.2 on, OpenSSL writes version 3.
    if text.contains("Version: 1") {
        tool(&site.folder, &format!("{publish} --cert server.pem --key server.key")).finish();
        assert!(site.server.stderr.wait_for("TLS handshake failed").contains("X.509 version 1"));
    }
}

#[test]
#[ignore = "needs Mosquitto"]
fn its_clients_speak_both_versions_of_tls_with_a_certificate_or_a_password() {
    let (folder, authority) = (with_users(&["bob"]), Authority::new("first"));
    authority.equip(&folder);
    authority.issue("alice").save(&folder, "alice");
    folder.write("acl", "pattern write from/%u\nuser bob\ntopic read from/#\n");
    let site =
        Site::start(folder, &[PASSWORDS, ACL, TLS, BY_CERTIFICATE, "client_cert_optional = true"]);
    for version in ["tlsv1.2", "tlsv1.3"] {
        let port = site.address.port();
        let run = |command: String| {
            let broker = format!("-h 127.0.0.1 -p {port} --cafile ca.pem --tls-version {version}");
            tool(&site.folder, &format!("{command} {broker} -t from/alice -q 1"))
                .finish()
                .succeeded()
                .stdout
        };
        run(format!("mosquitto_pub --cert alice.pem --key alice.key -r -m {version}"));
        assert_eq!(
            run(format!("mosquitto_sub -u bob -P {} -C 1", password("bob"))).trim(),
            version
        );
    }
}
