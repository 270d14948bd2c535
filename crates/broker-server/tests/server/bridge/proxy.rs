//! A link on loopback that a test can cut, or stop without a word.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::{Condvar, Mutex};

use super::until;

pub(super) struct Proxy {
    pub(super) address: SocketAddr,
    shared: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Default)]
struct State {
    /// With none, each connection is hung up on.
    server: Option<SocketAddr>,
    sockets: Vec<TcpStream>,
    /// Connections from before it last changed pass nothing more.
    era: u32,
    /// How many more bytes pass towards the server, before both directions stall.
    allowance: Option<usize>,
    /// The bytes that have passed, both ways.
    bytes: u64,
    is_dropped: bool,
}

impl Proxy {
    pub(super) fn new(server: Option<SocketAddr>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::new((Mutex::new(State { server, ..State::default() }), Condvar::new()));
        let proxy = Self { address: listener.local_addr().unwrap(), shared: shared.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !shared.0.lock().is_dropped) {
                let mut state = shared.0.lock();
                let Some(Ok(far)) = state.server.map(TcpStream::connect) else { continue };
                for (from, to, is_up) in [(&near, &far, true), (&far, &near, false)] {
                    let [from, to, kept] = [from, to, to].map(|stream| stream.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    state.sockets.push(kept);
                    let (shared, era) = (shared.clone(), state.era);
                    thread::spawn(move || carry(&shared, era, from, to, is_up));
                }
            }
        });
        proxy
    }

    /// Hangs up on both ends, and leads new connections to `server`.
    pub(super) fn cut(&self, server: Option<SocketAddr>) {
        self.change(|state| {
            state.sockets.drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
            (state.server, state.era, state.allowance) = (server, state.era + 1, None);
        });
    }

    pub(super) fn bytes(&self) -> u64 {
        self.shared.0.lock().bytes
    }

    /// Stalls after this many more bytes.
    pub(super) fn limit(&self, bytes: usize) {
        self.change(|state| state.allowance = Some(bytes));
    }

    /// Comes up for this many more bytes, and returns once it has stalled.
    pub(super) fn stall_after(&self, bytes: usize, server: SocketAddr) {
        self.change(|state| (state.server, state.allowance) = (Some(server), Some(bytes)));
        until(|| self.shared.0.lock().allowance.filter(|left| *left == 0));
    }

    /// Ends a stall. Unless the connections that it caught `survive`, they stay open and silent.
    pub(super) fn resume(&self, survive: bool) {
        self.change(|state| (state.era, state.allowance) = (state.era + u32::from(!survive), None));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.0.lock());
        self.shared.1.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.change(|state| state.is_dropped = true);
        self.cut(None);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

fn carry(
    shared: &(Mutex<State>, Condvar),
    era: u32,
    mut from: TcpStream,
    mut to: TcpStream,
    is_up: bool,
) {
    let mut chunk = [0; 512];
    loop {
        let count = from.read(&mut chunk).unwrap_or(0);
        let mut state = shared.0.lock();
        shared.1.wait_while(&mut state, |state| state.era == era && state.allowance == Some(0));
        if state.era != era {
            return;
        }
        state.allowance =
            state.allowance.map(|left| left.saturating_sub(if is_up { count } else { 0 }));
        state.bytes += count as u64;
        drop(state);
        if count == 0 || to.write_all(&chunk[..count]).is_err() {
            return drop(to.shutdown(Shutdown::Both));
        }
    }
}
