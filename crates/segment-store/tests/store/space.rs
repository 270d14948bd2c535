//! The cap, the reserve, and a disk that somebody else fills.

use segment_store::disk::{Disk, SimDisk};
use segment_store::{Error, Log, Offset, Options, Pins, Snapshot, Store};

use crate::rig::*;

const MIB: u64 = 1 << 20;

fn capped(max_bytes: u64) -> Options {
    let mut options = Options::default();
    options.max_bytes = Some(max_bytes);
    options
}

/// A log in `bytes` of space, once by a cap and once by the size of the disk.
fn small_logs(bytes: u64) -> [(SimDisk, Log); 2] {
    [(u64::MAX, capped(bytes)), (bytes, Options::default())].map(|(capacity, options)| {
        let disk = SimDisk::new(0);
        disk.set_capacity(capacity);
        (disk.clone(), Log::open_on(disk, DIR, options).unwrap())
    })
}

/// Appends 4 KiB, a quarter of it in `B` and the rest in `A`.
fn add(log: &Log) -> Result<(), Error> {
    log.append(&batch(log, &[[A].as_slice(), &[A], &[A], &[B]].repeat(8)))
}

fn fill_the_room(log: &Log) {
    while log.maintain().unwrap().room_bytes > 0 {
        add(log).unwrap();
    }
}

fn take_all_free_space(disk: &SimDisk) {
    disk.set_capacity(disk.used_bytes());
}

#[test]
fn a_cap_that_is_too_small_is_refused_with_the_least() {
    let error = Log::open_on(SimDisk::new(0), DIR, capped(MIB - 1)).unwrap_err();
    assert_eq!(error.to_string(), "max_bytes is 1048575, but a log needs at least 1048576 bytes");
}

#[test]
fn a_small_space_takes_small_segments_and_is_never_exceeded() {
    for (disk, log) in small_logs(MIB) {
        assert_eq!(log.segment_max_bytes(), MIB / 16);
        fill_the_room(&log);
        let at_no_room = log.maintain().unwrap().used_bytes;
        assert!((MIB * 3 / 4..MIB * 3 / 4 + 8192).contains(&at_no_room), "{at_no_room}");
        let refusal = loop {
            assert!(disk.used_bytes() <= MIB);
            if let Err(error) = add(&log) {
                break error;
            }
        };
        assert!(matches!(refusal, Error::Full { .. }), "{refusal}");
        assert!(data_bytes(&disk) > MIB * 15 / 16, "the reserve was not spent");
        assert_eq!(replay(&log).intact(), Vec::from_iter(0..log.next_offset().get()));
    }
}

#[test]
fn three_snapshots_in_a_full_log_free_all_that_is_not_pinned() {
    for (disk, log) in small_logs(MIB) {
        fill_the_room(&log);
        let pinned = read(&log, &[B], ALL).intact();
        for _ in 0..3 {
            snapshot(&log, &keep_from(B, 0));
            assert!(disk.used_bytes() <= MIB);
        }
        assert_eq!(read(&log, &[A, B], ALL).intact(), pinned);
        assert!(log.maintain().unwrap().room_bytes > MIB / 2);
    }
}

#[test]
fn a_full_log_can_take_snapshots_for_ever() {
    for (disk, log) in small_logs(MIB) {
        fill_the_room(&log);
        let mut pins = keep_from(A, 0);
        pins.keep_from(B, Offset::ZERO);
        for _ in 0..100 {
            let start = log.next_offset();
            log.append(&batch(&log, &[[].as_slice(); 100])).unwrap();
            log.reclaim(&Snapshot::new(start..log.next_offset(), pins.clone())).unwrap();
        }
        assert!(files(&disk, ".mmm").len() < 20);
    }
}

/// Appends a snapshot of `len_bytes`, in many batches, and reclaims.
fn large_snapshot(log: &Log, len_bytes: u64, pins: Pins) {
    let (start, batch_bytes) = (log.next_offset(), 100 * (FRAME_BYTES - 8));
    for _ in 0..len_bytes / batch_bytes {
        log.append(&batch(log, &[[].as_slice(); 100])).unwrap();
    }
    log.reclaim(&Snapshot::new(start..log.next_offset(), pins).with_len_bytes(len_bytes)).unwrap();
}

#[test]
fn a_full_log_drains_although_its_state_has_tripled_to_twice_the_usual_reserve() {
    for (disk, log) in small_logs(4 * MIB) {
        large_snapshot(&log, 2 * MIB / 3, Pins::default());
        fill_the_room(&log);
        let log = Log::open_on(disk.kill(), DIR, capped(4 * MIB)).unwrap();
        assert_eq!(log.maintain().unwrap().room_bytes, 0, "the reserve outlasts a restart");
        let start = log.next_offset().get();
        large_snapshot(&log, 2 * MIB, Pins::default());
        assert!(replay(&log).intact().starts_with(&[start]), "there is no room for two copies");

        for _ in 0..3 {
            large_snapshot(&log, MIB / 16, Pins::default());
        }
        assert!(log.maintain().unwrap().room_bytes > 2 * MIB, "the reserve shrinks with the state");
        assert!(reserve_bytes(&disk) <= MIB + 3 * MIB / 16);
    }
}

#[test]
fn when_another_program_fills_the_disk_the_log_drains_on_its_reserve() {
    let disk = SimDisk::new(0);
    disk.set_capacity(4 * MIB);
    let log = open(&disk, 64 << 10);
    (0..100).for_each(|_| add(&log).unwrap());
    log.maintain().unwrap();
    assert_eq!(reserve_bytes(&disk), MIB);

    for _ in 0..100 {
        take_all_free_space(&disk);
        add(&log).unwrap();
    }
    assert_eq!(log.maintain().unwrap().room_bytes, 0);
    let pinned = read(&log, &[B], ALL).intact();
    take_all_free_space(&disk);
    let disk = disk.kill();
    let log = open(&disk, 64 << 10);
    for _ in 0..3 {
        snapshot(&log, &keep_from(B, 0));
    }
    assert_eq!(read(&log, &[A, B], ALL).intact(), pinned);

    disk.set_capacity(4 * MIB);
    assert!(log.maintain().unwrap().room_bytes > 2 * MIB);
    assert_eq!(reserve_bytes(&disk), MIB);
}

#[test]
fn with_the_reserve_spent_a_log_still_opens_and_drops_segments() {
    for (disk, log) in small_logs(MIB) {
        let mut pins = keep_from(A, 0);
        pins.keep_from(B, Offset::ZERO);
        fill_the_room(&log);
        let start = [(); 3].map(|()| snapshot(&log, &pins))[2];
        while add(&log).is_ok() {}
        take_all_free_space(&disk);

        let log = Log::open_on(disk.kill(), DIR, capped(MIB)).unwrap();
        let reclaim = |pins| log.reclaim(&Snapshot::new(offsets(start..start + 1), pins)).unwrap();
        assert!(matches!(add(&log), Err(Error::Full { .. })));
        reclaim(keep_from(A, 0));
        reclaim(Pins::default());
        add(&log).unwrap();
    }
}

#[test]
fn a_batch_that_the_reserve_cannot_hold_takes_none_of_it() {
    for (disk, log) in small_logs(MIB) {
        fill_the_room(&log);
        let before = reserve_bytes(&disk);
        let huge = batch(&log, &[[A].as_slice(); 4000]);
        assert!(matches!(log.append(&huge), Err(Error::Full { .. })));
        assert!(reserve_bytes(&disk) + 8192 >= before);
        add(&log).unwrap();
    }
}

#[test]
fn a_log_over_a_lowered_cap_is_full_and_can_drain() {
    let [(disk, log), _] = small_logs(2 * MIB);
    fill_the_room(&log);
    let disk = disk.kill();
    let log = Log::open_on(disk.clone(), DIR, capped(MIB)).unwrap();
    assert_eq!(log.maintain().unwrap().room_bytes, 0);
    for _ in 0..3 {
        snapshot(&log, &Pins::default());
    }
    assert!(log.maintain().unwrap().room_bytes > 0);
    while add(&log).is_ok() {}
    assert!(disk.used_bytes() <= MIB);
}

#[test]
fn the_reserve_starts_small_and_an_idle_log_touches_no_file() {
    let disk = SimDisk::new(0);
    let log = open(&disk, 64 * MIB);
    add(&log).unwrap();
    let space = log.maintain().unwrap();
    assert_eq!(reserve_bytes(&disk), MIB);
    let before = disk.operations();
    assert_eq!((log.maintain().unwrap(), disk.operations()), (space, before));
}

#[test]
fn a_full_store_refuses_offers_until_messages_are_consumed() {
    let store = Store::open_on(SimDisk::new(0), DIR, capped(MIB)).unwrap();
    let topic = store.topic("t");
    topic.subscribe("c").unwrap();
    for _ in 0..3 {
        let offered = (0..).take_while(|_| topic.offer([7; 4000]).is_ok()).count();
        assert!(offered > 150, "{offered}");
        assert!(matches!(topic.offer([7; 4000]), Err(Error::Full { .. })));
        for _ in 0..offered {
            topic.commit("c", topic.peek("c").unwrap().unwrap().offset()).unwrap();
        }
    }
}

/// An empty disk that reports its size.
fn disk_of(size_bytes: u64) -> SimDisk {
    let disk = SimDisk::new(0);
    disk.set_size(size_bytes);
    disk
}

fn leaving(min_free_bytes: u64) -> Options {
    let mut options = Options::default();
    options.min_free_bytes = Some(min_free_bytes);
    options
}

#[track_caller]
fn expect_to_drain(log: &Log) {
    assert_eq!(log.maintain().unwrap().room_bytes, 0);
    for _ in 0..3 {
        large_snapshot(log, MIB / 16, Pins::default());
    }
    assert!(log.maintain().unwrap().room_bytes > MIB / 2);
}

#[test]
fn the_margin_is_a_tenth_of_the_disk_up_to_2_gib_and_half_of_what_is_left() {
    const GIB: u64 = 1 << 30;
    for (size, free, options, margin) in [
        (10 * GIB, 10 * GIB, Options::default(), GIB),
        (10 * GIB, 5 * GIB, Options::default(), GIB),
        (4000 * GIB, 4000 * GIB, Options::default(), 2 * GIB),
        (4000 * GIB, 3 * GIB, Options::default(), 3 * GIB / 2),
        (10 * GIB, 10 * GIB, capped(20 * GIB), GIB),
        (10 * GIB, 10 * GIB, leaving(7 * GIB), 7 * GIB),
        (10 * GIB, 10 * GIB, leaving(0), 0),
    ] {
        let disk = disk_of(size);
        disk.set_capacity(free);
        let space = Log::open_on(disk, DIR, options).unwrap().maintain().unwrap();
        assert_eq!(space.used_bytes + space.room_bytes, free - margin - 224 * MIB, "{size} {free}");
    }
}

#[test]
fn a_log_that_spends_even_its_reserve_leaves_the_margin_free() {
    let disk = disk_of(5 * MIB);
    let log = Log::open_on(disk.clone(), DIR, Options::default()).unwrap();
    fill_the_room(&log);
    while add(&log).is_ok() {
        log.maintain().unwrap();
    }
    assert!((4 * MIB..=9 * MIB / 2).contains(&disk.used_bytes()), "{}", disk.used_bytes());

    // A cluster's follower goes on appending, however often it is restarted.
    for _ in 0..5 {
        let log = Log::open_on(disk.kill(), DIR, Options::default()).unwrap();
        log.maintain().unwrap();
        while add(&log).is_ok() {}
    }
    assert!(disk.used_bytes() <= 5 * MIB - MIB / 4, "{}", disk.used_bytes());
}

#[test]
fn the_margin_stays_free_while_another_program_fills_the_disk() {
    let (disk, mut capacity) = (disk_of(10 * MIB), 10 * MIB);
    let log = Log::open_on(disk.clone(), DIR, Options::default()).unwrap();
    while log.maintain().unwrap().room_bytes > 0 {
        add(&log).unwrap();
        capacity -= 4096;
        disk.set_capacity(capacity);
    }
    // The open segment may have claimed its space before the other program came.
    let free_bytes = capacity - disk.used_bytes();
    assert!(free_bytes >= MIB - log.segment_max_bytes(), "{free_bytes}");
    take_all_free_space(&disk);
    expect_to_drain(&log);
}

#[test]
fn a_log_that_was_filled_with_no_margin_opens_and_drains_with_or_without_its_reserve() {
    for is_restored_backup in [false, true] {
        let disk = disk_of(8 * MIB);
        let log = Log::open_on(disk.clone(), DIR, leaving(0)).unwrap();
        fill_the_room(&log);
        let (end, disk) = (log.next_offset().get(), disk.kill());
        if is_restored_backup {
            disk.remove(format!("{DIR}/reserve").as_ref()).unwrap();
            disk.set_capacity(disk.used_bytes() + MIB / 2);
        }
        let log = Log::open_on(disk, DIR, Options::default()).unwrap();
        assert_eq!(replay(&log).intact(), Vec::from_iter(0..end));
        expect_to_drain(&log);
    }
}
