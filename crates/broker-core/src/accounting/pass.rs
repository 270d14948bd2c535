//! One accounting pass: a visit to every reader, in steps that each hold the lock briefly.
//!
//! What must be read for a reader becomes a request, and many requests make one scan. The reader
//! keeps moving meanwhile, so each answer is checked against the reader's state when it arrives.

use segment_store::Offset;

use super::Report;
use crate::delivery::{ListPosition, Readers};
use crate::event::Why;
use crate::ids::ReaderId;
use crate::reader::{BacklogScan, Count, Head, Job, ScanRequest};
use crate::stats::report_damage;
use crate::time::Timestamp;

/// The weight of the readers looked at in one step, which bounds its time under the broker's lock.
const WEIGHT_PER_STEP: usize = 1024;
/// The most requests in one scan, which bounds the memory that a pass takes.
const REQUESTS_PER_SCAN: usize = 1 << 16;

/// What a pass is to do besides counting.
#[derive(Debug)]
pub(super) struct PassPlan {
    pub(super) began_at: Timestamp,
    /// Counting stops at this offset, or the count of a busy reader would never finish.
    pub(super) end: Offset,
    /// Messages from this offset on arrived after the last pass, and so count as growth.
    pub(super) growth_from: Offset,
    pub(super) ends_period: bool,
    /// Messages at the head of a backlog are dropped if they had expired by this time.
    pub(super) expired_by: Timestamp,
    /// Whether some backlog's first message, as found by an earlier pass, may have expired by now.
    pub(super) has_expiries: bool,
    /// Every backlog is cut down to this size, to free the store.
    pub(super) level_bytes: u64,
}

#[derive(Debug)]
pub(super) struct Pass {
    pub(super) plan: PassPlan,
    pub(super) report: Report,
    /// The total [weight](Readers::weight) of the readers visited so far.
    pub(super) weight: usize,
    /// The earliest expiry among the backlogs' first messages that this pass has found.
    pub(super) next_expiry: Option<Timestamp>,
    /// How many messages this pass has dropped, and the first reader that lost any.
    pub(super) dropped: Option<(u64, String)>,
    pub(super) moved: Vec<ReaderId>,
    next: ListPosition,
    listed: Vec<ReaderId>,
    answered: Vec<ScanRequest>,
}

impl Pass {
    pub(super) fn new(plan: PassPlan) -> Self {
        let (report, weight, next_expiry, dropped, moved, listed, answered) = Default::default();
        let next = ListPosition::FIRST;
        Self { plan, report, weight, next_expiry, dropped, moved, next, listed, answered }
    }

    /// Applies a scan's answers and visits more readers. Returns the next scan, unless the pass is
    /// over. Even an empty scan goes to the driver, so that the lock is released between steps.
    pub(super) fn step(
        &mut self,
        readers: &mut Readers<'_>,
        mut scan: BacklogScan,
    ) -> Option<BacklogScan> {
        for damage in scan.damage.drain(..) {
            report_damage(&mut readers.cx.stats, &damage, "a message at the head of a backlog");
        }
        if scan.is_closed() {
            let Some(answers) = scan.take_answers() else { return Some(scan) };
            self.answered = answers;
        }
        let mut weight = 0;
        while weight < WEIGHT_PER_STEP {
            if let Some(answer) = self.answered.pop() {
                weight += 2 * readers.weight(answer.id);
                let seeks_head = self.apply(readers, &answer);
                self.visit(readers, &mut scan, answer.id, seeks_head);
            } else if let Some(id) = self.listed.pop() {
                let reader_weight = readers.weight(id);
                (weight, self.weight) = (weight + reader_weight, self.weight + reader_weight);
                let seeks_head = readers.count(id).is_none_or(|(_, count)| match count.head {
                    Head::Unknown | Head::Sought => true,
                    Head::Expiring => self.plan.has_expiries,
                    Head::NeverExpires => false,
                });
                self.visit(readers, &mut scan, id, seeks_head);
            } else if scan.len() < REQUESTS_PER_SCAN && !matches!(self.next, ListPosition::End) {
                self.next = self.next.list(readers, &mut self.listed);
                weight += usize::from(self.listed.is_empty());
            } else {
                scan.close(self.plan.expired_by);
                return (scan.len() > 0).then_some(scan);
            }
        }
        Some(scan)
    }

    /// Adds a reader's next request to `scan`, or if it has none, adds the reader to the report.
    fn visit(
        &mut self,
        readers: &mut Readers<'_>,
        scan: &mut BacklogScan,
        id: ReaderId,
        seeks_head: bool,
    ) {
        if let Some(request) = self.next_request(readers, id, seeks_head) {
            return scan.add(request);
        }
        let Some(reader) = readers.get(id) else { return };
        let is_live = reader.is_live();
        let growth = reader.count.as_ref().map_or(0, |count| count.growth.into());
        reader.count.take_if(|count| is_live || count.messages <= 0);
        if let Some(count) = &mut reader.count {
            count.settle(self.plan.end, self.plan.ends_period);
        }
        let mut stats = readers.backlog_stats(id);
        if stats.messages > 0 {
            stats.growth = growth;
        }
        self.report.add(readers, id, stats);
    }

    fn next_request(
        &self,
        readers: &mut Readers<'_>,
        id: ReaderId,
        seeks_head: bool,
    ) -> Option<ScanRequest> {
        let reader = readers.get(id)?;
        let checkpoint = reader.behind_at()?;
        let counted_to = reader.count.as_mut().map_or(checkpoint, |count| {
            count.keep_up(checkpoint);
            count.end
        });
        if seeks_head {
            let span = readers.span(id, checkpoint..self.plan.end)?;
            readers.get(id)?.count.get_or_insert_default().head = Head::Sought;
            return Some(ScanRequest::new(id, Job::Head, span));
        }
        if let Some(span) = readers.span(id, counted_to..self.plan.end) {
            readers.get(id)?.count.get_or_insert_default().end = span.range.end;
            return Some(ScanRequest::new(id, Job::Count, span));
        }
        let cap_bytes = match id {
            ReaderId::Session(_) => readers.cx.settings.max_backlog_bytes,
            ReaderId::Group(_) => readers.cx.settings.max_group_backlog_bytes,
            ReaderId::Dispatcher(..) => None,
        };
        let allowed_bytes = cap_bytes.unwrap_or(u64::MAX).min(self.plan.level_bytes);
        let (_, &mut Count { messages, bytes, .. }) = readers.count(id)?;
        let excess_bytes = bytes.max(0).cast_unsigned().saturating_sub(allowed_bytes);
        if excess_bytes == 0 {
            return None;
        }
        let span = readers.span(id, checkpoint..counted_to)?;
        Some(ScanRequest::new(id, Job::Cut { excess_bytes, messages, bytes }, span))
    }

    /// Applies an answer to its reader. Returns whether its first message must still be found.
    fn apply(&mut self, readers: &mut Readers<'_>, answer: &ScanRequest) -> bool {
        let (messages, bytes) = (answer.messages.cast_signed(), answer.bytes.cast_signed());
        match (answer.job, readers.count(answer.id)) {
            (Job::Head, _) => return self.apply_head(readers, answer),
            (Job::Count, Some((_, count))) => {
                let growth = count.growth;
                count.add(messages, bytes);
                if answer.span.range.start < self.plan.growth_from {
                    count.growth = growth;
                }
            }
            (
                Job::Cut { messages: had_messages, bytes: had_bytes, .. },
                Some((checkpoint, count)),
            ) if checkpoint < answer.end => {
                let messages = messages - (had_messages - count.messages).clamp(0, messages);
                let bytes = bytes - (had_bytes - count.bytes).clamp(0, bytes);
                count.add(-messages, -bytes);
                count.head = Head::Unknown;
                self.drop_below(readers, answer, messages.cast_unsigned());
                return true;
            }
            // The reader has caught up, unsubscribed or ended meanwhile.
            _ => {}
        }
        false
    }

    fn apply_head(&mut self, readers: &mut Readers<'_>, answer: &ScanRequest) -> bool {
        let ScanRequest { id, span, end, .. } = answer;
        let is_taking_the_past = readers.get(*id).is_some_and(|reader| reader.is_taking_the_past());
        // Ignore the scan if the reader has advanced since it was requested. Such a reader is being
        // read, and drops expired messages as it comes to them.
        let Some((_, count)) = readers.count(*id).filter(|(_, count)| count.head == Head::Sought)
        else {
            return false;
        };
        if is_taking_the_past {
            count.head = Head::Unknown;
            return false;
        }
        if *end <= count.end {
            count.add(-answer.messages.cast_signed(), -answer.bytes.cast_signed());
        }
        let is_found = *end < span.range.end;
        count.head = match answer.expires_at {
            _ if !is_found => Head::Unknown,
            Some(_) => Head::Expiring,
            None => Head::NeverExpires,
        };
        self.next_expiry = self.next_expiry.into_iter().chain(answer.expires_at).min();
        match answer.messages {
            0 => readers.get(*id).into_iter().for_each(|reader| reader.advance_to(*end)),
            expired => self.drop_below(readers, answer, expired),
        }
        !is_found
    }

    fn drop_below(&mut self, readers: &mut Readers<'_>, answer: &ScanRequest, messages: u64) {
        let (id, oldest) = (answer.id, answer.span.range.start);
        match answer.job {
            Job::Head => readers.cx.stats.count_drops(|drops| &mut drops.expired, messages),
            _ => readers.cx.stats.count_drops(|drops| &mut drops.backlog_cut, messages),
        }
        let why = if matches!(answer.job, Job::Head) { Why::EXPIRED } else { Why::BACKLOG_CUT };
        // The report of a cut would join a backlog of events, and so cause its next cut.
        if messages > 0 && (why == Why::EXPIRED || !readers.may_hold_events(id)) {
            let subject = readers.subject(id);
            readers.cx.events.add_drops(subject, why, messages);
        }
        readers.cx.note_dropped(oldest);
        self.dropped.get_or_insert_with(|| (0, readers.name(id).to_string())).0 += messages;
        readers.skip_to(id, answer.end);
        self.moved.push(id);
    }
}
