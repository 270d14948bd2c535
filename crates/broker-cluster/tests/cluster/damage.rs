//! A disk that gives back something else than it was given.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use broker_cluster::{NodeId, Term};
use broker_core::Persistence;
use segment_store::disk::Disk;
use segment_store::{Corruption, Offset, Record};

use crate::rig::{DIR, LOG, QUEUE, Rig, collect, eventually};

const RECORDS: u8 = 40;
/// This one needs several frames.
const HUGE: u8 = 30;

fn body(fill: u8) -> Vec<u8> {
    vec![0x80 | fill; if fill == HUGE { 4 << 20 } else { 10 << 10 }]
}

/// Flips a byte of each record in `flipped`, and removes the files that hold those in `removed`.
fn spoil(rig: &mut Rig, id: NodeId, flipped: &[u8], removed: &[u8]) {
    rig.stop(id);
    let disk = rig.disk(id);
    for (path, bytes) in rig.files(id, DIR) {
        let find = |fill: &u8| bytes.chunks(1024).position(|own| own == [0x80 | fill; 1024]);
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
fn check(term: &Term, lost: &[u8]) {
    let note = |seen: &mut Vec<_>, found: Result<Record<'_>, Corruption>| match found {
        Ok(record) => seen.push(Ok(record.body() == body(record.offset().get() as u8))),
        Err(damage) => seen.push(Err(damage.offsets())),
    };
    let (mut replayed, mut read) = (Vec::new(), Vec::new());
    term.replay(&mut |found| note(&mut replayed, found)).unwrap();
    // A record at a time, so that reads begin and end inside what is missing.
    for first in (0..RECORDS.into()).map(Offset::new) {
        let mut visit = |found: Result<Record<'_>, _>| ControlFlow::Break(note(&mut read, found));
        term.read(&[QUEUE], first..Offset::MAX, &mut visit).unwrap();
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
    (0..RECORDS).for_each(|fill| rig.commit(&[body(fill)]));
    rig.settle();
    spoil(&mut rig, 1, &[2, 3, HUGE], &[10, 14]);
    spoil(&mut rig, 2, &[2, 10, 14], &[]);
    spoil(&mut rig, 3, &[3, 10], &[]);
    assert_eq!(rig.view(1, 1).error, None);

    let term = rig.elect(1);
    check(&term, &[10]);
    let mut all = BTreeMap::new();
    term.read(&[QUEUE], Offset::new(11)..Offset::MAX, &mut collect(&mut all)).unwrap();
    assert!(all.into_values().eq((11..RECORDS).map(body)));
    assert!(rig.view(2, 1).error.unwrap().contains("damaged"));
}

#[test]
fn a_node_whose_folder_is_put_back_to_an_older_copy_catches_up() {
    let mut rig = Rig::of_three();
    let [restored, other] = rig.followers();
    rig.stop(restored);
    let copy = [rig.files(restored, DIR), rig.files(restored, LOG)].concat();
    rig.start(restored);
    (0..5).for_each(|fill| rig.commit(&[body(fill)]));
    rig.settle();

    rig.wipe(restored);
    rig.restore(restored, copy);
    rig.start(restored);
    eventually("it to catch up", || {
        rig.view(other, restored).progress.filter(|own| own.next_offset == 5)
    });
    rig.cut_power(other);
    rig.finish();
}
