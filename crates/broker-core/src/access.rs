//! Who a client is, which session it may take, and what it may publish and read.
//!
//! Checking a password takes time, so the driver does that and reports a [`Login`]. Rights to
//! topics are checked here, as each message is delivered and not when it is subscribed to, so a
//! change of rules also covers what is already queued or retained. Rights also decide what is
//! stored: a subscription keeps in the log only the [`Scope`]s that its client may read.

use std::fmt;
use std::sync::Arc;

use mqtt_codec::{Filter, FilterBuf, QoS, Topic};

use crate::event::is_event_topic;

/// The prefix of every bridge's client id. No client may publish to a topic with this prefix.
pub const BRIDGE_PREFIX: &str = "$bridge/";

/// The lane that takes what no other does. Its sessions have the bridge's own ids.
pub const DEFAULT_LANE: &str = "default";
const LANE_INFIX: &str = ":lane:";

/// The client id or name of one of a bridge's lanes, given the bridge's own.
pub fn lane_id(own: &str, lane: &str) -> String {
    if lane == DEFAULT_LANE { own.into() } else { [own, LANE_INFIX, lane].concat() }
}

/// Undoes [`lane_id`]: the bridge's own id, and the lane unless it is the default one.
pub fn split_lane(id: &str) -> (&str, Option<&str>) {
    let parts = id.rsplit_once(LANE_INFIX).filter(|(own, _)| !own.is_empty());
    parts.map_or((id, None), |(own, lane)| (own, Some(lane)))
}

/// Who a connection's client is, for [`Broker::handle_login`](crate::Broker::handle_login).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Login {
    /// Nothing verifies users. The name in CONNECT is taken on trust, and any client may take over
    /// another's session.
    #[default]
    Unchecked,
    /// An anonymous client, whatever user name its CONNECT has.
    Anonymous,
    /// This user, whatever CONNECT says. Each user has a separate namespace of client ids.
    User(Arc<str>),
    /// The CONNECT is answered with this refusal, and changes nothing.
    Refused(Refusal),
    /// The program that embeds the broker. No rule or limit for clients applies to it.
    Embedded,
    /// The local side of one of this broker's bridges, with the same rights as `Embedded`. No
    /// client can take over its session, which never expires. Its subscriptions get each message at
    /// the subscription's QoS, even if the message was published at a lower one.
    Bridge(BridgeOptions),
}

/// Why a client may not connect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The user is unknown, or the password is not theirs.
    #[error("the user name or password is wrong")]
    BadCredentials,
    /// The client may not connect, for example because it gave no user name and one is required.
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
    /// The broker is overloaded. The client may try again later.
    #[error("the broker is too busy for another client")]
    Busy,
    /// The broker is not serving. The client may try again later, or at another node.
    #[error("the broker is not serving")]
    Unavailable,
}

/// The options of a bridge's local connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BridgeOptions {
    /// Whether QoS 0 messages are stored for its subscriptions too. If not, they stay at QoS 0.
    pub keeps_qos0: bool,
    /// The bridge's `max_inflight`. A lower Receive Maximum still applies.
    pub window: u16,
}

impl BridgeOptions {
    /// Options with this `window`, under which QoS 0 messages are stored too.
    pub fn new(window: u16) -> Self {
        Self { keeps_qos0: true, window }
    }
}

/// The rules for who may use which topics.
///
/// An authorizer and its [`Permissions`] are called under the broker's lock, and must not block.
pub trait Authorizer: Send + Sync + 'static {
    /// The rights of one client. The broker asks when the client connects, and keeps the answer
    /// until it leaves. When new rules are set, it asks for every session, connected or not.
    fn permissions(&self, client: &Identity<'_>) -> Box<dyn Permissions>;
}

/// The client that an [`Authorizer`] is asked about.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Identity<'a> {
    /// The user name, or `None` for an anonymous client.
    pub user: Option<&'a str>,
    /// The client id, which is empty for a post over HTTP.
    pub client_id: &'a str,
}

impl<'a> Identity<'a> {
    /// The identity with this user and client id.
    pub fn new(user: Option<&'a str>, client_id: &'a str) -> Self {
        Self { user, client_id }
    }
}

/// The rights of one client, which the broker checks for every message.
pub trait Permissions: Send + Sync {
    /// Whether the client may publish to `topic`, or leave a will there.
    fn may_publish(&self, topic: Topic<'_>) -> bool;

    /// Whether the client may be sent a message on `topic`.
    fn may_read(&self, topic: Topic<'_>) -> bool;

    /// The parts of `filter` that the client may read. Only their messages are stored for a
    /// subscription to `filter`, so together they must match every topic that both `filter` and
    /// [`may_read`](Self::may_read) admit. The default is the whole filter.
    fn readable(&self, filter: Filter<'_>) -> Vec<Scope> {
        vec![Scope::new(filter.to_buf(), Vec::new())]
    }
}

/// A set of topics: those that `filter` matches, and none of `except` does.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Scope {
    /// The topics to include. This must not be a shared filter.
    pub filter: FilterBuf,
    /// The topics to leave out, such as those of an ACL's `deny` rules.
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

    /// Whether this login may take over `owner`'s session, for want of its own with that id.
    pub(crate) fn inherits_from(&self, owner: &Owner) -> bool {
        match self {
            Self::Unchecked => *owner != Owner::Bridge,
            Self::User(_) | Self::Embedded => *owner == Owner::Anybody,
            Self::Anonymous | Self::Refused(_) | Self::Bridge(_) => false,
        }
    }

    /// For a bridge, the lowest published QoS that is raised to the subscription's QoS.
    pub(crate) fn raises_from(&self) -> Option<QoS> {
        let Self::Bridge(bridge) = self else { return None };
        Some(if bridge.keeps_qos0 { QoS::AtMostOnce } else { QoS::AtLeastOnce })
    }
}

/// Who a session or a will belongs to.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    /// An anonymous client. A user may adopt such a session, so that a device keeps its session
    /// when it is given a password.
    #[default]
    Anybody,
    User(Arc<str>),
    Program,
    Bridge,
}

impl Owner {
    pub(crate) fn shared_user(&self) -> Option<Arc<str>> {
        if let Self::User(user) = self { Some(user.clone()) } else { None }
    }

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
    /// The lowest key with this `client_id`.
    pub(crate) fn first_of(client_id: Arc<str>) -> Self {
        Self { client_id, owner: Owner::Anybody }
    }
}

#[derive(Default)]
pub(crate) struct Rules {
    /// Without an authorizer, all topics are open.
    pub(crate) authorizer: Option<Arc<dyn Authorizer>>,
    /// False after a start, until subscriptions have been narrowed to these rules. Meanwhile they
    /// keep the scopes that the last run gave them.
    pub(crate) are_applied: bool,
}

impl Rules {
    pub(crate) fn rights(&self, owner: &Owner, client_id: &str) -> Rights {
        match (owner, &self.authorizer) {
            (Owner::Program | Owner::Bridge, _) => Rights::Unbounded,
            (Owner::Anybody | Owner::User(_), None) => Rights::Open,
            (Owner::Anybody | Owner::User(_), Some(authorizer)) => {
                // Each lane of another broker's bridge has the rights of the bridge's client id.
                let (client_id, _) = split_lane(client_id);
                Rights::Ruled(authorizer.permissions(&Identity::new(owner.user(), client_id)))
            }
        }
    }
}

#[derive(Default)]
pub(crate) enum Rights {
    Unbounded,
    /// Any topic, except publishing to those reserved for the broker.
    #[default]
    Open,
    Ruled(Box<dyn Permissions>),
}

impl Rights {
    #[inline]
    pub(crate) fn may_publish(&self, topic: Topic<'_>) -> bool {
        match self {
            // A bridge would mistake a `$bridge/` message for one of its replayed dead letters.
            // Nor may the remote broker's events pass for this one's.
            Self::Unbounded => {
                !topic.as_str().starts_with(BRIDGE_PREFIX) && !is_event_topic(topic.as_str())
            }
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

    /// The parts of `filter` that the client may read, sorted, or `None` if it may read all of it.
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

/// Whether `topic` is reserved for the broker: `$SYS`, or under `$SYS/` or [`BRIDGE_PREFIX`].
#[inline]
pub(crate) fn is_reserved(topic: Topic<'_>) -> bool {
    let name = topic.as_str();
    name == "$SYS" || name.starts_with("$SYS/") || name.starts_with(BRIDGE_PREFIX)
}

/// Whether `topic` is where a Mosquitto bridge reports its state to the remote broker.
fn is_mosquitto_bridge_state(topic: Topic<'_>) -> bool {
    topic.as_str().starts_with("$SYS/broker/connection/") && topic.as_str().ends_with("/state")
}
