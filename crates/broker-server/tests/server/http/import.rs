//! `import-mmmq`, on folders that are built here byte by byte.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::client::envelope;
use super::consumer::Consumer;
use super::{PORTS, Server, orders, wait_until};
use crate::process::{Ended, Folder};

const IMPORT: &str = "import-mmmq mmmq --data-dir data";
const END: u64 = 999_999;

/// The `.mmm` and `.idx` files of these entries.
pub(super) fn segment(entries: impl IntoIterator<Item = String>) -> (Vec<u8>, Vec<u8>) {
    let (mut data, mut index) = (Vec::new(), Vec::new());
    for json in entries {
        index.extend((data.len() as u64).to_be_bytes());
        data.extend((4 + json.len() as u32).to_be_bytes());
        data.extend(crc32c::crc32c(json.as_bytes()).to_be_bytes());
        data.extend(json.as_bytes());
    }
    (data, index)
}

pub(super) fn write_segment(
    folder: &Folder,
    dir: &str,
    first: u64,
    (data, index): (Vec<u8>, Vec<u8>),
) {
    folder.write(&format!("mmmq/{dir}/{first:019}.mmm"), data);
    folder.write(&format!("mmmq/{dir}/{first:019}.idx"), index);
}

/// A segment in which each message's content is its offset.
fn write_numbers(folder: &Folder, topic: &str, offsets: Range<u64>) {
    write_segment(folder, topic, offsets.start, segment(offsets.map(|n| envelope(topic, n))));
}

fn write_checkpoint(folder: &Folder, topic: &str, bytes: &[u8]) {
    folder.write(&format!("mmmq/{topic}/checkpoints/orders.checkpoint"), bytes);
}

fn files(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| match fs::read(&path) {
        Ok(bytes) => [(path, bytes)].into(),
        Err(_) => files(&path),
    };
    paths.flat_map(read).collect()
}

#[track_caller]
fn import(folder: &Folder, imported: u64, before: u64) -> Ended {
    let ended = folder.run(IMPORT).succeeded();
    let counts = format!("messages imported: {imported}\nmessages imported before: {before}\n");
    assert!(ended.stdout.contains(&counts), "{ended:#?}");
    ended
}

/// All that the dispatcher `name` is sent of `topic`, once the broker runs.
fn dispatched(folder: &Folder, name: &str, topic: &str) -> Vec<u64> {
    let consumer = Consumer::start();
    let configuration = orders(&consumer.url, "").replace("order.*", topic).replace("orders", name);
    let mut server = Server::start(folder, &configuration);
    server.http.post(topic, format!("[{END},\"{name}\"]"));
    let mut contents = Vec::new();
    loop {
        let request = consumer.next();
        let content = request.json()["content"].clone();
        request.ack();
        contents.extend(content.as_u64());
        if content[1] == name {
            server.process.stop();
            return contents;
        }
    }
}

#[test]
fn messages_and_checkpoints_come_over_and_the_source_is_untouched() {
    let folder = Folder::with("mmmq/notes.txt", "not a topic");
    write_numbers(&folder, "order.new", 0..3);
    let (mut data, mut index) = segment((3..7).map(|n| envelope("order.new", n)));
    // The last entry was never committed.
    index.truncate(3 * 8 + 5);
    data.extend(b"torn");
    write_segment(&folder, "order.new", 3, (data, index));
    write_segment(&folder, "order.empty", 0, segment([]));
    write_checkpoint(&folder, "order.new", &4u64.to_be_bytes());
    write_numbers(&folder, "order.done", 0..2);
    write_checkpoint(&folder, "order.done", &2u64.to_be_bytes());
    write_segment(&folder, "topics/plant/7", 0, segment([envelope("plant/7", 9)]));
    let before = files(&folder.path("mmmq"));

    let ended = import(&folder, 9, 0);
    assert!(
        ended.stdout.ends_with("of that name: orders\n") && ended.stderr.is_empty(),
        "{ended:#?}"
    );
    import(&folder, 0, 9);
    assert_eq!(files(&folder.path("mmmq")), before);
    assert_eq!(dispatched(&folder, "orders", "order.new"), [4, 5]);
    assert_eq!(dispatched(&folder, "orders", "order.done"), [0; 0]);
    assert_eq!(dispatched(&folder, "new", "order.new"), [0, 1, 2, 3, 4, 5]);
    assert_eq!(dispatched(&folder, "plant", "plant/7"), [9]);
    import(&folder, 0, 9);
}

/// Another fingerprint would make a source that an earlier release imported look like a stranger.
#[test]
fn the_stored_fingerprint_of_a_source_never_changes() {
    let folder = Folder::new();
    let entries = (0..2).map(|n| format!(r#"{{"topic":{{"name":"a"}},"content":{n}}}"#));
    write_segment(&folder, "a", 0, segment(entries));
    import(&folder, 2, 0);
    let dump = folder.run("store dump --data-dir data").succeeded().stdout;
    assert!(dump.contains(r#""fingerprint":"73d8c46254534e4c""#), "{dump}");
}

#[test]
fn a_source_that_has_grown_adds_only_what_is_new() {
    let folder = Folder::new();
    write_numbers(&folder, "order.new", 0..3);
    import(&folder, 3, 0);
    write_numbers(&folder, "order.new", 0..5);
    write_numbers(&folder, "order.new", 5..6);
    write_checkpoint(&folder, "order.new", &0u64.to_be_bytes());
    import(&folder, 3, 3);
    assert_eq!(dispatched(&folder, "orders", "order.new"), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn another_source_with_the_same_topic_is_refused_before_anything_is_written() {
    let folder = Folder::new();
    write_numbers(&folder, "order.new", 0..3);
    import(&folder, 3, 0);
    write_numbers(&folder, "a.first", 0..1);
    for other in [&[0, 7, 2][..], &[0, 7, 2, 3], &[1, 0, 2], &[0, 1]] {
        write_segment(
            &folder,
            "order.new",
            0,
            segment(other.iter().map(|n| envelope("order.new", n))),
        );
        folder.run(IMPORT).failed_with(&["\"order.new\" was imported before", "another source"]);
    }
    write_numbers(&folder, "order.new", 0..3);
    import(&folder, 1, 3);
}

#[test]
fn each_damaged_entry_is_reported_and_costs_only_itself() {
    let folder = Folder::new();
    let entry = |n| if n == 4 { "{".into() } else { envelope("order.new", n) };
    let (mut data, mut index) = segment((0..9).map(entry));
    let position = |n: usize| u64::from_be_bytes(index[n * 8..][..8].try_into().unwrap()) as usize;
    data[position(0) + 20] ^= 1;
    data[position(2)] = 0xff;
    data.truncate(position(8) + 10);
    index[5 * 8..][..8].fill(0xff);
    index[6 * 8..][..8].fill(0);
    write_segment(&folder, "order.new", 0, (data, index));
    write_numbers(&folder, "order.new", 11..12);
    write_checkpoint(&folder, "order.new", &3u64.to_be_bytes());
    write_numbers(&folder, "order.old", 0..2);
    write_checkpoint(&folder, "order.old", &[0, 0, 1]);

    let ended = import(&folder, 6, 0);
    assert!(ended.stdout.contains("damaged entries: 6"), "{ended:#?}");
    for warning in [
        "0000000000000000000.mmm: entry 0 is damaged: its checksum is wrong",
        "entry 2 is damaged: its position or length",
        "entry 4 is damaged: it is not valid JSON",
        "entry 5 is damaged",
        "entry 6 is damaged",
        "entry 8 is damaged",
        "entries 9 to 10 are missing",
        "orders.checkpoint is damaged, so orders starts at the oldest message",
    ] {
        assert!(ended.stderr.contains(warning), "{warning:?} in {ended:#?}");
    }
    import(&folder, 0, 6);
    assert_eq!(dispatched(&folder, "orders", "order.new"), [3, 7, 11]);
    assert_eq!(dispatched(&folder, "orders", "order.old"), [0, 1]);
}

#[test]
fn an_import_that_is_killed_goes_on_without_repeating_or_skipping() {
    let folder = Folder::new();
    let padded = |n| format!("{}{:50000}", envelope("order.new", format!("{n}")), "");
    let large = |n| envelope("order.new", format!("[{n}{:50000}]", ""));
    let entries = (0..600).map(|n| if n % 10 == 0 { padded(n) } else { large(n) });
    write_segment(&folder, "order.new", 0, segment(entries));
    write_checkpoint(&folder, "order.new", &305u64.to_be_bytes());

    let importing = folder.start(IMPORT);
    let holds = |bytes: &[u8]| bytes.windows(3).any(|part| part == b"[55");
    wait_until(|| {
        let paths = fs::read_dir(folder.path("data")).into_iter().flatten().flatten();
        paths.filter_map(|entry| fs::File::open(entry.path()).ok()).any(|file| {
            let mut bytes = vec![0; 4 << 20];
            std::io::Read::read(&mut &file, &mut bytes).is_ok_and(|count| holds(&bytes[..count]))
        })
    });
    drop(importing);
    folder.run(IMPORT).succeeded();
    import(&folder, 0, 600);
    assert_eq!(dispatched(&folder, "orders", "order.new"), Vec::from_iter((310..600).step_by(10)));
    assert_eq!(dispatched(&folder, "new", "order.new"), Vec::from_iter((0..600).step_by(10)));
}

#[test]
fn a_topics_name_cannot_forge_a_line_of_the_report() {
    let (folder, dir) = (Folder::new(), "a\nerror: \x1b[2J");
    let files = segment([envelope("a", 0), "damaged".into()]);
    write_segment(&folder, dir, 0, files.clone());
    let warned = import(&folder, 1, 0).stderr;
    write_segment(&folder, "copy", 0, files);
    for line in [warned, folder.run(IMPORT).failed_with(&["both hold"]).stderr] {
        assert!(line.contains(r"a\nerror: \u{1b}[2J") && line.lines().count() == 1, "{line}");
    }
}

#[test]
fn what_cannot_be_imported_is_named() {
    let folder = Folder::new();
    folder.run(IMPORT).failed_with(&["cannot read mmmq"]);
    folder.write("mmmq/notes.txt", "");
    folder.run(IMPORT).failed_with(&["holds no mmmq data"]);
    write_numbers(&folder, "order.new", 0..1);
    folder.run("import-mmmq mmmq --data-dir mmmq/new").failed_with(&["lies in the source"]);
    fs::remove_file(folder.path("mmmq/order.new/0000000000000000000.idx")).unwrap();
    folder.run(IMPORT).failed_with(&["0000000000000000000.idx is missing"]);
    assert!(!folder.path("data").exists() && !folder.path("mmmq/new").exists());

    write_numbers(&folder, "order.new", 0..1);
    write_segment(&folder, "copy", 0, segment([envelope("order.new", 0)]));
    folder.run(IMPORT).failed_with(&["mmmq/copy", "both hold \"order.new\""]);
    write_segment(&folder, "copy", 0, segment([envelope("c++", 0)]));
    let ended = folder.run(IMPORT).failed_with(&["1 sound entries were left out"]);
    assert!(
        ended.stderr.contains("wildcards") && ended.stdout.contains("imported: 1"),
        "{ended:#?}"
    );

    let _server = Server::start(&folder, "");
    folder.run(IMPORT).failed_with(&["cannot use the data folder data"]);
}

#[test]
fn starting_on_an_mmmq_folder_points_to_the_import_and_changes_nothing() {
    let folder = Folder::new();
    write_numbers(&folder, "order.new", 0..1);
    let before = files(&folder.path("mmmq"));
    let ended = folder.run(&format!("{PORTS} --data-dir mmmq"));
    ended.failed_with(&["broker-server import-mmmq mmmq --data-dir NEW_DIR"]);
    assert_eq!(files(&folder.path("mmmq")), before);
}
