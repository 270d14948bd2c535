//! Handing over the messages that a consumer turned down too often.
//!
//! Dead letters wait in the log. A [`DeadLetterQueue`] says when to hand them over, and a
//! [`DeadLetterHandler`] takes them. They leave the queue only once the handler has returned, so
//! after a failure or a crash it is given them again, under the same ids.

mod courier;
mod file_writer;
pub mod list;

use std::error::Error;
use std::time::Duration;

#[doc(inline)]
pub use broker_core::dispatch::DeadLetter;

pub(crate) use self::courier::{Couriers, warn_of_removed};
pub use self::file_writer::FileWriter;

/// Why a handler could not take its letters.
pub type HandlerError = Box<dyn Error + Send + Sync>;

/// Decides when the letters that wait are handed over, all of them.
pub trait DeadLetterQueue: Send + 'static {
    /// Asked about ten times a second, with the number of letters, which may be zero, and the time
    /// since it was last due or was added.
    fn is_due(&mut self, waiting: u64, elapsed: Duration) -> bool;

    /// Asked at a clean stop. Letters that are not handed over then wait for the next start.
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

/// Hands over once it holds this many letters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "another rule is another queue")]
pub struct CounterQueue(pub u64);

impl DeadLetterQueue for CounterQueue {
    fn is_due(&mut self, waiting: u64, _: Duration) -> bool {
        waiting >= self.0
    }
}

/// Hands over each time that this long has passed, and at a clean stop.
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
