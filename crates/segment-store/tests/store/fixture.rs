//! The bytes on disk, put together here from `docs/internals/storage-format.md` alone. A log must write
//! exactly these, so the format cannot change unnoticed. When it does change, the tests that read
//! format 1 stay as they are.

use std::path::Path;

use crc32c::{crc32c, crc32c_append};
use segment_store::disk::{Disk, SimDisk};
use segment_store::{Batch, Damage, Error, Offset, QueueId, Store};

use crate::rig::{A, B, DIR, contents, offsets, open, options};

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn header(magic: &[u8; 8], fields: &[u64]) -> Vec<u8> {
    let mut bytes = [&magic[..], &[1, 0, 0, 0]].concat();
    bytes.extend(crc32c(&bytes).to_le_bytes());
    bytes.extend(words(fields));
    bytes.extend(words(&[crc32c(&bytes).into()]));
    bytes
}

fn frame(salt: u64, offset: u64, standing: u32, record: &[u8]) -> Vec<u8> {
    let mut bytes = words(&[offset ^ salt]);
    bytes.extend((record.len() as u32).to_le_bytes());
    bytes.extend(standing.to_le_bytes());
    bytes.extend(record);
    bytes.resize((bytes.len() + 4).next_multiple_of(8) - 4, 0);
    bytes.extend(crc32c_append((salt >> 32) as u32, &bytes).to_le_bytes());
    bytes
}

/// The body of a store's record about the topic `t`.
fn body(kind: u8, offset: &[u64], rest: &[u8]) -> Vec<u8> {
    [&[kind, 1, 0, 0, 0, b't'], &words(offset)[..], rest].concat()
}

/// What a power cut left of a store: a sealed segment that has lost offset 3, and an open one that
/// has grown past its extent by `last_body` and then a torn write.
fn left_open(last_body: &[u8]) -> SimDisk {
    let (queue, salts) =
        (QueueId::named("t").get(), [0x1111_2222_3333_4444, 0x5555_6666_7777_8888]);
    let offer = |payload| [&[1], &words(&[queue])[..], &body(1, &[], payload)].concat();
    let note = |body: &[u8]| [&[0], body].concat();
    let records = [
        (0, offer(b"consumed")),
        (1, offer(b"first")),
        (2, note(&body(2, &[], b"early"))),
        (4, note(&body(5, &[0], b""))),
        (5, note(&body(6, &[0], b"c"))),
    ];
    let (mut sealed, mut rows) = (header(b"HOLDFSEG", &[salts[0], 0]), Vec::new());
    for (offset, record) in records {
        let frame = frame(salts[0], offset, 1, &record);
        if record[0] == 1 {
            rows.extend(words(&[queue, offset, sealed.len() as u64 | (frame.len() as u64) << 32]));
        }
        sealed.extend(frame);
    }
    rows.extend(words(&[3, 4, 1]));
    let extent = [7, salts[0], 0, 6, sealed.len() as u64];
    let index = header(b"HOLDFIDX", &[&extent[..], &[2, 1, crc32c(&rows).into()]].concat());

    let open = [
        header(b"HOLDFSEG", &[salts[1], 6]),
        frame(salts[1], 6, 0, &note(&body(4, &[1], b"c"))),
        frame(salts[1], 7, 3, &offer(b"second")),
        frame(salts[1], 8, 1, &note(last_body)),
        frame(salts[1], 9, 1, &offer(b"torn"))[..24].to_vec(),
    ];
    let manifest = [&[9, 3, 6, 0, 4, 6, 32][..], &extent, &[8, salts[1], 6, 6, 40]].concat();
    let manifest = header(b"HOLDFMAN", &manifest);

    let disk = SimDisk::new(0);
    disk.create_dir(DIR.as_ref()).unwrap();
    for (name, bytes) in [
        ("000000000007.mmm", sealed),
        ("000000000007.idx", [index, rows].concat()),
        ("000000000008.mmm", open.concat()),
        ("manifest.0", manifest.clone()),
        ("manifest.1", manifest),
    ] {
        disk.create(&Path::new(DIR).join(name)).unwrap().write_at(&bytes, 0).unwrap();
    }
    disk
}

#[test]
fn a_store_of_format_1_is_read_as_a_power_cut_left_it() {
    let store = Store::open_on(left_open(&body(3, &[], b"early")), DIR, options(4096)).unwrap();
    let topic = store.topic("t");
    let checkpoints =
        topic.checkpoints().into_iter().map(|checkpoint| (checkpoint.name, checkpoint.next.get()));
    assert_eq!(Vec::from_iter(checkpoints), [("c".into(), 1)]);

    let read = topic.messages("c").unwrap().map(|message| match message {
        Ok(message) => Ok(String::from_utf8(message.into_payload()).unwrap()),
        Err(Error::Corrupt(lost)) => Err((lost.offsets(), lost.cause())),
        Err(other) => panic!("{other}"),
    });
    let hole = (offsets(3..4), Damage::Truncated);
    assert_eq!(Vec::from_iter(read), [Ok("first".into()), Err(hole), Ok("second".into())]);
    assert_eq!(topic.offer("third").unwrap().get(), 9);
}

#[test]
fn a_store_with_a_newer_kind_of_record_is_refused() {
    let error = Store::open_on(left_open(&body(7, &[], b"")), DIR, options(4096)).unwrap_err();
    assert!(matches!(error, Error::NotAStore { offset, .. } if offset.get() == 8), "{error}");
}

#[test]
fn a_log_writes_the_documented_bytes() {
    let disk = SimDisk::new(0);
    let log = open(&disk, 4096);
    let mut batch = Batch::new(Offset::ZERO);
    batch.push(&[B, A], |body| body.extend(b"hi"));
    batch.push(&[], |_| {});
    log.append(&batch).unwrap();
    log.close().unwrap();

    let file = |name| contents(&disk, &Path::new(DIR).join(name));
    let salt = u64::from_le_bytes(file("000000000001.mmm")[16..24].try_into().unwrap());
    let first = frame(salt, 0, 0, &[&[2], &words(&[2, 1])[..], b"hi"].concat());
    let segment = [header(b"HOLDFSEG", &[salt, 0]), first, frame(salt, 1, 3, &[0])].concat();
    assert_eq!(file("000000000001.mmm"), segment);

    let postings = words(&[1, 0, 40 | 40 << 32, 2, 0, 40 | 40 << 32]);
    let head = header(b"HOLDFIDX", &[1, salt, 0, 2, 104, 2, 0, crc32c(&postings).into()]);
    assert_eq!(file("000000000001.idx"), [head, postings].concat());

    let manifest = header(b"HOLDFMAN", &[3, 0, 2, 0, 0, 0, 0, 1, salt, 0, 2, 104]);
    assert_eq!([file("manifest.0"), file("manifest.1")], [manifest.clone(), manifest]);
}

#[test]
fn a_store_writes_the_documented_bodies() {
    let disk = SimDisk::new(0);
    let store = Store::open_on(disk.clone(), DIR, options(4096)).unwrap();
    let topic = store.topic("t");
    topic.subscribe("c").unwrap();
    topic.commit("c", topic.offer("hi").unwrap()).unwrap();
    store.reclaim().unwrap();
    topic.unsubscribe("c").unwrap();

    let mut records = Vec::new();
    let replayed = open(&disk.kill(), 4096).replay(|record| {
        let record = record.unwrap();
        records.push((record.queues().next(), record.body().to_vec()));
    });
    replayed.unwrap();
    let expected = [
        (None, body(2, &[], b"c")),
        (Some(QueueId::named("t")), body(1, &[], b"hi")),
        (None, body(4, &[2], b"c")),
        (None, body(5, &[2], b"")),
        (None, body(6, &[2], b"c")),
        (None, body(3, &[], b"c")),
    ];
    assert_eq!(records, expected);
}
