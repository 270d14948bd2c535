//! Streams from followers to the leader.

use broker_cluster::{NodeId, Relayed, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::{Rig, eventually};

/// Answers with its node's id and the header, and then keeps the stream open.
struct Greeter(NodeId);

impl Relayed for Greeter {
    fn accept(&self, header: &[u8], mut stream: Stream) {
        let greeting = [self.0 as u8, header[0]];
        tokio::spawn(async move { stream.write_all(&greeting).await.and(stream.read_u8().await) });
    }

    fn is_ready(&self) -> bool {
        true
    }
}

/// A stream from `from`, and the node that answered it.
fn connect(rig: &Rig, from: NodeId) -> Option<(Stream, NodeId)> {
    for (id, log) in rig.ledger.serving() {
        log.epoch().serve_relayed(Greeter(id));
    }
    let relay = rig.cluster(from).relay().filter(|relay| relay.is_ready())?;
    let mut stream = relay.open(&[42]).unwrap();
    let [leader, header] = pollster::block_on(stream.read_u16()).ok()?.to_be_bytes();
    assert_eq!(header, 42);
    Some((stream, leader.into()))
}

#[test]
fn streams_end_with_their_leader_and_new_ones_find_the_next() {
    let mut rig = Rig::of_three();
    let (mut stream, old) = eventually("a relay", || (1..=3).find_map(|id| connect(&rig, id)));
    rig.cut_power(old);
    assert!(pollster::block_on(stream.read_u8()).is_err());
    let (_, new) = eventually("a relay", || rig.nodes.keys().find_map(|id| connect(&rig, *id)));
    assert_ne!(new, old);
}

#[test]
fn a_follower_that_is_cut_off_closes_its_streams() {
    let rig = Rig::of_three();
    let (follower, (mut stream, _)) =
        eventually("a relay", || (1..=3).find_map(|id| Some((id, connect(&rig, id)?))));
    rig.isolate(follower);
    assert!(pollster::block_on(stream.read_u8()).is_err());
    eventually("the relay to go", || rig.cluster(follower).relay().is_none().then_some(()));
}
