//! A small broker with a cloud's documented limits. It queues nothing for a client that is away.
//!
//! Both have no QoS 2, and lower the session expiry to an hour. Azure Event Grid fails a CONNECT
//! that has user properties, and by default allows a client one session.
//! AWS IoT Core disconnects past eight filters in a request, leaves QoS 2
//! unanswered, and as reported ignores No Local.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;

use mqtt_codec::{
    Ack, ConnAck, Connect, FilterBuf, Packet, Properties, Property, Publish, QoS, ReasonCode,
    SubAck, Version,
};
use parking_lot::Mutex;

use crate::mqtt::{Publication, properties};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Vendor {
    Azure,
    Aws,
}

pub(super) struct Cloud {
    pub(super) address: SocketAddr,
    state: Arc<Mutex<State>>,
}

struct State {
    vendor: Vendor,
    sessions: BTreeMap<String, Session>,
    /// How many times a client has broken a limit and been disconnected.
    refusals: usize,
}

struct Session {
    socket: TcpStream,
    version: Version,
    filters: BTreeSet<FilterBuf>,
}

impl Cloud {
    pub(super) fn start(vendor: Vendor) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { vendor, sessions: BTreeMap::new(), refusals: 0 }));
        let (address, weak) = (listener.local_addr().unwrap(), Arc::downgrade(&state));
        thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| weak.strong_count() > 0) {
                let weak = weak.clone();
                thread::spawn(move || {
                    serve(&weak, &socket);
                    socket.shutdown(Shutdown::Both)
                });
            }
        });
        Self { address, state }
    }

    /// Returns whether any session has subscribed to it.
    pub(super) fn publish(&self, topic: &str, payload: &str) -> bool {
        let message = Publication::new(topic, payload, QoS::AtLeastOnce);
        let Packet::Publish(publish) = message.packet() else { unreachable!() };
        self.state.lock().deliver(&publish)
    }

    pub(super) fn refusals(&self) -> usize {
        self.state.lock().refusals
    }

    pub(super) fn hang_up(&self) {
        self.state.lock().sessions.values().for_each(Session::hang_up);
    }

    pub(super) fn overflow_sessions(&self) {
        std::mem::take(&mut self.state.lock().sessions).values().for_each(Session::hang_up);
    }
}

impl Session {
    fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

fn send(mut socket: &TcpStream, version: Version, packet: &Packet<'_>) {
    let mut bytes = Vec::new();
    packet.encode(version, &mut bytes).unwrap();
    let _ = socket.write_all(&bytes);
}

fn serve(state: &Weak<Mutex<State>>, mut socket: &TcpStream) -> Option<()> {
    let (mut input, mut version, mut client_id) = (Vec::new(), Version::V5, String::new());
    loop {
        let Some((packet, length)) = Packet::decode(&input, version, usize::MAX).unwrap() else {
            let mut chunk = [0; 4096];
            let count = socket.read(&mut chunk).ok().filter(|count| *count > 0)?;
            input.extend(&chunk[..count]);
            continue;
        };
        let state = state.upgrade()?;
        let mut state = state.lock();
        if let Packet::Connect(connect) = &packet {
            (version, client_id) = (connect.version, connect.client_id.into());
            state.connect(connect, socket)?;
        } else if let Some(reply) = state.handle(&client_id, &packet)? {
            send(socket, version, &reply);
        }
        drop(packet);
        input.drain(..length);
    }
}

impl State {
    fn refuse<T>(&mut self) -> Option<T> {
        self.refusals += 1;
        None
    }

    fn connect(&mut self, connect: &Connect<'_>, socket: &TcpStream) -> Option<()> {
        let Connect { version, client_id, .. } = *connect;
        let is_users = |property| matches!(property, Property::UserProperty(..));
        let limits = properties([
            Property::MaximumQoS(QoS::AtLeastOnce),
            Property::SessionExpiryInterval(3600),
        ]);
        let answer = |session_present, reason| {
            let properties = limits.as_properties();
            send(
                socket,
                version,
                &Packet::ConnAck(ConnAck { session_present, reason, properties }),
            );
        };
        if self.vendor == Vendor::Azure && connect.properties.iter().any(is_users) {
            answer(false, ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR);
            return self.refuse();
        }
        if self.vendor == Vendor::Azure && self.sessions.keys().any(|other| other != client_id) {
            answer(false, ReasonCode::QUOTA_EXCEEDED);
            return self.refuse();
        }
        let old = self.sessions.remove(client_id).inspect(Session::hang_up);
        answer(old.is_some(), ReasonCode::SUCCESS);
        let (socket, filters) =
            (socket.try_clone().ok()?, old.map(|old| old.filters).unwrap_or_default());
        self.sessions.insert(client_id.into(), Session { socket, version, filters });
        Some(())
    }

    /// The reply, if there is one. None to disconnect.
    fn handle(&mut self, client_id: &str, packet: &Packet<'_>) -> Option<Option<Packet<'static>>> {
        let (is_aws, properties) = (self.vendor == Vendor::Aws, Properties::EMPTY);
        let filters = &mut self.sessions.get_mut(client_id)?.filters;
        Some(match packet {
            Packet::Subscribe(request) if is_aws && request.filters.len() > 8 => self.refuse()?,
            Packet::Unsubscribe(request) if is_aws && request.filters.len() > 8 => self.refuse()?,
            Packet::Subscribe(request)
                if request.filters.iter().any(|(_, options)| options.qos == QoS::ExactlyOnce) =>
            {
                None
            }
            Packet::Subscribe(request) => {
                filters.extend(request.filters.iter().map(|(filter, _)| filter.to_buf()));
                let reasons =
                    request.filters.iter().map(|(_, options)| ReasonCode::granted(options.qos));
                Some(Packet::SubAck(SubAck {
                    packet_id: request.packet_id,
                    properties,
                    reasons: reasons.collect(),
                }))
            }
            Packet::Unsubscribe(request) => {
                let reasons =
                    request.filters.iter().map(|filter| match filters.remove(&filter.to_buf()) {
                        true => ReasonCode::SUCCESS,
                        false => ReasonCode::NO_SUBSCRIPTION_EXISTED,
                    });
                Some(Packet::UnsubAck(SubAck {
                    packet_id: request.packet_id,
                    properties,
                    reasons: reasons.collect(),
                }))
            }
            Packet::Publish(publish) if publish.delivery.qos() < QoS::ExactlyOnce => {
                self.deliver(publish);
                publish.delivery.packet_id().map(|id| Packet::PubAck(Ack::new(id)))
            }
            Packet::PingReq => Some(Packet::PingResp),
            Packet::Disconnect(_) => return None,
            _ => None,
        })
    }

    fn deliver(&self, publish: &Publish<'_>) -> bool {
        let matches = |filter: &FilterBuf| filter.as_filter().matches(publish.topic.unwrap());
        let sessions = self.sessions.values().filter(|session| session.filters.iter().any(matches));
        let packet = Packet::Publish(*publish);
        sessions.inspect(|session| send(&session.socket, session.version, &packet)).count() > 0
    }
}
