//! Forming a cluster, and changing who is in it.

use std::thread;

use broker_cluster::{ChangeError, Cluster, NodeId, Role, Secret};
use segment_store::{Log, Offset};

use crate::rig::{DIR, ELECTION_TIMEOUT, Rig, batch_of, eventually};

fn fill_alone(rig: &mut Rig, id: NodeId) {
    let log = Log::open_on(rig.disk(id), DIR, Default::default()).unwrap();
    log.append(&batch_of(Offset::ZERO, &vec![b"from before".to_vec(); 5])).unwrap();
}

/// Asks node `asked` until there is a leader that makes or refuses the change.
fn change(
    rig: &Rig,
    asked: NodeId,
    change: impl AsyncFn(&Cluster) -> Result<(), ChangeError>,
) -> Result<(), String> {
    eventually("a change", || match pollster::block_on(change(rig.cluster(asked))) {
        Err(ChangeError::NoLeader | ChangeError::Interrupted(_)) => None,
        made => Some(made.map_err(|refusal| refusal.to_string())),
    })
}

fn add(rig: &Rig, asked: NodeId, node: NodeId) -> Result<(), String> {
    let address = rig.network.address(0, node);
    change(rig, asked, async |cluster| cluster.add(node, &address).await)
}

fn remove(rig: &Rig, asked: NodeId, node: NodeId) -> Result<(), String> {
    change(rig, asked, async |cluster| cluster.remove(node).await)
}

fn members(rig: &Rig) -> Vec<NodeId> {
    rig.status(rig.leader().0).nodes.iter().map(|node| node.id).collect()
}

#[test]
fn a_single_brokers_store_becomes_the_cluster_whichever_node_starts_first() {
    let mut rig = Rig::new();
    fill_alone(&mut rig, 3);
    rig.start(1);
    rig.start(2);
    let roles = Vec::from_iter(rig.status(1).nodes.iter().map(|node| node.role));
    assert_eq!(roles, [Role::Joining, Role::Joining, Role::Unreachable]);

    rig.start(3);
    rig.settle();
    rig.cut_power(3);
    assert_eq!(rig.finish().values().filter(|body| *body == b"from before").count(), 5);
}

#[test]
fn a_wiped_node_has_no_vote_until_it_is_replaced_under_a_new_id() {
    let mut rig = Rig::of_three();
    // Node 3 misses a commit. With node 1's forgetful vote, it could lead without it.
    rig.cut_power(3);
    rig.commit(&[b"only on 1 and 2".to_vec()]);
    rig.cut_power(2);
    rig.wipe(1);
    rig.start(1);
    rig.start(3);
    rig.isolate(2);
    rig.start(2);
    for _ in 0..3 {
        let roles = Vec::from_iter(rig.status(3).nodes.iter().map(|node| node.role));
        assert_eq!(roles[1..], [Role::Unreachable, Role::Leaderless]);
        assert!(rig.ledger.serving().is_empty());
    }
    rig.cut([]);
    eventually("the wiped node to be named", || (rig.view(2, 1).role == Role::Wiped).then_some(()));
    assert!(add(&rig, 2, 1).unwrap_err().contains("needs a new id"));

    rig.wipe(1);
    rig.start(4);
    let address = rig.network.address(0, 4);
    for _asked_again in 0..2 {
        change(&rig, 3, async |cluster| cluster.replace(1, 4, &address).await).unwrap();
        assert_eq!(members(&rig), [2, 3, 4]);
    }
    rig.cut_power(2);
    rig.finish();
}

#[test]
fn a_cluster_grows_from_one_node_and_its_leader_can_leave() {
    let mut rig = Rig::new();
    rig.edit = Box::new(|config| config.peers.retain(|id, _| [1, config.node].contains(id)));
    rig.start(1);
    rig.commit(&[b"alone".to_vec()]);
    assert!(remove(&rig, 1, 1).unwrap_err().contains("last voter"));
    for id in [2, 3] {
        rig.start(id);
        if id == 2 {
            let address = rig.network.address(0, id);
            let replaced = change(&rig, 1, async |cluster| cluster.replace(1, id, &address).await);
            assert!(replaced.unwrap_err().contains("only voter"));
        }
        add(&rig, 1, id).unwrap();
    }
    assert_eq!(members(&rig), [1, 2, 3]);

    let (leader, [asked, _]) = (rig.leader().0, rig.followers());
    let epoch = rig.leader().1.epoch();
    remove(&rig, asked, leader).unwrap();
    let ended = pollster::block_on(epoch.ended()).to_string();
    assert!(ended.contains("it is to be removed"), "{ended}");
    eventually("another leader", || (rig.leader().0 != leader).then_some(()));
    assert_eq!(members(&rig).len(), 2);
    eventually("it to know", || (rig.view(leader, leader).role == Role::Removed).then_some(()));
    rig.cut_power(leader);
    rig.finish();
}

#[test]
fn a_node_that_the_leader_has_yet_to_hear_from_is_not_taken_for_down() {
    let (mut rig, election_timeout) = (Rig::new(), 3 * ELECTION_TIMEOUT);
    rig.edit = Box::new(move |config| config.election_timeout = election_timeout);
    let mut rig = rig.start_three();
    let (leader, [late, leaving]) = (rig.cluster(rig.leader().0).clone(), rig.followers());
    rig.cut_power(late);
    // Nothing shows when the leader stops counting it as up, which takes 2.5 election timeouts.
    thread::sleep(3 * election_timeout);
    let removal = thread::spawn(move || pollster::block_on(leader.remove(leaving)));
    thread::sleep(election_timeout / 4);
    rig.start(late);
    assert_eq!(removal.join().unwrap(), Ok(()));
}

#[test]
fn a_wiped_node_whose_settings_name_only_itself_founds_no_second_cluster() {
    let mut rig = Rig::new();
    rig.edit = Box::new(|config| config.peers.retain(|id, _| config.node != 1 || *id == 1));
    rig.start(1);
    rig.leader();
    for id in [2, 3] {
        rig.start(id);
        add(&rig, 1, id).unwrap();
    }
    rig.wipe(1);
    rig.start(1);
    // Each status call takes three election timeouts, so four outlast node 1's wait for a call.
    rig.cut([(2, 3), (3, 2)]);
    (0..4).for_each(|_| drop(rig.status(2)));
    assert_eq!(rig.view(1, 1).role, Role::Wiped);
}

#[test]
fn a_change_that_would_cost_data_or_the_majority_is_refused() {
    let mut rig = Rig::of_three();
    fill_alone(&mut rig, 4);
    rig.start(4);
    rig.edit = Box::new(|config| config.secret = Secret::new(&[8; 32]).unwrap());
    rig.start(5);
    let add_at = |address: &str| change(&rig, 1, async |cluster| cluster.add(6, address).await);
    let replace =
        |old, node| change(&rig, 1, async |cluster| cluster.replace(old, node, "a:1").await);
    for (outcome, reason) in [
        (add(&rig, 1, 4), "node 4 holds data"),
        (add(&rig, 1, 5), "its secret"),
        (add_at(&rig.network.address(0, 4)), "node 4 answers at that address"),
        (add_at("nowhere"), "is not HOST:PORT"),
        (remove(&rig, 1, 9), "node 9 is not a member"),
        (replace(9, 6), "node 9 is not a member"),
        (replace(3, 2), "node 2 is a member already"),
        (
            change(&rig, 1, async |cluster| cluster.add(2, &rig.network.address(9, 2)).await),
            "to move it",
        ),
        (replace(3, 3), "an id of its own"),
    ] {
        let refusal = outcome.unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }

    // The status call waits for node 3 for longer than the leader goes on counting it as up.
    rig.isolate(3);
    rig.commit(&[]);
    assert_eq!(rig.view(1, 3).role, Role::Unreachable);
    assert!(remove(&rig, 1, 2).unwrap_err().contains("too few"));
    remove(&rig, 1, 3).unwrap();
    assert_eq!(members(&rig), [1, 2]);
    rig.cut([]);
    eventually("it to find out", || (rig.view(3, 3).role == Role::Removed).then_some(()));
}
