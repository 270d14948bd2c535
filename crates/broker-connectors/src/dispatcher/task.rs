//! Sends the messages that the core hands a dispatcher, and reports the consumer's answers.
//!
//! The core decides what is sent and when, by giving out a *lease* on a topic's next message. There
//! is one task for the dispatcher and one for each request in flight, however many topics wait.

use std::sync::Arc;
use std::time::Duration;

use broker_core::dispatch::{Answer, DispatcherId, Lease, Turn};
use broker_runtime::Error;
use broker_runtime::engine::{Engine, blocking, joined};
use broker_runtime::shutdown::Work;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, timeout_at};

use super::consumer::{Consumer, RequestBody};
use super::memory::{Allowance, Reservation, UNCOUNTED_BYTES};

/// How long requests in flight get to finish after their dispatcher is told to stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn run(
    engine: &Engine,
    id: DispatcherId,
    consumer: Arc<Consumer>,
    memory: &Allowance,
    work: &Work,
) -> Result<(), Error> {
    let finish = |ended: Result<Result<Answered, Error>, JoinError>| {
        let Answered { turn, answer, reservation } = joined(ended)??;
        let may_be_copied = matches!(answer, Answer::Nack(_));
        engine.queues(|queues| queues.finish(turn, answer))?;
        // A dead letter copies its message, so the memory stays reserved until it is written.
        if let Some(reservation) = reservation.filter(|_| may_be_copied) {
            let (receipt, waiter) = (engine.queues(|queues| queues.receipt())?, engine.clone());
            engine.spawn(async move {
                let _ = waiter.durable(receipt).await;
                drop(reservation);
            });
        }
        Ok::<_, Error>(())
    };
    let mut in_flight = JoinSet::new();
    loop {
        let leases = tokio::select! {
            biased;
            () = work.ending() => break,
            Some(ended) = in_flight.join_next() => {
                finish(ended)?;
                continue;
            }
            leases = engine.leases(id) => leases?,
        };
        let mut start = |next| {
            in_flight.spawn(send(engine.clone(), consumer.clone(), memory.clone(), next));
        };
        let (on_disk, in_memory): (Vec<_>, _) = leases.into_iter().partition(Lease::needs_disk);
        for lease in in_memory {
            start(read_if_small(engine, lease)?);
        }
        if !on_disk.is_empty() {
            let engine = engine.clone();
            let read =
                move || on_disk.into_iter().map(|lease| read_if_small(&engine, lease)).collect();
            blocking::<Vec<_>, Error>(read).await?.into_iter().for_each(start);
        }
    }
    // Requests still unanswered at the deadline are sent again when the dispatcher next runs.
    let deadline = Instant::now() + STOP_TIMEOUT;
    while let Ok(Some(ended)) = timeout_at(deadline, in_flight.join_next()).await {
        finish(ended)?;
    }
    Ok(())
}

enum Next {
    Read(Turn, Option<RequestBody>),
    /// The message is not read until this many bytes can be reserved.
    Large(Lease, usize),
}

struct Answered {
    turn: Turn,
    answer: Answer,
    /// Must outlive `turn`, which holds the message.
    reservation: Option<Reservation>,
}

fn read_if_small(engine: &Engine, lease: Lease) -> Result<Next, Error> {
    let bytes = engine.read(|log| lease.measure(log, RequestBody::len_bytes))?;
    if bytes > UNCOUNTED_BYTES {
        return Ok(Next::Large(lease, bytes));
    }
    read(engine, lease).map(|(turn, body)| Next::Read(turn, body))
}

fn read(engine: &Engine, lease: Lease) -> Result<(Turn, Option<RequestBody>), Error> {
    let turn = engine.read(|log| lease.read(log))?;
    let body = turn.dispatch().map(RequestBody::new);
    Ok((turn, body))
}

async fn send(
    engine: Engine,
    consumer: Arc<Consumer>,
    memory: Allowance,
    next: Next,
) -> Result<Answered, Error> {
    let (reservation, (turn, body)) = match next {
        Next::Read(turn, body) => (None, (turn, body)),
        Next::Large(lease, bytes) if !lease.needs_disk() => {
            (Some(memory.reserve(bytes).await), read(&engine, lease)?)
        }
        Next::Large(lease, bytes) => {
            (Some(memory.reserve(bytes).await), blocking(move || read(&engine, lease)).await?)
        }
    };
    let answer = match body {
        Some(body) => consumer.send(body).await,
        None => Answer::Ack,
    };
    Ok(Answered { turn, answer, reservation })
}
