//! Every node's periodic work: reclaiming space, taking checkpoints and trimming the Raft log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use segment_store::Space;
use tokio::time::sleep;

use crate::Error;
use crate::raft::Raft;
use crate::storage::Storage;
use crate::view::View;

const PERIOD: Duration = Duration::from_millis(250);

/// A checkpoint is due after a segment of the Raft log, or after this long if anything was applied.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(10);

/// A node that has missed less than this many segments of the Raft log needs no snapshot.
const KEPT_SEGMENTS: u64 = 8;

/// The kept segments may take at most an eighth of the Raft log's disk space.
const KEPT_DIVISOR: u64 = 8;

/// Reclaims and measures the store. A reclaim can be long, so this has a task to itself.
pub(crate) async fn maintain_store(storage: &Arc<Storage>) -> Error {
    loop {
        if let Err(error) = storage.run(|storage| storage.replica.maintain()).await {
            return error;
        }
        sleep(PERIOD).await;
    }
}

pub(crate) async fn trim_log(
    view: &View,
    storage: &Arc<Storage>,
    raft: &Raft,
) -> Result<(), Error> {
    let log = &storage.log;
    let mut checkpointed_at = Instant::now();
    loop {
        let (space, segment_bytes) = storage.run(|storage| storage.log.maintain()).await?;
        let metrics = raft.data_metrics().borrow().clone();
        let checkpointed = metrics.snapshot.map(|id| id.index);
        if metrics.last_applied > metrics.snapshot
            && (log.bytes_after(checkpointed) >= segment_bytes
                || checkpointed_at.elapsed() >= CHECKPOINT_INTERVAL)
        {
            checkpointed_at = Instant::now();
            raft.trigger().snapshot().await.map_err(Error::engine)?;
        }

        let followers =
            metrics.replication.iter().flatten().filter(|(id, _)| view.is_supporter(**id));
        let lag_bytes =
            followers.map(|(_, matched)| log.bytes_after(matched.map(|id| id.index))).max();
        let needed_bytes =
            if storage.sending.receiver_count() > 0 { u64::MAX } else { lag_bytes.unwrap_or(0) };
        let store_bytes = storage.replica.space().used_bytes;
        let kept_bytes = bytes_to_keep(space, segment_bytes, store_bytes, needed_bytes);
        // Less than a segment would free nothing.
        if log.bytes_after(None) > kept_bytes.saturating_add(segment_bytes)
            && let Some(last) = log.last_outside(kept_bytes).min(checkpointed)
        {
            raft.trigger().purge_log(last).await.map_err(Error::engine)?;
        }
        sleep(PERIOD).await;
    }
}

/// How much of the Raft log to keep. It covers a lagging node, which might otherwise need snapshot
/// after snapshot, but not once it costs more to send than the store, or fills half the disk.
fn bytes_to_keep(log: Space, segment_bytes: u64, store_bytes: u64, needed_bytes: u64) -> u64 {
    let size_bytes = log.used_bytes.saturating_add(log.room_bytes);
    let usual = (KEPT_SEGMENTS * segment_bytes).min(size_bytes / KEPT_DIVISOR);
    let most = usual.saturating_add(store_bytes).min(size_bytes / 2);
    needed_bytes.min(most).max(usual)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_kept_for_a_node_that_is_catching_up_but_not_without_end() {
        let ample = Space::new(0, 1 << 40);
        assert_eq!(bytes_to_keep(ample, 10, 1000, 0), 80);
        assert_eq!(bytes_to_keep(ample, 10, 1000, 500), 500);
        assert_eq!(bytes_to_keep(ample, 10, 1000, u64::MAX), 1080);
        assert_eq!(bytes_to_keep(Space::new(160, 0), 10, 1000, 0), 20);
        assert_eq!(bytes_to_keep(Space::new(160, 0), 10, 1000, u64::MAX), 80);
    }
}
