//! What a follower tells the leader about a stream that it relays. The leader takes its word.

use std::io;
use std::net::SocketAddr;

use broker_cluster::{Relay, Stream};
use broker_core::access::{Login, Refusal};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Header {
    Mqtt {
        peer: SocketAddr,
        login: Who,
    },
    /// One request, which has been let in: as this user, if it is a post.
    Http {
        peer: SocketAddr,
        poster: Option<String>,
    },
}

/// The logins that a client on a socket can have.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Who {
    Unchecked,
    Anonymous,
    User(String),
    BadCredentials,
    NotAuthorized,
    Busy,
}

impl Header {
    pub(crate) fn open(&self, relay: &Relay) -> io::Result<Stream> {
        relay.open(&serde_json::to_vec(self)?)
    }
}

impl From<&Login> for Who {
    fn from(login: &Login) -> Self {
        match login {
            Login::Unchecked => Self::Unchecked,
            Login::Anonymous => Self::Anonymous,
            Login::User(user) => Self::User(user.to_string()),
            Login::Refused(Refusal::BadCredentials) => Self::BadCredentials,
            Login::Refused(Refusal::Busy) => Self::Busy,
            _ => Self::NotAuthorized,
        }
    }
}

impl From<Who> for Login {
    fn from(who: Who) -> Self {
        match who {
            Who::Unchecked => Self::Unchecked,
            Who::Anonymous => Self::Anonymous,
            Who::User(user) => Self::User(user.into()),
            Who::BadCredentials => Self::Refused(Refusal::BadCredentials),
            Who::NotAuthorized => Self::Refused(Refusal::NotAuthorized),
            Who::Busy => Self::Refused(Refusal::Busy),
        }
    }
}
