//! Delivery: what sessions, shared groups and dispatchers each do with the messages that they read
//! from the log or are handed live.

mod dispatching;
mod group;
mod readers;
mod recipient;
mod session;

pub(crate) use self::dispatching::Dispatching;
pub use self::dispatching::Event;
pub use self::dispatching::answer::Answer;
pub(crate) use self::dispatching::bridge::StoredBridge;
pub use self::dispatching::bridge::bridge_client_id;
pub(crate) use self::dispatching::dead_letter::Letter;
pub use self::dispatching::dead_letter::{
    DeadLetter, LetterQueueStatus, Letters, LettersPage, LettersRead, SKIPPED,
};
pub(crate) use self::dispatching::dispatcher::Dispatcher;
pub use self::dispatching::dispatcher::{
    DispatcherSettings, DispatcherState, DispatcherStatus, Start,
};
pub use self::dispatching::forbidden::FORBIDDEN;
pub(crate) use self::dispatching::forbidden::NotKept;
pub use self::dispatching::import::Import;
pub use self::dispatching::lease::{Dispatch, Lease, Turn, idempotency_key};
pub use self::dispatching::provenance::Identity;
pub(crate) use self::dispatching::topic_queue::{Activity, TopicQueue, queue_of};
pub(crate) use self::group::SharedGroups;
pub(crate) use self::group::reader::GroupReader;
pub use self::readers::ReaderName;
pub(crate) use self::readers::{ListPosition, Readers};
pub(crate) use self::recipient::{Client, Recipient};
pub(crate) use self::session::reader::SessionReader;
pub(crate) use self::session::table::Sessions;
pub(crate) use self::session::{NEVER_EXPIRES, Session};
