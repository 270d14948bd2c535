//! A proxy in front of each node's cluster port, which can hold up all that goes one way.
//!
//! As with TCP, what is sent during a cut arrives after it, unless an end has given up.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;
use std::{io, thread};

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::nodes::{PLACES, place_of};

/// Where a caller's id stands in its first frame, after the header and the magic. It is one byte
/// while it is under 128.
const CALLER_AT: usize = 17;

/// From one place to another.
pub(super) type Way = (usize, usize);

pub(super) struct Proxies {
    addresses: [SocketAddr; PLACES],
    cut: watch::Sender<Vec<Way>>,
}

impl Proxies {
    pub(super) fn start(targets: [SocketAddr; PLACES]) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (cut, mut addresses) = (watch::Sender::default(), targets);
        for (place, target) in targets.into_iter().enumerate() {
            // Another address than the nodes', which have yet to take their ports.
            let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::new(127, 0, 0, 2), 0)))?;
            addresses[place] = listener.local_addr()?;
            let cut = cut.subscribe();
            runtime.spawn(async move {
                loop {
                    match listener.accept().await {
                        Ok((caller, _)) => {
                            drop(tokio::spawn(connect(caller, place, target, cut.clone())))
                        }
                        Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                    }
                }
            });
        }
        let mut alive = cut.subscribe();
        thread::spawn(move || runtime.block_on(async { alive.wait_for(|_| false).await.is_ok() }));
        Ok(Self { addresses, cut })
    }

    pub(super) fn addresses(&self) -> [SocketAddr; PLACES] {
        self.addresses
    }

    /// Cuts these ways, whichever end called, and mends all others.
    pub(super) fn cut(&self, ways: impl IntoIterator<Item = Way>) {
        self.cut.send_replace(ways.into_iter().collect());
    }
}

async fn connect(
    mut caller: TcpStream,
    place: usize,
    target: SocketAddr,
    cut: watch::Receiver<Vec<Way>>,
) -> io::Result<()> {
    let mut hello = vec![0; CALLER_AT + 1];
    caller.read_exact(&mut hello).await?;
    let from = place_of(hello[CALLER_AT].into());
    let mut called = TcpStream::connect(target).await?;
    caller.set_nodelay(true)?;
    called.set_nodelay(true)?;
    let ((from_caller, to_caller), (from_called, to_called)) = (caller.split(), called.split());
    tokio::select! {
        ended = pass(hello, from_caller, to_called, (from, place), cut.clone()) => ended,
        ended = pass(Vec::new(), from_called, to_caller, (place, from), cut) => ended,
    }
}

async fn pass(
    mut bytes: Vec<u8>,
    mut reader: ReadHalf<'_>,
    mut writer: WriteHalf<'_>,
    way: Way,
    mut cut: watch::Receiver<Vec<Way>>,
) -> io::Result<()> {
    bytes.reserve(64 << 10);
    loop {
        let has_ended = bytes.is_empty() && reader.read_buf(&mut bytes).await.unwrap_or(0) == 0;
        cut.wait_for(|ways| !ways.contains(&way)).await.map_err(io::Error::other)?;
        if has_ended {
            return Ok(());
        }
        writer.write_all(&bytes).await?;
        bytes.clear();
    }
}
