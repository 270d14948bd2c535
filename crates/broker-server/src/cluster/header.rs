//! What a follower tells the leader about a stream that it relays. The leader takes its word.
//!
//! The two may be of different releases, so a name here never changes.

use std::io;
use std::net::SocketAddr;

use broker_cluster::{Relay, Stream};
use broker_core::access::{Login, Refusal};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Header {
    Mqtt { peer: SocketAddr, login: Who },
    Http(Admitted),
}

/// One HTTP request, as it was let in.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Admitted {
    Post { user: Option<String> },
    Admin { peer: SocketAddr },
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_stay_as_they_are() {
        let logins = ["unchecked", "anonymous", "bad_credentials", "not_authorized", "busy"];
        let logins = logins.map(|name| format!("{name:?}")).into_iter();
        let mqtt = logins.chain([r#"{"user":"a"}"#.into()]);
        let mqtt =
            mqtt.map(|login| format!(r#"{{"mqtt":{{"peer":"10.0.0.1:1","login":{login}}}}}"#));
        let http =
            [r#"{"http":{"post":{"user":"a"}}}"#, r#"{"http":{"admin":{"peer":"[::1]:1"}}}"#];
        for text in mqtt.chain(http.map(String::from)) {
            let header: Header = serde_json::from_str(&text).unwrap();
            assert_eq!(serde_json::to_string(&header).unwrap(), text);
        }
    }
}
