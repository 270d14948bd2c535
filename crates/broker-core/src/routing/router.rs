//! Finds the subscribers, shared groups, dispatchers and histories that match a topic.
//!
//! There is a route for each filter that any session has. It lists the online subscribers and only
//! counts the rest, so offline sessions cost nothing per message. A subscription narrowed by an ACL
//! also has a route for each scope, which only fills a queue.

pub(super) mod backlog;
mod dispatchers;
mod members;
mod online;
mod scopes;
mod table;
mod trie;

use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use mqtt_codec::{Filter, FilterBuf, Packet, QoS, Topic};
use segment_store::{Offset, QueueId};

use self::dispatchers::DispatcherIndex;
use self::members::Members;
use self::online::Online;
use self::scopes::ScopeRoute;
use self::table::Routes;
use self::trie::Trie;
use crate::event::may_match_events;
use crate::ids::{ConnectionId, DispatcherId, SessionId};
use crate::message::SubscriptionOptions;
use crate::subscription::{Feed, Keeps, Subscription, subscription_memory_bytes};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RouteId(u32);

/// A subscription of a session that is online.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Subscriber {
    pub(crate) connection: ConnectionId,
    pub(crate) session: SessionId,
    pub(crate) wanted: SubscriptionOptions,
    pub(crate) is_paced: bool,
}

#[derive(Debug)]
pub(crate) struct Route {
    pub(crate) filter: FilterBuf,
    pub(crate) queue: QueueId,
    /// No record at or past this offset names the queue, durable or not.
    pub(crate) end: Offset,
    pub(crate) is_shared: bool,
    /// Whether the filter is one topic, and the queue is made from its text.
    pub(crate) is_exact: bool,
    /// Whether this is the route of a scope that excludes some of its filter's topics.
    has_exceptions: bool,
    /// Whether this route feeds replays, and so takes the QoS 0 messages that a history keeps.
    pub(crate) is_for_replay: bool,
    online: Online,
    /// The index of the member that a shared group tries next.
    turn: u32,
    subscriptions: u32,
    durable_subscriptions: u32,
    /// How many of the durable subscriptions need QoS 0 messages stored too.
    qos0_subscriptions: u16,
}

impl Route {
    fn new(filter: &FilterBuf, queue: QueueId) -> Self {
        Self {
            filter: filter.clone(),
            queue,
            end: Offset::ZERO,
            is_shared: filter.as_filter().shared().is_some(),
            is_exact: false,
            has_exceptions: false,
            is_for_replay: false,
            online: Online::None,
            turn: 0,
            subscriptions: 0,
            durable_subscriptions: 0,
            qos0_subscriptions: 0,
        }
    }

    fn count_in(&mut self, keeps: Keeps) {
        self.subscriptions += 1;
        self.durable_subscriptions += u32::from(keeps != Keeps::Nothing);
        self.qos0_subscriptions += u16::from(keeps == Keeps::Everything);
    }

    /// Returns whether the subscription was the last.
    fn count_out(&mut self, keeps: Keeps) -> bool {
        self.subscriptions -= 1;
        self.durable_subscriptions -= u32::from(keeps != Keeps::Nothing);
        self.qos0_subscriptions -= u16::from(keeps == Keeps::Everything);
        self.subscriptions == 0
    }

    /// Whether a message at `qos` on this route must be durable before it is acknowledged.
    #[inline]
    pub(crate) fn keeps(&self, qos: QoS) -> bool {
        match qos {
            QoS::AtMostOnce => self.qos0_subscriptions > 0,
            _ => self.is_shared || self.durable_subscriptions > 0,
        }
    }

    pub(crate) fn subscription_count(&self) -> usize {
        self.subscriptions as usize
    }

    #[inline]
    pub(crate) fn online(&self) -> &[Subscriber] {
        self.online.as_slice()
    }

    /// The next online subscriber, round robin. There must be at least one.
    pub(crate) fn next_member(&mut self) -> Subscriber {
        let index = self.turn as usize % self.online().len();
        self.turn = index as u32 + 1;
        self.online()[index]
    }
}

#[derive(Debug, Default)]
pub(crate) struct Matches {
    /// The hash of the topic, which the topic table uses too.
    pub(crate) topic_hash: u64,
    pub(crate) routes: Vec<RouteId>,
    /// The online subscribers of the routes that are not shared, with those of a session together.
    pub(crate) subscribers: Vec<Subscriber>,
    /// The matching dispatchers, running or not, oldest first.
    pub(crate) dispatchers: Vec<DispatcherId>,
    /// The queues of the matching histories.
    pub(crate) histories: Vec<QueueId>,
}

impl Matches {
    #[inline]
    pub(crate) fn by_session(&self) -> impl Iterator<Item = &[Subscriber]> {
        self.subscribers.chunk_by(|a, b| a.connection == b.connection)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Router {
    routes: Routes,
    /// The filters that need more than an exact look-up: wildcard, shared and scope filters.
    patterns: Trie<RouteId>,
    /// The routes of scopes, by their queues.
    scopes: HashMap<QueueId, ScopeRoute>,
    subscriptions: u64,
    /// How many of the subscriptions may match events.
    event_subscriptions: u64,
    memory_bytes: usize,
    pub(crate) members: Members,
    pub(crate) dispatchers: DispatcherIndex,
    histories: Trie<QueueId>,
    has_event_history: bool,
}

impl Router {
    pub(crate) fn subscription_count(&self) -> u64 {
        self.subscriptions
    }

    /// The estimated heap size of all subscriptions, with their routes.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Whether anything may match an event. If not, events need not even be written out.
    pub(crate) fn may_want_events(&self) -> bool {
        self.event_subscriptions > 0 || self.has_event_history || self.dispatchers.may_want_events()
    }

    pub(crate) fn find(&self, filter: &FilterBuf) -> Option<RouteId> {
        self.routes.find(filter.as_str())
    }

    /// An owned `filter`, which shares its text with any other subscription to it.
    pub(crate) fn intern(&self, filter: Filter<'_>) -> FilterBuf {
        let known = self.routes.find(filter.as_str());
        known.map_or_else(|| filter.to_buf(), |id| self[id].filter.clone())
    }

    /// Warms the CPU cache for [`Self::find_matches`] on the messages among `packets`.
    #[inline]
    pub(crate) fn prefetch(&mut self, packets: &[Packet<'_>]) {
        self.routes.prefetch(packets.iter().filter_map(|packet| match packet {
            Packet::Publish(publish) => Some(publish.topic?.as_str()),
            _ => None,
        }));
    }

    #[inline]
    pub(crate) fn find_matches(&mut self, topic: Topic<'_>, matches: &mut Matches) {
        let Matches { topic_hash, routes, subscribers, dispatchers, histories } = matches;
        self.dispatchers.collect(topic, dispatchers);
        histories.clear();
        self.histories.collect(topic, histories);
        if histories.len() > 1 {
            histories.sort_unstable();
            histories.dedup();
        }
        *topic_hash = self.find_routes(topic, routes);
        subscribers.clear();
        match routes[..] {
            [] => {}
            [only] if !self[only].is_shared => subscribers.extend_from_slice(self[only].online()),
            _ => self.merge_subscribers(routes, subscribers),
        }
    }

    pub(crate) fn hash(&self, topic: Topic<'_>) -> u64 {
        self.routes.hash(topic.as_str())
    }

    /// Replaces `routes` with those that match `topic`, and returns the topic's hash.
    #[inline(always)]
    pub(crate) fn find_routes(&mut self, topic: Topic<'_>, routes: &mut Vec<RouteId>) -> u64 {
        routes.clear();
        let hash = self.hash(topic);
        // A topic spelled like a shared filter does not match that filter.
        routes.extend(
            self.routes.find_hashed(hash, topic.as_str()).filter(|id| !self[*id].is_shared),
        );
        self.patterns.collect(topic, routes);
        if !self.scopes.is_empty() {
            routes.retain(|id| !self.is_excepted(*id, topic));
        }
        hash
    }

    /// Replaces the histories' filters with these, each with the queue of its history.
    pub(crate) fn set_histories<'a>(
        &mut self,
        filters: impl Iterator<Item = (&'a FilterBuf, QueueId)>,
    ) {
        (self.histories, self.has_event_history) = Default::default();
        for (filter, queue) in filters {
            self.has_event_history |= may_match_events(filter);
            self.histories.insert(pattern(filter).unwrap_or(filter.as_filter()), queue);
        }
    }

    /// Fills `merged` with the subscribers of `routes`, keeping those of each connection together.
    /// The largest route is not sorted, so that a logger on `#` does not slow a wide fan-out.
    fn merge_subscribers(&self, routes: &[RouteId], merged: &mut Vec<Subscriber>) {
        let direct = || routes.iter().copied().filter(|id| !self[*id].is_shared);
        let Some(widest) = direct().max_by_key(|id| self[*id].online().len()) else { return };
        merged.extend(direct().filter(|id| *id != widest).flat_map(|id| self[id].online()));
        merged.sort_unstable_by_key(|subscriber| subscriber.connection);
        let narrow = merged.len();
        let overlaps = |merged: &[Subscriber], subscriber: &Subscriber| {
            merged[..narrow]
                .binary_search_by_key(&subscriber.connection, |other| other.connection)
                .is_ok()
        };
        let mut sorted = narrow;
        for subscriber in self[widest].online() {
            merged.push(*subscriber);
            if overlaps(merged, subscriber) {
                let last = merged.len() - 1;
                merged.swap(sorted, last);
                sorted += 1;
            }
        }
        merged[..sorted].sort_unstable_by_key(|subscriber| subscriber.connection);
    }

    /// Counts a subscription in its filter's route and, if it is narrowed, in those of its `feeds`.
    /// A newly created route is assumed to have records up to `end`.
    pub(crate) fn add_subscription(
        &mut self,
        subscription: &Subscription,
        feeds: Option<&[Feed]>,
        is_persistent: bool,
        end: Offset,
    ) {
        let keeps = subscription.keeps(is_persistent);
        self.add(&subscription.filter, scopes::keeps_in_own_queue(feeds, keeps), end);
        for feed in feeds.unwrap_or_default() {
            self.add_feed(&subscription.filter, feed, keeps, end);
        }
    }

    /// Undoes [`Self::add_subscription`], and returns whether that ended its filter's route.
    pub(crate) fn remove_subscription(
        &mut self,
        subscription: &Subscription,
        feeds: Option<&[Feed]>,
        is_persistent: bool,
    ) -> bool {
        let keeps = subscription.keeps(is_persistent);
        feeds.unwrap_or_default().iter().for_each(|feed| self.remove_feed(feed, keeps));
        self.remove(&subscription.filter, scopes::keeps_in_own_queue(feeds, keeps))
    }

    /// Counts one more user of a filter's route. If the route is new, its queue has no record at or
    /// past `end`.
    pub(crate) fn add(&mut self, filter: &FilterBuf, keeps: Keeps, end: Offset) {
        let id = self.find(filter).unwrap_or_else(|| {
            let is_exact = pattern(filter).is_none();
            let route =
                Route { end, is_exact, ..Route::new(filter, QueueId::named(filter.as_str())) };
            let id = self.routes.insert(route);
            if let Some(pattern) = pattern(filter) {
                self.patterns.insert(pattern, id);
            }
            id
        });
        self.subscriptions += 1;
        self.event_subscriptions += u64::from(may_match_events(filter));
        self.memory_bytes += subscription_memory_bytes(filter.as_str());
        self[id].count_in(keeps);
    }

    /// Undoes [`Self::add`], and returns whether that was the end of the route.
    pub(crate) fn remove(&mut self, filter: &FilterBuf, keeps: Keeps) -> bool {
        let Some(id) = self.find(filter) else { return false };
        self.subscriptions -= 1;
        self.event_subscriptions -= u64::from(may_match_events(filter));
        self.memory_bytes -= subscription_memory_bytes(filter.as_str());
        if !self[id].count_out(keeps) {
            return false;
        }
        self.routes.remove(id);
        if let Some(pattern) = pattern(filter) {
            self.patterns.remove(pattern, id);
        }
        true
    }

    /// Lists a subscription as online. It must have been added.
    pub(crate) fn attach(
        &mut self,
        connection: ConnectionId,
        session: SessionId,
        subscription: &Subscription,
    ) {
        let Some(route) = self.find(&subscription.filter) else { return };
        let (wanted, is_paced) = (subscription.wanted(), subscription.is_paced());
        self[route].online.insert(Subscriber { connection, session, wanted, is_paced });
    }

    pub(crate) fn detach(&mut self, connection: ConnectionId, subscription: &Subscription) {
        let Some(route) = self.find(&subscription.filter) else { return };
        self[route].online.remove(connection);
    }
}

fn pattern(filter: &FilterBuf) -> Option<Filter<'_>> {
    let filter = filter.as_filter();
    filter.shared().map(|(_, inner)| inner).or(filter.has_wildcards().then_some(filter))
}

impl Index<RouteId> for Router {
    type Output = Route;

    #[inline]
    fn index(&self, id: RouteId) -> &Route {
        &self.routes.slots[id.0 as usize]
    }
}

impl IndexMut<RouteId> for Router {
    #[inline]
    fn index_mut(&mut self, id: RouteId) -> &mut Route {
        &mut self.routes.slots[id.0 as usize]
    }
}
