use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::sync::mpsc;

use super::mux::WINDOW_BYTES;
use super::*;
use crate::net::Frame;

const PING: Duration = Duration::from_millis(200);
const SILENCE: Duration = Duration::from_secs(60);

struct Acceptor(mpsc::UnboundedSender<(Vec<u8>, Stream)>);

impl Relayed for Acceptor {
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
        let ((local, remote), (acceptor, accepted)) = (Link::pair(), mpsc::unbounded_channel());
        let (follower, leader) = (Mux::new(true), Mux::new(true));
        let (one, other) = (follower.clone(), leader.clone());
        tokio::spawn(async move { one.run(local, PING, SILENCE, None).await });
        tokio::spawn(
            async move { other.run(remote, PING, SILENCE, Some(&Acceptor(acceptor))).await },
        );
        Self { follower, leader, accepted }
    }

    async fn open(&mut self) -> (Stream, Stream) {
        let local = self.follower.open(b"who").unwrap();
        let (header, remote) = self.accepted.recv().await.unwrap();
        assert_eq!(header, b"who");
        (local, remote)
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
        let ((local, remote), (client, socket)) =
            (rig.open().await, duplex(rng.usize(500..200_000)));
        tokio::spawn(local.carry(socket));
        tokio::spawn(async move {
            let (mut reader, mut writer) = tokio::io::split(remote);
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
        let (local, mut remote) = rig.open().await;
        remote.write_all(&[1; WINDOW_BYTES]).await.unwrap();
        assert!(remote.write(&[1]).now_or_never().is_none());
        stalled.push((local, remote));
    }
    let (local, mut remote) = rig.open().await;
    let send = async move { remote.write_all(&vec![2; 20 * WINDOW_BYTES]).await.unwrap() };
    assert_eq!(tokio::join!(read_all(local), send).0.len(), 20 * WINDOW_BYTES);

    let (mut local, mut remote) = stalled.pop().unwrap();
    local.read_exact(&mut [0; WINDOW_BYTES]).await.unwrap();
    remote.write_all(&[1]).await.unwrap();
}

#[tokio::test]
async fn a_closed_stream_delivers_what_was_written_and_takes_no_more() {
    let (mut local, mut remote) = Rig::new().open().await;
    remote.write_all(b"last words").await.unwrap();
    drop(remote);
    assert_eq!(read_all(&mut local).await, b"last words");
    assert_eq!(local.write(b"x").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_does_not_read_is_closed_once_the_leader_has_closed() {
    let ((local, mut remote), (_client, socket)) = (Rig::new().open().await, duplex(1));
    remote.write_all(b"never read").await.unwrap();
    drop(remote);
    local.carry(socket).await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_client_may_go_on_sending_until_it_has_had_time_for_the_last_bytes() {
    let ((local, mut remote), (mut client, socket)) = (Rig::new().open().await, duplex(4));
    let carrier = tokio::spawn(local.carry(socket));
    remote.write_all(b"last words").await.unwrap();
    drop(remote);
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert_eq!(read_all(&mut client).await, b"last words");
    client.write_all(b"more than the socket holds").await.unwrap();
    tokio::time::sleep(Duration::from_millis(600)).await;
    assert!(carrier.is_finished());
}

#[tokio::test]
async fn a_lost_link_closes_clients_and_an_abandoned_one_says_nothing() {
    let mut rig = Rig::new();
    let ((local, mut remote), (client, socket)) = (rig.open().await, duplex(64));
    tokio::spawn(local.carry(socket));
    rig.leader.abandon();
    rig.follower.lose();
    assert_eq!(read_all(client).await, b"");
    assert!(LinkLost::caused(&rig.follower.open(b"").unwrap().write(b"x").await.unwrap_err()));
    assert!(
        remote.read(&mut [0]).now_or_never().is_none()
            && remote.write(&[0]).now_or_never().is_none()
    );
}

#[tokio::test(start_paused = true)]
async fn pings_carry_readiness_and_silence_ends_the_link() {
    let rig = Rig::new();
    tokio::time::sleep(PING * 2).await;
    assert!(!rig.follower.is_peer_ready());

    let (local, _silent) = Link::pair();
    assert_eq!(
        Mux::new(true).run(local, PING, SILENCE, None).await.kind(),
        io::ErrorKind::TimedOut
    );
}

#[tokio::test]
async fn a_peer_that_overruns_a_window_loses_the_link() {
    let ((local, mut remote), mux) = (Link::pair(), Mux::new(true));
    let _stream = mux.open(b"").unwrap();
    let mut frame = Frame::new();
    let len_bytes = WINDOW_BYTES as u32 + 1;
    frame.bytes().extend([&[2][..], &1u64.to_le_bytes(), &len_bytes.to_le_bytes()].concat());
    frame.bytes().extend(vec![0; len_bytes as usize]);
    let (cause, _) = tokio::join!(mux.run(local, PING, SILENCE, None), remote.writer.write(frame));
    assert_eq!(cause.kind(), io::ErrorKind::InvalidData);
}
