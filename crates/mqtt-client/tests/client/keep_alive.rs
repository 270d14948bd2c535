//! Every clock here is paused, so hours on a slow link take no time.

use std::time::Duration;

use mqtt_client::Error;
use mqtt_client::codec::{Ack, Delivery, Packet, PacketId, Property, Version};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::time::{Instant, sleep};

use crate::broker::*;

const SECOND: Duration = Duration::from_secs(1);
/// 2.4 kbit/s.
const SLOW_BYTES_PER_SEC: usize = 300;
static LARGE: [u8; 300_000] = [7; _];

#[tokio::test(start_paused = true)]
async fn an_idle_connection_pings_at_the_interval_that_the_broker_chose() {
    let terms = [Property::ServerKeepAlive(10)];
    let (mut connection, mut broker) = connected(&options("tcp://shore"), &terms).await;
    let start = Instant::now();
    let broker = async move {
        for ping in 1..=20 {
            assert_eq!(broker.receive().await, Packet::PingReq);
            assert_eq!(start.elapsed().as_secs(), 10 * ping);
            broker.send(Packet::PingResp).await;
        }
    };
    assert!(matches!(tokio::join!(end_of(&mut connection), broker).0, Error::Closed));
}

#[tokio::test(start_paused = true)]
async fn a_silent_link_is_given_up_however_much_is_poured_into_it() {
    let at_least_once = Delivery::AtLeastOnce(PacketId::FIRST);
    for (count, delivery, secs) in
        [(0, Delivery::AtMostOnce, 90), (9000, at_least_once, 90), (9000, Delivery::AtMostOnce, 95)]
    {
        let (mut connection, _broker) = connected(&options("tcp://shore"), &[]).await;
        let start = Instant::now();
        (0..count).for_each(|_| connection.publish(topic(), &[0; 100], delivery).unwrap());
        assert!(matches!(end_of(&mut connection).await, Error::Silent(_)));
        assert_eq!(start.elapsed().as_secs(), secs);
    }
}

#[tokio::test(start_paused = true)]
async fn an_overdue_acknowledgement_brings_the_ping_forward_once() {
    let mut options = options("tcp://shore");
    options.probe_after = Some(5 * SECOND);
    let (mut connection, mut broker) = connected(&options, &[]).await;
    sleep(20 * SECOND).await;
    let start = Instant::now();
    connection.publish(topic(), b"held", Delivery::AtLeastOnce(PacketId::FIRST)).unwrap();
    let broker = async move {
        broker.receive().await;
        for secs in [5, 65] {
            assert_eq!(broker.receive().await, Packet::PingReq);
            assert_eq!(start.elapsed().as_secs(), secs);
            broker.send(Packet::PingResp).await;
        }
    };
    assert!(matches!(tokio::join!(end_of(&mut connection), broker).0, Error::Closed));
}

#[tokio::test(start_paused = true)]
async fn a_slow_download_is_waited_for_and_pings_keep_going_out() {
    let (mut connection, mut broker) = connected(&options("tcp://shore"), &[]).await;
    let trickle = async {
        let bytes = encode(&Packet::Publish(message(&LARGE, Delivery::AtMostOnce)), Version::V5);
        for chunk in bytes.chunks(SLOW_BYTES_PER_SEC) {
            sleep(SECOND).await;
            broker.stream.write_all(chunk).await.unwrap();
        }
    };
    assert!(tokio::join!(next_payload(&mut connection), trickle).0 == LARGE);
    drop(connection);
    let mut pings = Vec::new();
    broker.stream.read_to_end(&mut pings).await.unwrap();
    assert_eq!(pings, [0xc0, 0].repeat(1000 / 60));
}

#[tokio::test(start_paused = true)]
async fn a_slow_upload_is_waited_for_and_earns_no_patience_once_it_has_arrived() {
    let (mut connection, mut broker) = connected(&options("tcp://shore"), &[]).await;
    connection.publish(topic(), &LARGE, Delivery::AtLeastOnce(PacketId::FIRST)).unwrap();
    let start = Instant::now();
    let slow_broker = async {
        sleep(SECOND * (LARGE.len() / SLOW_BYTES_PER_SEC) as u32).await;
        broker.send(Packet::PubAck(Ack::new(PacketId::FIRST))).await;
    };
    assert!(matches!(tokio::join!(end_of(&mut connection), slow_broker).0, Error::Silent(_)));
    assert_eq!(start.elapsed().as_secs(), 1000 + 30);
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_never_answers_connect_is_given_up() {
    let (near, _far) = duplex(PIPE_BYTES);
    assert!(matches!(open(&options("tcp://shore"), [near]).await, Err(Error::Silent(_))));
}
