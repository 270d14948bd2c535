//! What a sender and its receivers are set up with.

use mqtt_client::{BrokerUrl, Options};

use crate::{Dictionary, Prefix, Profile};

/// How to reach the broker, and what the two ends must agree on.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Settings {
    /// The broker, the credentials, TLS and the keep-alive.
    ///
    /// If the client id is left empty, it is `PREFIX-sender` or `PREFIX-user-NAME`. The will, the
    /// packet limit and the session's settings are overwritten.
    pub mqtt: Options,
    /// What every topic starts with.
    pub prefix: Prefix,
    /// How texts are protected.
    pub profile: Profile,
    /// The compression dictionary. A sender uses it only for receivers that have the same one.
    pub dictionary: Option<Dictionary>,
}

impl Settings {
    /// The defaults, for this broker.
    pub fn new(broker: BrokerUrl) -> Self {
        Self {
            mqtt: Options::new(broker, ""),
            prefix: Prefix::default(),
            profile: Profile::default(),
            dictionary: None,
        }
    }

    pub(crate) fn mqtt_options(&self, role: impl std::fmt::Display) -> Options {
        let mut options = self.mqtt.clone();
        if options.client_id.is_empty() {
            options.client_id = self.prefix.client_id(role);
        }
        options
    }
}
