//! The broker's HTTP side: posts, dispatchers whose consumers are unreliable, and dead letters.

use std::collections::VecDeque;
use std::num::{NonZeroU32, NonZeroUsize};

use broker_core::dispatch::{
    Answer, DispatcherId, DispatcherSettings, Lease, Letters, LettersPage, Pattern, QueueError,
    Queues, Receipt, Turn,
};
use broker_core::{Persistence, PersistenceError};
use fastrand::Rng;
use mqtt_codec::{QoS, Topic};

use crate::chance::Chance;
use crate::model::{Content, DISPATCHERS, MessageId, Model};
use crate::plan::Plan;
use crate::report::note;

pub(crate) type ReadResult<T> = Result<T, PersistenceError>;

const DEAD_LETTER_QUEUE: &str = "dlq";

/// The dispatchers' and posts' work in progress. A restart loses it.
#[derive(Default)]
pub(crate) struct Consumers {
    running: [Option<DispatcherId>; DISPATCHERS.len()],
    waiting: VecDeque<(Receipt, Request)>,
    leases: Vec<(usize, Lease)>,
    answers: Vec<(Turn, Answer)>,
    pages: Vec<(Letters<'static>, LettersPage)>,
}

/// A request that is reported to the model once it is durable.
enum Request {
    Post(MessageId),
    Registration(usize),
}

pub(crate) struct Context<'a> {
    pub(crate) queues: Queues<'a>,
    pub(crate) store: &'a dyn Persistence,
    pub(crate) plan: &'a Plan,
    pub(crate) rng: &'a mut Rng,
    pub(crate) model: &'a mut Model,
}

impl Consumers {
    pub(crate) fn act(&mut self, cx: &mut Context<'_>) -> ReadResult<()> {
        let index = cx.rng.usize(..DISPATCHERS.len());
        match cx.rng.u8(..20) {
            0..3 => self.post(cx),
            3 => drop(self.register(cx, index)),
            4 => self.read_letters(cx, Letters::Queue(DEAD_LETTER_QUEUE))?,
            5 => self.read_letters(cx, Letters::Dispatcher(DISPATCHERS[index].name))?,
            6 => drop(self.take_letters(cx)),
            _ => {
                let (nack, failed) = (Answer::Nack("no".into()), Answer::Failed("down".into()));
                let answer = cx.rng.pick_weighted(&[(&Answer::Ack, 6), (&nack, 4), (&failed, 1)]);
                let _ = cx.rng.bool() && self.finish(cx) || self.dispatch(cx, answer.clone())?;
            }
        }
        self.report_durable(cx);
        Ok(())
    }

    pub(crate) fn has_backlog(queues: &Queues<'_>) -> bool {
        queues.count_letters(Letters::Queue(DEAD_LETTER_QUEUE)) > 0
            || queues
                .dispatchers()
                .iter()
                .any(|status| status.topics_behind + status.dead_letters > 0)
    }

    /// One round of draining, with consumers that ACK everything. Returns whether there was work.
    pub(crate) fn drain(&mut self, cx: &mut Context<'_>) -> ReadResult<bool> {
        let mut is_busy = self.dispatch(cx, Answer::Ack)? | self.finish(cx);
        for (index, dispatcher) in DISPATCHERS.iter().enumerate() {
            is_busy |= self.register(cx, index);
            self.read_letters(cx, Letters::Dispatcher(dispatcher.name))?;
        }
        self.read_letters(cx, Letters::Queue(DEAD_LETTER_QUEUE))?;
        while !self.pages.is_empty() {
            is_busy |= self.take_letters(cx);
        }
        self.report_durable(cx);
        Ok(is_busy)
    }

    fn post(&mut self, cx: &mut Context<'_>) {
        let topic = cx.rng.pick(&cx.plan.topics);
        let padding = cx.rng.usize(..cx.plan.max_payload_bytes);
        let message = cx.model.posting(Content::new(topic, QoS::AtLeastOnce, padding));
        note!(cx.model.report, "post of {message} to {topic}");
        let topic = Topic::new(topic).expect("the plan's topics are valid");
        match cx.queues.post(topic, &cx.model.payload(message)) {
            Ok(receipt) => self.waiting.push_back((receipt, Request::Post(message))),
            Err(QueueError::Full) => cx.model.refused(message),
            Err(error) => cx.model.report.fail(format!("a post is refused: {error}")),
        }
    }

    fn register(&mut self, cx: &mut Context<'_>, index: usize) -> bool {
        if self.running[index].is_some() {
            return false;
        }
        let dispatcher = &DISPATCHERS[index];
        note!(cx.model.report, "dispatcher {} starts", dispatcher.name);
        let mut settings = DispatcherSettings::new(dispatcher.name);
        settings.patterns = vec![Pattern::new(dispatcher.pattern)];
        settings.filters = vec![dispatcher.filter.parse().expect("the filter is valid")];
        settings.attempts = cx.plan.attempts.unwrap_or(NonZeroU32::MIN);
        settings.concurrency = NonZeroUsize::MIN.saturating_add(cx.rng.usize(..3));
        if cx.rng.bool() {
            settings.batch = NonZeroUsize::MIN.saturating_add(cx.rng.usize(..12));
            settings.batch_bytes = cx.rng.usize(100..5000);
        }
        settings.dead_letters = vec![DEAD_LETTER_QUEUE.into()];
        let id = cx.queues.register(settings, cx.rng.u64(..)).expect("it is not running yet");
        self.running[index] = Some(id);
        self.waiting.push_back((cx.queues.receipt(), Request::Registration(index)));
        true
    }

    fn report_durable(&mut self, cx: &mut Context<'_>) {
        while let Some((_, request)) =
            self.waiting.pop_front_if(|(receipt, _)| cx.queues.is_durable(*receipt))
        {
            match request {
                Request::Post(message) => cx.model.posted(message),
                Request::Registration(index) => cx.model.registered(index),
            }
        }
    }

    /// Collects all available leases, and dispatches a random one.
    fn dispatch(&mut self, cx: &mut Context<'_>, answer: Answer) -> ReadResult<bool> {
        for (index, id) in self.running.iter().enumerate() {
            let leases = std::iter::from_fn(|| cx.queues.poll_lease((*id)?));
            self.leases.extend(leases.map(|lease| (index, lease)));
        }
        let Some((index, lease)) = cx.rng.take_any(&mut self.leases) else { return Ok(false) };
        let mut turn = lease.read(cx.store)?;
        if cx.rng.one_in(4) {
            turn.truncate(cx.rng.usize(1..4));
        }
        if answer == Answer::Ack || turn.dispatches().count() == 1 {
            turn.dispatches().for_each(|sent| cx.model.dispatched(index, &sent, &answer));
        } else if let Some(first) = turn.dispatch() {
            // The NACK of a batch counts against none of its messages.
            cx.model.dispatched(index, &first, &Answer::Failed("in a batch".into()));
        }
        self.answers.push((turn, answer));
        Ok(true)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> bool {
        let Some((turn, answer)) = cx.rng.take_any(&mut self.answers) else { return false };
        cx.queues.finish(turn, answer);
        true
    }

    fn read_letters(&mut self, cx: &mut Context<'_>, list: Letters<'static>) -> ReadResult<()> {
        if cx.queues.count_letters(list) == 0 {
            return Ok(());
        }
        let first = cx.model.any_letter_id(cx.rng).filter(|_| cx.rng.one_in(3)).unwrap_or(0);
        let page =
            cx.queues.read_letters(list, first..u64::MAX, cx.rng.usize(1..4)).run(cx.store)?;
        page.letters().for_each(|letter| cx.model.letter_read(list, &letter));
        self.pages.push((list, page));
        Ok(())
    }

    /// Removes a page of the dead-letter queue, or replays a page of a dispatcher's dead letters.
    /// Returns whether any letter left its list.
    fn take_letters(&mut self, cx: &mut Context<'_>) -> bool {
        let Some((list, page)) = cx.rng.take_any(&mut self.pages) else { return false };
        let count = match list {
            Letters::Queue(_) => cx.queues.remove_letters(&page),
            // A store that is full refuses, and the operator tries again later.
            _ => cx.queues.replay_letters(&page).unwrap_or(0),
        };
        note!(cx.model.report, "{count} letters leave {list:?}");
        count > 0
    }
}
