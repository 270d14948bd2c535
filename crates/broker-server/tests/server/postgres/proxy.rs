//! A link to the database that fails at a chosen point of a transaction.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use parking_lot::Mutex;

use crate::process::PATIENCE;

pub(super) const COMMIT: &[u8] = b"COMMIT\0";
pub(super) const END_OF_COPY: &[u8] = b"c\0\0\0\x04";

pub(super) struct Proxy {
    pub(super) address: SocketAddr,
    trap: Arc<Mutex<Option<Trap>>>,
}

struct Trap {
    trigger: &'static [u8],
    caught: Sender<Held>,
}

/// What the broker has sent and the database has yet to get. The database's end stays open.
pub(super) struct Held {
    bytes: Vec<u8>,
    broker: TcpStream,
    database: TcpStream,
}

pub(super) struct Catch(Receiver<Held>);

impl Proxy {
    pub(super) fn new(database: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), trap: Arc::default() };
        let trap = proxy.trap.clone();
        thread::spawn(move || {
            for broker in listener.incoming().flatten() {
                let Ok(database) = TcpStream::connect(database) else { continue };
                let [mut from, mut to] = [&database, &broker].map(|end| end.try_clone().unwrap());
                [&from, &to].iter().for_each(|end| end.set_nodelay(true).unwrap());
                thread::spawn(move || {
                    let _ = io::copy(&mut from, &mut to);
                    to.shutdown(Shutdown::Both)
                });
                let trap = trap.clone();
                thread::spawn(move || carry(broker, database, &trap));
            }
        });
        proxy
    }

    /// Stalls the next connection that sends `trigger`.
    pub(super) fn hold_at(&self, trigger: &'static [u8]) -> Catch {
        let (caught, catch) = mpsc::channel();
        *self.trap.lock() = Some(Trap { trigger, caught });
        Catch(catch)
    }
}

fn carry(mut broker: TcpStream, mut database: TcpStream, trap: &Mutex<Option<Trap>>) {
    let mut buffer = vec![0; 1 << 20];
    while let Ok(count @ 1..) = broker.read(&mut buffer) {
        let bytes = &buffer[..count];
        let has = |trap: &mut Trap| bytes.windows(trap.trigger.len()).any(|at| at == trap.trigger);
        if let Some(trap) = trap.lock().take_if(has) {
            let _ = trap.caught.send(Held { bytes: bytes.into(), broker, database });
            return;
        }
        let _ = database.write_all(bytes);
    }
    let _ = database.shutdown(Shutdown::Both);
}

impl Catch {
    pub(super) fn wait(self) -> Held {
        self.0.recv_timeout(PATIENCE).expect("the broker writes")
    }
}

impl Held {
    /// Hangs up on the broker, and only then lets the database have the bytes.
    pub(super) fn deliver_unanswered(mut self) {
        let _ = self.broker.shutdown(Shutdown::Both);
        let _ = self.database.write_all(&self.bytes);
        let _ = self.database.shutdown(Shutdown::Write);
    }
}
