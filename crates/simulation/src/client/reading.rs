//! The one subscription of a client that reads the history.

use mqtt_codec::{Filter, Packet, Property, Subscribe, SubscribeOptions};

use super::{Client, REQUEST_ID, list};
use crate::model::Model;
use crate::plan::Kind;

impl Client {
    /// Subscribes as most programs do: on each connection, and from the same position.
    pub(super) fn subscribe_to_read(&mut self, model: &mut Model) {
        let (Some(reading), Some(connection)) = (self.behaviour.reading, &mut self.connection)
        else {
            return;
        };
        let position = model.reading(self.id, reading, self.position).to_string();
        let (name, property) = match reading.kind {
            Kind::Plain => (reading.filter.into(), None),
            Kind::ReplayByPrefix => (format!("$replay/{position}/{}", reading.filter), None),
            Kind::ReplayByProperty => {
                (reading.filter.into(), Some(Property::UserProperty("replay-from", &position)))
            }
            Kind::Shared => (reading.shared_filter(), None),
        };
        let (filter, properties) = (Filter::new(&name).expect("it is valid"), list(property));
        let subscribe = Subscribe {
            packet_id: REQUEST_ID,
            properties: properties.as_properties(),
            filters: vec![(filter, SubscribeOptions::new(reading.qos))],
        };
        connection.request = Some(reading.filter);
        connection.send(&Packet::Subscribe(subscribe), model);
    }
}
