//! A proxy on loopback that behaves as a satellite link does: slow, late, counted, cut and stalled.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

/// Small enough that a cut falls inside a packet.
const CHUNK_BYTES: usize = 64;
/// How late a thread may wake without costing the link its rate.
const OVERSLEEP: Duration = Duration::from_millis(20);

/// The same each way.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) round_trip: Duration,
    pub(crate) bits_per_sec: u32,
}

/// Its clients are the near end, and the server the far end. Connections share its rate.
pub(crate) struct SlowLink {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    shape: Shape,
    up: Direction,
    down: Direction,
    connections: Mutex<Vec<Arc<Connection>>>,
    closed: AtomicBool,
    is_down: AtomicBool,
    is_stalled: AtomicBool,
}

struct Direction {
    /// Every byte that was put on the link, whether or not it arrived.
    bytes: AtomicU64,
    /// The one byte, by that count, to damage.
    damage_at: AtomicU64,
    /// From when the first byte began to when the last was through.
    in_use: Mutex<Option<Range<Instant>>>,
}

struct Connection {
    near: TcpStream,
    far: TcpStream,
    is_cut: AtomicBool,
}

impl SlowLink {
    pub(crate) fn to(server: SocketAddr, shape: Shape) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let [up, down] = [(); 2].map(|()| Direction {
            bytes: 0.into(),
            damage_at: u64::MAX.into(),
            in_use: None.into(),
        });
        let shared = Arc::new(Shared {
            shape,
            up,
            down,
            connections: Mutex::default(),
            closed: false.into(),
            is_down: false.into(),
            is_stalled: false.into(),
        });
        let link = Self { address: listener.local_addr()?, shared: Arc::clone(&shared) };
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !shared.closed.load(SeqCst)) {
                if shared.is_down.load(SeqCst) {
                    continue;
                }
                let shared = Arc::clone(&shared);
                thread::spawn(move || {
                    // TCP's own handshake.
                    thread::sleep(shape.round_trip);
                    let Ok(far) = TcpStream::connect(server) else { return };
                    let connection = Arc::new(Connection { near, far, is_cut: false.into() });
                    shared.connections().push(Arc::clone(&connection));
                    thread::scope(|scope| {
                        scope.spawn(|| shared.carry(&connection, true));
                        shared.carry(&connection, false);
                    });
                });
            }
        });
        Ok(link)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Bytes towards the server, and bytes from it.
    pub(crate) fn bytes(&self) -> (u64, u64) {
        (self.shared.up.bytes.load(SeqCst), self.shared.down.bytes.load(SeqCst))
    }

    /// Drops what is on its way and hangs up on the client. The server may be left in the dark.
    pub(crate) fn cut(&self, tell_server: bool) {
        for connection in self.shared.connections().iter() {
            connection.is_cut.store(true, SeqCst);
            let _ = connection.near.shutdown(Shutdown::Both);
            if tell_server {
                let _ = connection.far.shutdown(Shutdown::Write);
            }
        }
    }

    /// Drops what is on its way and all that follows on the same connection, and tells neither end.
    pub(crate) fn go_dark(&self) {
        self.shared.connections().iter().for_each(|open| open.is_cut.store(true, SeqCst));
    }

    /// Passes no bytes for `duration`, and then goes on where it was.
    pub(crate) fn stall(&self, duration: Duration) {
        self.shared.is_stalled.store(true, SeqCst);
        thread::sleep(duration);
        self.shared.is_stalled.store(false, SeqCst);
    }

    /// While it is down, it hangs up on each new connection.
    pub(crate) fn set_down(&self, is_down: bool) {
        self.shared.is_down.store(is_down, SeqCst);
    }

    /// The share of its rate that was used towards the server, from the first byte to the last.
    pub(crate) fn share_used(&self) -> f64 {
        let in_use = self.shared.up.in_use().clone().map(|span| span.end - span.start);
        let capacity =
            in_use.unwrap_or_default().as_secs_f64() * f64::from(self.shared.shape.bits_per_sec);
        8.0 * self.bytes().0 as f64 / capacity
    }

    /// Flips one bit in what the server sends, this many bytes from now.
    pub(crate) fn damage_down(&self, after_bytes: u64) {
        self.shared.down.damage_at.store(self.bytes().1 + after_bytes, SeqCst);
    }
}

impl Drop for SlowLink {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.cut(true);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

impl Direction {
    fn in_use(&self) -> std::sync::MutexGuard<'_, Option<Range<Instant>>> {
        self.in_use.lock().expect("no thread panics with the times in hand")
    }

    /// Takes the link for `duration`, once it is free. Returns when that ends.
    fn occupy(&self, duration: Duration) -> Instant {
        let (now, mut in_use) = (Instant::now(), self.in_use());
        let in_use = in_use.get_or_insert(now..now);
        let start = if now <= in_use.end + OVERSLEEP { in_use.end } else { now };
        in_use.end = start + duration;
        in_use.end
    }
}

impl Shared {
    fn connections(&self) -> std::sync::MutexGuard<'_, Vec<Arc<Connection>>> {
        self.connections.lock().expect("no thread panics with the list in hand")
    }

    /// Reads at the link's rate, and has a second thread deliver half a round trip later.
    fn carry(&self, connection: &Connection, is_up: bool) {
        let Connection { near, far, is_cut } = connection;
        let (mut from, mut to, direction) =
            if is_up { (near, far, &self.up) } else { (far, near, &self.down) };
        let (launch, landings) = mpsc::channel::<(Instant, Vec<u8>)>();
        thread::scope(|scope| {
            scope.spawn(move || {
                let _ = to.set_nodelay(true);
                for (at, chunk) in landings {
                    thread::sleep(at.saturating_duration_since(Instant::now()));
                    if is_cut.load(SeqCst) || to.write_all(&chunk).is_err() {
                        break;
                    }
                }
                if !is_cut.load(SeqCst) {
                    let _ = to.shutdown(if is_up { Shutdown::Write } else { Shutdown::Both });
                }
            });
            let mut buffer = [0; CHUNK_BYTES];
            while let Ok(count @ 1..) = from.read(&mut buffer)
                && !is_cut.load(SeqCst)
            {
                let mut chunk = buffer[..count].to_vec();
                let start = direction.bytes.fetch_add(count as u64, SeqCst);
                let damaged = direction.damage_at.load(SeqCst).checked_sub(start);
                if let Some(byte) = damaged.and_then(|index| chunk.get_mut(index as usize)) {
                    *byte ^= 1;
                }
                while self.is_stalled.load(SeqCst) {
                    thread::sleep(OVERSLEEP);
                }
                let through = direction
                    .occupy(Duration::from_secs(8 * count as u64) / self.shape.bits_per_sec);
                thread::sleep(through.saturating_duration_since(Instant::now()));
                if launch.send((Instant::now() + self.shape.round_trip / 2, chunk)).is_err() {
                    break;
                }
            }
            drop(launch);
        });
        // The server's writes must not fail, or Mosquitto may repeat a message that it has released.
        if !is_up {
            let _ = std::io::copy(&mut from, &mut std::io::sink());
        }
    }
}
