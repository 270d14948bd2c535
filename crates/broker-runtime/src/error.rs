//! What can go wrong for a program that embeds the broker.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use broker_core::{History, PersistenceError};
use mqtt_codec::TopicError;

/// Why a broker could not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The log could not be read or written. A broker that was running has stopped serving.
    #[error(transparent)]
    Persistence(#[from] PersistenceError),
    /// A listener could not be opened.
    #[error(transparent)]
    Listen(#[from] ListenError),
    /// A file of passwords, ACLs, certificates or keys cannot be used.
    #[error("{}{}: {reason}", path.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// The line that is at fault, from 1, if one is.
        line: Option<usize>,
        /// What is wrong, which never quotes a secret.
        reason: String,
    },
    /// The broker's threads could not be spawned.
    #[error("cannot start the broker's threads")]
    Threads(#[source] io::Error),
    /// One of the broker's threads panicked, and the broker has stopped serving.
    #[error("a thread of the broker panicked")]
    Panicked,
    /// The text is not a topic, or not a filter.
    #[error("cannot use the topic {name:?}")]
    #[non_exhaustive]
    InvalidTopic {
        /// The text as it was given.
        name: String,
        /// What is wrong with it.
        source: TopicError,
    },
    /// A dispatcher cannot start as it is described.
    #[error("cannot add the dispatcher {name:?}: {reason}")]
    #[non_exhaustive]
    InvalidDispatcher {
        /// Its name.
        name: String,
        /// What is wrong, which never quotes its URL or a header's value.
        reason: String,
    },
    /// A dead-letter queue cannot start as it is described.
    #[error("cannot add the dead-letter queue {name:?}: {reason}")]
    #[non_exhaustive]
    InvalidDeadLetterQueue {
        /// Its name.
        name: String,
        /// What is wrong.
        reason: String,
    },
    /// A bridge cannot start as it is described.
    #[error("cannot add the bridge {name:?}: {reason}")]
    #[non_exhaustive]
    InvalidBridge {
        /// Its name.
        name: String,
        /// What is wrong, which never quotes a secret.
        reason: String,
    },
    /// A history could keep nothing as it is described.
    #[error("cannot use the history: {reason}")]
    #[non_exhaustive]
    InvalidHistory {
        /// What is wrong.
        reason: String,
    },
    /// No history keeps any topic of a query.
    #[error("no history keeps {filter:?}; add one for it")]
    #[non_exhaustive]
    NoHistory {
        /// The query's filter.
        filter: String,
    },
    /// Messages that a query had yet to reach have been given up, or are damaged. The query goes on.
    #[error("{reason}")]
    #[non_exhaustive]
    HistoryGap {
        /// What has happened to them.
        reason: String,
    },
    /// The broker turned down an in-process request, as it would have a client's.
    #[error("the broker refused: {reason}")]
    #[non_exhaustive]
    Refused {
        /// The limit or rule that stood in the way.
        reason: String,
    },
    /// Storage has no room for the message now. It may be tried again.
    #[error("storage is full")]
    Full,
    /// Another client has taken over or ended the subscription's session.
    #[error("the session was taken over")]
    TakenOver,
    /// The broker has stopped serving. If it was not told to, `Broker::stop` gives the cause.
    #[error("the broker has stopped")]
    Stopped,
}

/// Why a listener could not be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ListenError {
    /// The text does not say where to listen.
    #[error("cannot listen on {url:?}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The text as it was given.
        url: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// The host is unknown, or the system refused the address.
    #[error("cannot listen on {url}")]
    #[non_exhaustive]
    Bind {
        /// The listener's URL.
        url: String,
        /// The system's reason.
        source: io::Error,
    },
}

impl Error {
    /// An [`Error::File`] with no line number.
    pub fn file(path: &Path, reason: impl fmt::Display) -> Self {
        Self::File { path: path.into(), line: None, reason: reason.to_string() }
    }

    pub(crate) fn check_history(history: &History) -> Result<(), Self> {
        history.check().map_err(|reason| Self::InvalidHistory { reason })
    }

    /// An [`Error::Refused`].
    pub fn refused(reason: impl fmt::Display) -> Self {
        Self::Refused { reason: reason.to_string() }
    }

    /// An [`Error::InvalidDispatcher`].
    pub fn invalid_dispatcher(name: &str, reason: String) -> Self {
        Self::InvalidDispatcher { name: name.into(), reason }
    }

    /// An [`Error::InvalidDeadLetterQueue`].
    pub fn invalid_dead_letter_queue(name: &str, reason: String) -> Self {
        Self::InvalidDeadLetterQueue { name: name.into(), reason }
    }

    /// An [`Error::InvalidBridge`].
    pub fn invalid_bridge(name: &str, reason: String) -> Self {
        Self::InvalidBridge { name: name.into(), reason }
    }
}
