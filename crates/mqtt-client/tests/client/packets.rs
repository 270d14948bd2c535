use std::num::{NonZeroU16, NonZeroU32};

use mqtt_client::codec::{
    Ack, Delivery, Disconnect, Packet, PacketId, PacketType, Properties, Property, Publish, QoS,
    ReasonCode, Version,
};
use mqtt_client::{Compressed, Error, Event, SendError, Will};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex};

use crate::broker::*;

const ID: PacketId = PacketId::FIRST;

trait Pipe: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Pipe for S {}

#[tokio::test]
async fn connect_carries_the_credentials_the_will_and_a_lasting_session() {
    let mut options = options("tcp://ops:secret@shore");
    options.will = Some(Will::new(topic().to_buf(), "gone"));
    options.clean_start = false;
    let (near, far) = duplex(PIPE_BYTES);
    let broker = async {
        let mut broker = Broker::new(far);
        let Packet::Connect(connect) = broker.receive().await else { panic!("not CONNECT") };
        assert_eq!((connect.username, connect.password), (Some("ops"), Some(&b"secret"[..])));
        assert_eq!((connect.client_id, connect.will.unwrap().payload), ("ship-7", &b"gone"[..]));
        assert!(connect.properties.iter().any(|p| p == Property::SessionExpiryInterval(u32::MAX)));
        broker.send(connack(ReasonCode::NOT_AUTHORIZED, Properties::EMPTY)).await;
    };
    let (outcome, ()) = tokio::join!(open(&options, [near]), broker);
    assert!(matches!(outcome, Err(Error::Refused(ReasonCode::NOT_AUTHORIZED))));
}

#[tokio::test]
async fn a_broker_that_refuses_or_hangs_up_on_version_5_gets_3_1_1() {
    for answer in [&[0x20, 2, 0, 1][..], &[]] {
        let ((first, old), (second, far)) = (duplex(PIPE_BYTES), duplex(PIPE_BYTES));
        let broker = async {
            let mut old = Broker::new(old);
            old.receive().await;
            old.stream.write_all(answer).await.unwrap();
            drop(old);
            Broker::new(far).accept(&[]).await;
        };
        let options = options("tcp://shore");
        let (connection, ()) = tokio::join!(open(&options, [first, second]), broker);
        assert_eq!(connection.unwrap().version(), Version::V3_1_1);
    }
}

#[tokio::test]
async fn a_bridge_says_so_at_3_1_1_and_is_tried_without_if_that_is_refused() {
    let [(a, first), (b, second), (c, third)] = [(); 3].map(|()| duplex(PIPE_BYTES));
    let mut options = options("tcp://shore");
    options.bridge = true;
    let broker = async {
        let mut tried = Vec::new();
        for (pipe, code) in [(first, 1), (second, 1), (third, 0)] {
            let mut broker = Broker::new(pipe);
            let Packet::Connect(connect) = broker.receive().await else { panic!("not CONNECT") };
            tried.push((connect.version, connect.bridge));
            broker.stream.write_all(&[0x20, 2, 0, code]).await.unwrap();
        }
        tried
    };
    let (connection, tried) = tokio::join!(open(&options, [a, b, c]), broker);
    assert_eq!(tried, [(Version::V5, false), (Version::V3_1_1, true), (Version::V3_1_1, false)]);
    assert!(!connection.unwrap().is_bridge());
}

#[tokio::test]
async fn compression_is_used_only_if_both_ends_want_it() {
    for (is_offered, is_known) in [(true, true), (true, false), (false, true)] {
        let mut options = options("tcp://shore");
        options.compress = is_offered;
        let (near, far) = duplex(PIPE_BYTES);
        let greeting = async {
            let mut broker = Broker::new(far);
            let connect = encode(&broker.receive().await, Version::V5);
            let accepted = Compressed::accept(broker.stream, if is_known { &connect } else { &[] });
            let mut stream: Box<dyn Pipe> = match accepted {
                Ok(compressed) => Box::new(compressed),
                Err(plain) => Box::new(plain),
            };
            let message = Packet::Publish(message(&[7; 9000], Delivery::AtMostOnce));
            let packets = [connack(ReasonCode::SUCCESS, Properties::EMPTY), message];
            let bytes = packets.map(|packet| encode(&packet, Version::V5)).concat();
            for part in [&bytes[..1], &bytes[1..]] {
                stream.write_all(part).await.unwrap();
            }
            stream.flush().await.unwrap();
            Broker::new(stream)
        };
        let (connection, mut broker) = tokio::join!(open(&options, [near]), greeting);
        let mut connection = connection.unwrap();
        assert_eq!(next_payload(&mut connection).await, [7; 9000]);
        connection.publish(topic(), b"back", Delivery::AtMostOnce).unwrap();
        assert!(matches!(connection.next().await, Ok(Event::Drained)));
        assert_eq!(broker.receive().await, Packet::Publish(message(b"back", Delivery::AtMostOnce)));
        assert_eq!(connection.is_compressed(), is_offered && is_known);
        assert_eq!(options.traffic.received_bytes() < 200, is_offered && is_known);
    }
}

#[tokio::test]
async fn nothing_is_acknowledged_until_the_caller_says_so() {
    let (mut connection, mut broker) = connected(&options("tcp://shore"), &[]).await;
    let other = ID.next();
    broker.send(Packet::Publish(message(b"1", Delivery::AtLeastOnce(ID)))).await;
    broker.send(Packet::Publish(message(b"2", Delivery::ExactlyOnce(other)))).await;
    assert_eq!(next_payload(&mut connection).await, b"1");
    assert_eq!(next_payload(&mut connection).await, b"2");

    connection.send(&Packet::PubRec(Ack::new(other))).unwrap();
    let broker = async move {
        assert_eq!(broker.receive().await, Packet::PubRec(Ack::new(other)));
        assert_eq!(broker.receive().await, Packet::Disconnect(Disconnect::default()));
    };
    tokio::join!(connection.close(), broker).0.unwrap();
}

#[tokio::test]
async fn what_the_broker_will_not_take_is_refused_and_leaves_no_bytes() {
    let limits = [
        Property::MaximumPacketSize(NonZeroU32::new(20).unwrap()),
        Property::MaximumQoS(QoS::AtLeastOnce),
        Property::RetainAvailable(false),
        Property::ReceiveMaximum(NonZeroU16::new(5).unwrap()),
    ];
    let (mut connection, _broker) = connected(&options("tcp://shore"), &limits).await;
    assert_eq!(connection.limits().receive_maximum, 5);
    let plain = |payload| message(payload, Delivery::AtMostOnce);
    for (publish, error) in [
        (plain(&[0; 13]), SendError::TooLarge { bytes: 21, limit_bytes: 20 }),
        (message(b"", Delivery::ExactlyOnce(ID)), SendError::QosTooHigh(QoS::AtLeastOnce)),
        (Publish { retain: true, ..plain(b"") }, SendError::RetainUnavailable),
    ] {
        assert_eq!(connection.send(&Packet::Publish(publish)), Err(error));
    }
    assert_eq!(connection.send(&Packet::PingReq), Err(SendError::NotSendable(PacketType::PingReq)));
    connection.send(&Packet::Publish(plain(&[0; 12]))).unwrap();
    assert_eq!(connection.queued_bytes(), 20);
}

#[tokio::test]
async fn a_refusal_is_never_sent_as_a_success_in_mqtt_3() {
    let mut options = options("tcp://shore");
    options.version = Some(Version::V3_1_1);
    let (mut connection, _broker) = connected(&options, &[]).await;
    let refusal = Ack { reason: ReasonCode::QUOTA_EXCEEDED, ..Ack::new(ID) };
    assert_eq!(connection.send(&Packet::PubAck(refusal)), Err(SendError::CannotRefuse));
}

#[tokio::test]
async fn reading_goes_on_while_writing_is_blocked() {
    let (mut connection, mut broker) = connected(&options("tcp://shore"), &[]).await;
    connection.publish(topic(), &vec![0; 2 * PIPE_BYTES], Delivery::AtMostOnce).unwrap();
    let mut all = vec![0; connection.queued_bytes()];
    broker.send(Packet::Publish(message(b"in", Delivery::AtMostOnce))).await;
    assert!(matches!(connection.next().await, Ok(Event::Packet(Packet::Publish(_)))));
    assert!(connection.queued_bytes() > 0);

    let (event, _) = tokio::join!(connection.next(), broker.stream.read_exact(&mut all));
    assert!(matches!(event, Ok(Event::Drained)));
}

#[tokio::test]
async fn a_wait_that_is_cancelled_loses_no_byte() {
    let (mut connection, mut broker) = connected(&options("tcp://shore"), &[]).await;
    let bytes = encode(&Packet::Publish(message(b"whole", Delivery::AtMostOnce)), Version::V5);
    for &byte in &bytes {
        assert!(futures_util::FutureExt::now_or_never(connection.next()).is_none());
        broker.stream.write_u8(byte).await.unwrap();
    }
    assert_eq!(next_payload(&mut connection).await, b"whole");
}

#[tokio::test]
async fn each_way_of_ending_has_its_own_error() {
    let mut options = options("tcp://shore");
    options.max_packet_bytes = 100;
    for (last_words, error) in [
        (&[][..], "the broker closed the connection"),
        (&[0xe0, 1, 0x8e], "the broker ended the connection: Session taken over"),
        (&[0xc0, 0], "the broker sent an unexpected PINGREQ"),
        (&[0x30, 101], "the broker sent a bad packet"),
    ] {
        let (mut connection, mut broker) = connected(&options, &[]).await;
        broker.stream.write_all(last_words).await.unwrap();
        drop(broker);
        connection.publish(topic(), b"too late", Delivery::AtMostOnce).unwrap();
        let found = end_of(&mut connection).await.to_string();
        assert!(found.starts_with(error), "{found}");
    }
}
