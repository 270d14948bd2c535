//! A client's socket: blocking while it logs in, and then driven by the generator's poll.
//! This is the only part of the generator that knows the transport.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use mqtt_codec::Packet;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::Dialect;
use super::websocket::WebSocket;
use super::wire::{self, Frame, Session};

/// Long enough for a broker that listens before it has reloaded a large backlog.
const LOGIN_PATIENCE: Duration = Duration::from_secs(120);
const READ_BYTES: usize = 256 << 10;
/// Clients come from this many loopback addresses. With one, the kernel's search for a free port
/// would outweigh the broker's work once there are some 14,000.
const SOURCES: u8 = 32;

pub(super) struct Connection {
    socket: TcpStream,
    dialect: Dialect,
    websocket: Option<Box<WebSocket>>,
    /// The start of a packet whose end has not arrived.
    partial: Vec<u8>,
    /// Packets to send.
    pub(super) out: Vec<u8>,
}

impl Connection {
    /// Connects, and waits for the CONNACK.
    pub(super) fn open(
        broker: SocketAddr,
        dialect: Dialect,
        client_id: &str,
        session: Session,
    ) -> Result<Self> {
        let mut connection = Self::dial(broker, dialect, client_id, session)?;
        connection.receive(|packet| wire::check_connack(&packet, session))?;
        Ok(connection)
    }

    /// Connects and sends CONNECT, and leaves the CONNACK to the caller. For a session that is
    /// resumed not even TCP is waited for, so that a crowd can come back all at once.
    pub(super) fn dial(
        broker: SocketAddr,
        dialect: Dialect,
        client_id: &str,
        session: Session,
    ) -> Result<Self> {
        let flags =
            if session == Session::Resumed { SocketFlags::NONBLOCK } else { SocketFlags::empty() };
        let mut socket =
            connect(broker, flags).with_context(|| format!("cannot reach {broker}"))?;
        let websocket = match dialect {
            Dialect::WebSocket => Some(Box::new(WebSocket::handshake(&mut socket)?)),
            Dialect::Plain | Dialect::LoggedIn | Dialect::Mqtt5 => None,
        };
        let out = wire::connect(dialect, client_id, session)?;
        let mut connection = Self { socket, dialect, websocket, partial: Vec::new(), out };
        connection.write()?;
        Ok(connection)
    }

    /// In the blocking phase, sends a packet.
    pub(super) fn send(&mut self, packet: &[u8]) -> Result<()> {
        self.out.extend(packet);
        self.write()
    }

    /// In the blocking phase, waits for the next packet and passes it to `handle`.
    pub(super) fn receive<T>(&mut self, handle: impl FnOnce(Packet) -> Result<T>) -> Result<T> {
        loop {
            if let Some((packet, used)) = wire::decode(self.dialect, &self.partial)? {
                let outcome = handle(packet);
                self.partial.drain(..used);
                return outcome;
            }
            let mut buffer = [0; 4096];
            let count = self.socket.read(&mut buffer).context("the broker did not answer")?;
            let count = self.unwrap(&mut buffer[..count])?;
            self.partial.extend(&buffer[..count]);
        }
    }

    /// Says goodbye, and waits until the broker has closed its end.
    pub(super) fn disconnect(mut self) -> Result<()> {
        self.send(&wire::DISCONNECT)?;
        self.socket.shutdown(std::net::Shutdown::Write)?;
        io::copy(&mut self.socket, &mut io::sink())?;
        Ok(())
    }

    /// Ends the blocking phase. Events are edge-triggered, so one for writing comes only after a
    /// write fell short.
    pub(super) fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        self.socket.set_nonblocking(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&self.socket.as_raw_fd()), token, interest)
    }

    /// Reads what has arrived into `buffer`, which all connections share, and passes each whole
    /// packet to `handle` along with the output.
    ///
    /// A short read has emptied a stream socket, as epoll(7) says, so no read is spent on EAGAIN.
    #[inline]
    pub(super) fn read(
        &mut self,
        buffer: &mut Vec<u8>,
        mut handle: impl FnMut(Frame, &mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        loop {
            let kept = self.partial.len();
            if buffer.len() < kept + READ_BYTES {
                buffer.resize(kept + READ_BYTES, 0);
            }
            buffer[..kept].copy_from_slice(&self.partial);
            let count = match self.socket.read(&mut buffer[kept..][..READ_BYTES]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                outcome => outcome.context("a connection broke")?,
            };
            let end = kept + self.unwrap(&mut buffer[kept..][..count])?;
            let mut bytes = &buffer[..end];
            while let Some(frame) = wire::take_frame(&mut bytes)? {
                handle(frame, &mut self.out)?;
            }
            bytes.clone_into(&mut self.partial);
            if count < READ_BYTES {
                return Ok(());
            }
        }
    }

    /// Sends as much of the output as one write takes.
    pub(super) fn write(&mut self) -> Result<()> {
        let out = match &mut self.websocket {
            None => &mut self.out,
            Some(websocket) => {
                websocket.wrap(&self.out)?;
                self.out.clear();
                &mut websocket.out
            }
        };
        if out.is_empty() {
            return Ok(());
        }
        match self.socket.write(out) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => drop(out.drain(..outcome.context("a connection broke")?)),
        }
        Ok(())
    }

    /// Leaves the MQTT bytes of one read at its front, and returns how many there are.
    #[inline]
    fn unwrap(&mut self, bytes: &mut [u8]) -> Result<usize> {
        ensure!(!bytes.is_empty(), "the broker closed a connection");
        self.websocket.as_mut().map_or(Ok(bytes.len()), |websocket| websocket.unwrap(bytes))
    }
}

fn connect(broker: SocketAddr, flags: SocketFlags) -> Result<TcpStream> {
    let flags = flags | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    let source = Ipv4Addr::new(127, 0, 0, fastrand::u8(1..=SOURCES));
    net::bind(&socket, &SocketAddr::from((source, 0)))?;
    // Closing resets, so that thousands of ports do not wait in TIME_WAIT after each run.
    net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    match net::connect(&socket, &broker) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(error) => bail!(error),
    }
    let socket = TcpStream::from(socket);
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(LOGIN_PATIENCE))?;
    Ok(socket)
}
