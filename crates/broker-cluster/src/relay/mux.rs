//! Many streams on one link, each with its own flow-control window.
//!
//! A sender never exceeds a stream's window, so the receiver can always take the next message off
//! the link, and a stream that nobody reads holds up no other. All that the streams write while one
//! frame is being sent goes out together in the next. An idle stream owns no buffer.
//!
//! Each message starts with its kind (1 byte), a stream id (8) and a number (4). For `OPEN` and
//! `DATA`, the number is the length of the payload that follows. The other kinds have no payload:
//! for `CREDIT` it is the bytes granted, and for `PING` whether the sender is ready.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{io, mem};

use bytes::{Buf, BufMut, BytesMut};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{LinkLost, Relayed, Stream};
use crate::net::{Frame, Link, Reader, Writer, invalid, within};

/// The unread bytes that one stream may have in each direction. Also the largest header.
pub(super) const WINDOW_BYTES: usize = 128 << 10;

const FRAME_BYTES: usize = 256 << 10;

/// Writers block while this much is queued for the link.
const QUEUE_BYTES: usize = 1 << 20;
/// How many blocked writers are woken for each frame that is sent.
const WAKES_AT_ONCE: usize = 1024;

/// A new stream, with its header.
const OPEN: u8 = 1;
const DATA: u8 = 2;
/// The receiver has room for that many more bytes.
const CREDIT: u8 = 3;
/// No more data will come.
const FINISH: u8 = 4;
/// No more data will come or be read.
const CLOSE: u8 = 5;
/// The link is alive. The number says whether the sender is ready.
const PING: u8 = 6;

pub(super) struct Mux {
    state: Mutex<State>,
    has_frames: Notify,
}

#[derive(Default)]
struct State {
    streams: HashMap<u64, StreamState>,
    opened: u64,
    frames: VecDeque<Frame>,
    queued_bytes: usize,
    /// The streams that wait for room in the queue, in turn.
    waiting: VecDeque<u64>,
    is_peer_ready: bool,
    end: Option<End>,
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    /// The link failed, so its streams return errors.
    Lost,
    /// The leader epoch ended. Streams stay pending, so that no wills are published.
    Abandoned,
}

#[derive(Default)]
struct StreamState {
    inbox: BytesMut,
    /// Read from the inbox, and not yet credited.
    taken_bytes: usize,
    /// Sent, and not yet credited.
    sent_bytes: usize,
    has_input_ended: bool,
    has_output_ended: bool,
    is_closed: bool,
    is_waiting: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Mux {
    pub(super) fn new(is_peer_ready: bool) -> Arc<Self> {
        let state = Mutex::new(State { is_peer_ready, ..State::default() });
        Arc::new(Self { state, has_frames: Notify::new() })
    }

    pub(super) fn is_peer_ready(&self) -> bool {
        let state = self.state.lock();
        state.is_peer_ready && state.end.is_none()
    }

    /// Drives the link until it fails. Only the leader, which passes `relayed`, accepts new streams.
    pub(super) async fn run(
        self: &Arc<Self>,
        Link { mut reader, mut writer }: Link,
        ping_interval: Duration,
        silence_limit: Duration,
        relayed: Option<&dyn Relayed>,
    ) -> io::Error {
        let ping = async {
            loop {
                tokio::time::sleep(ping_interval).await;
                let is_ready = relayed.is_none_or(Relayed::is_ready);
                self.push(&mut self.state.lock(), PING, 0, is_ready.into(), &[]);
            }
        };
        tokio::select! {
            cause = self.read_frames(&mut reader, silence_limit, relayed) => cause,
            cause = self.write_frames(&mut writer) => cause,
            cause = ping => cause,
        }
    }

    async fn read_frames(
        self: &Arc<Self>,
        reader: &mut Reader,
        silence_limit: Duration,
        relayed: Option<&dyn Relayed>,
    ) -> io::Error {
        let mut wakers = Vec::new();
        loop {
            let mut opened = Vec::new();
            let frame = within(silence_limit, reader.read()).await;
            let taken =
                frame.and_then(|frame| self.state.lock().receive(frame, &mut opened, &mut wakers));
            wakers.drain(..).for_each(Waker::wake);
            if let Err(cause) = taken {
                return cause;
            }
            for (id, header) in opened {
                let Some(relayed) = relayed else { return invalid("the leader opened a stream") };
                relayed.accept(header, Stream { mux: Arc::clone(self), id });
            }
        }
    }

    async fn write_frames(&self, writer: &mut Writer) -> io::Error {
        loop {
            let (frame, wakers, is_idle) = self.state.lock().next_frame();
            wakers.into_iter().for_each(Waker::wake);
            match frame {
                Some(frame) => {
                    if let Err(cause) = writer.write(frame).await {
                        return cause;
                    }
                }
                None if is_idle => self.has_frames.notified().await,
                None => tokio::task::yield_now().await,
            }
        }
    }

    pub(super) fn lose(&self) {
        let mut state = self.state.lock();
        (state.end, state.frames) = (Some(End::Lost), VecDeque::new());
        let streams = state.streams.values_mut();
        let wakers =
            Vec::from_iter(streams.flat_map(|stream| [stream.reader.take(), stream.writer.take()]));
        drop(state);
        wakers.into_iter().flatten().for_each(Waker::wake);
    }

    pub(super) fn abandon(&self) {
        let mut state = self.state.lock();
        (state.end, state.frames) = (Some(End::Abandoned), VecDeque::new());
    }

    pub(super) fn open(self: &Arc<Self>, header: &[u8]) -> io::Result<Stream> {
        if header.len() > WINDOW_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the header is too long"));
        }
        let state = &mut *self.state.lock();
        state.opened += 1;
        let id = state.opened;
        state.streams.insert(id, StreamState::default());
        self.push(state, OPEN, id, header.len(), header);
        Ok(Stream { mux: Arc::clone(self), id })
    }

    /// Takes up to `max_bytes` of received data. An empty result is the end of the stream.
    pub(super) fn poll_take(
        &self,
        id: u64,
        max_bytes: usize,
        cx: &Context<'_>,
    ) -> Poll<io::Result<BytesMut>> {
        let state = &mut *self.state.lock();
        let (end, stream) = (state.end, state.stream(id));
        if stream.inbox.is_empty() {
            return if stream.has_input_ended {
                Poll::Ready(Ok(BytesMut::new()))
            } else if end == Some(End::Lost) {
                Poll::Ready(Err(lost()))
            } else {
                stream.reader = Some(cx.waker().clone());
                Poll::Pending
            };
        }
        let inbox = &mut stream.inbox;
        let bytes =
            if inbox.len() <= max_bytes { mem::take(inbox) } else { inbox.split_to(max_bytes) };
        stream.taken_bytes += bytes.len();
        if stream.taken_bytes >= WINDOW_BYTES / 2 {
            let credit = mem::take(&mut stream.taken_bytes);
            self.push(state, CREDIT, id, credit, &[]);
        }
        Poll::Ready(Ok(bytes))
    }

    /// Ready with the number of bytes that [`Self::send`] may take, once that is at least one.
    pub(super) fn poll_room(&self, id: u64, cx: &Context<'_>) -> Poll<io::Result<usize>> {
        let state = &mut *self.state.lock();
        let (end, is_queue_full) = (state.end, state.queued_bytes >= QUEUE_BYTES);
        let stream = state.stream(id);
        if end == Some(End::Lost) {
            return Poll::Ready(Err(lost()));
        } else if stream.is_closed || stream.has_output_ended {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        } else if stream.sent_bytes < WINDOW_BYTES && !is_queue_full && end.is_none() {
            return Poll::Ready(Ok(WINDOW_BYTES - stream.sent_bytes));
        }
        stream.writer = Some(cx.waker().clone());
        if is_queue_full && !mem::replace(&mut stream.is_waiting, true) {
            state.waiting.push_back(id);
        }
        Poll::Pending
    }

    pub(super) fn send(&self, id: u64, bytes: &[u8]) {
        let state = &mut *self.state.lock();
        state.stream(id).sent_bytes += bytes.len();
        self.push(state, DATA, id, bytes.len(), bytes);
    }

    pub(super) fn finish(&self, id: u64) {
        let state = &mut *self.state.lock();
        if !mem::replace(&mut state.stream(id).has_output_ended, true) {
            self.push(state, FINISH, id, 0, &[]);
        }
    }

    /// Ready once the other end has dropped the stream, or with an error once the link is lost.
    pub(super) fn poll_closed(&self, id: u64, cx: &Context<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.state.lock();
        let (end, stream) = (state.end, state.stream(id));
        if stream.is_closed {
            return Poll::Ready(Ok(()));
        } else if end == Some(End::Lost) {
            return Poll::Ready(Err(lost()));
        }
        stream.writer = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) fn close(&self, id: u64) {
        let state = &mut *self.state.lock();
        if state.streams.remove(&id).is_some_and(|stream| !stream.is_closed) {
            self.push(state, CLOSE, id, 0, &[]);
        }
    }

    fn push(&self, state: &mut State, kind: u8, id: u64, number: usize, bytes: &[u8]) {
        if state.end.is_some() {
            return;
        }
        if state.frames.back().is_none_or(|last| last.len_bytes() >= FRAME_BYTES) {
            state.frames.push_back(Frame::new());
            self.has_frames.notify_one();
        }
        let frame = state.frames.back_mut().expect("there is a frame with room").bytes();
        let before_bytes = frame.len();
        frame.put_u8(kind);
        frame.put_u64_le(id);
        frame.put_u32_le(number as u32);
        frame.put_slice(bytes);
        state.queued_bytes += frame.len() - before_bytes;
    }
}

impl State {
    fn stream(&mut self, id: u64) -> &mut StreamState {
        self.streams.get_mut(&id).expect("a stream's state lasts as long as the stream")
    }

    /// The next frame, the blocked writers to wake, and whether no others are waiting.
    fn next_frame(&mut self) -> (Option<Frame>, Vec<Waker>, bool) {
        let (frame, mut wakers) = (self.frames.pop_front(), Vec::new());
        self.queued_bytes -= frame.as_ref().map_or(0, Frame::len_bytes);
        let count = if self.queued_bytes < QUEUE_BYTES { WAKES_AT_ONCE } else { 0 };
        for id in self.waiting.drain(..count.min(self.waiting.len())) {
            if let Some(stream) = self.streams.get_mut(&id) {
                stream.is_waiting = false;
                wakers.extend(stream.writer.take());
            }
        }
        (frame, wakers, self.waiting.is_empty())
    }

    fn receive<'a>(
        &mut self,
        mut frame: &'a [u8],
        opened: &mut Vec<(u64, &'a [u8])>,
        wakers: &mut Vec<Waker>,
    ) -> io::Result<()> {
        while !frame.is_empty() {
            let (kind, id) = (frame.try_get_u8()?, frame.try_get_u64_le()?);
            let number = frame.try_get_u32_le()? as usize;
            let len_bytes = if matches!(kind, OPEN | DATA) { number } else { 0 };
            let bytes =
                frame.split_off(..len_bytes).ok_or_else(|| invalid("a message is cut short"))?;
            match (kind, self.streams.get_mut(&id)) {
                (PING, _) => self.is_peer_ready = number != 0,
                (OPEN, None) => {
                    self.streams.insert(id, StreamState::default());
                    opened.push((id, bytes));
                }
                // This end has closed the stream, and the other did not know yet.
                (DATA | CREDIT | FINISH | CLOSE, None) => {}
                (DATA, Some(stream))
                    if stream.inbox.len() + stream.taken_bytes + number <= WINDOW_BYTES =>
                {
                    stream.inbox.extend_from_slice(bytes);
                    wakers.extend(stream.reader.take());
                }
                (CREDIT, Some(stream)) if number <= stream.sent_bytes => {
                    stream.sent_bytes -= number;
                    wakers.extend(stream.writer.take());
                }
                (FINISH | CLOSE, Some(stream)) => {
                    (stream.has_input_ended, stream.is_closed) = (true, kind == CLOSE);
                    wakers
                        .extend([stream.reader.take(), stream.writer.take()].into_iter().flatten());
                }
                _ => return Err(invalid("a message breaks the rules of the relay")),
            }
        }
        Ok(())
    }
}

fn lost() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, LinkLost)
}
