//! Online backups, and starting from one.

use std::io::{BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{fs, thread};

use mqtt_codec::{QoS, Version};

use super::{message, texts};
use crate::http::client::{Client, Message};
use crate::http::consumer::{ClosedPort, Consumer};
use crate::http::{PORTS, Server, orders, wait_until};
use crate::mqtt::{Login, Publication};
use crate::packets::dial;
use crate::process::Folder;

/// Small, so that segments are sealed and reclaimed while a backup is taken.
const STORAGE: &str = "[storage]\nsegment_max_bytes = '128KiB'";

fn numbered(number: u64) -> String {
    format!("{number:<1000}")
}

#[test]
fn a_backup_taken_under_load_holds_everything_that_was_acknowledged_before_it_began() {
    let (folder, absent) = (Folder::new(), ClosedPort::new());
    let server = Server::start(&folder, &orders(&absent.url(), STORAGE));
    let keeper = Login::persistent(Version::V5, "keeper");
    keeper.open(server.mqtt).subscribed("kept", QoS::ExactlyOnce).disconnect();
    server.publish([message("state", "on").retained()]);
    let (mqtt, http, is_done) = (server.mqtt, server.http.address, AtomicBool::new(false));
    let [published, posted, churned] = [0, 0, 0].map(AtomicU64::new);
    let load = |count: &AtomicU64, step: &mut dyn FnMut(u64)| {
        while !is_done.load(Ordering::SeqCst) {
            step(count.load(Ordering::SeqCst));
            count.fetch_add(1, Ordering::SeqCst);
        }
    };
    let counts = || [&published, &posted, &churned].map(|count| count.load(Ordering::SeqCst));

    let (before, ended) = thread::scope(|scope| {
        scope.spawn(|| {
            let mut client = Login::persistent(Version::V5, "source").open(mqtt);
            load(&published, &mut |n| {
                client.publish(&Publication::new("kept", numbered(n), QoS::ExactlyOnce))
            });
        });
        scope.spawn(|| {
            let mut client = Client::new(http);
            load(&posted, &mut |number| client.post("order.new", number));
        });
        scope.spawn(|| {
            let login = Login::persistent(Version::V5, "churn");
            let mut client = login.open(mqtt).subscribed("passing", QoS::AtLeastOnce);
            let mut source = Login::clean(Version::V5, "churn-source").open(mqtt);
            load(&churned, &mut |_| {
                source.publish(&message("passing", [0; 8000]));
                client.receive();
            });
        });
        let taken = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            wait_until(|| counts().iter().all(|count| *count >= 200));
            let before = counts();
            let ended = server.admin(&folder, &["backup", "copies/first"]);
            wait_until(|| counts().iter().zip(before).all(|(now, before)| *now > before));
            (before, ended)
        }));
        is_done.store(true, Ordering::SeqCst);
        taken.unwrap()
    });
    assert!(ended.succeeded().stdout.starts_with("backed up "));
    server.kill();
    assert_eq!(fs::read_dir(folder.path("copies")).unwrap().count(), 1);
    folder.run("store verify --data-dir copies/first").succeeded();

    let consumer = Consumer::start();
    folder.write("broker.toml", orders(&consumer.url, STORAGE));
    let flags = format!("--config broker.toml --data-dir copies/first {PORTS}");
    let mut restored = Server::of(folder.start(&flags));
    let mut keeper = keeper.resume(restored.mqtt);
    (0..before[0])
        .for_each(|number| assert_eq!(keeper.receive().payload, numbered(number).as_bytes()));
    (0..before[1]).for_each(|number| drop(consumer.expect(number).ack()));
    assert_eq!(texts(&restored.http.list("retained?"), "preview"), ["on"]);
    restored.http.post("after.restoring", 1);
}

/// Answers `admin backup` with `head` and `body`, and returns what the command made of it.
fn back_up_from_mock(folder: &Folder, head: &str, body: &[u8]) -> crate::process::Ended {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let admin =
        folder.start(&format!("admin backup out/copy --server {}", listener.local_addr().unwrap()));
    let (mut stream, _) = listener.accept().unwrap();
    Message::read(&mut BufReader::new(&stream)).unwrap();
    let _ = stream.write_all(&[format!("HTTP/1.1 200 OK\r\n{head}\r\n").as_bytes(), body].concat());
    drop(stream);
    admin.finish()
}

#[test]
fn an_archive_that_is_cut_short_or_strays_leaves_nothing_behind() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, STORAGE);
    (0..3).for_each(|_| server.http.post("a", format!("[{}]", " ".repeat(100_000))));
    let (mut stream, mut reply) = (dial(server.http.address), Vec::new());
    stream.write_all(b"GET /api/v1/backup HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_end(&mut reply).unwrap();
    let (head, archive) =
        reply.split_at(reply.windows(4).position(|window| window == b"\r\n\r\n").unwrap() + 4);
    assert!(str::from_utf8(head).unwrap().contains("content-type: application/x-tar"));

    // A reply with no length ends wherever its connection does, which is the worst case.
    let mut entries = tar::Archive::new(archive);
    let starts =
        entries.entries().unwrap().map(|entry| entry.unwrap().raw_header_position() as usize);
    let starts = Vec::from_iter(starts);
    let stray = |name: &str, kind| {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_size(0);
        header.set_cksum();
        [header.as_bytes(), archive].concat()
    };
    let cuts =
        starts.iter().flat_map(|start| [*start, start + 520]).map(|end| archive[..end].to_vec());
    let strays =
        [stray("../escaped", tar::EntryType::Regular), stray("link", tar::EntryType::Symlink)];
    let declared = format!("Content-Length: {}\r\n", archive.len() + 1);
    let replies = cuts.chain(strays).map(|body| ("", body)).chain([(&*declared, archive.to_vec())]);
    for (index, (head, body)) in replies.enumerate() {
        let ended = back_up_from_mock(&folder, head, &body);
        assert!(!ended.status.success(), "{index}, of files at {starts:?}");
        ended.failed_with(&["nothing is kept"]);
        assert_eq!(fs::read_dir(folder.path("out")).unwrap().count(), 0);
    }
    back_up_from_mock(&folder, "", archive).succeeded();

    // Damage is another matter, since there may be no better copy.
    fs::remove_dir_all(folder.path("out")).unwrap();
    let mut damaged = archive.to_vec();
    damaged[archive.windows(1000).position(|window| window == [b' '; 1000]).unwrap()] = b'x';
    back_up_from_mock(&folder, "", &damaged).failed_with(&["is damaged, and is kept", "out/copy"]);
    folder.run("store verify --data-dir out/copy").failed_with(&["the store is damaged"]);
}

#[test]
fn a_backup_overwrites_nothing_and_needs_a_data_folder() {
    let folder = Folder::with("full/precious", "x");
    let server = Server::start(&folder, "");
    for taken in ["full", "data"] {
        server.admin(&folder, &["backup", taken]).failed_with(&[taken, "not empty"]);
    }
    server.admin(&folder, &["backup", "full/precious"]).failed_with(&["Not a directory"]);
    fs::create_dir(folder.path("empty")).unwrap();
    server.admin(&folder, &["backup", "empty/"]).succeeded();
    folder.run("store verify --data-dir empty").succeeded();

    let in_memory = Server::of(folder.start(&format!("--memory {PORTS}")));
    in_memory.admin(&folder, &["backup", "copy"]).failed_with(&["no data folder"]);
    assert!(!folder.path("copy").exists());
}
