//! Seeded faults under load. The seed fixes the faults and what each power cut tears, not the timing.
//!
//! `CHAOS_SEEDS=2..100` asks for other runs than the usual two.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use broker_cluster::NodeId;
use broker_core::Persistence;
use fastrand::Rng;
use segment_store::Offset;
use segment_store::disk::Fault;

use crate::rig::{ELECTION_TIMEOUT, Ledger, QUEUE, Rig, check, collect, eventually};

const FAULTS: usize = 8;
const STORMS: usize = 3;

/// The first three found the cluster, and the others replace them.
const LAST_NODE: NodeId = 6;

#[test]
fn nothing_committed_is_lost_whatever_fails() {
    for_each_seed(|seed| {
        under_load(seed, |rig, rng| (0..FAULTS).for_each(|_| strike(rig, rng))).finish();
    });
}

#[test]
fn all_nodes_but_any_one_serve_again_whatever_came_before() {
    for_each_seed(|seed| {
        let rig = under_load(seed, |rig, rng| (0..STORMS).for_each(|_| storm(rig, rng)));
        rig.commit(&[b"the end".to_vec()]);
        let found = eventually("a whole read", || {
            let (log, mut found) = (rig.leader().1, BTreeMap::new());
            log.read(&[QUEUE], Offset::ZERO..Offset::MAX, &mut collect(&mut found)).ok()?;
            Some(found)
        });
        check(&rig.ledger.committed.lock(), &found);
    });
}

/// Runs two seeds at a time, since a run mostly waits for timeouts. Threads are named for seeds.
fn for_each_seed(run: impl Fn(u64) + Copy + Send) {
    let range = std::env::var("CHAOS_SEEDS").unwrap_or("0..2".into());
    let (first, end) = range.split_once("..").expect("CHAOS_SEEDS is FIRST..END");
    for seeds in Vec::from_iter(first.parse::<u64>().unwrap()..end.parse().unwrap()).chunks(2) {
        thread::scope(|scope| {
            for &seed in seeds {
                let thread = thread::Builder::new().name(format!("seed {seed}"));
                thread.spawn_scoped(scope, move || run(seed)).unwrap();
            }
        });
    }
}

fn note(event: std::fmt::Arguments<'_>) {
    println!("{}: {event}", thread::current().name().unwrap());
}

fn under_load(seed: u64, faults: impl FnOnce(&mut Rig, &mut Rng)) -> Rig {
    let (mut rig, is_over) = (Rig::of_three(), AtomicBool::new(false));
    let ledger = rig.ledger.clone();
    thread::scope(|scope| {
        // A writer for each node, so that a deposed leader goes on trying beside the new one.
        for id in 1..=LAST_NODE {
            let (ledger, is_over) = (&ledger, &is_over);
            let write_all = move || {
                let mut rng = Rng::with_seed(seed * (LAST_NODE + 1) + id);
                while !is_over.load(Ordering::Relaxed) {
                    write(ledger, id, &mut rng, is_over);
                    thread::sleep(ELECTION_TIMEOUT / 20);
                }
            };
            let thread = thread::Builder::new().name(format!("seed {seed}, writer {id}"));
            thread.spawn_scoped(scope, write_all).unwrap();
        }
        let _over = SetOnDrop(&is_over);
        faults(&mut rig, &mut Rng::with_seed(seed));
    });
    rig
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Writes for one leader epoch, which must start with all that earlier ones committed.
fn write(ledger: &Ledger, id: NodeId, rng: &mut Rng, is_over: &AtomicBool) -> Option<()> {
    let (_, log) = ledger.serving().into_iter().find(|(node, _)| *node == id)?;
    let (earlier, mut found) = (ledger.committed.lock().clone(), BTreeMap::new());
    let mut next = log.replay(&mut |_| {}).ok()?;
    log.read(&[QUEUE], Offset::ZERO..Offset::MAX, &mut collect(&mut found)).ok()?;
    // Only a commit proves that no later epoch had begun.
    next = ledger.commit(&log, next, &[])?;
    check(&earlier, &found);
    while !is_over.load(Ordering::Relaxed) {
        next = match rng.u8(..200) {
            0 => ledger.churn(&log, next, 1100 << 10)?,
            1..20 => ledger.churn(&log, next, 20 << 10)?,
            _ => {
                let bodies = (0..rng.u8(1..4)).map(|_| rng.u128(..).to_le_bytes().to_vec());
                ledger.commit(&log, next, &Vec::from_iter(bodies))?
            }
        };
        thread::sleep(ELECTION_TIMEOUT / 40);
    }
    Some(())
}

fn strike(rig: &mut Rig, rng: &mut Rng) {
    let ([follower, other], leader) = (rig.followers(), rig.leader().0);
    let victim = if rng.u8(..3) > 0 { leader } else { follower };
    let kind = rng.u8(..8);
    note(format_args!("fault {kind} on node {victim}, while node {leader} leads"));
    match kind {
        0 => rig.cut_power(victim),
        1 => (1..=3).for_each(|id| rig.cut_power(id)),
        2 => rig.isolate(victim),
        3 => rig.cut((1..=3).map(|id| (victim, id))),
        4 => rig.cut((1..=3).map(|id| (id, victim))),
        5 => rig.cut([(leader, other), (other, leader)]),
        _ => {
            let fault = if kind == 6 { Fault::Halt } else { Fault::Error };
            rig.disk(victim).fail_after(rng.u64(..60), fault);
        }
    }
    if kind != 1 {
        wait_for_commits(rig, rng.usize(1..120));
    }
    if kind >= 6 {
        rig.cut_power(victim);
    }
    rig.cut([]);
    start_all_but(rig, None);
    wait_for_commits(rig, rng.usize(1..40));
}

/// Injects faults at random intervals, with no time to recover. Then repairs all but one node.
fn storm(rig: &mut Rig, rng: &mut Rng) {
    for _ in 0..rng.usize(1..6) {
        let (node, kind) = (rng.u64(1..=rig.disks.len() as u64), rng.u8(..8));
        note(format_args!("fault {kind} on node {node}"));
        match kind {
            0 | 1 => rig.cut_power(node),
            2 => start_all_but(rig, Some(node)),
            3 => rig.isolate(node),
            4 | 5 => {
                // Callers that know a node only from the list of members count as 0.
                let ways =
                    (0..=LAST_NODE).flat_map(|from| (0..=LAST_NODE).map(move |to| (from, to)));
                rig.cut(ways.filter(|_| rng.u8(..3) == 0));
            }
            6 => rig.network.routes.lock().delay = ELECTION_TIMEOUT / rng.u32(8..40),
            _ => begin_replacing(rig, node),
        }
        thread::sleep(ELECTION_TIMEOUT * rng.u32(..20) / 4);
    }
    let lost = rng.u64(1..=rig.disks.len() as u64);
    note(format_args!("all but node {lost} are mended"));
    rig.cut_power(lost);
    start_all_but(rig, Some(lost));
    thread::sleep(ELECTION_TIMEOUT * rng.u32(..4));
    rig.network.routes.lock().delay = Default::default();
    rig.cut([]);
    // Enough for the log to be trimmed past the lost node, now and then.
    wait_for_commits(rig, rng.usize(1..400));
}

fn begin_replacing(rig: &mut Rig, old: NodeId) {
    let new = rig.disks.len() as u64 + 1;
    let asked = rig.nodes.values().next().filter(|_| new <= LAST_NODE);
    let Some(cluster) = asked.map(|node| node.cluster().clone()) else { return };
    let address = rig.network.address(0, new);
    rig.start(new);
    rig.network.runtime.spawn(async move { cluster.replace(old, new, &address).await });
}

fn start_all_but(rig: &mut Rig, spared: Option<NodeId>) {
    for id in Vec::from_iter(rig.disks.keys().copied()) {
        if Some(id) != spared && !rig.nodes.contains_key(&id) {
            rig.start(id);
        }
    }
}

fn wait_for_commits(rig: &Rig, count: usize) {
    let committed = || rig.ledger.committed.lock().len();
    let goal = committed() + count;
    eventually("commits to go on", || (committed() >= goal).then_some(()));
}
