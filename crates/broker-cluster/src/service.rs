//! Answering other nodes.

use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::link::{self, Caller, Link, Purpose, within};
use crate::node::Shared;
use crate::raft::{Raft, Types};
use crate::rpc::{Appended, Request};
use crate::{clock, damage, membership, relay, status, transfer};

/// Callers try again several times a second.
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// Callers that have yet to prove the secret. Without a bound they could take every descriptor.
const MAX_UNPROVEN: usize = 32;

/// The engine holds committed entries in memory until they are applied, however many there are.
const MAX_UNAPPLIED_BYTES: u64 = 32 << 20;

pub(crate) async fn listen(shared: Arc<Shared>, listener: TcpListener) {
    let warned = Arc::new(Mutex::new(None::<Instant>));
    let (places, mut unproven) =
        (Arc::new(Semaphore::new(MAX_UNPROVEN)), VecDeque::<oneshot::Sender<()>>::new());
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            // Out of descriptors, perhaps. The listener stays readable, so trying at once would spin.
            Err(cause) => {
                debug!(%cause, "cannot accept a node");
                sleep(shared.config.heartbeat()).await;
                continue;
            }
        };
        // The oldest makes way, so that idle strangers cannot keep a node out.
        unproven.retain(|eviction| !eviction.is_closed());
        if unproven.len() >= MAX_UNPROVEN {
            unproven.pop_front();
        }
        let Ok(place) = Arc::clone(&places).acquire_owned().await else { return };
        let (eviction, evicted) = oneshot::channel();
        unproven.push_back(eviction);
        let (shared, warned) = (Arc::clone(&shared), Arc::clone(&warned));
        tokio::spawn(async move {
            let accepted = tokio::select! {
                accepted = link::accept(&shared.config, shared.folder, stream) => accepted,
                _ = evicted => return,
            };
            drop(place);
            let cause = match accepted {
                Ok((link, caller)) => return serve(&shared, link, caller).await,
                Err(cause) => cause,
            };
            shared.is_wiped.fetch_or(link::is_wrong_folder(&cause), Ordering::Relaxed);
            let mut warned = warned.lock();
            let is_hang_up = matches!(
                cause.kind(),
                io::ErrorKind::UnexpectedEof
                    | io::ErrorKind::ConnectionReset
                    | io::ErrorKind::BrokenPipe
            );
            if !is_hang_up && warned.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
                *warned = Some(Instant::now());
                warn!(%peer, %cause, "refused a caller on the cluster's port");
            }
        });
    }
}

async fn serve(shared: &Arc<Shared>, link: Link, caller: Caller) {
    let served = match caller.purpose {
        Purpose::Requests => answer(shared, link, &caller).await,
        Purpose::Relay => relay::serve(shared, link, caller.id).await,
    };
    served.unwrap_or_else(|cause| debug!(node = caller.id, %cause, "a link has ended"));
}

async fn answer(shared: &Arc<Shared>, mut link: Link, caller: &Caller) -> io::Result<()> {
    let patience = shared.config.idle_timeout();
    let is_member = || {
        let stranger = "only a cluster that has this node as a member may ask that";
        caller.to_folder.ok_or_else(|| link::invalid(stranger))
    };
    let engine = async || {
        is_member()?;
        shared.invitation.notify_one();
        io::Result::Ok(shared.raft.wait().await)
    };
    loop {
        match within(patience, link.receive()).await? {
            Request::Report => within(patience, link.send(&status::report(shared))).await?,
            Request::Clock => within(patience, link.send(&clock::read(shared))).await?,
            Request::Vote(request) => {
                let voted = engine().await?.vote(request).await.map_err(io::Error::other)?;
                within(patience, link.send(&voted)).await?;
            }
            Request::Append(request) => {
                let appended = append(shared, engine().await?, request).await?;
                within(patience, link.send(&appended)).await?;
            }
            Request::Snapshot(offer) => {
                transfer::receive(shared, engine().await?, &mut link, offer).await?;
            }
            Request::Borrow(wanted) => {
                is_member()?;
                let lent = shared
                    .storage
                    .run(move |own| own.replica.with(|log| damage::lend(log, &wanted)));
                link.send_long(&lent.await.map_err(io::Error::other)?, patience).await?;
            }
            Request::Change(change) => {
                let mut changed = pin!(membership::change_as_leader(shared, change));
                let mut result = None;
                while result.is_none() {
                    result = timeout(shared.config.election_timeout, &mut changed).await.ok();
                    within(patience, link.send(&result)).await?;
                }
            }
        }
    }
}

async fn append(
    shared: &Shared,
    raft: &Raft,
    request: AppendEntriesRequest<Types>,
) -> io::Result<Appended> {
    let last = request.entries.last().map(|entry| entry.log_id).or(request.prev_log_id);
    let committed = request.leader_commit.min(last).map(|id| id.index);
    let (has_entries, term) = (!request.entries.is_empty(), request.vote.leader_id().term);
    let response = raft.append_entries(request).await.map_err(io::Error::other)?;
    if !matches!(response, AppendEntriesResponse::HigherVote(_)) {
        shared.peers.note_leader();
        shared.peers.note_term(term);
    }
    if response.is_success() {
        // A node that waits for a snapshot gets heartbeats too.
        shared.lacks_room.fetch_and(!has_entries, Ordering::Relaxed);
        // Holding back the answer holds back the next request.
        let log = &shared.storage.log;
        let has_kept_up = |applied: Option<u64>| {
            applied >= committed || log.bytes_after(applied) <= MAX_UNAPPLIED_BYTES
        };
        let mut metrics = raft.data_metrics();
        let kept_up = metrics.wait_for(|own| has_kept_up(own.last_applied.map(|id| id.index)));
        kept_up.await.map_err(io::Error::other)?;
    }
    Ok(Appended { response, room_bytes: shared.storage.room_bytes() })
}
