//! Bridges between real brokers, over a link that is cut and stalled.

mod changes;
mod clouds;
mod configuration;
mod dead_letters;
mod fleet;
mod full;
mod lanes;
mod links;
mod outages;
mod packet_link;
mod proxy;
mod restores;
mod sessions;
mod site;
mod topics;

use std::io::Write;
use std::net::SocketAddr;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use broker_server::bridge::{Bridge, BridgeState, BridgeStatus};
use broker_server::{Broker, Message, Persistence, Subscription};
use serde_json::Value;

use crate::embedded::{receive, serve};
use crate::packets::dial;
use crate::process::PATIENCE;

/// It sends `ship/#`, fetches `orders/#`, and retries at once.
fn bridge(address: SocketAddr) -> Bridge {
    let mut bridge = Bridge::new("shore", format!("tcp://{address}"));
    (bridge.outbound, bridge.inbound) = (vec!["ship/#".into()], vec!["orders/#".into()]);
    bridge.max_retry_delay = Duration::from_millis(20);
    bridge
}

/// The same in a file, which further keys may follow.
fn table(address: SocketAddr) -> String {
    format!(
        "[[bridge]]\nname = 'shore'\nurl = 'tcp://{address}'\nout = ['ship/#']\nmax_retry_delay = '20ms'\n"
    )
}

fn ship(persistence: impl Persistence, bridge: &Bridge) -> (Broker, SocketAddr) {
    let (broker, address) = serve(persistence);
    broker.add_bridge(bridge).unwrap();
    (broker, address)
}

#[track_caller]
fn until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never came true");
        thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
fn api(address: SocketAddr, method: &str, path: &str) -> Value {
    let mut stream = dial(address);
    write!(
        stream,
        "{method} /api/v1/{path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n"
    )
    .unwrap();
    let reply = std::io::read_to_string(stream).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
    serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap()
}

/// The first bridge's status, once it is as wanted.
#[track_caller]
fn status(broker: &Broker, is_wanted: impl Fn(&BridgeStatus) -> bool) -> BridgeStatus {
    until(|| Some(broker.bridges().unwrap().remove(0)).filter(&is_wanted))
}

/// Waits for the remote broker to have read all that the bridge has sent it, and so its SUBSCRIBE.
#[track_caller]
fn settle(ship: &Broker) {
    let sent = status(ship, |now| now.state == BridgeState::Connected).messages_sent;
    ship.publish(&Message::new("ship/settled", "")).unwrap();
    status(ship, |now| now.messages_sent > sent && now.backlog.in_flight == 0);
}

fn publish_numbers(broker: &Broker, topic: &str, numbers: Range<u32>) {
    numbers.for_each(|number| broker.publish(&Message::new(topic, number.to_string())).unwrap());
}

/// Each number is followed by white space that no compressor can shrink below `noise_bytes`.
fn publish_noisy(broker: &Broker, topic: &str, numbers: Range<u32>, noise_bytes: usize) {
    for number in numbers {
        let mut random = fastrand::Rng::with_seed(number.into());
        let noise = (0..4 * noise_bytes).map(|_| [' ', '\t', '\n', '\r'][random.usize(..4)]);
        broker
            .publish(&Message::new(topic, number.to_string() + &String::from_iter(noise)))
            .unwrap();
    }
}

/// Checks that each comes for the first time in its turn. Returns how many came again meanwhile.
#[track_caller]
fn expect_numbers(subscription: &mut Subscription, numbers: Range<u32>) -> usize {
    let (mut next, mut repeats) = (numbers.start, 0);
    while next < numbers.end {
        let number: u32 = text(subscription).trim().parse().unwrap();
        assert!(number <= next, "{number} came before {next}");
        (next, repeats) = if number == next { (next + 1, repeats) } else { (next, repeats + 1) };
    }
    repeats
}

#[track_caller]
fn text(subscription: &mut Subscription) -> String {
    String::from_utf8(receive(subscription).payload).unwrap()
}
