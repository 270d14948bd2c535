use std::io::{self, ErrorKind};

use tokio::io::AsyncWriteExt;

use super::handshake::{HANDSHAKE_FRAME_BYTES, answer, call, write};
use super::*;
use crate::{Config, NodeId, Secret};

const FOLDER: [u8; 16] = [2; 16];
const NO_TLS: [u8; 32] = [0; 32];

fn config(node: NodeId, secret: u8) -> Config {
    Config::new(node, Default::default(), Secret::new(&[secret; 32]).unwrap())
}

fn target() -> Target {
    Target { id: 2, address: String::new(), folder: Some(FOLDER) }
}

async fn caller(link: Link) -> io::Result<Link> {
    call(&config(1, 7), link, NO_TLS, &target(), Purpose::Requests).await
}

async fn called(link: Link) -> io::Result<(Link, Caller)> {
    answer(&config(2, 7), FOLDER, link, NO_TLS).await
}

/// The four frames of a good handshake.
async fn recording() -> [Vec<u8>; 4] {
    let ((client, mut left), (mut right, server)) = (Link::pair(), Link::pair());
    let pass = async |from: &mut Link, to: &mut Link| {
        let frame = from.reader.read().await.unwrap().to_vec();
        write(to, &frame).await.unwrap();
        frame
    };
    let record = async {
        let (hello, nonce) = (pass(&mut left, &mut right).await, pass(&mut right, &mut left).await);
        [hello, nonce, pass(&mut left, &mut right).await, pass(&mut right, &mut left).await]
    };
    let (client, server, frames) = tokio::join!(caller(client), called(server), record);
    assert!(client.is_ok() && server.unwrap().1.id == 1);
    frames
}

fn kind<T>(outcome: io::Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

#[tokio::test]
async fn a_recorded_handshake_lets_nobody_in_at_either_end() {
    let [hello, nonce, proof, verdict] = recording().await;
    let (mut client, server) = Link::pair();
    write(&mut client, &hello).await.unwrap();
    write(&mut client, &proof).await.unwrap();
    assert_eq!(kind(called(server).await), Some(ErrorKind::PermissionDenied));

    let (client, mut server) = Link::pair();
    write(&mut server, &nonce).await.unwrap();
    write(&mut server, &verdict).await.unwrap();
    assert_eq!(kind(caller(client).await), Some(ErrorKind::PermissionDenied));
}

#[tokio::test]
async fn a_callers_own_proof_does_not_convince_it() {
    let (client, mut server) = Link::pair();
    let mirror = async {
        server.reader.read().await.unwrap();
        server.send(&[0u8; 32]).await.unwrap();
        let proof = server.reader.read().await.unwrap().to_vec();
        write(&mut server, &proof).await.unwrap();
    };
    assert_eq!(kind(tokio::join!(caller(client), mirror).0), Some(ErrorKind::PermissionDenied));
}

#[tokio::test]
async fn another_secret_or_tls_session_is_refused() {
    for (secret, session) in [(8, NO_TLS), (7, [1; 32])] {
        let ((client, server), config) = (Link::pair(), config(2, secret));
        let (client, server) =
            tokio::join!(caller(client), answer(&config, FOLDER, server, session));
        assert_eq!(kind(server), Some(ErrorKind::PermissionDenied));
        assert_eq!(kind(client), Some(ErrorKind::UnexpectedEof));
    }
}

#[tokio::test]
async fn another_node_or_folder_is_refused_and_the_caller_told() {
    for (node, folder, is_wiped) in [(3, FOLDER, false), (2, [9; 16], true)] {
        let ((client, server), config) = (Link::pair(), config(node, 7));
        let (client, server) =
            tokio::join!(caller(client), answer(&config, folder, server, NO_TLS));
        assert!(server.is_err());
        assert_eq!(is_wrong_folder(&client.err().unwrap()), is_wiped);
    }
}

#[tokio::test]
async fn a_frame_that_is_too_long_or_damaged_is_refused() {
    let too_long = (HANDSHAKE_FRAME_BYTES as u32 + 1).to_le_bytes();
    for bytes in [&too_long[..], &[1, 0, 0, 0, 9, 9, 9, 9, 1]] {
        let (mut client, server) = tokio::io::duplex(64);
        client.write_all(bytes).await.unwrap();
        let mut link = Link::new(server, HANDSHAKE_FRAME_BYTES);
        assert_eq!(kind(link.reader.read().await), Some(ErrorKind::InvalidData));
    }
}
