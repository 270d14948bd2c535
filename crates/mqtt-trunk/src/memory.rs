//! The large messages that have come in part, kept from one trunk to the next.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use ring::digest::{Context, SHA256};
use tokio::time::Instant;

use crate::Error;
use crate::item::{Digest, Item, LargeName};

/// What a peer has left is forgotten this long after its last trunk.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// The most whole messages of one peer that are kept in case they are resent.
const MAX_WHOLE: usize = 16;
/// A message is forgotten once this many trunks in a row have offered to resume it in vain.
const MAX_OFFERS: u32 = 16;
const PIECE_OVERHEAD_BYTES: usize = 64;
/// What a message counts for besides its pieces. It is generous, so that they are few enough to search.
const MESSAGE_OVERHEAD_BYTES: usize = 16 << 10;

/// The SHA-256 of a peer's name, which may be long.
type PeerKey = [u8; 32];

/// The memory that a broker's trunks share for large messages. Clones share it too.
///
/// Past its limit, whole messages are forgotten first, then those of peers that are away, and then
/// the longest. A message that is forgotten is sent again from its start.
#[derive(Clone)]
pub struct Memory(Arc<Shared>);

struct Shared {
    max_bytes: usize,
    /// What outboxes have read ahead, beyond their usual share.
    ahead_bytes: AtomicUsize,
    peers: Mutex<Peers>,
}

#[derive(Default)]
struct Peers {
    by_name: HashMap<PeerKey, Peer>,
    bytes: usize,
    trunks: u64,
}

#[derive(Default)]
struct Peer {
    /// The number of its latest trunk, which alone may add to its messages.
    trunk: u64,
    left_at: Option<Instant>,
    messages: Vec<Partial>,
}

struct Partial {
    lane: String,
    name: LargeName,
    pieces: Vec<Bytes>,
    bytes: usize,
    hash: Hash,
    offers: u32,
}

#[derive(Clone)]
pub(crate) struct Hash(Context);

impl Hash {
    pub(crate) fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    pub(crate) fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub(crate) fn digest(&self) -> Digest {
        *self.0.clone().finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes")
    }
}

impl Partial {
    fn is_whole(&self) -> bool {
        self.bytes == self.name.payload_bytes
    }

    fn memory_bytes(&self) -> usize {
        self.bytes + self.pieces.len() * PIECE_OVERHEAD_BYTES + MESSAGE_OVERHEAD_BYTES
    }
}

impl Memory {
    /// Memory for `max_bytes` of incoming messages, and half as much of outgoing ones. One incoming
    /// message always fits.
    pub fn new(max_bytes: usize) -> Self {
        Self(Arc::new(Shared { max_bytes, ahead_bytes: 0.into(), peers: Mutex::default() }))
    }

    /// Takes over the messages that `peer` has sent, from any earlier trunk.
    pub(crate) fn attach(&self, peer: String) -> Partials {
        let digest = ring::digest::digest(&SHA256, peer.as_bytes());
        let peer: PeerKey = digest.as_ref().try_into().expect("SHA-256 has 32 bytes");
        let Peers { by_name, bytes, trunks } = &mut *self.0.peers.lock();
        *trunks += 1;
        if trunks.is_multiple_of(64) {
            let is_gone = |peer: &Peer| peer.left_at.is_some_and(|at| at.elapsed() > KEPT_FOR);
            for (_, mut peer) in by_name.extract_if(|_, peer| is_gone(peer)) {
                peer.forget(bytes, |_| true);
            }
        }
        let entry = by_name.entry(peer).or_default();
        (entry.trunk, entry.left_at) = (*trunks, None);
        Partials { memory: self.clone(), peer, trunk: *trunks }
    }

    pub(crate) fn may_read_ahead(&self) -> bool {
        self.0.ahead_bytes.load(Relaxed) < self.0.max_bytes / 2
    }

    /// Changes one outbox's part of what is read ahead from `old` to `new`.
    pub(crate) fn note_ahead(&self, old: usize, new: usize) {
        self.0.ahead_bytes.fetch_add(new.wrapping_sub(old), Relaxed);
    }
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Memory").field("max_bytes", &self.0.max_bytes).finish_non_exhaustive()
    }
}

impl Peer {
    fn forget(&mut self, bytes: &mut usize, mut is_unwanted: impl FnMut(&Partial) -> bool) {
        let forgotten = self.messages.extract_if(.., |message| is_unwanted(message));
        *bytes -= forgotten.map(|message| message.memory_bytes()).sum::<usize>();
    }
}

impl Peers {
    fn shrink_to(&mut self, max_bytes: usize) {
        while self.bytes > max_bytes {
            let all = self.by_name.iter().flat_map(|(name, peer)| {
                peer.messages.iter().enumerate().map(move |(index, message)| {
                    ((message.is_whole(), peer.left_at.is_some(), message.bytes), name, index)
                })
            });
            let Some((_, &name, index)) = all.clone().max().filter(|_| all.count() > 1) else {
                return;
            };
            let peer = self.by_name.get_mut(&name).expect("it was just found");
            self.bytes -= peer.messages.remove(index).memory_bytes();
        }
    }
}

/// One trunk's hold on its peer's messages.
pub(crate) struct Partials {
    memory: Memory,
    peer: PeerKey,
    trunk: u64,
}

impl Partials {
    /// A `Have` for each message that has come on `lane`, in part or whole.
    pub(crate) fn offer(&self, lane: &str) -> Vec<Item> {
        let offers = self.with_peer(|peer, bytes| {
            peer.forget(bytes, |message| message.offers >= MAX_OFFERS || message.bytes == 0);
            let own = peer.messages.iter_mut().filter(|message| message.lane == lane);
            Vec::from_iter(own.map(|message| {
                message.offers += 1;
                Item::Have {
                    name: message.name,
                    bytes: message.bytes,
                    digest: message.hash.digest(),
                }
            }))
        });
        offers.unwrap_or_default()
    }

    /// Starts a message, or goes on with one of which `skipped` bytes have come.
    pub(crate) fn begin(&self, lane: &str, name: LargeName, skipped: usize) -> Result<(), Error> {
        self.with_peer(|peer, bytes| {
            let is_same = |old: &Partial| old.lane == lane && old.name.packet_id == name.packet_id;
            if skipped > 0 {
                let old = peer.messages.iter_mut().find(|old| is_same(old));
                let old = old.filter(|old| old.name == name && old.bytes == skipped);
                return old.map(|old| old.offers = 0).ok_or(Error::Evicted);
            }
            let mut excess = peer.messages.len().saturating_sub(MAX_WHOLE);
            peer.forget(bytes, |old| {
                let is_dropped = excess > 0 && (old.is_whole() || old.offers > 1);
                excess -= usize::from(is_dropped);
                is_dropped || is_same(old)
            });
            let (lane, pieces, hash) = (lane.into(), Vec::new(), Hash::new());
            *bytes += MESSAGE_OVERHEAD_BYTES;
            peer.messages.push(Partial { lane, name, pieces, bytes: 0, hash, offers: 0 });
            Ok(())
        })?
    }

    /// Adds the next piece, which may be empty. Returns all the pieces once the message is whole.
    pub(crate) fn add(
        &self,
        lane: &str,
        name: LargeName,
        piece: Bytes,
    ) -> Result<Option<Vec<Bytes>>, Error> {
        let whole = self.with_peer(|peer, bytes| {
            let is_it = |message: &Partial| message.lane == lane && message.name == name;
            let message = peer.messages.iter_mut().find(|message| is_it(message));
            let message = message.ok_or(Error::Evicted)?;
            if piece.len() > name.payload_bytes - message.bytes {
                return Err(Error::Malformed("more of a message than it has"));
            }
            if !piece.is_empty() {
                *bytes += piece.len() + PIECE_OVERHEAD_BYTES;
                message.bytes += piece.len();
                message.hash.add(&piece);
                message.pieces.push(piece);
            }
            if message.memory_bytes() > 2 * (name.payload_bytes + MESSAGE_OVERHEAD_BYTES) {
                return Err(Error::Malformed("a message in too many pieces"));
            }
            let whole = message.is_whole().then(|| message.pieces.clone());
            peer.forget(bytes, |message| is_it(message) && message.is_whole() && !name.is_kept());
            Ok(whole)
        });
        self.memory.0.peers.lock().shrink_to(self.memory.0.max_bytes);
        whole?
    }

    pub(crate) fn forget(&self, lane: &str, packet_id: u16) {
        let is_it = |old: &Partial| old.lane == lane && old.name.packet_id == packet_id;
        let _ = self.with_peer(|peer, bytes| peer.forget(bytes, is_it));
    }

    fn with_peer<T>(&self, action: impl FnOnce(&mut Peer, &mut usize) -> T) -> Result<T, Error> {
        let Peers { by_name, bytes, .. } = &mut *self.memory.0.peers.lock();
        let peer = by_name.get_mut(&self.peer).filter(|peer| peer.trunk == self.trunk);
        Ok(action(peer.ok_or(Error::Evicted)?, bytes))
    }
}

impl Drop for Partials {
    fn drop(&mut self) {
        let _ = self.with_peer(|peer, bytes| peer.forget(bytes, |message| message.bytes == 0));
        let by_name = &mut self.memory.0.peers.lock().by_name;
        match by_name.get_mut(&self.peer).filter(|peer| peer.trunk == self.trunk) {
            Some(peer) if peer.messages.is_empty() => drop(by_name.remove(&self.peer)),
            Some(peer) => peer.left_at = Some(Instant::now()),
            None => {}
        }
    }
}
