//! Dispatchers: each sends the messages of the topics that it matches to one destination.

mod consumer;
mod destination;
pub mod endpoint;
#[cfg(feature = "kafka")]
mod kafka;
mod local;
mod login;
mod memory;
mod postgres;
mod reply;
mod sender;
mod settings;
mod sink;
mod task;
pub mod tls;
mod transform;
mod webhook;

use std::num::NonZeroUsize;
use std::sync::Arc;

use broker_core::dispatch::QueueError;
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use broker_runtime::listener::Reserved;
use broker_runtime::shutdown::NamedTasks;
use tokio::sync::Semaphore;
use tracing::{info, warn};

pub(crate) use self::destination::Destination;
pub use self::destination::show_url;
pub(crate) use self::memory::MemoryBudget;
use self::sender::Sender;
pub use self::settings::{AckBy, BodyFormat, Dispatcher, Sasl, check_name, filter, pattern};
pub use self::sink::{Batch, Item, Sink, SinkError};
pub use self::transform::{Outputs, Transform};

/// Registers a dispatcher, waits for that to be durable, and runs it as one of `tasks`.
pub(crate) fn start(
    engine: &Engine,
    dispatcher: &Dispatcher,
    destination: Destination,
    tasks: &NamedTasks,
    memory: &MemoryBudget,
) -> Result<(), Error> {
    let invalid = |reason| Error::invalid_dispatcher(&dispatcher.name, reason);
    let ((mut settings, transform), memory) =
        (dispatcher.prepare().map_err(invalid)?, memory.allowance());
    let nonzero = |count| NonZeroUsize::new(count).unwrap_or(NonZeroUsize::MIN);
    settings.concurrency = settings.concurrency.min(nonzero(destination.max_concurrency));
    settings.batch = dispatcher.batch.unwrap_or(nonzero(destination.batch));
    settings.batch_bytes = memory.batch_bytes();
    let (concurrency, batch) = (settings.concurrency.get(), settings.batch.get());

    let taken = || invalid(QueueError::AlreadyRunning.to_string());
    let work = tasks.work(&dispatcher.name).ok_or_else(taken)?;
    let seed = random_seed();
    let (id, receipt) =
        engine.queues(|queues| (queues.register(settings, seed), queues.receipt()))?;
    let id = id.map_err(|cause| invalid(cause.to_string()))?;
    pollster::block_on(engine.durable(receipt))?;

    let Destination {
        attach, shown, outputs_message, has_own_timeout, has_check, is_one_lane, ..
    } = destination;
    info!(dispatcher = ?dispatcher.name, consumer = %shown, "dispatching");
    let sender = Arc::new(Sender {
        engine: engine.clone(),
        outlet: attach(engine, id),
        transforming: Semaphore::new(transform.as_ref().map_or(4, Transform::parallelism)),
        transform,
        outputs_message,
        is_one_lane,
        timeout: (!has_own_timeout).then_some(dispatcher.timeout),
        batch,
        batch_bytes: memory.batch_bytes(),
    });
    let (engine_of_task, descriptors) = (engine.clone(), Reserved::new(concurrency));
    engine.spawn(async move {
        // An error means that the engine has stopped, which is reported elsewhere.
        let _ = task::run(id, sender, has_check, &memory, &work).await;
        let _ = engine_of_task.queues(|queues| queues.unregister(id));
        drop(descriptors);
    });
    Ok(())
}

/// Creates a dispatcher's checkpoints without running it, so that its messages are kept.
pub fn declare(engine: &Engine, dispatcher: &Dispatcher) -> Result<(), Error> {
    let invalid = |reason| Error::invalid_dispatcher(&dispatcher.name, reason);
    let ((settings, _), seed) = (dispatcher.prepare().map_err(invalid)?, random_seed());
    let declared =
        engine.queues(|queues| queues.register(settings, seed).map(|id| queues.unregister(id)))?;
    declared.map_err(|cause| invalid(cause.to_string()))
}

/// A random number from the OS, so that identical brokers use different idempotency keys.
pub fn random_seed() -> u64 {
    getrandom::u64().expect("the system gives random numbers")
}

/// Warns of checkpoints that keep messages on disk but that no running dispatcher reads.
pub(crate) fn warn_of_suspended(engine: &Engine) -> Result<(), Error> {
    for status in engine.queues(|queues| queues.dispatchers())? {
        let (dispatcher, topics) = (&status.name, status.topics_suspended);
        let advice = format!("drop them with `admin dispatchers drop {dispatcher}`");
        if !status.is_running {
            warn!(
                ?dispatcher,
                topics,
                dead_letters = status.dead_letters,
                "a dispatcher that is not in the configuration keeps its checkpoints, and its \
                 messages wait on disk; configure it, or {advice}"
            );
        } else if topics > 0 {
            warn!(
                ?dispatcher,
                topics,
                "a dispatcher keeps checkpoints in topics that it no longer matches, and their \
                 messages wait on disk; match them again, or {advice}"
            );
        }
    }
    Ok(())
}
