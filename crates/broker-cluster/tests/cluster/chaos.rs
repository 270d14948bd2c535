//! Seeded faults under load. The seed fixes the faults and what each power cut tears, not the timing.
//!
//! `CHAOS_SEEDS=100` asks for more runs than the usual two.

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

#[test]
fn nothing_committed_is_lost_whatever_fails() {
    let seeds = std::env::var("CHAOS_SEEDS").map_or(2, |count| count.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let (mut rig, is_over) = (Rig::of_three(), AtomicBool::new(false));
        let ledger = rig.ledger.clone();
        thread::scope(|scope| {
            // A writer for each node, so that a deposed leader goes on trying beside the new one.
            for id in 1..=3 {
                let (ledger, is_over) = (&ledger, &is_over);
                scope.spawn(move || {
                    let mut rng = Rng::with_seed(seed * 4 + id);
                    while !is_over.load(Ordering::Relaxed) {
                        write(ledger, id, &mut rng, is_over);
                        thread::sleep(ELECTION_TIMEOUT / 20);
                    }
                });
            }
            let _over = SetOnDrop(&is_over);
            let mut rng = Rng::with_seed(seed);
            (0..FAULTS).for_each(|_| strike(&mut rig, &mut rng));
        });
        rig.finish();
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Writes for the whole of one term, which must start with all that earlier ones committed.
fn write(ledger: &Ledger, id: NodeId, rng: &mut Rng, is_over: &AtomicBool) -> Option<()> {
    let (_, term) = ledger.serving().into_iter().find(|(own, _)| *own == id)?;
    let (earlier, mut found) = (ledger.committed.lock().clone(), BTreeMap::new());
    let mut next = term.replay(&mut |_| {}).ok()?;
    term.read(&[QUEUE], Offset::ZERO..Offset::MAX, &mut collect(&mut found)).ok()?;
    // Only a commit proves that no later term had begun.
    next = ledger.commit(&term, next, &[])?;
    check(&earlier, &found);
    while !is_over.load(Ordering::Relaxed) {
        next = match rng.u8(..200) {
            0 => ledger.churn(&term, next, 1100 << 10)?,
            1..20 => ledger.churn(&term, next, 20 << 10)?,
            _ => {
                let bodies = (0..rng.u8(1..4)).map(|_| rng.u128(..).to_le_bytes().to_vec());
                ledger.commit(&term, next, &Vec::from_iter(bodies))?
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
    println!("fault {kind} on node {victim}, while node {leader} leads");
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
    for id in 1..=3 {
        if !rig.nodes.contains_key(&id) {
            rig.start(id);
        }
    }
    wait_for_commits(rig, rng.usize(1..40));
}

fn wait_for_commits(rig: &Rig, count: usize) {
    let committed = || rig.ledger.committed.lock().len();
    let goal = committed() + count;
    eventually("commits to go on", || (committed() >= goal).then_some(()));
}
