//! Who a client is, whose session it may have, and what it may publish and read.
//!
//! Checking a password takes time, so the driver does that and reports a [`Login`]. Rights to
//! topics are checked here, for each message as it is delivered and not when it is subscribed to.
//! So a change of rules also covers what is already queued or retained. They also decide what is
//! stored: a subscription keeps in the log only the [`Scope`]s that its client may read.

use std::fmt;
use std::sync::Arc;

use mqtt_codec::{Filter, FilterBuf, QoS, Topic};

/// What the client id of each bridge's session starts with. No client may publish under it.
pub const BRIDGE_PREFIX: &str = "$bridge/";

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
    /// This user, whatever CONNECT says. Each user's client ids are apart from every other's.
    User(Arc<str>),
    /// The CONNECT is answered with this refusal, and changes nothing.
    Refused(Refusal),
    /// The program that runs the broker. No rule or limit for clients binds it.
    Embedded,
    /// The near end of one of this broker's own bridges, which is as free as the program. No client
    /// can take its session, which never expires, and its subscriptions get each message at their
    /// own QoS, whatever it was published at.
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
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BridgeTerms {
    /// Whether the subscriptions made on it keep QoS 0 messages too. If not, those stay at QoS 0.
    pub keeps_qos0: bool,
    /// In place of `max_inflight`. A lower Receive Maximum still applies.
    pub window: u16,
}

impl BridgeTerms {
    /// Negotiated that keep QoS 0.
    pub fn new(window: u16) -> Self {
        Self { keeps_qos0: true, window }
    }
}

/// The rules for who may use which topics.
///
/// It and its permissions are called while the broker waits, so they must not block.
pub trait Authorizer: Send + Sync + 'static {
    /// The rights of one client. They are asked for when it connects, and kept while it stays. When
    /// rules are put in force, they are asked for every session, whether or not it is connected.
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

    /// The parts of `filter` that it may read. Only their messages wait on disk for a subscription
    /// to `filter`, so together they must match every topic that both `filter` and
    /// [`may_read`](Self::may_read) admit. The default is the whole filter.
    fn readable(&self, filter: Filter<'_>) -> Vec<Scope> {
        vec![Scope::new(filter.to_buf(), Vec::new())]
    }
}

/// A set of topics: those that `filter` matches, and none of `except` does.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Scope {
    /// It must not be a shared filter.
    pub filter: FilterBuf,
    /// Such as those of an ACL's `deny` rules.
    pub except: Vec<FilterBuf>,
}

impl Scope {
    /// The topics of `filter`, less those of `except`.
    pub fn new(filter: FilterBuf, except: Vec<FilterBuf>) -> Self {
        Self { filter, except }
    }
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

    /// Whether it takes over a session of `owner`'s, when it has none of its own under that client id.
    pub(crate) fn inherits_from(&self, owner: &Owner) -> bool {
        match self {
            Self::Unchecked => *owner != Owner::Bridge,
            Self::User(_) | Self::Embedded => *owner == Owner::Anybody,
            Self::Anonymous | Self::Refused(_) | Self::Bridge(_) => false,
        }
    }

    /// The lowest QoS of the messages that its subscriptions raise to their own.
    pub(crate) fn raises_from(&self) -> Option<QoS> {
        let Self::Bridge(terms) = self else { return None };
        Some(if terms.keeps_qos0 { QoS::AtMostOnce } else { QoS::AtLeastOnce })
    }
}

/// Whose a session or a will is.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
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

/// Names a session or a will. Owners do not share client ids, so no user can take another's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClientKey {
    pub(crate) client_id: Arc<str>,
    pub(crate) owner: Owner,
}

impl ClientKey {
    /// The key that sorts before every other of `client_id`.
    pub(crate) fn first_of(client_id: Arc<str>) -> Self {
        Self { client_id, owner: Owner::Anybody }
    }
}

/// The rules in force.
#[derive(Default)]
pub(crate) struct Rules {
    /// With none, all topics are open.
    pub(crate) authorizer: Option<Arc<dyn Authorizer>>,
    /// False from a start until subscriptions have been narrowed to these rules. Until then they
    /// have the scopes that the last run gave them.
    pub(crate) are_applied: bool,
}

impl Rules {
    pub(crate) fn rights(&self, owner: &Owner, client_id: &str) -> Rights {
        match (owner, &self.authorizer) {
            (Owner::Program | Owner::Bridge, _) => Rights::Unbounded,
            (Owner::Anybody | Owner::User(_), None) => Rights::Open,
            (Owner::Anybody | Owner::User(_), Some(authorizer)) => {
                Rights::Ruled(authorizer.permissions(&Identity::new(owner.user(), client_id)))
            }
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

    /// The parts of `filter` that it may read, in order, or none if it may read all of it.
    pub(crate) fn narrow(&self, filter: &FilterBuf) -> Option<Vec<Scope>> {
        let Self::Ruled(permissions) = self else { return None };
        let mut scopes = permissions.readable(filter.as_filter());
        scopes.sort_unstable();
        scopes.dedup();
        let is_whole = |scope: &Scope| scope.filter == *filter && scope.except.is_empty();
        (!scopes.iter().any(is_whole)).then_some(scopes)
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
