//! Tells observers in this process what happens to topic queues. The broker waits for none of them.

use std::iter;
use std::sync::OnceLock;

use broker_core::dispatch::{self, Queues};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::broadcast::{self, Receiver, Sender, WeakSender};

use crate::Error;
use crate::engine::Engine;

/// How many events an observer may lag before it misses some.
const CAPACITY: usize = 8192;
/// The most events taken from the core per lock.
const EVENTS_AT_ONCE: usize = 1024;

/// Something that has happened to a topic queue, and is on disk.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A topic's queue was created by its first message, or the first since all were dropped.
    #[non_exhaustive]
    TopicQueueInitialized {
        /// The topic.
        topic: String,
    },
    /// A message entered a topic's queue.
    #[non_exhaustive]
    MessageArrived {
        /// The topic.
        topic: String,
    },
    /// The observer fell more than 8,192 events behind, and missed this many.
    Missed(u64),
}

/// Events in the order that they happened, as an iterator that waits for each and ends with the
/// broker. From `Broker::events`.
#[derive(derive_more::Debug)]
#[debug("Events {{ .. }}")]
pub struct Events(Receiver<dispatch::Event>);

impl Events {
    /// Waits for the next event. The only error is that the broker has stopped.
    pub fn recv(&mut self) -> Result<Event, Error> {
        pollster::block_on(self.recv_async())
    }

    /// As [`recv`](Self::recv). Cancelling it loses no event.
    pub async fn recv_async(&mut self) -> Result<Event, Error> {
        loop {
            return Ok(match self.0.recv().await {
                Ok(dispatch::Event::TopicQueueInitialized(topic)) => {
                    Event::TopicQueueInitialized { topic: topic.as_str().into() }
                }
                Ok(dispatch::Event::MessageArrived(topic)) => {
                    Event::MessageArrived { topic: topic.as_str().into() }
                }
                Ok(_) => continue,
                Err(RecvError::Lagged(count)) => Event::Missed(count),
                Err(RecvError::Closed) => return Err(Error::Stopped),
            });
        }
    }
}

impl Iterator for Events {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        self.recv().ok()
    }
}

/// An engine's observers. Events cost nothing until the first observer is added.
#[derive(Default)]
pub struct Observers(OnceLock<WeakSender<dispatch::Event>>);

impl Observers {
    /// Observes `engine` from now on.
    pub fn add(&self, engine: &Engine) -> Result<Events, Error> {
        let sender = self.0.get_or_init(|| {
            let (sender, _) = broadcast::channel(CAPACITY);
            let weak = sender.downgrade();
            engine.spawn(announce(engine.clone(), sender));
            weak
        });
        let events = Events(sender.upgrade().ok_or(Error::Stopped)?.subscribe());
        engine.queues(|queues| queues.enable_events())?;
        Ok(events)
    }
}

async fn announce(engine: Engine, sender: Sender<dispatch::Event>) {
    let next_events = |queues: &mut Queues<'_>| {
        let events = Vec::from_iter(iter::from_fn(|| queues.poll_event()).take(EVENTS_AT_ONCE));
        (!events.is_empty()).then_some(events)
    };
    while let Ok(events) = engine.until(next_events).await {
        // Sending fails only while there is no observer.
        events.into_iter().for_each(|event| drop(sender.send(event)));
        tokio::task::yield_now().await;
    }
}
