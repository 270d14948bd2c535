//! A link's socket, below TLS: it charges every byte to the budgets, and keeps to the rate cap.
//!
//! What the remote broker has sent is billed even if the connection ends before it is read. That
//! much is estimated from the rate and the round trip, and charged when the socket is dropped.

use std::io;
use std::num::NonZeroU32;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep_until};

use super::budget::Ledger;

/// How late a timer may be without costing the link its rate.
const OVERSLEEP: Duration = Duration::from_millis(20);

/// What all the sockets of one link share.
pub(super) struct Meter {
    ledger: Arc<Ledger>,
    link: usize,
    bytes_per_sec: Option<NonZeroU32>,
    /// When the next bytes may be read, and written.
    free_at: Mutex<[Instant; 2]>,
}

#[derive(Clone, Copy)]
enum Way {
    In,
    Out,
}

pub(super) struct Metered {
    socket: TcpStream,
    meter: Arc<Meter>,
    /// Whether it goes on once a budget is spent.
    is_exempt: bool,
    timers: [Pin<Box<Sleep>>; 2],
    opened: Instant,
    /// How long the first answer took.
    round_trip: Option<Duration>,
    /// The bytes that came in about the last half of a round trip, as of the last read.
    recent: (f64, Instant),
    unseen_bytes: u64,
}

impl Meter {
    pub(super) fn new(ledger: Arc<Ledger>, link: usize, bytes_per_sec: Option<NonZeroU32>) -> Self {
        Self { ledger, link, bytes_per_sec, free_at: Mutex::new([Instant::now(); 2]) }
    }

    pub(super) fn wrap(self: &Arc<Self>, socket: TcpStream, is_exempt: bool) -> Metered {
        let timers = [(); 2].map(|()| Box::pin(sleep_until(Instant::now())));
        let (meter, opened) = (self.clone(), Instant::now());
        Metered {
            socket,
            meter,
            is_exempt,
            timers,
            opened,
            round_trip: None,
            recent: (0.0, opened),
            unseen_bytes: 0,
        }
    }
}

impl Metered {
    /// How many bytes may move now.
    fn poll_room(&mut self, way: Way, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let Meter { ledger, link, bytes_per_sec, free_at } = &*self.meter;
        let allowance = ledger.allowance(*link).filter(|_| !self.is_exempt);
        let mut bytes = allowance.map_or(u64::MAX, |allowance| allowance.last_bytes);
        if bytes == 0 {
            return Poll::Ready(Err(io::Error::other("its budget is spent")));
        }
        if let Some(rate) = bytes_per_sec {
            let (at, timer) = (free_at.lock()[way as usize], &mut self.timers[way as usize]);
            if at > Instant::now() {
                timer.as_mut().reset(at);
                ready!(timer.as_mut().poll(cx));
            }
            bytes = bytes.min(u64::from(rate.get()).div_ceil(4));
        }
        Poll::Ready(Ok(bytes.try_into().unwrap_or(usize::MAX)))
    }

    /// Returns about how many bytes are on their way, behind these.
    fn note_read(&mut self, bytes: usize) -> u64 {
        let (now, (recent, at)) = (Instant::now(), self.recent);
        let round_trip =
            *self.round_trip.get_or_insert(now - self.opened + Duration::from_micros(2));
        let earlier = recent * (-(now - at).div_duration_f64(round_trip / 2)).exp();
        self.recent = (earlier + bytes as f64, now);
        earlier as u64
    }

    fn charge(&mut self, way: Way, bytes: usize) {
        let unseen_bytes = (matches!(way, Way::In) && bytes > 0).then(|| self.note_read(bytes));
        self.unseen_bytes = unseen_bytes.unwrap_or(self.unseen_bytes);
        let Meter { ledger, link, bytes_per_sec, free_at } = &*self.meter;
        ledger.charge(*link, bytes, unseen_bytes);
        if let Some(rate) = bytes_per_sec {
            let (at, now) = (&mut free_at.lock()[way as usize], Instant::now());
            let start = if now > *at + OVERSLEEP { now } else { *at };
            *at = start + Duration::from_secs(bytes as u64) / rate.get();
        }
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        self.meter.ledger.charge(self.meter.link, self.unseen_bytes as usize, Some(0));
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (room, before) = (ready!(self.poll_room(Way::In, cx))?, buffer.filled().len());
        if room >= buffer.remaining() {
            ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        } else {
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(room));
            ready!(Pin::new(&mut self.socket).poll_read(cx, &mut part))?;
            let count = part.filled().len();
            buffer.advance(count);
        }
        self.charge(Way::In, buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let part = &bytes[..ready!(self.poll_room(Way::Out, cx))?.min(bytes.len())];
        let written = ready!(Pin::new(&mut self.socket).poll_write(cx, part))?;
        self.charge(Way::Out, written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
