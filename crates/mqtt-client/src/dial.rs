//! Opening a TCP connection to a name that may have several addresses, of which some are silent.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::time::timeout;

/// The next address is tried after this long, while the earlier ones go on (RFC 8305). It is longer
/// than a satellite's round trip, so a sound address costs one handshake.
const HEAD_START: Duration = Duration::from_secs(1);

/// Connects to whichever of the addresses of `host` answers first, with Nagle's algorithm off.
pub async fn dial(host: &str, port: u16) -> io::Result<TcpStream> {
    dial_with(host, port, |_| Ok(())).await
}

/// As [`dial`], and calls `prepare` on each socket before it connects.
pub async fn dial_with(
    host: &str,
    port: u16,
    prepare: impl Fn(&TcpSocket) -> io::Result<()>,
) -> io::Result<TcpStream> {
    let connect = |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        let socket = socket.and_then(|socket| prepare(&socket).map(|()| socket));
        async move { socket?.connect(address).await }
    };
    let stream = first_to_answer(lookup_host((host, port)).await?.collect(), connect).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn first_to_answer<T, F: Future<Output = io::Result<T>>>(
    addresses: Vec<SocketAddr>,
    connect: impl Fn(SocketAddr) -> F,
) -> io::Result<T> {
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    let (mut untried, mut attempts) = (addresses.into_iter(), FuturesUnordered::new());
    loop {
        attempts.extend(untried.next().map(&connect));
        let patience = if untried.len() > 0 { HEAD_START } else { Duration::MAX };
        match timeout(patience, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(cause))) => failure = cause,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_address_and_a_closed_one_do_not_hide_the_next() {
        let addresses =
            Vec::from_iter((1..=3).map(|port| SocketAddr::from(([127, 0, 0, 1], port))));
        let connect = |address: SocketAddr| async move {
            match address.port() {
                1 => std::future::pending().await,
                2 => Err(io::ErrorKind::ConnectionRefused.into()),
                port => Ok(port),
            }
        };
        let answer = timeout(2 * HEAD_START, first_to_answer(addresses.clone(), connect)).await;
        assert_eq!(answer.unwrap().unwrap(), 3);
        let failure = first_to_answer(vec![addresses[1]], connect).await.unwrap_err();
        assert_eq!(failure.kind(), io::ErrorKind::ConnectionRefused);
    }
}
