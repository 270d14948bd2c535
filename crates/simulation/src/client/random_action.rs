//! A client's random actions.

use fastrand::Rng;
use mqtt_codec::{Disconnect, Packet, QoS, ReasonCode, RetainHandling, SubscribeOptions};

use super::{Client, Phase};
use crate::chance::Chance;
use crate::model::{Content, Login, Model, Will};
use crate::network::SharedLink;
use crate::plan::{GROUPS, LONGEST_WAIT_SECS, NEVER, Plan};
use crate::report::note;

impl Client {
    /// Takes one random action. Returns the link, if it opened one.
    pub(crate) fn act(
        &mut self,
        plan: &Plan,
        rng: &mut Rng,
        model: &mut Model,
    ) -> Option<SharedLink> {
        let Some(connection) = &mut self.connection else {
            let returns = rng.one_in(self.behaviour.returns_one_in);
            return returns.then(|| self.reconnect(plan, rng, model));
        };
        if rng.one_in(if connection.is_reading { self.behaviour.stops_reading_one_in } else { 8 }) {
            connection.is_reading ^= true;
        }
        let (is_open, can_request) =
            (connection.phase == Phase::Open, connection.request.is_none());
        let room = connection.window.saturating_sub(self.outbox.len());
        if rng.one_in(self.behaviour.leaves_one_in) && (is_open || rng.one_in(4)) {
            return self.leave(plan, rng, model);
        } else if !is_open {
            return None;
        }
        self.acknowledge(rng.usize(..6), model);
        if let Some(&filter) = self.wanted.first().filter(|_| can_request) {
            let options = self.any_options(filter, rng);
            self.change_subscription(filter, Some(options), model);
        } else if can_request && rng.one_in(self.behaviour.resubscribes_one_in) {
            let filter = rng.pick(&self.behaviour.filters);
            let options = (!rng.one_in(3)).then(|| self.any_options(filter, rng));
            self.change_subscription(filter, options, model);
        }
        if rng.one_in(self.behaviour.publishes_one_in) {
            for _ in 0..room.min(rng.pick(&[1, 1, 1, 4])) {
                self.publish(self.any_content(plan, rng), model);
            }
        }
        if rng.one_in(4) {
            self.ping(model);
        }
        None
    }

    /// From now on the client reads, acknowledges, and keeps its session.
    pub(crate) fn stop_misbehaving(&mut self) {
        (self.behaviour.is_lazy, self.behaviour.has_will_one_in) = (false, 0);
        (self.behaviour.starts_clean_one_in, self.behaviour.limits_packets_one_in) = (0, 0);
        self.connection.iter_mut().for_each(|connection| connection.is_reading = true);
    }

    pub(crate) fn is_away(&self) -> bool {
        self.connection.is_none()
    }

    pub(crate) fn ping(&mut self, model: &mut Model) {
        let Some(connection) = &mut self.connection else { return };
        let is_due = connection.phase == Phase::Open && connection.pinged_ms.is_none();
        if is_due && self.behaviour.keep_alive_secs > 0 {
            connection.pinged_ms = Some(model.report.now_ms);
            connection.send(&Packet::PingReq, model);
        }
    }

    pub(crate) fn reconnect(
        &mut self,
        plan: &Plan,
        rng: &mut Rng,
        model: &mut Model,
    ) -> SharedLink {
        let mut expiry_secs = rng.pick(self.behaviour.expiries_secs);
        let mut clean_start =
            model.is_session_in_doubt(self.id) || rng.one_in(self.behaviour.starts_clean_one_in);
        if !self.is_v5() {
            clean_start |= expiry_secs == 0;
            expiry_secs = if clean_start { 0 } else { NEVER };
        }
        let padding = Some(rng.usize(..=plan.max_will_bytes));
        let will = rng.one_in(self.behaviour.has_will_one_in).then(|| Will {
            content: Content { expiry_secs: None, padding, ..self.any_content(plan, rng) },
            delay_secs: if self.is_v5() { rng.pick(&[0, 0, 3, LONGEST_WAIT_SECS]) } else { 0 },
        });
        if self.behaviour.reading.is_some() {
            self.position = model.any_position(rng);
        }
        let keep_alive_secs = self.behaviour.keep_alive_secs;
        let is_limited = rng.one_in(self.behaviour.limits_packets_one_in);
        self.connect(Login { clean_start, expiry_secs, keep_alive_secs, is_limited, will }, model)
    }

    fn leave(&mut self, plan: &Plan, rng: &mut Rng, model: &mut Model) -> Option<SharedLink> {
        let keeps_will = self.is_v5() && rng.one_in(4);
        let connection = self.connection.as_mut()?;
        if connection.phase == Phase::Open && rng.bool() {
            let reason = match keeps_will {
                true => ReasonCode::DISCONNECT_WITH_WILL_MESSAGE,
                false => ReasonCode::NORMAL_DISCONNECTION,
            };
            let disconnect = Disconnect { reason, ..Default::default() };
            connection.send(&Packet::Disconnect(disconnect), model);
            (connection.phase, connection.is_reading) = (Phase::Leaving, true);
            model.leaving(self.id, keeps_will);
            if !rng.one_in(4) {
                return None;
            }
        } else if rng.bool() {
            self.lose_link(rng, model);
        }
        note!(model.report, "{} hangs up", self.id);
        self.hang_up(model);
        // Reconnect at once, while the broker may still have the old connection.
        rng.bool().then(|| self.reconnect(plan, rng, model))
    }

    fn any_content(&self, plan: &Plan, rng: &mut Rng) -> Content {
        let (topic, qos) = (rng.pick(&plan.topics), rng.pick(self.behaviour.publish_levels));
        let mut content = Content::new(topic, qos, rng.usize(..plan.max_payload_bytes));
        content.retain = rng.one_in(self.behaviour.retains_one_in);
        if content.retain && rng.one_in(6) {
            content.padding = None;
        } else if !content.retain && self.is_v5() && rng.one_in(12) {
            content.expiry_secs = Some(rng.u32(1..=LONGEST_WAIT_SECS));
        }
        content
    }

    fn any_options(&self, filter: &str, rng: &mut Rng) -> SubscribeOptions {
        let mut options = SubscribeOptions::new(rng.pick(self.behaviour.subscribe_levels));
        if GROUPS.contains(&filter) {
            // One member at QoS 0 would excuse the loss of any of the group's messages.
            options.qos = options.qos.max(QoS::AtLeastOnce);
        } else if self.is_v5() {
            use RetainHandling::{Always, IfNew, Never};
            options.no_local = rng.one_in(6);
            options.retain_handling = rng.pick(&[Always, Always, IfNew, Never]);
        }
        options
    }
}
