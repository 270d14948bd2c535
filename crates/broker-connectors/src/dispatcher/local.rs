//! The sink that publishes a transform's outputs in this broker.

use std::collections::HashMap;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use broker_core::dispatch::{DispatcherId, QueueError, Queues};
use broker_runtime::engine::Engine;
use mqtt_codec::{QoS, TopicBuf};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Dispatcher;
use super::sink::{Batch, Sink, SinkError};
use super::webhook::unquoted;

pub(super) const URL: &str = "local:";
pub(super) const BATCH: usize = 256;
/// The most messages that are published under one hold of the core's lock.
const PUBLISHES_PER_LOCK: usize = 64;

const SHAPE: &str = "an output for local: is {topic, payload, qos, retain}";

pub(super) fn check(dispatcher: &Dispatcher) -> Result<(), String> {
    match (&dispatcher.transform, &dispatcher.ca) {
        (None, _) => Err(format!("it needs a transform, since {SHAPE}")),
        (_, Some(_)) => Err("it has a ca file, but connects to nothing".into()),
        _ => Ok(()),
    }
}

pub(super) struct Local {
    engine: Engine,
    dispatcher: DispatcherId,
    /// The last output that was published of each queue whose batch is unfinished. So the retries
    /// of a batch for which storage has no room do not publish its start again and again.
    reached: Mutex<HashMap<u64, Place>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    offset: u64,
    output: usize,
    seed: u64,
}

struct Publish {
    item: usize,
    place: Place,
    topic: TopicBuf,
    payload: Vec<u8>,
    qos: QoS,
    retain: bool,
}

impl Local {
    pub(super) fn new(engine: &Engine, dispatcher: DispatcherId) -> Self {
        Self { engine: engine.clone(), dispatcher, reached: Mutex::default() }
    }

    fn under_lock<T>(
        &self,
        action: impl FnOnce(&mut Queues<'_>) -> Result<T, SinkError>,
    ) -> Result<T, SinkError> {
        self.engine.queues(action).map_err(unavailable)?
    }

    fn publish(
        &self,
        queues: &mut Queues<'_>,
        batch: &Batch,
        next: &Publish,
    ) -> Result<(), SinkError> {
        let Publish { item, place, ref topic, ref payload, qos, retain } = *next;
        let (source, mut reached) = (&batch.items[item], self.reached.lock());
        if reached.get(&source.queue).is_some_and(|last| last.seed == place.seed && place <= *last)
        {
            return Ok(());
        }
        match queues.republish(
            self.dispatcher,
            &source.message,
            topic.as_topic(),
            payload,
            qos,
            retain,
        ) {
            Ok(()) => Ok(_ = reached.insert(source.queue, place)),
            Err(QueueError::Full) => Err(unavailable(QueueError::Full)),
            Err(cause) => Err(refused(item, cause)),
        }
    }
}

impl Sink for Local {
    async fn send(&self, batch: &Batch) -> Result<(), SinkError> {
        let mut publishes = Vec::new();
        for (index, item) in batch.items.iter().enumerate() {
            for (output, json) in item.outputs.iter().enumerate() {
                let place = Place { offset: item.message.offset, output, seed: batch.seed };
                publishes.push(parse(json, index, place).map_err(|cause| refused(index, cause))?);
            }
        }
        // All are checked first, so that a dead letter has published none of its outputs.
        for part in publishes.chunks(PUBLISHES_PER_LOCK) {
            self.under_lock(|queues| {
                part.iter().try_for_each(|Publish { item, topic, payload, qos, .. }| {
                    let checked = queues.check_output(topic.as_topic(), payload, *qos);
                    checked.map_err(|cause| refused(*item, cause))
                })
            })?;
        }
        for part in publishes.chunks(PUBLISHES_PER_LOCK) {
            self.under_lock(|queues| {
                part.iter().try_for_each(|next| self.publish(queues, batch, next))
            })?;
            tokio::task::yield_now().await;
        }
        let receipt = self.under_lock(|queues| Ok(queues.receipt()))?;
        self.engine.durable(receipt).await.map_err(unavailable)?;
        let mut reached = self.reached.lock();
        for item in &batch.items {
            if reached.get(&item.queue).is_some_and(|last| last.offset <= item.message.offset) {
                reached.remove(&item.queue);
            }
        }
        Ok(())
    }
}

fn parse(json: &str, item: usize, place: Place) -> Result<Publish, String> {
    /// Other keys are ignored, so that a transform may change a message and pass it on whole.
    #[derive(Deserialize)]
    struct Output<'a> {
        topic: String,
        #[serde(borrow)]
        payload: &'a RawValue,
        encoding: Option<String>,
        qos: Option<u8>,
        retain: Option<bool>,
    }

    if !json.starts_with('{') {
        return Err(SHAPE.into());
    }
    let output: Output<'_> = serde_json::from_str(json).map_err(|cause| {
        format!("{SHAPE}: {}", String::from_iter(cause.to_string().chars().take(200)))
    })?;
    let text = unquoted(output.payload.get());
    let payload = match output.encoding.as_deref() {
        None | Some("utf-8") => text.into_owned().into_bytes(),
        Some("base64") => {
            BASE64_STANDARD.decode(&*text).map_err(|_| "the output's payload is not base64")?
        }
        Some(_) => return Err("the output's encoding is neither utf-8 nor base64".into()),
    };
    let topic = output.topic.parse().map_err(|cause| format!("cannot use the topic: {cause}"))?;
    let qos =
        QoS::from_level(output.qos.unwrap_or(1)).ok_or("the output's qos is not 0, 1 or 2")?;
    Ok(Publish { item, place, topic, payload, qos, retain: output.retain.unwrap_or(false) })
}

fn refused(item: usize, cause: impl ToString) -> SinkError {
    SinkError::Refused { cause: cause.to_string(), item: Some(item) }
}

fn unavailable(cause: impl ToString) -> SinkError {
    SinkError::Unavailable(cause.to_string())
}
