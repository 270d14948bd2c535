//! Forwards messages from the core to the remote broker.
//!
//! Messages are acknowledged to the core in the order that it delivered them. One that the remote
//! broker cannot accept yet is retried from here, and holds back the acknowledgements behind it.

mod pacing;
mod trial;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use mqtt_client::Backoff;
use mqtt_codec::{Ack, Delivery, Packet, PacketId, Publish, QoS, ReasonCode};

use self::pacing::{most_in_flight, most_unanswered};
use super::message::{Message, Stage};
use super::parked::Parked;
use super::window::Window;
use super::{Context, Io, Ping, echo};

/// The most bytes of unsent messages to fetch from the core.
const AHEAD_BYTES: usize = 1 << 20;
/// How many times to send a message that the remote broker refuses without a specific reason.
const ATTEMPTS: u32 = 3;
/// On a compressed link, a smaller burst waits up to half a round trip for more messages.
const BURST_BYTES: usize = 8 << 10;
const SHORTEST_LINGER: Duration = Duration::from_millis(5);
/// How long a poison trial waits for the core to deliver a canary (see `poison`) to send first.
const CANARY_WAIT: Duration = Duration::from_millis(500);
/// The largest accepted message that is kept for use as a canary.
const MAX_CANARY_BYTES: usize = 64 << 10;

pub(super) struct Outbound {
    messages: VecDeque<Message>,
    /// The index in `messages` from which to look for unsent ones.
    next: usize,
    unsent_bytes: usize,
    /// The most messages in flight. It drops to one after a refusal, and each answer adds one.
    slow_start: usize,
    window: Window,
    /// While set, sending pauses until this time has come and nothing is in flight.
    paused_until: Option<Instant>,
    backoff: Backoff,
    pub(super) is_remote_full: bool,
    is_on_trial: bool,
    is_over_budget: bool,
    last_burst: Instant,
    deadline: Option<Instant>,
    /// For each unanswered ping, how many messages sent at QoS 0 its response acknowledges.
    awaiting_ping: VecDeque<usize>,
    /// QoS 0 messages sent since the last ping.
    unpinged: usize,
    /// The core's PUBRELs, not yet forwarded.
    pub(super) releases: Vec<PacketId>,
    /// QoS 2 deliveries between PUBREC and PUBCOMP.
    releasing: usize,
    parked: Parked,
    core_window: u16,
    /// How many deliveries have been fully acknowledged to the core.
    finished: u64,
    /// New deliveries that have yet to be checked against `RunState::repeats_end`.
    uncounted: Vec<PacketId>,
}

impl Outbound {
    pub(super) fn new(cx: &mut Context<'_>, releases: Vec<PacketId>, now: Instant) -> Self {
        let poison = &mut cx.run.poison;
        poison.begin_connection();
        let wait = poison.pause().filter(|_| !poison.is_trial_due());
        Self {
            messages: VecDeque::new(),
            next: 0,
            unsent_bytes: 0,
            slow_start: if poison.sends_alone() { 1 } else { usize::MAX },
            window: Window::new(),
            paused_until: wait.map(|wait| now + wait),
            backoff: cx.plan.backoff(),
            is_remote_full: false,
            is_on_trial: false,
            is_over_budget: false,
            last_burst: now,
            deadline: None,
            awaiting_ping: VecDeque::new(),
            unpinged: 0,
            releasing: releases.len(),
            releases,
            parked: Parked::default(),
            core_window: 0,
            finished: 0,
            uncounted: Vec::new(),
        }
    }

    pub(super) fn is_sending(&self) -> bool {
        self.window.in_flight + self.releasing > 0
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline.into_iter().chain(self.parked.deadline()).min()
    }

    pub(super) fn handle_publish(
        &mut self,
        cx: &mut Context<'_>,
        publish: &Publish<'_>,
        now: Instant,
    ) {
        // QoS 0 comes only if `keep_qos0` is off. No window limits it, so any excess is dropped.
        if publish.delivery == Delivery::AtMostOnce
            && self.unsent_bytes >= AHEAD_BYTES.min(cx.held_bytes())
        {
            cx.counters.dropped += 1;
            return;
        }
        let mut message = Message::new(publish, cx, now);
        if message.dup {
            let is_qos2 = message.link_delivery(&cx.remote).qos() == QoS::ExactlyOnce;
            cx.counters.repeats += u64::from(!is_qos2);
        } else if cx.run.repeats_end.is_some() {
            self.uncounted.extend(message.delivery.packet_id());
        }
        message.tag = echo::expect(cx, &message.remote_topic, &message.payload, message.dup);
        let poison = &cx.run.poison;
        if self.messages.is_empty() && poison.is_trial_due() && poison.last_accepted.is_none() {
            self.paused_until = Some(now + CANARY_WAIT);
        }
        match cx.run.parked_stages.take(&message) {
            Some(saved) => (message.stage, message.refusals) = saved,
            None => self.unsent_bytes += message.len_bytes(),
        }
        self.messages.push_back(message);
    }

    pub(super) fn handle_pubcomp(&mut self, cx: &mut Context<'_>, id: PacketId) {
        if !cx.releaser.handle_pubcomp(id) {
            cx.run.stale.recent.insert(id);
            self.complete(cx, id);
        }
    }

    /// Acknowledges a delivery to the core. At QoS 2 the core then sends PUBREL.
    pub(super) fn acknowledge(&mut self, cx: &mut Context<'_>, delivery: Delivery) {
        match delivery {
            Delivery::AtMostOnce => {}
            Delivery::AtLeastOnce(id) => {
                self.finished += 1;
                cx.to_core.push(&Packet::PubAck(Ack::new(id)));
            }
            Delivery::ExactlyOnce(id) => {
                self.releasing += 1;
                cx.to_core.push(&Packet::PubRec(Ack::new(id)));
            }
        }
    }

    fn complete(&mut self, cx: &mut Context<'_>, id: PacketId) {
        (self.releasing, self.finished) = (self.releasing.saturating_sub(1), self.finished + 1);
        cx.to_core.push(&Packet::PubComp(Ack::new(id)));
    }

    pub(super) fn handle_answer(&mut self, cx: &mut Context<'_>, ack: &Ack<'_>, now: Instant) {
        let id = Some(ack.packet_id);
        let is_answered =
            |message: &Message| message.is_sent() && message.delivery.packet_id() == id;
        if let Some(index) = self.messages.iter().position(is_answered) {
            self.answer(cx, index, ack.reason, now);
        }
    }

    pub(super) fn handle_pingresp(&mut self, cx: &mut Context<'_>, now: Instant) {
        let count = self.awaiting_ping.pop_front().unwrap_or(0);
        let is_qos0 = |message: &Message| {
            message.is_sent() && message.link_delivery(&cx.remote) == Delivery::AtMostOnce
        };
        let sent = (0..self.messages.len()).filter(|index| is_qos0(&self.messages[*index]));
        for index in Vec::from_iter(sent.take(count)) {
            self.answer(cx, index, ReasonCode::SUCCESS, now);
        }
    }

    pub(super) fn pump(&mut self, cx: &mut Context<'_>, io: &mut impl Io, now: Instant) {
        io.note_in_flight(self.window.in_flight, now);
        self.count_repeats(cx, io);
        for id in std::mem::take(&mut self.releases) {
            let has_qos2 = cx.remote.max_qos == QoS::ExactlyOnce;
            if !has_qos2 || io.send(&Packet::PubRel(Ack::new(id))).is_err() {
                self.complete(cx, id);
            }
        }
        while let Some(message) = self.parked.retry(cx, io, now) {
            self.finish(cx, message);
        }
        self.finish_oldest(cx, io, now);
        self.deadline = None;
        self.send(cx, io, now);
        self.finish_oldest(cx, io, now);
        if self.window.in_flight == 0 {
            self.deadline = self.deadline.or(self.paused_until);
        }
        self.size_core_window(cx, io);
    }

    fn count_repeats(&mut self, cx: &mut Context<'_>, io: &mut impl Io) {
        let deliveries = std::mem::take(&mut self.uncounted);
        if let Some(end) = cx.run.repeats_end.filter(|_| !deliveries.is_empty()) {
            let older = io.count_stored_before(&deliveries, end);
            cx.counters.repeats += older as u64;
            cx.run.repeats_end = (older == deliveries.len()).then_some(end);
        }
    }

    fn send(&mut self, cx: &mut Context<'_>, io: &mut impl Io, now: Instant) {
        self.paused_until.take_if(|until| *until <= now && self.window.in_flight == 0);
        if self.paused_until.is_some() || self.is_on_trial {
            return;
        }
        let in_flight = self.window.in_flight;
        if let Some(canary) = self.pick_canary(cx) {
            self.send_one(cx, canary, io, now);
            self.is_on_trial = self.window.in_flight > 0;
        }
        self.deadline = self.linger(cx).filter(|until| *until > now + SHORTEST_LINGER);
        let unreleased = usize::from(most_in_flight(cx)).saturating_sub(self.releasing);
        let most = self.slow_start.min(most_unanswered(cx)).min(unreleased);
        // A trunk has its own window, and so do lanes that share a link without one.
        let is_paced = !cx.remote.is_trunk && cx.plan.mappings.len() == 1;
        let may_start = self.deadline.is_none()
            && !self.is_on_trial
            && (!is_paced || self.window.has_room_for_burst());
        while may_start
            && self.window.in_flight < most
            && (!is_paced || self.window.has_room())
            && let Some(message) = self.messages.get(self.next)
        {
            if message.stage == Stage::Unsent {
                if !self.is_admitted(cx, message.len_bytes(), io, now) {
                    break;
                }
                self.send_one(cx, self.next, io, now);
            }
            self.next += 1;
        }
        if self.window.in_flight > in_flight {
            self.last_burst = now;
        }
        if self.unpinged > 0 {
            self.awaiting_ping.push_back(std::mem::take(&mut self.unpinged));
            cx.ping(Ping::Outbound, io);
        }
    }

    fn send_one(&mut self, cx: &Context<'_>, index: usize, io: &mut impl Io, now: Instant) {
        let message = &mut self.messages[index];
        self.unsent_bytes -= message.len_bytes();
        message.stage = if message.has_expired(now) {
            Stage::Expired
        } else if let Err(cause) = message.send(&cx.remote, io, now) {
            Stage::Rejected(cause)
        } else {
            self.unpinged += usize::from(message.link_delivery(&cx.remote) == Delivery::AtMostOnce);
            io.note_sent(message.len_bytes(), now);
            Stage::Sent(self.window.on_sent(message.len_bytes(), now))
        };
    }

    fn answer(&mut self, cx: &mut Context<'_>, index: usize, reason: ReasonCode, now: Instant) {
        let (message, has_overtaken) = (&mut self.messages[index], index > self.next);
        let Stage::Sent(flight) = message.stage else { return };
        self.window.on_acked(flight, now);
        let qos = message.link_delivery(&cx.remote).qos();
        let is_qos2 = qos == QoS::ExactlyOnce;
        let is_held = reason == ReasonCode::PACKET_IDENTIFIER_IN_USE && is_qos2 && message.dup;
        let is_accepted = !reason.is_error() || is_held;
        if std::mem::take(&mut self.is_on_trial) {
            cx.run.poison.end_trial(reason != ReasonCode::QUOTA_EXCEEDED);
            // After the canary, the suspect must be sent alone.
            self.slow_start = 0;
        }
        message.stage = match reason {
            _ if message.is_copy => Stage::Accepted,
            // It overtook an earlier message, so resend it after that one, to end on the newest.
            _ if is_accepted && has_overtaken && qos == QoS::AtLeastOnce => Stage::Unsent,
            _ if is_accepted => Stage::Accepted,
            ReasonCode::QUOTA_EXCEEDED | ReasonCode::PACKET_IDENTIFIER_IN_USE => Stage::Unsent,
            ReasonCode::UNSPECIFIED_ERROR | ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR
                if message.refusals + 1 < ATTEMPTS =>
            {
                message.refusals += 1;
                Stage::Unsent
            }
            _ => {
                message.refusals += 1;
                Stage::Rejected(format!("the remote broker answered: {reason}"))
            }
        };
        let is_unsent = message.stage == Stage::Unsent;
        if is_unsent {
            // A refusal has freed its packet id [MQTT5-4.4.0-2].
            message.dup &= is_accepted;
            cx.counters.repeats += u64::from(is_accepted);
            (self.unsent_bytes, self.next) =
                (self.unsent_bytes + message.len_bytes(), self.next.min(index));
        }
        if is_unsent && !is_accepted && self.paused_until.is_none() {
            // Retry a large message less often, since each attempt sends all of it.
            let sending = (now - flight.began).saturating_sub(self.window.round_trip());
            let sending = if message.len_bytes() > BURST_BYTES { sending } else { Duration::ZERO };
            self.paused_until = Some(now + self.backoff.next_delay().max(4 * sending));
            self.slow_start = 1;
        } else if self.paused_until.is_none() {
            self.slow_start = self.slow_start.saturating_add(1);
        }
        self.slow_start = self.slow_start.max(1);
        if reason == ReasonCode::QUOTA_EXCEEDED
            && !std::mem::replace(&mut self.is_remote_full, true)
        {
            cx.warn("the remote broker is full; waiting for it".into());
        }
    }

    /// Finishes the oldest messages, up to the first whose outcome is not known yet.
    fn finish_oldest(&mut self, cx: &mut Context<'_>, io: &mut impl Io, now: Instant) {
        let is_known =
            |message: &mut Message| !matches!(message.stage, Stage::Unsent | Stage::Sent(_));
        while let Some(message) = self.messages.pop_front_if(is_known) {
            self.next = self.next.saturating_sub(1);
            if message.is_copy {
                continue;
            }
            cx.run.poison.clear();
            let done = match message.stage {
                Stage::Rejected(_) => self.parked.dead_letter_or_park(cx, message, io, now),
                Stage::Expired => {
                    tracing::info!(topic = ?message.topic.as_str(), "dropping a message that expired");
                    cx.counters.dropped += 1;
                    Some(message)
                }
                _ => {
                    cx.counters.sent += 1;
                    Some(message)
                }
            };
            done.into_iter().for_each(|message| self.finish(cx, message));
        }
    }

    /// Acknowledges a message to the core. At QoS 2 even a rejected one goes on to PUBREL, since
    /// the remote broker may hold its packet id.
    fn finish(&mut self, cx: &mut Context<'_>, message: Message) {
        if message.delivery == Delivery::AtMostOnce {
            return;
        }
        self.acknowledge(cx, message.delivery);
        (cx.has_progressed, cx.forwarded) = (true, cx.forwarded + 1);
        if message.stage != Stage::Accepted {
            cx.run.siblings.echoes.lock().take(&message.remote_topic, &message.payload);
            return;
        }
        self.is_remote_full &= self.paused_until.is_some();
        self.backoff.reset();
        let may_repeat =
            message.delivery.qos() == QoS::AtLeastOnce && message.len_bytes() <= MAX_CANARY_BYTES;
        cx.run.poison.last_accepted = may_repeat.then_some(message);
    }
}
