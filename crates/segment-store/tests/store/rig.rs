//! What the tests share: logs whose records can be checked from their offsets alone.

use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};

use segment_store::disk::{Disk, SimDisk};
use segment_store::{Batch, Corruption, Log, Offset, Options, Pins, QueueId, Record, Snapshot};

pub(crate) const DIR: &str = "data";
pub(crate) const ALL: Range<u64> = 0..u64::MAX;
pub(crate) const A: QueueId = QueueId::new(1);
pub(crate) const B: QueueId = QueueId::new(2);

/// What a record of [`append`] with one queue takes on disk, and where a segment's first one starts.
pub(crate) const FRAME_BYTES: u64 = 128;
pub(crate) const HEADER_BYTES: u64 = 40;
/// What it adds to the index.
pub(crate) const ROW_BYTES: u64 = 24;

/// The offsets that a read or a replay gave.
#[derive(Debug, Default)]
pub(crate) struct Seen {
    pub(crate) records: Vec<u64>,
    pub(crate) losses: Vec<Corruption>,
}

impl Seen {
    pub(crate) fn lost(&self) -> Vec<u64> {
        let ranges = self.losses.iter().map(Corruption::offsets);
        ranges.flat_map(|range| range.start.get()..range.end.get()).collect()
    }

    #[track_caller]
    pub(crate) fn intact(self) -> Vec<u64> {
        assert_eq!(self.losses, []);
        self.records
    }

    fn add(&mut self, visited: Result<Record<'_>, Corruption>) {
        match visited {
            Ok(record) => {
                assert_eq!(record.body(), body(record.offset()));
                self.records.push(record.offset().get());
            }
            Err(corruption) => self.losses.push(corruption),
        }
    }
}

pub(crate) fn options(segment_max_bytes: u64) -> Options {
    let mut options = Options::default();
    options.segment_max_bytes = segment_max_bytes;
    options
}

#[track_caller]
pub(crate) fn open(disk: &SimDisk, segment_max_bytes: u64) -> Log {
    Log::open_on(disk.clone(), DIR, options(segment_max_bytes)).unwrap()
}

pub(crate) fn offsets(range: Range<u64>) -> Range<Offset> {
    Offset::new(range.start)..Offset::new(range.end)
}

pub(crate) fn body(offset: Offset) -> Vec<u8> {
    offset.get().to_be_bytes().repeat(12)
}

/// The next batch for `log`, with a record for each list of queues.
pub(crate) fn batch(log: &Log, records: &[&[QueueId]]) -> Batch {
    let mut batch = Batch::new(log.next_offset());
    for queues in records {
        let body = body(batch.next_offset());
        batch.push(queues, |out| out.extend(body));
    }
    batch
}

#[track_caller]
pub(crate) fn append(log: &Log, records: &[&[QueueId]]) {
    log.append(&batch(log, records)).unwrap();
}

/// Appends `count` batches of one record in `queue`.
#[track_caller]
pub(crate) fn fill(log: &Log, queue: QueueId, count: u64) {
    (0..count).for_each(|_| append(log, &[&[queue]]));
}

/// Appends a snapshot of one record, reclaims, and returns the record's offset.
#[track_caller]
pub(crate) fn snapshot(log: &Log, pins: &Pins) -> u64 {
    let start = log.next_offset();
    append(log, &[&[]]);
    log.reclaim(&Snapshot::new(start..log.next_offset(), pins.clone())).unwrap();
    start.get()
}

pub(crate) fn keep_from(queue: QueueId, offset: u64) -> Pins {
    let mut pins = Pins::default();
    pins.keep_from(queue, Offset::new(offset));
    pins
}

#[track_caller]
pub(crate) fn read(log: &Log, queues: &[QueueId], range: Range<u64>) -> Seen {
    let mut seen = Seen::default();
    let visited = log.read(queues, offsets(range), |visited| {
        seen.add(visited);
        ControlFlow::Continue(())
    });
    visited.unwrap();
    seen
}

#[track_caller]
pub(crate) fn replay(log: &Log) -> Seen {
    let mut seen = Seen::default();
    log.replay(|visited| seen.add(visited)).unwrap();
    seen
}

/// The paths of the files whose names end in `suffix`, in order.
pub(crate) fn files(disk: &SimDisk, suffix: &str) -> Vec<PathBuf> {
    let names = disk.list(DIR.as_ref()).unwrap().into_iter();
    let names = names.filter(|name| name.to_str().unwrap().ends_with(suffix));
    names.map(|name| Path::new(DIR).join(name)).collect()
}

pub(crate) fn contents(disk: &SimDisk, path: &Path) -> Vec<u8> {
    let file = disk.open(path).unwrap();
    let mut bytes = vec![0; file.len_bytes().unwrap() as usize];
    file.read_at(&mut bytes, 0).unwrap();
    bytes
}

pub(crate) fn flip(disk: &SimDisk, path: &Path, position: u64) {
    let byte = contents(disk, path)[position as usize];
    disk.open(path).unwrap().write_at(&[byte ^ 1 << (position % 8)], position).unwrap();
}

pub(crate) fn reserve_bytes(disk: &SimDisk) -> u64 {
    disk.file_bytes(&Path::new(DIR).join("reserve"))
}

/// What all files but the reserve take.
pub(crate) fn data_bytes(disk: &SimDisk) -> u64 {
    disk.used_bytes() - reserve_bytes(disk)
}
