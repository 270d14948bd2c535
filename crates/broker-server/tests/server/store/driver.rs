//! The real core on a real folder, driven from one thread, so that its log is the same every time.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use broker_core::access::Login;
use broker_core::admin::Admin;
use broker_core::dispatch::Queues;
use broker_core::{Broker, ConnectionId, Inbound, Persistence, SegmentPersistence, Settings};
use bytes::Buf;
use segment_store::Options;

use super::wire::{self, Packet};

pub(super) struct Driver {
    pub(super) broker: Broker,
    pub(super) store: SegmentPersistence,
    links: HashMap<ConnectionId, (Inbound, Vec<u8>)>,
    now: Instant,
    wall: SystemTime,
}

impl Driver {
    pub(super) fn open(dir: &Path, segment_max_bytes: u64) -> Self {
        let mut options = Options::default();
        options.segment_max_bytes = segment_max_bytes;
        Self::open_with(dir, options)
    }

    pub(super) fn open_with(dir: &Path, options: Options) -> Self {
        Self::on(SegmentPersistence::open_with(dir, options).unwrap(), Settings::default())
    }

    pub(super) fn on(store: SegmentPersistence, settings: Settings) -> Self {
        let (now, wall) = (Instant::now(), SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30));
        let broker = Broker::recover(&store, settings, now, wall).unwrap();
        Self { broker, store, links: HashMap::new(), now, wall }
    }

    pub(super) fn connect(&mut self, connect: &[u8]) -> ConnectionId {
        self.log_in(Login::Unchecked, connect)
    }

    pub(super) fn log_in(&mut self, login: Login, connect: &[u8]) -> ConnectionId {
        let id = self.broker.accept(None, self.now);
        self.broker.handle_login(id, login);
        self.links.insert(id, (Inbound::new(&Settings::default()), Vec::new()));
        self.send(id, connect);
        id
    }

    /// Connects a persistent session, and gives it a subscription.
    pub(super) fn subscribe(&mut self, client_id: &str, filter: &str, qos: u8) -> ConnectionId {
        let id = self.connect(&wire::resume(client_id));
        self.send(id, &wire::subscribe(filter, qos));
        id
    }

    /// Returns all that the connection has been sent since the last call.
    pub(super) fn send(&mut self, id: ConnectionId, bytes: &[u8]) -> Vec<Packet> {
        let inbound = &mut self.links.get_mut(&id).unwrap().0;
        inbound.read(bytes, |packets| self.broker.handle_packets(id, packets, self.now));
        self.settle();
        let received = std::mem::take(&mut self.links.get_mut(&id).unwrap().1);
        let mut rest = received.as_slice();
        std::iter::from_fn(|| (!rest.is_empty()).then(|| Packet::read(&mut rest))).collect()
    }

    pub(super) fn hang_up(&mut self, id: ConnectionId) {
        self.links.remove(&id);
        self.broker.release(id, self.now);
        self.settle();
    }

    pub(super) fn queues(&mut self) -> Queues<'_> {
        self.settle();
        self.broker.queues(self.now)
    }

    pub(super) fn admin(&mut self) -> Admin<'_> {
        self.settle();
        self.broker.admin(self.now)
    }

    pub(super) fn set_clock(&mut self, since_1970: Duration) {
        self.wall = SystemTime::UNIX_EPOCH + since_1970;
        self.pass(Duration::ZERO);
    }

    pub(super) fn pass(&mut self, time: Duration) {
        (self.now, self.wall) = (self.now + time, self.wall + time);
        self.broker.handle_tick(self.now, self.wall);
        self.settle();
        self.broker.handle_space(self.store.maintain().unwrap().unwrap());
    }

    pub(super) fn stop(mut self) {
        self.broker.stop(self.now);
        self.settle();
        self.store.close().unwrap();
    }

    fn settle(&mut self) {
        let Self { broker, store, links, now, .. } = self;
        loop {
            if let Some(id) = broker.poll_ready() {
                while let Some(mut transmit) = broker.poll_transmit(id) {
                    links
                        .get_mut(&id)
                        .unwrap()
                        .1
                        .extend(transmit.copy_to_bytes(transmit.remaining()));
                    broker.handle_sent(id, transmit);
                }
            } else if let Some(fetch) = broker.poll_fetch() {
                broker.handle_fetched(fetch.run(store).unwrap(), *now);
            } else if let Some(batch) = broker.poll_batch() {
                store.commit(&batch).unwrap();
                broker.handle_durable(batch);
                broker.poll_snapshot().inspect(|snapshot| store.reclaim(snapshot).unwrap());
            } else if !broker.has_batch() {
                return;
            }
        }
    }
}
