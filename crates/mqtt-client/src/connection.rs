//! One connection to a broker. It frames packets and keeps the link alive, and nothing more:
//! it gives no packet ids, acknowledges nothing and resends nothing.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use mqtt_codec::{
    Delivery, Disconnect, Filter, Packet, PacketId, Properties, PropertiesBuf, Property, Publish,
    QoS, ReasonCode, Subscribe, SubscribeOptions, Topic, Version,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, Sleep, sleep_until, timeout};

use crate::keep_alive::{Answer, KeepAlive};
use crate::options::ProtocolLevel;
use crate::transport::{Stream, Transport};
use crate::{Error, Limits, Options, SendError, compression};

/// About what a TLS handshake with a chain of certificates takes.
const TLS_HANDSHAKE_BYTES: u64 = 8 << 10;
const PINGREQ: [u8; 2] = [0xc0, 0];

/// A connection that the broker has accepted. Dropping it hangs up, which publishes the will.
///
/// Sending only queues. Bytes move, both ways, while [`next`](Self::next) is awaited.
#[derive(derive_more::Debug)]
#[debug("Connection {{ version: {version:?}, limits: {limits:?}, .. }}")]
pub struct Connection {
    transport: Transport,
    version: Version,
    is_bridge: bool,
    has_made_offers: bool,
    max_packet_bytes: usize,
    patience: Duration,
    session_present: bool,
    properties: PropertiesBuf,
    limits: Limits,
    keep_alive: KeepAlive,
    timer: Pin<Box<Sleep>>,
    /// Whether the caller has queued something since the last [`Event::Drained`].
    draining: bool,
    is_compressed: bool,
    /// For each unanswered ping, whether its answer is reported as [`Event::Confirmed`].
    pings: VecDeque<bool>,
}

/// What [`Connection::next`] waited for.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP, SUBACK or UNSUBACK, borrowed from the read buffer.
    Packet(Packet<'a>),
    /// All that was queued has gone to the socket, so there is room for more.
    Drained,
    /// The broker has read all that came before the oldest unanswered [`Connection::confirm`].
    Confirmed,
}

/// An [`Event`] that borrows nothing: a packet is given by its length in the read buffer.
enum Polled {
    Packet(usize),
    Other(Event<'static>),
}

impl Connection {
    /// Connects, and waits for CONNACK.
    pub async fn open(options: &Options) -> Result<Self, Error> {
        Self::open_with(options, || crate::dial(options.url.host(), options.url.port)).await
    }

    /// As [`open`](Self::open), over the stream that `dial` returns. `dial` is called again after
    /// each refused protocol version, and after refused [`Options::offers`].
    pub async fn open_with<S, F>(
        options: &Options,
        mut dial: impl FnMut() -> F,
    ) -> Result<Self, Error>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        F: Future<Output = std::io::Result<S>>,
    {
        let mut refusal = Error::Closed;
        for level in options.levels() {
            let is_hopeless = level.version == Version::V5
                && matches!(refusal, Error::Refused(ReasonCode::UNSUPPORTED_PROTOCOL_VERSION));
            if is_hopeless {
                continue;
            }
            match Self::attempt(options, level, dial()).await {
                Err(error) if level.makes_offers && error.may_mean_unwanted_offers() => {
                    refusal = error
                }
                Err(error) if error.may_mean_wrong_version() => refusal = error,
                outcome => return outcome,
            }
        }
        Err(refusal)
    }

    /// Waits for the CONNACK of an MQTT 5 connection that somebody else has opened on `stream`. It
    /// sends no pings of its own, and never takes the stream for dead.
    pub async fn resume(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        options: &Options,
    ) -> Result<Self, Error> {
        let options = Options { keep_alive_secs: 0, patience: Duration::MAX, ..options.clone() };
        let level = ProtocolLevel { version: Version::V5, bridge: false, makes_offers: false };
        Self::await_connack(Transport::new(stream), &options, level).await
    }

    /// The stream below MQTT, and what has been read from it past the CONNACK. It is for an
    /// extension that the broker has agreed to, before anything else is sent.
    pub fn into_stream(self) -> (impl AsyncRead + AsyncWrite + Unpin + Send + 'static, Vec<u8>) {
        self.transport.into_parts()
    }

    /// Whether the broker took a CONNECT with [`Options::offers`] or the offer to compress in it.
    pub fn has_made_offers(&self) -> bool {
        self.has_made_offers
    }

    /// The version that was agreed.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether the broker resumed a session. If so, resend what it has not acknowledged.
    pub fn session_present(&self) -> bool {
        self.session_present
    }

    /// Whether the broker accepted the MQTT 3 bridge flag of [`Options::bridge`].
    pub fn is_bridge(&self) -> bool {
        self.is_bridge
    }

    /// Whether the broker agreed to [`Options::compress`].
    pub fn is_compressed(&self) -> bool {
        self.is_compressed
    }

    /// The limits in the broker's CONNACK.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// All the properties of the CONNACK.
    pub fn properties(&self) -> Properties<'_> {
        self.properties.as_properties()
    }

    /// Bytes queued and not yet written. The queue is unbounded: to limit it, wait for
    /// [`Event::Drained`].
    pub fn queued_bytes(&self) -> usize {
        self.transport.outgoing.unused().len()
    }

    /// Queues a PUBLISH, an acknowledgement, a SUBSCRIBE or an UNSUBSCRIBE.
    pub fn send(&mut self, packet: &Packet<'_>) -> Result<(), SendError> {
        let wanted = self.admit(packet)?;
        let out = self.transport.outgoing.back();
        let start = out.len();
        packet.encode(self.version, out)?;
        let (bytes, limit_bytes) = (out.len() - start, self.limits.max_packet_bytes);
        if bytes > limit_bytes {
            out.truncate(start);
            return Err(SendError::TooLarge { bytes, limit_bytes });
        }
        let now = Instant::now();
        self.keep_alive.sent(bytes, wanted, now);
        if self.keep_alive.stretch_is_full() {
            self.ping(now, false);
        }
        self.draining = true;
        Ok(())
    }

    /// Queues a PUBLISH with no DUP, retain flag or properties.
    pub fn publish(
        &mut self,
        topic: Topic<'_>,
        payload: &[u8],
        delivery: Delivery,
    ) -> Result<(), SendError> {
        let (topic, properties) = (Some(topic), Properties::EMPTY);
        let publish = Publish { topic, delivery, dup: false, retain: false, properties, payload };
        self.send(&Packet::Publish(publish))
    }

    /// Queues a SUBSCRIBE to each of `filters` at `qos`.
    pub fn subscribe<'a>(
        &mut self,
        packet_id: PacketId,
        filters: impl IntoIterator<Item = Filter<'a>>,
        qos: QoS,
    ) -> Result<(), SendError> {
        let filters = filters.into_iter().map(|f| (f, SubscribeOptions::new(qos))).collect();
        let subscribe = Subscribe { packet_id, properties: Properties::EMPTY, filters };
        self.send(&Packet::Subscribe(subscribe))
    }

    /// Queues a ping, whose answer comes as [`Event::Confirmed`]. That is the only way to confirm a
    /// QoS 0 message.
    pub fn confirm(&mut self) {
        self.ping(Instant::now(), true);
    }

    /// Writes, reads and pings until there is an event. After an error, drop the connection.
    ///
    /// It is cancel safe, so it can be one arm of a `select!`.
    pub async fn next(&mut self) -> Result<Event<'_>, Error> {
        Ok(match poll_fn(|cx| self.poll_next(cx)).await? {
            // Decoded again, since a borrow cannot leave the loop that fills the buffer.
            Polled::Packet(bytes) => Event::Packet(self.take_packet(bytes)?),
            Polled::Other(event) => event,
        })
    }

    /// Writes what is queued and then DISCONNECT, so that the will is not published. It gives up
    /// after [`Options::patience`].
    pub async fn close(self) -> Result<(), Error> {
        self.disconnect(Disconnect::default()).await
    }

    /// As [`close`](Self::close), and at MQTT 5 has the broker discard the session.
    pub async fn end_session(self) -> Result<(), Error> {
        let mut properties = PropertiesBuf::new();
        properties.push(Property::SessionExpiryInterval(0))?;
        let properties = properties.as_properties();
        self.disconnect(Disconnect { properties, ..Disconnect::default() }).await
    }

    async fn disconnect(mut self, disconnect: Disconnect<'_>) -> Result<(), Error> {
        Packet::Disconnect(disconnect).encode(self.version, self.transport.outgoing.back())?;
        let closing = async {
            poll_fn(|cx| self.transport.poll_write(cx)).await?;
            Ok(self.transport.shut_down().await?)
        };
        timeout(self.patience, closing).await.unwrap_or(Err(Error::Silent(self.patience)))
    }

    async fn attempt(
        options: &Options,
        level: ProtocolLevel,
        socket: impl Future<Output = std::io::Result<impl Stream>>,
    ) -> Result<Self, Error> {
        let connect = options.encode_connect(level)?;
        let bytes = connect.len() as u64 + if options.url.tls { TLS_HANDSHAKE_BYTES } else { 0 };
        let sending = Duration::from_secs(bytes) / options.slowest_bytes_per_sec.get();
        let limit = options.patience.saturating_add(sending);
        let opening = async {
            let mut transport = Transport::over(socket.await?, options).await?;
            transport.outgoing.back().extend(connect);
            poll_fn(|cx| transport.poll_write(cx)).await?;
            Self::await_connack(transport, options, level).await
        };
        timeout(limit, opening).await.unwrap_or(Err(Error::Silent(limit)))
    }

    async fn await_connack(
        mut transport: Transport,
        options: &Options,
        ProtocolLevel { version, bridge: is_bridge, makes_offers }: ProtocolLevel,
    ) -> Result<Self, Error> {
        let Options { max_packet_bytes, patience, .. } = *options;
        let (connack, bytes) = loop {
            match Packet::decode(transport.incoming.unused(), version, max_packet_bytes)? {
                Some((Packet::ConnAck(connack), bytes)) => break (connack, bytes),
                Some((other, _)) => return Err(Error::Unexpected(other.packet_type())),
                None => poll_fn(|cx| transport.poll_read(cx)).await?,
            }
        };
        if connack.reason.is_error() {
            return Err(Error::Refused(connack.reason));
        }
        let mut properties = PropertiesBuf::new();
        properties.extend_from(connack.properties);
        let limits = Limits::new(connack.properties, options.keep_alive_secs);
        let (session_present, now) = (connack.session_present, Instant::now());
        let is_compressed =
            makes_offers && options.compress && compression::is_named_in(connack.properties);
        let stated = options.stated_packet_bytes().filter(|_| version == Version::V5);
        transport.incoming.take(bytes);
        Ok(Self {
            transport: if is_compressed { transport.compressed() } else { transport },
            version,
            is_bridge,
            has_made_offers: makes_offers,
            max_packet_bytes: stated.unwrap_or(max_packet_bytes),
            patience,
            session_present,
            properties,
            limits,
            keep_alive: KeepAlive::new(limits.keep_alive_secs, options, now),
            timer: Box::pin(sleep_until(now)),
            draining: false,
            is_compressed,
            pings: VecDeque::new(),
        })
    }

    /// Checks that `packet` may be sent, and says what answer it asks for.
    fn admit(&self, packet: &Packet<'_>) -> Result<Option<Answer>, SendError> {
        match packet {
            Packet::Publish(publish) if publish.delivery.qos() > self.limits.max_qos => {
                Err(SendError::QosTooHigh(self.limits.max_qos))
            }
            Packet::Publish(publish) if publish.retain && !self.limits.retain_available => {
                Err(SendError::RetainUnavailable)
            }
            Packet::Publish(publish) => Ok(publish.delivery.packet_id().map(|_| Answer::Ack)),
            Packet::PubAck(ack) | Packet::PubRec(ack)
                if ack.reason.is_error() && self.version < Version::V5 =>
            {
                Err(SendError::CannotRefuse)
            }
            Packet::PubAck(_) | Packet::PubRec(_) | Packet::PubComp(_) => Ok(None),
            Packet::PubRel(_) | Packet::Subscribe(_) | Packet::Unsubscribe(_) => {
                Ok(Some(Answer::Ack))
            }
            _ => Err(SendError::NotSendable(packet.packet_type())),
        }
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Polled, Error>> {
        loop {
            if let Some(polled) = self.buffered_packet()? {
                return Poll::Ready(Ok(polled));
            }
            let now = Instant::now();
            if self.keep_alive.ping_at().is_some_and(|at| at <= now) {
                self.ping(now, false);
            }
            let received_bytes = self.transport.received_bytes();
            let (written, read) = (self.transport.poll_write(cx), self.transport.poll_read(cx)?);
            if self.transport.received_bytes() != received_bytes {
                self.keep_alive.heard(now);
            }
            match written {
                Poll::Ready(Ok(())) if std::mem::take(&mut self.draining) => {
                    return Poll::Ready(Ok(Polled::Other(Event::Drained)));
                }
                // Read on even if the write failed: a DISCONNECT may say why.
                _ if read.is_ready() => continue,
                Poll::Ready(Err(error)) => return Poll::Ready(Err(error)),
                _ => ready!(self.poll_timer(cx, now))?,
            }
        }
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>, now: Instant) -> Poll<Result<(), Error>> {
        let dead_at = self.keep_alive.dead_at();
        if dead_at.is_some_and(|at| at <= now) {
            return Poll::Ready(Err(Error::Silent(self.keep_alive.silence(now))));
        }
        let Some(wake_at) = dead_at.into_iter().chain(self.keep_alive.ping_at()).min() else {
            return Poll::Pending;
        };
        self.timer.as_mut().reset(wake_at);
        self.timer.as_mut().poll(cx).map(Ok)
    }

    /// Consumes PINGRESPs, and returns the next packet if all of it is in the buffer.
    fn buffered_packet(&mut self) -> Result<Option<Polled>, Error> {
        while let Some((packet, bytes)) =
            Packet::decode(self.transport.incoming.unused(), self.version, self.max_packet_bytes)?
        {
            match packet {
                Packet::PingResp => {
                    self.keep_alive.answered(Answer::Pong);
                    self.transport.incoming.take(bytes);
                    if self.pings.pop_front() == Some(true) {
                        return Ok(Some(Polled::Other(Event::Confirmed)));
                    }
                    continue;
                }
                Packet::PubAck(_)
                | Packet::PubRec(_)
                | Packet::PubComp(_)
                | Packet::SubAck(_)
                | Packet::UnsubAck(_) => self.keep_alive.answered(Answer::Ack),
                Packet::Publish(_) | Packet::PubRel(_) => {}
                Packet::Disconnect(disconnect) => {
                    return Err(Error::Disconnected(disconnect.reason));
                }
                other => return Err(Error::Unexpected(other.packet_type())),
            }
            return Ok(Some(Polled::Packet(bytes)));
        }
        Ok(None)
    }

    fn take_packet(&mut self, bytes: usize) -> Result<Packet<'_>, Error> {
        let frame = self.transport.incoming.take(bytes);
        let decoded = Packet::decode(frame, self.version, self.max_packet_bytes)?;
        Ok(decoded.expect("these bytes were decoded before").0)
    }

    fn ping(&mut self, now: Instant, is_asked_for: bool) {
        self.pings.push_back(is_asked_for);
        self.transport.outgoing.back().extend(PINGREQ);
        self.keep_alive.sent(PINGREQ.len(), Some(Answer::Pong), now);
    }
}
