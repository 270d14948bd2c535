//! The calls of the `connectors` feature: dispatchers, bridges and dead-letter queues.

use broker_connectors::bridge::{Bridge, BridgeStatus, Site};
use broker_connectors::dead_letter::{DeadLetterHandler, DeadLetterQueue};
use broker_connectors::dispatcher::{Dispatcher, Sink};
use broker_runtime::Error;

use super::Broker;

impl Broker {
    /// Starts a dispatcher, from its checkpoints if it has run before, and waits for that to be on
    /// disk. Its dead-letter queues must have been added.
    ///
    /// From then on its messages are kept for it, even in runs that do not add it, until it is
    /// dropped through the API.
    pub fn add_dispatcher(&self, dispatcher: &Dispatcher) -> Result<(), Error> {
        self.connectors.add_dispatcher(dispatcher)
    }

    /// As [`add_dispatcher`](Self::add_dispatcher), but its messages go to `sink`. Its `url` and
    /// its HTTP settings are not used. Without `batch`, each batch has one message.
    pub fn add_sink(&self, dispatcher: &Dispatcher, sink: impl Sink) -> Result<(), Error> {
        self.connectors.add_sink(dispatcher, sink)
    }

    /// Stops a dispatcher, and returns whether it was running. Its requests under way get 2 s to
    /// finish. Its messages are still kept for it, and it may be added again with other settings.
    pub fn remove_dispatcher(&self, name: &str) -> bool {
        self.connectors.remove_dispatcher(name)
    }

    /// Starts a bridge, from its backlog if it has run before, and waits for its subscriptions to be
    /// on disk. Its dead-letter queues must have been added.
    ///
    /// From then on its messages are kept for it, even in runs that do not add it, until its session
    /// is dropped.
    pub fn add_bridge(&self, bridge: &Bridge) -> Result<(), Error> {
        bridge.check().map_err(|reason| Error::invalid_bridge(&bridge.name, reason))?;
        self.connectors.add_bridge(bridge)
    }

    /// Stops a bridge, if it is running. Its messages are still kept for it, and it may be added
    /// again with other settings.
    pub fn remove_bridge(&self, name: &str) {
        self.connectors.remove_bridge(name);
    }

    /// Every bridge, sorted by name, including removed ones whose sessions still collect messages.
    pub fn bridges(&self) -> Result<Vec<BridgeStatus>, Error> {
        self.connectors.bridges()
    }

    /// The other Holdfasts whose bridges report to this broker, by client id and then by user.
    pub fn sites(&self) -> Result<Vec<Site>, Error> {
        self.connectors.sites()
    }

    /// Starts a dead-letter queue, with any letters that earlier runs left under its name.
    pub fn add_dead_letter_queue(
        &self,
        name: &str,
        queue: impl DeadLetterQueue,
        handler: impl DeadLetterHandler,
    ) -> Result<(), Error> {
        self.connectors.add_dead_letter_queue(name, queue, handler)
    }

    /// Stops a dead-letter queue as [`stop`](Self::stop) would, and returns whether it was running.
    /// Its letters wait for a queue of that name to be added.
    pub fn remove_dead_letter_queue(&self, name: &str) -> bool {
        self.connectors.remove_dead_letter_queue(name)
    }
}
