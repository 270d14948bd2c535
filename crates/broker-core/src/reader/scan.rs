//! Measuring many stretches of the log at once, outside the broker's lock.
//!
//! Spans are grouped by the most popular of their queues, and each group is read once, in order, a
//! block at a time. So a queue is read once however many readers stand in it, and wherever they
//! stand. What no span needs is passed over.

mod block;

use std::ops::{ControlFlow, Range};

use foldhash::HashMap;
use segment_store::{Corruption, Offset, QueueId};

use self::block::Block;
use crate::ids::ReaderId;
use crate::log::{Persistence, PersistenceError};
use crate::time::Timestamp;

/// One run reads about this many records or bytes, so that other reads get their turn.
const RECORDS_PER_RUN: usize = 16 << 10;
const BYTES_PER_RUN: usize = 4 << 20;
/// The records that starting a read counts as, since it may cost a page from the disk.
const RECORDS_PER_READ: usize = 64;

/// Why a piece of a backlog is being read. Each reader goes through these in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Job {
    /// To find its first message, past any that have expired.
    Head,
    Count,
    /// With its count as it stood, which later tells what it has taken meanwhile.
    Cut {
        excess_bytes: u64,
        messages: i64,
        bytes: i64,
    },
}

/// The records of some queues within a range.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) queues: Vec<QueueId>,
    pub(crate) range: Range<Offset>,
    /// The queues that count only from a later offset.
    pub(crate) late: Vec<(Offset, QueueId)>,
    pub(crate) takes_qos0: bool,
}

/// A span to measure for a reader, as far as its job needs, and what has been found so far.
#[derive(Debug)]
pub(crate) struct ScanRequest {
    pub(crate) id: ReaderId,
    pub(crate) job: Job,
    pub(crate) span: Span,
    /// The messages from the span's start to `end`, and their bytes.
    pub(crate) end: Offset,
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
    /// When the message at `end` expires, if that is the head that was sought.
    pub(crate) expires_at: Option<Timestamp>,
    group: Group,
}

/// The requests that are read together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    /// Those whose most popular queue this is.
    Queue(QueueId),
    /// One that has late queues.
    Alone(usize),
}

impl ScanRequest {
    pub(crate) fn new(id: ReaderId, job: Job, span: Span) -> Self {
        let (end, group) = (span.range.start, Group::Alone(0));
        Self { id, job, span, end, messages: 0, bytes: 0, expires_at: None, group }
    }

    /// Takes in a block that has all of its records below `reached`. Returns whether it is answered.
    fn measure(&mut self, block: &Block, reached: Offset) -> bool {
        let (share, start) = (block.share(&self.span), self.end);
        let end = reached.min(self.span.range.end);
        let stop = match self.job {
            Job::Head => {
                share.first_lasting(start).filter(|(at, _)| *at < end).map(|(at, expiry)| {
                    self.expires_at = expiry;
                    at
                })
            }
            Job::Count => None,
            Job::Cut { excess_bytes, .. } => share
                .reaching(start, excess_bytes - self.bytes)
                .filter(|at| *at < end)
                .map(Offset::next),
        };
        self.end = stop.unwrap_or(end);
        let (messages, bytes) = share.size(start..self.end);
        (self.messages, self.bytes) = (self.messages + messages, self.bytes + bytes);
        stop.is_some() || end == self.span.range.end
    }
}

/// Inquiries on their way to being answered. It goes to and fro while they are gathered, so that its
/// list grows outside the lock, and then until they all are answered.
#[derive(Debug, Default)]
pub(crate) struct BacklogScan {
    requests: Vec<ScanRequest>,
    added: Vec<ScanRequest>,
    /// Once it has all its requests: messages that have expired by this time are not heads.
    expired_by: Option<Timestamp>,
    /// The requests below this index have been begun, and those of them that are not yet answered.
    begun: usize,
    active: Vec<usize>,
    /// The records that the next block may have, if all that is sought may be near.
    stride: usize,
    /// What was met where a reader may be moved past it, and so would never report it.
    pub(crate) damage: Vec<Corruption>,
}

impl BacklogScan {
    pub(crate) fn len(&self) -> usize {
        self.requests.len() + self.added.len()
    }

    pub(crate) fn add(&mut self, request: ScanRequest) {
        self.added.push(request);
    }

    /// No more requests will be added, so reading can start.
    pub(crate) fn close(&mut self, expired_by: Timestamp) {
        self.expired_by = Some(expired_by);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.expired_by.is_some()
    }

    /// Takes out the requests of a closed scan if they all are answered, and opens it again.
    pub(crate) fn take_answers(&mut self) -> Option<Vec<ScanRequest>> {
        self.is_finished().then(|| std::mem::take(self).requests)
    }

    /// Goes on for a bounded while, which may wait for the disk.
    pub(crate) fn run(&mut self, persistence: &dyn Persistence) -> Result<(), PersistenceError> {
        self.requests.append(&mut self.added);
        let Some(expired_by) = self.expired_by else { return Ok(()) };
        if self.begun == 0 {
            self.form_groups();
        }
        let (mut records, mut bytes) = (0, 0);
        while !self.is_finished() && records < RECORDS_PER_RUN && bytes < BYTES_PER_RUN {
            records += self.read_block(persistence, expired_by, &mut bytes)?;
        }
        Ok(())
    }

    fn is_finished(&self) -> bool {
        self.active.is_empty() && self.begun == self.requests.len()
    }

    fn form_groups(&mut self) {
        let mut readers = HashMap::<QueueId, usize>::default();
        for queue in self.requests.iter().flat_map(|own| &own.span.queues) {
            *readers.entry(*queue).or_default() += 1;
        }
        for (index, ScanRequest { span, group, .. }) in self.requests.iter_mut().enumerate() {
            let most = span.queues.iter().max_by_key(|queue| (readers[*queue], **queue));
            let shared = most.filter(|_| span.late.is_empty());
            *group = shared.map_or(Group::Alone(index), |queue| Group::Queue(*queue));
        }
        self.requests.sort_unstable_by_key(|own| (own.group, own.span.range.start));
    }

    /// Returns the work that it took, in records.
    fn read_block(
        &mut self,
        persistence: &dyn Persistence,
        expired_by: Timestamp,
        bytes: &mut usize,
    ) -> Result<usize, PersistenceError> {
        let ScanRequest { group, end: start, .. } =
            self.requests[self.active.first().copied().unwrap_or(self.begun)];
        self.stride = if self.active.is_empty() { 1 } else { RECORDS_PER_RUN.min(2 * self.stride) };
        self.begin_below(group, start.next());

        // The read stops where it would need the queues of one more request. So that starting reads
        // does not outweigh them, it takes in a share of those that may join on its way.
        let active = || self.active.iter().map(|index| &self.requests[*index]);
        let coming = || self.requests[self.begun..].iter().take_while(|own| own.group == group);
        let ahead = self.active.len() / 2;
        let end = active().map(|own| own.span.range.end).max().unwrap_or(start);
        let mut reached = coming().nth(ahead).map_or(end, |own| own.span.range.start.min(end));
        let spans = active().chain(coming().take(ahead)).map(|own| &own.span);
        let (mut starts, mut work) = (HashMap::default(), RECORDS_PER_READ);
        for span in spans {
            starts.extend(span.queues.iter().map(|queue| (*queue, start)));
            starts.extend(span.late.iter().map(|(from, queue)| (*queue, *from)));
            work += span.queues.len();
        }
        let queues: Vec<_> = starts.keys().copied().collect();
        let is_counting = active().any(|own| own.job == Job::Count);
        let seeks_head = active().any(|own| own.job == Job::Head);
        let limit = if is_counting { RECORDS_PER_RUN } else { self.stride };

        let mut block = Block::default();
        persistence.read(&queues, start..reached, &mut |found| {
            let record = match found {
                Ok(record) => record,
                Err(damage) => {
                    self.damage.extend(seeks_head.then_some(damage));
                    return ControlFlow::Continue(());
                }
            };
            let counts =
                |queue: &QueueId| starts.get(queue).is_some_and(|from| *from <= record.offset());
            block.push(record, record.queues().filter(counts), expired_by);
            *bytes += record.as_bytes().len();
            if block.len() < limit && *bytes < BYTES_PER_RUN {
                return ControlFlow::Continue(());
            }
            reached = record.offset().next();
            ControlFlow::Break(())
        })?;
        self.begin_below(group, reached);
        self.active.retain(|index| !self.requests[*index].measure(&block, reached));
        Ok(work + block.len())
    }

    fn begin_below(&mut self, group: Group, end: Offset) {
        let is_due = |own: &ScanRequest| own.group == group && own.span.range.start < end;
        while self.requests.get(self.begun).is_some_and(is_due) {
            self.active.push(self.begun);
            self.begun += 1;
        }
    }
}
