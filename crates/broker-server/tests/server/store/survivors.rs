//! Asks the real binary for all that `history` left it to keep.

use std::net::SocketAddr;

use super::history::{HELD, IN_FLIGHT, ROUNDS, reading, state};
use super::wire::{self, PUBACK, PUBREC, PUBREL, Packet, ack, publish};
use crate::packets::{self, Client, dial, retain};
use crate::process::{Folder, LOOPBACK};

const END: &str = "end";

/// The payloads that an undamaged store gives, in order.
pub(super) fn all() -> Vec<String> {
    let backlog = [HELD.1.into()].into_iter().chain((0..ROUNDS).map(reading));
    backlog.chain([IN_FLIGHT.into()]).chain((0..ROUNDS).map(state)).collect()
}

/// The payloads that a broker on `folder` gives, and its log. Every session must still be there.
pub(super) fn collect(folder: &Folder) -> (Vec<String>, String) {
    let mut broker = folder.start(LOOPBACK);
    let address = broker.stderr.listening("tcp");

    // If the broker had forgotten this packet id, the backlog would have its message twice.
    let mut sender = resume(address, "sender");
    sender.exchange(&publish("fleet/held", 2, HELD.0, HELD.1), &ack(PUBREC, HELD.0));
    for last in [
        publish("fleet/7", 1, 1, END),
        publish("exact/holder", 1, 1, END),
        retain("state/~", END.as_bytes()),
    ] {
        sender.exchange(&last, &ack(PUBACK, 1));
    }

    let mut payloads = until_the_end(resume(address, "absent"));
    let mut holder = resume(address, "holder");
    assert_eq!(Packet::read(&mut holder.0).0, PUBREL);
    payloads.extend(until_the_end(holder));
    let mut newcomer = Client(dial(address));
    newcomer.exchange(&packets::connect("newcomer"), packets::CONNACK);
    newcomer.exchange(&wire::subscribe("state/#", 1), &[0x90, 3, 0, 1, 1]);
    payloads.extend(until_the_end(newcomer));
    // A stopping broker waits half a second for any client that is still connected.
    drop(sender);
    (payloads, broker.stop().stderr)
}

#[track_caller]
fn resume(address: SocketAddr, client_id: &str) -> Client {
    let mut client = Client(dial(address));
    client.exchange(&wire::resume(client_id), &[0x20, 2, 1, 0]);
    client
}

/// A QoS 2 exchange whose message is lost is ended with a PUBREL, which is passed over here.
fn until_the_end(mut client: Client) -> Vec<String> {
    let packets = std::iter::repeat_with(|| Packet::read(&mut client.0));
    let payloads = packets.filter(|packet| packet.0 != PUBREL).map(|packet| packet.delivery().1);
    payloads.take_while(|payload| payload != END).collect()
}
