//! Group commit: concurrent callers share one sync, with no timer and no thread.
//!
//! If no write is under way, the caller writes every waiting batch. Callers that arrive meanwhile
//! form the next group.

use std::mem;
use std::sync::{Arc, OnceLock};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Batch, Offset, Result};

#[derive(Debug, Default)]
pub(super) struct GroupCommit {
    state: Mutex<State>,
    finished: Condvar,
}

#[derive(Debug, Default)]
struct State {
    is_writing: bool,
    gathering: Group,
}

#[derive(Debug, Default)]
struct Group {
    batches: Vec<Batch>,
    records: u64,
    /// The offset of the group's first record.
    outcome: Arc<OnceLock<Result<Offset>>>,
}

impl GroupCommit {
    /// Returns the offset of the first record of `batch`, once some caller's `write` has written it.
    pub(super) fn submit(
        &self,
        batch: Batch,
        write: impl FnOnce(&[Batch]) -> Result<Offset>,
    ) -> Result<Offset> {
        let mut state = self.state.lock();
        let group = &mut state.gathering;
        let (records_before, outcome) = (group.records, Arc::clone(&group.outcome));
        group.records += batch.len_records() as u64;
        group.batches.push(batch);

        self.finished.wait_while(&mut state, |state| state.is_writing && outcome.get().is_none());
        let first = outcome.get().cloned().unwrap_or_else(|| {
            let group = mem::take(&mut state.gathering);
            state.is_writing = true;
            let written = MutexGuard::unlocked(&mut state, || write(&group.batches));
            state.is_writing = false;
            self.finished.notify_all();
            outcome.get_or_init(|| written).clone()
        })?;
        Ok(Offset::new(first.get() + records_before))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn two_records() -> Batch {
        let mut batch = Batch::new(Offset::ZERO);
        batch.push(&[], |_| {});
        batch.push(&[], |_| {});
        batch
    }

    #[test]
    fn callers_that_come_during_a_write_share_the_next() {
        let (commit, group_sizes) = (GroupCommit::default(), Mutex::new(Vec::new()));
        let follow = || {
            commit.submit(two_records(), |group| {
                group_sizes.lock().push(group.len());
                Ok(Offset::new(10))
            })
        };
        let mut offsets = thread::scope(|scope| {
            let mut followers = Vec::new();
            let led = commit.submit(two_records(), |_| {
                followers.extend([(); 3].map(|()| scope.spawn(follow)));
                while commit.state.lock().gathering.batches.len() < 3 {
                    thread::yield_now();
                }
                Ok(Offset::new(8))
            });
            assert_eq!(led.unwrap(), Offset::new(8));
            Vec::from_iter(
                followers.into_iter().map(|thread| thread.join().unwrap().unwrap().get()),
            )
        });
        offsets.sort_unstable();
        assert_eq!(offsets, [10, 12, 14]);
        assert_eq!(*group_sizes.lock(), [3]);
    }
}
