//! What a client asks for in CONNECT and SUBSCRIBE, built up from the plainest request.

use mqtt_codec::{
    Connect, Filter, PropertiesBuf, Property, RetainHandling, SubscribeOptions, Topic, Version,
    Will,
};

use super::packet::{Message, level};

/// A CONNECT. It starts out clean, with no keep-alive and no will.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Login {
    pub(crate) version: Version,
    client_id: String,
    clean_start: bool,
    bridge: bool,
    keep_alive_secs: u16,
    will: Option<Message>,
    user: Option<String>,
    properties: PropertiesBuf,
}

pub(crate) fn v31(client_id: &str) -> Login {
    Login { version: Version::V3_1, ..v3(client_id) }
}

pub(crate) fn v3(client_id: &str) -> Login {
    Login {
        version: Version::V3_1_1,
        client_id: client_id.into(),
        clean_start: true,
        bridge: false,
        keep_alive_secs: 0,
        will: None,
        user: None,
        properties: PropertiesBuf::new(),
    }
}

pub(crate) fn v5(client_id: &str) -> Login {
    Login { version: Version::V5, ..v3(client_id) }
}

impl Login {
    /// Resumes a session, and keeps it for ever.
    pub(crate) fn persistent(self) -> Self {
        self.expiry(u32::MAX)
    }

    /// Resumes a session, and at version 5 keeps it for this long.
    pub(crate) fn expiry(self, secs: u32) -> Self {
        Self { clean_start: false, ..self }.with(Property::SessionExpiryInterval(secs))
    }

    pub(crate) fn clean_start(self) -> Self {
        Self { clean_start: true, ..self }
    }

    pub(crate) fn bridge(self) -> Self {
        Self { bridge: true, ..self }
    }

    pub(crate) fn keep_alive(self, keep_alive_secs: u16) -> Self {
        Self { keep_alive_secs, ..self }
    }

    pub(crate) fn will(self, will: Message) -> Self {
        Self { will: Some(will), ..self }
    }

    pub(crate) fn user(self, user: &str) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    pub(crate) fn with(mut self, property: Property<'_>) -> Self {
        self.properties.push(property).unwrap();
        self
    }

    pub(super) fn to_codec(&self) -> Connect<'_> {
        Connect {
            version: self.version,
            bridge: self.bridge,
            clean_start: self.clean_start,
            keep_alive_secs: self.keep_alive_secs,
            client_id: &self.client_id,
            will: self.will.as_ref().map(|will| Will {
                topic: Topic::new(&will.topic).unwrap(),
                payload: will.payload.as_bytes(),
                qos: level(will.qos),
                retain: will.retain,
                properties: will.properties.as_properties(),
            }),
            username: self.user.as_deref(),
            password: None,
            properties: self.properties.as_properties(),
        }
    }
}

/// One filter of a SUBSCRIBE. The packet takes the subscription identifier of its first.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Subscription {
    filter: String,
    pub(super) options: SubscribeOptions,
    pub(super) properties: PropertiesBuf,
}

pub(crate) fn filter(filter: &str, qos: u8) -> Subscription {
    let options = SubscribeOptions {
        qos: level(qos),
        no_local: false,
        retain_as_published: false,
        retain_handling: RetainHandling::Always,
    };
    Subscription { filter: filter.into(), options, properties: PropertiesBuf::new() }
}

impl Subscription {
    pub(crate) fn no_local(mut self) -> Self {
        self.options.no_local = true;
        self
    }

    pub(crate) fn retain_as_published(mut self) -> Self {
        self.options.retain_as_published = true;
        self
    }

    pub(crate) fn retain_handling(mut self, handling: RetainHandling) -> Self {
        self.options.retain_handling = handling;
        self
    }

    pub(crate) fn with(mut self, property: Property<'_>) -> Self {
        self.properties.push(property).unwrap();
        self
    }

    pub(crate) fn id(mut self, id: u32) -> Self {
        self.properties.push(Property::SubscriptionIdentifier(id.try_into().unwrap())).unwrap();
        self
    }

    pub(super) fn to_codec(&self) -> (Filter<'_>, SubscribeOptions) {
        (Filter::new(&self.filter).unwrap(), self.options)
    }
}
