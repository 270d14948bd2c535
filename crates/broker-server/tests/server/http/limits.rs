//! The bounds on HTTP connections, and on the memory in their bodies.

use std::io::Read;

use super::client::{Client, JSON, envelope};
use super::{Server, wait_until};
use crate::packets::dial;
use crate::process::Folder;

#[test]
fn past_max_connections_posts_are_refused_and_the_operator_still_gets_in() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "http.max_connections = 2");
    let another = || Client::new(server.http.address);
    let mut second = another();
    second.post("a", 1);

    let refusal = another().try_post("a", 2).unwrap();
    refusal.refused(503, "max_connections");
    assert_eq!((&*refusal.headers["connection"], &*refusal.headers["retry-after"]), ("close", "1"));
    let stats = another().api("GET", "stats").ok();
    assert_eq!([&stats["http_connections"], &stats["refused"]["http_connection_limit"]], [2, 2]);

    // Once the spare places are gone too, a connection is closed unread.
    let idle = Vec::from_iter((0..32).map(|_| dial(server.http.address)));
    assert!(another().try_post("a", 3).is_err());
    drop((idle, second));
    wait_until(|| another().try_post("a", 4).is_ok_and(|reply| reply.status() == 200));
    server.http.post("a", 5);
    server.process.stderr.wait_for("the HTTP port is at its limit");
}

#[test]
fn large_bodies_share_one_bound_which_stops_neither_small_ones_nor_one_alone() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "http.max_total_body_bytes = '1MiB'");
    let address = server.http.address;
    let post =
        |bytes| Client::new(address).try_post("a", format!("[{}]", " ".repeat(bytes))).unwrap();
    let mut held_bytes =
        || server.http.api("GET", "stats").ok()["http_body_bytes"].as_u64().unwrap();
    post(3 << 20).acknowledged();

    let body = envelope("a", format!("[{}]", " ".repeat(1_000_000)));
    for is_finished in [true, false] {
        let mut slow = Client::new(address);
        let head =
            format!("POST /messages HTTP/1.1\r\n{JSON}Content-Length: {}\r\n\r\n", body.len());
        slow.write(head).unwrap();
        assert_eq!(held_bytes(), 0, "a length that is only declared takes nothing");
        slow.write(&body[..999_000]).unwrap();
        wait_until(|| held_bytes() >= 999_000);

        post(100_000).refused(503, "max_total_body_bytes, 1048576 bytes");
        post(10_000).acknowledged();
        if is_finished {
            slow.write(&body[999_000..]).unwrap();
            slow.reply().unwrap().acknowledged();
        }
        drop(slow);
        wait_until(|| held_bytes() == 0);
        post(100_000).acknowledged();
    }
}

#[test]
fn headers_without_end_are_refused() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let mut stream = dial(server.http.address);
    let start = "GET /healthz HTTP/1.1\r\nX: ";
    let head = start.to_owned() + &"x".repeat((64 << 10) - start.len());
    std::io::Write::write_all(&mut stream, head.as_bytes()).unwrap();
    let mut status = [0; 12];
    stream.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 431");
}

#[test]
fn one_address_has_a_limit_of_its_own() {
    let folder = Folder::new();
    let server = Server::start(&folder, "http.max_connections_per_address = 1");
    let another = || Client::new(server.http.address);
    another().try_post("a", 1).unwrap().refused(503, "max_connections_per_address");
    assert_eq!(another().api("GET", "stats").ok()["http_connections"], 1);
}

#[test]
fn a_sign_in_is_too_small_to_spend_the_budget_for_bodies() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let sign_in = |bytes: usize| {
        let body = format!(r#"{{"token":"a"}}{}"#, " ".repeat(bytes - 13));
        Client::new(server.http.address).request("POST /api/v1/sign-in", JSON, body)
    };
    sign_in(16 << 10).ok();
    sign_in((16 << 10) + 1).refused(413, "16384 bytes");
}
