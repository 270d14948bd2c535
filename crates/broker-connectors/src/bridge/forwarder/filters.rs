//! The bridge's subscriptions at the remote broker.
//!
//! UNSUBSCRIBE lets a broker drop the messages queued for the filter [MQTT-3.10.4], and MQTT cannot
//! ask whether there are any. So a filter removed from the settings is unsubscribed only once the
//! remote broker is quiet, and its messages are accepted until it is quiet again after the
//! UNSUBACK. Steady traffic looks like a backlog, so each of those waits has a limit.
//!
//! A message that matches the filters of two lanes comes on both. The less urgent one *cedes* it,
//! and throws its copy away. But what was queued before the other lane subscribed has no other copy.
//! So a lane cedes a filter only once the other has subscribed, and the remote broker is then quiet.

use std::time::{Duration, Instant};

use mqtt_codec::{FilterBuf, QoS, ReasonCode, Version};

use super::inbound::Inbound;
use super::requests::Request;
use super::{Context, Io, Ping, subscription_options};
use crate::bridge::mapping::overlap;

/// The remote broker is *quiet* after this many pause-then-ping rounds with no message. The first
/// PINGRESP proves that it has every acknowledgement, and so is free to send more.
const QUIET_ROUNDS: u32 = 2;
const PAUSE: Duration = Duration::from_secs(1);
/// How often a new session looks whether the more urgent lanes have subscribed.
const HOLD_POLL: Duration = Duration::from_millis(5);
/// A wait for quiet is abandoned after this many seconds in which messages came.
pub(super) const MAX_BUSY_SECS: u32 = 3600;

/// The progress of unsubscribing removed filters, kept from one connection to the next.
#[derive(Default)]
pub(super) struct Removal {
    busy_secs: u32,
    is_unsubscribed: bool,
    /// Whether the session is new, and its first SUBSCRIBE is still held back.
    is_held: bool,
}

#[derive(Default)]
pub(super) struct Filters {
    pub(super) has_begun: bool,
    held_until: Option<Instant>,
    stage: Stage,
    quiet_rounds: u32,
    pub(super) ping_at: Option<Instant>,
    /// While a ping is unanswered, whether all has been quiet since it was sent.
    ping: Option<bool>,
    /// How many incoming messages had been answered at the last pump.
    answered: usize,
    /// Messages before this time add nothing to `busy_secs`, so each second counts once.
    busy_until: Option<Instant>,
    /// When to ask whether an MQTT 3 broker is ignoring a SUBSCRIBE at QoS 2, as AWS IoT Core does.
    pub(super) doubt_at: Option<Instant>,
}

#[derive(Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Done,
    Draining,
    Unsubscribing,
    Unsubscribed,
}

impl Filters {
    /// Subscribes once per connection, if the remote session may lack a filter.
    pub(super) fn begin(&mut self, cx: &mut Context<'_>, io: &mut impl Io, now: Instant) {
        if self.has_begun {
            return;
        }
        if !cx.run.is_subscribed && !cx.remote.has_session {
            cx.run.siblings.subscribed.lock().remove(&cx.plan.rank);
        }
        if !cx.remote.has_session || cx.run.removal.is_held {
            // Nothing waits in a new session. So it subscribes after the more urgent lanes, and cedes
            // at once to those that have succeeded.
            let until = *self.held_until.get_or_insert(now + cx.plan.bridge.timeout / 2);
            let (ceded, is_awaited) = first_ceded(cx);
            cx.run.removal.is_held = is_awaited && now < until;
            self.ping_at = cx.run.removal.is_held.then_some(now + HOLD_POLL);
            if cx.run.removal.is_held {
                return;
            }
            if std::mem::replace(&mut cx.ceded, ceded) != cx.ceded {
                io.cede(&cx.ceded);
            }
        }
        self.has_begun = true;
        let (wanted, removed) = (&cx.plan.mapping.remote_filters, removed(cx));
        // A session that may have been restored may also have a removed filter again.
        cx.run.removal.is_unsubscribed &= cx.run.is_subscribed;
        if !removed.is_empty() && cx.run.removal.is_unsubscribed {
            self.stage = Stage::Unsubscribed;
        } else if !removed.is_empty() {
            let filters = Vec::from_iter(removed.iter().map(FilterBuf::as_str));
            tracing::info!(
                ?filters,
                "fetching what waits for removed filters before unsubscribing"
            );
            self.stage = Stage::Draining;
        } else if has_more_to_cede(cx) {
            self.stage = Stage::Draining;
        }
        if !cx.run.is_subscribed && !wanted.is_empty() {
            let options =
                subscription_options(cx.plan.bridge.qos.min(cx.remote.max_qos), cx.remote.version);
            let is_unproven = options.qos == QoS::ExactlyOnce
                && cx.remote.version < Version::V5
                && cx.run.has_qos2.is_none();
            self.doubt_at = is_unproven.then_some(now + cx.plan.bridge.timeout / 2);
            if let Err(cause) = cx.requests.subscribe(Request::AddFilters, wanted, options, io) {
                cx.warn(format!("cannot subscribe at the remote broker: {cause}"));
            }
        }
    }

    /// Watches for quiet, and then takes the next step in unsubscribing removed filters.
    pub(super) fn pump(
        &mut self,
        cx: &mut Context<'_>,
        inbound: &mut Inbound,
        io: &mut impl Io,
        now: Instant,
    ) {
        let is_busy = inbound.take_is_busy();
        let has_taken = std::mem::replace(&mut self.answered, inbound.answered) != self.answered;
        if self.doubt_at.take_if(|at| *at <= now).is_some() {
            cx.ping(Ping::Qos2, io);
        }
        if matches!(self.stage, Stage::Done | Stage::Unsubscribing) {
            return;
        }
        if !have_heirs_subscribed(cx) {
            return self.ping_at = Some(now + PAUSE);
        }
        if is_busy {
            (self.quiet_rounds, self.ping_at, self.ping) = (0, None, self.ping.map(|_| false));
        }
        if has_taken && self.busy_until.is_none_or(|end| end <= now) {
            self.busy_until = Some(now + Duration::from_secs(1));
            cx.run.removal.busy_secs += 1;
        }
        let is_overdue = cx.run.removal.busy_secs >= MAX_BUSY_SECS && !removed(cx).is_empty();
        if is_overdue && self.stage == Stage::Draining {
            cx.warn(
                "unsubscribing removed filters after an hour of messages with no pause; if any \
                 still wait for those filters, the remote broker may drop them"
                    .into(),
            );
        }
        if self.quiet_rounds == QUIET_ROUNDS && has_more_to_cede(cx) {
            cx.ceded.retain(|filter| !cx.plan.urgent_inbound.contains(filter));
            cx.ceded.extend(cx.plan.urgent_inbound.iter().cloned());
            io.cede(&cx.ceded);
        }
        if is_overdue || self.quiet_rounds == QUIET_ROUNDS {
            (self.quiet_rounds, self.ping_at, cx.run.removal.busy_secs) = (0, None, 0);
            self.advance(cx, io);
        } else if self.ping.is_none() && *self.ping_at.get_or_insert(now + PAUSE) <= now {
            (self.ping_at, self.ping) = (None, Some(true));
            cx.ping(Ping::Filters, io);
        }
    }

    pub(super) fn handle_pingresp(&mut self) {
        self.quiet_rounds += u32::from(self.ping.take() == Some(true));
    }

    pub(super) fn handle_suback(&mut self, cx: &mut Context<'_>, reasons: &[ReasonCode]) {
        if cx.remote.version < Version::V5 && cx.plan.bridge.qos == QoS::ExactlyOnce {
            (self.doubt_at, cx.run.has_qos2) = (None, cx.run.has_qos2.or(Some(true)));
        }
        let (plan, mut is_granted) = (cx.plan, true);
        for (filter, &reason) in plan.mapping.remote_filters.iter().zip(reasons) {
            let filter = filter.as_str();
            if reason.is_error() {
                is_granted = false;
                cx.warn(format!(
                    "the remote broker refused the subscription to {filter:?}: {reason}"
                ));
            } else if reason != ReasonCode::granted(plan.bridge.qos) {
                tracing::warn!(
                    ?filter,
                    qos = reason.get(),
                    "the remote broker sends at a lower QoS"
                );
            }
        }
        cx.run.is_subscribed = is_granted;
        cx.run.siblings.subscribed.lock().extend(is_granted.then_some(plan.rank));
    }

    pub(super) fn handle_unsuback(&mut self, cx: &mut Context<'_>) {
        (self.stage, cx.run.removal.is_unsubscribed) = (Stage::Unsubscribed, true);
    }

    fn advance(&mut self, cx: &mut Context<'_>, io: &mut impl Io) {
        if std::mem::take(&mut self.stage) == Stage::Unsubscribed || removed(cx).is_empty() {
            cx.session.filters.clone_from(&cx.plan.mapping.remote_filters);
            cx.is_unrecorded = true;
            return;
        }
        match cx.requests.unsubscribe(Request::RemoveFilters, &removed(cx), io) {
            Ok(()) => self.stage = Stage::Unsubscribing,
            Err(cause) => cx.warn(format!("cannot unsubscribe at the remote broker: {cause}")),
        }
    }
}

fn removed(cx: &Context<'_>) -> Vec<FilterBuf> {
    let wanted = &cx.plan.mapping.remote_filters;
    cx.session.filters.iter().filter(|filter| !wanted.contains(filter)).cloned().collect()
}

/// The filters that more urgent lanes have subscribed to, and whether a lane on this link has yet to.
fn first_ceded(cx: &Context<'_>) -> (Vec<FilterBuf>, bool) {
    let subscribed = cx.run.siblings.subscribed.lock();
    let has = |rank: &usize, filter: &FilterBuf| {
        *rank < cx.plan.rank && cx.plan.mappings[*rank].remote_filters.contains(filter)
    };
    let urgent = cx.plan.urgent_inbound.iter().cloned();
    let (ceded, rest): (Vec<_>, Vec<_>) =
        urgent.partition(|filter| subscribed.iter().any(|rank| has(rank, filter)));
    (ceded, rest.iter().any(|filter| cx.carried.iter().any(|rank| has(rank, filter))))
}

fn has_more_to_cede(cx: &Context<'_>) -> bool {
    cx.plan.urgent_inbound.iter().any(|filter| !cx.ceded.contains(filter))
}

/// Whether every other lane that is to take over some of this one's topics has subscribed.
fn have_heirs_subscribed(cx: &Context<'_>) -> bool {
    let (removed, subscribed) = (removed(cx), cx.run.siblings.subscribed.lock());
    let is_inherited = |filter: &FilterBuf| {
        removed.iter().any(|old| overlap(old, filter))
            || (cx.plan.urgent_inbound.contains(filter) && !cx.ceded.contains(filter))
    };
    cx.plan.mappings.iter().enumerate().all(|(rank, other)| {
        rank == cx.plan.rank
            || subscribed.contains(&rank)
            || !other.remote_filters.iter().any(is_inherited)
    })
}
