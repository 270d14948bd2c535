//! Dispatchers: each sends the messages of the topics that it matches to one HTTP consumer.
//!
//! The core decides what is sent and when. A dispatcher is one task here, and one more for each
//! request under way, however many topics and messages wait.

mod consumer;
pub mod endpoint;
mod memory;
pub mod tls;
mod verdict;

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, iter};

use broker_core::dispatch::{
    Answer, DispatcherId, DispatcherSettings, Lease, Pattern, QueueError, Queues, Start, Turn,
};
use broker_runtime::Error;
use broker_runtime::engine::{Engine, blocking, joined};
use broker_runtime::listener::{Address, Reserved};
use broker_runtime::shutdown::{Roster, Work};
use mqtt_codec::{Filter, FilterBuf};
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use self::consumer::{Consumer, Parcel};
use self::endpoint::Endpoint;
pub(crate) use self::memory::MemoryBudget;
use self::memory::{Allowance, Reservation, UNCOUNTED_BYTES};

/// Short enough to be part of a file's name on any system.
const MAX_NAME_BYTES: usize = 200;

/// How long requests under way get to finish, once their dispatcher is told to stop.
const STOP_PATIENCE: Duration = Duration::from_secs(2);

/// What to send to an HTTP consumer, and how. Start from [`new`](Self::new), and give it to
/// `Broker::add_dispatcher`.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dispatcher {
    /// What its checkpoints and dead letters are kept under: letters, digits, `.`, `_` and `-`.
    pub name: String,
    /// The consumer, as `http://` or `https://`. With no path, `/messages`, or under
    /// [`AckBy::Body`] `/mmmq/messages` if the consumer serves only that. A user and password in it
    /// are sent as Basic authentication.
    pub url: String,
    /// It takes the topics that match any of these Ant patterns, such as `order.*`,
    pub patterns: Vec<String>,
    /// or any of these MQTT filters, such as `plant/+/alarm`.
    pub filters: Vec<String>,
    /// The names of the dead-letter queues that get its dead letters.
    pub dead_letters: Vec<String>,
    /// Where it starts in a topic that has messages already.
    pub start: Start,
    /// How many NACKs in a row make a message a dead letter.
    pub attempts: NonZeroU32,
    /// How many topics have a request under way at once.
    pub concurrency: NonZeroUsize,
    /// How the consumer says ACK or NACK.
    pub ack: AckBy,
    /// The time allowed for one request, from connecting to the reply's last byte.
    pub timeout: Duration,
    /// Names and values to add to each request.
    pub headers: Vec<(String, String)>,
    /// A PEM file of certificate authorities to trust besides the system's.
    pub ca: Option<PathBuf>,
}

/// How a consumer says ACK or NACK. Either way 400, 413 and 422 are NACK too. Any other reply is a
/// failure, which is retried for ever, and no sooner than its `Retry-After` says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AckBy {
    /// As in mmmq: a 2xx reply with `{"acknowledgement":"ACK"}` or `"NACK"`.
    Body,
    /// As a plain webhook does: 2xx is ACK, and 409 is NACK.
    Status,
}

impl Dispatcher {
    /// One that matches nothing yet. It starts at the earliest message, makes 3 attempts, serves 64
    /// topics at once, reads ACK from the body, and allows 30 s.
    pub fn new(name: impl Into<String>, url: impl Into<String>) -> Self {
        let DispatcherSettings { name, start, attempts, concurrency, .. } =
            DispatcherSettings::new(name);
        let (patterns, filters, dead_letters, headers, ca) = Default::default();
        Self {
            name,
            url: url.into(),
            patterns,
            filters,
            dead_letters,
            start,
            attempts,
            concurrency,
            ack: AckBy::Body,
            timeout: Duration::from_secs(30),
            headers,
            ca,
        }
    }

    /// Finds whatever would keep it from starting. No reason quotes a secret.
    pub fn check(&self) -> Result<(), String> {
        self.prepare().map(drop)
    }

    /// Whether its consumer is a broker that listens on `address` of this machine.
    pub fn posts_to(&self, address: &Address) -> bool {
        self.url.parse::<Endpoint>().is_ok_and(|endpoint| endpoint.is_ingest_at(address))
    }

    fn prepare(&self) -> Result<(DispatcherSettings, Consumer), String> {
        check_name(&self.name)?;
        if self.patterns.is_empty() && self.filters.is_empty() {
            return Err("it needs patterns or filters; the pattern \"**\" takes every topic".into());
        }
        let mut settings = DispatcherSettings::new(&self.name);
        settings.patterns =
            self.patterns.iter().map(|own| pattern(own)).collect::<Result<_, _>>()?;
        settings.filters = self.filters.iter().map(|own| filter(own)).collect::<Result<_, _>>()?;
        settings.dead_letters = self.dead_letters.clone();
        (settings.start, settings.attempts) = (self.start, self.attempts);
        settings.concurrency = self.concurrency;
        Ok((settings, Consumer::new(self)?))
    }
}

/// Leaves out the URL and the headers, which may hold secrets.
impl fmt::Debug for Dispatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Dispatcher").field("name", &self.name))
            .field("patterns", &self.patterns)
            .field("filters", &self.filters)
            .finish_non_exhaustive()
    }
}

/// Checks the name of a dispatcher, a bridge or a dead-letter queue.
pub fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(format!("a name is 1 to {MAX_NAME_BYTES} of the characters A-Z, a-z, 0-9, ., _ and -"))
}

/// Reads an Ant pattern, and refuses one that would silently match less than its writer meant.
pub fn pattern(text: &str) -> Result<Pattern, String> {
    let fault = match text {
        "" => "is empty",
        _ if text.contains(['+', '#']) => "has an MQTT wildcard, which belongs in filters",
        _ if text.contains('{') && text.contains('}') => "has a {variable}; write * in its place",
        _ => return Ok(Pattern::new(text)),
    };
    Err(format!("the pattern {text:?} {fault}"))
}

/// Reads a dispatcher's MQTT filter.
pub fn filter(text: &str) -> Result<FilterBuf, String> {
    match Filter::new(text) {
        Ok(filter) if filter.shared().is_none() => Ok(filter.to_buf()),
        Ok(_) => Err(format!("the filter {text:?} is shared, which a dispatcher's cannot be")),
        Err(cause) => Err(format!("cannot use the filter {text:?}: {cause}")),
    }
}

/// Registers a dispatcher, waits for that to be durable, and runs it until `roster` stops it.
pub(crate) fn start(
    engine: &Engine,
    dispatcher: &Dispatcher,
    roster: &Roster,
    memory: &MemoryBudget,
) -> Result<(), Error> {
    let invalid = |reason| Error::invalid_dispatcher(&dispatcher.name, reason);
    let (settings, consumer) = dispatcher.prepare().map_err(invalid)?;
    let taken = || invalid(QueueError::AlreadyRunning.to_string());
    let work = roster.work(&dispatcher.name).ok_or_else(taken)?;
    let seed = random_seed();
    let (id, receipt) =
        engine.queues(|queues| (queues.register(settings, seed), queues.receipt()))?;
    let id = id.map_err(|cause| invalid(cause.to_string()))?;
    pollster::block_on(engine.durable(receipt))?;

    info!(dispatcher = ?dispatcher.name, consumer = %consumer.endpoint(), "dispatching");
    let (engine_of_task, descriptors) =
        (engine.clone(), Reserved::new(dispatcher.concurrency.get()));
    let memory = memory.allowance();
    engine.spawn(async move {
        // An error means that the engine has stopped, which is reported elsewhere.
        let _ = run(&engine_of_task, id, Arc::new(consumer), &memory, &work).await;
        let _ = engine_of_task.queues(|queues| queues.unregister(id));
        drop(descriptors);
    });
    Ok(())
}

/// Gives a dispatcher its checkpoints, and has its messages kept for it, without running it.
pub fn declare(engine: &Engine, dispatcher: &Dispatcher) -> Result<(), Error> {
    let invalid = |reason| Error::invalid_dispatcher(&dispatcher.name, reason);
    let ((settings, _), seed) = (dispatcher.prepare().map_err(invalid)?, random_seed());
    let declared =
        engine.queues(|queues| queues.register(settings, seed).map(|id| queues.unregister(id)))?;
    declared.map_err(|cause| invalid(cause.to_string()))
}

/// From the system, since idempotency keys must differ between brokers that start alike.
pub fn random_seed() -> u64 {
    getrandom::u64().expect("the system gives random numbers")
}

/// Warns of each checkpoint that holds messages back for nobody.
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

async fn run(
    engine: &Engine,
    id: DispatcherId,
    consumer: Arc<Consumer>,
    memory: &Allowance,
    work: &Work,
) -> Result<(), Error> {
    let next_leases = |queues: &mut Queues<'_>| {
        let leases = Vec::from_iter(iter::from_fn(|| queues.poll_lease(id)));
        (!leases.is_empty()).then_some(leases)
    };
    let finish = |ended: Result<Result<Answered, Error>, JoinError>| {
        let Answered { turn, answer, reservation } = joined(ended)??;
        let may_be_copied = matches!(answer, Answer::Nack(_));
        engine.queues(|queues| queues.finish(turn, answer))?;
        // A dead letter is a copy of its message, which is in memory until it has been written.
        if let Some(reservation) = reservation.filter(|_| may_be_copied) {
            let (receipt, waiter) = (engine.queues(|queues| queues.receipt())?, engine.clone());
            engine.spawn(async move {
                let _ = waiter.durable(receipt).await;
                drop(reservation);
            });
        }
        Ok::<_, Error>(())
    };
    let mut under_way = JoinSet::new();
    loop {
        let leases = tokio::select! {
            biased;
            () = work.ending() => break,
            Some(ended) = under_way.join_next() => {
                finish(ended)?;
                continue;
            }
            leases = engine.until(next_leases) => leases?,
        };
        let reader = engine.clone();
        let read = move || leases.into_iter().map(|lease| read_if_small(&reader, lease)).collect();
        for next in blocking::<Vec<_>, Error>(read).await? {
            under_way.spawn(send(engine.clone(), consumer.clone(), memory.clone(), next));
        }
    }
    // What has no answer by then is sent again when the dispatcher next runs.
    let deadline = Instant::now() + STOP_PATIENCE;
    while let Ok(Some(ended)) = timeout_at(deadline, under_way.join_next()).await {
        finish(ended)?;
    }
    Ok(())
}

/// A topic's next message.
enum Next {
    Read(Turn, Option<Parcel>),
    /// It stays in the log until there is room for this many bytes.
    Large(Lease, usize),
}

struct Answered {
    turn: Turn,
    answer: Answer,
    /// Kept for as long as the turn, which holds the message.
    reservation: Option<Reservation>,
}

fn read_if_small(engine: &Engine, lease: Lease) -> Result<Next, Error> {
    let bytes = engine.read(|log| lease.measure(log, Parcel::body_bytes))?;
    if bytes > UNCOUNTED_BYTES {
        return Ok(Next::Large(lease, bytes));
    }
    read(engine, lease).map(|(turn, parcel)| Next::Read(turn, parcel))
}

fn read(engine: &Engine, lease: Lease) -> Result<(Turn, Option<Parcel>), Error> {
    let turn = engine.read(|log| lease.read(log))?;
    let parcel = turn.dispatch().map(Parcel::new);
    Ok((turn, parcel))
}

async fn send(
    engine: Engine,
    consumer: Arc<Consumer>,
    memory: Allowance,
    next: Next,
) -> Result<Answered, Error> {
    let (reservation, (turn, parcel)) = match next {
        Next::Read(turn, parcel) => (None, (turn, parcel)),
        Next::Large(lease, bytes) => {
            (Some(memory.reserve(bytes).await), blocking(move || read(&engine, lease)).await?)
        }
    };
    let answer = match parcel {
        Some(parcel) => consumer.send(parcel).await,
        None => Answer::Ack,
    };
    Ok(Answered { turn, answer, reservation })
}
