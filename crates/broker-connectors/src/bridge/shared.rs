//! Carries every lane over one plain MQTT connection, for a broker that allows only one session.
//!
//! Each lane gets an in-memory connection of its own. Their packet ids would clash, so each request
//! is given a new one, which is why there is no QoS 2. The default lane is the *host*: it alone
//! subscribes, and gets all that comes in.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use mqtt_client::{Connection, Error, Event};
use mqtt_codec::{
    Ack, ConnAck, Delivery, Disconnect, Packet, PacketId, Properties, Publish, QoS, ReasonCode,
    SubAck, Subscribe, Unsubscribe, Version,
};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf, duplex};

use super::forwarder::{Negotiated, ToCore};
use super::local::Input;

const PIPE_BYTES: usize = 64 << 10;
/// The remote broker is not read while this much waits for a lane.
const MAX_UNREAD_BYTES: usize = 256 << 10;

pub(super) struct Shared {
    remote: Connection,
    lanes: Lanes,
}

struct Lanes {
    pipes: Vec<Pipe>,
    host: Option<usize>,
    /// For each id in use on the link, the lane and the id that it gave.
    requests: HashMap<PacketId, (usize, PacketId)>,
    last_id: PacketId,
    /// The lane of each unanswered ping.
    pings: VecDeque<usize>,
}

struct Pipe {
    /// None once the lane has closed it.
    stream: Option<DuplexStream>,
    input: Input,
    output: ToCore,
}

/// What one of `count` lanes may use of the connection.
pub(super) fn part_of(whole: Negotiated, count: usize, is_host: bool) -> Negotiated {
    Negotiated {
        has_session: whole.has_session || !is_host,
        receive_maximum: (whole.receive_maximum.min(u16::MAX / 2) / count as u16).max(1),
        max_qos: whole.max_qos.min(QoS::AtLeastOnce),
        is_unbroken: false,
        ..whole
    }
}

impl Shared {
    /// Also returns each lane's stream, which speaks MQTT 5 and starts with a copy of the CONNACK.
    pub(super) fn new(
        remote: Connection,
        count: usize,
        host: Option<usize>,
    ) -> (Self, Vec<DuplexStream>) {
        let (reason, properties) = (ReasonCode::SUCCESS, remote.properties());
        let connack = Packet::ConnAck(ConnAck { session_present: true, reason, properties });
        let ends = (0..count).map(|_| {
            let ((near, far), mut output) = (duplex(PIPE_BYTES), ToCore::default());
            output.push(&connack);
            (Pipe { stream: Some(near), input: Input::default(), output }, far)
        });
        let (pipes, streams) = ends.unzip();
        let (requests, pings) = Default::default();
        (
            Self {
                remote,
                lanes: Lanes { pipes, host, requests, last_id: PacketId::FIRST, pings },
            },
            streams,
        )
    }

    /// Runs until every lane has left, or the connection fails.
    pub(super) async fn run(self) -> Result<(), Error> {
        let Self { mut remote, mut lanes } = self;
        while lanes.pipes.iter().any(|pipe| pipe.stream.is_some()) {
            let has_room = lanes.pipes.iter().all(|pipe| pipe.output.0.len() < MAX_UNREAD_BYTES);
            tokio::select! {
                biased;
                () = poll_fn(|cx| lanes.poll_exchange(cx)) => lanes.forward(&mut remote),
                event = remote.next(), if has_room => match event {
                    Ok(event) => drop(lanes.handle(event)),
                    Err(cause) => {
                        // Poison detection needs the remote broker's reason.
                        if let Error::Disconnected(reason) = cause {
                            let disconnect = Packet::Disconnect(Disconnect { reason, ..Disconnect::default() });
                            lanes.pipes.iter_mut().for_each(|pipe| pipe.output.push(&disconnect));
                        }
                        let _ = poll_fn(|cx| Poll::Ready(lanes.poll_exchange(cx))).await;
                        return Err(cause);
                    }
                },
            }
        }
        remote.close().await
    }
}

impl Lanes {
    /// Ready if any bytes have moved, or a lane has left.
    fn poll_exchange(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let mut has_moved = false;
        for Pipe { stream: open, input, output } in &mut self.pipes {
            let Some(stream) = open else {
                output.0.clear();
                continue;
            };
            if !output.0.is_empty()
                && let Poll::Ready(written) = Pin::new(&mut *stream).poll_write(cx, &output.0)
            {
                output.0.drain(..written.unwrap_or(output.0.len()));
                has_moved = true;
            }
            let mut space = [0; 16 << 10];
            let mut read = ReadBuf::new(&mut space);
            if Pin::new(stream).poll_read(cx, &mut read).is_ready() {
                input.0.extend(read.filled());
                open.take_if(|_| read.filled().is_empty());
                has_moved = true;
            }
        }
        if has_moved { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Passes on what the lanes have written, the most urgent first.
    fn forward(&mut self, remote: &mut Connection) {
        for lane in 0..self.pipes.len() {
            let mut input = std::mem::take(&mut self.pipes[lane].input);
            input.read(|packet| self.forward_one(lane, packet, remote));
            self.pipes[lane].input = input;
        }
    }

    fn forward_one(&mut self, lane: usize, packet: Packet<'_>, remote: &mut Connection) {
        let packet = match packet {
            Packet::PingReq => {
                self.pings.push_back(lane);
                return remote.confirm();
            }
            Packet::Publish(publish) => match publish.delivery.packet_id() {
                Some(id) => Packet::Publish(Publish {
                    delivery: Delivery::AtLeastOnce(self.new_id(lane, id)),
                    ..publish
                }),
                None => Packet::Publish(publish),
            },
            // The filters that a guest had in a session of its own are not this session's to lose.
            Packet::Unsubscribe(Unsubscribe { packet_id, filters, .. })
                if self.host != Some(lane) =>
            {
                let (properties, reasons) =
                    (Properties::EMPTY, vec![ReasonCode::NO_SUBSCRIPTION_EXISTED; filters.len()]);
                return self.pipes[lane].output.push(&Packet::UnsubAck(SubAck {
                    packet_id,
                    properties,
                    reasons,
                }));
            }
            _ if self.host != Some(lane) => return,
            Packet::Subscribe(request) => Packet::Subscribe(Subscribe {
                packet_id: self.new_id(lane, request.packet_id),
                ..request
            }),
            Packet::Unsubscribe(request) => Packet::Unsubscribe(Unsubscribe {
                packet_id: self.new_id(lane, request.packet_id),
                ..request
            }),
            Packet::Disconnect(_) => return,
            other => other,
        };
        // The lane's own connection has checked it against the same limits.
        let _ = remote.send(&packet);
    }

    /// The lanes' windows add up to fewer than there are ids, so one is free.
    fn new_id(&mut self, lane: usize, own: PacketId) -> PacketId {
        self.last_id = self.last_id.next();
        while self.requests.contains_key(&self.last_id) {
            self.last_id = self.last_id.next();
        }
        self.requests.insert(self.last_id, (lane, own));
        self.last_id
    }

    fn handle(&mut self, event: Event<'_>) -> Option<()> {
        let mut own = |id| self.requests.remove(&id);
        let (lane, packet) = match event {
            Event::Confirmed => (self.pings.pop_front()?, Packet::PingResp),
            Event::Packet(Packet::PubAck(ack)) => own(ack.packet_id)
                .map(|(lane, packet_id)| (lane, Packet::PubAck(Ack { packet_id, ..ack })))?,
            Event::Packet(Packet::SubAck(ack)) => own(ack.packet_id)
                .map(|(lane, packet_id)| (lane, Packet::SubAck(SubAck { packet_id, ..ack })))?,
            Event::Packet(Packet::UnsubAck(mut ack)) => {
                // MQTT 3 gives no reason code, and MQTT 5 needs one.
                ack.reasons.resize(ack.reasons.len().max(1), ReasonCode::SUCCESS);
                own(ack.packet_id).map(|(lane, packet_id)| {
                    (lane, Packet::UnsubAck(SubAck { packet_id, ..ack }))
                })?
            }
            // Without the host it goes unanswered, and the remote broker sends it again later.
            Event::Packet(packet) => (self.host?, packet),
            _ => return None,
        };
        packet.encode(Version::V5, &mut self.pipes[lane].output.0).ok()
    }
}
