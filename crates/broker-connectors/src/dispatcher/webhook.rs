//! The sink for any HTTP service: a request for each output, or one for all those of a batch.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use broker_core::dispatch::Answer;
use parking_lot::Mutex;

use super::consumer::{Consumer, RequestBody};
use super::sink::{Batch, Item, Sink, SinkError};
use super::{BodyFormat, Dispatcher};

pub(super) struct Webhook {
    consumer: Consumer,
    format: BodyFormat,
    is_batched: bool,
    /// For each queue with a partly posted message, that message's idempotency key and how many of
    /// its outputs were accepted. A retry goes on from there.
    accepted: Mutex<HashMap<u64, (String, usize)>>,
}

impl Webhook {
    pub(super) fn new(consumer: Consumer, dispatcher: &Dispatcher) -> Self {
        let (format, is_batched) = (dispatcher.format, dispatcher.batch.is_some());
        Self { consumer, format, is_batched, accepted: Mutex::default() }
    }

    async fn post_each(&self, item: &Item, key: String) -> Result<(), SinkError> {
        let first = match self.accepted.lock().get(&item.queue) {
            Some((earlier, count)) if *earlier == key => *count,
            _ => 0,
        };
        for (index, output) in item.outputs.iter().enumerate().skip(first) {
            let body = match self.format {
                BodyFormat::Lines => unquoted(output).into_owned() + "\n",
                BodyFormat::Json => output.clone(),
            };
            self.post(body, format!("{key}-{index}")).await?;
            if index + 1 < item.outputs.len() {
                self.accepted.lock().insert(item.queue, (key.clone(), index + 1));
            }
        }
        self.accepted.lock().remove(&item.queue);
        Ok(())
    }

    async fn post(&self, body: String, idempotency_key: String) -> Result<(), SinkError> {
        match self.consumer.send(RequestBody::new(body.into_bytes(), idempotency_key)).await {
            Answer::Ack => Ok(()),
            Answer::Nack(cause) => Err(SinkError::Refused { cause, item: None }),
            Answer::Paused(cause, pause) => Err(SinkError::Paused(cause, pause)),
            Answer::Failed(cause) => Err(SinkError::Unavailable(cause)),
            other => unreachable!("no reply reads as {other:?}"),
        }
    }
}

impl Sink for Webhook {
    async fn send(&self, batch: &Batch) -> Result<(), SinkError> {
        if self.format == BodyFormat::Lines {
            refuse_line_breaks(batch)?;
        }
        if self.is_batched {
            let body = if self.format == BodyFormat::Lines { lines(batch) } else { array(batch) };
            return self.post(body, batch_key(batch)).await;
        }
        for item in &batch.items {
            self.post_each(item, batch.idempotency_key(item)).await?;
        }
        Ok(())
    }
}

fn array(batch: &Batch) -> String {
    let mut body = empty_body(batch);
    for (_, output) in batch.outputs() {
        body.extend([if body.is_empty() { "[" } else { "," }, output]);
    }
    body + "]"
}

fn lines(batch: &Batch) -> String {
    let mut body = empty_body(batch);
    for (_, output) in batch.outputs() {
        body.extend([&*unquoted(output), "\n"]);
    }
    body
}

fn refuse_line_breaks(batch: &Batch) -> Result<(), SinkError> {
    for (index, item) in batch.items.iter().enumerate() {
        if item.outputs.iter().any(|output| unquoted(output).contains(['\n', '\r'])) {
            let cause = "an output has a line break, and would count as two lines".into();
            return Err(SinkError::Refused { cause, item: Some(index) });
        }
    }
    Ok(())
}

fn empty_body(batch: &Batch) -> String {
    String::with_capacity(1 + batch.outputs().map(|(_, output)| output.len() + 1).sum::<usize>())
}

/// The text of a JSON string, or else the JSON itself.
pub(super) fn unquoted(json: &str) -> Cow<'_, str> {
    let text = json.starts_with('"').then(|| serde_json::from_str(json).ok()).flatten();
    text.map_or(Cow::Borrowed(json), Cow::Owned)
}

/// The same only for the same messages, since a retry may be cut differently.
fn batch_key(batch: &Batch) -> String {
    let mut hasher = DefaultHasher::new();
    batch.items.iter().for_each(|item| (item.message.offset, item.message.time).hash(&mut hasher));
    format!("{}-{:016x}", batch.idempotency_key(&batch.items[0]), hasher.finish())
}
