//! Copies that are read while the log goes on.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use segment_store::disk::{Disk, SimDisk};
use segment_store::{
    Backup, BackupFile, Error, Finding, Inspection, Log, Offset, Options, Pins, Snapshot,
};

use crate::rig::*;

const SEGMENT_BYTES: u64 = 2048;

/// Writes a backup to a disk of its own, and calls `meanwhile` for the size of each piece.
fn restore(backup: Backup, mut meanwhile: impl FnMut() -> usize) -> (SimDisk, io::Result<()>) {
    let copy = SimDisk::new(0);
    copy.create_dir(DIR.as_ref()).unwrap();
    let restored = backup.into_iter().try_for_each(|file| {
        let (mut file, mut position) = (file?, 0);
        let target = copy.create(&Path::new(DIR).join(file.name()))?;
        while position < file.len_bytes() {
            let mut piece = vec![0; meanwhile()];
            let len = file.read(&mut piece)?;
            target.write_at(&piece[..len], position)?;
            position += len as u64;
        }
        assert_eq!((position, file.read(&mut [0])?), (file.len_bytes(), 0));
        Ok(())
    });
    (copy, restored)
}

/// Opens a copy, after checking that each of its files is there and sound.
#[track_caller]
fn open_sound(copy: &SimDisk) -> Log {
    let inspection = Inspection::open_on(copy.clone(), DIR).unwrap();
    assert!(inspection.was_closed());
    let scanned = inspection.scan(|finding| {
        assert!(matches!(finding, Finding::Record(..)), "{finding:?}");
        ControlFlow::Continue(())
    });
    scanned.unwrap();
    open(copy, SEGMENT_BYTES)
}

fn everything(log: &Log) -> (Offset, [Vec<u64>; 3]) {
    let seen = [replay(log), read(log, &[A], ALL), read(log, &[B], ALL)];
    (log.next_offset(), seen.map(Seen::intact))
}

/// Appends, upkeep, and reclaims that keep the newest of A and a changing few of B.
struct Load {
    rng: Rng,
    singles: BTreeSet<Offset>,
}

impl Load {
    fn step(&mut self, log: &Log) {
        match self.rng.u8(..10) {
            0 => drop(log.maintain().unwrap()),
            1 => {
                self.singles.retain(|_| self.rng.u8(..8) > 0);
                let mut pins = keep_from(A, log.next_offset().get().saturating_sub(40));
                self.singles.iter().for_each(|offset| pins.keep(B, *offset));
                snapshot(log, &pins);
            }
            2 => {
                self.singles.insert(log.next_offset());
                append(log, &[&[B]]);
            }
            _ => append(log, &[&[A][..], &[A, B], &[], &[A]][..self.rng.usize(1..=4)]),
        }
    }
}

#[test]
fn a_copy_is_the_log_as_it_was_whatever_happens_while_it_is_read() {
    let mut outlived = 0;
    for seed in 0..20 {
        let (disk, mut options) = (SimDisk::new(seed), options(SEGMENT_BYTES));
        options.sync_interval = (seed % 2 == 1).then_some(Duration::from_secs(3600));
        let log = Log::open_on(disk.clone(), DIR, options).unwrap();
        let mut load = Load { rng: Rng::with_seed(seed), singles: BTreeSet::new() };
        for _ in 0..4 {
            let (then, backup) = (everything(&log), log.backup().unwrap());
            assert_eq!(backup.next_offset(), then.0);
            let (copy, restored) = restore(backup, || {
                (0..3).for_each(|_| load.step(&log));
                load.rng.usize(1..600)
            });
            restored.unwrap();
            let now = files(&disk, ".mmm");
            outlived += files(&copy, ".mmm").iter().filter(|file| !now.contains(file)).count();
            let copy = open_sound(&copy);
            assert_eq!(everything(&copy), then, "seed {seed}");
            append(&copy, &[&[A]]);
            (0..60).for_each(|_| load.step(&log));
        }
    }
    assert!(outlived > 100, "only {outlived} of the copied segments were reclaimed meanwhile");
}

#[test]
fn copies_are_whole_while_other_threads_append_and_reclaim() {
    let (disk, snapshots) = (SimDisk::new(1), AtomicU64::new(0));
    let log = open(&disk, SEGMENT_BYTES);
    let pinned = |end: u64| (0..end).step_by(9);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for _ in 0..1000 {
                append(&log, &[&[B], &[A], &[A]]);
                snapshots.store(log.next_offset().get(), Ordering::Release);
            }
        });
        scope.spawn(|| {
            while let end @ ..3000 = snapshots.load(Ordering::Acquire) {
                let mut pins = Pins::default();
                pinned(end).for_each(|offset| pins.keep(B, Offset::new(offset)));
                log.reclaim(&Snapshot::new(offsets(end.saturating_sub(1)..end), pins)).unwrap();
                log.maintain().unwrap();
            }
        });
        let mut is_last = false;
        while !is_last {
            is_last = writer.is_finished();
            let backup = log.backup().unwrap();
            let end = backup.next_offset().get();
            let (copy, restored) = restore(backup, || 500);
            restored.unwrap();
            let (next, [replayed, _, of_b]) = everything(&open_sound(&copy));
            assert_eq!((next.get(), end % 3), (end, 0), "it ends with a whole batch");
            assert!(replayed.iter().copied().eq(end - replayed.len() as u64..end));
            assert!(pinned(end).all(|offset| of_b.binary_search(&offset).is_ok()));
        }
    });
}

#[test]
fn a_copy_has_nothing_that_a_power_cut_could_take_from_the_log() {
    for seed in 0..10 {
        let (disk, mut options) = (SimDisk::new(seed), Options::default());
        options.sync_interval = Some(Duration::from_secs(3600));
        let log = Log::open_on(disk.clone(), DIR, options).unwrap();
        fill(&log, A, 10);
        let end = log.backup().unwrap().next_offset();
        assert_eq!((end.get(), open(&disk.cut_power(), 1 << 20).next_offset()), (10, end));
    }
}

#[test]
fn a_copy_that_was_cut_short_does_not_open() {
    let log = open(&SimDisk::new(0), SEGMENT_BYTES);
    fill(&log, A, 50);
    let before_the_manifests = log.backup().unwrap().count() - 2;
    for count in 1..=before_the_manifests {
        let backup = Backup::new(log.next_offset(), log.backup().unwrap().take(count));
        let opened = Log::open_on(restore(backup, || 4096).0, DIR, Options::default());
        assert!(matches!(opened, Err(Error::ManifestLost { .. })), "{opened:?}");
    }
}

#[test]
fn damage_is_copied_and_reported_alike() {
    let disk = SimDisk::new(0);
    let log = open(&disk, SEGMENT_BYTES);
    fill(&log, A, 80);
    drop(log);
    let segments = files(&disk, ".mmm");
    flip(&disk, &segments[0], HEADER_BYTES + FRAME_BYTES + 30);
    disk.remove(&segments[1]).unwrap();
    disk.open(&segments[2]).unwrap().truncate(1000).unwrap();
    let log = open(&disk, SEGMENT_BYTES);
    let (copy, restored) = restore(log.backup().unwrap(), || 4096);
    restored.unwrap();
    let [original, copy] = [&log, &open(&copy, SEGMENT_BYTES)].map(|log| read(log, &[A], ALL));
    assert_eq!(original.lost().len(), 1 + 14 + 7);
    assert_eq!((copy.records, copy.losses), (original.records, original.losses));
}

#[test]
fn what_was_kept_for_a_backup_is_freed_when_it_is_given_up() {
    let disk = SimDisk::new(0);
    let log = open(&disk, SEGMENT_BYTES);
    fill(&log, A, 400);
    let backup = log.backup().unwrap();
    for _ in 0..3 {
        fill(&log, A, 20);
        snapshot(&log, &Pins::default());
    }
    assert!(data_bytes(&disk) > 400 * FRAME_BYTES);
    assert!(log.maintain().unwrap().used_bytes < 5 * SEGMENT_BYTES, "it does not count as used");
    drop(backup);
    log.maintain().unwrap();
    assert!(data_bytes(&disk) < 8 * SEGMENT_BYTES, "{}", data_bytes(&disk));
}

#[test]
fn a_stalled_backup_gives_way_to_a_log_that_needs_the_space() {
    let (disk, mut options) = (SimDisk::new(0), Options::default());
    options.max_bytes = Some(1 << 20);
    let log = Log::open_on(disk.clone(), DIR, options).unwrap();
    let grow = |pins: &Pins| {
        append(&log, &[&[A][..]; 100]);
        snapshot(&log, pins);
        assert!(log.maintain().unwrap().room_bytes > 0);
    };
    (0..35).for_each(|_| grow(&keep_from(A, 0)));
    let mut backup = log.backup().unwrap();
    let mut first = backup.next().unwrap().unwrap();
    first.read_exact(&mut [0; 100]).unwrap();
    (0..10).for_each(|_| grow(&Pins::default()));
    first.read_exact(&mut [0; 100]).expect("there is room for both so far");
    let pins = keep_from(A, log.next_offset().get());
    (0..35).for_each(|_| grow(&pins));

    let cause = first.read(&mut [0; 100]).unwrap_err().downcast::<Error>().unwrap();
    assert!(matches!(cause, Error::BackupOvertaken { .. }), "{cause}");
    assert!(backup.last().unwrap().is_err(), "no manifest follows a failure");
}

#[test]
fn a_backup_does_not_keep_the_folder_locked() {
    let disk = SimDisk::new(0);
    let log = open(&disk, SEGMENT_BYTES);
    fill(&log, A, 5);
    let backup = log.backup().unwrap();
    drop(log);
    let _reopened = open(&disk, SEGMENT_BYTES);
    let error = restore(backup, || 4096).1.unwrap_err();
    assert_eq!(error.to_string(), "the log was closed during the backup");
}

#[test]
fn a_file_that_is_shorter_than_it_says_is_an_error() {
    let error = BackupFile::new("a", 5, &b"abc"[..]).read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(error.to_string(), "\"a\" ends 2 bytes short of its stated length");
}
