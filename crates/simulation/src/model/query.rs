//! A query of the history: every kept message once and in order, or else a coverage that says so.

use std::collections::{BTreeMap, BTreeSet};

use broker_core::Position;
use broker_core::admin::{self, Coverage, HistoryPage, HistoryQuery};

use super::history::Request;
use super::message::{Source, StreamId};
use super::{MessageId, Model, Moment, Verdict, covers};
use crate::report::{Count, note};

/// What the pages of one query have shown so far.
#[derive(Debug)]
pub(crate) struct Pages {
    filter: String,
    request: Request,
    is_newest_first: bool,
    /// When the latest page was asked for.
    asked: Moment,
    /// When the first page had come, and the cursor that it gave.
    first_page: Option<(Moment, u64)>,
    messages: BTreeMap<u64, MessageId>,
    last_offset: Option<u64>,
    /// The coverage of each page that was not whole.
    gaps: Vec<Coverage>,
}

impl Model {
    pub(crate) fn querying(&mut self, query: &HistoryQuery) -> Pages {
        note!(self.report, "the operator asks {query:?}");
        let now = self.tick();
        Pages {
            filter: query.filter.as_str().into(),
            request: Request { position: query.from, sent: now, answered: now },
            is_newest_first: query.is_newest_first,
            asked: now,
            first_page: None,
            messages: BTreeMap::new(),
            last_offset: None,
            gaps: Vec::new(),
        }
    }

    pub(crate) fn asking_for_more(&mut self, pages: &mut Pages) {
        note!(self.report, "the operator asks for the next page");
        // A query that goes backwards never reaches what is published later.
        if !pages.is_newest_first {
            pages.asked = self.tick();
        }
    }

    pub(crate) fn page_read(&mut self, pages: &mut Pages, page: &HistoryPage) {
        note!(self.report, "a page comes: {:?}, then {:?}", page.coverage, page.rest.cursor);
        let verdict = self.check_page(pages, page);
        self.judge("a query", verdict);
    }

    fn check_page(&mut self, pages: &mut Pages, page: &HistoryPage) -> Verdict {
        let sign = |is_rising: bool| is_rising != pages.is_newest_first;
        if !page.messages.is_sorted_by(|a, b| a.time == b.time || sign(a.time < b.time)) {
            return Err("its times go back".into());
        } else if page.damaged > 0 {
            return Err("it finds damaged records".into());
        }
        for found in &page.messages {
            let last = pages.last_offset.replace(found.offset);
            if last.is_some_and(|last| last == found.offset || !sign(last < found.offset)) {
                return Err(format!("offset {} is out of order", found.offset));
            }
            if let Some(id) = self.observe(found.topic.as_str(), &found.payload)? {
                note!(self.report, "  {id} at offset {}", found.offset);
                self.check_found(&pages.filter, &pages.request, id, found)?;
                pages.messages.insert(found.offset, id);
            }
        }
        pages.gaps.extend(Some(page.coverage).filter(|coverage| *coverage != Coverage::Whole));
        let now = self.tick();
        pages.first_page.get_or_insert((now, page.rest.cursor.unwrap_or_default()));
        if page.is_last { self.check_order(pages).and(self.check_whole(pages)) } else { Ok(()) }
    }

    fn check_found(
        &mut self,
        filter: &str,
        request: &Request,
        id: MessageId,
        found: &admin::Message,
    ) -> Verdict {
        let (now, Self { messages, histories, users, .. }) = (self.tick(), self);
        let message = &messages[id];
        histories.note_shown(found.offset, id, message, now)?;
        let client = match message.source {
            Source::Client { id, .. } | Source::Will(id) => Some(id),
            Source::Post { .. } => None,
        };
        let user = client.and_then(|client| users.get(&client));
        let dates =
            histories.date_of(message.sent).zip(histories.date_of(message.settled.min(now)));
        let is_dated = |time| dates.is_none_or(|(first, last)| (first..=last).contains(&time));
        if !histories.keep(message) || !covers(filter, &message.content.topic) {
            Err(format!("{id} is found, and its topic does not match"))
        } else if histories.is_before(request, id, message) {
            Err(format!("{id} is found, and is before {}", request.position))
        } else if found.client_id != client.map(|id| id.to_string()) || found.user.as_ref() != user
        {
            Err(format!("{id} is said to be from {:?} as {:?}", found.client_id, found.user))
        } else if (found.qos, found.retain) != (message.content.qos, message.content.retain) {
            Err(format!("{id} has another QoS or retain flag than it was published with"))
        } else if !found.time.is_some_and(is_dated) {
            Err(format!("{id} has the time {:?}, which is not within {dates:?}", found.time))
        } else {
            Ok(())
        }
    }

    /// No message follows one that was sent after it had settled, or after it in its stream.
    fn check_order(&self, pages: &Pages) -> Verdict {
        let (mut latest_sent, mut indices) = (0, BTreeMap::<StreamId, usize>::new());
        for id in pages.messages.values() {
            let message = &self.messages[*id];
            let place = message.place.filter(|_| message.times_sent == 1);
            let is_overtaken =
                place.is_some_and(|(stream, index)| indices.insert(stream, index) > Some(index));
            if is_overtaken || message.settled < latest_sent {
                return Err(format!("{id} comes after a later message"));
            }
            latest_sent = latest_sent.max(message.sent);
        }
        Ok(())
    }

    fn check_whole(&mut self, pages: &Pages) -> Verdict {
        let found = BTreeSet::from_iter(pages.messages.values());
        let cx = self.context();
        for (id, message) in cx.messages.iter() {
            if !cx.was_kept_by(id, pages.asked)
                || !covers(&pages.filter, &message.content.topic)
                || !cx.histories.is_within(&pages.request, id, message)
            {
                continue;
            }
            cx.report.count(Count::OwedToQueries);
            if found.contains(&id) {
                continue;
            } else if !cx.may_have_given_up(message) {
                return Err(format!("{id} is missing, and no limit explains that"));
            }
            // `earliest` is whatever is left when the first page is read.
            let follows_first_page = pages.first_page.is_some_and(|(came, cursor)| {
                came < message.sent || cx.histories.only_offset(id, message) >= Some(cursor)
            });
            if pages.request.position == Position::Earliest
                && (pages.is_newest_first || !follows_first_page)
            {
                continue;
            }
            let explains = |gap: &Coverage| match gap {
                Coverage::Since(since) => cx.histories.date_of(message.sent) < Some(*since),
                _ => true,
            };
            if !pages.gaps.iter().any(explains) {
                return Err(format!("{id} is missing, and the coverage is {:?}", pages.gaps));
            }
            cx.report.count(Count::GivenUp);
        }
        Ok(())
    }
}
