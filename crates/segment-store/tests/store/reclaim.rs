//! Snapshots move the replay start, and what they do not pin goes.

use std::ops::ControlFlow;

use segment_store::disk::{Disk, SimDisk};
use segment_store::{Error, Offset, Pins, Snapshot};

use crate::rig::*;

const PER_SEGMENT: u64 = 32;
const SEGMENT_BYTES: u64 = PER_SEGMENT * (FRAME_BYTES + ROW_BYTES);

#[test]
fn the_replay_start_waits_for_a_second_snapshot_in_a_later_segment() {
    let disk = SimDisk::new(0);
    let log = open(&disk, 1 << 20);
    fill(&log, A, 10);
    snapshot(&log, &Pins::default());
    let second = snapshot(&log, &Pins::default());
    assert_eq!(replay(&log).intact()[0], 0);

    let log = open(&disk.kill(), 1 << 20);
    snapshot(&log, &Pins::default());
    assert_eq!(replay(&log).intact(), [second, second + 1]);
}

#[test]
fn losing_any_one_segment_leaves_a_whole_snapshot_to_replay() {
    for (gap, span) in [(0, 1), (5, 3), (20, 20), (1, 31), (70, 2), (3, 50)] {
        for victim in 0.. {
            let disk = SimDisk::new(0);
            let log = open(&disk, SEGMENT_BYTES);
            let snapshots = [(); 8].map(|()| {
                fill(&log, A, gap);
                let start = log.next_offset().get();
                fill(&log, B, span);
                log.reclaim(&Snapshot::new(offsets(start..start + span), Pins::default())).unwrap();
                start..start + span
            });
            log.close().unwrap();
            assert!(replay(&log).intact()[0] >= snapshots[3].start, "the replay start lags");
            let disk = disk.kill();
            let Some(victim) = files(&disk, ".mmm").into_iter().nth(victim) else { break };
            disk.remove(&victim).unwrap();
            let replayed = replay(&open(&disk, SEGMENT_BYTES)).records;
            assert!(
                snapshots.into_iter().any(|mut records| records.all(|r| replayed.contains(&r)))
            );
        }
    }
}

#[test]
fn a_quiet_log_stays_far_below_the_size_of_one_segment() {
    let disk = SimDisk::new(0);
    let log = open(&disk, 4 << 20);
    for _ in 0..300 {
        append(&log, &[[A].as_slice(); 50]);
        snapshot(&log, &Pins::default());
        assert!(disk.used_bytes() < 320 << 10, "{}", disk.used_bytes());
    }
}

#[test]
fn scattered_old_records_cost_their_own_size_and_few_files() {
    let disk = SimDisk::new(0);
    let log = open(&disk, SEGMENT_BYTES);
    let (mut pins, mut kept) = (Pins::default(), Vec::new());
    for _ in 0..150 {
        pins.keep(A, log.next_offset());
        kept.push(log.next_offset().get());
        append(&log, &[&[A, B]]);
        append(&log, &[[A].as_slice(); 30]);
        snapshot(&log, &pins);
        let live_bytes = kept.len() as u64 * FRAME_BYTES;
        assert!(data_bytes(&disk) <= 2 * live_bytes + 4 * SEGMENT_BYTES, "{}", data_bytes(&disk));
        assert!(files(&disk, ".mmm").len() as u64 <= 6 + 4 * live_bytes / SEGMENT_BYTES);
    }
    let log = open(&disk.cut_power(), SEGMENT_BYTES);
    assert_eq!(read(&log, &[B], ALL).intact(), kept);
    assert!(
        kept.into_iter().all(|offset| read(&log, &[A], offset..offset + 1).intact() == [offset])
    );
    assert!(replay(&log).intact().len() as u64 <= 3 * PER_SEGMENT);
}

#[test]
fn a_backlog_is_left_alone_until_it_is_consumed() {
    let disk = SimDisk::new(0);
    let log = open(&disk, SEGMENT_BYTES);
    fill(&log, A, 20 * PER_SEGMENT);
    let backlog = files(&disk, ".mmm");
    for _ in 0..4 {
        snapshot(&log, &keep_from(A, 0));
    }
    assert_eq!(files(&disk, ".mmm")[..20], backlog);

    snapshot(&log, &keep_from(A, 15 * PER_SEGMENT));
    assert_eq!(read(&log, &[A], ALL).intact(), Vec::from_iter(15 * PER_SEGMENT..20 * PER_SEGMENT));
    snapshot(&log, &Pins::default());
    assert!(data_bytes(&disk) <= 4 * SEGMENT_BYTES);
}

#[test]
fn reclaiming_again_with_nothing_new_touches_no_file() {
    let disk = SimDisk::new(0);
    let log = open(&disk, SEGMENT_BYTES);
    fill(&log, A, 5 * PER_SEGMENT);
    let start = [(); 4].map(|()| snapshot(&log, &keep_from(A, 40)))[3];
    let again = Snapshot::new(offsets(start..start + 1), keep_from(A, 40));
    log.reclaim(&again).unwrap();
    let before = disk.operations();
    log.reclaim(&again).unwrap();
    assert_eq!(disk.operations(), before);
}

#[test]
fn a_reused_file_shows_none_of_its_old_records() {
    let disk = SimDisk::new(0);
    let log = open(&disk, SEGMENT_BYTES);
    for _ in 0..5 {
        fill(&log, A, PER_SEGMENT - 1);
        snapshot(&log, &Pins::default());
    }
    fill(&log, B, 1);
    let newest = contents(&disk, files(&disk, ".mmm").last().unwrap());
    assert!(newest[2000..].iter().any(|byte| *byte != 0), "the file was not reused");
    let log = open(&disk.cut_power(), SEGMENT_BYTES);
    assert_eq!(log.next_offset().get(), 5 * PER_SEGMENT + 1);
    replay(&log).intact();
}

#[test]
fn a_read_keeps_its_segments_while_they_are_reclaimed() {
    let disk = SimDisk::new(0);
    let log = open(&disk, SEGMENT_BYTES);
    fill(&log, A, 2 * PER_SEGMENT + 2);
    let first = files(&disk, ".mmm").remove(0);
    snapshot(&log, &Pins::default());
    let mut count = 0;
    let visited = log.read(&[A], offsets(ALL), |record| {
        if count == 0 {
            fill(&log, B, PER_SEGMENT);
            snapshot(&log, &Pins::default());
            fill(&log, B, 3 * PER_SEGMENT);
        }
        assert_eq!(record.unwrap().body(), body(Offset::new(count)));
        count += 1;
        ControlFlow::Continue(())
    });
    visited.unwrap();
    assert_eq!(count, 2 * PER_SEGMENT + 2);
    snapshot(&log, &Pins::default());
    log.close().unwrap();
    assert!(!files(&disk, ".mmm").contains(&first));
}

#[test]
fn a_snapshot_that_is_not_durable_or_not_the_newest_is_refused() {
    let log = open(&SimDisk::new(0), SEGMENT_BYTES);
    fill(&log, A, 5);
    let reclaim = |records| log.reclaim(&Snapshot::new(offsets(records), Pins::default()));
    assert!(matches!(reclaim(4..6), Err(Error::SnapshotNotDurable { .. })));
    reclaim(4..5).unwrap();
    assert!(matches!(reclaim(2..3), Err(Error::StaleSnapshot { .. })));
}

#[test]
fn large_segments_that_one_queue_pins_stay_whole_and_shrink_as_its_tail_does() {
    let disk = SimDisk::new(0);
    let log = open(&disk, 1 << 20);
    let topics = [3, 9, 5].map(|topic| [segment_store::QueueId::new(topic), A]);
    let records = Vec::from_iter((0..600).map(|index| topics[index % 3].as_slice()));
    (0..50).for_each(|_| append(&log, &records));
    let written = files(&disk, ".mmm");
    snapshot(&log, &keep_from(A, 0));
    append(&log, &[[B].as_slice(); 8000]);
    snapshot(&log, &keep_from(A, 0));
    assert_eq!(log.replay_start().get(), 30_000);
    assert!(written.iter().all(|file| files(&disk, ".mmm").contains(file)));
    assert!(read(&log, &topics[1][..1], ALL).intact().into_iter().eq((1..30_000).step_by(3)));

    snapshot(&log, &keep_from(A, 10_000));
    assert!(read(&log, &[A], ALL).intact().into_iter().eq(10_000..30_000));
}
