//! Starts and stops the dispatchers, bridges and dead-letter queues of one engine.

use std::time::Duration;

use broker_runtime::Error;
use broker_runtime::engine::Engine;
use broker_runtime::shutdown::NamedTasks;

use crate::bridge::{Bridge, BridgeStatus, Bridges, Site};
use crate::dead_letter::{self, DeadLetterHandler, DeadLetterQueue, Workers};
use crate::dispatcher::{self, Destination, Dispatcher, MemoryBudget, Sink};

/// How long a stop waits for the bridges, and then for the dispatchers' requests in flight.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// A dispatcher stops within seconds, unless it is waiting for a disk that has stalled.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(60);

/// The dispatchers, bridges and dead-letter queues that run on one engine.
pub struct Connectors {
    engine: Engine,
    dispatchers: NamedTasks,
    dispatch_memory: MemoryBudget,
    bridges: Bridges,
    letter_workers: Workers,
}

impl Connectors {
    /// Creates the set, with no connector running.
    pub fn new(engine: Engine) -> Self {
        let dispatch_memory = MemoryBudget::new(engine.settings());
        let (bridges, (dispatchers, letter_workers)) = (Bridges::new(&engine), Default::default());
        Self { engine, dispatchers, dispatch_memory, bridges, letter_workers }
    }

    /// Starts a dispatcher, and waits for its registration to be on disk.
    pub fn add_dispatcher(&self, dispatcher: &Dispatcher) -> Result<(), Error> {
        let invalid = |reason| Error::invalid_dispatcher(&dispatcher.name, reason);
        self.start_dispatcher(dispatcher, Destination::open(dispatcher).map_err(invalid)?)
    }

    /// As [`add_dispatcher`](Self::add_dispatcher), with `sink` in place of the dispatcher's `url`.
    pub fn add_sink(&self, dispatcher: &Dispatcher, sink: impl Sink) -> Result<(), Error> {
        self.start_dispatcher(dispatcher, Destination::new(|_, _| sink))
    }

    fn start_dispatcher(&self, dispatcher: &Dispatcher, to: Destination) -> Result<(), Error> {
        let invalid = |reason| Error::invalid_dispatcher(&dispatcher.name, reason);
        self.letter_workers.check(&dispatcher.dead_letters).map_err(invalid)?;
        dispatcher::start(&self.engine, dispatcher, to, &self.dispatchers, &self.dispatch_memory)
    }

    /// Stops a dispatcher, and returns whether it was running.
    pub fn remove_dispatcher(&self, name: &str) -> bool {
        self.dispatchers.finish(name, REMOVAL_TIMEOUT).is_some()
    }

    /// Starts a bridge that has passed [`Bridge::check`], and waits for its subscriptions to be on
    /// disk. If a password or TLS file has gone since, it collects messages and keeps trying.
    pub fn add_bridge(&self, bridge: &Bridge) -> Result<(), Error> {
        let invalid = |reason| Error::invalid_bridge(&bridge.name, reason);
        self.letter_workers.check(&bridge.dead_letters).map_err(invalid)?;
        self.bridges.start(&self.engine, bridge)
    }

    /// Stops a bridge, if it is running.
    pub fn remove_bridge(&self, name: &str) {
        self.bridges.stop(name);
    }

    /// Every bridge's status, sorted by name, including removed ones that still hold messages.
    pub fn bridges(&self) -> Result<Vec<BridgeStatus>, Error> {
        self.bridges.statuses(&self.engine)
    }

    /// The other Holdfasts whose bridges report to this broker, by client id and then by user.
    pub fn sites(&self) -> Result<Vec<Site>, Error> {
        Bridges::sites(&self.engine)
    }

    /// Starts a dead-letter queue, with any letters that earlier runs left under its name.
    pub fn add_dead_letter_queue(
        &self,
        name: &str,
        queue: impl DeadLetterQueue,
        handler: impl DeadLetterHandler,
    ) -> Result<(), Error> {
        self.letter_workers.add(&self.engine, name, Box::new(queue), Box::new(handler))
    }

    /// Stops a dead-letter queue, and returns whether it was running.
    pub fn remove_dead_letter_queue(&self, name: &str) -> bool {
        self.letter_workers.remove(&self.engine, name)
    }

    /// Logs each connector of an earlier run that is not running and still holds messages.
    pub fn warn_of_removed(&self) -> Result<(), Error> {
        self.bridges.warn_of_removed(&self.engine)?;
        dead_letter::warn_of_removed(&self.engine)?;
        dispatcher::warn_of_suspended(&self.engine)
    }

    /// Tells the dispatchers and bridges to finish, without waiting for them.
    pub fn begin_stop(&self) {
        self.dispatchers.begin_all();
        self.bridges.tasks.begin_all();
    }

    /// Stops every connector. Dead-letter queues stop last, since the others may still add letters.
    pub fn stop(&self) {
        self.begin_stop();
        self.bridges.tasks.finish_all(STOP_TIMEOUT);
        self.dispatchers.finish_all(STOP_TIMEOUT);
        self.letter_workers.finish();
    }
}
