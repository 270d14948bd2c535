//! The interface between a dispatcher and its destination.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use broker_core::admin::Message;
use broker_core::dispatch::idempotency_key;

/// A destination for a dispatcher's messages: a database, a service, a file.
///
/// Up to `concurrency` sends run at once, but never two with messages of the same
/// [`queue`](Item::queue). Within a queue offsets rise, from batch to batch too, except that what
/// was not confirmed before a failure or a crash is sent again, perhaps in other batches.
///
/// Both futures run on the broker's tokio workers, so they must not block. They are dropped after
/// the dispatcher's `timeout`, and a send sooner if it hangs while other topics wait.
pub trait Sink: Send + Sync + 'static {
    /// Delivers a batch, and returns `Ok` only once all of it is safe at the destination.
    fn send(&self, batch: &Batch) -> impl Future<Output = Result<(), SinkError>> + Send;

    /// Looks at the destination when the dispatcher starts, and every five seconds while it has
    /// nothing to send. An error is shown as its last failure, and stops nothing.
    fn check(&self) -> impl Future<Output = Result<(), String>> + Send {
        async { Ok(()) }
    }
}

/// Messages of one or more topics, in order within each.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Batch {
    /// The messages. There is at least one.
    pub items: Vec<Item>,
    pub(super) seed: u64,
}

/// A message, and what the dispatcher's transform made of it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Item {
    /// The message as it was published.
    pub message: Message,
    /// Identifies the order that the message is in. Each topic has one, and so have a dispatcher's
    /// replayed dead letters.
    pub queue: u64,
    /// The transform's outputs as JSON text, of which there is at least one. Without a transform,
    /// the message as JSON.
    pub outputs: Vec<String>,
}

/// Why a batch was not delivered. A cause is logged and shown, so it must not contain a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SinkError {
    /// A message is at fault, and the whole batch counts as not delivered.
    #[error("{cause}")]
    Refused {
        /// What the destination objected to.
        cause: String,
        /// The message's index in [`Batch::items`], which makes it a dead letter at once. If the
        /// sink cannot tell, the batch is sent again in halves until the message is found.
        item: Option<usize>,
    },
    /// No message is at fault. The batch is retried for ever, with growing delays.
    #[error("{0}")]
    Unavailable(String),
    /// As `Unavailable`, and the destination has asked to be sent nothing for this long.
    #[error("{0}")]
    Paused(String, Duration),
}

impl Batch {
    /// Every output, in order, with the item that it came from.
    pub fn outputs(&self) -> impl Iterator<Item = (&Item, &str)> {
        let items = self.items.iter();
        items.flat_map(|item| item.outputs.iter().map(move |output| (item, output.as_str())))
    }

    /// A key that is the same each time this dispatcher sends this item, and differs for any other.
    /// A replayed dead letter gets a new one, and so does every message after a rewind.
    pub fn idempotency_key(&self, Item { message, .. }: &Item) -> String {
        idempotency_key(self.seed, message.offset, message.topic.as_str(), &message.payload)
    }
}

type Boxed<'a, E> = Pin<Box<dyn Future<Output = Result<(), E>> + Send + 'a>>;

/// A [`Sink`] whose type is known only at run time. A panic in it counts as a failure.
pub(super) trait AnySink: Send + Sync {
    fn send_boxed<'a>(&'a self, batch: &'a Batch) -> Boxed<'a, SinkError>;
    fn check_boxed(&self) -> Boxed<'_, String>;
}

impl<S: Sink> AnySink for S {
    fn send_boxed<'a>(&'a self, batch: &'a Batch) -> Boxed<'a, SinkError> {
        Box::pin(unless_panicked(async move { self.send(batch).await }, SinkError::Unavailable))
    }

    fn check_boxed(&self) -> Boxed<'_, String> {
        Box::pin(unless_panicked(async move { self.check().await }, String::from))
    }
}

async fn unless_panicked<E>(
    call: impl Future<Output = Result<(), E>>,
    error: fn(String) -> E,
) -> Result<(), E> {
    let mut call = pin!(call);
    poll_fn(|cx| {
        let polled = catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(cx)));
        polled.unwrap_or_else(|_| Poll::Ready(Err(error("the sink panicked".into()))))
    })
    .await
}
