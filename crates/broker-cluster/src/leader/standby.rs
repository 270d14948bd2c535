//! Hot standby: a follower replays its store as the store grows.
//!
//! The store holds only committed records, so nothing has to be undone. An elected node hands the
//! replay to its broker, which then need not read the store from the start.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use broker_core::Replay;
use parking_lot::Mutex;
use segment_store::{Offset, ReplayCursor};
use tokio::time::sleep;

use super::damage::Reader;
use crate::Error;

/// The most to replay at a time, since a step delays both a snapshot's installation and a failover.
const STEP_BYTES: usize = 4 << 20;

/// How long to wait before asking again for damaged records that no node could supply.
const DAMAGE_PAUSE: Duration = Duration::from_secs(10);

/// A replay holds on to what a broker drops unlogged, such as an expired retained message. So it
/// starts over once its age exceeds both this and `AGE_FACTOR` times its catch-up time.
const MIN_AGE: Duration = Duration::from_secs(600);
const AGE_FACTOR: u32 = 200;

#[derive(Default)]
pub(crate) struct Standby(Mutex<Option<State>>);

struct State {
    replay: Replay,
    start: Offset,
    cursor: ReplayCursor,
    began: Instant,
    /// When to start over. Known once the replay has caught up.
    max_age: Option<Duration>,
}

impl Standby {
    pub(crate) async fn run(self: &Arc<Self>, reader: &Arc<Reader>) -> Error {
        loop {
            let (standby, source) = (Arc::clone(self), Arc::clone(reader));
            match reader.storage.run(move |_| standby.step(&source)).await {
                Ok(pause) => sleep(pause).await,
                Err(error) => return error,
            }
        }
    }

    /// Returns how long to wait before the next step.
    fn step(&self, reader: &Reader) -> Result<Duration, Error> {
        let (mut slot, config) = (self.0.lock(), &reader.view.config);
        let Some(settings) = config.standby.as_ref().filter(|_| !reader.epoch.is_open()) else {
            return Ok(config.heartbeat());
        };
        let start = reader.storage.replica.replay_start()?;
        let is_old = |state: &State| state.max_age.is_some_and(|age| state.began.elapsed() > age);
        slot.take_if(|state| state.cursor.next() < start || (state.start < start && is_old(state)));
        let state = slot.get_or_insert_with(|| {
            let (replay, cursor) = (Replay::new(settings), ReplayCursor::at(start));
            State { replay, start, cursor, began: Instant::now(), max_age: None }
        });

        let (mut len_bytes, mut lost) = (0, None);
        reader.replay(&mut state.cursor, &mut |found| {
            match found {
                Ok(record) => {
                    state.replay.visit(Ok(record));
                    len_bytes += record.as_bytes().len();
                }
                Err(damage) => lost = Some(damage.offsets().start),
            }
            let goes_on = lost.is_none() && len_bytes < STEP_BYTES;
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        // A node with an intact copy may come back, so only a leader accepts the loss.
        if let Some(first) = lost {
            state.cursor = ReplayCursor::at(first);
            return Ok(DAMAGE_PAUSE);
        }
        if len_bytes >= STEP_BYTES {
            return Ok(Duration::ZERO);
        }
        state.max_age.get_or_insert(MIN_AGE.max(state.began.elapsed() * AGE_FACTOR));
        Ok(config.heartbeat())
    }

    /// Finishes the replay, if there is one and the store still has the rest.
    pub(super) fn take(&self, reader: &Reader) -> Result<Option<Replay>, Error> {
        let Some(State { mut replay, mut cursor, .. }) = self.0.lock().take() else {
            return Ok(None);
        };
        let is_whole = reader.replay(&mut cursor, &mut |found| {
            replay.visit(found);
            ControlFlow::Continue(())
        })?;
        Ok(is_whole.then(|| replay.ending_at(cursor.next())))
    }
}
