//! Runs a dispatcher: reads the turns that the core gives it, and reports their answers.
//!
//! The core decides what is sent and when, by giving out a *lease* on some topics' next messages.
//! There is one task for the dispatcher and one for each turn under way, however many topics wait.

use std::sync::Arc;
use std::time::Duration;

use broker_core::dispatch::{Answer, DispatcherId, Lease, Turn};
use broker_runtime::Error;
use broker_runtime::engine::{blocking, joined};
use broker_runtime::shutdown::Work;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::consumer::RequestBody;
use super::destination::Outlet;
use super::memory::{Allowance, COPIES, Reservation, UNCOUNTED_BYTES};
use super::sender::Sender;

/// How long turns under way get to finish after their dispatcher is told to stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a dispatcher is idle before its sink is checked again.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(super) async fn run(
    id: DispatcherId,
    sender: Arc<Sender>,
    has_check: bool,
    memory: &Allowance,
    work: &Work,
) -> Result<(), Error> {
    let engine = &sender.engine;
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
    let (mut in_flight, mut checks, mut check_at) =
        (JoinSet::new(), JoinSet::new(), Instant::now());
    loop {
        let is_idle = in_flight.is_empty() && checks.is_empty();
        let leases = tokio::select! {
            biased;
            () = work.ending() => break,
            Some(ended) = in_flight.join_next() => {
                finish(ended)?;
                check_at = Instant::now() + CHECK_INTERVAL;
                continue;
            }
            Some(outcome) = checks.join_next() => {
                let outcome = joined(outcome)?;
                engine.queues(|queues| queues.note_check(id, outcome))?;
                check_at = Instant::now() + CHECK_INTERVAL;
                continue;
            }
            () = sleep_until(check_at), if has_check && is_idle => {
                let sender = sender.clone();
                checks.spawn(async move { sender.check().await });
                continue;
            }
            leases = engine.leases(id) => leases?,
        };
        let mut start = |next| {
            in_flight.spawn(take_turn(sender.clone(), memory.clone(), next));
        };
        let (on_disk, in_memory): (Vec<_>, _) = leases.into_iter().partition(Lease::needs_disk);
        for lease in in_memory {
            start(read_if_small(&sender, lease)?);
        }
        if !on_disk.is_empty() {
            let sender = sender.clone();
            let read =
                move || on_disk.into_iter().map(|lease| read_if_small(&sender, lease)).collect();
            blocking::<Vec<_>, Error>(read).await?.into_iter().for_each(start);
        }
    }
    // Turns still unanswered at the deadline are sent again when the dispatcher next runs.
    let deadline = Instant::now() + STOP_TIMEOUT;
    while let Ok(Some(ended)) = timeout_at(deadline, in_flight.join_next()).await {
        finish(ended)?;
    }
    Ok(())
}

enum Next {
    Read(Turn),
    /// The batch is not read until this many bytes can be reserved.
    Large(Lease, usize),
}

struct Answered {
    turn: Turn,
    answer: Answer,
    /// Must outlive `turn`, which holds the messages.
    reservation: Option<Reservation>,
}

fn read_if_small(sender: &Sender, lease: Lease) -> Result<Next, Error> {
    let bytes = sender.engine.read(|log| match sender.outlet {
        Outlet::Mmmq(_) => lease.measure(log, RequestBody::len_bytes),
        Outlet::Sink(_) => {
            let least = if sender.batch > 1 { sender.batch_bytes } else { 0 };
            Ok(COPIES * lease.measure(log, |_, _| 0)?.max(least))
        }
    })?;
    if bytes > UNCOUNTED_BYTES {
        return Ok(Next::Large(lease, bytes));
    }
    sender.engine.read(|log| lease.read(log)).map(Next::Read)
}

async fn take_turn(sender: Arc<Sender>, memory: Allowance, next: Next) -> Result<Answered, Error> {
    let (mut reservation, turn) = match next {
        Next::Read(turn) => (None, turn),
        Next::Large(lease, bytes) => {
            let (reservation, needs_disk) = (memory.reserve(bytes).await, lease.needs_disk());
            let engine = sender.engine.clone();
            let read = move || engine.read(|log| lease.read(log));
            (Some(reservation), if needs_disk { blocking(read).await? } else { read()? })
        }
    };
    if sender.batch > 1 {
        reservation = reservation.and_then(|held| held.shrink(COPIES * turn.len_bytes()));
    }
    let (turn, answer) = sender.send(turn).await?;
    Ok(Answered { turn, answer, reservation })
}
