//! Reading the store, and *borrowing* from other nodes any records that are damaged here.
//!
//! A record has the same offset on every node, and all nodes reclaim the same records. A record is
//! reported as lost only once a majority lacks it. The damaged file is not repaired.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::{io, thread};

use bytes::Bytes;
use segment_store::{Corruption, Log, Offset, QueueId, Record, ReplayCursor};
use tokio::runtime::Handle;
use tracing::{debug, warn};

use super::epoch::CurrentEpoch;
use crate::Error;
use crate::net::{self, Loan, Purpose, Request, Target, Wanted, within};
use crate::raft::is_majority;
use crate::storage::Storage;
use crate::view::View;

/// A reply to a borrow ends with the record that takes it to this size.
const LOAN_BYTES: usize = 256 << 10;

pub(super) type Visit<'a> = dyn FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()> + 'a;

/// Reads the store on the calling thread, which blocks while other nodes are asked.
pub(crate) struct Reader {
    pub(crate) view: Arc<View>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) epoch: CurrentEpoch,
    pub(crate) runtime: Handle,
}

/// Why borrowing stopped early, with the first offset that was not visited.
enum Stop {
    /// The visitor returned `Break`.
    Before(Offset),
    /// The other node may have reclaimed the records, so the replay must restart further on.
    Passed(Offset),
}

impl Reader {
    /// As [`Log::read`].
    pub(super) fn read(
        &self,
        queues: &[QueueId],
        mut range: Range<Offset>,
        visit: &mut Visit<'_>,
    ) -> Result<(), Error> {
        loop {
            let mut met = None;
            let visit_intact = until_damage(&mut met, visit);
            self.storage.replica.with(|log| log.read(queues, range.clone(), visit_intact))?;
            let Some(damage) = met else { return Ok(()) };
            let lost = range.start.max(damage.offsets().start)..range.end.min(damage.offsets().end);
            range.start = lost.end;
            if self.borrow(Some(queues), lost, &damage, visit).is_break() {
                return Ok(());
            }
        }
    }

    /// As [`Log::replay_from`], but it may also return false after visiting some records. The replay
    /// must then begin again, at the replica's new `replay_start`.
    pub(super) fn replay(
        &self,
        cursor: &mut ReplayCursor,
        visit: &mut Visit<'_>,
    ) -> Result<bool, Error> {
        loop {
            let mut met = None;
            let visit_intact = until_damage(&mut met, visit);
            let is_whole =
                self.storage.replica.with(|log| log.replay_from(cursor, visit_intact))?;
            let Some(damage) = met else { return Ok(is_whole) };
            if let ControlFlow::Break(stop) = self.borrow(None, damage.offsets(), &damage, visit) {
                let (Stop::Before(next) | Stop::Passed(next)) = stop;
                *cursor = ReplayCursor::at(next);
                return Ok(matches!(stop, Stop::Before(_)));
            }
        }
    }

    /// Visits the records in `lost` that other nodes have, and reports the rest as corruption.
    fn borrow(
        &self,
        queues: Option<&[QueueId]>,
        lost: Range<Offset>,
        damage: &Corruption,
        visit: &mut Visit<'_>,
    ) -> ControlFlow<Stop> {
        if self.storage.replica.note_damage() {
            warn!(%damage, "asking other nodes for what is damaged here; this node should be replaced");
        }
        let loss = |offsets| Corruption::new(damage.path(), offsets, damage.cause());
        let queues = queues.map(|all| all.iter().map(|queue| queue.get()).collect());
        let mut wanted = Wanted { queues, offsets: lost.start.get()..lost.end.get() };
        while !wanted.offsets.is_empty() {
            let end = match self.ask_around(&wanted) {
                Loan::Records { records, end } => {
                    for (offset, bytes) in &records {
                        let offset = Offset::new(*offset);
                        let record = Record::from_bytes(offset, bytes);
                        visit(record.ok_or_else(|| loss(offset..offset.next())))
                            .map_break(|()| Stop::Before(offset.next()))?;
                    }
                    wanted.offsets.start = end;
                    continue;
                }
                Loan::Passed { replay_start } => {
                    self.storage.replica.skip_replay_to(Offset::new(replay_start));
                    return ControlFlow::Break(Stop::Passed(Offset::new(wanted.offsets.start)));
                }
                Loan::Behind if self.epoch.is_open() => {
                    thread::sleep(self.view.config.heartbeat());
                    continue;
                }
                // A follower need not wait: it commits nothing, so a false loss does no harm.
                Loan::Behind => wanted.offsets.end,
                Loan::Lost { end } => end,
            };
            let offsets = Offset::new(wanted.offsets.start)..Offset::new(end);
            visit(Err(loss(offsets))).map_break(|()| Stop::Before(Offset::new(end)))?;
            wanted.offsets.start = end;
        }
        ControlFlow::Continue(())
    }

    /// The first `Records` or `Passed` from any node. Otherwise `Lost`, with the shortest gap, if a
    /// majority lacks the records, and `Behind` if some node may yet supply them.
    fn ask_around(&self, wanted: &Wanted) -> Loan {
        let membership = self.view.membership();
        let mut others = self.view.others(&membership);
        others.sort_by_key(|target| !self.view.is_supporter(target.id));
        let (mut lacking, mut gap_end) = (vec![self.view.config.node], wanted.offsets.end);
        for target in others {
            match self.ask(&target, wanted) {
                Some(Ok(Loan::Lost { end })) => {
                    lacking.push(target.id);
                    gap_end = gap_end.min(end);
                }
                Some(Ok(Loan::Behind)) | None => {}
                Some(Ok(loan)) => return loan,
                Some(Err(cause)) => debug!(node = target.id, %cause, "cannot borrow records"),
            }
        }
        let is_lost = is_majority(&membership, |id| lacking.contains(&id));
        if is_lost { Loan::Lost { end: gap_end } } else { Loan::Behind }
    }

    /// Returns `None` if this node stops first.
    fn ask(&self, target: &Target, wanted: &Wanted) -> Option<io::Result<Loan>> {
        let (config, _runtime) = (&self.view.config, self.runtime.enter());
        let ask = async {
            let mut link = net::dial(config, target, Purpose::Requests).await?;
            within(config.append_timeout(), link.send(&Request::Borrow(wanted.clone()))).await?;
            link.receive_long(config.append_timeout()).await
        };
        pollster::block_on(async {
            tokio::select! {
                biased;
                _ = self.storage.failure.wait() => None,
                loan = ask => Some(loan),
            }
        })
    }
}

/// Stops a read at the first damage, so that the store is unlocked while other nodes are asked.
fn until_damage(
    met: &mut Option<Corruption>,
    visit: &mut Visit<'_>,
) -> impl FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()> {
    move |found| match found {
        Ok(record) => visit(Ok(record)),
        Err(damage) => {
            *met = Some(damage);
            ControlFlow::Break(())
        }
    }
}

/// Answers a [`Request::Borrow`] from this node's store alone.
pub(crate) fn lend(log: &Log, wanted: &Wanted) -> Result<Loan, segment_store::Error> {
    let (start, mut end) = (wanted.offsets.start, wanted.offsets.end.min(log.next_offset().get()));
    if end <= start {
        return Ok(Loan::Behind);
    }
    let (mut records, mut len_bytes, mut gap_end) = (Vec::new(), 0, wanted.offsets.end);
    let range = Offset::new(start)..Offset::new(end);
    let visit = |found: Result<Record<'_>, Corruption>| match found {
        Ok(record) if record.offset().get() >= end => ControlFlow::Break(()),
        Ok(record) => {
            records.push((record.offset().get(), Bytes::copy_from_slice(record.as_bytes())));
            len_bytes += record.as_bytes().len();
            if len_bytes < LOAN_BYTES {
                return ControlFlow::Continue(());
            }
            end = record.offset().next().get();
            ControlFlow::Break(())
        }
        Err(damage) => {
            end = end.min(damage.offsets().start.get());
            gap_end = gap_end.min(damage.offsets().end.get());
            ControlFlow::Break(())
        }
    };
    let is_whole = match &wanted.queues {
        Some(queues) => {
            let queues = Vec::from_iter(queues.iter().copied().map(QueueId::new));
            log.read(&queues, range, visit).map(|()| true)?
        }
        None => log.replay_from(&mut ReplayCursor::at(range.start), visit)?,
    };
    Ok(if !is_whole {
        Loan::Passed { replay_start: log.replay_start().get() }
    } else if end > start {
        Loan::Records { records, end }
    } else {
        Loan::Lost { end: gap_end }
    })
}
