//! What the clients have seen, and what MQTT and the broker's guarantees then allow.
//!
//! The model knows nothing of logs, offsets or gates, and shares no code with the broker. A request
//! takes effect at some moment between its sending and its answer. One that got no answer may or may
//! not have taken effect. The model demands only what holds for every such history.

mod connection;
mod dispatch;
mod group;
mod history;
mod message;
mod operation;
mod query;
mod reader;
mod retained;
mod session;
mod space;
mod will;

use std::collections::BTreeMap;
use std::fmt;

use broker_core::access;
use broker_core::dispatch::{Answer, DeadLetter, Dispatch, Letters};
use fastrand::Rng;
use mqtt_codec::{QoS, SubscribeOptions};

use self::connection::Connections;
pub(crate) use self::connection::{Login, Will};
pub(crate) use self::dispatch::DISPATCHERS;
use self::dispatch::Dispatchers;
use self::group::Groups;
use self::history::Histories;
pub(crate) use self::message::{Content, MessageId};
use self::message::{Messages, Source};
pub(crate) use self::operation::Operation;
use self::operation::Readers;
pub(crate) use self::query::Pages;
pub(crate) use self::reader::Target;
use self::session::Session;
use self::space::Space;
use crate::plan::{Behaviour, Plan};
use crate::report::{Count, Report, note};

/// A logical time: a position in the order of all events that the clients have seen.
type Moment = u64;

/// The result of a check, with a description of any violation.
type Verdict<T = ()> = Result<T, String>;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClientId(usize);

struct Context<'a> {
    messages: &'a Messages,
    space: &'a Space,
    histories: &'a Histories,
    report: &'a mut Report,
}

/// A PUBLISH that a client hands to its application.
#[derive(Debug)]
pub(crate) struct Arrival<'a> {
    pub(crate) topic: &'a str,
    pub(crate) payload: &'a [u8],
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(crate) dup: bool,
    pub(crate) group: Option<&'static str>,
    /// The offset that a replay tells an MQTT 5 client.
    pub(crate) offset: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Model {
    pub(crate) report: Report,
    moment: Moment,
    /// The number of broker restarts so far.
    pub(crate) life: u32,
    will_grace_ms: u64,
    space: Space,
    messages: Messages,
    clients: Vec<(Connections, Session)>,
    groups: Groups,
    dispatchers: Dispatchers,
    users: BTreeMap<ClientId, String>,
    histories: Histories,
    readers: Readers,
}

impl Model {
    pub(crate) fn new(plan: &Plan, report: Report) -> Self {
        Self {
            report,
            will_grace_ms: plan.settings.will_grace.as_millis() as u64,
            space: Space::new(plan),
            histories: Histories::new(plan),
            dispatchers: Dispatchers::new(plan.attempts.map_or(0, u32::from)),
            ..Self::default()
        }
    }

    pub(crate) fn add_client(&mut self, behaviour: &Behaviour) -> ClientId {
        let id = ClientId(self.clients.len());
        self.clients.push((Connections::default(), Session::new(id, 0, behaviour.raises_from())));
        if let access::Login::User(name) = &behaviour.login {
            self.users.insert(id, name.to_string());
        }
        id
    }

    pub(crate) fn measured(&mut self, disk_bytes: u64, is_all_written: bool) {
        let now = self.tick();
        self.space.measure(disk_bytes, is_all_written, now);
        self.note_risks();
    }

    /// Whether the store may have been full at any time during the client's connection.
    pub(crate) fn may_have_lacked_room(&self, client: ClientId) -> bool {
        self.space.was_short_since(self.clients[client.0].0.began())
    }

    pub(crate) fn content(&self, message: MessageId) -> &Content {
        &self.messages[message].content
    }

    pub(crate) fn payload(&self, message: MessageId) -> Vec<u8> {
        self.messages.payload(message)
    }

    /// An upper bound on the payloads that are retained now, each with `overhead_bytes`.
    pub(crate) fn retained_bytes(&self, overhead_bytes: u64) -> u64 {
        retained::most_bytes(&self.messages, overhead_bytes)
    }

    /// The broker, which went down at `down_ms`, is serving again.
    pub(crate) fn restarted(&mut self, down_ms: u64, was_clean: bool, counted_cuts: u64) {
        self.space.counted_cuts += counted_cuts;
        let grace_end_ms = self.report.now_ms + self.will_grace_ms;
        for (connections, _) in &mut self.clients {
            connections.restart(down_ms, grace_end_ms, was_clean);
        }
        let now = self.tick();
        self.messages.settle_where(now, |message| matches!(message.source, Source::Post { .. }));
        self.readers.crashed.extend((!was_clean).then_some(self.life));
        self.life += 1;
    }

    /// Whether the client cannot tell if Session Present would mean its own session or a new one.
    pub(crate) fn is_session_in_doubt(&self, client: ClientId) -> bool {
        self.clients[client.0].0.is_session_in_doubt(self.report.now_ms)
    }

    /// Records a CONNECT. Returns the id of its will, if any.
    pub(crate) fn connecting(&mut self, client: ClientId, login: &Login) -> Option<MessageId> {
        let (now, now_ms) = (self.tick(), self.report.now_ms);
        let will = login.will.as_ref().map(|will| {
            let message =
                self.messages.add(Source::Will(client), will.content.clone(), now, now_ms);
            self.space.note_sent(&self.messages[message]);
            note!(self.report, "{client} makes {message} its will: {will:?}");
            message
        });
        note!(self.report, "{client} asks for a session expiry of {} s", login.expiry_secs);
        let (connections, session) = &mut self.clients[client.0];
        connections.begin(login, will, self.life, now, now_ms);
        session.was_limited |= login.is_limited;
        will
    }

    /// Checks a CONNACK. Returns whether the client's session was resumed.
    pub(crate) fn connected(&mut self, client: ClientId, session_present: bool) -> bool {
        let now = self.tick();
        let (connections, session) = &mut self.clients[client.0];
        will::judge_return(connections, &mut self.messages, &self.space, now, &mut self.report);
        let accepted = connections.accept(session_present, &mut self.report);
        let is_resumed = accepted == Ok(true);
        if is_resumed {
            session.resume();
        } else {
            self.groups.end_session(session, now);
            *session = Session::new(client, now, session.raises_from);
            session.was_limited = connections.recent().iter().any(|recent| recent.is_limited);
        }
        self.readers.note_connection(client, is_resumed, now);
        // A message that the client does not resend can no longer take effect.
        self.messages.settle_where(now, |message| {
            matches!(message.source, Source::Client { id, .. } if id == client)
                && (!is_resumed || message.content.qos == QoS::AtMostOnce)
        });
        self.judge(client, accepted.map(drop));
        is_resumed
    }

    /// The broker has answered a packet sent at `sent_ms`, so the keep-alive runs from then.
    pub(crate) fn heard(&mut self, client: ClientId, sent_ms: u64) {
        self.clients[client.0].0.current().heard_ms = sent_ms;
    }

    pub(crate) fn leaving(&mut self, client: ClientId, keeps_will: bool) {
        self.clients[client.0].0.current().sent_disconnect = !keeps_will;
        self.link_ended(client);
    }

    /// The client has hung up, or the network has cut its link.
    pub(crate) fn link_ended(&mut self, client: ClientId) {
        self.clients[client.0].0.current().ended_ms.get_or_insert(self.report.now_ms);
    }

    pub(crate) fn closed_by_broker(&mut self, client: ClientId) {
        let verdict = self.clients[client.0].0.close(self.life, &mut self.report);
        self.judge(client, verdict);
    }

    pub(crate) fn subscribing(
        &mut self,
        client: ClientId,
        filter: &'static str,
        options: Option<SubscribeOptions>,
    ) {
        let now = self.tick();
        self.clients[client.0].1.request(filter, options, now);
        self.groups.note_request(filter, now);
    }

    pub(crate) fn subscribed(&mut self, client: ClientId, filter: &str) {
        let now = self.tick();
        self.report.count(Count::SubscriptionChanges);
        match self.readers.target_of(client) {
            Some(target) => self.readers.note_started(target, now),
            None => self.clients[client.0].1.confirm(filter, now),
        }
    }

    pub(crate) fn publishing(&mut self, id: ClientId, content: Content) -> MessageId {
        let (now, session) = (self.tick(), self.clients[id.0].1.began);
        self.messages.add(Source::Client { id, session }, content, now, self.report.now_ms)
    }

    pub(crate) fn resending(&mut self, message: MessageId) {
        self.report.count(Count::Resent);
        self.messages[message].times_sent += 1;
    }

    pub(crate) fn was_resent(&self, message: MessageId) -> bool {
        self.messages[message].times_sent > 1
    }

    /// The client has sent something that needs storing, so a full broker may disconnect it.
    pub(crate) fn needs_room(&mut self, client: ClientId) {
        self.clients[client.0].0.current().needs_room = true;
        self.note_risks();
    }

    pub(crate) fn sending(&mut self, client: ClientId, message: MessageId) {
        self.messages[message].connection = Some(self.clients[client.0].0.began());
        self.space.note_sent(&self.messages[message]);
        self.histories.note_sent(message, &self.messages[message]);
        self.needs_room(client);
    }

    pub(crate) fn refused(&mut self, id: MessageId) {
        let (now, message) = (self.tick(), &mut self.messages[id]);
        self.report.count(Count::Refused);
        (message.is_refused, message.settled) = (true, message.settled.min(now));
        if !self.space.was_short_since(message.connection.unwrap_or(message.sent)) {
            self.report.fail(format!("{id} is refused, and there is room"));
        } else if message.is_seen && message.is_void() {
            self.report.fail(format!("{id} is refused, and has been delivered"));
        }
    }

    pub(crate) fn acknowledged(&mut self, message: MessageId) {
        let now = self.tick();
        self.report.count(Count::Acknowledged);
        self.messages[message].acknowledge(now);
        self.histories.note_acknowledged(&self.messages[message], now, &self.messages);
    }

    pub(crate) fn delivered(&mut self, client: ClientId, arrival: &Arrival<'_>) {
        self.report.count(Count::Deliveries);
        if arrival.qos == QoS::ExactlyOnce {
            self.report.count(Count::ExactlyOnceDeliveries);
        }
        let verdict = self.check_arrival(client, arrival);
        self.judge(client, verdict);
    }

    pub(crate) fn posting(&mut self, content: Content) -> MessageId {
        let now = self.tick();
        let source = Source::Post { life: self.life };
        let id = self.messages.add(source, content, now, self.report.now_ms);
        self.space.note_sent(&self.messages[id]);
        self.note_risks();
        id
    }

    pub(crate) fn posted(&mut self, message: MessageId) {
        note!(self.report, "post of {message} is acknowledged");
        self.report.count(Count::Posts);
        self.acknowledged(message);
    }

    pub(crate) fn registered(&mut self, dispatcher: usize) {
        let now = self.tick();
        self.dispatchers.register(dispatcher, now);
    }

    pub(crate) fn dispatched(&mut self, dispatcher: usize, sent: &Dispatch<'_>, answer: &Answer) {
        let name = DISPATCHERS[dispatcher].name;
        self.report.count(Count::Dispatches);
        let verdict = self.observe(sent.topic, sent.payload).and_then(|message| {
            let Some(message) = message else { return Ok(()) };
            note!(self.report, "{name} sends {message} as {}: {answer:?}", sent.idempotency_key);
            let Self { dispatchers, messages, space, histories, report, .. } = self;
            let cx = &Context { messages, space, histories, report };
            dispatchers.check(dispatcher, message, &sent.idempotency_key, answer, cx)
        });
        self.judge(name, verdict);
    }

    pub(crate) fn letter_read(&mut self, list: Letters<'_>, letter: &DeadLetter) {
        let verdict = self.observe(&letter.topic, &letter.payload).and_then(|message| {
            let Some(message) = message else { return Ok(()) };
            note!(self.report, "{list:?} has {message} as letter {}", letter.id);
            self.dispatchers.check_letter(list, letter, message, &mut self.report)
        });
        self.judge(&letter.dispatcher, verdict);
    }

    pub(crate) fn any_letter_id(&self, rng: &mut Rng) -> Option<u64> {
        rng.choice(self.dispatchers.letter_ids())
    }

    /// The broker has run undisturbed, and with room, for longer than any will or session waits.
    pub(crate) fn waited(&mut self) {
        let now = self.tick();
        for (connections, _) in &mut self.clients {
            will::judge_absence(connections, &mut self.messages, now);
            connections.outwait_expiry();
        }
    }

    /// Every client is connected, and the broker has nothing more to send.
    pub(crate) fn drained(&mut self, counted_cuts: u64) {
        let Self {
            clients, messages, report, groups, dispatchers, space, histories, readers, ..
        } = self;
        let cuts_before = report.counts().get(Count::CutMessages);
        let cx = &mut Context { messages, space, histories, report };
        let sessions = Vec::from_iter(clients.iter().map(|(_, session)| session));
        let verdict = (sessions.iter())
            .try_for_each(|session| {
                session.check_nothing_owed(cx)?;
                retained::check_nothing_owed(session, cx)
            })
            .and_then(|()| groups.check_nothing_owed(&sessions, cx))
            .and_then(|()| dispatchers.check_nothing_owed(cx))
            .and_then(|()| readers.check_nothing_owed(cx));
        let missing = report.counts().get(Count::CutMessages) - cuts_before;
        let counted = space.counted_cuts + counted_cuts;
        self.judge("at the end", verdict);
        if missing > counted {
            let violation =
                format!("{missing} messages were cut from backlogs, and {counted} counted");
            self.judge("at the end", Err(violation));
        }
    }

    fn check_arrival(&mut self, client: ClientId, arrival: &Arrival<'_>) -> Verdict {
        let Some(message) = self.observe(arrival.topic, arrival.payload)? else { return Ok(()) };
        if let Some(target) = self.readers.target_of(client) {
            return self.check_reading(client, target, message, arrival);
        }
        let Self { clients, messages, report, groups, space, histories, moment, .. } = self;
        let session = &mut clients[client.0].1;
        if (messages[message].content.qos, arrival.qos) == (QoS::ExactlyOnce, QoS::AtMostOnce) {
            report.count(Count::DowngradedDeliveries);
        }
        if arrival.qos > messages[message].content.qos {
            report.count(Count::RaisedDeliveries);
        }
        if arrival.qos > session.ceiling(&messages[message]) {
            Err(format!("{message} arrives at a higher QoS than it was published at"))
        } else if let Some(group) = arrival.group {
            report.count(Count::GroupDeliveries);
            groups.check_arrival(group, session, message, arrival.qos, messages)
        } else if arrival.retain {
            report.count(Count::RetainedDeliveries);
            retained::check_arrival(session, message, arrival, messages, *moment)
        } else {
            session.check_arrival(
                message,
                arrival.qos,
                &mut Context { messages, space, histories, report },
            )
        }
    }

    /// Identifies a message that has come out of the broker. An empty one has no identity.
    fn observe(&mut self, topic: &str, payload: &[u8]) -> Verdict<Option<MessageId>> {
        let now = self.tick();
        let Some(id) = self.messages.identify(topic, payload)? else { return Ok(None) };
        let message = &mut self.messages[id];
        if let Source::Will(owner) = message.source {
            will::check_published(&self.clients[owner.0].0, id, self.report.now_ms)
                .map_err(|why| format!("{id}, the will of {owner}, is published {why}"))?;
        }
        if message.is_void() {
            return Err(format!("{id} is delivered, and was refused"));
        }
        message.is_seen = true;
        // A QoS 2 message that was seen has taken effect, and must not do so again.
        if message.content.qos == QoS::ExactlyOnce {
            message.settled = message.settled.min(now);
        }
        Ok(Some(id))
    }

    fn note_risks(&mut self) {
        if self.space.is_short() {
            self.clients.iter_mut().for_each(|(connections, _)| connections.put_at_risk());
        }
    }

    fn context(&mut self) -> Context<'_> {
        let Self { messages, space, histories, report, .. } = self;
        Context { messages, space, histories, report }
    }

    fn tick(&mut self) -> Moment {
        self.moment += 1;
        self.histories.note_time(self.moment, self.report.now_ms);
        self.moment
    }

    fn judge(&mut self, observer: impl fmt::Display, verdict: Verdict) {
        if let Err(violation) = verdict {
            self.report.fail(format!("{observer}: {violation}"));
        }
    }
}

impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "c{}", self.0)
    }
}

pub(crate) fn covers(filter: &str, topic: &str) -> bool {
    let shared = filter.strip_prefix("$share/").and_then(|rest| rest.split_once('/'));
    let filter = shared.map_or(filter, |(_, inner)| inner);
    if topic.starts_with('$') && filter.starts_with(['+', '#']) {
        return false;
    }
    let mut levels = topic.split('/');
    let all_match = filter.split('/').all(|wanted| {
        wanted == "#" || levels.next().is_some_and(|level| wanted == "+" || wanted == level)
    });
    all_match && (filter.ends_with('#') || levels.next().is_none())
}
