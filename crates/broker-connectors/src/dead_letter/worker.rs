//! The worker thread that passes one dead-letter queue's letters to its handler.

use std::panic::{self, AssertUnwindSafe};
use std::thread;
use std::time::{Duration, Instant};

use broker_core::dispatch::Letters;
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use broker_runtime::shutdown::{NamedTasks, Work};
use tracing::{error, warn};

use super::{DeadLetterHandler, DeadLetterQueue, HandlerError, list};
use crate::dispatcher::check_name;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Workers(NamedTasks);

impl Workers {
    pub(crate) fn add(
        &self,
        engine: &Engine,
        name: &str,
        queue: Box<dyn DeadLetterQueue>,
        handler: Box<dyn DeadLetterHandler>,
    ) -> Result<(), Error> {
        let invalid = |reason| Error::invalid_dead_letter_queue(name, reason);
        check_name(name).map_err(invalid)?;
        let taken = || invalid("a queue of that name has been added already".into());
        let work = self.0.work(name).ok_or_else(taken)?;
        let worker = Worker { engine: engine.clone(), name: name.into(), queue, handler, work };
        let thread = thread::Builder::new().name("dead-letters".into());
        thread.spawn(|| worker.run()).map_err(Error::Threads)?;
        engine.queues(|queues| queues.register_letter_queue(name))
    }

    pub(crate) fn check(&self, names: &[String]) -> Result<(), String> {
        let missing = names.iter().find(|name| !self.0.has(name));
        missing.map_or(Ok(()), |name| {
            Err(format!("no dead-letter queue called {name:?} has been added"))
        })
    }

    pub(crate) fn remove(&self, engine: &Engine, name: &str) -> bool {
        let was_running = self.0.finish(name, STOP_TIMEOUT).map(warn_if_busy).is_some();
        // An error means that the engine has stopped, which is reported elsewhere.
        let _ = engine.queues(|queues| queues.unregister_letter_queue(name));
        was_running
    }

    pub(crate) fn finish(&self) {
        warn_if_busy(self.0.finish_all(STOP_TIMEOUT));
    }
}

pub(crate) fn warn_of_removed(engine: &Engine) -> Result<(), Error> {
    let queues = engine.queues(|queues| queues.letter_queues())?;
    for status in queues.iter().filter(|status| !status.is_running) {
        let (queue, letters) = (&status.name, status.dead_letters);
        warn!(
            ?queue,
            letters,
            "a dead-letter queue that is not in the configuration still holds letters; configure \
             it, or list, replay or purge them with `admin dead-letters --queue {queue}`"
        );
    }
    Ok(())
}

fn warn_if_busy(has_ended: bool) {
    if !has_ended {
        warn!("a dead-letter handler is still busy; its letters are kept for the next start");
    }
}

struct Worker {
    engine: Engine,
    name: String,
    queue: Box<dyn DeadLetterQueue>,
    handler: Box<dyn DeadLetterHandler>,
    /// Declared last, so that the handler has been dropped by the time that a stop returns.
    work: Work,
}

enum Failure {
    Stopped,
    Handler(HandlerError),
}

impl From<Error> for Failure {
    fn from(_: Error) -> Self {
        Self::Stopped
    }
}

impl Worker {
    fn run(mut self) {
        let mut last_due = Instant::now();
        // Set after a failed hand-over, which is retried without asking the queue again.
        let mut retry_delay = None;
        while !self.work.ends_within(retry_delay.unwrap_or(broker_core::Broker::TICK)) {
            let list = Letters::Queue(&self.name);
            let Ok(waiting) = self.engine.queues(|queues| queues.count_letters(list)) else {
                return;
            };
            if retry_delay.is_some() || self.ask(|queue| queue.is_due(waiting, last_due.elapsed()))
            {
                let longer = retry_delay.map_or(FIRST_DELAY, |delay| LONGEST_DELAY.min(delay * 2));
                retry_delay = (waiting > 0 && !self.hand_over()).then_some(longer);
                last_due = Instant::now();
            }
        }
        if self.ask(|queue| queue.is_due_at_stop()) {
            self.hand_over();
        }
    }

    /// A queue that panics counts as due, so that its letters are not held back for ever.
    fn ask(&mut self, question: impl FnOnce(&mut dyn DeadLetterQueue) -> bool) -> bool {
        panic::catch_unwind(AssertUnwindSafe(|| question(&mut *self.queue))).unwrap_or(true)
    }

    /// Passes the waiting letters to the handler, and returns whether it took them all.
    fn hand_over(&mut self) -> bool {
        let Self { engine, name, handler, .. } = self;
        let outcome = list::drain(engine, Letters::Queue(name), None, |page| {
            let letters = Vec::from_iter(page.letters());
            if !letters.is_empty() {
                panic::catch_unwind(AssertUnwindSafe(|| handler.handle(&letters)))
                    .unwrap_or_else(|_| Err("the handler panicked".into()))
                    .map_err(Failure::Handler)?;
            }
            Ok(engine.queues(|queues| queues.remove_letters(page))?)
        });
        if let Err(Failure::Handler(cause)) = &outcome {
            let cause = cause.to_string();
            error!(queue = ?name, ?cause, "cannot hand over dead letters; they are kept for a retry");
        }
        outcome.is_ok()
    }
}
