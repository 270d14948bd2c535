//! Applies poison detection to the outgoing queue: reports disconnects, and picks canaries.

use std::time::Instant;

use mqtt_client::Error;
use mqtt_codec::Delivery;

use super::{Context, Io, Outbound, Stage};
use crate::bridge::forwarder::poison::Hangup;

impl Outbound {
    pub(in super::super) fn handle_end(
        &mut self,
        cx: &mut Context<'_>,
        cause: &Error,
        io: &mut impl Io,
        now: Instant,
    ) {
        self.finish_oldest(cx, io, now);
        let poison = &mut cx.run.poison;
        if poison.is_trial_due() {
            poison.put_off_trial();
        }
        if self.is_on_trial {
            poison.end_trial(false);
            return cx.warn("the remote broker disconnects on every message; it seems full".into());
        }
        let Some(oldest) = self.messages.front_mut() else { return };
        let (Stage::Sent(flight), Some(id)) = (&oldest.stage, oldest.delivery.packet_id()) else {
            return;
        };
        let hangup = Hangup {
            id,
            was_alone: self.window.in_flight == 1,
            has_unportable_text: oldest.has_unportable_text(),
            delay: now - flight.began,
        };
        if let Some(hangups) = poison.judge(&hangup, cause) {
            oldest.refusals = hangups;
            oldest.stage = Stage::Rejected(format!("sending it ends the connection: {cause}"));
            self.finish_oldest(cx, io, now);
        }
    }

    /// If the oldest message is due for a trial, returns the index of the canary to send first.
    pub(super) fn pick_canary(&mut self, cx: &mut Context<'_>) -> Option<usize> {
        let (poison, oldest) = (&mut cx.run.poison, self.messages.front()?);
        let (id, trials) =
            poison.begin_trial().filter(|(id, _)| oldest.delivery.packet_id() == Some(*id))?;
        if let Some(accepted) = &poison.last_accepted {
            let (delivery, stage) = (Delivery::AtLeastOnce(id), Stage::Unsent);
            let mut copy = accepted.clone();
            (copy.delivery, copy.stage, copy.is_copy) = (delivery, stage, true);
            if !copy.has_expired(self.last_burst) {
                self.unsent_bytes += copy.len_bytes();
                cx.counters.repeats += 1;
                self.messages.push_front(copy);
                return Some(0);
            }
        }
        // Prefer the message least like the suspect. On another topic, overtaking is harmless.
        let mut others = Vec::from_iter(
            (1..self.messages.len())
                .filter(|index| self.messages[*index].delivery != Delivery::AtMostOnce),
        );
        others.sort_by_key(|index| {
            let other = &self.messages[*index];
            (other.topic == oldest.topic, other.len_bytes() >= oldest.len_bytes())
        });
        if others.is_empty() {
            poison.put_off_trial();
        }
        // Look further ahead at each trial, in case the suspect's neighbours are poison too.
        others.get(((1usize << (trials % 8)) - 1).checked_rem(others.len())?).copied()
    }
}
