//! A client's end of a link, and the state that lasts only as long as the connection.

use std::collections::BTreeSet;
use std::rc::Rc;

use fastrand::Rng;
use mqtt_codec::{Packet, Properties, Property, Version};

use crate::model::{ClientId, Model};
use crate::network::{End, SharedLink};
use crate::report::note;

/// The most publishes that a client leaves unfinished, whatever the broker allows.
const WINDOW: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Connecting,
    Open,
    /// It has sent DISCONNECT, and waits for the broker to close.
    Leaving,
}

pub(super) struct Connection {
    pub(super) link: SharedLink,
    pub(super) phase: Phase,
    pub(super) is_reading: bool,
    pub(super) window: usize,
    pub(super) refused_topics: BTreeSet<Rc<str>>,
    /// The filter of the SUBSCRIBE or UNSUBSCRIBE that awaits its answer.
    pub(super) request: Option<&'static str>,
    /// When the PINGREQ that awaits its answer was sent.
    pub(super) pinged_ms: Option<u64>,
    /// The start of a packet whose rest has not arrived.
    pub(super) unfinished: Vec<u8>,
    client: ClientId,
    version: Version,
}

impl Connection {
    pub(super) fn new(client: ClientId, version: Version, link: SharedLink) -> Self {
        Self {
            link,
            phase: Phase::Connecting,
            is_reading: true,
            window: WINDOW,
            refused_topics: BTreeSet::new(),
            request: None,
            pinged_ms: None,
            client,
            version,
            unfinished: Vec::new(),
        }
    }

    pub(super) fn open(&mut self, properties: Properties<'_>) {
        self.phase = Phase::Open;
        for property in properties.iter() {
            if let Property::ReceiveMaximum(most) = property {
                self.window = WINDOW.min(most.get().into());
            }
        }
    }

    pub(super) fn send(&self, packet: &Packet<'_>, model: &mut Model) {
        note!(model.report, "{} -> {packet}", self.client);
        self.write(packet);
    }

    pub(super) fn write(&self, packet: &Packet<'_>) {
        let mut bytes = Vec::new();
        packet.encode(self.version, &mut bytes).expect("a client's packets are valid");
        self.link.borrow_mut().to_broker.write(&bytes);
    }

    /// The undecoded bytes, or `None` if nothing new has arrived.
    pub(super) fn receive(&mut self, rng: &mut Rng) -> Result<Option<Vec<u8>>, End> {
        let new = self.link.borrow_mut().to_client.read(rng)?;
        Ok((!new.is_empty()).then(|| [std::mem::take(&mut self.unfinished), new].concat()))
    }

    pub(super) fn close(&self) {
        let link = &mut *self.link.borrow_mut();
        link.to_broker.close();
        link.to_client.reset();
    }
}
