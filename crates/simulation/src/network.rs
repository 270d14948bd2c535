//! A TCP connection: two byte streams that arrive late, in pieces, or only up to some point.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use fastrand::Rng;

use crate::chance::Chance;

/// Held by the client and by the broker's socket.
pub(crate) type SharedLink = Rc<RefCell<Link>>;

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) to_broker: Stream,
    pub(crate) to_client: Stream,
}

#[derive(Debug)]
pub(crate) struct Stream {
    bytes: VecDeque<u8>,
    capacity_bytes: usize,
    /// What is written from now on is lost.
    is_severed: bool,
    /// What the reader finds after the bytes. A severed stream with no end is just silent.
    end: Option<End>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    /// The writer closed it, and nothing was lost.
    Closed,
    Reset,
}

impl Link {
    pub(crate) fn shared(to_client_bytes: usize) -> SharedLink {
        let (to_broker, to_client) = (Stream::new(usize::MAX), Stream::new(to_client_bytes));
        Rc::new(RefCell::new(Self { to_broker, to_client }))
    }

    /// Cuts the link. Some bytes in flight may still arrive. Only the client is sure to notice.
    pub(crate) fn cut(&mut self, rng: &mut Rng) {
        self.to_broker.sever(rng, false);
        self.to_client.sever(rng, true);
    }
}

impl Stream {
    fn new(capacity_bytes: usize) -> Self {
        Self { bytes: VecDeque::new(), capacity_bytes, is_severed: false, end: None }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.is_severed || self.bytes.len() < self.capacity_bytes
    }

    pub(crate) fn has_bytes(&self) -> bool {
        !self.bytes.is_empty()
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.has_bytes() || self.end.is_some()
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> usize {
        if self.is_severed {
            return bytes.len();
        }
        let taken = bytes.len().min(self.capacity_bytes - self.bytes.len());
        self.bytes.extend(&bytes[..taken]);
        taken
    }

    /// Reads all pending bytes or, one time in four, a random prefix.
    pub(crate) fn read(&mut self, rng: &mut Rng) -> Result<Vec<u8>, End> {
        match self.bytes.len() {
            0 => self.end.map_or(Ok(Vec::new()), Err),
            all if rng.one_in(4) => Ok(self.bytes.drain(..rng.usize(1..=all)).collect()),
            _ => Ok(std::mem::take(&mut self.bytes).into()),
        }
    }

    pub(crate) fn close(&mut self) {
        if !std::mem::replace(&mut self.is_severed, true) {
            self.end = Some(End::Closed);
        }
    }

    /// Loses all that is under way, and tells the reader.
    pub(crate) fn reset(&mut self) {
        self.bytes.clear();
        (self.is_severed, self.end) = (true, Some(End::Reset));
    }

    /// Tells the reader of a severed stream that it is dead, as a TCP timeout does.
    pub(crate) fn time_out(&mut self) {
        if self.is_severed {
            self.end.get_or_insert(End::Reset);
        }
    }

    fn sever(&mut self, rng: &mut Rng, is_noticed: bool) {
        if rng.bool() {
            self.bytes.truncate(rng.usize(..=self.bytes.len()));
        }
        self.is_severed = true;
        self.end = (is_noticed || rng.bool()).then_some(End::Reset);
    }
}
