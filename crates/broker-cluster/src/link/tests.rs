use std::io::ErrorKind;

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
    let ((near, mut left), (mut right, far)) = (Link::pair(), Link::pair());
    let pass = async |from: &mut Link, to: &mut Link| {
        let frame = from.reader.read().await.unwrap().to_vec();
        write(to, &frame).await.unwrap();
        frame
    };
    let record = async {
        let (hello, nonce) = (pass(&mut left, &mut right).await, pass(&mut right, &mut left).await);
        [hello, nonce, pass(&mut left, &mut right).await, pass(&mut right, &mut left).await]
    };
    let (near, far, frames) = tokio::join!(caller(near), called(far), record);
    assert!(near.is_ok() && far.unwrap().1.id == 1);
    frames
}

fn kind<T>(outcome: io::Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

#[tokio::test]
async fn a_recorded_handshake_lets_nobody_in_at_either_end() {
    let [hello, nonce, proof, verdict] = recording().await;
    let (mut near, far) = Link::pair();
    write(&mut near, &hello).await.unwrap();
    write(&mut near, &proof).await.unwrap();
    assert_eq!(kind(called(far).await), Some(ErrorKind::PermissionDenied));

    let (near, mut far) = Link::pair();
    write(&mut far, &nonce).await.unwrap();
    write(&mut far, &verdict).await.unwrap();
    assert_eq!(kind(caller(near).await), Some(ErrorKind::PermissionDenied));
}

#[tokio::test]
async fn a_callers_own_proof_does_not_convince_it() {
    let (near, mut far) = Link::pair();
    let mirror = async {
        far.reader.read().await.unwrap();
        far.send(&[0u8; 32]).await.unwrap();
        let proof = far.reader.read().await.unwrap().to_vec();
        write(&mut far, &proof).await.unwrap();
    };
    assert_eq!(kind(tokio::join!(caller(near), mirror).0), Some(ErrorKind::PermissionDenied));
}

#[tokio::test]
async fn another_secret_or_tls_session_is_refused() {
    for (secret, session) in [(8, NO_TLS), (7, [1; 32])] {
        let ((near, far), config) = (Link::pair(), config(2, secret));
        let (near, far) = tokio::join!(caller(near), answer(&config, FOLDER, far, session));
        assert_eq!(kind(far), Some(ErrorKind::PermissionDenied));
        assert_eq!(kind(near), Some(ErrorKind::UnexpectedEof));
    }
}

#[tokio::test]
async fn another_node_or_folder_is_refused_and_the_caller_told() {
    for (node, folder, is_wiped) in [(3, FOLDER, false), (2, [9; 16], true)] {
        let ((near, far), config) = (Link::pair(), config(node, 7));
        let (near, far) = tokio::join!(caller(near), answer(&config, folder, far, NO_TLS));
        assert!(far.is_err());
        assert_eq!(is_wrong_folder(&near.err().unwrap()), is_wiped);
    }
}

#[tokio::test]
async fn a_frame_that_is_too_long_or_damaged_is_refused() {
    let too_long = (HANDSHAKE_FRAME_BYTES as u32 + 1).to_le_bytes();
    for bytes in [&too_long[..], &[1, 0, 0, 0, 9, 9, 9, 9, 1]] {
        let (mut near, far) = tokio::io::duplex(64);
        near.write_all(bytes).await.unwrap();
        let mut link = Link::new(far, HANDSHAKE_FRAME_BYTES);
        assert_eq!(kind(link.reader.read().await), Some(ErrorKind::InvalidData));
    }
}
