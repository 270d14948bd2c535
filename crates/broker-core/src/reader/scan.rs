//! Measuring many backlogs at once from the log, outside the broker's lock.
//!
//! Requests are grouped by the queue that they most share with others, and each group is read once,
//! in order, a block at a time. So a queue is read once however many readers it has, and wherever
//! their checkpoints are. Parts that no request needs are skipped.

mod block;

use std::ops::{ControlFlow, Range};

use foldhash::HashMap;
use segment_store::{Corruption, Offset, QueueId};

use self::block::Block;
use crate::ids::ReaderId;
use crate::log::{Persistence, PersistenceError};
use crate::time::Timestamp;

/// One run of a scan reads about this many records, so that other reads get their turn.
const RECORDS_PER_RUN: usize = 16 << 10;
const BYTES_PER_RUN: usize = 4 << 20;
/// Starting a read counts as this many records, since it may cost a page from the disk.
const RECORDS_PER_READ: usize = 64;

/// Why a part of a backlog is being read. Each reader goes through these jobs in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Job {
    /// Find the *head*: the first message that has not expired.
    Head,
    Count,
    /// Find where to cut to drop `excess_bytes`. The other fields are the backlog's size when this
    /// was requested, to tell how much the reader has taken since.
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
    /// The queues that count only from a later offset, each with that offset.
    pub(crate) late: Vec<(Offset, QueueId)>,
    pub(crate) takes_qos0: bool,
}

/// A request to measure a span for a reader, with the result so far.
#[derive(Debug)]
pub(crate) struct ScanRequest {
    pub(crate) id: ReaderId,
    pub(crate) job: Job,
    pub(crate) span: Span,
    /// The result: from the span's start to `end` there are `messages`, which take `bytes`.
    pub(crate) end: Offset,
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
    /// For [`Job::Head`], when the head at `end` expires.
    pub(crate) expires_at: Option<Timestamp>,
    group: Group,
}

/// Identifies the requests that are read together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    /// The requests that share this queue more widely than any of their others.
    Queue(QueueId),
    /// The request at this index, which is read alone because its span has `late` queues.
    Alone(usize),
}

impl ScanRequest {
    pub(crate) fn new(id: ReaderId, job: Job, span: Span) -> Self {
        let (end, group) = (span.range.start, Group::Alone(0));
        Self { id, job, span, end, messages: 0, bytes: 0, expires_at: None, group }
    }

    /// Adds a block that covers the log up to `reached`. Returns whether the request is answered.
    fn measure(&mut self, block: &Block, reached: Offset) -> bool {
        let (share, start) = (block.share(&self.span), self.end);
        let end = reached.min(self.span.range.end);
        let stop = match self.job {
            Job::Head => {
                let head = share.first_unexpired(start).filter(|(at, _)| *at < end);
                self.expires_at = head.and_then(|(_, expiry)| expiry);
                head.map(|(at, _)| at)
            }
            Job::Count => None,
            Job::Cut { excess_bytes, .. } => {
                let last = share.reaching(start, excess_bytes - self.bytes);
                last.filter(|at| *at < end).map(Offset::next)
            }
        };
        self.end = stop.unwrap_or(end);
        let (messages, bytes) = share.size(start..self.end);
        (self.messages, self.bytes) = (self.messages + messages, self.bytes + bytes);
        stop.is_some() || end == self.span.range.end
    }
}

/// Requests that are answered together. The scan goes back and forth between broker and driver:
/// first while it collects requests, so that `requests` grows outside the lock, and then to read.
#[derive(Debug, Default)]
pub(crate) struct BacklogScan {
    requests: Vec<ScanRequest>,
    added: Vec<ScanRequest>,
    /// Set once the scan is closed. Messages that expired by this time are skipped to find a head.
    expired_by: Option<Timestamp>,
    /// The requests below this index have been started. `active` lists the unanswered among them.
    begun: usize,
    active: Vec<usize>,
    /// The next block's record limit, unless counting. It doubles from 1: most searches end early.
    stride: usize,
    /// Damage met while seeking a head. The reader may skip those records, and so never report it.
    pub(crate) damage: Vec<Corruption>,
}

impl BacklogScan {
    pub(crate) fn len(&self) -> usize {
        self.requests.len() + self.added.len()
    }

    pub(crate) fn add(&mut self, request: ScanRequest) {
        self.added.push(request);
    }

    /// Stops taking requests, so that reading can start.
    pub(crate) fn close(&mut self, expired_by: Timestamp) {
        self.expired_by = Some(expired_by);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.expired_by.is_some()
    }

    /// If every request of a closed scan is answered, returns them and resets the scan.
    pub(crate) fn take_answers(&mut self) -> Option<Vec<ScanRequest>> {
        self.is_finished().then(|| std::mem::take(self).requests)
    }

    /// Does a bounded amount of reading, which may wait for the disk.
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
        for queue in self.requests.iter().flat_map(|request| &request.span.queues) {
            *readers.entry(*queue).or_default() += 1;
        }
        for (index, ScanRequest { span, group, .. }) in self.requests.iter_mut().enumerate() {
            let most = span.queues.iter().max_by_key(|queue| (readers[*queue], **queue));
            let shared = most.filter(|_| span.late.is_empty());
            *group = shared.map_or(Group::Alone(index), |queue| Group::Queue(*queue));
        }
        self.requests.sort_unstable_by_key(|request| (request.group, request.span.range.start));
    }

    /// Reads and measures the next block. Returns the work done, counted in records.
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

        // Stop the read at the start of the first request whose queues it does not include. To keep
        // reads few, include the queues of some upcoming requests: half as many as are active.
        let active = || self.active.iter().map(|index| &self.requests[*index]);
        let coming =
            || self.requests[self.begun..].iter().take_while(|request| request.group == group);
        let ahead = self.active.len() / 2;
        let end = active().map(|request| request.span.range.end).max().unwrap_or(start);
        let mut reached =
            coming().nth(ahead).map_or(end, |request| request.span.range.start.min(end));
        let spans = active().chain(coming().take(ahead)).map(|request| &request.span);
        let (mut starts, mut work) = (HashMap::default(), RECORDS_PER_READ);
        for span in spans {
            starts.extend(span.queues.iter().map(|queue| (*queue, start)));
            starts.extend(span.late.iter().map(|(from, queue)| (*queue, *from)));
            work += span.queues.len();
        }
        let queues: Vec<_> = starts.keys().copied().collect();
        let is_counting = active().any(|request| request.job == Job::Count);
        let seeks_head = active().any(|request| request.job == Job::Head);
        let limit = if is_counting { RECORDS_PER_RUN } else { self.stride };

        let mut block = Block::default();
        persistence.read(&queues, start..reached, &mut |result| {
            let record = match result {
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
        let is_due =
            |request: &ScanRequest| request.group == group && request.span.range.start < end;
        while self.requests.get(self.begun).is_some_and(is_due) {
            self.active.push(self.begun);
            self.begun += 1;
        }
    }
}
