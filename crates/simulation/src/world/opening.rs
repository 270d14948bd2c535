//! Scripted beginnings, which take the broker past limits that random steps never reach.

use mqtt_codec::{QoS, SubscribeOptions, Version};

use super::{Stop, World};
use crate::model::Content;
use crate::plan::{Action, Behaviour, Opening, SMALL_PACKET_BYTES};

/// More than the broker writes in one batch of a snapshot.
const CROWD_TOPICS: usize = 1100;
/// More than the 2 × 8,192 packet ids that recovery skips.
const FLOOD_MESSAGES: usize = 16_600;

impl World {
    pub(super) fn open(&mut self) -> Result<(), Stop> {
        if self.plan.opening == Opening::None {
            return Ok(());
        }
        // The first start may have left a fault planned.
        self.restart(false, true)?;
        let publisher = self.add_plain_client()?;
        match self.plan.opening {
            Opening::None => Ok(()),
            Opening::Crowd => self.crowd(publisher),
            Opening::Flood => self.flood(publisher),
            Opening::LoweredLimit => self.lower_limit(publisher),
            Opening::Overflow => self.overflow_history(publisher),
            Opening::Trickle => self.trickle_at_every_fill(publisher),
        }
    }

    fn crowd(&mut self, publisher: usize) -> Result<(), Stop> {
        for index in 0..CROWD_TOPICS {
            self.retain(publisher, &format!("$aside/{index}"), 0);
        }
        self.settle()
    }

    /// The disk stalls while deliveries go on, and power fails before the last are acknowledged.
    fn flood(&mut self, publisher: usize) -> Result<(), Stop> {
        let subscriber = self.add_plain_client()?;
        self.subscribe(subscriber, "$flood", QoS::AtLeastOnce);
        self.settle()?;
        self.restart(true, false)?;
        self.reconnect_and_settle()?;
        for index in 0..FLOOD_MESSAGES {
            self.clients[subscriber].behaviour.is_lazy = index == FLOOD_MESSAGES - 1;
            let content = Content::new("$flood", QoS::AtLeastOnce, 0);
            self.clients[publisher].publish(content, &mut self.model);
            while self.run_network() {}
        }
        self.restart(true, false)?;
        self.reconnect_and_settle()?;
        self.clients[subscriber].stop_misbehaving();
        self.settle()
    }

    /// Power fails just after the broker drops a delivery as too large. The limit is then lifted.
    fn lower_limit(&mut self, publisher: usize) -> Result<(), Stop> {
        let lazy = Behaviour { version: Version::V5, is_lazy: true, ..Behaviour::plain() };
        let subscriber = self.add_client(lazy);
        self.reconnect_and_settle()?;
        self.subscribe(subscriber, "$large", QoS::ExactlyOnce);
        self.settle()?;
        let content = Content::new("$large", QoS::ExactlyOnce, SMALL_PACKET_BYTES.get() as usize);
        self.clients[publisher].publish(content, &mut self.model);
        self.settle()?;

        self.restart(true, false)?;
        self.settle()?;
        self.clients[subscriber].behaviour.limits_packets_one_in = 1;
        self.reconnect_clients();
        // Enough steps to send the CONNACK, and then to read the message without committing.
        for action in
            [Action::NetworkRuns, Action::CommitGoesOn, Action::FetchGoesOn, Action::NetworkRuns]
        {
            if (0..10).any(|_| self.step(action).is_err()) {
                self.model.report.fail("the store fails on a sound disk".into());
                return Err(Stop);
            }
        }
        self.restart(true, false)?;
        self.clients[subscriber].stop_misbehaving();
        self.reconnect_and_settle()
    }

    pub(super) fn add_plain_client(&mut self) -> Result<usize, Stop> {
        let index = self.add_client(Behaviour::plain());
        self.reconnect_and_settle().map(|()| index)
    }

    pub(super) fn subscribe(&mut self, client: usize, filter: &'static str, qos: QoS) {
        let options = Some(SubscribeOptions::new(qos));
        self.clients[client].change_subscription(filter, options, &mut self.model);
    }

    pub(super) fn retain(&mut self, client: usize, topic: &str, padding: usize) {
        let content = Content { retain: true, ..Content::new(topic, QoS::AtLeastOnce, padding) };
        self.clients[client].publish(content, &mut self.model);
    }
}
