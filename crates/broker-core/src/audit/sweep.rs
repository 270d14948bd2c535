//! One visit to every reader, a step at a time.
//!
//! What must be read for a reader becomes an inquiry, and many of those make one survey. The reader
//! goes on meanwhile, so each answer is checked against the reader as it is by then.

use segment_store::Offset;

use super::findings::Findings;
use super::holder::{Holder, Place};
use super::survey::{Inquiry, Survey};
use super::tally::{Count, Head};
use crate::fetch::Position;
use crate::state::{State, report_damage};
use crate::time::Timestamp;

/// The weight of the readers looked at in one step, which bounds its time under the broker's lock.
const WEIGHT_PER_STEP: usize = 1024;
/// The readers that share one pass over the log, which bounds the memory that a sweep takes.
const INQUIRIES_PER_SURVEY: usize = 1 << 16;

/// Why a piece of a backlog is being read. Each reader goes through these in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Job {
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

/// What a sweep is to do besides counting.
#[derive(Debug)]
pub(super) struct Orders {
    /// Counting stops here, or a busy reader would never be done with.
    pub(super) end: Offset,
    /// Messages from here on have come since the last sweep.
    pub(super) news_from: Offset,
    pub(super) ends_period: bool,
    /// Messages at a reader's head that had expired by then are dropped.
    pub(super) expired_by: Timestamp,
    /// Whether a head that an earlier sweep found may be among those.
    pub(super) has_expiries: bool,
    /// Every backlog is cut down to this size, to free the store.
    pub(super) level_bytes: u64,
}

#[derive(Debug)]
pub(super) struct Sweep {
    pub(super) orders: Orders,
    pub(super) findings: Findings,
    /// That of the readers visited.
    pub(super) weight: usize,
    /// When the first of the heads that it has found expires.
    pub(super) next_expiry: Option<Timestamp>,
    /// The messages that it has dropped, and the first reader that lost any.
    pub(super) dropped: Option<(u64, String)>,
    next: Place,
    listed: Vec<Holder>,
    answered: Vec<Inquiry>,
}

impl Sweep {
    pub(super) fn new(orders: Orders) -> Self {
        let (findings, weight, next_expiry, dropped, listed, answered) = Default::default();
        let next = Place::FIRST;
        Self { orders, findings, weight, next_expiry, dropped, next, listed, answered }
    }

    /// Takes back its survey, and gives it out again unless the sweep is over. Even with nothing to
    /// read, the way round lets others have the lock.
    pub(super) fn step(&mut self, state: &mut State, mut survey: Survey) -> Option<Survey> {
        for damage in survey.damage.drain(..) {
            report_damage(&mut state.stats, &damage, "a message at the head of a backlog");
        }
        if survey.is_closed() {
            let Some(answers) = survey.take_answers() else { return Some(survey) };
            self.answered = answers;
        }
        let mut weight = 0;
        while weight < WEIGHT_PER_STEP {
            if let Some(answer) = self.answered.pop() {
                weight += 2 * answer.holder.weight(state);
                let seeks_head = self.apply(state, &answer);
                self.visit(state, &mut survey, answer.holder, seeks_head);
            } else if let Some(holder) = self.listed.pop() {
                let own_weight = holder.weight(state);
                (weight, self.weight) = (weight + own_weight, self.weight + own_weight);
                let seeks_head = holder.count(state).is_none_or(|(_, count)| match count.head {
                    Head::Unknown | Head::Sought => true,
                    Head::Expiring => self.orders.has_expiries,
                    Head::Lasting => false,
                });
                self.visit(state, &mut survey, holder, seeks_head);
            } else if survey.len() < INQUIRIES_PER_SURVEY && !matches!(self.next, Place::End) {
                self.next = self.next.list(state, &mut self.listed);
                weight += usize::from(self.listed.is_empty());
            } else {
                survey.close(self.orders.expired_by);
                return (survey.len() > 0).then_some(survey);
            }
        }
        Some(survey)
    }

    /// Asks what is still to be read for a reader, or else adds it to the findings.
    fn visit(&mut self, state: &mut State, survey: &mut Survey, holder: Holder, seeks_head: bool) {
        if let Some(inquiry) = self.next_inquiry(state, holder, seeks_head) {
            return survey.add(inquiry);
        }
        let Some((position, tally)) = holder.reader(state) else { return };
        let growth = tally.0.as_ref().map_or(0, |count| count.growth.into());
        tally.0.take_if(|count| position == Position::Live || count.messages <= 0);
        if let Some(count) = &mut tally.0 {
            count.settle(self.orders.end, self.orders.ends_period);
        }
        let mut figures = holder.figures(state);
        if figures.messages > 0 {
            figures.growth = growth;
        }
        self.findings.add(state, holder, figures);
    }

    fn next_inquiry(&self, state: &mut State, holder: Holder, seeks_head: bool) -> Option<Inquiry> {
        let (Position::Behind(checkpoint), tally) = holder.reader(state)? else { return None };
        let counted_to = tally.0.as_mut().map_or(checkpoint, |count| {
            count.keep_up(checkpoint);
            count.end
        });
        if seeks_head {
            let span = holder.span(state, checkpoint..self.orders.end)?;
            holder.reader(state)?.1.count().head = Head::Sought;
            return Some(Inquiry::new(holder, Job::Head, span));
        }
        if let Some(span) = holder.span(state, counted_to..self.orders.end) {
            holder.reader(state)?.1.count().end = span.range.end;
            return Some(Inquiry::new(holder, Job::Count, span));
        }
        let cap_bytes = match holder {
            Holder::Session(_) => state.settings.max_backlog_bytes,
            Holder::Group(_) => state.settings.max_group_backlog_bytes,
            Holder::Dispatcher(..) => None,
        };
        let allowed_bytes = cap_bytes.unwrap_or(u64::MAX).min(self.orders.level_bytes);
        let (_, &mut Count { messages, bytes, .. }) = holder.count(state)?;
        let excess_bytes = bytes.max(0).cast_unsigned().saturating_sub(allowed_bytes);
        if excess_bytes == 0 {
            return None;
        }
        let span = holder.span(state, checkpoint..counted_to)?;
        Some(Inquiry::new(holder, Job::Cut { excess_bytes, messages, bytes }, span))
    }

    /// Returns whether the reader's head is still to be sought.
    fn apply(&mut self, state: &mut State, answer: &Inquiry) -> bool {
        let (messages, bytes) = (answer.messages.cast_signed(), answer.bytes.cast_signed());
        match (answer.job, answer.holder.count(state)) {
            (Job::Head, _) => return self.apply_head(state, answer),
            (Job::Count, Some((_, count))) => {
                let growth = count.growth;
                count.add(messages, bytes);
                if answer.span.range.start < self.orders.news_from {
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
                self.drop_below(state, answer, messages.cast_unsigned());
                return true;
            }
            // It has caught up, unsubscribed or gone.
            _ => {}
        }
        false
    }

    fn apply_head(&mut self, state: &mut State, answer: &Inquiry) -> bool {
        let Inquiry { holder, span, end, .. } = answer;
        // One that is busy draining passes its expired messages itself.
        let Some((_, count)) = holder.count(state).filter(|(_, own)| own.head == Head::Sought)
        else {
            return false;
        };
        if *end <= count.end {
            count.add(-answer.messages.cast_signed(), -answer.bytes.cast_signed());
        }
        let is_found = *end < span.range.end;
        count.head = match answer.expires_at {
            _ if !is_found => Head::Unknown,
            Some(_) => Head::Expiring,
            None => Head::Lasting,
        };
        self.next_expiry = self.next_expiry.into_iter().chain(answer.expires_at).min();
        match answer.messages {
            0 => holder.close_up(state, *end),
            expired => self.drop_below(state, answer, expired),
        }
        !is_found
    }

    fn drop_below(&mut self, state: &mut State, answer: &Inquiry, messages: u64) {
        let (holder, oldest) = (answer.holder, answer.span.range.start);
        match answer.job {
            Job::Head => state.stats.count_drops(|drops| &mut drops.expired, messages),
            _ => state.stats.count_drops(|drops| &mut drops.backlog_cut, messages),
        }
        self.note_dropped(state, messages, oldest, |state| holder.describe(state));
        holder.skip_to(state, answer.end);
    }

    pub(super) fn note_dropped(
        &mut self,
        state: &mut State,
        messages: u64,
        oldest: Offset,
        describe: impl FnOnce(&State) -> String,
    ) {
        state.note_dropped(oldest);
        self.dropped.get_or_insert_with(|| (0, describe(state))).0 += messages;
    }
}
