//! Sending a whole store to a node that needs entries which the Raft log has trimmed.
//!
//! It goes file by file and a piece at a time, so neither end holds more than a piece of it.

use std::io::{self, Read};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use segment_store::{Backup, BackupFile, Log};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::net::{
    self, Consent, Installed, Link, Offer, Piece, Purpose, Report, Request, Role, Target, within,
};
use crate::raft::{Checkpoint, Files, Raft, Vote};
use crate::storage::{Incoming, Storage};
use crate::view::View;

const PIECE_BYTES: u64 = 256 << 10;

struct Pieces {
    backup: Backup,
    file: Option<BackupFile>,
}

pub(super) async fn send(
    view: &View,
    storage: &Arc<Storage>,
    target: &Target,
    vote: Vote,
    checkpoint: Checkpoint,
) -> io::Result<Installed> {
    let mut link = net::dial(&view.config, target, Purpose::Requests).await?;
    let (limit, len_bytes) = (view.config.idle_timeout(), storage.replica.space().used_bytes);
    let keeps_the_log = storage.sending.subscribe();
    // The dial may have outlasted a partition. openraft tries again with a newer checkpoint.
    if checkpoint.last < storage.log.state().purged {
        return Err(io::Error::other("the log was trimmed past the snapshot meant for it"));
    }
    let send = async {
        let _keeps_the_log = keeps_the_log;
        if storage.replica.is_damaged() && has_undamaged_follower(view, target).await {
            view.step_down("its store is damaged, and another node can send an undamaged copy");
            return Err(io::Error::other("it needs a snapshot, and this node's store is damaged"));
        }
        let offer = Request::Snapshot(Offer { vote, checkpoint, len_bytes });
        match within(limit, offer.over(&mut link)).await? {
            Consent::Given => info!(node = target.id, "sending a snapshot"),
            Consent::NoRoom => return Err(io::Error::other("it has no room for a snapshot")),
            Consent::HigherVote(higher) => return Ok(Installed::new(higher)),
        }
        // Taken after the checkpoint, so it holds at least what that covers.
        let storage = Arc::clone(storage);
        let backup = spawn_blocking(move || storage.replica.with(Log::backup)).await?;
        let mut pieces = Pieces { backup: backup.map_err(io::Error::other)?, file: None };
        loop {
            let piece;
            (piece, pieces) = spawn_blocking(move || (pieces.next(), pieces)).await?;
            let piece = piece?;
            within(limit, link.send(&piece)).await?;
            if let Piece::End = piece {
                return within(limit, link.receive()).await;
            }
        }
    };
    let installed = send.await;
    if installed.is_err() {
        // Without this pause, openraft would retry at once.
        drop(link);
        tokio::time::sleep(view.config.append_timeout()).await;
    }
    installed
}

/// Whether a follower other than `target` could lead instead, and send a store without damage.
async fn has_undamaged_follower(view: &View, target: &Target) -> bool {
    let is_fit = |node: Report| node.role == Role::Follower && !node.is_damaged && !node.lacks_room;
    for other in view.others(&view.membership()) {
        if other.id != target.id
            && Request::Report.ask(&view.config, &other).await.is_ok_and(is_fit)
        {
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
    view: &View,
    storage: &Arc<Storage>,
    raft: &Raft,
    link: &mut Link,
    Offer { vote, checkpoint, len_bytes }: Offer,
) -> io::Result<()> {
    let (mut metrics, limit) = (raft.server_metrics(), view.config.append_timeout());
    let own_vote = metrics.borrow().vote;
    if own_vote > vote {
        return within(limit, link.send(&Consent::HigherVote(own_vote))).await;
    }
    let lock = storage.lock_incoming().await;
    let incoming = storage.run(|storage| storage.replica.incoming()).await;
    let incoming = incoming.map_err(io::Error::other)?;
    let has_room = incoming.free_bytes > len_bytes;
    if !storage.lacks_room.swap(!has_room, Ordering::Relaxed) && !has_room {
        let free_bytes = incoming.free_bytes;
        warn!(len_bytes, free_bytes, "cannot catch up until there is room for the leader's store");
    }
    if !has_room {
        return within(limit, link.send(&Consent::NoRoom)).await;
    }
    within(limit, link.send(&Consent::Given)).await?;
    let discard = || storage.run(|storage| storage.replica.discard_incoming());
    let deposed = metrics.wait_for(|metrics| metrics.vote > vote).map(drop);
    if let Err(cause) = write(view, link, incoming, deposed).await {
        warn!(%cause, "cannot receive a snapshot");
        discard().await.map_err(io::Error::other)?;
        return Err(cause);
    }
    let snapshot = checkpoint.into_snapshot(Files::Received(lock));
    let installed = raft.install_full_snapshot(vote, snapshot).await.map_err(io::Error::other)?;
    view.peers.note_leader();
    info!(next_offset = %storage.replica.next_offset(), "received a snapshot");
    // openraft ignores a snapshot that it does not need, which would leave the files behind.
    let _lock = storage.lock_incoming().await;
    discard().await.map_err(io::Error::other)?;
    within(limit, link.send(&installed)).await
}

/// Stores the pieces. It stops only between writes, so that none overlaps the next snapshot.
async fn write(
    view: &View,
    link: &mut Link,
    mut incoming: Incoming,
    deposed: impl Future<Output = ()>,
) -> io::Result<()> {
    let mut deposed = pin!(deposed);
    loop {
        let piece = tokio::select! {
            piece = within(view.config.append_timeout(), link.receive()) => piece?,
            () = &mut deposed => return Err(io::Error::other("its sender is deposed")),
        };
        // A piece counts as a heartbeat: a leader with no other follower sends nothing else.
        view.peers.note_leader();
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
