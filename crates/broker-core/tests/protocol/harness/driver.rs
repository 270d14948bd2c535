//! Does for the broker what a server would: moves bytes, commits batches and runs reads.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::{Instant, SystemTime};

use broker_core::{
    Broker, ConnectionId, Fetched, Inbound, Persistence, Settings, Status, Transmit,
};
use bytes::Buf;
use mqtt_codec::{MAX_REMAINING_BYTES, PropertiesBuf, Version};
use segment_store::Batch;

use super::store::Store;
use super::{Packet, secs};

/// More rounds of work than any test causes. A broker that needs them is spinning.
const MAX_ROUNDS: usize = 100_000;

/// A socket, as both its ends see it.
pub(super) struct Link {
    /// None once it is closed.
    pub(super) id: Option<ConnectionId>,
    pub(super) version: Version,
    pub(super) inbox: VecDeque<Packet>,
    pub(super) ack_properties: PropertiesBuf,
    pub(super) received_bytes: usize,
    pub(super) is_reading: bool,
    /// What the socket would not take.
    blocked: Option<Transmit>,
    /// What has come of a packet that is spread over several transmits.
    unfinished: Vec<u8>,
    /// How many transmits the socket takes although its client is not reading.
    pub(super) spare_transmits: usize,
    inbound: Inbound,
}

pub(super) struct Driver {
    pub(super) broker: Broker,
    pub(super) store: Store,
    pub(super) settings: Settings,
    pub(super) now: Instant,
    pub(super) wall: SystemTime,
    pub(super) holds_syncs: bool,
    pub(super) holds_fetches: bool,
    links: HashMap<ConnectionId, Rc<RefCell<Link>>>,
    syncing: Option<Batch>,
    fetched: Vec<Fetched>,
}

impl Driver {
    pub(super) fn new(mut store: Store, settings: Settings) -> Self {
        let (now, wall) = (Instant::now(), SystemTime::UNIX_EPOCH + secs(1_800_000_000));
        store.reopen();
        let broker = Broker::recover(&store, settings.clone(), now, wall).unwrap();
        let (holds_syncs, holds_fetches, links, syncing, fetched) = Default::default();
        Self {
            broker,
            store,
            settings,
            now,
            wall,
            holds_syncs,
            holds_fetches,
            links,
            syncing,
            fetched,
        }
    }

    /// Loses everything but the log, and starts a broker on that.
    pub(super) fn start_again(&mut self) {
        self.links.drain().for_each(|(_, link)| link.borrow_mut().id = None);
        (self.holds_syncs, self.holds_fetches, self.syncing, self.fetched) = Default::default();
        self.store.reopen();
        self.broker =
            Broker::recover(&self.store, self.settings.clone(), self.now, self.wall).unwrap();
    }

    pub(super) fn accept(&mut self, version: Version) -> Rc<RefCell<Link>> {
        let id = self.broker.accept(None, self.now);
        let link = Rc::new(RefCell::new(Link {
            id: Some(id),
            version,
            inbox: VecDeque::new(),
            ack_properties: PropertiesBuf::new(),
            received_bytes: 0,
            is_reading: true,
            blocked: None,
            unfinished: Vec::new(),
            spare_transmits: 0,
            inbound: Inbound::new(&self.settings),
        }));
        self.links.insert(id, link.clone());
        link
    }

    pub(super) fn read(&mut self, link: &mut Link, bytes: &[u8]) {
        let id = link.id.expect("the connection is open");
        link.inbound.read(bytes, |packets| self.broker.handle_packets(id, packets, self.now));
    }

    pub(super) fn write(&mut self, link: &mut Link) {
        let Some(id) = link.id else { return };
        while let Some(mut transmit) = link.blocked.take().or_else(|| self.broker.poll_transmit(id))
        {
            if !link.is_reading && link.spare_transmits == 0 {
                self.broker.handle_blocked(id);
                link.blocked = Some(transmit);
                break;
            }
            link.spare_transmits = link.spare_transmits.saturating_sub(1);
            link.receive(&transmit.copy_to_bytes(transmit.remaining()));
            self.broker.handle_sent(id, transmit);
        }
        if self.broker.status(id) == Status::Closed {
            self.close(link);
        }
    }

    pub(super) fn close(&mut self, link: &mut Link) {
        if let Some(id) = link.id.take() {
            link.blocked = None;
            self.links.remove(&id);
            self.broker.release(id, self.now);
        }
    }

    /// Does whatever the broker asks for and the test does not hold back, until nothing is left.
    pub(super) fn settle(&mut self) {
        for _ in 0..MAX_ROUNDS {
            while let Some(id) = self.broker.poll_ready() {
                self.write(&mut self.links[&id].clone().borrow_mut());
            }
            let has_fetched = !self.holds_fetches && self.finish_fetches();
            if !has_fetched && (self.holds_syncs || !self.finish_sync()) {
                return;
            }
        }
        panic!("the broker never comes to rest");
    }

    pub(super) fn start_sync(&mut self) {
        if self.syncing.is_none() && self.broker.has_batch() {
            self.syncing = self.broker.poll_batch();
        }
    }

    /// Commits one batch, and returns whether there was one.
    pub(super) fn finish_sync(&mut self) -> bool {
        self.start_sync();
        let Some(batch) = self.syncing.take() else { return self.broker.has_batch() };
        self.store.commit(&batch).unwrap();
        self.broker.handle_durable(batch);
        if let Some(snapshot) = self.broker.poll_snapshot() {
            self.store.reclaim(&snapshot).unwrap();
        }
        true
    }

    pub(super) fn start_fetches(&mut self) {
        while let Some(fetch) = self.broker.poll_fetch() {
            self.fetched.push(fetch.run(&self.store).unwrap());
        }
    }

    /// Reports the reads that are due, last first, and returns whether there were any.
    pub(super) fn finish_fetches(&mut self) -> bool {
        self.start_fetches();
        let has_any = !self.fetched.is_empty();
        while let Some(fetched) = self.fetched.pop() {
            self.broker.handle_fetched(fetched, self.now);
        }
        has_any
    }
}

impl Link {
    fn receive(&mut self, bytes: &[u8]) {
        self.received_bytes += bytes.len();
        self.unfinished.extend_from_slice(bytes);
        let mut rest = &self.unfinished[..];
        while let Some((packet, length)) =
            mqtt_codec::Packet::decode(rest, self.version, MAX_REMAINING_BYTES)
                .expect("a valid packet")
        {
            self.inbox.push_back(Packet::from_codec(packet, &mut self.ack_properties));
            rest = &rest[length..];
        }
        self.unfinished.drain(..self.unfinished.len() - rest.len());
    }
}
