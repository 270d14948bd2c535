//! Damaged stores, and folders that are restored from an older copy.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use broker_cluster::{NodeId, Term};
use broker_core::Persistence;
use segment_store::disk::Disk;
use segment_store::{Corruption, Log, Offset, Pins, Record, Snapshot};

use crate::rig::{DIR, LOG, QUEUE, Rig, collect, eventually};

const RECORDS: u8 = 40;
/// The record that is too large for one frame.
const HUGE: u8 = 30;

fn body(fill: u8) -> Vec<u8> {
    vec![0x80 | fill; if fill == HUGE { 4 << 20 } else { 10 << 10 }]
}

/// Flips a byte of each record in `flipped`, and removes the files that hold those in `removed`.
fn spoil(rig: &mut Rig, id: NodeId, flipped: &[u8], removed: &[u8]) {
    rig.stop(id);
    let disk = rig.disk(id);
    for (path, bytes) in rig.files(id, DIR) {
        let find = |fill: &u8| bytes.chunks(1024).position(|chunk| chunk == [0x80 | fill; 1024]);
        for chunk in flipped.iter().filter_map(find) {
            let file = disk.open(&path).unwrap();
            file.write_at(&[0], chunk as u64 * 1024).and_then(|()| file.sync()).unwrap();
        }
        if removed.iter().any(|fill| find(fill).is_some()) {
            disk.remove(&path).unwrap();
        }
    }
    rig.start(id);
}

/// Checks that a replay and a read each give every record in order, but for those that are `lost`.
fn check(log: &Term, lost: &[u8]) {
    let note = |seen: &mut Vec<_>, found: Result<Record<'_>, Corruption>| match found {
        Ok(record) => seen.push(Ok(record.body() == body(record.offset().get() as u8))),
        Err(damage) => seen.push(Err(damage.offsets())),
    };
    let (mut replayed, mut read) = (Vec::new(), Vec::new());
    log.replay(&mut |found| note(&mut replayed, found)).unwrap();
    // A record at a time, so that reads begin and end inside what is missing.
    for first in (0..RECORDS.into()).map(Offset::new) {
        let mut visit = |found: Result<Record<'_>, _>| {
            note(&mut read, found);
            ControlFlow::Break(())
        };
        log.read(&[QUEUE], first..Offset::MAX, &mut visit).unwrap();
    }
    let expected = Vec::from_iter((0..RECORDS).map(|fill| {
        let offset = Offset::new(fill.into());
        if lost.contains(&fill) { Err(offset..offset.next()) } else { Ok(true) }
    }));
    assert_eq!((&replayed, &read), (&expected, &expected));
}

#[test]
fn what_is_damaged_on_the_leader_is_read_from_whichever_node_has_it() {
    let mut rig = Rig::of_three();
    rig.commit_each((0..RECORDS).map(body));
    rig.settle();
    spoil(&mut rig, 1, &[2, 3, HUGE], &[10, 14]);
    spoil(&mut rig, 2, &[2, 10, 14], &[]);
    spoil(&mut rig, 3, &[3, 10], &[]);
    assert_eq!(rig.view(1, 1).error, None);

    let log = rig.elect(1);
    check(&log, &[10]);
    let mut all = BTreeMap::new();
    log.read(&[QUEUE], Offset::new(11)..Offset::MAX, &mut collect(&mut all)).unwrap();
    assert!(all.into_values().eq((11..RECORDS).map(body)));
    assert!(rig.view(2, 1).error.unwrap().contains("damaged"));
}

#[test]
fn a_record_is_not_given_up_while_those_who_have_it_do_not_answer() {
    let mut rig = Rig::of_three();
    rig.commit(&[body(0)]);
    rig.settle();
    spoil(&mut rig, 1, &[0], &[]);
    let log = rig.elect(1);
    // Calls to them fail at once, long before the leader notices that it has no majority.
    [2, 3].into_iter().for_each(|id| rig.cut_power(id));
    let read = log.read(&[QUEUE], Offset::ZERO..Offset::MAX, &mut |_| ControlFlow::Continue(()));
    assert!(read.is_err() && log.epoch().has_ended());
}

#[test]
fn a_replay_begins_at_a_later_snapshot_if_the_others_have_reclaimed_what_is_damaged() {
    let mut rig = Rig::of_three();
    rig.commit_each((0..HUGE).map(body));
    rig.settle();
    // As if this node had crashed before the reclaims that the others have made.
    let free = |rig: &mut Rig, id| {
        rig.stop(id);
        let log = Log::open_on(rig.disk(id), DIR, Default::default()).unwrap();
        for first in [10, 20, 29].map(Offset::new) {
            log.reclaim(&Snapshot::new(first..first.next(), Pins::default())).unwrap();
        }
        let start = log.replay_start();
        drop(log);
        rig.start(id);
        start
    };
    let starts = [2, 3].map(|id| free(&mut rig, id));
    spoil(&mut rig, 1, &[1], &[]);

    let mut replayed = Vec::new();
    eventually("a whole replay", || {
        replayed.clear();
        rig.elect(1).replay(&mut |found| replayed.push(found.unwrap().offset())).ok()
    });
    assert!(starts.contains(&replayed[0]) && replayed[0] > Offset::new(1));
    assert_eq!(replayed, Vec::from_iter((replayed[0].get()..HUGE.into()).map(Offset::new)));
}

#[test]
fn a_damaged_leader_leaves_the_sending_of_a_snapshot_to_a_sound_node() {
    let mut rig = Rig::of_three();
    rig.commit(&[body(0)]);
    rig.settle();
    spoil(&mut rig, 1, &[0], &[]);
    rig.elect(1).replay(&mut |_| {}).unwrap();

    rig.start(4);
    let address = rig.network.address(0, 4);
    eventually("the new node", || pollster::block_on(rig.cluster(2).add(4, &address)).ok());
    eventually("the removal", || pollster::block_on(rig.cluster(2).remove(1)).ok());
    rig.cut_power(1);
    rig.finish();
}

#[test]
fn a_follower_or_leader_whose_folder_is_put_back_to_an_older_copy_catches_up() {
    for is_leader in [false, true] {
        let mut rig = Rig::of_three();
        rig.commit(&[body(0)]);
        rig.settle();
        let restored = if is_leader { rig.leader().0 } else { rig.followers()[0] };
        let copy = [rig.files(restored, DIR), rig.files(restored, LOG)].concat();
        rig.commit_each((1..5).map(body));
        rig.settle();

        rig.wipe(restored);
        rig.restore(restored, copy);
        rig.start(restored);
        rig.commit_each((5..15).map(body));
        rig.finish();
    }
}
