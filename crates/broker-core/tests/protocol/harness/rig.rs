//! What a test can do to the broker's surroundings: its clock, its disk and its process.

use std::cell::{Ref, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use broker_core::{Broker, BrokerStats, Persistence, Settings, access};
use mqtt_codec::Version;
use segment_store::Offset;

use super::driver::Driver;
use super::store::Store;
use super::{Client, Login, Message, qos0, v3, v5};

#[derive(Clone)]
pub(crate) struct Rig(Rc<RefCell<Driver>>);

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(|_| {})
    }

    pub(crate) fn with(configure: impl FnOnce(&mut Settings)) -> Self {
        Self::on(Store::in_memory(16 << 20), configure)
    }

    /// A broker that takes snapshots as often as it ever will.
    pub(crate) fn with_snapshots() -> Self {
        Self::on(Store::in_memory(1), |_| {})
    }

    /// A broker on real files, in segments so small that they rotate and are reclaimed.
    pub(crate) fn on_disk() -> Self {
        Self::on(Store::on_disk(4096), |_| {})
    }

    fn on(store: Store, configure: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::default();
        configure(&mut settings);
        Self(Rc::new(RefCell::new(Driver::new(store, settings))))
    }

    /// Acts on the driver, and then lets it do all that follows.
    pub(super) fn step<T>(&self, act: impl FnOnce(&mut Driver) -> T) -> T {
        let mut driver = self.0.borrow_mut();
        let result = act(&mut driver);
        driver.settle();
        result
    }

    pub(crate) fn stats(&self) -> BrokerStats {
        self.0.borrow().broker.stats()
    }

    /// Acts on the broker itself, as its driver would.
    pub(crate) fn broker<T>(&self, act: impl FnOnce(&mut Broker, Instant) -> T) -> T {
        self.step(|driver| act(&mut driver.broker, driver.now))
    }

    /// Changes the settings that the next start will have.
    pub(crate) fn reload(&self, configure: impl FnOnce(&mut Settings)) {
        self.step(|driver| configure(&mut driver.settings));
    }

    pub(crate) fn store(&self) -> Ref<'_, Store> {
        Ref::map(self.0.borrow(), |driver| &driver.store)
    }
}

/// Clients.
impl Rig {
    /// A connection that has sent nothing.
    pub(crate) fn open(&self, version: Version) -> Client {
        Client::new(self.clone(), self.step(|driver| driver.accept(version)))
    }

    /// A client that has sent its CONNECT.
    pub(crate) fn dial(&self, login: Login) -> Client {
        let client = self.open(login.version);
        client.send(login);
        client
    }

    /// A connection that the driver has found to be `who`'s.
    pub(crate) fn open_as(&self, who: access::Login, version: Version) -> Client {
        let link = self.step(|driver| driver.accept(version));
        self.broker(|broker, _| broker.handle_login(link.borrow().id.unwrap(), who));
        Client::new(self.clone(), link)
    }

    pub(crate) fn dial_as(&self, who: access::Login, login: Login) -> Client {
        let client = self.open_as(who, login.version);
        client.send(login);
        client
    }

    /// A client that has been accepted.
    #[track_caller]
    pub(crate) fn connect(&self, login: Login) -> Client {
        self.dial(login).accepted()
    }

    /// A client that has been accepted, and told that its session is present.
    #[track_caller]
    pub(crate) fn resume(&self, login: Login) -> Client {
        let client = self.connect(login);
        assert!(client.session_present, "the session is gone");
        client
    }

    #[track_caller]
    pub(crate) fn subscriber(&self, login: Login, filter: &str, qos: u8) -> Client {
        let client = self.connect(login);
        client.subscribe(filter, qos);
        client
    }

    /// Has a passing client publish `message` in full.
    #[track_caller]
    pub(crate) fn publish(&self, message: Message) {
        self.publish_all([message]);
    }

    #[track_caller]
    pub(crate) fn publish_all(&self, messages: impl IntoIterator<Item = Message>) {
        let publisher = self.connect(v5(""));
        publisher.publish_all(messages);
        publisher.disconnect();
    }

    /// The payloads that a new subscriber to `filter` is sent.
    pub(crate) fn retained(&self, filter: &str) -> Vec<String> {
        let reader = self.subscriber(v3(""), filter, 0);
        let payloads = reader.drain_payloads();
        reader.disconnect();
        payloads
    }
}

/// Time.
impl Rig {
    /// Moves both clocks on, and ticks once.
    pub(crate) fn advance(&self, duration: Duration) {
        self.step(|driver| {
            (driver.now, driver.wall) = (driver.now + duration, driver.wall + duration);
            driver.broker.handle_tick(driver.now, driver.wall);
        });
    }

    /// Sets the wall clock, as an operator or NTP would, and ticks once.
    pub(crate) fn step_wall_clock(&self, step: impl FnOnce(SystemTime) -> SystemTime) {
        self.step(|driver| driver.wall = step(driver.wall));
        self.advance(Duration::ZERO);
    }
}

/// The disk.
impl Rig {
    pub(crate) fn hold_syncs(&self) {
        self.step(|driver| driver.holds_syncs = true);
    }

    /// Takes the open batch. What comes from now on is not covered by the next [`Self::sync`].
    pub(crate) fn start_sync(&self) {
        self.step(Driver::start_sync);
    }

    /// Commits one batch, while syncs are held.
    pub(crate) fn sync(&self) {
        self.step(Driver::finish_sync);
    }

    pub(crate) fn release_syncs(&self) {
        self.step(|driver| driver.holds_syncs = false);
    }

    pub(crate) fn hold_fetches(&self) {
        self.step(|driver| driver.holds_fetches = true);
    }

    /// Does the reads that are due, and keeps their results from the broker.
    pub(crate) fn start_fetches(&self) {
        self.step(Driver::start_fetches);
    }

    /// Reports one round of reads, while fetches are held.
    pub(crate) fn fetch(&self) {
        self.step(Driver::finish_fetches);
    }

    pub(crate) fn release_fetches(&self) {
        self.step(|driver| driver.holds_fetches = false);
    }

    /// Writes enough for [`Self::with_snapshots`] to take another, and lets it finish.
    #[track_caller]
    pub(crate) fn force_snapshot(&self) {
        let count = self.store().snapshot_count();
        self.publish_all([100_000, 0].map(|bytes| qos0("filler", "x".repeat(bytes)).retained()));
        assert!(self.store().snapshot_count() > count, "no snapshot was taken");
    }

    /// Damages the one record that has `text` in it.
    #[track_caller]
    pub(crate) fn damage(&self, text: &str) {
        let found = Vec::from_iter(self.store().find(text));
        let [offset] = found[..] else { panic!("{text:?} is in {} records", found.len()) };
        self.damage_at(offset);
    }

    pub(crate) fn damage_at(&self, offset: Offset) {
        self.step(|driver| driver.store.damage(offset));
    }
}

/// The process. After each of these a new broker is serving, and nothing is held.
impl Rig {
    /// Only committed batches survive.
    pub(crate) fn crash(&self) {
        self.crash_for(Duration::ZERO);
    }

    pub(crate) fn crash_for(&self, downtime: Duration) {
        self.step(|driver| {
            (driver.now, driver.wall) = (driver.now + downtime, driver.wall + downtime);
            driver.start_again();
        });
    }

    /// The wall clock is set while the broker is down. The new broker has ticked once.
    pub(crate) fn crash_and_set_clock(&self, set: impl FnOnce(SystemTime) -> SystemTime) {
        self.step(|driver| {
            driver.wall = set(driver.wall);
            driver.start_again();
        });
        self.advance(Duration::ZERO);
    }

    /// The held batch reaches the disk, and no client hears of it.
    pub(crate) fn crash_after_sync(&self) {
        self.step(|driver| {
            driver.finish_sync();
            driver.start_again();
        });
    }

    pub(crate) fn restart(&self) {
        self.restart_with(|_| {});
    }

    pub(crate) fn restart_with(&self, configure: impl FnOnce(&mut Settings)) {
        self.stop();
        self.step(|driver| {
            driver.store.close().unwrap();
            configure(&mut driver.settings);
            driver.start_again();
        });
    }

    /// The first half of a restart.
    pub(crate) fn stop(&self) {
        self.step(|driver| {
            driver.holds_syncs = false;
            driver.broker.stop(driver.now);
        });
    }
}
