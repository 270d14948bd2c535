//! Replicating the Raft log: openraft's calls to other nodes, and a follower's side of an append.

pub(crate) mod compaction;
pub(crate) mod snapshot;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{io, iter};

use futures_util::future::BoxFuture;
use openraft::error::{Fatal, RPCError, RaftError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, VoteRequest};
use openraft::{RaftNetwork, RaftNetworkFactory, Snapshot};
use parking_lot::Mutex;

use crate::NodeId;
use crate::net::{self, Appended, Installed, Link, Peers, Request, Target, Voted};
use crate::raft::{LogId, Member, Raft, Types, Vote};
use crate::storage::Storage;
use crate::view::View;

/// Above this, a follower delays its reply, since openraft holds all unapplied entries in memory.
const MAX_UNAPPLIED_BYTES: u64 = 32 << 20;

type CallError = RPCError<NodeId, Member, RaftError<NodeId>>;
type Append = AppendEntriesRequest<Types>;
type Response = AppendEntriesResponse<NodeId>;
type Exchange = BoxFuture<'static, io::Result<(Link, Response)>>;

pub(crate) struct Network(pub(crate) Arc<View>, pub(crate) Arc<Storage>);

pub(crate) struct Peer {
    view: Arc<View>,
    storage: Arc<Storage>,
    target: Target,
    link: Option<Link>,
    /// openraft gives up on an append after one heartbeat, and then asks again. On a slow disk or
    /// link none would ever finish, so the exchange is kept here, and the next call resumes it.
    /// The mutex is never locked, and only makes this `Sync`.
    under_way: Option<(Span, Mutex<Exchange>)>,
}

/// The entries that a request carries: those after `previous`, up to `last`.
#[derive(Clone, Copy, PartialEq)]
struct Span {
    vote: Vote,
    previous: Option<LogId>,
    last: Option<LogId>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: NodeId, member: &Member) -> Peer {
        let target = Target::member(&self.0.config, id, member);
        Peer { view: self.0.clone(), storage: self.1.clone(), target, link: None, under_way: None }
    }
}

impl Peer {
    async fn append(&mut self, request: Append) -> io::Result<Response> {
        let span = Span::of(&request);
        if let Some((earlier, response)) = self.finish().await?
            && let Some(response) = earlier.answer_for(span, response)
        {
            return Ok(response);
        }
        let exchange = exchange(self.view.clone(), self.target.clone(), self.link.take(), request);
        self.under_way = Some((span, Mutex::new(Box::pin(exchange))));
        Ok(self.finish().await?.expect("an exchange is under way").1)
    }

    async fn finish(&mut self) -> io::Result<Option<(Span, Response)>> {
        let Some((span, exchange)) = &mut self.under_way else { return Ok(None) };
        let (span, outcome) = (*span, exchange.get_mut().await);
        self.under_way = None;
        let (link, response) = outcome?;
        self.link = Some(link);
        Ok(Some((span, response)))
    }

    fn unreachable(&self, cause: &io::Error) -> Unreachable {
        self.view.peers.note_error(self.target.id, cause);
        Unreachable::new(cause)
    }
}

async fn exchange(
    view: Arc<View>,
    target: Target,
    link: Option<Link>,
    request: Append,
) -> io::Result<(Link, Response)> {
    let config = &view.config;
    let mut link = match link {
        Some(link) => link,
        None => view.peers.link_to(config, &target).await?,
    };
    let limit =
        if request.entries.is_empty() { config.reply_timeout() } else { config.append_timeout() };
    let Appended { response, room_bytes } =
        net::within(limit, Request::Append(request).over(&mut link)).await?;
    if !matches!(response, Response::HigherVote(_)) {
        view.peers.note_follower(target.id, room_bytes);
    }
    Ok((link, response))
}

impl Span {
    fn of(request: &Append) -> Self {
        let last = request.entries.last().map(|entry| entry.log_id).or(request.prev_log_id);
        Self { vote: request.vote, previous: request.prev_log_id, last }
    }

    /// Derives the response to a `later` request from the `response` to this one, if possible.
    fn answer_for(self, later: Self, response: Response) -> Option<Response> {
        if (self.vote, self.previous) != (later.vote, later.previous) {
            return None;
        }
        match response {
            Response::Success if self.last >= later.last => Some(response),
            Response::Success if self.last > self.previous => {
                Some(Response::PartialSuccess(self.last))
            }
            Response::Success | Response::PartialSuccess(_) => None,
            Response::Conflict | Response::HigherVote(_) => Some(response),
        }
    }
}

impl RaftNetwork<Types> for Peer {
    async fn append_entries(
        &mut self,
        request: Append,
        _: RPCOption,
    ) -> Result<Response, CallError> {
        self.append(request).await.map_err(|cause| self.unreachable(&cause).into())
    }

    async fn vote(
        &mut self,
        request: VoteRequest<NodeId>,
        _: RPCOption,
    ) -> Result<Voted, CallError> {
        let voted =
            self.view.peers.ask(&self.view.config, &self.target, Request::Vote(request)).await;
        voted.map_err(|cause| self.unreachable(&cause).into())
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot<Types>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<Installed, StreamingError<Types, Fatal<NodeId>>> {
        let checkpoint = snapshot.snapshot.checkpoint;
        let send = snapshot::send(&self.view, &self.storage, &self.target, vote, checkpoint);
        tokio::select! {
            closed = cancel => Err(closed.into()),
            sent = send => sent.map_err(|cause| self.unreachable(&cause).into()),
        }
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(iter::repeat(self.view.config.heartbeat()))
    }
}

pub(crate) async fn handle_append(
    peers: &Peers,
    storage: &Storage,
    raft: &Raft,
    request: Append,
) -> io::Result<Appended> {
    let committed = request.leader_commit.min(Span::of(&request).last).map(|id| id.index);
    let (has_entries, term) = (!request.entries.is_empty(), request.vote.leader_id().term);
    let response = raft.append_entries(request).await.map_err(io::Error::other)?;
    if !matches!(response, Response::HigherVote(_)) {
        peers.note_leader();
        peers.note_term(term);
    }
    if response.is_success() {
        // Only entries clear the flag: a node that still needs a snapshot gets heartbeats too.
        storage.lacks_room.fetch_and(!has_entries, Ordering::Relaxed);
        // Backpressure: the leader sends no more until it has this answer.
        let mut metrics = raft.data_metrics();
        let kept_up = metrics.wait_for(|metrics| {
            let applied = metrics.last_applied.map(|id| id.index);
            applied >= committed || storage.log.bytes_after(applied) <= MAX_UNAPPLIED_BYTES
        });
        kept_up.await.map_err(io::Error::other)?;
    }
    Ok(Appended { response, room_bytes: storage.room_bytes() })
}

#[cfg(test)]
mod tests {
    use openraft::CommittedLeaderId;

    use super::*;

    #[test]
    fn an_earlier_answer_is_reused_only_for_what_it_covers() {
        let id = |index| Some(LogId::new(CommittedLeaderId::new(2, 1), index));
        let span = |previous, last| Span {
            vote: Vote::new_committed(2, 1),
            previous: id(previous),
            last: id(last),
        };
        let success = |earlier: Span, later| earlier.answer_for(later, Response::Success);
        assert_eq!(success(span(4, 7), span(4, 7)), Some(Response::Success));
        assert_eq!(success(span(4, 7), span(4, 5)), Some(Response::Success));
        assert_eq!(success(span(4, 7), span(4, 9)), Some(Response::PartialSuccess(id(7))));
        assert_eq!(success(span(4, 4), span(4, 9)), None);
        assert_eq!(success(span(4, 7), span(5, 7)), None);
        assert_eq!(
            success(span(4, 7), Span { vote: Vote::new_committed(3, 1), ..span(4, 7) }),
            None
        );
        assert_eq!(span(4, 7).answer_for(span(2, 7), Response::Conflict), None);
    }
}
