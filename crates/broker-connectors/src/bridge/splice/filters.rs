//! The bridge's subscriptions at the remote broker.
//!
//! UNSUBSCRIBE lets a broker drop what waits for the filter [MQTT-3.10.4], and MQTT cannot ask
//! whether anything does. So a filter that has left the settings stays until the remote broker has
//! fallen quiet, and its messages are taken until it falls quiet again after the UNSUBACK. Steady
//! traffic cannot be told from a backlog, so each of those waits has a limit.

use std::time::{Duration, Instant};

use mqtt_codec::{FilterBuf, ReasonCode, SubAck};

use super::inbound::Inbound;
use super::requests::{Request, Requests};
use super::{Ends, Ping, Shared, subscription_options};

/// The remote broker is quiet once it has sent no message through this many pauses, each followed by
/// a ping. The first answer shows that it has every acknowledgement, and so room to send.
const QUIET_ROUNDS: u32 = 2;
const PAUSE: Duration = Duration::from_secs(1);
/// A wait for quiet ends once messages have been taken in this many different seconds.
pub(super) const MAX_BUSY_SECS: u32 = 3600;

/// How far the removed filters have come, from one connection to the next.
#[derive(Default)]
pub(super) struct Removal {
    busy_secs: u32,
    is_unsubscribed: bool,
}

#[derive(Default)]
pub(super) struct Filters {
    has_begun: bool,
    stage: Stage,
    quiet_rounds: u32,
    ping_at: Option<Instant>,
    /// While a ping is unanswered, whether all has been quiet since it was sent.
    ping: Option<bool>,
    /// How many incoming messages had been answered at the last pump.
    answered: usize,
    /// The end of the last second that was counted as busy.
    busy_until: Option<Instant>,
}

/// How far the removed filters have come.
#[derive(Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Done,
    Draining,
    Unsubscribing,
    Unsubscribed,
}

impl Filters {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.ping_at
    }

    /// Subscribes, if this connection has yet to and the session may lack a filter.
    pub(super) fn begin(
        &mut self,
        shared: &mut Shared<'_>,
        requests: &mut Requests,
        ends: &mut impl Ends,
    ) {
        if std::mem::replace(&mut self.has_begun, true) {
            return;
        }
        let (wanted, removed) = (&shared.plan.mapping.remote_filters, removed(shared));
        // A session that may lack a filter may also have a removed one back.
        shared.memory.removal.is_unsubscribed &= shared.memory.is_subscribed;
        if !removed.is_empty() && shared.memory.removal.is_unsubscribed {
            self.stage = Stage::Unsubscribed;
        } else if !removed.is_empty() {
            let filters = Vec::from_iter(removed.iter().map(FilterBuf::as_str));
            tracing::info!(
                ?filters,
                "fetching what waits for removed filters before unsubscribing"
            );
            self.stage = Stage::Draining;
        }
        if !shared.memory.is_subscribed && !wanted.is_empty() {
            let options = subscription_options(shared.plan.bridge.qos, shared.far.version);
            if let Err(cause) = requests.subscribe(Request::AddFilters, wanted, options, ends) {
                shared.complain(format!("cannot subscribe at the far end: {cause}"));
            }
        }
    }

    /// Takes the removed filters a step on.
    pub(super) fn pump(
        &mut self,
        shared: &mut Shared<'_>,
        requests: &mut Requests,
        inbound: &mut Inbound,
        ends: &mut impl Ends,
        now: Instant,
    ) {
        let is_busy = inbound.take_is_busy();
        let has_taken = std::mem::replace(&mut self.answered, inbound.answered()) != self.answered;
        if matches!(self.stage, Stage::Done | Stage::Unsubscribing) {
            return;
        }
        if is_busy {
            (self.quiet_rounds, self.ping_at, self.ping) = (0, None, self.ping.map(|_| false));
        }
        if has_taken && self.busy_until.is_none_or(|end| end <= now) {
            self.busy_until = Some(now + Duration::from_secs(1));
            shared.memory.removal.busy_secs += 1;
        }
        let is_overdue = shared.memory.removal.busy_secs >= MAX_BUSY_SECS;
        if is_overdue && self.stage == Stage::Draining {
            shared.complain(
                "unsubscribing removed filters after an hour of messages with no pause; if any \
                 still wait for those filters, the far end may drop them"
                    .into(),
            );
        }
        if is_overdue || self.quiet_rounds == QUIET_ROUNDS {
            (self.quiet_rounds, self.ping_at, shared.memory.removal.busy_secs) = (0, None, 0);
            self.advance(shared, requests, ends);
        } else if self.ping.is_none() && *self.ping_at.get_or_insert(now + PAUSE) <= now {
            (self.ping_at, self.ping) = (None, Some(true));
            shared.ping(Ping::Filters, ends);
        }
    }

    pub(super) fn handle_confirmed(&mut self) {
        self.quiet_rounds += u32::from(self.ping.take() == Some(true));
    }

    pub(super) fn handle_suback(&mut self, shared: &mut Shared<'_>, ack: &SubAck<'_>) {
        let (plan, mut is_granted) = (shared.plan, true);
        for (filter, &reason) in plan.mapping.remote_filters.iter().zip(&ack.reasons) {
            let filter = filter.as_str();
            if reason.is_error() {
                is_granted = false;
                shared.complain(format!(
                    "the far end refused the subscription to {filter:?}: {reason}"
                ));
            } else if reason != ReasonCode::granted(plan.bridge.qos) {
                tracing::warn!(?filter, qos = reason.get(), "the far end sends at a lower QoS");
            }
        }
        shared.memory.is_subscribed = is_granted;
    }

    pub(super) fn handle_unsuback(&mut self, shared: &mut Shared<'_>) {
        (self.stage, shared.memory.removal.is_unsubscribed) = (Stage::Unsubscribed, true);
    }

    fn advance(&mut self, shared: &mut Shared<'_>, requests: &mut Requests, ends: &mut impl Ends) {
        if std::mem::take(&mut self.stage) == Stage::Unsubscribed {
            shared.session.filters.clone_from(&shared.plan.mapping.remote_filters);
            shared.is_unrecorded = true;
            return;
        }
        match requests.unsubscribe(Request::RemoveFilters, &removed(shared), ends) {
            Ok(()) => self.stage = Stage::Unsubscribing,
            Err(cause) => shared.complain(format!("cannot unsubscribe at the far end: {cause}")),
        }
    }
}

fn removed(shared: &Shared<'_>) -> Vec<FilterBuf> {
    let wanted = &shared.plan.mapping.remote_filters;
    shared.session.filters.iter().filter(|filter| !wanted.contains(filter)).cloned().collect()
}
