//! Reading the store, with what is damaged in this copy borrowed from another node's.
//!
//! A record has the same offset on every node, and all keep what the same snapshots pin. A record is
//! reported as lost only once a majority has found that it lacks it. The damaged file stays as it is.

use std::ops::{ControlFlow, Range};
use std::{io, thread};

use bytes::Bytes;
use segment_store::{Corruption, Log, Offset, QueueId, Record, ReplayCursor};
use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use crate::Error;
use crate::link::{self, Purpose, Target, within};
use crate::node::Shared;
use crate::raft::is_majority;
use crate::rpc::Request;

/// A loan ends at the first record that takes it past this size.
const LOAN_BYTES: usize = 256 << 10;

type Visit<'a> = dyn FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()> + 'a;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Wanted {
    /// None for all records, as in a replay.
    pub(crate) queues: Option<Vec<u64>>,
    pub(crate) offsets: Range<u64>,
}

/// What a node has of the first offsets that are wanted.
#[derive(Serialize, Deserialize)]
pub(crate) enum Loan {
    /// All that is wanted below `end`.
    Records { records: Vec<(u64, Bytes)>, end: u64 },
    /// Its own copy is damaged below `end`.
    Lost { end: u64 },
    /// It has yet to apply them.
    Behind,
    /// It may have freed them, since a replay can begin at this later snapshot.
    Passed { replay_start: u64 },
}

/// Why borrowing ended before the damage did, with the first offset that was not visited.
enum Stop {
    /// The visitor broke.
    Before(Offset),
    /// The replay must begin again, further on.
    Passed(Offset),
}

/// As [`Log::read`].
pub(crate) fn read(
    shared: &Shared,
    queues: &[QueueId],
    mut range: Range<Offset>,
    visit: &mut Visit<'_>,
) -> Result<(), Error> {
    loop {
        let mut met = None;
        let own = until_damage(&mut met, visit);
        shared.storage.replica.with(|log| log.read(queues, range.clone(), own))?;
        let Some(damage) = met else { return Ok(()) };
        let lost = range.start.max(damage.offsets().start)..range.end.min(damage.offsets().end);
        range.start = lost.end;
        if borrow(shared, Some(queues), lost, &damage, visit).is_break() {
            return Ok(());
        }
    }
}

/// As [`Log::replay_from`], but it may also return false after visiting some records. The replay must
/// then begin again, at [`Replica::replay_start`](crate::storage::Replica::replay_start).
pub(crate) fn replay(
    shared: &Shared,
    place: &mut ReplayCursor,
    visit: &mut Visit<'_>,
) -> Result<bool, Error> {
    loop {
        let mut met = None;
        let own = until_damage(&mut met, visit);
        let is_whole = shared.storage.replica.with(|log| log.replay_from(place, own))?;
        let Some(damage) = met else { return Ok(is_whole) };
        if let ControlFlow::Break(stop) = borrow(shared, None, damage.offsets(), &damage, visit) {
            let (Stop::Before(next) | Stop::Passed(next)) = stop;
            *place = ReplayCursor::at(next);
            return Ok(matches!(stop, Stop::Before(_)));
        }
    }
}

/// The store is let go of before another node is waited for.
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

/// Visits what others have of `lost`, and the loss of the rest.
fn borrow(
    shared: &Shared,
    queues: Option<&[QueueId]>,
    lost: Range<Offset>,
    damage: &Corruption,
    visit: &mut Visit<'_>,
) -> ControlFlow<Stop> {
    if shared.storage.replica.note_damage() {
        warn!(%damage, "asking other nodes for what is damaged here; this node should be replaced");
    }
    let loss = |offsets| Corruption::new(damage.path(), offsets, damage.cause());
    let queues = queues.map(|all| all.iter().map(|queue| queue.get()).collect());
    let mut wanted = Wanted { queues, offsets: lost.start.get()..lost.end.get() };
    while !wanted.offsets.is_empty() {
        let end = match ask_around(shared, &wanted) {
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
                shared.storage.replica.skip_replay_to(Offset::new(replay_start));
                return ControlFlow::Break(Stop::Passed(Offset::new(wanted.offsets.start)));
            }
            Loan::Behind if shared.is_in_office() => {
                thread::sleep(shared.config.heartbeat());
                continue;
            }
            // Nothing that a node concludes out of office is committed.
            Loan::Behind => wanted.offsets.end,
            Loan::Lost { end } => end,
        };
        let offsets = Offset::new(wanted.offsets.start)..Offset::new(end);
        visit(Err(loss(offsets))).map_break(|()| Stop::Before(Offset::new(end)))?;
        wanted.offsets.start = end;
    }
    ControlFlow::Continue(())
}

/// The first answer that helps, or else the shortest gap if a majority has one. Failing both, those
/// who may have the records are behind or do not answer.
fn ask_around(shared: &Shared, wanted: &Wanted) -> Loan {
    let (node, membership) = (shared.config.node, shared.membership());
    let mut others = Vec::from_iter(membership.nodes().filter(|(id, _)| **id != node));
    others.sort_by_key(|(id, _)| !shared.is_with_me(**id));
    let (mut lacking, mut gap_end) = (vec![node], wanted.offsets.end);
    for target in others.into_iter().map(|(id, member)| shared.target(*id, member)) {
        match shared.block_on(ask(shared, &target, wanted)) {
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

async fn ask(shared: &Shared, target: &Target, wanted: &Wanted) -> io::Result<Loan> {
    let (config, mut link) =
        (&shared.config, link::dial(&shared.config, target, Purpose::Requests).await?);
    within(config.append_timeout(), link.send(&Request::Borrow(wanted.clone()))).await?;
    link.receive_long(config.append_timeout()).await
}

/// Answers another node from this one's store alone.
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
