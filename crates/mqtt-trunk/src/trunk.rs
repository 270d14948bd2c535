//! Moves bytes between the link and the lanes, and tells a dead link from a slow one.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::num::NonZeroU32;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use mqtt_codec::FilterBuf;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::item::Item;
use crate::outbox::Outbox;
use crate::receiver::Receiver;
use crate::sender::Sender;
use crate::shares::Lanes;
use crate::window::MOST_BYTES;
use crate::{Error, Memory, Offer, offer};

const PIPE_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 16 << 10;

/// The byte stream that a trunk runs on.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

/// A cap on the link's bytes, which the dialing end enforces in both directions.
pub trait Budget: Send + 'static {
    /// How many more bytes may cross. At zero, only exempt lanes send messages.
    fn remaining_bytes(&self) -> u64;

    /// Whether the lane at this place in the offer sends messages once the budget is spent.
    fn is_exempt(&self, lane: usize) -> bool;
}

/// The settings of the end that dialed.
pub struct Dialed {
    /// How long the link may be quiet before a ping. It is the keep-alive in CONNECT.
    pub keep_alive: Duration,
    /// How long an answer may take, beyond the time to send what is in flight.
    pub patience: Duration,
    /// The slowest link that must not be taken for dead.
    pub slowest_bytes_per_sec: NonZeroU32,
    /// The longest packet to accept.
    pub max_packet_bytes: usize,
    /// The link's budget, if it has one.
    pub budget: Option<Box<dyn Budget>>,
}

/// Gives orders to a running trunk. They do nothing once it has ended.
#[derive(Debug, Clone)]
pub struct Control(mpsc::UnboundedSender<(usize, Item)>);

impl Control {
    /// Closes a lane at once, without sending the messages that are queued on it.
    pub fn close(&self, lane: usize) {
        let _ = self.0.send((lane, Item::Close));
    }

    /// Says that a lane throws away messages that match `filters`, so their payloads need not cross.
    pub fn skip(&self, lane: usize, filters: Vec<FilterBuf>) {
        let _ = self.0.send((lane, Item::Skip(filters)));
    }

    /// Publishes a short message at QoS 0 on a lane, ahead of all that is queued.
    pub fn publish_ahead(&self, lane: usize, topic: &'static str, payload: &[u8]) {
        let (topic, rest) = (Bytes::from_static(topic.as_bytes()), [&[0], payload].concat().into());
        let _ = self.0.send((lane, Item::Publish { first: 0x30, packet_id: 0, topic, rest }));
    }
}

/// One end of a trunk. Nothing moves unless [`run`](Self::run) is awaited.
pub struct Trunk {
    stream: Box<dyn Stream>,
    sender: Sender,
    receiver: Receiver,
    /// This end of each lane that is open.
    pipes: Vec<Option<DuplexStream>>,
    role: Role,
    last_heard: Instant,
    is_unflushed: bool,
    timer: Pin<Box<Sleep>>,
}

enum Role {
    Dialed(Dialed, mpsc::UnboundedReceiver<(usize, Item)>),
    /// With the keep-alive in CONNECT.
    Accepted(Duration),
}

impl Trunk {
    /// The end that made `offer`, on the `stream` that brought the agreement and then `unread`.
    /// Each lane's stream starts with a CONNACK. `memory` must be the same for each trunk of a
    /// bridge, and for no other.
    pub fn dialed(
        stream: impl Stream,
        unread: &[u8],
        offer: &Offer,
        memory: &Memory,
        settings: Dialed,
    ) -> (Self, Vec<DuplexStream>, Control) {
        let ((control, orders), max_bytes) = (mpsc::unbounded_channel(), settings.max_packet_bytes);
        let role = Role::Dialed(settings, orders);
        let (mut trunk, lanes) = Self::new(stream, offer, memory, String::new(), max_bytes, role);
        trunk.receiver.reader.bytes.extend_from_slice(unread);
        (trunk, lanes, Control(control))
    }

    /// The end that agrees to `offer`, and says so. `peer` names who has logged in, for only the
    /// same peer may resume a message. Each lane's stream is to be served as a client that has just
    /// sent [`Offer::lane_connect`].
    pub fn accepted(
        stream: impl Stream,
        offer: &Offer,
        memory: &Memory,
        peer: String,
        keep_alive: Duration,
        max_packet_bytes: usize,
    ) -> (Self, Vec<DuplexStream>) {
        let role = Role::Accepted(keep_alive);
        let (mut trunk, lanes) = Self::new(stream, offer, memory, peer, max_packet_bytes, role);
        trunk.sender.writer.bytes.extend_from_slice(&offer::agreement());
        (trunk, lanes)
    }

    fn new(
        stream: impl Stream,
        offer: &Offer,
        memory: &Memory,
        peer: String,
        max_packet_bytes: usize,
        role: Role,
    ) -> (Self, Vec<DuplexStream>) {
        let (partials, now) = (memory.attach(peer), Instant::now());
        let outboxes = offer.lanes.iter().map(|name| {
            let mut outbox = Outbox::new(memory.clone());
            outbox.control.extend(partials.offer(name));
            outbox
        });
        let mut sender = Sender::new(outboxes.collect(), now);
        sender.notices.push(Item::Ready);
        let pipes = offer.lanes.iter().map(|_| tokio::io::duplex(PIPE_BYTES));
        let (pipes, lanes) = pipes.map(|(near, far)| (Some(near), far)).unzip();
        let trunk = Self {
            stream: Box::new(stream),
            sender,
            receiver: Receiver::new(&offer.lanes, partials, max_packet_bytes),
            pipes,
            role,
            last_heard: now,
            is_unflushed: false,
            timer: Box::pin(sleep_until(now)),
        };
        (trunk, lanes)
    }

    /// Runs until every lane is closed, or the link fails. The lanes' streams then end.
    pub async fn run(mut self) -> Result<(), Error> {
        loop {
            let turns = poll_fn(|cx| match self.turn(cx) {
                Ok(false) if !self.receiver.reader.take_should_yield() => Poll::Pending,
                ended => Poll::Ready(ended),
            });
            if turns.await? {
                return Ok(());
            }
            // Unlike waking itself, this lets the runtime poll its sockets first.
            tokio::task::yield_now().await;
        }
    }

    /// Does a little of everything, so that other tasks get their turns. Returns whether it is over.
    fn turn(&mut self, cx: &mut Context<'_>) -> Result<bool, Error> {
        let now = Instant::now();
        let mut is_busy = if self.receiver.is_backed_up() {
            self.last_heard = now;
            false
        } else {
            self.receiver.step(&mut self.sender, now)? || self.read(cx, now)?
        };
        self.take_orders(cx);
        for lane in 0..self.pipes.len() {
            is_busy |= self.exchange(lane, cx);
        }
        let wake_at = self.check_link(now)?;
        if self.sender.writer.bytes.is_empty() && !self.is_unflushed {
            self.sender.pump(self.receiver.received_bytes, now);
        }
        is_busy |= self.write(cx)?;
        let is_blocked = !self.sender.writer.bytes.is_empty() || self.is_unflushed;
        // A lane that has passed over what was queued can read on.
        is_busy |= self.sender.outboxes.iter_mut().any(Outbox::take_has_passed);
        if let Some(at) =
            wake_at.into_iter().chain(self.sender.deadline.filter(|_| !is_blocked)).min()
        {
            self.timer.as_mut().reset(at);
            is_busy |= self.timer.as_mut().poll(cx).is_ready();
        }
        if is_busy {
            cx.waker().wake_by_ref();
        }
        Ok(!is_busy && !is_blocked && self.pipes.iter().all(Option::is_none))
    }

    /// Returns whether any bytes came.
    fn read(&mut self, cx: &mut Context<'_>, now: Instant) -> Result<bool, Error> {
        let bytes = &mut self.receiver.reader.bytes;
        match read_into(&mut self.stream, bytes, cx) {
            Poll::Pending => Ok(false),
            Poll::Ready(Ok(0)) => Err(Error::Closed),
            // rustls reports this when a peer closes without `close_notify`.
            Poll::Ready(Err(cause)) if cause.kind() == ErrorKind::UnexpectedEof => {
                Err(Error::Closed)
            }
            Poll::Ready(count) => {
                self.receiver.received_bytes += count? as u64;
                self.last_heard = now;
                Ok(true)
            }
        }
    }

    /// Returns whether all that there was to write has now gone.
    fn write(&mut self, cx: &mut Context<'_>) -> Result<bool, Error> {
        let bytes = &mut self.sender.writer.bytes;
        while !bytes.is_empty() {
            match Pin::new(&mut self.stream).poll_write(cx, bytes)? {
                Poll::Pending => return Ok(false),
                Poll::Ready(0) => return Err(Error::Closed),
                Poll::Ready(count) => bytes.advance(count),
            }
            self.is_unflushed = true;
        }
        let is_done = self.is_unflushed && Pin::new(&mut self.stream).poll_flush(cx)?.is_ready();
        self.is_unflushed &= !is_done;
        Ok(is_done)
    }

    /// Passes bytes to and from a lane. Returns whether it moved any, or closed the lane.
    fn exchange(&mut self, lane: usize, cx: &mut Context<'_>) -> bool {
        let (inbox, outbox) = (&mut self.receiver.inboxes[lane], &mut self.sender.outboxes[lane]);
        let Some(pipe) = &mut self.pipes[lane] else {
            inbox.undelivered.clear();
            return false;
        };
        let mut has_moved = false;
        while let Some(chunk) = inbox.undelivered.front_mut()
            && let Poll::Ready(written) = Pin::new(&mut *pipe).poll_write(cx, chunk)
        {
            // What a lane that has gone was owed is dropped. Its last words are still to be read.
            chunk.advance(written.unwrap_or(chunk.len()));
            inbox.undelivered.pop_front_if(|chunk| chunk.is_empty());
            has_moved = true;
        }
        let mut is_over =
            outbox.is_out_of_step || (inbox.is_closed && inbox.undelivered.is_empty());
        while !is_over
            && outbox.wants_input()
            && let Poll::Ready(count) = read_into(pipe, &mut outbox.input, cx)
        {
            outbox.cut_input();
            (is_over, has_moved) = (!matches!(count, Ok(1..)), true);
        }
        if is_over {
            self.close(lane);
        }
        has_moved || is_over
    }

    fn close(&mut self, lane: usize) {
        if self.pipes[lane].take().is_some() {
            let outbox = &mut self.sender.outboxes[lane];
            outbox.drop_messages();
            outbox.control.extend((!self.receiver.inboxes[lane].is_closed).then_some(Item::Close));
        }
    }

    /// At the end that dialed, obeys its `Control` and its budget.
    fn take_orders(&mut self, cx: &mut Context<'_>) {
        while let Role::Dialed(_, orders) = &mut self.role
            && let Poll::Ready(Some((lane, item))) = orders.poll_recv(cx)
        {
            match item {
                _ if self.pipes.get(lane).is_none_or(Option::is_none) => {}
                Item::Close => {
                    // Its last acknowledgements still go.
                    self.exchange(lane, cx);
                    self.close(lane);
                }
                item => self.sender.outboxes[lane].control.push_back(item),
            }
        }
        let Role::Dialed(Dialed { budget: Some(budget), .. }, _) = &self.role else { return };
        // The windows shrink as the budget does, so little is in flight when it runs out.
        let (window_bytes, held) = match budget.remaining_bytes() {
            0 => {
                let held = (0..self.pipes.len()).filter(|lane| !budget.is_exempt(*lane));
                (MOST_BYTES, held.fold(0, |set: Lanes, lane| set | 1 << lane))
            }
            bytes => (1 << (bytes / 4).clamp(1, MOST_BYTES as u64).ilog2(), 0),
        };
        if (self.sender.window.cap_bytes, self.sender.held) != (window_bytes, held) {
            (self.sender.window.cap_bytes, self.sender.held) = (window_bytes, held);
            self.sender.notices.insert(0, Item::Limit { window_bytes, held });
        }
    }

    /// Asks for a ping if one is due, and fails if the link is dead. Returns when to check again.
    fn check_link(&mut self, now: Instant) -> Result<Option<Instant>, Error> {
        let (sender, last_heard) = (&mut self.sender, self.last_heard);
        let (dead_at, ping_at) = match &self.role {
            // As for any client [MQTT-3.1.2-24].
            Role::Accepted(keep_alive) if keep_alive.is_zero() => (None, None),
            Role::Accepted(keep_alive) => (Some(last_heard + *keep_alive * 3 / 2), None),
            Role::Dialed(Dialed { keep_alive, patience, slowest_bytes_per_sec, .. }, _) => {
                let bytes = sender.window.in_flight_bytes().min(READ_BYTES) as u64;
                let allowed = *patience + Duration::from_secs(bytes) / slowest_bytes_per_sec.get();
                let is_blocked = !sender.writer.bytes.is_empty() || self.is_unflushed;
                let asked =
                    sender.window.waiting_since().or(is_blocked.then_some(sender.last_sent));
                let quiet_since = if asked.is_some() {
                    sender.last_sent
                } else {
                    sender.last_sent.min(last_heard)
                };
                let dead_at = asked.and_then(|asked| asked.max(last_heard).checked_add(allowed));
                (dead_at, Some(quiet_since + *keep_alive))
            }
        };
        if dead_at.is_some_and(|at| at <= now) {
            return Err(Error::Silent(now - last_heard));
        }
        sender.wants_ping |= ping_at.is_some_and(|at| at <= now);
        Ok(dead_at.into_iter().chain(ping_at.filter(|at| *at > now)).min())
    }
}

/// Reads without giving an idle stream a buffer.
fn read_into(
    stream: &mut (impl AsyncRead + Unpin),
    bytes: &mut BytesMut,
    cx: &mut Context<'_>,
) -> Poll<std::io::Result<usize>> {
    let mut space = [const { MaybeUninit::uninit() }; READ_BYTES];
    let mut read = ReadBuf::uninit(&mut space);
    std::task::ready!(Pin::new(stream).poll_read(cx, &mut read))?;
    bytes.extend_from_slice(read.filled());
    Poll::Ready(Ok(read.filled().len()))
}
