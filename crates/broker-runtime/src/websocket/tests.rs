use std::io::IoSlice;

use futures_util::{FutureExt, SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};
use tokio_tungstenite::tungstenite::protocol::frame::{Frame, FrameHeader};
use tokio_tungstenite::{WebSocketStream, client_async};

use super::decoder::{Decoder, FrameError};
use super::*;
use crate::framing::Framed;

type Client = WebSocketStream<DuplexStream>;

const BINARY: OpCode = OpCode::Data(Data::Binary);
const CONTINUE: OpCode = OpCode::Data(Data::Continue);
const PING: OpCode = OpCode::Control(Control::Ping);

impl Transport for DuplexStream {
    const IS_FRAMED: bool = false;
}

/// A client and a server, joined by a link that holds `capacity` bytes each way.
async fn pair(capacity: usize) -> (Client, WebSocket<DuplexStream>) {
    let (near, far) = duplex(capacity);
    let role = tungstenite::protocol::Role::Client;
    (Client::from_raw_socket(near, role, None).await, WebSocket::new(far))
}

/// The subprotocol that the client is given, or the status and logged cause of its refusal.
async fn handshake(
    path: Option<&str>,
    asked: &str,
    offer: Option<&str>,
) -> Result<Option<HeaderValue>, (StatusCode, String)> {
    let (near, far) = duplex(4096);
    let mut request = format!("ws://localhost{asked}").into_client_request().unwrap();
    if let Some(offer) = offer {
        request.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, offer.parse().unwrap());
    }
    match tokio::join!(client_async(request, near), accept(far, path.map(Into::into), |_| Ok(()))) {
        (Ok((_, reply)), Ok(_)) => Ok(reply.headers().get(header::SEC_WEBSOCKET_PROTOCOL).cloned()),
        (Err(tungstenite::Error::Http(reply)), Err(cause)) => {
            Err((reply.status(), cause.to_string()))
        }
        (client, server) => panic!("the ends disagree: {:?}, {:?}", client.err(), server.err()),
    }
}

fn masked(opcode: OpCode, is_final: bool) -> FrameHeader {
    FrameHeader { opcode, is_final, mask: Some([0x12, 0x34, 0x56, 0x78]), ..FrameHeader::default() }
}

fn encode(header: FrameHeader, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Frame::from_payload(header, payload.to_vec().into()).format(&mut bytes).unwrap();
    bytes
}

fn noise(rng: &mut fastrand::Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

async fn close_code(client: &mut Client) -> CloseCode {
    match client.next().await {
        Some(Ok(Message::Close(Some(frame)))) => frame.code,
        other => panic!("expected a Close frame, got {other:?}"),
    }
}

#[tokio::test]
async fn the_newest_mqtt_subprotocol_offered_is_chosen() {
    for (offer, echo) in
        [("mqtt", "mqtt"), ("chat, mqttv3.1, mqtt", "mqtt"), ("mqttv3.1", "mqttv3.1")]
    {
        assert_eq!(handshake(None, "/", Some(offer)).await.unwrap().unwrap(), echo);
    }
    assert_eq!(handshake(None, "/", None).await, Ok(None));
    let (status, cause) = handshake(None, "/", Some("chat")).await.unwrap_err();
    assert_eq!(status, StatusCode::BAD_REQUEST);
    assert_eq!(cause, "the subprotocol must be mqtt or mqttv3.1");
}

#[tokio::test]
async fn the_path_must_match_only_when_the_listener_has_one() {
    assert!(handshake(None, "/any/thing", None).await.is_ok());
    assert!(handshake(Some("/mqtt"), "/mqtt?token=1", None).await.is_ok());
    let (status, cause) = handshake(Some("/mqtt"), "/mqtt2", None).await.unwrap_err();
    assert_eq!(status, StatusCode::NOT_FOUND);
    assert_eq!(cause, "no listener has path \"/mqtt2\"");
}

#[test]
fn frames_decode_the_same_wherever_reads_cut_them() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut wire, mut data, mut last_ping) = (Vec::new(), Vec::new(), None);
        let mut in_message = false;
        for _ in 0..12 {
            let length = rng.choice([0, 1, 2, 3, 7, 125, 126, 300, 65_536]).unwrap();
            let payload = noise(&mut rng, length);
            if length <= 125 && rng.u8(..4) == 0 {
                wire.extend(encode(masked(PING, true), &payload));
                wire.extend(encode(masked(OpCode::Control(Control::Pong), true), b"unasked"));
                last_ping = Some(payload.into_boxed_slice());
            } else {
                let opcode = if in_message { CONTINUE } else { BINARY };
                in_message = rng.bool();
                wire.extend(encode(masked(opcode, !in_message), &payload));
                data.extend(payload);
            }
        }

        let (mut decoder, mut decoded) = (Decoder::default(), Vec::new());
        for read in wire.chunks_mut(rng.choice([1, 3, 13, 15, 1000, 1 << 20]).unwrap()) {
            let kept = decoder.decode(read);
            decoded.extend_from_slice(&read[..kept]);
        }
        assert!(decoded == data, "seed {seed}");
        assert_eq!((decoder.take_ping(), decoder.end()), (last_ping, None), "seed {seed}");
    }
}

#[tokio::test]
async fn a_frame_is_read_as_it_arrives_whatever_length_it_declares() {
    let (mut client, mut server) = pair(4096).await;
    let mut wire = Vec::new();
    FrameHeader { mask: Some([0; 4]), ..masked(BINARY, true) }.format(1 << 60, &mut wire).unwrap();
    wire.push(42);
    client.get_mut().write_all(&wire).await.unwrap();
    assert_eq!(server.read_u8().await.unwrap(), 42);
}

#[tokio::test]
async fn a_bad_frame_ends_the_stream_with_its_cause_after_the_data_before_it() {
    let binary = || masked(BINARY, true);
    let cases = [
        (encode(masked(OpCode::Data(Data::Text), true), b"hi"), FrameError::Text),
        (encode(FrameHeader { mask: None, ..binary() }, b"hi"), FrameError::Unmasked),
        (encode(FrameHeader { rsv1: true, ..binary() }, b"hi"), FrameError::ReservedBits),
        (encode(FrameHeader { rsv2: true, ..binary() }, b"hi"), FrameError::ReservedBits),
        (encode(FrameHeader { rsv3: true, ..binary() }, b"hi"), FrameError::ReservedBits),
        (encode(masked(OpCode::from(3), true), b"hi"), FrameError::ReservedOpcode),
        (encode(masked(PING, false), b"hi"), FrameError::BadControlFrame),
        (encode(masked(PING, true), &[0; 126]), FrameError::BadControlFrame),
        (encode(masked(CONTINUE, true), b"hi"), FrameError::StrayContinuation),
        (
            [encode(masked(BINARY, false), b""), encode(binary(), b"hi")].concat(),
            FrameError::UnfinishedMessage,
        ),
    ];
    for (bad, cause) in cases {
        let (mut client, mut server) = pair(4096).await;
        client.get_mut().write_all(&[encode(binary(), b"good"), bad].concat()).await.unwrap();

        let mut data = Vec::new();
        let error = server.read_to_end(&mut data).await.unwrap_err();
        assert_eq!((&data[..], error.to_string()), (&b"good"[..], cause.to_string()));

        server.shutdown().await.unwrap();
        let code = if cause == FrameError::Text { 1003 } else { 1002 };
        assert_eq!(close_code(&mut client).await, CloseCode::from(code));
    }
}

#[tokio::test]
async fn a_close_frame_ends_the_stream_and_is_answered() {
    let (mut client, mut server) = pair(4096).await;
    client.send(Message::binary(&b"last"[..])).await.unwrap();
    client.close(None).await.unwrap();

    let mut data = Vec::new();
    server.read_to_end(&mut data).await.unwrap();
    assert_eq!(data, b"last");
    server.shutdown().await.unwrap();
    assert_eq!(close_code(&mut client).await, CloseCode::Normal);
}

#[tokio::test]
async fn a_ping_is_answered_by_a_server_that_only_reads() {
    let (mut client, mut server) = pair(4096).await;
    client.send(Message::Ping("there?".into())).await.unwrap();
    assert!(server.read_u8().now_or_never().is_none());
    assert_eq!(client.next().now_or_never().unwrap().unwrap().unwrap().into_data(), "there?");
}

#[tokio::test]
async fn a_blocked_server_keeps_reading_and_answers_the_last_ping_after_its_frame() {
    let (mut client, mut server) = pair(64).await;
    server.write_all(&[7; 1000]).await.unwrap();
    for number in 0..100 {
        client.send(Message::Ping(vec![number].into())).await.unwrap();
        client.send(Message::binary(vec![number])).await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), number);
    }

    let receive = async { [client.next().await, client.next().await] };
    let (flushed, received) = tokio::join!(server.flush(), receive);
    flushed.unwrap();
    let expected = [Message::binary(vec![7; 1000]), Message::Pong(vec![99].into())];
    assert_eq!(received.map(|message| message.unwrap().unwrap()), expected);
}

#[tokio::test]
async fn writes_arrive_whole_however_little_the_socket_takes() {
    for (seed, capacity) in [1, 3, 1000, 1 << 20].into_iter().enumerate() {
        let (mut client, mut server) = pair(capacity).await;
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        let large = if capacity < 1000 { 200 } else { 200_000 };
        let lengths = (0..300).map(|index| if index == 150 { large } else { index % 5 });
        let parts: Vec<_> = lengths.map(|length| noise(&mut rng, length)).collect();

        let send = async {
            let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
            let mut left = &mut slices[..];
            while !left.is_empty() {
                let taken = server.write_vectored(left).await.unwrap();
                IoSlice::advance_slices(&mut left, taken);
            }
            server.shutdown().await.unwrap();
        };
        let receive = async {
            let mut data = Vec::new();
            while let Message::Binary(frame) = client.next().await.unwrap().unwrap() {
                data.extend_from_slice(&frame);
            }
            data
        };
        assert!(tokio::join!(send, receive).1 == parts.concat(), "capacity {capacity}");
    }
}

/// A packet with a valid PUBLISH fixed header and an arbitrary body.
fn packet(rng: &mut fastrand::Rng, length: usize) -> Vec<u8> {
    let (mut bytes, mut rest) = (vec![0x30], length);
    while rest >= 128 {
        bytes.push(rest as u8 | 128);
        rest >>= 7;
    }
    bytes.push(rest as u8);
    [bytes, noise(rng, length)].concat()
}

#[tokio::test]
async fn frames_end_with_packets_however_the_writes_cut_them() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut client, server) = pair(rng.choice([61, 5000, 1 << 20]).unwrap()).await;
        let lengths = [0, 0, 2, 127, 128, 900, 4096, 4097, 16_384, 70_000];
        let lengths = Vec::from_iter((0..12).map(|_| rng.choice(lengths).unwrap()));
        let packets = Vec::from_iter(lengths.into_iter().map(|length| packet(&mut rng, length)));
        let (stream, mut server) = (packets.concat(), Framed::new(server));

        let send = async {
            let mut rest = &stream[..];
            while !rest.is_empty() {
                let piece_bytes = rng.choice([1, 2, 3, 300, 100_000]).unwrap();
                let pieces = rest.chunks(piece_bytes).take(rng.choice([1, 1, 2, 50]).unwrap());
                let pieces = Vec::from_iter(pieces.map(IoSlice::new));
                rest = &rest[server.write_vectored(&pieces).await.unwrap()..];
            }
            server.shutdown().await.unwrap();
        };
        let receive = async {
            let mut expected = packets.iter();
            while let Message::Binary(frame) = client.next().await.unwrap().unwrap() {
                let mut rest = &frame[..];
                while !rest.is_empty() {
                    let packet = &expected.next().unwrap()[..];
                    rest = rest.strip_prefix(packet).unwrap_or_else(|| panic!("seed {seed}"));
                }
            }
            expected.len()
        };
        assert_eq!(tokio::join!(send, receive).1, 0, "seed {seed}");
    }
}

#[tokio::test]
async fn a_pong_waits_for_the_end_of_a_packet_that_comes_in_pieces() {
    let (mut client, server) = pair(4096).await;
    let (packet, mut server) = (packet(&mut fastrand::Rng::with_seed(1), 100), Framed::new(server));
    server.write_all(&packet[..50]).await.unwrap();
    client.send(Message::Ping("there?".into())).await.unwrap();
    assert!(server.read_u8().now_or_never().is_none());
    server.write_all(&packet[50..]).await.unwrap();
    server.flush().await.unwrap();
    for expected in [Message::binary(packet), Message::Pong("there?".into())] {
        assert_eq!(client.next().await.unwrap().unwrap(), expected);
    }
}
