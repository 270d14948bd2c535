//! Damage to files at rest costs only the records that it hit, and is reported.

use std::path::Path;

use segment_store::disk::{Disk, Fault, SimDisk};
use segment_store::{Batch, Damage, Log, Offset, QueueId};

use crate::rig::*;

const RECORDS: u64 = 12;
const PER_SEGMENT: u64 = 6;
const SEGMENT_BYTES: u64 = PER_SEGMENT * FRAME_BYTES;

/// Two segments, each of three batches of two records. Even offsets are in `A`, odd ones in `B`.
pub(crate) fn stopped(is_clean: bool) -> SimDisk {
    let disk = SimDisk::new(0);
    let log = open(&disk, SEGMENT_BYTES);
    (0..RECORDS / 2).for_each(|_| append(&log, &[&[A], &[B]]));
    if is_clean {
        log.close().unwrap();
    }
    disk.kill()
}

pub(crate) fn position_of(offset: u64) -> u64 {
    HEADER_BYTES + offset % PER_SEGMENT * FRAME_BYTES
}

#[track_caller]
fn assert_loses(log: &Log, end: u64, lost: &[u64], cause: Damage) {
    let kept = Vec::from_iter((0..end).filter(|offset| !lost.contains(offset)));
    for seen in [replay(log), read(log, &[A, B], ALL)] {
        assert_eq!((&seen.records, seen.lost().as_slice()), (&kept, lost));
        assert!(seen.losses.iter().all(|loss| loss.cause() == cause), "{seen:?}");
    }
}

#[test]
fn a_flipped_bit_anywhere_in_a_segment_costs_that_record_alone() {
    for has_index in [true, false] {
        for position in 0..HEADER_BYTES + SEGMENT_BYTES {
            let disk = stopped(true);
            flip(&disk, &files(&disk, ".mmm")[1], position);
            if !has_index {
                disk.remove(&files(&disk, ".idx")[1]).unwrap();
            }
            let hit = position.checked_sub(HEADER_BYTES).map(|at| PER_SEGMENT + at / FRAME_BYTES);
            assert_loses(&open(&disk, SEGMENT_BYTES), RECORDS, hit.as_slice(), Damage::Checksum);
        }
    }
}

#[test]
fn after_a_kill_bad_bytes_are_a_torn_tail_only_in_the_last_batch() {
    for position in HEADER_BYTES..HEADER_BYTES + SEGMENT_BYTES {
        let disk = stopped(false);
        flip(&disk, &files(&disk, ".mmm")[1], position);
        let log = open(&disk, SEGMENT_BYTES);
        match PER_SEGMENT + (position - HEADER_BYTES) / FRAME_BYTES {
            10.. => assert_loses(&log, 10, &[], Damage::Checksum),
            hit => assert_loses(&log, RECORDS, &[hit], Damage::Checksum),
        }
    }
}

#[test]
fn one_frame_of_a_torn_batch_vouches_for_the_batch_before_it_however_often_recovery_runs() {
    for operation in 0.. {
        let disk = stopped(false);
        for offset in [9, 10] {
            flip(&disk, &files(&disk, ".mmm")[1], position_of(offset));
        }
        disk.fail_after(operation, Fault::Halt);
        let is_past_recovery = Log::open_on(disk.clone(), DIR, options(SEGMENT_BYTES)).is_ok();
        let log = open(&disk.kill(), SEGMENT_BYTES);
        assert_loses(&log, 10, &[9], Damage::Checksum);
        fill(&log, A, 2);
        assert_loses(&log, RECORDS, &[9], Damage::Checksum);
        if is_past_recovery {
            break;
        }
    }
}

#[test]
fn a_truncated_segment_costs_the_records_past_the_cut() {
    for len_bytes in (0..HEADER_BYTES + SEGMENT_BYTES).step_by(7) {
        let disk = stopped(true);
        disk.open(&files(&disk, ".mmm")[0]).unwrap().truncate(len_bytes).unwrap();
        let lost =
            Vec::from_iter(len_bytes.saturating_sub(HEADER_BYTES) / FRAME_BYTES..PER_SEGMENT);
        assert_loses(&open(&disk, SEGMENT_BYTES), RECORDS, &lost, Damage::Truncated);
    }
}

#[test]
fn a_missing_segment_is_reported_by_name_to_the_queues_that_it_had() {
    let disk = stopped(true);
    let path = &files(&disk, ".mmm")[0];
    disk.remove(path).unwrap();
    let log = open(&disk, SEGMENT_BYTES);
    assert_loses(&log, RECORDS, &[0, 1, 2, 3, 4, 5], Damage::Missing);
    let seen = read(&log, &[B], ALL);
    assert_eq!((seen.lost(), seen.losses[0].path()), (vec![1, 3, 5], path.as_path()));
}

#[test]
fn the_loss_of_the_segment_that_was_open_is_reported() {
    let disk = stopped(false);
    disk.remove(&files(&disk, ".mmm")[1]).unwrap();
    assert_loses(&open(&disk, SEGMENT_BYTES), 7, &[6], Damage::Missing);
}

#[test]
fn damage_to_an_index_or_a_manifest_costs_nothing_and_is_mended() {
    let harms: [fn(&SimDisk, &Path, u64); 3] = [
        flip,
        |disk, path, position| disk.open(path).unwrap().truncate(position).unwrap(),
        |disk, path, _| disk.remove(path).unwrap(),
    ];
    let healthy = stopped(true);
    for path in [".idx", ".0", ".1"].into_iter().flat_map(|suffix| files(&healthy, suffix)) {
        let bytes = contents(&healthy, &path);
        for (position, harm) in (0..bytes.len() as u64).flat_map(|at| harms.map(|harm| (at, harm)))
        {
            let disk = stopped(true);
            harm(&disk, &path, position);
            assert_loses(&open(&disk, SEGMENT_BYTES), RECORDS, &[], Damage::Checksum);
            if path.extension().unwrap() == "idx" {
                assert_eq!(contents(&disk, &path), bytes);
            }
            let [first, second] = [".0", ".1"].map(|copy| contents(&disk, &files(&disk, copy)[0]));
            assert_eq!(first, second);
        }
    }
}

#[test]
fn the_index_of_another_segment_is_not_believed() {
    let disk = stopped(true);
    let indexes = files(&disk, ".idx");
    disk.rename(&indexes[0], &indexes[1]).unwrap();
    assert_loses(&open(&disk, SEGMENT_BYTES), RECORDS, &[], Damage::Checksum);
}

#[test]
fn a_bad_sector_met_in_recovery_costs_the_records_on_its_page() {
    let disk = SimDisk::new(0);
    fill(&open(&disk, 1 << 20), A, 100);
    disk.spoil_sector(&files(&disk, ".mmm")[0], 5000).unwrap();
    let on_page = (4096 - HEADER_BYTES) / FRAME_BYTES..=(8191 - HEADER_BYTES) / FRAME_BYTES;
    assert_loses(&open(&disk.kill(), 1 << 20), 100, &Vec::from_iter(on_page), Damage::Checksum);
}

/// The simulated disk panics where a mapping would raise a signal.
#[test]
fn a_bad_sector_under_a_backlog_costs_the_records_on_its_page() {
    for position in [5000, (128 << 10) - 1, 128 << 10, 200_000] {
        let disk = SimDisk::new(0);
        let log = open(&disk, 1 << 20);
        append(&log, &[&[A][..]; 2100]);
        log.close().unwrap();
        disk.spoil_sector(&files(&disk, ".mmm")[0], position).unwrap();
        let [first, last] = [position & !4095, position | 4095].map(|at| at - HEADER_BYTES);
        let on_page = Vec::from_iter(first / FRAME_BYTES..=last / FRAME_BYTES);
        assert_loses(&open(&disk.kill(), 1 << 20), 2100, &on_page, Damage::Checksum);
    }
}

#[test]
fn a_file_that_cannot_be_opened_for_a_moment_loses_nothing() {
    for operation in 0..4 {
        let disk = stopped(true);
        let log = open(&disk, SEGMENT_BYTES);
        read(&log, &[QueueId::new(3)], ALL).intact();
        disk.fail_after(operation, Fault::Error);
        assert_eq!(read(&log, &[A, B], ALL).intact(), Vec::from_iter(0..RECORDS));
    }
}

#[test]
fn a_payload_that_holds_real_frames_never_passes_for_them() {
    let model = stopped(true);
    let frames = contents(&model, &files(&model, ".mmm")[0]);
    for padding in 0..8 {
        let disk = SimDisk::new(1);
        let log = open(&disk, 1 << 20);
        let mut batch = Batch::new(Offset::ZERO);
        batch.push(&[A], |body| body.extend([&vec![0; padding], &frames[..]].concat()));
        log.append(&batch).unwrap();
        fill(&log, A, 1);
        flip(&disk, &files(&disk, ".mmm")[0], HEADER_BYTES + 9);
        assert_loses(&open(&disk.kill(), 1 << 20), 2, &[0], Damage::Checksum);
    }
}

#[test]
fn a_loss_is_still_reported_after_its_segment_is_rewritten_and_the_power_is_cut() {
    for (has_index, snapshots) in (4..12).flat_map(|count| [(true, count), (false, count)]) {
        let disk = stopped(true);
        flip(&disk, &files(&disk, ".mmm")[0], position_of(2) + 50);
        if !has_index {
            disk.remove(&files(&disk, ".idx")[0]).unwrap();
        }
        let log = open(&disk, SEGMENT_BYTES);
        for _ in 0..snapshots {
            snapshot(&log, &keep_from(A, 0));
        }
        let log = open(&disk.cut_power(), SEGMENT_BYTES);
        assert_eq!(read(&log, &[B], ALL).records, []);
        let seen = read(&log, &[A], ALL);
        // An index that is rebuilt cannot tell the lost record from those reclaimed beside it.
        assert!([&[2][..], &[1, 2, 3]].contains(&&*seen.lost()), "{seen:?}");
        assert_eq!(seen.records, [0, 4, 6, 8, 10]);
    }
}
