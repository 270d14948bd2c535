//! Who leads, and what a leader epoch promises.

use std::io::Read;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use broker_cluster::{Error, Role, Tls};
use broker_core::Persistence;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use segment_store::Offset;

use crate::rig::{ELECTION_TIMEOUT, Rig, batch_of, eventually};

#[test]
fn a_leader_that_is_cut_off_commits_nothing_and_its_write_is_forgotten() {
    let rig = Rig::of_three();
    rig.commit(&[b"before".to_vec()]);
    let (old, log) = rig.leader();
    let next = log.replay(&mut |_| {}).unwrap();
    rig.isolate(old);

    assert!(log.commit(&batch_of(next, &[b"never".to_vec()])).is_err());
    assert!(matches!(pollster::block_on(log.epoch().ended()), Error::Deposed { .. }));
    assert!(log.replay(&mut |_| {}).is_err() && log.maintain().is_err());
    rig.commit(&[b"after".to_vec()]);
    assert_ne!(rig.leader().0, old);
    assert_eq!(rig.view(old, old).role, Role::Leaderless);

    rig.cut([]);
    assert!(!rig.finish().values().any(|body| body == b"never"));
}

#[test]
fn without_a_majority_an_epoch_ends_by_itself_and_another_begins_when_it_returns() {
    let mut rig = Rig::of_three();
    let (log, followers) = (rig.leader().1, rig.followers());
    followers.into_iter().for_each(|id| rig.cut_power(id));
    pollster::block_on(log.epoch().ended());
    assert!(rig.ledger.serving().is_empty());

    rig.start(followers[0]);
    rig.commit(&[b"again".to_vec()]);
    assert!(log.commit(&batch_of(rig.leader().1.replay(&mut |_| {}).unwrap(), &[])).is_err());
    rig.finish();
}

#[test]
fn a_follower_that_is_cut_off_does_not_campaign() {
    let rig = Rig::of_three();
    let [follower, _] = rig.followers();
    rig.isolate(follower);
    // Each status call takes three election timeouts, as it waits for the unreachable nodes.
    let look = || rig.view(follower, follower);
    let alone =
        eventually("it to notice", || Some(look()).filter(|node| node.role == Role::Leaderless));
    look();
    assert_eq!(look().progress.unwrap().term, alone.progress.unwrap().term);
}

#[test]
fn a_batch_that_does_not_start_where_the_log_ends_closes_the_epoch() {
    let rig = Rig::of_three();
    let log = rig.leader().1;
    assert!(log.commit(&batch_of(Offset::new(1), &[b"gap".to_vec()])).is_err());
    assert!(log.epoch().has_ended());
    assert_eq!(rig.finish().len(), 1);
}

#[test]
fn a_link_slower_than_the_heartbeat_still_commits() {
    let mut rig = Rig::new();
    rig.edit = Box::new(|config| config.election_timeout = 2 * ELECTION_TIMEOUT);
    let rig = rig.start_three();
    // A round trip takes one and a half heartbeats.
    rig.network.routes.lock().delay = ELECTION_TIMEOUT / 4;
    rig.commit(&[vec![1; 150 << 10]]);
    rig.finish();
}

fn tls() -> Tls {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (cert, key) = (made.cert.der().clone(), made.signing_key.serialize_der());
    let mut roots = RootCertStore::empty();
    roots.add(cert.clone()).unwrap();
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let server = server.with_single_cert(vec![cert], PrivatePkcs8KeyDer::from(key).into()).unwrap();
    let client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    Tls::new(Arc::new(server), Arc::new(client))
}

#[test]
fn nodes_talk_over_tls_and_not_to_one_without_it_or_with_another_certificate() {
    let (mut rig, shared) = (Rig::new(), tls());
    rig.edit = Box::new(move |config| config.tls = Some(shared.clone()));
    let mut rig = rig.start_three();
    for (other, cause) in [(Some(tls()), "certificate"), (None, "")] {
        rig.cut_power(3);
        rig.edit = Box::new(move |config| config.tls = other.clone());
        rig.start(3);
        rig.commit(&[b"two of three".to_vec()]);
        eventually("the cause", || rig.view(1, 3).error.filter(|error| error.contains(cause)));
        assert_eq!(rig.view(3, 3).role, Role::Leaderless);
    }
}

#[test]
fn a_leader_whose_store_hangs_is_replaced() {
    let rig = Rig::of_three();
    let (old, log) = rig.leader();
    *rig.stalled.lock() = Some(old);
    assert!(log.commit(&batch_of(Offset::ZERO, &[b"stuck".to_vec()])).is_err());
    rig.commit(&[b"after".to_vec()]);
    assert_ne!(rig.leader().0, old);
    *rig.stalled.lock() = None;
    rig.finish();
}

#[test]
fn idle_strangers_on_a_nodes_port_are_few_and_keep_no_node_out() {
    let mut rig = Rig::new();
    // So that no handshake times out.
    rig.edit = Box::new(|config| config.election_timeout = Duration::from_secs(60));
    (1..=2).for_each(|id| rig.start(id));
    let address = rig.network.routes.lock().listening[&1];
    let strangers = Vec::from_iter((0..100).map(|_| TcpStream::connect(address).unwrap()));
    for mut stranger in &strangers[..60] {
        stranger.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
    }
    assert_eq!(rig.view(2, 1).role, Role::Joining);
}

#[test]
fn a_leader_that_reaches_only_one_of_five_lets_the_others_elect() {
    let mut rig = Rig::new();
    rig.founders = 5;
    (1..=5).for_each(|id| rig.start(id));
    rig.settle();
    let leader = rig.leader().0;
    let [_reached, down, apart @ ..] = [1, 2, 3, 4].map(|step| (leader + step - 1) % 5 + 1);
    rig.cut_power(down);
    rig.cut(apart.into_iter().flat_map(|id| [(leader, id), (id, leader)]));
    eventually("another leader", || {
        rig.ledger.serving().iter().any(|(id, _)| *id != leader).then_some(())
    });
    rig.commit(&[b"by the three that are left".to_vec()]);
    rig.cut([]);
    rig.finish();
}

#[test]
fn a_leader_is_elected_across_a_distance_that_leaves_a_vote_no_time_for_a_handshake() {
    let mut rig = Rig::new();
    rig.edit = Box::new(|config| config.election_timeout = 4 * ELECTION_TIMEOUT);
    let mut rig = rig.start_three();
    // With the handshake a request crosses six times, and openraft waits for less than five.
    rig.network.routes.lock().delay = ELECTION_TIMEOUT * 5 / 12;
    rig.cut_power(rig.leader().0);
    rig.commit(&[b"far apart".to_vec()]);
}
