//! Large batches, trimming, snapshots, reclaiming and full disks.

use broker_cluster::{Error, NodeId};
use broker_core::Persistence;
use segment_store::disk::Disk;
use segment_store::{Batch, Pins, Snapshot};

use crate::rig::{DIR, ELECTION_TIMEOUT, LOG, Rig, SEGMENT_BYTES, batch_of, eventually};

fn churn(rig: &Rig, len_bytes: usize) {
    eventually("a commit and a reclaim", || {
        let log = rig.leader().1;
        rig.ledger.churn(&log, log.replay(&mut |_| {}).ok()?, len_bytes)
    });
}

fn wait_for_trimming(rig: &Rig, asked: NodeId) {
    eventually("the log to be trimmed", || {
        let nodes = rig.status(asked).nodes;
        nodes
            .iter()
            .flat_map(|node| node.progress)
            .all(|node| node.log_bytes < 1 << 20)
            .then_some(())
    });
}

fn segment_bytes(rig: &Rig, id: NodeId, dir: &str) -> u64 {
    let disk = &rig.disks[&id];
    let names = disk.list(dir.as_ref()).unwrap();
    let segments =
        names.iter().filter_map(|name| name.to_str()).filter(|name| name.ends_with(".mmm"));
    let files = segments.filter_map(|name| disk.open(format!("{dir}/{name}").as_ref()).ok());
    files.map(|file| file.len_bytes().unwrap()).sum()
}

#[test]
fn a_batch_of_many_parts_arrives_whole() {
    let (rig, mut huge) = (Rig::of_three(), vec![0; 5 << 20]);
    fastrand::Rng::with_seed(0).fill(&mut huge);
    rig.commit(&[vec![1; 700 << 10], huge, vec![], vec![2; 700 << 10]]);
    rig.finish();
}

#[test]
fn a_node_that_missed_more_than_the_log_keeps_gets_the_store_and_is_counted_on() {
    let mut rig = Rig::of_three();
    let [away, other] = rig.followers();
    rig.cut_power(away);
    rig.commit_each((0..100).map(|fill| vec![fill; 30 << 10]));
    wait_for_trimming(&rig, other);

    // The transfer outlasts every timeout but its own, while commits go on.
    rig.network.routes.lock().delay = ELECTION_TIMEOUT / 8;
    rig.start(away);
    eventually("it to catch up", || {
        rig.commit(&[b"meanwhile".to_vec()]);
        rig.view(away, away).progress.filter(|node| node.next_offset > 100)
    });
    rig.network.routes.lock().delay = Default::default();
    let leader =
        eventually("another node to lead", || Some(rig.leader().0).filter(|id| *id != away));
    rig.cut_power(leader);
    rig.finish();
}

/// The first of the two followers needs a snapshot, and has said that it has no room for one.
fn with_a_follower_low_on_disk() -> (Rig, [NodeId; 2]) {
    let mut rig = Rig::of_three();
    let [away, other] = rig.followers();
    rig.cut_power(away);
    rig.commit_each((0..40).map(|fill| vec![fill; 200 << 10]));
    wait_for_trimming(&rig, other);
    let disk = rig.disk(away);
    disk.set_capacity(disk.used_bytes() + (6 << 20));
    rig.start(away);
    eventually("its complaint", || cannot_catch_up(&rig, away).then_some(()));
    (rig, [away, other])
}

fn cannot_catch_up(rig: &Rig, id: NodeId) -> bool {
    rig.view(id, id).error.is_some_and(|error| error.contains("cannot catch up"))
}

#[test]
fn a_node_with_no_room_for_the_store_says_so_and_gets_it_once_it_has() {
    let (mut rig, [away, other]) = with_a_follower_low_on_disk();
    for _ in 0..10 {
        rig.commit(&[b"meanwhile".to_vec()]);
        assert!(cannot_catch_up(&rig, away));
    }
    let disk = rig.disk(away);
    assert_eq!(disk.list("/data/cluster/incoming".as_ref()).unwrap().len(), 0);

    disk.set_capacity(u64::MAX);
    rig.settle();
    eventually("it to be well", || rig.view(other, away).error.is_none().then_some(()));
    rig.finish();
}

#[test]
fn a_node_that_stood_for_election_while_it_needed_a_snapshot_gets_one_and_makes_a_majority() {
    let (mut rig, [away, _]) = with_a_follower_low_on_disk();
    let term_of = |rig: &Rig, id| rig.view(id, id).progress.unwrap().term;
    let (leader, before) = (rig.leader().0, term_of(&rig, away));
    rig.cut_power((1..=3).find(|id| ![leader, away].contains(id)).unwrap());
    eventually("it to stand", || (term_of(&rig, away) > before).then_some(()));
    rig.disk(away).set_capacity(u64::MAX);
    rig.finish();
}

#[test]
fn every_node_frees_what_the_leader_reclaims() {
    let rig = Rig::of_three();
    let mut written_bytes = 0;
    eventually("the space to be freed", || {
        rig.commit(&[b"kept".to_vec()]);
        churn(&rig, SEGMENT_BYTES as usize);
        written_bytes += SEGMENT_BYTES;
        let is_small = |id, dir| segment_bytes(&rig, id, dir) < written_bytes / 2;
        (1..=3).all(|id| is_small(id, DIR) && is_small(id, LOG)).then_some(())
    });
    rig.finish();
}

#[test]
fn a_follower_whose_disk_fills_stops_and_the_others_go_on() {
    let mut rig = Rig::of_three();
    let [full, _] = rig.followers();
    let disk = rig.disk(full);
    disk.set_capacity(disk.used_bytes());
    let cause = eventually("it to stop", || {
        rig.commit(&[vec![1; 100 << 10]]);
        pollster::block_on(rig.cluster(full).status()).err()
    });
    assert!(matches!(cause, Error::Store(segment_store::Error::Full { .. })), "{cause}");
    assert!(rig.leader().1.maintain().unwrap().unwrap().room_bytes > 0);

    rig.cut_power(full);
    disk.set_capacity(u64::MAX);
    rig.start(full);
    rig.finish();
}

#[test]
fn the_room_is_a_majoritys_and_a_full_leader_steps_down() {
    let rig = Rig::of_three();
    let set_room = |id, bytes: u64| {
        let disk = &rig.disks[&id];
        disk.set_capacity(disk.used_bytes().saturating_add(bytes));
    };
    let room = || Some(rig.leader().1.maintain().ok()??.room_bytes);
    let (leader, followers) = (rig.leader().0, rig.followers());
    // Less than the reserve, and enough for the little that is written here.
    followers.into_iter().for_each(|id| set_room(id, 8 << 20));
    eventually("the cluster to be full", || room().filter(|bytes| *bytes == 0));
    eventually("it to be shown", || {
        rig.view(leader, followers[0]).error.filter(|error| error.contains("full"))
    });

    followers.into_iter().for_each(|id| set_room(id, u64::MAX));
    eventually("room to return", || room().filter(|bytes| *bytes > 0));
    set_room(leader, 8 << 20);
    eventually("another to lead", || room().filter(|bytes| *bytes > 0 && rig.leader().0 != leader));
    rig.finish();
}

#[test]
fn small_disks_that_fill_together_stop_no_node_and_can_be_drained() {
    const DISK_BYTES: u64 = 8 << 20;
    let mut rig = Rig::new();
    rig.edit = Box::new(|config| config.store = Default::default());
    (1..=3).for_each(|id| rig.disk(id).set_capacity(DISK_BYTES));
    let rig = rig.start_three();

    // Like a broker, this writes up to the room last reported, and asks again after a pause.
    let mut stored_bytes = 0;
    eventually("the cluster to be full", || {
        let log = rig.leader().1;
        let (mut next, room_bytes) =
            (log.replay(&mut |_| {}).ok()?, log.maintain().ok()??.room_bytes);
        for _ in 0..room_bytes.div_ceil(64 << 10) {
            log.commit(&batch_of(next, &[vec![1; 64 << 10]])).ok()?;
            (next, stored_bytes) = (next.next(), stored_bytes + (64 << 10));
        }
        std::thread::sleep(ELECTION_TIMEOUT);
        (room_bytes == 0).then_some(())
    });
    assert!(stored_bytes > DISK_BYTES / 8, "only {stored_bytes} bytes fitted");

    eventually("room to return", || {
        let log = rig.leader().1;
        let mut batch = Batch::new(log.replay(&mut |_| {}).ok()?);
        batch.push(&[], |body| body.push(0));
        log.commit(&batch).ok()?;
        log.reclaim(&Snapshot::new(batch.first_offset()..batch.next_offset(), Pins::default()))
            .ok()?;
        log.maintain().ok()?.filter(|space| space.room_bytes > DISK_BYTES / 16)
    });
    rig.settle();
}
