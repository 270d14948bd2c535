//! Sends batches through librdkafka, which has threads of its own.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{DeliveryFuture, FutureProducer, FutureRecord, Producer as _};
use rdkafka::{ClientConfig, ClientContext};
use tokio::runtime::Handle;
use tokio::task::{spawn_blocking, yield_now};

use super::Settings;
use super::record::Records;
use crate::dispatcher::{Batch, Sink, SinkError};

/// Other tasks get a turn after this many messages.
const MESSAGES_PER_TURN: usize = 256;
/// The answers are awaited before librdkafka is given more than this.
const MAX_QUEUED_BYTES: usize = 4 << 20;

pub(in crate::dispatcher) struct Kafka {
    settings: Settings,
    /// Made anew after a failure. That drops what the old one had queued, reads the files again,
    /// and ends the errors that are fatal to an idempotent producer.
    producer: tokio::sync::Mutex<Option<Arc<Producer>>>,
}

struct Producer {
    /// `None` only while it is dropped.
    client: Option<FutureProducer<Context>>,
    context: Context,
}

/// Keeps why a connection failed, since a record that waits for it only times out.
#[derive(Clone, Default)]
struct Context(Arc<Mutex<Option<String>>>);

impl Sink for Kafka {
    async fn send(&self, batch: &Batch) -> Result<(), SinkError> {
        let producer = self.producer().await.map_err(SinkError::Unavailable)?;
        let outcome = self.produce(&producer, batch).await;
        if let Err(SinkError::Unavailable(_)) = outcome {
            self.discard(&producer).await;
        }
        outcome
    }

    async fn check(&self) -> Result<(), String> {
        let producer = self.producer().await?;
        let (asker, topic) = (producer.clone(), self.settings.topic.clone());
        // Short, since nothing can end the wait when the broker stops.
        let wait = self.settings.timeout.min(Duration::from_secs(5));
        let ask = move || {
            let metadata = asker.client().client().fetch_metadata(Some(&topic), wait)?;
            let error = metadata.topics().iter().find_map(|topic| topic.error());
            error.map_or(Ok(()), |error| Err(KafkaError::MetadataFetch(error.into())))
        };
        let Err(error) = spawn_blocking(ask).await.map_err(|cause| cause.to_string())? else {
            return Ok(());
        };
        self.discard(&producer).await;
        Err(self.describe(&producer, &error))
    }
}

impl Kafka {
    pub(in crate::dispatcher) fn new(settings: Settings) -> Self {
        Self { settings, producer: Default::default() }
    }

    async fn producer(&self) -> Result<Arc<Producer>, String> {
        let mut slot = self.producer.lock().await;
        if let Some(producer) = &*slot {
            return Ok(producer.clone());
        }
        let settings = self.settings.clone();
        let made = spawn_blocking(move || Producer::new(&settings)).await;
        Ok(slot.insert(Arc::new(made.map_err(|cause| cause.to_string())??)).clone())
    }

    async fn discard(&self, failed: &Arc<Producer>) {
        self.producer.lock().await.take_if(|current| Arc::ptr_eq(current, failed));
    }

    async fn produce(&self, producer: &Producer, batch: &Batch) -> Result<(), SinkError> {
        let Settings { topic, max_record_bytes, has_transform, .. } = &self.settings;
        // Sizes come first, since whatever is sent before a refusal is sent twice.
        let mut messages = Vec::with_capacity(batch.items.len());
        for (index, item) in batch.items.iter().enumerate() {
            let records = Records::new(item, *has_transform);
            let refused = |cause| SinkError::Refused { cause, item: Some(index) };
            records.check_size(*max_record_bytes).map_err(refused)?;
            messages.push(records);
            if (index + 1).is_multiple_of(MESSAGES_PER_TURN) {
                yield_now().await;
            }
        }

        let (mut deliveries, mut errors, mut queued_bytes) = (Vec::new(), Vec::new(), 0);
        'sending: for records in &messages {
            for value in &records.values {
                let record = FutureRecord::to(topic).key(records.key).payload(&**value);
                let sent = producer.client().send_result(record.headers(records.headers()));
                match sent.map_err(|(error, _)| error) {
                    Ok(delivery) => deliveries.push(delivery),
                    Err(error) => errors.push(error),
                }
                queued_bytes += records.len_bytes(value);
                if queued_bytes > MAX_QUEUED_BYTES {
                    errors.extend(errors_of(mem::take(&mut deliveries)).await);
                    queued_bytes = 0;
                } else if deliveries.len().is_multiple_of(MESSAGES_PER_TURN) {
                    yield_now().await;
                }
                if !errors.is_empty() {
                    break 'sending;
                }
            }
        }
        errors.extend(errors_of(deliveries).await);
        match (errors.iter().find(|error| !blames_record(error)), errors.first()) {
            (Some(error), _) => Err(SinkError::Unavailable(self.describe(producer, error))),
            // The server refuses records together, so the first need not be the one at fault.
            (None, Some(error)) => {
                Err(SinkError::Refused { cause: self.describe(producer, error), item: None })
            }
            (None, None) => {
                producer.context.0.lock().take();
                Ok(())
            }
        }
    }

    fn describe(&self, producer: &Producer, error: &KafkaError) -> String {
        let topic = &self.settings.topic;
        let cause = match error.rdkafka_error_code() {
            Some(Code::UnknownTopic | Code::UnknownTopicOrPartition) => {
                return format!("Kafka has no topic {topic}");
            }
            Some(code) if blames_record(error) => {
                return format!("Kafka refused the record: {code}");
            }
            Some(code) => code.to_string(),
            None => error.to_string(),
        };
        let earlier = producer.context.0.lock().take();
        let earlier = earlier.map(|earlier| format!(", after {earlier}")).unwrap_or_default();
        format!("cannot produce to Kafka's topic {topic}: {cause}{earlier}")
    }
}

/// Waits for every answer, so that nothing of one batch is under way beside the next.
async fn errors_of(deliveries: Vec<DeliveryFuture>) -> Vec<KafkaError> {
    let mut errors = Vec::new();
    for delivery in deliveries {
        errors.extend(match delivery.await {
            Ok(delivered) => delivered.err().map(|(error, _)| error),
            Err(_) => Some(KafkaError::Canceled),
        });
    }
    errors
}

fn blames_record(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge | Code::InvalidRecord)
    )
}

impl Producer {
    fn new(settings: &Settings) -> Result<Self, String> {
        let (mut config, context) = (ClientConfig::new(), Context::default());
        for (name, value) in settings.read_properties()? {
            config.set(name, value);
        }
        let client = config.create_with_context(context.clone()).map_err(|error| match error {
            // The error's own text would quote the value.
            KafkaError::ClientConfig(_, _, name, _) => format!("librdkafka cannot take its {name}"),
            error => format!("cannot start a producer for Kafka: {error}"),
        })?;
        Ok(Self { client: Some(client), context })
    }

    fn client(&self) -> &FutureProducer<Context> {
        self.client.as_ref().expect("it has not been dropped")
    }
}

impl Drop for Producer {
    /// Dropping the client waits for its threads, which a worker must not.
    fn drop(&mut self) {
        if let (Some(client), Ok(runtime)) = (self.client.take(), Handle::try_current()) {
            runtime.spawn_blocking(move || drop(client));
        }
    }
}

impl ClientContext for Context {
    fn log(&self, _level: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "librdkafka: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            *self.0.lock() = Some(reason.into());
        }
    }
}
