//! A link on loopback that loses the packets that a test picks. It must not be compressed.
//!
//! A hang-up ends only the server's input, and discards its output until it has closed too. So the
//! server reads all that was passed to it, and none of its writes fail. That matters for Mosquitto:
//! if a write fails while it resends PUBRELs, it sends those messages again as PUBLISH on the next
//! connection, against [MQTT-4.3.3-1], and no client can tell them from new ones.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

use super::until;

pub(super) const CONNECT: u8 = 1;
pub(super) const CONNACK: u8 = 2;
pub(super) const PUBLISH: u8 = 3;
pub(super) const PUBREL: u8 = 6;
pub(super) const SUBSCRIBE: u8 = 8;

/// A packet's direction and type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Going {
    Out(u8),
    In(u8),
}

pub(super) enum Fate {
    Pass,
    Lose,
    /// It is lost, and both ends are hung up on.
    Cut,
}

type Rule = Box<dyn FnMut(Going) -> Fate + Send>;

pub(super) struct PacketLink {
    pub(super) address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// With none, each connection is hung up on.
    route: Option<(SocketAddr, Rule)>,
    /// Each socket, and how to hang up on it.
    sockets: Vec<(TcpStream, Shutdown)>,
    /// Connections from before it last changed pass nothing more.
    era: u64,
    lost: Vec<Going>,
    is_dropped: bool,
}

impl State {
    fn hang_up(&mut self) {
        self.sockets.drain(..).for_each(|(socket, how)| drop(socket.shutdown(how)));
        self.era += 1;
    }
}

impl PacketLink {
    /// It starts out down.
    pub(super) fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State::default()));
        let link = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.lock().is_dropped) {
                let mut locked = state.lock();
                let server = locked.route.as_ref().map(|(server, _)| TcpStream::connect(server));
                let Some(Ok(server)) = server else { continue };
                locked.hang_up();
                let out = (&client, &server, Going::Out as fn(u8) -> Going, Shutdown::Write);
                for (from, to, going, how) in [out, (&server, &client, Going::In, Shutdown::Both)] {
                    let [from, to, kept] = [from, to, to].map(|end| end.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    locked.sockets.push((kept, how));
                    let (state, era) = (state.clone(), locked.era);
                    thread::spawn(move || {
                        carry(&state, era, &from, &to, going);
                        let _ = to.shutdown(how);
                        io::copy(&mut &from, &mut io::sink())
                    });
                }
            }
        });
        link
    }

    pub(super) fn down(&self) {
        let mut state = self.state.lock();
        state.hang_up();
        state.route = None;
    }

    /// Hangs up, and leads new connections to `server` with nothing lost.
    pub(super) fn up(&self, server: SocketAddr) {
        self.up_with(server, |_| Fate::Pass);
    }

    pub(super) fn up_with(
        &self,
        server: SocketAddr,
        rule: impl FnMut(Going) -> Fate + Send + 'static,
    ) {
        let mut state = self.state.lock();
        state.hang_up();
        (state.route, state.lost) = (Some((server, Box::new(rule) as Rule)), Vec::new());
    }

    /// Comes up, and loses every `lost` packet from the first `trigger` on.
    pub(super) fn up_losing(&self, server: SocketAddr, lost: Going, trigger: Going) {
        let mut is_losing = false;
        self.up_with(server, move |packet| {
            is_losing |= packet == trigger;
            if is_losing && packet == lost { Fate::Lose } else { Fate::Pass }
        });
    }

    #[track_caller]
    pub(super) fn await_lost(&self, packet: Going, count: usize) {
        let lost = || self.state.lock().lost.iter().filter(|lost| **lost == packet).count();
        until(|| (lost() >= count).then_some(()));
    }
}

impl Drop for PacketLink {
    fn drop(&mut self) {
        self.state.lock().is_dropped = true;
        self.down();
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

fn carry(
    state: &Mutex<State>,
    era: u64,
    from: &TcpStream,
    mut to: &TcpStream,
    going: fn(u8) -> Going,
) {
    let mut from = BufReader::new(from);
    let mut passed = Vec::new();
    while let Some(bytes) = read_packet(&mut from) {
        let (mut state, packet) = (state.lock(), going(bytes[0] >> 4));
        let is_current = state.era == era;
        let Some((_, rule)) = state.route.as_mut().filter(|_| is_current) else { return };
        match rule(packet) {
            Fate::Pass => passed.extend(bytes),
            Fate::Lose => state.lost.push(packet),
            Fate::Cut => {
                let _ = to.write_all(&passed);
                state.lost.push(packet);
                return state.hang_up();
            }
        }
        drop(state);
        if from.buffer().is_empty() && to.write_all(&std::mem::take(&mut passed)).is_err() {
            break;
        }
    }
    let _ = to.write_all(&passed);
}

fn read_packet(from: &mut impl Read) -> Option<Vec<u8>> {
    let (mut bytes, mut length) = (vec![0], 0);
    from.read_exact(&mut bytes).ok()?;
    for shift in [0, 7, 14, 21] {
        let mut byte = [0];
        from.read_exact(&mut byte).ok()?;
        bytes.extend(byte);
        length |= usize::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            break;
        }
    }
    let header = bytes.len();
    bytes.resize(header + length, 0);
    from.read_exact(&mut bytes[header..]).ok().map(|()| bytes)
}
