//! Who a client is, whose session it may have, and what it may publish and read.
//!
//! Checking a password takes time, so the driver does that and reports a [`Login`]. Rights to
//! topics are checked here, for each message as it is delivered and not when it is subscribed to.
//! So a change of rules also covers what is already queued or retained.

use std::fmt;
use std::sync::Arc;

use mqtt_codec::{QoS, Topic};

use crate::dispatch::BRIDGE_PREFIX;

/// Who is at the other end of a connection, for [`Broker::handle_login`](crate::Broker::handle_login).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Login {
    /// Nothing verifies users. The name in CONNECT is taken on trust, and any client may take over
    /// another's session.
    #[default]
    Unchecked,
    /// No user, whatever CONNECT says.
    Anonymous,
    /// This user, whatever CONNECT says.
    User(Arc<str>),
    /// The CONNECT is answered with this refusal, and changes nothing.
    Refused(Refusal),
    /// The program that runs the broker. No rule or limit for clients binds it.
    Embedded,
    /// The near end of one of this broker's own bridges, which is as free as the program. No client
    /// can take its session, which never expires, and its subscriptions get each message at their
    /// own QoS, whatever it was published at.
    #[doc(hidden)]
    Bridge(BridgeTerms),
}

/// Why a client may not connect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The user is unknown, or the password is not theirs.
    #[error("the user name or password is wrong")]
    BadCredentials,
    /// Such as a client with no user name, where one is needed.
    #[error("the client is not allowed to connect")]
    NotAuthorized,
    /// The client is on another machine, and nothing verifies users.
    #[error(
        "only this machine may connect while nothing verifies users; set a password_file, or open \
         the broker to everybody with --allow-anonymous or allow_anonymous = true in [auth]"
    )]
    OtherMachine,
    /// The client is another site's web page, and has not logged in with a password.
    #[error(
        "another site's web page may not connect without a password; list the site in the \
         listener's origins, or set allow_anonymous = true in [auth]"
    )]
    OtherSite,
    /// The client may try again later.
    #[error("the broker is too busy for another client")]
    Busy,
    /// The client may try again later, or elsewhere.
    #[error("the broker is not serving")]
    Unavailable,
}

/// What sets a bridge's connection apart.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BridgeTerms {
    /// Whether the subscriptions made on it keep QoS 0 messages too. If not, those stay at QoS 0.
    pub keeps_qos0: bool,
    /// In place of `max_inflight`. A lower Receive Maximum still applies.
    pub window: u16,
}

impl BridgeTerms {
    /// Terms that keep QoS 0.
    pub fn new(window: u16) -> Self {
        Self { keeps_qos0: true, window }
    }
}

/// The rules for who may use which topics.
///
/// It and its permissions are called while the broker waits, so they must not block.
pub trait Authorizer: Send + Sync + 'static {
    /// The rights of one client. They are asked for when it connects, and kept while it stays.
    fn permissions(&self, client: &Identity<'_>) -> Box<dyn Permissions>;
}

/// The client that an [`Authorizer`] is asked about.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Identity<'a> {
    /// None if it is anonymous.
    pub user: Option<&'a str>,
    /// Empty for a post over HTTP.
    pub client_id: &'a str,
}

impl<'a> Identity<'a> {
    /// A client of which no more is known.
    pub fn new(user: Option<&'a str>, client_id: &'a str) -> Self {
        Self { user, client_id }
    }
}

/// The rights of one client, which are asked about for every message.
pub trait Permissions: Send + Sync {
    /// Whether it may publish to `topic`, or leave a will there.
    fn may_publish(&self, topic: Topic<'_>) -> bool;

    /// Whether it may be sent a message of `topic`.
    fn may_read(&self, topic: Topic<'_>) -> bool;
}

impl Login {
    pub(crate) fn is_trusted(&self) -> bool {
        matches!(self, Self::Embedded | Self::Bridge(_))
    }

    /// The owner that a session of this login gets, given the user name in its CONNECT.
    pub(crate) fn owner(&self, claimed: Option<&str>) -> Owner {
        match self {
            Self::Unchecked => claimed.map_or(Owner::Anybody, |user| Owner::User(user.into())),
            Self::Anonymous | Self::Refused(_) => Owner::Anybody,
            Self::User(user) => Owner::User(user.clone()),
            Self::Embedded => Owner::Program,
            Self::Bridge(_) => Owner::Bridge,
        }
    }

    /// Whether it may resume, take over or end a session of `owner`'s.
    pub(crate) fn may_claim(&self, owner: &Owner) -> bool {
        match (self, owner) {
            (Self::Embedded | Self::Bridge(_), _) => true,
            (_, Owner::Bridge) => false,
            (Self::Unchecked, _) | (_, Owner::Anybody) => true,
            (Self::User(user), Owner::User(owner)) => user == owner,
            _ => false,
        }
    }

    /// The lowest QoS of the messages that its subscriptions raise to their own.
    pub(crate) fn raises_from(&self) -> Option<QoS> {
        let Self::Bridge(terms) = self else { return None };
        Some(if terms.keeps_qos0 { QoS::AtMostOnce } else { QoS::AtLeastOnce })
    }
}

/// Whose a session or a will is.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) enum Owner {
    /// An anonymous client's. A user may adopt it, so that a device keeps its session when it is
    /// given a password.
    #[default]
    Anybody,
    User(Arc<str>),
    Program,
    Bridge,
}

impl Owner {
    pub(crate) fn user(&self) -> Option<&str> {
        match self {
            Self::User(user) => Some(user),
            Self::Anybody | Self::Program | Self::Bridge => None,
        }
    }
}

/// The rules in force, if there are any.
#[derive(Default)]
pub(crate) struct Rules(pub(crate) Option<Arc<dyn Authorizer>>);

impl Rules {
    pub(crate) fn rights(&self, owner: &Owner, client_id: &str) -> Rights {
        match owner {
            Owner::Program | Owner::Bridge => Rights::Unbounded,
            Owner::Anybody | Owner::User(_) => self.0.as_ref().map_or(Rights::Open, |rules| {
                Rights::Ruled(rules.permissions(&Identity::new(owner.user(), client_id)))
            }),
        }
    }
}

/// What one client may do.
#[derive(Default)]
pub(crate) enum Rights {
    Unbounded,
    /// All but speaking for the broker.
    #[default]
    Open,
    Ruled(Box<dyn Permissions>),
}

impl Rights {
    #[inline]
    pub(crate) fn may_publish(&self, topic: Topic<'_>) -> bool {
        match self {
            // A bridge would take it for one of its own dead letters, replayed.
            Self::Unbounded => !topic.as_str().starts_with(BRIDGE_PREFIX),
            _ if is_reserved(topic) && !is_mosquitto_bridge_state(topic) => false,
            Self::Open => true,
            Self::Ruled(permissions) => permissions.may_publish(topic),
        }
    }

    #[inline]
    pub(crate) fn may_read(&self, topic: Topic<'_>) -> bool {
        match self {
            Self::Unbounded | Self::Open => true,
            Self::Ruled(permissions) => permissions.may_read(topic),
        }
    }
}

impl fmt::Debug for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rights").finish_non_exhaustive()
    }
}

/// Whether `topic` is the broker's own: `$SYS`, or under that or [`BRIDGE_PREFIX`].
#[inline]
pub(crate) fn is_reserved(topic: Topic<'_>) -> bool {
    let name = topic.as_str();
    name == "$SYS" || name.starts_with("$SYS/") || name.starts_with(BRIDGE_PREFIX)
}

/// Where a Mosquitto bridge reports its state, as a client of the broker at its far end.
fn is_mosquitto_bridge_state(topic: Topic<'_>) -> bool {
    topic.as_str().starts_with("$SYS/broker/connection/") && topic.as_str().ends_with("/state")
}
