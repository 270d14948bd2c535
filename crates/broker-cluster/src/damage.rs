//! Reading the store, with what is damaged in this copy borrowed from another node's.
//!
//! A record has the same offset on every node, and all keep what the same snapshots pin. Only what
//! no node can lend is reported as lost. The damaged file stays as it is.

use std::io;
use std::ops::{ControlFlow, Range};

use bytes::Bytes;
use segment_store::{Corruption, Log, Offset, Place, QueueId, Record};
use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use crate::Error;
use crate::link::{self, Purpose, Target, within};
use crate::node::Shared;
use crate::rpc::Request;

/// A loan ends at the first record that takes it past this size.
const LOAN_BYTES: usize = 256 << 10;

const TROUBLE: &str = "its store is damaged, so it should be replaced";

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
    /// It has nothing to lend below `end`.
    Nothing { end: u64 },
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

/// As [`Log::replay_from`].
pub(crate) fn replay(
    shared: &Shared,
    place: &mut Place,
    visit: &mut Visit<'_>,
) -> Result<bool, Error> {
    loop {
        let mut met = None;
        let own = until_damage(&mut met, visit);
        let is_whole = shared.storage.replica.with(|log| log.replay_from(place, own))?;
        let Some(damage) = met else { return Ok(is_whole) };
        if let ControlFlow::Break(next) = borrow(shared, None, damage.offsets(), &damage, visit) {
            *place = Place::at(next);
            return Ok(true);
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

/// Visits what others have of `lost`, and the loss of the rest. It breaks with the next offset.
fn borrow(
    shared: &Shared,
    queues: Option<&[QueueId]>,
    lost: Range<Offset>,
    damage: &Corruption,
    visit: &mut Visit<'_>,
) -> ControlFlow<Offset> {
    if shared.note_trouble(TROUBLE) {
        warn!(%damage, "asking other nodes for what is damaged here; this node should be replaced");
    }
    let queues = queues.map(|all| all.iter().map(|queue| queue.get()).collect());
    let mut wanted = Wanted { queues, offsets: lost.start.get()..lost.end.get() };
    while !wanted.offsets.is_empty() {
        wanted.offsets.start = match ask_around(shared, &wanted) {
            Loan::Records { records, end } => {
                for (offset, bytes) in &records {
                    let offset = Offset::new(*offset);
                    let spoilt =
                        || Corruption::new(damage.path(), offset..offset.next(), damage.cause());
                    let record = Record::from_bytes(offset, bytes).ok_or_else(spoilt);
                    visit(record).map_break(|()| offset.next())?;
                }
                end
            }
            Loan::Nothing { end } => {
                let offsets = Offset::new(wanted.offsets.start)..Offset::new(end);
                let loss = Corruption::new(damage.path(), offsets, damage.cause());
                visit(Err(loss)).map_break(|()| Offset::new(end))?;
                end
            }
        };
    }
    ControlFlow::Continue(())
}

/// The first loan that has records, or else the shortest gap. Nodes that are known to be up go first.
fn ask_around(shared: &Shared, wanted: &Wanted) -> Loan {
    let membership = shared.membership();
    let mut others =
        Vec::from_iter(membership.nodes().filter(|(id, _)| **id != shared.config.node));
    others.sort_by_key(|(id, _)| !shared.is_with_me(**id));
    let mut gap_end = wanted.offsets.end;
    for target in others.into_iter().map(|(id, member)| shared.target(*id, member)) {
        match shared.block_on(ask(shared, &target, wanted)) {
            Some(Ok(Loan::Nothing { end })) => gap_end = gap_end.min(end),
            Some(Ok(loan)) => return loan,
            Some(Err(cause)) => debug!(node = target.id, %cause, "cannot borrow records"),
            None => break,
        }
    }
    Loan::Nothing { end: gap_end }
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
        None => log.replay_from(&mut Place::at(range.start), visit)?,
    };
    Ok(if is_whole && end > start {
        Loan::Records { records, end }
    } else {
        Loan::Nothing { end: gap_end }
    })
}
