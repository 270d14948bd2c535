//! Sending a whole store to a node that the log can no longer bring up to date.
//!
//! It goes file by file and a piece at a time, so neither end holds more than a piece of it.

use std::io::{self, Read};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures_util::FutureExt;
use openraft::Snapshot;
use segment_store::{Backup, BackupFile, Log};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::Role;
use crate::link::{self, Link, Purpose, Target, within};
use crate::node::Shared;
use crate::raft::{Raft, Vote};
use crate::rpc::{Installed, Report, Request};
use crate::storage::{Checkpoint, Files, Image, Incoming};

const PIECE_BYTES: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) vote: Vote,
    pub(crate) checkpoint: Checkpoint,
    /// About what the files come to.
    pub(crate) len_bytes: u64,
}

/// The answer to an [`Offer`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Consent {
    Given,
    NoRoom,
    /// A node that needs a snapshot may be sent nothing else, so only this tells its leader.
    HigherVote(Vote),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Piece {
    File(String),
    Bytes(Bytes),
    End,
}

struct Pieces {
    backup: Backup,
    file: Option<BackupFile>,
}

pub(crate) async fn send(
    shared: &Arc<Shared>,
    target: &Target,
    vote: Vote,
    checkpoint: Checkpoint,
) -> io::Result<Installed> {
    let mut link = link::dial(&shared.config, target, Purpose::Requests).await?;
    let (patience, len_bytes) =
        (shared.config.idle_timeout(), shared.storage.replica.space().used_bytes);
    let keeps_the_log = shared.transfers.subscribe();
    // The dial may have outlasted a partition. The engine tries again with a newer checkpoint.
    if checkpoint.last < shared.storage.log.state().purged {
        return Err(io::Error::other("the log was trimmed past the snapshot meant for it"));
    }
    let send = async {
        let _keeps_the_log = keeps_the_log;
        if shared.storage.replica.is_damaged() && has_sound_heir(shared, target).await {
            shared.resign("its store is damaged, and another can send a sound copy");
            return Err(io::Error::other("it needs a snapshot, and this node's store is damaged"));
        }
        let offer = Request::Snapshot(Offer { vote, checkpoint, len_bytes });
        match within(patience, offer.over(&mut link)).await? {
            Consent::Given => info!(node = target.id, "sending a snapshot"),
            Consent::NoRoom => return Err(io::Error::other("it has no room for a snapshot")),
            Consent::HigherVote(higher) => return Ok(Installed::new(higher)),
        }
        // Taken after the checkpoint, so it holds at least what that covers.
        let storage = Arc::clone(&shared.storage);
        let backup = spawn_blocking(move || storage.replica.with(Log::backup)).await?;
        let mut pieces = Pieces { backup: backup.map_err(io::Error::other)?, file: None };
        loop {
            let piece;
            (piece, pieces) = spawn_blocking(move || (pieces.next(), pieces)).await?;
            let piece = piece?;
            within(patience, link.send(&piece)).await?;
            if let Piece::End = piece {
                return within(patience, link.receive()).await;
            }
        }
    };
    let installed = send.await;
    if installed.is_err() {
        // The engine would start over at once.
        drop(link);
        tokio::time::sleep(shared.config.append_timeout()).await;
    }
    installed
}

/// Whether a follower other than `target` has met no damage. A copy has all that its source has.
async fn has_sound_heir(shared: &Shared, target: &Target) -> bool {
    let membership = shared.membership();
    let others = membership.nodes().filter(|(id, _)| ![shared.config.node, target.id].contains(id));
    let is_sound = |own: Report| own.role == Role::Follower && !own.is_damaged && !own.lacks_room;
    for other in others.map(|(id, member)| shared.target(*id, member)) {
        if Request::Report.ask(&shared.config, &other).await.is_ok_and(is_sound) {
            return true;
        }
    }
    false
}

impl Pieces {
    fn next(&mut self) -> io::Result<Piece> {
        if let Some(file) = &mut self.file {
            let mut bytes = Vec::with_capacity(PIECE_BYTES as usize);
            if file.take(PIECE_BYTES).read_to_end(&mut bytes)? > 0 {
                return Ok(Piece::Bytes(bytes.into()));
            }
        }
        self.file = self.backup.next().transpose()?;
        Ok(self.file.as_ref().map_or(Piece::End, |file| Piece::File(file.name().into())))
    }
}

pub(crate) async fn receive(
    shared: &Shared,
    raft: &Raft,
    link: &mut Link,
    Offer { vote, checkpoint, len_bytes }: Offer,
) -> io::Result<()> {
    let (mut metrics, patience) = (raft.server_metrics(), shared.config.append_timeout());
    let own_vote = metrics.borrow().vote;
    if own_vote > vote {
        return within(patience, link.send(&Consent::HigherVote(own_vote))).await;
    }
    let storage = &shared.storage;
    let turn = storage.turn_to_receive().await;
    let incoming = storage.run(|storage| storage.replica.incoming()).await;
    let incoming = incoming.map_err(io::Error::other)?;
    let has_room = incoming.free_bytes > len_bytes;
    if !shared.lacks_room.swap(!has_room, Ordering::Relaxed) && !has_room {
        let free_bytes = incoming.free_bytes;
        warn!(len_bytes, free_bytes, "cannot catch up until there is room for the leader's store");
    }
    if !has_room {
        return within(patience, link.send(&Consent::NoRoom)).await;
    }
    within(patience, link.send(&Consent::Given)).await?;
    let deposed = metrics.wait_for(|own| own.vote > vote).map(drop);
    if let Err(cause) = write(shared, link, incoming, deposed).await {
        warn!(%cause, "cannot receive a snapshot");
        storage.run(|own| own.replica.discard_incoming()).await.map_err(io::Error::other)?;
        return Err(cause);
    }
    let (meta, files) = (checkpoint.meta(), Files::Received { _turn: turn });
    let snapshot = Snapshot { meta, snapshot: Box::new(Image { checkpoint, files }) };
    let installed = raft.install_full_snapshot(vote, snapshot).await.map_err(io::Error::other)?;
    shared.peers.note_leader();
    info!(next_offset = %storage.replica.next_offset(), "received a snapshot");
    // The engine drops one that it has no use for, and the files would stay.
    let _turn = storage.turn_to_receive().await;
    storage.run(|own| own.replica.discard_incoming()).await.map_err(io::Error::other)?;
    within(patience, link.send(&installed)).await
}

/// It gives up only between two writes, so that none is still under way when the next snapshot comes.
async fn write(
    shared: &Shared,
    link: &mut Link,
    mut incoming: Incoming,
    deposed: impl Future<Output = ()>,
) -> io::Result<()> {
    let mut deposed = pin!(deposed);
    loop {
        let piece = tokio::select! {
            piece = within(shared.config.append_timeout(), link.receive()) => piece?,
            () = &mut deposed => return Err(io::Error::other("its sender is deposed")),
        };
        // Heartbeats come beside a snapshot only while the leader has others to commit with.
        shared.peers.note_leader();
        let is_last = matches!(piece, Piece::End);
        let write = move || {
            match piece {
                Piece::File(name) => incoming.start_file(&name),
                Piece::Bytes(bytes) => incoming.write(&bytes),
                Piece::End => incoming.finish(),
            }
            .map(|()| incoming)
        };
        incoming = spawn_blocking(write).await??;
        if is_last {
            return Ok(());
        }
    }
}
