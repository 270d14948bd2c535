//! Standing ready: a node that does not lead replays its store as that grows.
//!
//! The store holds only what is committed, so nothing is ever taken back. A node that is elected
//! hands the result to its broker, which then need not read the store from the replay start.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use broker_core::{Replay, Settings};
use segment_store::{Offset, ReplayCursor};
use tokio::time::sleep;

use crate::node::Shared;
use crate::{Error, damage};

/// A step holds up the installing of a snapshot, and the taking of office.
const STEP_BYTES: usize = 4 << 20;

/// How long to wait before asking again for records that no node could lend.
const DAMAGE_PAUSE: Duration = Duration::from_secs(10);

/// What a broker forgets without a record, such as an expired retained message, stays in a replay.
/// So one starts over once it is this old, and this many times older than it took to catch up.
const LEAST_AGE: Duration = Duration::from_secs(600);
const AGE_FACTOR: u32 = 200;

pub(crate) struct Standby {
    replay: Replay,
    start: Offset,
    place: ReplayCursor,
    began: Instant,
    /// Known once it has caught up.
    lifetime: Option<Duration>,
}

pub(crate) async fn keep(shared: &Arc<Shared>) -> Error {
    loop {
        let own = Arc::clone(shared);
        match shared.storage.run(move |_| step(&own)).await {
            Ok(pause) => sleep(pause).await,
            Err(error) => return error,
        }
    }
}

/// Returns how long to wait before the next step.
fn step(shared: &Shared) -> Result<Duration, Error> {
    let (mut slot, idle) = (shared.standby.lock(), shared.config.heartbeat());
    let Some(settings) = shared.config.standby.as_ref().filter(|_| !shared.is_in_office()) else {
        return Ok(idle);
    };
    let start = shared.storage.replica.replay_start()?;
    slot.take_if(|own| own.place.next() < start || (own.start < start && own.is_old()));
    let standby = slot.get_or_insert_with(|| Standby::new(settings, start));

    let (mut len_bytes, mut lost) = (0, None);
    damage::replay(shared, &mut standby.place, &mut |found| {
        let record = match found {
            Ok(record) => record,
            Err(damage) => {
                lost = Some(damage.offsets().start);
                return ControlFlow::Break(());
            }
        };
        standby.replay.visit(Ok(record));
        len_bytes += record.as_bytes().len();
        if len_bytes < STEP_BYTES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    // A node that has them may only be away, so they are not given up until this one has to lead.
    if let Some(first) = lost {
        standby.place = ReplayCursor::at(first);
        return Ok(DAMAGE_PAUSE);
    }
    if len_bytes >= STEP_BYTES {
        return Ok(Duration::ZERO);
    }
    standby.lifetime.get_or_insert(LEAST_AGE.max(standby.began.elapsed() * AGE_FACTOR));
    Ok(idle)
}

/// Finishes the replay, if there is one and the store still has the rest.
pub(crate) fn take(shared: &Shared) -> Result<Option<(Replay, Offset)>, Error> {
    let Some(Standby { mut replay, mut place, .. }) = shared.standby.lock().take() else {
        return Ok(None);
    };
    let is_whole = damage::replay(shared, &mut place, &mut |found| {
        replay.visit(found);
        ControlFlow::Continue(())
    })?;
    Ok(is_whole.then(|| (replay, place.next())))
}

impl Standby {
    fn new(settings: &Settings, start: Offset) -> Self {
        let (replay, place) = (Replay::new(settings), ReplayCursor::at(start));
        Self { replay, start, place, began: Instant::now(), lifetime: None }
    }

    fn is_old(&self) -> bool {
        self.lifetime.is_some_and(|lifetime| self.began.elapsed() > lifetime)
    }
}
