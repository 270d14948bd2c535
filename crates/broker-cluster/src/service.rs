//! The cluster's port: it authenticates callers, and dispatches their requests.

use std::collections::VecDeque;
use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore, oneshot};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::leader::damage;
use crate::leader::epoch::CurrentEpoch;
use crate::membership::Changes;
use crate::net::{self, Caller, Link, Purpose, Request, within};
use crate::replication::{handle_append, snapshot};
use crate::status::{self, clock};
use crate::storage::Storage;
use crate::view::View;

/// A refused caller tries again several times a second, so refusals are logged only this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// Limits unauthenticated connections, which could otherwise take every file descriptor.
const MAX_UNPROVEN: usize = 32;

pub(crate) struct Service {
    pub(crate) view: Arc<View>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) epoch: CurrentEpoch,
    pub(crate) changes: Arc<Changes>,
    /// Notified when a cluster calls this node as one of its members.
    pub(crate) invitation: Notify,
}

impl Service {
    pub(crate) async fn listen(self: Arc<Self>, listener: TcpListener) {
        let warned = Arc::new(Mutex::new(None::<Instant>));
        let permits = Arc::new(Semaphore::new(MAX_UNPROVEN));
        let mut unproven = VecDeque::<oneshot::Sender<()>>::new();
        loop {
            let (stream, peer) = match listener.accept().await {
                Ok(accepted) => accepted,
                // Perhaps out of descriptors. The listener stays readable, so a retry would spin.
                Err(cause) => {
                    debug!(%cause, "cannot accept a node");
                    sleep(self.view.config.heartbeat()).await;
                    continue;
                }
            };
            // Evict the oldest handshake, so that idle connections cannot keep a node out.
            unproven.retain(|eviction| !eviction.is_closed());
            if unproven.len() >= MAX_UNPROVEN {
                unproven.pop_front();
            }
            let Ok(permit) = Arc::clone(&permits).acquire_owned().await else { return };
            let (eviction, evicted) = oneshot::channel();
            unproven.push_back(eviction);
            let (service, warned) = (Arc::clone(&self), Arc::clone(&warned));
            tokio::spawn(async move {
                let accepted = tokio::select! {
                    accepted = net::accept(&service.view.config, service.storage.folder, stream) => accepted,
                    _ = evicted => return,
                };
                drop(permit);
                let cause = match accepted {
                    Ok((link, caller)) => return service.serve(link, caller).await,
                    Err(cause) => cause,
                };
                service.view.is_wiped.fetch_or(net::is_wrong_folder(&cause), Ordering::Relaxed);
                let mut warned = warned.lock();
                let is_hang_up =
                    matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe);
                if !is_hang_up && warned.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
                    *warned = Some(Instant::now());
                    warn!(%peer, %cause, "refused a caller on the cluster's port");
                }
            });
        }
    }

    async fn serve(&self, link: Link, caller: Caller) {
        let served = match caller.purpose {
            Purpose::Requests => self.answer(link, &caller).await,
            Purpose::Relay => self.epoch.serve_relay(&self.view, link, caller.id).await,
        };
        served.unwrap_or_else(|cause| debug!(node = caller.id, %cause, "a link has ended"));
    }

    async fn answer(&self, mut link: Link, caller: &Caller) -> io::Result<()> {
        let Self { view, storage, .. } = self;
        let limit = view.config.idle_timeout();
        let check_member = || {
            let refusal = "only a cluster that has this node as a member may ask that";
            caller.to_folder.ok_or_else(|| net::invalid(refusal))
        };
        let raft = async || {
            check_member()?;
            self.invitation.notify_one();
            io::Result::Ok(view.raft.wait().await)
        };
        loop {
            match within(limit, link.receive()).await? {
                Request::Report => within(limit, link.send(&status::report(view, storage))).await?,
                Request::Clock => within(limit, link.send(&clock::reading(view))).await?,
                Request::Vote(request) => {
                    let voted = raft().await?.vote(request).await.map_err(io::Error::other)?;
                    within(limit, link.send(&voted)).await?;
                }
                Request::Append(request) => {
                    let appended = handle_append(&view.peers, storage, raft().await?, request);
                    within(limit, link.send(&appended.await?)).await?;
                }
                Request::Snapshot(offer) => {
                    snapshot::receive(view, storage, raft().await?, &mut link, offer).await?;
                }
                Request::Borrow(wanted) => {
                    check_member()?;
                    let lend = move |log: &_| damage::lend(log, &wanted);
                    let loan = storage.run(|storage| storage.replica.with(lend)).await;
                    link.send_long(&loan.map_err(io::Error::other)?, limit).await?;
                }
                Request::Change(change) => {
                    let mut changed = pin!(Arc::clone(&self.changes).make_as_leader(change));
                    let mut result = None;
                    while result.is_none() {
                        result = timeout(view.config.election_timeout, &mut changed).await.ok();
                        within(limit, link.send(&result)).await?;
                    }
                }
            }
        }
    }
}
