//! The sink that produces to a Kafka topic, at least once.

mod producer;
mod record;
mod settings;

pub(super) use self::producer::Kafka;
pub(super) use self::settings::Settings;
