//! Takes one turn from the core to its destination: transforms its messages, and sends them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use broker_core::dispatch::{Answer, Turn};
use broker_runtime::Error;
use broker_runtime::engine::{Engine, blocking};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::consumer::RequestBody;
use super::destination::Outlet;
use super::sink::{AnySink, Batch, Item, SinkError};
use super::transform::Transform;

/// How often an unanswered request asks whether it holds up other topics.
const HANG_POLL: Duration = Duration::from_millis(500);

pub(super) struct Sender {
    pub(super) engine: Engine,
    pub(super) outlet: Outlet,
    pub(super) transform: Option<Transform>,
    /// Limits the batches that are being transformed, and so their threads and memory.
    pub(super) transforming: Semaphore,
    pub(super) outputs_message: bool,
    pub(super) is_one_lane: bool,
    /// `None` if the sink applies it itself.
    pub(super) timeout: Option<Duration>,
    /// The most messages, and the most outputs, in a batch.
    pub(super) batch: usize,
    pub(super) batch_bytes: usize,
}

/// The causes for which messages become dead letters, by offset.
type Rejections = BTreeMap<u64, String>;

impl Sender {
    pub(super) async fn send(self: &Arc<Self>, mut turn: Turn) -> Result<(Turn, Answer), Error> {
        let answer = match &self.outlet {
            Outlet::Mmmq(consumer) => match turn.dispatch().map(RequestBody::of_message) {
                Some(body) => {
                    let sent = self.unless_in_the_way(&turn, consumer.send(body)).await;
                    sent.unwrap_or(Answer::Abandoned)
                }
                None => Answer::Filtered,
            },
            Outlet::Sink(sink) => {
                let (permit, this) = (self.transforming.acquire().await, self.clone());
                let made;
                (turn, made) = blocking::<_, Error>(move || {
                    let made = this.make_batch(&mut turn);
                    Ok((turn, made))
                })
                .await?;
                drop(permit);
                match made {
                    Ok((batch, rejected)) => {
                        self.deliver(&**sink, &mut turn, batch, rejected).await?
                    }
                    Err(cause) => Answer::Failed(cause),
                }
            }
        };
        Ok((turn, answer))
    }

    /// Runs the sink's check, if it has one.
    pub(super) async fn check(&self) -> Result<(), String> {
        let Outlet::Sink(sink) = &self.outlet else { return Ok(()) };
        self.in_time(sink.check_boxed()).await?
    }

    /// Shortens the turn if its messages' outputs are too many for one batch.
    fn make_batch(&self, turn: &mut Turn) -> Result<(Batch, Rejections), String> {
        let messages = Vec::from_iter(turn.messages());
        let outputs = match &self.transform {
            Some(transform) if !messages.is_empty() => {
                let inputs = Vec::from_iter(messages.iter().map(|(_, message)| message));
                transform.apply(&inputs, self.batch, 2 * self.batch_bytes)?
            }
            _ => Vec::from_iter(messages.iter().map(|(_, message)| {
                Ok(Vec::from_iter(self.outputs_message.then(|| message.to_json())))
            })),
        };
        let (mut items, mut rejected) = (Vec::with_capacity(outputs.len()), Rejections::new());
        let (mut taken, mut output_count) = (0, 0);
        for ((queue, message), outputs) in messages.into_iter().zip(outputs) {
            output_count += outputs.as_ref().map_or(0, Vec::len);
            match outputs {
                Ok(_) if output_count > self.batch && !items.is_empty() => break,
                Ok(outputs) if outputs.is_empty() && self.transform.is_some() => {}
                Ok(outputs) => items.push(Item { message, queue, outputs }),
                Err(cause) => drop(rejected.insert(message.offset, cause)),
            }
            taken += 1;
        }
        turn.truncate(taken);
        Ok((Batch { items, seed: turn.seed() }, rejected))
    }

    async fn deliver(
        &self,
        sink: &dyn AnySink,
        turn: &mut Turn,
        mut batch: Batch,
        mut rejected: Rejections,
    ) -> Result<Answer, Error> {
        let mut was_refused = false;
        loop {
            if !rejected.is_empty() {
                match self.engine.queues(|queues| queues.reject(turn, &rejected))? {
                    Ok(receipt) => self.engine.durable(receipt).await?,
                    Err(_) => {
                        return Ok(Answer::Failed("storage has no room for a dead letter".into()));
                    }
                }
                batch.items.retain(|item| !rejected.contains_key(&item.message.offset));
            }
            if batch.items.is_empty() {
                return Ok(Answer::Filtered);
            }
            let sent = self.unless_in_the_way(turn, self.in_time(sink.send_boxed(&batch))).await;
            return Ok(match sent {
                Some(Ok(Ok(()))) => Answer::Ack,
                Some(Ok(Err(SinkError::Refused { cause, item }))) => {
                    let Some(index) = item.filter(|index| *index < batch.items.len()) else {
                        return Ok(Answer::Nack(cause));
                    };
                    let offset = batch.items[index].message.offset;
                    // Sending all the rest again for each of many bad messages takes quadratic time.
                    if was_refused {
                        turn.end_at_refusal(offset);
                        batch.items.truncate(index + 1);
                    }
                    (rejected, was_refused) = ([(offset, cause)].into(), true);
                    continue;
                }
                Some(Ok(Err(SinkError::Paused(cause, pause)))) => Answer::Paused(cause, pause),
                Some(Ok(Err(SinkError::Unavailable(cause))) | Err(cause)) => Answer::Failed(cause),
                None => Answer::Abandoned,
            });
        }
    }

    async fn in_time<T>(&self, call: impl Future<Output = T>) -> Result<T, String> {
        let Some(limit) = self.timeout else { return Ok(call.await) };
        let late = |_| format!("no answer in {}", humantime::format_duration(limit));
        timeout(limit, call).await.map_err(late)
    }

    /// Gives up on `sending` if it hangs while it holds up other topics.
    async fn unless_in_the_way<T>(
        &self,
        turn: &Turn,
        sending: impl Future<Output = T>,
    ) -> Option<T> {
        let hanging = async {
            let began = Instant::now();
            loop {
                sleep(HANG_POLL).await;
                let asked =
                    self.engine.queues(|queues| queues.is_in_the_way(turn, began.elapsed()));
                if matches!(asked, Ok(true)) {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            outcome = sending => Some(outcome),
            () = hanging, if !self.is_one_lane => None,
        }
    }
}
