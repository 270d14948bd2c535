//! What a follower tells the leader about a stream that it relays. The leader trusts it.
//!
//! The two may run different releases, so the serialised names never change.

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
        /// Absent if the follower runs an older release, which admits anonymous clients from anywhere
        /// by default. As a leader, that release ignores the field.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        screening: Option<Screening>,
    },
    Http(Admitted),
}

/// An HTTP request whose credentials the follower has checked: a post, or a call of the API.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Admitted {
    Post { user: Option<String> },
    Admin { peer: SocketAddr },
}

/// The serialised form of a network client's `Login`.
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

/// The result of the follower's check of where its client connects from.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Screening {
    /// The client has passed, or its login gives the reason for refusing it.
    Done,
    OtherMachine,
    OtherSite,
}

impl Screening {
    pub(crate) fn login(self, who: Who) -> Login {
        match self {
            Self::Done => who.into(),
            Self::OtherMachine => Login::Refused(Refusal::OtherMachine),
            Self::OtherSite => Login::Refused(Refusal::OtherSite),
        }
    }
}

impl Header {
    pub(crate) fn mqtt(peer: SocketAddr, login: &Login) -> Self {
        let screening = match login {
            Login::Refused(Refusal::OtherMachine) => Screening::OtherMachine,
            Login::Refused(Refusal::OtherSite) => Screening::OtherSite,
            _ => Screening::Done,
        };
        Self::Mqtt { peer, login: login.into(), screening: Some(screening) }
    }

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
    fn a_leader_that_ignores_the_screening_still_reads_a_refusal() {
        for (login, who, screening) in [
            (Login::Unchecked, "unchecked", "done"),
            (Login::Refused(Refusal::OtherMachine), "not_authorized", "other_machine"),
            (Login::Refused(Refusal::OtherSite), "not_authorized", "other_site"),
        ] {
            let header = Header::mqtt("10.0.0.1:1".parse().unwrap(), &login);
            let fields =
                format!(r#""peer":"10.0.0.1:1","login":"{who}","screening":"{screening}""#);
            assert_eq!(
                serde_json::to_string(&header).unwrap(),
                format!(r#"{{"mqtt":{{{fields}}}}}"#)
            );
        }
    }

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
