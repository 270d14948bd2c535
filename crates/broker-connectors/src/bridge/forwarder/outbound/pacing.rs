//! How many messages to fetch from the core and to keep in flight, and when to send a burst.

use std::time::{Duration, Instant};

use mqtt_codec::{QoS, Version};

use super::{AHEAD_BYTES, BURST_BYTES, Context, Io, Outbound};
use crate::bridge::forwarder::Admission;

/// How many messages to prefetch from the core beyond those in flight, up to `AHEAD_BYTES`.
const AHEAD: usize = 128;
const LATEST_AHEAD: usize = 8;
/// MQTT 3 has no Receive Maximum, and a default Mosquitto drops QoS 2 messages past this many.
const UNSTATED_QOS2_WINDOW: u16 = 20;
const LONGEST_LINGER: Duration = Duration::from_millis(500);
/// How often a message that is larger than the rest of a budget is offered again.
const BUDGET_POLL: Duration = Duration::from_secs(10);
const LONG_ROUND_TRIP: Duration = Duration::from_millis(100);

impl Outbound {
    fn has_memory(&self, cx: &Context<'_>, is_trial_due: bool) -> bool {
        let (limit, parked) = (cx.held_bytes(), self.parked.len_bytes());
        let fits = self.unsent_bytes + self.window.in_flight_bytes + parked < limit;
        if is_trial_due {
            // A poison trial needs a second message, however large the first is.
            fits || (self.messages.len() < 2 && parked < limit)
        } else {
            fits && self.unsent_bytes < AHEAD_BYTES
        }
    }

    pub(super) fn is_admitted(
        &mut self,
        cx: &mut Context<'_>,
        bytes: usize,
        io: &mut impl Io,
        now: Instant,
    ) -> bool {
        let admission = io.admit(bytes, self.releasing);
        let was_over =
            std::mem::replace(&mut self.is_over_budget, admission == Admission::OverBudget);
        if self.is_over_budget {
            self.deadline = Some(now + BUDGET_POLL);
        }
        if self.is_over_budget && !was_over {
            cx.warn(format!(
                "a message of {bytes} bytes is larger than what is left of the budget; its lane \
                 waits for that to renew, or for another link"
            ));
        }
        admission == Admission::Now
    }

    pub(super) fn size_core_window(&mut self, cx: &mut Context<'_>, io: &mut impl Io) {
        let (limit, round_trip) = (most_in_flight(cx), self.window.round_trip());
        if self.window.in_flight >= most_unanswered(cx)
            && self.window.has_room_for_burst()
            && !cx.remote.is_trunk
            && round_trip >= LONG_ROUND_TRIP
            && !std::mem::replace(&mut cx.run.has_warned_of_window, true)
        {
            tracing::warn!(
                limit,
                ?round_trip,
                "the limit on messages in flight may keep the link from filling; it is the lower \
                 of max_inflight and the remote broker's Receive Maximum",
            );
        }
        let is_trial_due = cx.run.poison.is_trial_due();
        let busy = self.window.in_flight + self.releasing;
        let wanted = match cx.plan.lane.latest_only {
            // What is fetched can no longer be replaced.
            true if !cx.remote.is_trunk => busy + LATEST_AHEAD,
            // Rounded up, so that the core's window seldom has to be changed.
            _ => (busy + AHEAD).next_multiple_of(AHEAD / 2),
        };
        let wanted = if is_trial_due { wanted } else { wanted.min(limit.into()) };
        let window = (wanted + self.parked.len()).try_into().unwrap_or(u16::MAX);
        let window = if self.has_memory(cx, is_trial_due) { window } else { 0 };
        let stale = &mut cx.run.stale;
        let window = cx.releaser.limit_window(stale, window, self.finished, io);
        if std::mem::replace(&mut self.core_window, window) != window {
            io.set_window(window);
        }
    }

    /// Until when to wait for a larger burst, which compresses better. Near the limit on messages
    /// in flight the wait is shorter, since there it lowers the throughput.
    pub(super) fn linger(&self, cx: &Context<'_>) -> Option<Instant> {
        let is_near_limit = 2 * (self.messages.len() + self.releasing) >= most_in_flight(cx).into();
        let is_worth_it = cx.remote.is_compressed
            && !cx.remote.is_trunk
            && cx.plan.rank + 1 == cx.plan.mappings.len()
            && self.window.in_flight > 0
            && self.unsent_bytes > 0
            && (is_near_limit || self.unsent_bytes < BURST_BYTES);
        let linger = self.window.round_trip() / if is_near_limit { 8 } else { 2 };
        is_worth_it.then(|| self.last_burst + linger.min(LONGEST_LINGER))
    }
}

/// The most messages that may await PUBACK or PUBREC. At QoS 2 it is half the limit, which leaves
/// the rest for the PUBREL round trip; otherwise the link would idle while PUBRELs are answered.
pub(super) fn most_unanswered(cx: &Context<'_>) -> usize {
    let is_qos2 = cx.plan.bridge.qos.min(cx.remote.max_qos) == QoS::ExactlyOnce;
    usize::from(most_in_flight(cx)).div_ceil(if is_qos2 { 2 } else { 1 })
}

/// The remote broker's Receive Maximum, or less [MQTT5-3.3.4-7].
pub(super) fn most_in_flight(cx: &Context<'_>) -> u16 {
    let is_unstated = cx.remote.version < Version::V5 && cx.plan.bridge.qos == QoS::ExactlyOnce;
    let remote = if is_unstated { UNSTATED_QOS2_WINDOW } else { cx.remote.receive_maximum };
    remote.min(cx.plan.bridge.max_inflight.get())
}
