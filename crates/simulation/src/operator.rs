//! An operator who queries the history, rewinds readers and skips messages, and the dispatcher that
//! starts in the history.

use std::collections::VecDeque;
use std::num::NonZeroUsize;

use broker_core::admin::{Admin, BacklogOf, HistoryQuery, HistoryRead, Waiting};
use broker_core::dispatch::{
    Answer, DispatcherId, DispatcherSettings, Lease, Letters, QueueError, Queues, Receipt, SKIPPED,
    Start, Turn,
};
use broker_core::{Broker, Persistence};
use fastrand::Rng;
use mqtt_codec::Filter;

use crate::chance::Chance;
use crate::consumer::ReadResult;
use crate::model::{Model, Operation, Pages, Target};
use crate::plan::{FILTERS, HistoryPlan, Kind, Plan};

const DISPATCHER: &str = "archive";

#[derive(Default)]
pub(crate) struct Operator {
    /// A query, which goes on from its cursor after a restart.
    query: Option<(HistoryQuery, Pages)>,
    /// The last message that was skipped. The operator may ask again, as after a lost answer.
    last_skip: Option<(Target, Waiting)>,
    work: Work,
}

/// The work in progress that a restart loses.
#[derive(Default)]
struct Work {
    read: Option<HistoryRead>,
    unconfirmed: VecDeque<(Receipt, Operation)>,
    dispatcher: Option<DispatcherId>,
    /// The dispatcher's start or rewind, until its next turn, and then with a receipt from that time.
    search: Option<(Operation, Option<Receipt>)>,
    leases: Vec<Lease>,
    answers: Vec<(Turn, Answer)>,
}

pub(crate) struct Context<'a> {
    pub(crate) broker: &'a mut Broker,
    pub(crate) store: &'a dyn Persistence,
    pub(crate) plan: &'a Plan,
    pub(crate) history: &'a HistoryPlan,
    pub(crate) rng: &'a mut Rng,
    pub(crate) model: &'a mut Model,
}

impl Context<'_> {
    fn admin(&mut self) -> Admin<'_> {
        self.broker.admin(self.model.report.now())
    }

    fn queues(&mut self) -> Queues<'_> {
        self.broker.queues(self.model.report.now())
    }

    fn name(&self, target: Target) -> String {
        match target {
            Target::Session(client) => client.to_string(),
            Target::Dispatcher => DISPATCHER.into(),
            Target::Group => {
                let mut readings = self.plan.clients.iter().filter_map(|client| client.reading);
                let shared = readings.find(|reading| reading.kind == Kind::Shared);
                shared.expect("the group has a member").shared_filter()
            }
        }
    }

    /// All that waits for a reader and is durable. Empty if the broker has no such reader.
    fn backlog(&mut self, target: Target) -> ReadResult<Vec<Waiting>> {
        let (name, mut all, mut next) = (self.name(target), Vec::new(), Some(0));
        while let Some(from) = next
            && let Ok(read) = self.admin().read_backlog(backlog_of(target, &name), from, 256)
        {
            let page = read.run(self.store)?;
            all.extend(page.items);
            next = page.next;
        }
        Ok(all)
    }

    /// A reader that is gone, has no subscription yet, or has taken the message is no fault.
    fn check_refusal(&mut self, error: &QueueError) {
        use QueueError::{Full, NoHistory, NotWaiting, UnknownDispatcher, UnknownReader};
        if !matches!(error, NoHistory | NotWaiting | UnknownDispatcher | UnknownReader)
            && (*error != Full || self.plan.bound.is_none())
        {
            self.model.report.fail(format!("the operator is refused: {error}"));
        }
    }
}

impl Operator {
    pub(crate) fn lose_work(&mut self) {
        self.work = Work::default();
    }

    pub(crate) fn act(&mut self, cx: &mut Context<'_>) -> ReadResult<()> {
        match cx.rng.u8(..40) {
            0 | 1 if cx.rng.one_in(cx.history.rewinds_one_in) => self.rewind(cx)?,
            2 | 3 if cx.rng.one_in(cx.history.skips_one_in) => self.skip(cx)?,
            4 if cx.rng.one_in(4) => drop(purge_letters(cx)?),
            5 => drop(self.start_dispatcher(cx)),
            6..16 => self.step_query(cx)?,
            _ => {
                let is_down = cx.rng.one_in(12);
                let _ = cx.rng.bool() && self.finish(cx) || self.dispatch(cx, is_down)?;
            }
        }
        self.confirm(cx);
        Ok(())
    }

    /// One round of draining, with a consumer that ACKs everything. Returns whether there was work.
    pub(crate) fn drain(&mut self, cx: &mut Context<'_>) -> ReadResult<bool> {
        let is_busy = self.start_dispatcher(cx) | self.dispatch(cx, false)? | self.finish(cx);
        self.confirm(cx);
        Ok(purge_letters(cx)? || is_busy)
    }

    /// Reads all that the histories have.
    pub(crate) fn query_everything(cx: &mut Context<'_>) -> ReadResult<()> {
        let mut query = HistoryQuery::new("#".parse().expect("the filter is valid"));
        let mut pages = cx.model.querying(&query);
        loop {
            let page = cx.admin().read_history(&query).run(cx.store)?;
            cx.model.page_read(&mut pages, &page);
            if page.is_last {
                return Ok(());
            }
            query = page.rest;
        }
    }

    /// Asks for a page or reads it. As in the server, anything can come between the two.
    fn step_query(&mut self, cx: &mut Context<'_>) -> ReadResult<()> {
        let Some((query, pages)) = &mut self.query else {
            let filter = cx.rng.pick(&FILTERS).parse().expect("the filter is valid");
            let mut query = HistoryQuery::new(filter);
            (query.from, query.is_newest_first) = (cx.model.any_position(cx.rng), cx.rng.one_in(3));
            query.limit = cx.rng.pick(&[3, 20, 1024]);
            self.work.read = Some(cx.admin().read_history(&query));
            self.query = Some((query.clone(), cx.model.querying(&query)));
            return Ok(());
        };
        let Some(read) = self.work.read.take() else {
            // A span back from now is fixed only by the first page.
            if query.cursor.is_none() {
                *pages = cx.model.querying(query);
            }
            cx.model.asking_for_more(pages);
            self.work.read = Some(cx.admin().read_history(query));
            return Ok(());
        };
        let page = read.run(cx.store)?;
        cx.model.page_read(pages, &page);
        *query = page.rest;
        // Past its last page, a query follows what is published.
        if page.is_closed || (page.is_last && cx.rng.bool()) {
            self.query = None;
        }
        Ok(())
    }

    fn rewind(&mut self, cx: &mut Context<'_>) -> ReadResult<()> {
        let Some(target) = cx.model.any_reader(cx.rng) else { return Ok(()) };
        let (name, position) = (cx.name(target), cx.model.any_position(cx.rng));
        let backlog = cx.backlog(target)?;
        match cx.admin().rewind(backlog_of(target, &name), position) {
            Ok((_, receipt)) => {
                let operation = cx.model.rewound(target, position, &backlog);
                if target == Target::Dispatcher {
                    self.work.search = Some((operation, None));
                }
                self.work.unconfirmed.push_back((receipt, operation));
            }
            Err(error) => cx.check_refusal(&error),
        }
        Ok(())
    }

    fn skip(&mut self, cx: &mut Context<'_>) -> ReadResult<()> {
        if self.last_skip.is_none() || !cx.rng.one_in(4) {
            let Some(target) = cx.model.any_reader(cx.rng) else { return Ok(()) };
            let mut backlog = cx.backlog(target)?;
            backlog.truncate(cx.rng.pick(&[1, 4, usize::MAX]));
            self.last_skip = cx.rng.take_any(&mut backlog).map(|waiting| (target, waiting));
        }
        let Some((target, waiting)) = &self.last_skip else { return Ok(()) };
        let Some(message) = cx.model.identify(waiting) else { return Ok(()) };
        let name = cx.name(*target);
        match cx.admin().skip(backlog_of(*target, &name), waiting) {
            Ok(receipt) => {
                let operation = cx.model.skipped(*target, message, waiting.message.offset);
                self.work.unconfirmed.push_back((receipt, operation));
            }
            Err(error) => cx.check_refusal(&error),
        }
        Ok(())
    }

    fn confirm(&mut self, cx: &mut Context<'_>) {
        while let Some((_, operation)) =
            self.work.unconfirmed.pop_front_if(|(receipt, _)| cx.queues().is_durable(*receipt))
        {
            cx.model.confirmed(operation);
        }
        if let Some((operation, Some(receipt))) = self.work.search
            && cx.queues().is_durable(receipt)
        {
            cx.model.searched(operation);
            self.work.search = None;
        }
    }

    fn start_dispatcher(&mut self, cx: &mut Context<'_>) -> bool {
        if self.work.dispatcher.is_some() {
            return false;
        }
        let (filter, seed) = (cx.history.dispatcher, cx.rng.u64(..));
        let (position, operation) = cx.model.starting(filter, cx.model.any_position(cx.rng));
        let mut settings = DispatcherSettings::new(DISPATCHER);
        settings.filters = vec![filter.parse().expect("the filter is valid")];
        settings.start = Start::History(position);
        settings.concurrency = NonZeroUsize::MIN.saturating_add(cx.rng.usize(..3));
        let id = cx.queues().register(settings, seed).expect("it is not running yet");
        self.work.dispatcher = Some(id);
        self.work.search.get_or_insert((operation, None));
        self.work.unconfirmed.push_back((cx.queues().receipt(), operation));
        true
    }

    /// Collects all available leases, and dispatches a random one.
    fn dispatch(&mut self, cx: &mut Context<'_>, is_down: bool) -> ReadResult<bool> {
        let Work { dispatcher: Some(id), search, leases, answers, .. } = &mut self.work else {
            return Ok(false);
        };
        let count = leases.len();
        leases.extend(std::iter::from_fn(|| cx.queues().poll_lease(*id)));
        if let Some((_, receipt @ None)) = search.as_mut().filter(|_| leases.len() > count) {
            *receipt = Some(cx.queues().receipt());
        }
        let Some(lease) = cx.rng.take_any(leases) else { return Ok(false) };
        let turn = lease.read(cx.store)?;
        if let Some(sent) = turn.dispatch().filter(|_| !is_down) {
            cx.model.taken(&sent);
        }
        let failed = Answer::Failed("down".into());
        answers.push((turn, if is_down { failed } else { Answer::Ack }));
        Ok(true)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> bool {
        let Some((turn, answer)) = cx.rng.take_any(&mut self.work.answers) else { return false };
        cx.queues().finish(turn, answer);
        true
    }
}

/// Reads and removes the dead letters of skipped messages. Returns whether there were any.
fn purge_letters(cx: &mut Context<'_>) -> ReadResult<bool> {
    let mut count = 0;
    for list in [SKIPPED, DISPATCHER].map(Letters::Dispatcher) {
        if cx.queues().count_letters(list) > 0 {
            let page = cx.queues().read_letters(list, 0..u64::MAX, 5).run(cx.store)?;
            page.letters().for_each(|letter| cx.model.skipped_letter_read(&letter));
            count += cx.queues().remove_letters(&page);
        }
    }
    Ok(count > 0)
}

fn backlog_of(target: Target, name: &str) -> BacklogOf<'_> {
    match target {
        Target::Session(_) => BacklogOf::Session(name.into()),
        Target::Group => BacklogOf::Group(Filter::new(name).expect("the filter is valid")),
        Target::Dispatcher => BacklogOf::Dispatcher(name, None),
    }
}
