//! A proxy for each pair of nodes, which can lose all that goes one way.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use broker_cluster::NodeId;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

#[derive(Default)]
pub(crate) struct Routes {
    pub(crate) listening: BTreeMap<NodeId, SocketAddr>,
    /// Nothing gets from the first to the second, whichever of them called.
    pub(crate) cut: BTreeSet<(NodeId, NodeId)>,
    /// For every 64 KiB, or less if that is all there is.
    pub(crate) delay: Duration,
}

pub(crate) struct Network {
    pub(crate) routes: Arc<Mutex<Routes>>,
    pub(crate) runtime: Runtime,
    proxies: Mutex<BTreeMap<(NodeId, NodeId), SocketAddr>>,
}

impl Network {
    pub(crate) fn new() -> Self {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        Self { routes: Arc::default(), runtime, proxies: Mutex::default() }
    }

    /// Where `from` reaches `to`.
    pub(crate) fn address(&self, from: NodeId, to: NodeId) -> String {
        let start = || {
            let listener = self.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
            let (address, routes) = (listener.local_addr().unwrap(), self.routes.clone());
            self.runtime.spawn(async move {
                while let Ok((caller, _)) = listener.accept().await {
                    tokio::spawn(connect(routes.clone(), caller, from, to));
                }
            });
            address
        };
        self.proxies.lock().entry((from, to)).or_insert_with(start).to_string()
    }
}

async fn connect(routes: Arc<Mutex<Routes>>, mut caller: TcpStream, from: NodeId, to: NodeId) {
    let Some(address) = routes.lock().listening.get(&to).copied() else { return };
    let Ok(mut called) = TcpStream::connect(address).await else { return };
    let _ = (caller.set_nodelay(true), called.set_nodelay(true));
    let ((from_caller, to_caller), (from_called, to_called)) = (caller.split(), called.split());
    tokio::select! {
        _ = pass(&routes, (from, to), from_caller, to_called) => {}
        _ = pass(&routes, (to, from), from_called, to_caller) => {}
    }
}

/// As with TCP, what was sent during a cut arrives after it, if both ends are still there.
async fn pass(
    routes: &Mutex<Routes>,
    way: (NodeId, NodeId),
    mut reader: ReadHalf<'_>,
    mut writer: WriteHalf<'_>,
) -> Option<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let count = reader.read(&mut buffer).await.unwrap_or(0);
        while routes.lock().cut.contains(&way) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let delay = routes.lock().delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        writer.write_all(&buffer[..count]).await.ok().filter(|()| count > 0)?;
    }
}
