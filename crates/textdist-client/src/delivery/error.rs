//! Why a sender or a receiver could not do as it was asked.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{MessageId, UserName};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A refused request, or the reason that a sender or receiver has stopped.
///
/// A broker that is out of reach is no error: both ends keep trying.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text is longer than [`MAX_TEXT_BYTES`](crate::MAX_TEXT_BYTES).
    #[error("the text is longer than the limit of 1 MiB")]
    TooLarge,
    /// A recipient has no key. Nothing was sent to the others either.
    #[error("there is no key for {0}")]
    UnknownUser(UserName),
    /// The list of recipients is empty, or nobody has a key.
    #[error("there is nobody to send to")]
    NoRecipients,
    /// No such message was sent, or it is too old to be remembered.
    #[error("there is no message {0}")]
    UnknownMessage(MessageId),
    /// It is too late to cancel.
    #[error("message {0} has been delivered already")]
    AlreadyDelivered(MessageId),
    /// The string is not a [`Prefix`](crate::Prefix).
    #[error("a prefix is a topic of 1 to 255 bytes, with no + or # and no leading $")]
    Prefix,
    /// The broker refused the credentials or the subscription before ever accepting them.
    #[error("{broker}: {cause}")]
    #[non_exhaustive]
    Refused {
        /// The broker's URL.
        broker: String,
        /// What it said.
        cause: String,
    },
    /// The state folder cannot be used. What was acknowledged before is safe.
    #[error(transparent)]
    Store(#[from] segment_store::Error),
    /// The state folder was written by another program or a newer release.
    #[error("{} holds records of another program or a newer release", .0.display())]
    ForeignState(PathBuf),
    /// The worker thread or its runtime could not be created.
    #[error("cannot start: {0}")]
    Start(Arc<io::Error>),
    /// The sender or receiver was closed.
    #[error("it has stopped")]
    Stopped,
}
