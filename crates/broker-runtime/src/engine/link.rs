//! One connection to the core, for a socket or for a client inside this process.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Context;
use std::time::Instant;

use broker_core::access::Login;
use broker_core::{ConnectionId, Inbound, Settings, Status, Transmit};
use bytes::Buf;

use super::lock::{CoreLock, Locked, Phase};

/// A connection to the core. Each method takes the lock once, updates `output`, and registers the
/// task to be woken when there is more. Dropping the link releases the connection.
pub struct Link {
    core: Arc<CoreLock>,
    inbound: Inbound,
    is_socket: bool,
    /// Up to date as of the last call.
    pub output: Output,
}

/// A connection's status and output, as the core last gave them.
pub struct Output {
    id: ConnectionId,
    /// Whether the core takes input now.
    pub status: Status,
    pub(crate) is_disk_behind: bool,
    /// The bytes to send. Once they are consumed, the next call on the link fetches more.
    pub transmit: Option<Transmit>,
}

impl Link {
    pub(super) fn open(
        core: Arc<CoreLock>,
        settings: &Settings,
        peer: Option<SocketAddr>,
        login: Login,
    ) -> Self {
        let (now, is_socket) = (Instant::now(), peer.is_some());
        let id = core.with(|locked| {
            locked.sockets += usize::from(is_socket);
            let id = locked.core.accept(peer, now);
            locked.core.handle_login(id, login);
            id
        });
        let output = Output { id, status: Status::Reading, is_disk_behind: false, transmit: None };
        Self { core, inbound: Inbound::new(settings), is_socket, output }
    }

    pub(super) fn id(&self) -> ConnectionId {
        self.output.id
    }

    /// Applies what the client sent. It is decoded before the lock is taken.
    #[inline]
    pub fn receive(&mut self, bytes: &[u8], cx: &Context<'_>) {
        let (Self { core, inbound, output, .. }, now) = (self, Instant::now());
        inbound.read(bytes, |packets| {
            core.with(|locked| {
                output.update(locked, cx, |core, id| core.handle_packets(id, packets, now))
            });
        });
    }

    pub(crate) fn end_input(&mut self, cx: &Context<'_>) {
        let now = Instant::now();
        self.core.with(|locked| {
            self.output.update(locked, cx, |core, id| core.handle_input_end(id, now))
        });
    }

    /// Reports that the follower which relayed this client is gone. The client may soon reconnect.
    pub(crate) fn lose_relay(&mut self, cx: &Context<'_>) {
        let now = Instant::now();
        self.core.with(|locked| {
            self.output.update(locked, cx, |core, id| core.handle_relay_lost(id, now))
        });
    }

    pub(crate) fn report_blocked(&mut self, cx: &Context<'_>) {
        self.core
            .with(|locked| self.output.update(locked, cx, broker_core::Broker::handle_blocked));
    }

    /// Brings `output` up to date.
    #[inline]
    pub fn refresh(&mut self, cx: &Context<'_>) {
        self.core.with(|locked| self.output.update(locked, cx, |_, _| {}));
    }
}

impl Output {
    #[inline]
    fn update(
        &mut self,
        locked: &mut Locked,
        cx: &Context<'_>,
        event: impl FnOnce(&mut broker_core::Broker, ConnectionId),
    ) {
        let (core, has_ended) = (&mut locked.core, locked.phase == Phase::Ended);
        if let Some(sent) = self.transmit.take_if(|transmit| !transmit.has_remaining()) {
            core.handle_sent(self.id, sent);
        }
        if !has_ended {
            event(core, self.id);
        }
        if self.transmit.is_none() {
            self.transmit = core.poll_transmit(self.id);
        }
        self.status = if has_ended { Status::Closed } else { core.status(self.id) };
        self.is_disk_behind = core.is_disk_behind();
        locked.watch(self.id, cx);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let (id, now) = (self.output.id, Instant::now());
        let sockets = self.core.with(|locked| {
            locked.unwatch(id);
            if locked.phase != Phase::Ended {
                locked.core.release(id, now);
            }
            locked.sockets -= usize::from(self.is_socket);
            locked.sockets
        });
        if sockets == 0 {
            self.core.socket_closed();
        }
    }
}
