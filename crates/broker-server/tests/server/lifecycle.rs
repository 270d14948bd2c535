//! Starting, signals, stopping and failing.

use std::net::TcpListener;

use rustix::process::Signal;

use crate::packets::*;
use crate::process::{Folder, LOOPBACK, Process};

#[test]
fn either_signal_stops_cleanly_and_a_restart_on_the_same_port_has_the_data() {
    for signal in [Signal::INT, Signal::TERM] {
        let folder = Folder::new();
        let mut server = folder.start(LOOPBACK);
        let address = server.stderr.listening("tcp");
        let mut client = Client::connect(address, "ship");
        client.exchange(&retain("depth", b"12 m"), PUBACK);
        server.signal(signal);
        assert!(server.finish().succeeded().stderr.ends_with("stopped\n"));
        client.expect_close();
        assert!(folder.path("data").is_dir());

        let mut server = folder.start(&format!("--listen tcp://{address} --no-http"));
        let mut client = Client::connect(server.stderr.listening("tcp"), "shore");
        client.exchange(&subscribe("depth"), &[SUBACK, &retained("depth", b"12 m")].concat());
    }
}

#[test]
fn a_hangup_with_nothing_to_reload_drops_no_client() {
    let folder = Folder::new();
    let mut server = folder.start(LOOPBACK);
    let mut client = Client::connect(server.stderr.listening("tcp"), "ship");
    server.signal(Signal::HUP);
    server.stderr.wait_for("reloaded faults=0");
    client.exchange(PINGREQ, PINGRESP);
    server.stop();
}

#[test]
fn a_broker_in_memory_says_so_and_writes_nothing() {
    let folder = Folder::new();
    let mut server = folder.start(&format!("{LOOPBACK} --memory"));
    Client::connect(server.stderr.listening("tcp"), "ship").exchange(&retain("a", b"1"), PUBACK);
    assert!(server.stop().stderr.contains("nothing will survive a restart"));
    assert_eq!(folder.path("").read_dir().unwrap().count(), 0);
}

#[test]
fn health_and_readiness_answer_over_http() {
    let folder = Folder::new();
    let mut server = folder.start("--listen tcp://127.0.0.1:0 --http 127.0.0.1:0");
    let address = server.stderr.listening("http");
    for (path, status) in [("/healthz", 200), ("/readyz", 200), ("/other", 404)] {
        let answer = get(address, path);
        assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")), "{path}: {answer}");
    }
    let _idle = dial(address);
    server.stop();
}

#[test]
fn a_port_in_use_is_an_error_that_names_it() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let folder = Folder::new();
    folder.run(&format!("--listen tcp://{address} --no-http")).failed_with(&[&address, "in use"]);
    let ended = folder.run(&format!("--listen tcp://127.0.0.1:0 --http {address}"));
    ended.failed_with(&[&address, "in use", "--no-http"]);
}

#[test]
fn no_port_opens_when_the_data_folder_cannot_be_used() {
    let folder = Folder::with("a-file", "");
    let mut first = folder.start(&format!("{LOOPBACK} --data-dir taken"));
    first.stderr.listening("tcp");
    for dir in ["taken", "a-file"] {
        let flags = format!("--listen tcp://127.0.0.1:0 --http 127.0.0.1:0 --data-dir {dir}");
        let ended = folder.run(&flags).failed_with(&[&format!("data folder {dir}: ")]);
        assert!(!ended.stderr.contains("listening"), "{}", ended.stderr);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_failed_write_ends_the_process_with_its_cause_and_no_acknowledgement() {
    use rustix::process::{Resource, Rlimit, prlimit};

    // With SIGXFSZ ignored, a write past the file size limit returns an error.
    let folder = Folder::new();
    let mut server = Process::spawn(&mut folder.command_after("trap '' XFSZ", LOOPBACK));
    let mut client = Client::connect(server.stderr.listening("tcp"), "ship");
    client.exchange(&retain("depth", b"12 m"), PUBACK);
    let nothing = Rlimit { current: Some(0), maximum: Some(0) };
    prlimit(Some(server.pid()), Resource::Fsize, nothing).unwrap();

    client.send(&retain("depth", b"11 m"));
    client.expect_close();
    server.finish().failed_with(&["File too large"]);
}
