use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::sync::mpsc;

use super::mux::WINDOW_BYTES;
use super::*;
use crate::link::Frame;

const PING: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(60);

struct Desk(mpsc::UnboundedSender<(Vec<u8>, Stream)>);

impl Relayed for Desk {
    fn accept(&self, header: &[u8], stream: Stream) {
        let _ = self.0.send((header.to_vec(), stream));
    }

    fn is_ready(&self) -> bool {
        false
    }
}

struct Rig {
    follower: Arc<Mux>,
    leader: Arc<Mux>,
    accepted: mpsc::UnboundedReceiver<(Vec<u8>, Stream)>,
}

impl Rig {
    fn new() -> Self {
        let ((near, far), (desk, accepted)) = (Link::pair(), mpsc::unbounded_channel());
        let (follower, leader) = (Mux::new(true), Mux::new(true));
        let (one, other) = (follower.clone(), leader.clone());
        tokio::spawn(async move { one.run(near, PING, PATIENCE, None).await });
        tokio::spawn(async move { other.run(far, PING, PATIENCE, Some(&Desk(desk))).await });
        Self { follower, leader, accepted }
    }

    async fn open(&mut self) -> (Stream, Stream) {
        let near = self.follower.open(b"who").unwrap();
        let (header, far) = self.accepted.recv().await.unwrap();
        assert_eq!(header, b"who");
        (near, far)
    }
}

async fn read_all(mut stream: impl AsyncReadExt + Unpin) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await.unwrap();
    bytes
}

#[tokio::test]
async fn many_clients_get_their_own_bytes_back_in_order() {
    let (mut rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(1));
    let mut clients = Vec::new();
    for _ in 0..40 {
        let ((near, far), (client, socket)) = (rig.open().await, duplex(rng.usize(500..200_000)));
        tokio::spawn(near.carry(socket));
        tokio::spawn(async move {
            let (mut reader, mut writer) = tokio::io::split(far);
            tokio::io::copy(&mut reader, &mut writer).await.unwrap();
        });
        let mut sent = vec![0; rng.usize(..4 * WINDOW_BYTES)];
        rng.fill(&mut sent);
        clients.push(async move {
            let (reader, mut writer) = tokio::io::split(client);
            let send =
                async { writer.write_all(&sent).await.and(writer.shutdown().await).unwrap() };
            assert!(tokio::join!(read_all(reader), send).0 == sent);
        });
    }
    join_all(clients).await;
}

#[tokio::test]
async fn streams_that_nobody_reads_hold_a_window_each_and_delay_no_other() {
    let (mut rig, mut stalled) = (Rig::new(), Vec::new());
    for _ in 0..30 {
        let (near, mut far) = rig.open().await;
        far.write_all(&[1; WINDOW_BYTES]).await.unwrap();
        assert!(far.write(&[1]).now_or_never().is_none());
        stalled.push((near, far));
    }
    let (near, mut far) = rig.open().await;
    let send = async move { far.write_all(&vec![2; 20 * WINDOW_BYTES]).await.unwrap() };
    assert_eq!(tokio::join!(read_all(near), send).0.len(), 20 * WINDOW_BYTES);

    let (mut near, mut far) = stalled.pop().unwrap();
    near.read_exact(&mut [0; WINDOW_BYTES]).await.unwrap();
    far.write_all(&[1]).await.unwrap();
}

#[tokio::test]
async fn a_closed_stream_delivers_what_was_written_and_takes_no_more() {
    let (mut near, mut far) = Rig::new().open().await;
    far.write_all(b"last words").await.unwrap();
    drop(far);
    assert_eq!(read_all(&mut near).await, b"last words");
    assert_eq!(near.write(b"x").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_does_not_read_is_let_go_once_the_leader_has_closed() {
    let ((near, mut far), (_client, socket)) = (Rig::new().open().await, duplex(1));
    far.write_all(b"never read").await.unwrap();
    drop(far);
    near.carry(socket).await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_client_may_go_on_sending_until_it_has_had_time_for_the_last_bytes() {
    let ((near, mut far), (mut client, socket)) = (Rig::new().open().await, duplex(4));
    let carrier = tokio::spawn(near.carry(socket));
    far.write_all(b"last words").await.unwrap();
    drop(far);
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert_eq!(read_all(&mut client).await, b"last words");
    client.write_all(b"more than the socket holds").await.unwrap();
    tokio::time::sleep(Duration::from_millis(600)).await;
    assert!(carrier.is_finished());
}

#[tokio::test]
async fn a_lost_link_closes_clients_and_an_abandoned_one_says_nothing() {
    let mut rig = Rig::new();
    let ((near, mut far), (client, socket)) = (rig.open().await, duplex(64));
    tokio::spawn(near.carry(socket));
    rig.leader.abandon();
    rig.follower.lose();
    assert_eq!(read_all(client).await, b"");
    assert!(LinkLost::caused(&rig.follower.open(b"").unwrap().write(b"x").await.unwrap_err()));
    assert!(
        far.read(&mut [0]).now_or_never().is_none() && far.write(&[0]).now_or_never().is_none()
    );
}

#[tokio::test(start_paused = true)]
async fn pings_carry_readiness_and_silence_ends_the_link() {
    let rig = Rig::new();
    tokio::time::sleep(PING * 2).await;
    assert!(!rig.follower.is_peer_ready());

    let (near, _silent) = Link::pair();
    assert_eq!(
        Mux::new(true).run(near, PING, PATIENCE, None).await.kind(),
        io::ErrorKind::TimedOut
    );
}

#[tokio::test]
async fn a_peer_that_overruns_a_window_loses_the_link() {
    let ((near, mut far), mux) = (Link::pair(), Mux::new(true));
    let _stream = mux.open(b"").unwrap();
    let mut frame = Frame::new();
    let len_bytes = WINDOW_BYTES as u32 + 1;
    frame.bytes().extend([&[2][..], &1u64.to_le_bytes(), &len_bytes.to_le_bytes()].concat());
    frame.bytes().extend(vec![0; len_bytes as usize]);
    let (cause, _) = tokio::join!(mux.run(near, PING, PATIENCE, None), far.writer.write(frame));
    assert_eq!(cause.kind(), io::ErrorKind::InvalidData);
}
