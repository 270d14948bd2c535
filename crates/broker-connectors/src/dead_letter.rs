//! Passes messages that a consumer or a broker rejected to the application.
//!
//! Dead letters wait in the log. A [`DeadLetterQueue`] says when to hand them over, and a
//! [`DeadLetterHandler`] takes them. They leave the queue only once the handler has returned, so
//! after a failure or a crash it gets them again, with the same ids.

mod file_writer;
pub mod list;
mod worker;

use std::error::Error;
use std::time::Duration;

#[doc(inline)]
pub use broker_core::dispatch::DeadLetter;

pub use self::file_writer::FileWriter;
pub(crate) use self::worker::{Workers, warn_of_removed};

/// Why a handler could not take its letters.
pub type HandlerError = Box<dyn Error + Send + Sync>;

/// Decides when all the waiting letters are handed to the handler.
pub trait DeadLetterQueue: Send + 'static {
    /// Called about ten times a second, with the number of letters, which may be zero, and the time
    /// since the queue was added or last due.
    fn is_due(&mut self, waiting: u64, elapsed: Duration) -> bool;

    /// Called at a clean stop. Letters that are not handed over then wait for the next start.
    fn is_due_at_stop(&mut self) -> bool {
        false
    }
}

/// Takes dead letters. It runs on a thread of its own, and may block.
pub trait DeadLetterHandler: Send + 'static {
    /// Takes some letters, oldest first: at least one, and at most 1,024 or about 256 KiB.
    ///
    /// After an error or a panic it is called again, with a delay that doubles from 1 s to 60 s.
    fn handle(&mut self, letters: &[DeadLetter]) -> Result<(), HandlerError>;
}

impl<F: FnMut(&[DeadLetter]) -> Result<(), HandlerError> + Send + 'static> DeadLetterHandler for F {
    fn handle(&mut self, letters: &[DeadLetter]) -> Result<(), HandlerError> {
        self(letters)
    }
}

/// Passes the dead letters to its handler once this many are waiting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "another rule is another queue")]
pub struct CounterQueue(pub u64);

impl DeadLetterQueue for CounterQueue {
    fn is_due(&mut self, waiting: u64, _: Duration) -> bool {
        waiting >= self.0
    }
}

/// Passes the waiting dead letters to its handler at this interval, and at a clean stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "another rule is another queue")]
pub struct TimerQueue(pub Duration);

impl DeadLetterQueue for TimerQueue {
    fn is_due(&mut self, _: u64, elapsed: Duration) -> bool {
        elapsed >= self.0
    }

    fn is_due_at_stop(&mut self) -> bool {
        true
    }
}
