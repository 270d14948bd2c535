//! Dead letters: listing, replaying and purging them.
//!
//! A letter is in the list of its owner, a dispatcher or a bridge, and in that of each dead-letter
//! queue which has yet to hand it over.

use axum::extract::{Path, Query, State};
use axum::response::Response;
use broker_connectors::dead_letter::list::{self, Entry};
use broker_core::dispatch::{DeadLetter, FORBIDDEN, Letters, LettersPage, bridge_client_id};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::info;

use super::page::{Limit, Page};
use super::{Parameters, Segment};
use crate::engine::{Engine, blocking};
use crate::http::reply::{self, Refusal, Reply};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Whose {
    dispatcher: Option<String>,
    bridge: Option<String>,
    queue: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Paging {
    dispatcher: Option<String>,
    bridge: Option<String>,
    queue: Option<String>,
    from: Option<u64>,
    #[serde(default)]
    limit: Limit,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Selection {
    dispatcher: Option<String>,
    bridge: Option<String>,
    queue: Option<String>,
    through: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct QueuePaging {
    from: Option<String>,
    #[serde(default)]
    limit: Limit,
}

#[derive(Serialize)]
struct Queue {
    name: String,
    running: bool,
    dead_letters: u64,
}

/// A list that exists.
enum List {
    Owner(String),
    Queue(Queue),
}

impl List {
    fn letters(&self) -> Letters<'_> {
        match self {
            Self::Owner(name) => Letters::Dispatcher(name),
            Self::Queue(queue) => Letters::Queue(&queue.name),
        }
    }

    fn is_forbidden(&self) -> bool {
        self.letters() == Letters::Dispatcher(FORBIDDEN)
    }

    fn check_changeable(&self) -> Result<(), Refusal> {
        let Self::Queue(Queue { name, running: true, .. }) = self else { return Ok(()) };
        let cause = format!(
            "the dead-letter queue {name:?} is running, and hands over its own letters; name \
             their dispatcher or bridge instead"
        );
        Err(Refusal::new(StatusCode::CONFLICT, cause))
    }
}

impl Whose {
    /// The list that is named, which must exist.
    fn find(self, engine: &Engine) -> Result<Option<List>, Refusal> {
        let owned = |owner| {
            let is_known = engine.queues(|queues| queues.letter_owners())?.contains(&owner);
            Ok::<_, Refusal>(is_known.then_some(List::Owner(owner)))
        };
        let (kind, list, name) = match (self.dispatcher, self.bridge, self.queue) {
            (None, None, None) => return Ok(None),
            (Some(name), None, None) => ("dispatcher", owned(name.clone())?, name),
            (None, Some(name), None) => ("bridge", owned(bridge_client_id(&name))?, name),
            (None, None, Some(name)) => {
                let queue = queues(engine)?.into_iter().find(|queue| queue.name == name);
                ("dead-letter queue", queue.map(List::Queue), name)
            }
            (_, _, None) => {
                return Err(Refusal::bad_request("name a dispatcher or a bridge, not both"));
            }
            _ => return Err(Refusal::bad_request("name a queue or an owner, not both")),
        };
        list.map(Some).ok_or_else(|| Refusal::not_found(format!("there is no {kind} {name:?}")))
    }

    fn require(self, engine: &Engine) -> Result<List, Refusal> {
        let advice = "name whose letters, as dispatcher=NAME, bridge=NAME or queue=NAME";
        self.find(engine)?.ok_or_else(|| Refusal::bad_request(advice))
    }

    /// The list that is named, or else those of all owners.
    fn find_or_all(self, engine: &Engine) -> Result<Vec<List>, Refusal> {
        if let Some(list) = self.find(engine)? {
            return Ok(vec![list]);
        }
        Ok(engine.queues(|queues| queues.letter_owners())?.into_iter().map(List::Owner).collect())
    }
}

fn queues(engine: &Engine) -> Result<Vec<Queue>, Refusal> {
    let statuses = engine.queues(|queues| queues.letter_queues())?.into_iter();
    Ok(Vec::from_iter(statuses.map(|status| Queue {
        name: status.name,
        running: status.is_running,
        dead_letters: status.dead_letters,
    })))
}

pub(super) async fn list_queues(
    State(engine): State<Engine>,
    paging: Parameters<QueuePaging>,
) -> Reply {
    let Query(QueuePaging { from, limit }) = paging?;
    Ok(reply::json(&Page::by_name(queues(&engine)?, |queue| &queue.name, from.as_deref(), limit)))
}

/// How many letters a list has now, and the `through` that limits a change to those very letters.
pub(super) async fn count(State(engine): State<Engine>, whose: Parameters<Whose>) -> Reply {
    let list = whose?.0.require(&engine)?;
    let (count, last_id, receipt) = engine.queues(|queues| {
        let letters = list.letters();
        (queues.count_letters(letters), queues.last_letter_id(letters), queues.receipt())
    })?;
    // After a crash, the id of a letter that was not durable could go to another.
    engine.durable(receipt).await?;
    Ok(reply::json(&json!({ "count": count, "through": last_id.unwrap_or(0) })))
}

pub(super) async fn list(State(engine): State<Engine>, paging: Parameters<Paging>) -> Reply {
    let Query(Paging { dispatcher, bridge, queue, from, limit }) = paging?;
    let lists = Whose { dispatcher, bridge, queue }.find_or_all(&engine)?;
    blocking(move || {
        list::settle(&engine)?;
        let (mut letters, mut next) = (Vec::new(), from.or(Some(0)));
        while let Some(from) = next.filter(|_| letters.is_empty()) {
            (letters, next) = merged_page(&engine, &lists, from, limit.get())?;
        }
        Ok(reply::json(&Page { items: letters.iter().map(Entry::from).collect(), next }))
    })
    .await
}

/// The first letters of several lists, as far as all of them have been read, and where to go on.
fn merged_page(
    engine: &Engine,
    lists: &[List],
    from: u64,
    limit: usize,
) -> Result<(Vec<DeadLetter>, Option<u64>), Refusal> {
    let (mut letters, mut end) = (Vec::new(), u64::MAX);
    for list in lists {
        let page = list::read(engine, list.letters(), from..end, limit)?;
        letters.extend(page.letters());
        letters.sort_by_key(|letter| letter.id);
        let past_limit = letters.get(limit).map(|letter| letter.id);
        end = page.next_id().into_iter().chain(past_limit).fold(end, u64::min);
        letters.retain(|letter| letter.id < end);
    }
    Ok((letters, (end < u64::MAX).then_some(end)))
}

pub(super) async fn show(
    State(engine): State<Engine>,
    id: Segment<u64>,
    whose: Parameters<Whose>,
) -> Reply {
    let (Path(id), lists) = (id?, whose?.0.find_or_all(&engine)?);
    blocking(move || Ok(reply::json(&Entry::from(&find_letter(&engine, lists, id)?.1)))).await
}

pub(super) async fn change_one(
    State(engine): State<Engine>,
    id: Segment<u64>,
    whose: Parameters<Whose>,
    action: Action,
) -> Reply {
    let (Path(id), lists) = (id?, whose?.0.find_or_all(&engine)?);
    blocking(move || {
        let (list, _, page) = find_letter(&engine, lists, id)?;
        list.check_changeable()?;
        let count = action.apply(&engine, &page)?;
        if count == 0 && matches!(action, Action::Replay) && list.is_forbidden() {
            let cause =
                "the ACL still forbids this topic to its sender; mend the ACL, and reload it";
            return Err(Refusal::new(StatusCode::CONFLICT, cause));
        }
        list::settle(&engine)?;
        Ok(action.report(&list, count))
    })
    .await
}

pub(super) async fn change_all(
    State(engine): State<Engine>,
    selection: Parameters<Selection>,
    action: Action,
) -> Reply {
    let Query(Selection { dispatcher, bridge, queue, through }) = selection?;
    let list = Whose { dispatcher, bridge, queue }.require(&engine)?;
    list.check_changeable()?;
    blocking(move || {
        let apply = |page: &LettersPage| action.apply(&engine, page);
        Ok(action.report(&list, list::drain(&engine, list.letters(), through, apply)?))
    })
    .await
}

#[derive(Clone, Copy)]
pub(super) enum Action {
    Replay,
    Purge,
}

impl Action {
    fn apply(self, engine: &Engine, page: &LettersPage) -> Result<usize, Refusal> {
        Ok(engine.queues(|queues| match self {
            Self::Replay => queues.replay_letters(page),
            Self::Purge => Ok(queues.remove_letters(page)),
        })??)
    }

    fn report(self, list: &List, count: usize) -> Response {
        let done = match self {
            Self::Replay => "replayed",
            Self::Purge => "purged",
        };
        match list {
            List::Owner(dispatcher) => info!(?dispatcher, count, "{done} dead letters"),
            List::Queue(queue) => info!(queue = ?queue.name, count, "{done} dead letters"),
        }
        reply::json(&json!({ done: count }))
    }
}

fn find_letter(
    engine: &Engine,
    lists: Vec<List>,
    id: u64,
) -> Result<(List, DeadLetter, LettersPage), Refusal> {
    for list in lists {
        let page = list::read(engine, list.letters(), id..id.saturating_add(1), 1)?;
        let letter = page.letters().next();
        if let Some(letter) = letter {
            return Ok((list, letter, page));
        }
    }
    Err(Refusal::not_found(format!("there is no dead letter {id}")))
}
