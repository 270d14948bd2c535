//! Scripted beginnings, which take the broker past limits that random steps never reach.

use mqtt_codec::{QoS, SubscribeOptions, Version};

use super::{Stop, World};
use crate::model::Content;
use crate::plan::{Action, Behaviour, Opening, SMALL_PACKET_BYTES};

/// More than the broker writes in one batch of a snapshot.
const CROWD_TOPICS: usize = 1100;
/// More than the packet ids that a recovery passes over.
const FLOOD_MESSAGES: usize = 16_600;

impl World {
    pub(super) fn open(&mut self) -> Result<(), Stop> {
        if self.plan.opening == Opening::None {
            return Ok(());
        }
        // The first start may have left a fault planned.
        self.restart(false, true, 0)?;
        let publisher = self.add_plain_client()?;
        match self.plan.opening {
            Opening::None => Ok(()),
            Opening::Crowd => self.crowd(publisher),
            Opening::Flood => self.flood(publisher),
            Opening::LoweredLimit => self.lower_limit(publisher),
            Opening::Trickle => self.trickle_at_every_fill(publisher),
        }
    }

    fn crowd(&mut self, publisher: usize) -> Result<(), Stop> {
        for index in 0..CROWD_TOPICS {
            let content = Content::new(&format!("$aside/{index}"), QoS::AtLeastOnce, 0);
            self.clients[publisher].publish(Content { retain: true, ..content }, &mut self.model);
        }
        self.settle()
    }

    /// The disk stalls while deliveries go on, and power fails before the last are acknowledged.
    fn flood(&mut self, publisher: usize) -> Result<(), Stop> {
        let subscriber = self.add_plain_client()?;
        let options = SubscribeOptions::new(QoS::AtLeastOnce);
        self.clients[subscriber].change_subscription("$flood", Some(options), &mut self.model);
        self.settle()?;
        self.restart(true, false, 0)?;
        self.reconnect_and_settle()?;
        for index in 0..FLOOD_MESSAGES {
            self.clients[subscriber].behaviour.is_lazy = index == FLOOD_MESSAGES - 1;
            self.clients[publisher]
                .publish(Content::new("$flood", QoS::AtLeastOnce, 0), &mut self.model);
            while self.run_network() {}
        }
        self.restart(true, false, 0)?;
        self.reconnect_and_settle()?;
        self.clients[subscriber].stop_misbehaving();
        self.settle()
    }

    /// Power fails just after the broker has given the delivery up, and the limit is then lifted.
    fn lower_limit(&mut self, publisher: usize) -> Result<(), Stop> {
        let subscriber = self.add_client(Behaviour {
            version: Version::V5,
            is_lazy: true,
            ..Behaviour::plain()
        });
        self.reconnect_and_settle()?;
        let options = SubscribeOptions::new(QoS::ExactlyOnce);
        self.clients[subscriber].change_subscription("$large", Some(options), &mut self.model);
        self.settle()?;
        let content = Content::new("$large", QoS::ExactlyOnce, SMALL_PACKET_BYTES.get() as usize);
        self.clients[publisher].publish(content, &mut self.model);
        self.settle()?;

        self.restart(true, false, 0)?;
        self.settle()?;
        self.clients[subscriber].behaviour.limits_packets_one_in = 1;
        self.reconnect_clients();
        // Enough steps to send the CONNACK, and then to read the message without committing.
        for action in
            [Action::NetworkRuns, Action::CommitGoesOn, Action::FetchGoesOn, Action::NetworkRuns]
        {
            (0..10).try_for_each(|_| self.step(action)).map_err(|_| self.fail_opening())?;
        }
        self.restart(true, false, 0)?;
        self.clients[subscriber].stop_misbehaving();
        self.reconnect_and_settle()
    }

    fn fail_opening(&mut self) -> Stop {
        self.model.report.fail("the store fails on a sound disk".into());
        Stop
    }

    pub(super) fn add_plain_client(&mut self) -> Result<usize, Stop> {
        let index = self.add_client(Behaviour::plain());
        self.reconnect_and_settle().map(|()| index)
    }
}
