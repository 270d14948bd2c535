//! Handing over the messages that a consumer turned down too often.
//!
//! Dead letters wait in the log. A [`DeadLetterQueue`] says when to hand them over, and a
//! [`DeadLetterHandler`] takes them. They leave the queue only once the handler has returned, so
//! after a failure or a crash it is given them again, under the same ids.

pub use broker_connectors::dead_letter::{
    CounterQueue, DeadLetter, DeadLetterHandler, DeadLetterQueue, FileWriter, HandlerError,
    TimerQueue,
};
