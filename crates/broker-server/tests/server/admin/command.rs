//! `broker-server admin`.

use std::io::{BufReader, Write};
use std::net::TcpListener;
use std::time::Duration;

use mqtt_codec::Version;
use serde_json::{Value, json};

use super::{AWKWARD_NAMES, Busy, message, texts};
use crate::http::client::Message;
use crate::http::consumer::{ClosedPort, Consumer};
use crate::http::{Server, orders};
use crate::mqtt::Login;
use crate::process::{Folder, Process};

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// Each line's cells, which two spaces or more set apart.
fn rows(text: &str) -> Vec<Vec<&str>> {
    let cells =
        |line| str::split(line, "  ").map(str::trim).filter(|cell| !cell.is_empty()).collect();
    text.lines().map(cells).collect()
}

#[test]
fn each_list_is_a_table_or_the_apis_own_items() {
    let Busy { server, folder, .. } = &mut Busy::start();
    // A star stands for a cell that varies, and must not be blank.
    for (command, row) in [
        ("backlogs", "session|pump|no|3|*|0|*|*|-|-"),
        ("clients --prefix p", "panel|-|*|3.1.1|*|1|0|0|0 B|0"),
        ("sessions --prefix pu", "pump|-|no|*|*|1|3|*|0|*|*|no"),
        ("subscriptions pump", "pump/#|1|-|-"),
        ("histories", r#"["pump/#"]|yes|-|-|3|*|*|*"#),
        ("messages pump/1", "*|*|pump/1|publisher|-|1|utf-8|*"),
        ("backlogs show session pump", "*|*|no|pump/1|1|utf-8|*"),
        ("groups", "$share/crew/jobs|0|2|*|0|*|*|no"),
        ("retained", "state|1|2 B|-|utf-8|on"),
        ("dispatchers", "orders|refusing|*|*|*|*|0.0|0|4|0|the consumer answered NACK"),
        ("dead-letters --limit 1", "*|*|orders|order.new|the consumer answered NACK|0"),
        ("dead-letter-queues", "filed|yes|0"),
        ("bridges", "shore|connecting|*|1|*|0|*|0 B|0 B|-|-|0|0|0|0|*"),
    ] {
        let arguments = Vec::from_iter(command.split(' '));
        let table = server.admin(folder, &arguments).succeeded().stdout;
        let (rows, expected) = (rows(&table), Vec::from_iter(row.split('|')));
        let fits =
            |(cell, expected): (&&str, &&str)| cell == expected || *expected == "*" && *cell != "-";
        assert!(rows[..2].iter().all(|row| row.len() == expected.len()), "{table}");
        assert!(rows[1].iter().zip(&expected).all(fits), "{row} in\n{table}");

        let json = server.admin(folder, &[&arguments[..], &["--json"]].concat()).succeeded().stdout;
        assert_eq!(json_lines(&json).len(), rows.len() - 1, "{json}");
    }
    assert_eq!(
        json_lines(&server.admin(folder, &["--json", "dead-letters"]).stdout),
        server.http.letters()
    );
    assert_eq!(server.admin(folder, &["clients", "--prefix", "z"]).stdout, "no clients\n");

    let status = server.admin(folder, &["status"]).succeeded().stdout;
    for row in [["ready", "yes"], ["dead letters", "4"], ["dropped", "none"], ["session", "pump"]] {
        assert!(rows(&status).iter().any(|line| line.starts_with(&row)), "{row:?} in\n{status}");
    }
    assert!(!status.contains(", -") && status.contains("5 posted"), "{status}");
    assert_eq!(
        json_lines(&server.admin(folder, &["status", "--json"]).stdout)[0]["posts_stored"],
        5
    );
}

#[test]
fn names_cannot_steer_the_terminal_and_can_be_acted_on() {
    let folder = Folder::new();
    crate::old_names::store(&folder, &AWKWARD_NAMES);
    let server = Server::start(&folder, "");
    let _clients =
        AWKWARD_NAMES.map(|name| Login::persistent(Version::V5, name).resume(server.mqtt));
    let run = |arguments: &[&str]| {
        let ended = server.admin(&folder, arguments);
        let is_tame = |own: char| own == '\n' || !own.is_control() && own != '\u{202e}';
        assert!(ended.stdout.chars().chain(ended.stderr.chars()).all(is_tame), "{ended:?}");
        ended
    };
    for list in ["clients", "sessions", "retained"] {
        assert_eq!(run(&[list]).stdout.lines().count(), 1 + AWKWARD_NAMES.len());
    }
    assert_eq!(
        texts(&json_lines(&run(&["sessions", "--json"]).stdout), "client_id"),
        AWKWARD_NAMES
    );

    for name in AWKWARD_NAMES {
        assert_eq!(
            run(&["clients", "disconnect", name]).stdout,
            format!("disconnected {name:?}\n")
        );
        assert_eq!(run(&["sessions", "drop", name, "--json"]).stdout, "{\"dropped\":1}\n");
        run(&["sessions", "drop", name]).failed_with(&["there is no session"]);
        run(&["retained", "delete", name]).succeeded();
    }
    assert_eq!(run(&["retained"]).stdout, "no retained messages\n");
}

#[test]
fn a_list_of_many_pages_is_printed_whole_or_as_far_as_it_is_wanted() {
    let folder = Folder::new();
    let server = Server::of(folder.start(&format!("--memory {}", crate::http::PORTS)));
    server
        .publish((0..2100).map(|number| message(&format!("{number:04} &"), [b'x'; 70]).retained()));
    let list =
        |flags| folder.command(&format!("admin retained --server {} {flags}", server.http.address));
    let lines =
        |flags| String::from_utf8(list(flags).output().unwrap().stdout).unwrap().lines().count();
    assert_eq!((lines(""), lines("--limit 1001")), (2101, 1002));

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(list("").stdout(writer).status().unwrap().success(), "as when `head` has seen enough");
}

#[test]
fn dead_letters_are_shown_replayed_and_purged_whatever_they_hold() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, "attempts = 1"));
    let deep = "[\n".repeat(1000) + &"]".repeat(1000);
    for content in ["0", "1", &deep] {
        server.http.post("order.new", content);
        consumer.next().nack();
    }
    server.http.status_at("dead_letters", 3);
    let admin = |command: &str| server.admin(&folder, &Vec::from_iter(command.split(' ')));
    let table = admin("dead-letters --dispatcher orders").succeeded().stdout;
    let ids = Vec::from_iter(rows(&table)[1..].iter().map(|row| row[0]));
    assert_eq!((ids.len(), admin("dead-letters --json").stdout.lines().count()), (3, 3));

    assert_eq!(
        admin(&format!("dead-letters replay {}", ids[1])).stdout,
        "dead letters replayed: 1\n"
    );
    consumer.expect(1).ack();
    admin("dead-letters purge").failed_with(&["id", "--dispatcher"]);
    admin("dead-letters purge --dispatcher other").failed_with(&["no dispatcher \"other\""]);
    let purged = admin("dead-letters purge --dispatcher orders --json");
    assert_eq!(json_lines(&purged.stdout), [json!({ "purged": 2 })]);
}

#[test]
fn the_broker_and_its_token_are_found_by_flags_or_in_its_settings() {
    let folder = Folder::with("etc/admin.token", "3f9c1d7e5b2a48f0a6c4\n");
    let server = Server::start(&folder, "http.admin_token_file = 'etc/admin.token'");
    let (address, closed) = (server.http.address, ClosedPort::new());
    let settings =
        |listen: &str| format!("[http]\nlisten = '{listen}'\nadmin_token_file = 'admin.token'");
    folder.write("etc/own.toml", settings(&format!("0.0.0.0:{}", address.port())));
    folder.write("etc/off.toml", settings("off"));
    folder.write("etc/random.toml", settings("127.0.0.1:0"));
    folder.write("wrong.token", "guess");
    let admin = |flags: &str| folder.run(&format!("admin dead-letters {flags}"));

    admin("--config etc/own.toml").succeeded();
    admin(&format!("--config etc/off.toml --server {address}")).succeeded();
    admin(&format!("--server HTTP://{address}/ --token-file etc/admin.token")).succeeded();
    let silent = Consumer::start();
    for (flags, cause) in [
        (format!("--server {address}"), "give --token-file or --config"),
        ("--config etc/own.toml --token-file wrong.token".into(), "token is wrong"),
        ("--config etc/own.toml --token-file absent.token".into(), "absent.token"),
        ("--config etc/off.toml".into(), "no HTTP port"),
        ("--config etc/random.toml".into(), "give --server"),
        (format!("--server tcp://{address}"), "--server takes"),
        (format!("--server http://user:secret@{address}"), "--server takes"),
        (format!("--server {}", closed.url()), "Connection refused"),
        (format!("--server {} --timeout 50ms", silent.url), "silence for 50ms"),
    ] {
        assert!(!admin(&flags).failed_with(&[cause]).stderr.contains("secret"));
    }
}

#[test]
fn the_token_goes_to_no_proxy_and_follows_no_redirect() {
    let folder = Folder::with("admin.token", "3f9c1d7e5b2a48f0a6c4");
    let (listener, elsewhere) = (TcpListener::bind("127.0.0.1:0").unwrap(), Consumer::start());
    let address = listener.local_addr().unwrap();
    let mut command =
        folder.command(&format!("admin groups --token-file admin.token --server {address}"));
    command.envs(["http_proxy", "HTTP_PROXY", "all_proxy"].map(|name| (name, &elsewhere.url)));
    let admin = Process::spawn(command.env_remove("no_proxy").env_remove("NO_PROXY"));

    let location = elsewhere.url.clone();
    let broker = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let request = Message::read(&mut BufReader::new(&stream)).unwrap();
        write!(stream, "HTTP/1.1 307 Moved\r\nLocation: {location}\r\n\r\n").unwrap();
        request
    });
    admin.finish().failed_with(&["answered 307"]);
    assert_eq!(broker.join().unwrap().headers["authorization"], "Bearer 3f9c1d7e5b2a48f0a6c4");
    assert!(elsewhere.is_unused());
}

#[test]
fn the_timeout_limits_each_silence_and_not_the_whole_reply() {
    let (folder, listener) = (Folder::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    let page = br#"{"items":[],"next":null}"#;
    let trickle = |bytes: &[u8]| {
        let admin = folder.start(&format!("admin groups --timeout 1s --server {address}"));
        let (mut stream, _) = listener.accept().unwrap();
        Message::read(&mut BufReader::new(&stream)).unwrap();
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", page.len()).unwrap();
        for byte in bytes {
            std::thread::sleep(Duration::from_millis(60));
            stream.write_all(&[*byte]).unwrap();
        }
        admin.finish()
    };
    assert_eq!(trickle(page).succeeded().stdout, "no groups\n");
    trickle(&page[..1]).failed_with(&["broke off", "silence for 1s"]);
}
