//! Appending and reading.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use fastrand::Rng;
use segment_store::disk::{Fault, SimDisk};
use segment_store::{Batch, Error, Log, Offset, Pins, QueueId, ReplayCursor};

use crate::rig::*;

#[test]
fn reads_match_a_plain_search_across_segments_and_reopenings() {
    let dir = tempfile::tempdir().unwrap();
    let mut rng = Rng::with_seed(1);
    let mut records: Vec<Vec<QueueId>> = Vec::new();
    let queues = |rng: &mut Rng, most| {
        let count = rng.usize(..=most);
        Vec::from_iter((0..count).map(|_| QueueId::new(rng.u64(..20).wrapping_neg())))
    };
    for round in 0..4 {
        let log = Log::open(dir.path(), options(20_000)).unwrap();
        for _ in 0..40 {
            let added = Vec::from_iter((0..rng.usize(1..20)).map(|_| queues(&mut rng, 3)));
            append(&log, &Vec::from_iter(added.iter().map(Vec::as_slice)));
            records.extend(added);
            for most in [1, 3, 30] {
                let wanted = queues(&mut rng, most);
                let start = rng.u64(..records.len() as u64);
                let range = start..start + [1, 30, 10_000][rng.usize(..3)];
                let named = (0..).zip(&records).filter(|(offset, queues)| {
                    range.contains(offset) && queues.iter().any(|queue| wanted.contains(queue))
                });
                let expected = Vec::from_iter(named.map(|(offset, _)| offset));
                assert_eq!(read(&log, &wanted, range).intact(), expected);
            }
        }
        assert_eq!(replay(&log).intact(), Vec::from_iter(0..records.len() as u64));
        if round % 2 == 0 {
            log.close().unwrap();
        }
    }
}

#[test]
fn thousands_of_queues_are_merged_in_order_before_and_after_sealing() {
    let log = open(&SimDisk::new(0), 64 << 20);
    let queues = Vec::from_iter((0..3000).map(QueueId::new));
    for _ in 0..10 {
        append(&log, &Vec::from_iter(queues.chunks(1).rev()));
    }
    let check = || {
        assert_eq!(read(&log, &queues, 5..29_990).intact(), Vec::from_iter(5..29_990));
        assert_eq!(read(&log, &[A], ALL).intact(), Vec::from_iter((2998..30_000).step_by(3000)));
    };
    check();
    log.close().unwrap();
    check();
}

#[test]
fn a_read_stops_when_it_is_told_to() {
    let log = open(&SimDisk::new(0), 512);
    fill(&log, A, 20);
    for wanted in 1..=20 {
        let mut visits = 0;
        let visited = log.read(&[A], offsets(ALL), |_| {
            visits += 1;
            if visits == wanted { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        visited.unwrap();
        assert_eq!(visits, wanted);
    }
}

#[test]
fn records_of_any_size_come_back_whole() {
    let dir = tempfile::tempdir().unwrap();
    let bodies = Vec::from_iter((0..20).chain([300_000, 5_000_000]).map(|len| vec![0xa5; len]));
    let log = Log::open(dir.path(), options(4096)).unwrap();
    for body in &bodies {
        let mut batch = Batch::new(log.next_offset());
        batch.push(&[A], |out| out.extend_from_slice(body));
        log.append(&batch).unwrap();
    }
    drop(log);
    let log = Log::open(dir.path(), options(4096)).unwrap();
    let (mut replayed, mut read) = (Vec::new(), Vec::new());
    log.replay(|record| replayed.push(record.unwrap().body().to_vec())).unwrap();
    let visited = log.read(&[A], offsets(ALL), |record| {
        read.push(record.unwrap().body().to_vec());
        ControlFlow::Continue(())
    });
    visited.unwrap();
    assert!(replayed == bodies && read == bodies);
}

#[test]
fn a_batch_that_starts_elsewhere_is_refused_and_harms_nothing() {
    let log = open(&SimDisk::new(0), 4096);
    let first = batch(&log, &[&[A]]);
    log.append(&first).unwrap();
    assert!(matches!(log.append(&first), Err(Error::OutOfOrder { .. })));
    assert!(matches!(log.append(&Batch::new(Offset::new(2))), Err(Error::OutOfOrder { .. })));
    fill(&log, A, 1);
    assert_eq!(replay(&log).intact(), [0, 1]);
}

#[test]
fn a_batch_costs_one_write_and_one_sync_and_an_empty_one_nothing() {
    let disk = SimDisk::new(0);
    let log = open(&disk, 1 << 20);
    fill(&log, A, 1);
    let before = disk.operations();
    append(&log, &[&[A], &[B], &[]]);
    append(&log, &[]);
    assert_eq!(disk.operations() - before, 2);
}

#[test]
fn a_failed_write_or_sync_shows_nothing_and_poisons_the_log() {
    for operation in 0..2 {
        let disk = SimDisk::new(0);
        let log = open(&disk, 4096);
        fill(&log, A, 1);
        disk.fail_after(operation, Fault::Error);
        let batch = batch(&log, &[&[A]]);
        let error = log.append(&batch).unwrap_err();
        assert!(error.to_string().contains("000000000001.mmm"), "{error}");
        assert!(matches!(log.append(&batch), Err(Error::Poisoned { .. })));
        assert!(matches!(log.close(), Err(Error::Poisoned { .. })));
        assert_eq!(read(&log, &[A], ALL).intact(), [0]);
    }
}

#[test]
fn a_full_disk_refuses_a_batch_and_takes_it_once_there_is_room() {
    for capacity in (200..3000).step_by(37).chain((16_000..20_000).step_by(37)) {
        let disk = SimDisk::new(0);
        let log = open(&disk, 512);
        disk.set_capacity(capacity);
        let refusal = (0..100).find_map(|_| log.append(&batch(&log, &[&[A]])).err());
        assert!(matches!(refusal, Some(Error::Full { .. })), "{refusal:?}");
        let taken = log.next_offset().get();
        assert_eq!(read(&log, &[A], ALL).intact(), Vec::from_iter(0..taken));

        disk.set_capacity(u64::MAX);
        fill(&log, A, 5);
        assert_eq!(replay(&open(&disk.cut_power(), 512)).intact(), Vec::from_iter(0..taken + 5));
    }
}

#[test]
fn a_closed_log_can_be_read_but_not_written() {
    let log = open(&SimDisk::new(0), 4096);
    fill(&log, A, 2);
    log.close().unwrap();
    log.close().unwrap();
    assert!(matches!(log.append(&batch(&log, &[&[A]])), Err(Error::Closed { .. })));
    assert_eq!(read(&log, &[A], ALL).intact(), [0, 1]);
}

#[test]
fn a_segment_of_many_postings_is_sealed_before_its_index_outgrows_memory() {
    let disk = SimDisk::new(0);
    let log = open(&disk, 64 << 20);
    append(&log, &[&Vec::from_iter((0..1 << 18).map(QueueId::new))]);
    fill(&log, A, 1);
    assert_eq!(files(&disk, ".mmm").len(), 2);
    assert_eq!(read(&log, &[A], ALL).intact(), [0, 1]);
}

#[test]
fn pinned_records_stay_readable_while_other_threads_append_and_reclaim() {
    let dir = tempfile::tempdir().unwrap();
    let log = Log::open(dir.path(), options(4096)).unwrap();
    let is_done = AtomicBool::new(false);
    let until_done = |step: &dyn Fn()| {
        while !is_done.load(Ordering::Relaxed) {
            step();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            until_done(&|| {
                let end = log.next_offset().get();
                assert_eq!(read(&log, &[A], 0..end).intact(), Vec::from_iter((0..end).step_by(8)));
                read(&log, &[B], ALL).intact();
            })
        });
        scope.spawn(|| {
            until_done(&|| {
                let end = log.next_offset();
                log.reclaim(&segment_store::Snapshot::new(end..end, keep_from(A, 0))).unwrap();
            })
        });
        let records: [&[QueueId]; 8] = [&[A], &[B], &[B], &[B], &[B], &[B], &[B], &[B]];
        let appended = (0..200).try_for_each(|_| log.append(&batch(&log, &records)));
        is_done.store(true, Ordering::Relaxed);
        appended.unwrap();
    });
    assert!(read(&log, &[B], ALL).intact().len() < 1400, "nothing was reclaimed");
}

#[test]
fn a_replay_in_steps_keeps_up_with_appends_and_knows_when_it_is_overtaken() {
    let (disk, mut rng) = (SimDisk::new(0), Rng::with_seed(2));
    let (mut log, queue) = (open(&disk, 4096), QueueId::new(1));
    let (mut place, mut seen) = (ReplayCursor::at(Offset::ZERO), Vec::new());
    for round in 0..300 {
        fill(&log, queue, rng.u64(..8));
        if round % 50 == 49 {
            drop(log);
            log = open(&disk, 4096);
        }
        if rng.u8(..10) == 0 {
            place = ReplayCursor::at(place.next());
        }
        let stop = if round < 299 { seen.len() + rng.usize(1..10) } else { usize::MAX };
        let step = log.replay_from(&mut place, |found| {
            let record = found.unwrap();
            assert_eq!(record.body(), body(record.offset()));
            seen.push(record.offset().get());
            if seen.len() < stop { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        assert!(step.unwrap() && seen.len() <= stop);
        assert_eq!(place.next().get(), seen.len() as u64);
    }
    assert_eq!(seen, Vec::from_iter(0..log.next_offset().get()));

    while log.replay_start() <= place.next() {
        fill(&log, queue, 100);
        snapshot(&log, &Pins::default());
    }
    assert!(!log.replay_from(&mut place, |_| panic!("records are missing before this")).unwrap());
}
