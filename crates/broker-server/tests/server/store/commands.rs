//! `store verify` and `store dump` on folders that are sound, busy, strange or from the future.

use std::io;

use super::{DUMP, VERIFY, dump, history, read_files, unpack};
use crate::packets::{Client, PUBACK, retain};
use crate::process::{Folder, LOOPBACK};

#[test]
fn a_folder_is_refused_while_in_use_and_sound_after_a_kill() {
    let folder = Folder::new();
    let mut broker = folder.start(LOOPBACK);
    Client::connect(broker.stderr.listening("tcp"), "c").exchange(&retain("t", b"kept"), PUBACK);
    for command in [VERIFY, DUMP] {
        folder.run(command).failed_with(&["data", "in use"]);
    }
    drop(broker);
    let before = read_files(&folder.path("data"));
    assert!(folder.run(VERIFY).succeeded().stdout.contains("did not stop cleanly"));
    assert!(dump(&folder).iter().any(|line| line["record"]["payload"] == "kept"));
    assert!(read_files(&folder.path("data")) == before);
}

#[test]
fn a_folder_that_is_missing_or_holds_no_store_is_named_and_left_so() {
    let folder = Folder::new();
    folder.run(VERIFY).failed_with(&["data", "No such file"]);
    assert!(!folder.path("data").exists());
    folder.write("data/notes.txt", "mine");
    folder.run(VERIFY).failed_with(&["data", "holds no log"]);
    assert_eq!(read_files(&folder.path("data")).len(), 1);
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let mut files = history::files();
    files.insert("lock".into(), Vec::new());
    let manifest = files.get_mut("manifest.1").unwrap();
    manifest[8] = 2;
    let checksum = crc32c::crc32c(&manifest[..12]);
    manifest[12..16].copy_from_slice(&checksum.to_le_bytes());
    let folder = unpack(&files);
    for command in [VERIFY, DUMP, LOOPBACK] {
        folder.run(command).failed_with(&["manifest.1", "format version 2", "newer release"]);
        assert!(read_files(&folder.path("data")) == files);
    }
}

#[test]
fn a_dump_gives_payloads_as_text_or_base64() {
    let lines = dump(&unpack(&history::files()));
    let message = |topic: &str| {
        let mut records = lines.iter().map(|line| &line["record"]);
        records.find(|record| record["kind"] == "message" && record["topic"] == topic).unwrap()
    };
    assert_eq!(message("odd/text")["payload"], history::AWKWARD);
    assert_eq!(message("odd/bytes")["payload_base64"], "/wD+");
    assert_eq!(message("wills")["properties"][0]["user_property"][1], "v");
    assert!(lines.is_sorted_by_key(|line| line["offset"].as_u64()));
}

#[test]
fn a_closed_pipe_ends_a_dump_quietly() {
    let (_, closed) = io::pipe().unwrap();
    let output = unpack(&history::files()).command(DUMP).stdout(closed).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
