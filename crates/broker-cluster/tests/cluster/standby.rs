//! What a follower has ready when it comes to lead.

use std::time::{Instant, SystemTime};

use broker_cluster::Term;
use broker_core::{Broker, Persistence, Replay, Settings};
use mqtt_codec::Topic;

use crate::rig::{Rig, eventually};

fn recover(log: &Term) -> Broker {
    let (settings, ready) = (Settings::default(), log.take_replay().unwrap());
    let replay = ready.unwrap_or_else(|| Replay::read(log, &settings).unwrap());
    Broker::resume(replay, log, settings, Instant::now(), SystemTime::now()).unwrap()
}

/// Posts to a topic for each of `numbers`, and does the broker's commits and reclaims.
fn post(log: &Term, numbers: std::ops::Range<u32>) {
    let mut broker = recover(log);
    for number in numbers {
        let topic = format!("topic/{number}");
        broker.queues(Instant::now()).post(Topic::new(&topic).unwrap(), &[b'1'; 4096]).unwrap();
        while let Some(batch) = broker.poll_batch() {
            log.commit(&batch).unwrap();
            broker.handle_durable(batch);
        }
        broker.poll_snapshot().iter().for_each(|snapshot| log.reclaim(snapshot).unwrap());
    }
}

#[test]
fn a_new_leader_has_the_state_ready_that_a_replay_would_give() {
    let mut rig = Rig::new();
    rig.edit = Box::new(|config| config.standby = Some(Settings::default()));
    let mut rig = rig.start_three();
    for round in 1..=3 {
        let (old, log) = rig.leader();
        post(&log, (round - 1) * 50..round * 50);
        rig.settle();
        rig.cut_power(old);
        let log = eventually("another leader", || rig.ledger.serving().pop()).1;
        if round == 3 {
            let end = log.take_replay().unwrap().expect("it has a standby replay").end();
            assert_eq!(end, log.replay(&mut |_| {}).unwrap());
        } else {
            // The first takes what was ready, and the second finds none.
            let [ready, replayed] = [(); 2].map(|()| recover(&log).stats());
            assert_eq!(ready.topic_queues, u64::from(round) * 50);
            assert_eq!(format!("{ready:?}"), format!("{replayed:?}"));
        }
        rig.start(old);
    }
}
