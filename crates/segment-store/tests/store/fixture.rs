//! The bytes on disk, put together here from `docs/storage-format.md` alone. A log must write
//! exactly these and read them back, so the format cannot change unnoticed.

use std::path::Path;

use crc32c::{crc32c, crc32c_append};
use segment_store::disk::SimDisk;
use segment_store::{Batch, Offset, QueueId, Store};

use crate::rig::{A, B, DIR, contents, open, options};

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
    let body = |kind: u8, offset: &[u64], rest: &[u8]| {
        [&[kind, 1, 0, 0, 0, b't'], &words(offset)[..], rest].concat()
    };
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
