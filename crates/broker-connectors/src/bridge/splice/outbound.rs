//! From the core to the far end.
//!
//! The core hears of each message's fate in the order that it gave them. A message that the far end
//! cannot take now stays here, is sent again, and nothing behind it is let go before it is.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use mqtt_client::{Backoff, Error};
use mqtt_codec::{Ack, Delivery, Packet, PacketId, Publish, QoS, ReasonCode, Topic, Version};

use super::parcel::{Parcel, Stage};
use super::parked::Parked;
use super::suspicion::Hangup;
use super::window::Window;
use super::{Ends, Ping, Shared, backoff};

/// How many messages are fetched ahead of those on their way, unless they come to this many bytes.
const AHEAD: usize = 128;
const AHEAD_BYTES: usize = 1 << 20;
/// MQTT 3 has no Receive Maximum, and past this many at QoS 2 a default Mosquitto drops them.
const UNSTATED_QOS2_WINDOW: u16 = 20;
/// How often a message is sent that the far end refuses without saying why.
const ATTEMPTS: u32 = 3;
/// On a compressed link, less than this waits up to half a round trip for company.
const BURST_BYTES: usize = 8 << 10;
const SHORTEST_LINGER: Duration = Duration::from_millis(5);
const LONGEST_LINGER: Duration = Duration::from_millis(500);
const LONG_ROUND_TRIP: Duration = Duration::from_millis(100);
/// How long a trial waits, once it has the suspect, for the core to hand over witnesses.
const GATHERING: Duration = Duration::from_millis(500);
/// The largest message that is kept as a witness.
const WITNESS_BYTES: usize = 64 << 10;

pub(super) struct Outbound {
    parcels: VecDeque<Parcel>,
    /// No parcel before this one is unsent.
    next: usize,
    unsent_bytes: usize,
    /// The most parcels on their way. After trouble it starts at one, and each answer adds one.
    ramp: usize,
    window: Window,
    /// Nothing is sent before then, nor while any parcel is on its way.
    hold: Option<Instant>,
    backoff: Backoff,
    is_far_end_full: bool,
    is_on_trial: bool,
    last_burst: Instant,
    deadline: Option<Instant>,
    /// How many parcels of each burst went at QoS 0, for which the answer to a ping must do.
    unconfirmed: VecDeque<usize>,
    unasked: usize,
    releases: Vec<PacketId>,
    /// QoS 2 deliveries between PUBREC and PUBCOMP.
    releasing: usize,
    parked: Parked,
    core_window: u16,
    /// How many deliveries the core has been told the end of.
    finished: u64,
    /// New deliveries, of which it is yet to be asked whether they may be repeats.
    uncounted: Vec<PacketId>,
}

impl Outbound {
    pub(super) fn new(shared: &mut Shared<'_>, releases: Vec<PacketId>, now: Instant) -> Self {
        let suspicion = &mut shared.memory.suspicion;
        suspicion.begin_connection();
        let wait = suspicion.pause().filter(|_| !suspicion.is_trial_due());
        Self {
            parcels: VecDeque::new(),
            next: 0,
            unsent_bytes: 0,
            ramp: if suspicion.wants_care() { 1 } else { usize::MAX },
            window: Window::new(),
            hold: wait.map(|wait| now + wait),
            backoff: backoff(&shared.plan.bridge),
            is_far_end_full: false,
            is_on_trial: false,
            last_burst: now,
            deadline: None,
            unconfirmed: VecDeque::new(),
            unasked: 0,
            releasing: releases.len(),
            releases,
            parked: Parked::default(),
            core_window: 0,
            finished: 0,
            uncounted: Vec::new(),
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline.into_iter().chain(self.parked.deadline()).min()
    }

    pub(super) fn is_far_end_full(&self) -> bool {
        self.is_far_end_full
    }

    pub(super) fn handle_publish(
        &mut self,
        shared: &mut Shared<'_>,
        publish: &Publish<'_>,
        now: Instant,
    ) {
        // No window holds back QoS 0, which comes only if the bridge was told not to keep it.
        if publish.delivery == Delivery::AtMostOnce && self.unsent_bytes >= ahead_bytes(shared) {
            shared.news.dropped += 1;
            return;
        }
        let mut parcel = Parcel::new(publish, shared, now);
        if parcel.dup {
            let is_once = parcel.link_delivery(&shared.far).qos() == QoS::ExactlyOnce;
            shared.news.repeats += u64::from(!is_once);
        } else if shared.memory.repeats_end.is_some() {
            self.uncounted.extend(parcel.delivery.packet_id());
        }
        let comes_back = |topic| shared.plan.mapping.to_local(topic).is_some();
        if shared.far.echoes
            && !parcel.dup
            && Topic::new(&parcel.remote_topic).is_ok_and(comes_back)
        {
            let max_bytes = shared.held_bytes();
            shared.memory.echoes.expect(&parcel.remote_topic, &parcel.payload, max_bytes);
        }
        let suspicion = &shared.memory.suspicion;
        if self.parcels.is_empty() && suspicion.is_trial_due() && suspicion.last_taken.is_none() {
            self.hold = Some(now + GATHERING);
        }
        match shared.memory.verdicts.of(&parcel) {
            Some(verdict) => (parcel.stage, parcel.refusals) = verdict,
            None => self.unsent_bytes += parcel.len_bytes(),
        }
        self.parcels.push_back(parcel);
    }

    pub(super) fn handle_pubrel(&mut self, id: PacketId) {
        self.releases.push(id);
    }

    pub(super) fn handle_pubcomp(&mut self, shared: &mut Shared<'_>, id: PacketId) {
        if !shared.stale_ids.handle_pubcomp(id) {
            shared.memory.doubt.note_released(id);
            self.complete(shared, id);
        }
    }

    /// Tells the core that a delivery has been dealt with. At QoS 2 it then sends PUBREL.
    pub(super) fn acknowledge(&mut self, shared: &mut Shared<'_>, delivery: Delivery) {
        match delivery {
            Delivery::AtMostOnce => {}
            Delivery::AtLeastOnce(id) => {
                self.finished += 1;
                shared.to_core.push(&Packet::PubAck(Ack::new(id)));
            }
            Delivery::ExactlyOnce(id) => {
                self.releasing += 1;
                shared.to_core.push(&Packet::PubRec(Ack::new(id)));
            }
        }
    }

    fn complete(&mut self, shared: &mut Shared<'_>, id: PacketId) {
        (self.releasing, self.finished) = (self.releasing.saturating_sub(1), self.finished + 1);
        shared.to_core.push(&Packet::PubComp(Ack::new(id)));
    }

    /// PUBACK or PUBREC.
    pub(super) fn handle_answer(&mut self, shared: &mut Shared<'_>, ack: &Ack<'_>, now: Instant) {
        let is_it = |own: &Parcel| is_sent(own) && own.delivery.packet_id() == Some(ack.packet_id);
        if let Some(index) = self.parcels.iter().position(is_it) {
            self.answer(shared, index, ack.reason, now);
        }
    }

    pub(super) fn handle_confirmed(&mut self, shared: &mut Shared<'_>, now: Instant) {
        let count = self.unconfirmed.pop_front().unwrap_or(0);
        let is_it = |own| is_sent(own) && own.link_delivery(&shared.far) == Delivery::AtMostOnce;
        let sent = (0..self.parcels.len()).filter(|index| is_it(&self.parcels[*index]));
        for index in Vec::from_iter(sent.take(count)) {
            self.answer(shared, index, ReasonCode::SUCCESS, now);
        }
    }

    pub(super) fn handle_end(
        &mut self,
        shared: &mut Shared<'_>,
        cause: &Error,
        ends: &mut impl Ends,
        now: Instant,
    ) {
        self.settle(shared, ends, now);
        let suspicion = &mut shared.memory.suspicion;
        if suspicion.is_trial_due() {
            suspicion.put_off_trial();
        }
        if self.is_on_trial {
            suspicion.end_trial(false);
            return shared
                .complain("the far end hangs up on every message, and is taken to be full".into());
        }
        let Some(oldest) = self.parcels.front_mut() else { return };
        let (Stage::Sent(flight), Some(id)) = (&oldest.stage, oldest.delivery.packet_id()) else {
            return;
        };
        let hangup = Hangup {
            id,
            was_alone: self.window.flying() == 1,
            has_unportable_text: oldest.has_unportable_text(),
            delay: now - flight.began,
        };
        if let Some(strikes) = suspicion.judge(&hangup, cause) {
            oldest.refusals = strikes;
            oldest.stage = Stage::Rejected(format!("sending it ends the connection: {cause}"));
            self.settle(shared, ends, now);
        }
    }

    pub(super) fn pump(&mut self, shared: &mut Shared<'_>, ends: &mut impl Ends, now: Instant) {
        self.count_repeats(shared, ends);
        for id in std::mem::take(&mut self.releases) {
            let has_qos2 = shared.far.max_qos == QoS::ExactlyOnce;
            if !has_qos2 || ends.send(&Packet::PubRel(Ack::new(id))).is_err() {
                self.complete(shared, id);
            }
        }
        while let Some(parcel) = self.parked.retry(shared, ends, now) {
            self.let_go(shared, parcel);
        }
        self.settle(shared, ends, now);
        self.deadline = None;
        self.send(shared, ends, now);
        self.settle(shared, ends, now);
        if self.window.flying() == 0 {
            self.deadline = self.deadline.or(self.hold);
        }
        self.size_core_window(shared, ends);
    }

    fn count_repeats(&mut self, shared: &mut Shared<'_>, ends: &mut impl Ends) {
        let deliveries = std::mem::take(&mut self.uncounted);
        if let Some(end) = shared.memory.repeats_end.filter(|_| !deliveries.is_empty()) {
            let older = ends.count_stored_before(&deliveries, end);
            shared.news.repeats += older as u64;
            shared.memory.repeats_end = (older == deliveries.len()).then_some(end);
        }
    }

    /// Whether the core may hand over more messages. It paces what it sends by their bytes.
    fn has_memory(&self, shared: &Shared<'_>, is_gathering: bool) -> bool {
        let (limit, parked) = (shared.held_bytes(), self.parked.len_bytes());
        let fits = self.unsent_bytes + self.window.flying_bytes() + parked < limit;
        if is_gathering {
            // A trial needs a witness, however large its suspect is.
            fits || (self.parcels.len() < 2 && parked < limit)
        } else {
            fits && self.unsent_bytes < AHEAD_BYTES
        }
    }

    fn size_core_window(&mut self, shared: &mut Shared<'_>, ends: &mut impl Ends) {
        let (limit, round_trip) = (most_in_flight(shared), self.window.round_trip());
        if self.window.flying() >= most_unanswered(shared)
            && self.window.has_room_for_burst()
            && round_trip >= LONG_ROUND_TRIP
            && !std::mem::replace(&mut shared.memory.has_warned_of_window, true)
        {
            tracing::warn!(
                limit,
                ?round_trip,
                "the limit on messages in flight may keep the link from filling; it is the lower of \
                 max_inflight and the far end's Receive Maximum",
            );
        }
        let is_gathering = shared.memory.suspicion.is_trial_due();
        // In steps, so that the core is seldom told.
        let wanted = (self.window.flying() + self.releasing + AHEAD).next_multiple_of(AHEAD / 2);
        let wanted = if is_gathering { wanted } else { wanted.min(limit.into()) };
        let window = (wanted + self.parked.len()).try_into().unwrap_or(u16::MAX);
        let window = if self.has_memory(shared, is_gathering) { window } else { 0 };
        let doubt = &mut shared.memory.doubt;
        let window = shared.stale_ids.limit_window(doubt, window, self.finished, ends);
        if std::mem::replace(&mut self.core_window, window) != window {
            ends.set_window(window);
        }
    }

    fn send(&mut self, shared: &mut Shared<'_>, ends: &mut impl Ends, now: Instant) {
        self.hold.take_if(|until| *until <= now && self.window.flying() == 0);
        if self.hold.is_some() || self.is_on_trial {
            return;
        }
        let flying = self.window.flying();
        if let Some(witness) = self.call_witness(shared) {
            self.launch(shared, witness, ends, now);
            self.is_on_trial = self.window.flying() > 0;
        }
        self.deadline = self.linger(shared).filter(|until| *until > now + SHORTEST_LINGER);
        let unreleased = usize::from(most_in_flight(shared)).saturating_sub(self.releasing);
        let most = self.ramp.min(most_unanswered(shared)).min(unreleased);
        let may_start =
            self.deadline.is_none() && !self.is_on_trial && self.window.has_room_for_burst();
        while may_start
            && self.window.flying() < most
            && self.window.has_room()
            && let Some(parcel) = self.parcels.get(self.next)
        {
            if parcel.stage == Stage::Unsent {
                self.launch(shared, self.next, ends, now);
            }
            self.next += 1;
        }
        if self.window.flying() > flying {
            self.last_burst = now;
        }
        if self.unasked > 0 {
            self.unconfirmed.push_back(std::mem::take(&mut self.unasked));
            shared.ping(Ping::Outbound, ends);
        }
    }

    /// Until when to wait for more to send, if that is worth it. Near the limit on messages in flight
    /// the wait is short, since it takes from the rate.
    fn linger(&self, shared: &Shared<'_>) -> Option<Instant> {
        let is_near_limit =
            2 * (self.parcels.len() + self.releasing) >= most_in_flight(shared).into();
        let is_worth_it = shared.far.is_compressed
            && self.window.flying() > 0
            && self.unsent_bytes > 0
            && (is_near_limit || self.unsent_bytes < BURST_BYTES);
        let linger = self.window.round_trip() / if is_near_limit { 8 } else { 2 };
        is_worth_it.then(|| self.last_burst + linger.min(LONGEST_LINGER))
    }

    /// The parcel to send ahead of the oldest, if that is due for a trial.
    fn call_witness(&mut self, shared: &mut Shared<'_>) -> Option<usize> {
        let (suspicion, oldest) = (&mut shared.memory.suspicion, self.parcels.front()?);
        let (id, trials) =
            suspicion.begin_trial().filter(|own| oldest.delivery.packet_id() == Some(own.0))?;
        if let Some(taken) = &suspicion.last_taken {
            let (delivery, stage) = (Delivery::AtLeastOnce(id), Stage::Unsent);
            let mut copy = taken.clone();
            (copy.delivery, copy.stage, copy.is_copy) = (delivery, stage, true);
            if !copy.has_expired(self.last_burst) {
                self.unsent_bytes += copy.len_bytes();
                shared.news.repeats += 1;
                self.parcels.push_front(copy);
                return Some(0);
            }
        }
        // The least like it first. On another topic, a witness that overtakes it breaks no order.
        let mut others = Vec::from_iter(
            (1..self.parcels.len())
                .filter(|index| self.parcels[*index].delivery != Delivery::AtMostOnce),
        );
        others.sort_by_key(|index| {
            let other = &self.parcels[*index];
            (other.topic == oldest.topic, other.len_bytes() >= oldest.len_bytes())
        });
        if others.is_empty() {
            suspicion.put_off_trial();
        }
        // Further ahead each time, in case those next to it are as bad.
        others.get(((1usize << (trials % 8)) - 1).checked_rem(others.len())?).copied()
    }

    fn launch(&mut self, shared: &Shared<'_>, index: usize, ends: &mut impl Ends, now: Instant) {
        let parcel = &mut self.parcels[index];
        self.unsent_bytes -= parcel.len_bytes();
        parcel.stage = if parcel.has_expired(now) {
            Stage::Expired
        } else if let Err(cause) = parcel.send(&shared.far, ends, now) {
            Stage::Rejected(cause)
        } else {
            self.unasked += usize::from(parcel.link_delivery(&shared.far) == Delivery::AtMostOnce);
            Stage::Sent(self.window.launch(parcel.len_bytes(), now))
        };
    }

    fn answer(&mut self, shared: &mut Shared<'_>, index: usize, reason: ReasonCode, now: Instant) {
        let (parcel, has_overtaken) = (&mut self.parcels[index], index > self.next);
        let Stage::Sent(flight) = parcel.stage else { return };
        self.window.land(flight, now);
        let qos = parcel.link_delivery(&shared.far).qos();
        let is_once = qos == QoS::ExactlyOnce;
        let is_held = reason == ReasonCode::PACKET_IDENTIFIER_IN_USE && is_once && parcel.dup;
        let is_taken = !reason.is_error() || is_held;
        if std::mem::take(&mut self.is_on_trial) {
            shared.memory.suspicion.end_trial(reason != ReasonCode::QUOTA_EXCEEDED);
            // The suspect must go alone.
            self.ramp = 0;
        }
        parcel.stage = match reason {
            _ if parcel.is_copy => Stage::Taken,
            // Again after the one that it overtook, so that the last word is the newest.
            _ if is_taken && has_overtaken && qos == QoS::AtLeastOnce => Stage::Unsent,
            _ if is_taken => Stage::Taken,
            ReasonCode::QUOTA_EXCEEDED | ReasonCode::PACKET_IDENTIFIER_IN_USE => Stage::Unsent,
            ReasonCode::UNSPECIFIED_ERROR | ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR
                if parcel.refusals + 1 < ATTEMPTS =>
            {
                parcel.refusals += 1;
                Stage::Unsent
            }
            _ => {
                parcel.refusals += 1;
                Stage::Rejected(format!("the far end answered: {reason}"))
            }
        };
        let is_unsent = parcel.stage == Stage::Unsent;
        if is_unsent {
            // A refusal has freed its packet id [MQTT5-4.4.0-2].
            parcel.dup &= is_taken;
            shared.news.repeats += u64::from(is_taken);
            (self.unsent_bytes, self.next) =
                (self.unsent_bytes + parcel.len_bytes(), self.next.min(index));
        }
        if is_unsent && !is_taken && self.hold.is_none() {
            // A long message is tried seldom, since each try costs all of it.
            let sending = (now - flight.began).saturating_sub(self.window.round_trip());
            let sending = if parcel.len_bytes() > BURST_BYTES { sending } else { Duration::ZERO };
            (self.hold, self.ramp) = (Some(now + self.backoff.next_delay().max(4 * sending)), 1);
        } else if self.hold.is_none() {
            self.ramp = self.ramp.saturating_add(1);
        }
        self.ramp = self.ramp.max(1);
        if reason == ReasonCode::QUOTA_EXCEEDED
            && !std::mem::replace(&mut self.is_far_end_full, true)
        {
            shared.complain("the far end is full, and is waited for".into());
        }
    }

    /// Tells the core of the oldest parcels, as far as their fate is known.
    fn settle(&mut self, shared: &mut Shared<'_>, ends: &mut impl Ends, now: Instant) {
        let is_known = |own: &mut Parcel| !matches!(own.stage, Stage::Unsent | Stage::Sent(_));
        while let Some(parcel) = self.parcels.pop_front_if(is_known) {
            self.next = self.next.saturating_sub(1);
            if parcel.is_copy {
                continue;
            }
            shared.memory.suspicion.clear();
            let done = match parcel.stage {
                Stage::Rejected(_) => self.parked.set_aside(shared, parcel, ends, now),
                Stage::Expired => {
                    tracing::info!(topic = ?parcel.topic.as_str(), "dropping a message that expired");
                    shared.news.dropped += 1;
                    Some(parcel)
                }
                _ => {
                    shared.news.sent += 1;
                    Some(parcel)
                }
            };
            done.into_iter().for_each(|parcel| self.let_go(shared, parcel));
        }
    }

    /// At QoS 2 even one that was not taken goes on to PUBREL: the far end may hold its packet id.
    fn let_go(&mut self, shared: &mut Shared<'_>, parcel: Parcel) {
        if parcel.delivery == Delivery::AtMostOnce {
            return;
        }
        self.acknowledge(shared, parcel.delivery);
        (shared.has_carried, shared.crossed) = (true, shared.crossed + 1);
        if parcel.stage != Stage::Taken {
            shared.memory.echoes.take(&parcel.remote_topic, &parcel.payload);
            return;
        }
        self.is_far_end_full &= self.hold.is_some();
        self.backoff.reset();
        let may_repeat =
            parcel.delivery.qos() == QoS::AtLeastOnce && parcel.len_bytes() <= WITNESS_BYTES;
        shared.memory.suspicion.last_taken = may_repeat.then_some(parcel);
    }
}

fn ahead_bytes(shared: &Shared<'_>) -> usize {
    AHEAD_BYTES.min(shared.held_bytes())
}

fn is_sent(parcel: &Parcel) -> bool {
    matches!(parcel.stage, Stage::Sent(_))
}

/// At QoS 2 a message is in flight for a second round trip. If all were in their first at once, their
/// PUBRELs would queue behind them, and the link would then idle until those were answered.
fn most_unanswered(shared: &Shared<'_>) -> usize {
    let is_twice = shared.plan.bridge.qos.min(shared.far.max_qos) == QoS::ExactlyOnce;
    usize::from(most_in_flight(shared)).div_ceil(if is_twice { 2 } else { 1 })
}

/// The far end's Receive Maximum, or less [MQTT5-3.3.4-7].
fn most_in_flight(shared: &Shared<'_>) -> u16 {
    let is_unstated =
        shared.far.version < Version::V5 && shared.plan.bridge.qos == QoS::ExactlyOnce;
    let far = if is_unstated { UNSTATED_QOS2_WINDOW } else { shared.far.receive_maximum };
    far.min(shared.plan.bridge.max_inflight.get())
}
