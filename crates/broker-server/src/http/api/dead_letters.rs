//! Dead letters: listing, replaying and purging them.
//!
//! A letter is in the list of its owner, a dispatcher or a bridge, and in that of each dead-letter
//! queue which has yet to hand it over.

use axum::extract::{Path, Query, State};
use axum::response::IntoResponse;
use broker_connectors::dead_letter::list::{self, Entry};
use broker_core::dispatch::{DeadLetter, FORBIDDEN, Letters, LettersPage, bridge_client_id};
use broker_runtime::engine::{Engine, blocking};
use serde::{Deserialize, Serialize};
use tracing::info;
use utoipa::{IntoParams, ToSchema};

use super::page::{Limit, NamePaging, Page};
use super::{Parameters, Segment, schemas};
use crate::http::reply::{Json, Refusal, Reply};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListName {
    /// Only this dispatcher's letters.
    dispatcher: Option<String>,
    /// Only this bridge's letters.
    bridge: Option<String>,
    /// Only the letters that this dead-letter queue has yet to hand over.
    queue: Option<String>,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct LetterQuery {
    /// Only this dispatcher's letters.
    dispatcher: Option<String>,
    /// Only this bridge's letters.
    bridge: Option<String>,
    /// Only the letters that this dead-letter queue has yet to hand over.
    queue: Option<String>,
    /// Gives each `content` as a string that holds the very payload, even if that is JSON.
    raw: bool,
    /// The previous page's `next`.
    from: Option<u64>,
    /// The most items in a page.
    #[param(inline)]
    limit: Limit,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Selection {
    /// Only this dispatcher's letters.
    dispatcher: Option<String>,
    /// Only this bridge's letters.
    bridge: Option<String>,
    /// Only the letters that this dead-letter queue has yet to hand over.
    queue: Option<String>,
    /// Only the letters up to this id.
    through: Option<u64>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(names("id"), parameter_in = Path)]
pub(super) struct LetterId(
    /// The letter's id.
    u64,
);

/// How many letters the list has.
#[derive(Serialize, ToSchema)]
pub(super) struct LetterCount {
    count: u64,
    /// Limits a replay or a purge to the letters that were counted.
    through: u64,
}

/// How many letters were replayed.
#[derive(Serialize, ToSchema)]
pub(super) struct Replayed {
    replayed: usize,
}

/// How many letters were purged.
#[derive(Serialize, ToSchema)]
pub(super) struct Purged {
    purged: usize,
}

#[derive(Serialize, ToSchema)]
#[schema(as = DeadLetterQueue)]
pub(super) struct Queue {
    /// `unnamed:` and a number, if the store does not have its name.
    name: String,
    /// False if it is not in the configuration.
    running: bool,
    /// Letters that it has yet to hand over.
    dead_letters: u64,
}

/// A list of letters that is known to exist.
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

    fn check_changeable(&self) -> Result<(), Refusal> {
        let Self::Queue(Queue { name, running: true, .. }) = self else { return Ok(()) };
        Err(Refusal::conflict(format!(
            "the dead-letter queue {name:?} is running, and hands over its own letters; name \
             their dispatcher or bridge instead"
        )))
    }
}

impl ListName {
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

/// Dead-letter queues that are running or still hold letters, by name
#[utoipa::path(
    get, path = "/api/v1/dead-letter-queues", operation_id = "listDeadLetterQueues",
    params(NamePaging), responses(Page<Queue>)
)]
pub(super) async fn list_queues(
    State(engine): State<Engine>,
    paging: Parameters<NamePaging>,
) -> Reply<Page<Queue>> {
    let Query(paging) = paging?;
    Ok(Page::by_name(queues(&engine)?, |queue| &queue.name, paging))
}

/// How many letters a dispatcher, a bridge or a queue has
///
/// One of the three must be named.
#[utoipa::path(
    get, path = "/api/v1/dead-letters/count", operation_id = "countDeadLetters",
    params(ListName), responses(Json<LetterCount>)
)]
pub(super) async fn count(
    State(engine): State<Engine>,
    name: Parameters<ListName>,
) -> Reply<Json<LetterCount>> {
    let list = name?.0.require(&engine)?;
    let (count, last_id, receipt) = engine.queues(|queues| {
        let letters = list.letters();
        (queues.count_letters(letters), queues.last_letter_id(letters), queues.receipt())
    })?;
    // After a crash, the id of a letter that was not durable could be given to another letter.
    engine.durable(receipt).await?;
    Ok(Json(LetterCount { count, through: last_id.unwrap_or(0) }))
}

/// Dead letters, oldest first
#[utoipa::path(
    get, path = "/api/v1/dead-letters", operation_id = "listDeadLetters",
    params(LetterQuery), responses(Page<schemas::DeadLetter, u64>)
)]
pub(super) async fn list(State(engine): State<Engine>, paging: Parameters<LetterQuery>) -> Reply {
    let Query(LetterQuery { dispatcher, bridge, queue, raw, from, limit }) = paging?;
    let lists = ListName { dispatcher, bridge, queue }.find_or_all(&engine)?;
    blocking(move || {
        list::settle(&engine)?;
        let (mut letters, mut next) = (Vec::new(), from.or(Some(0)));
        while let Some(from) = next.filter(|_| letters.is_empty()) {
            (letters, next) = merged_page(&engine, &lists, from, limit.get())?;
        }
        let describe = |letter| if raw { Entry::raw(letter) } else { Entry::from(letter) };
        Ok(Page { items: letters.iter().map(describe).collect(), next }.into_response())
    })
    .await
}

/// Merges a page of each list by id, up to the id that all of them have reached. Also returns the
/// next page's first id.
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

/// One dead letter
#[utoipa::path(
    get, path = "/api/v1/dead-letters/{id}", operation_id = "showDeadLetter",
    params(LetterId, ListName), responses(Json<schemas::DeadLetter>)
)]
pub(super) async fn show(
    State(engine): State<Engine>,
    id: Segment<LetterId>,
    name: Parameters<ListName>,
) -> Reply {
    let (Path(LetterId(id)), lists) = (id?, name?.0.find_or_all(&engine)?);
    blocking(move || Ok(Json(Entry::from(&find_letter(&engine, lists, id)?.1)).into_response()))
        .await
}

/// Send one letter again
#[utoipa::path(
    post, path = "/api/v1/dead-letters/{id}/replay", operation_id = "replayDeadLetter",
    params(LetterId, ListName), responses(Json<Replayed>)
)]
pub(super) async fn replay_one(
    State(engine): State<Engine>,
    id: Segment<LetterId>,
    name: Parameters<ListName>,
) -> Reply<Json<Replayed>> {
    Ok(Json(Replayed { replayed: change_one(engine, id?.0, name?.0, Action::Replay).await? }))
}

/// Purge one letter
#[utoipa::path(
    delete, path = "/api/v1/dead-letters/{id}", operation_id = "purgeDeadLetter",
    params(LetterId, ListName), responses(Json<Purged>)
)]
pub(super) async fn purge_one(
    State(engine): State<Engine>,
    id: Segment<LetterId>,
    name: Parameters<ListName>,
) -> Reply<Json<Purged>> {
    Ok(Json(Purged { purged: change_one(engine, id?.0, name?.0, Action::Purge).await? }))
}

/// Send again all the letters of a dispatcher, a bridge or a removed queue
///
/// One of the three must be named.
#[utoipa::path(
    post, path = "/api/v1/dead-letters/replay", operation_id = "replayDeadLetters",
    params(Selection), responses(Json<Replayed>)
)]
pub(super) async fn replay_all(
    State(engine): State<Engine>,
    selection: Parameters<Selection>,
) -> Reply<Json<Replayed>> {
    Ok(Json(Replayed { replayed: change_all(engine, selection?.0, Action::Replay).await? }))
}

/// Purge all the letters of a dispatcher, a bridge or a removed queue
///
/// One of the three must be named.
#[utoipa::path(
    delete, path = "/api/v1/dead-letters", operation_id = "purgeDeadLetters",
    params(Selection), responses(Json<Purged>)
)]
pub(super) async fn purge_all(
    State(engine): State<Engine>,
    selection: Parameters<Selection>,
) -> Reply<Json<Purged>> {
    Ok(Json(Purged { purged: change_all(engine, selection?.0, Action::Purge).await? }))
}

async fn change_one(engine: Engine, id: LetterId, name: ListName, action: Action) -> Reply<usize> {
    let lists = name.find_or_all(&engine)?;
    blocking(move || {
        let (list, _, page) = find_letter(&engine, lists, id.0)?;
        list.check_changeable()?;
        let count = action.apply(&engine, &page)?;
        let is_forbidden = list.letters() == Letters::Dispatcher(FORBIDDEN);
        if count == 0 && matches!(action, Action::Replay) && is_forbidden {
            let cause =
                "the ACL still forbids this topic to its sender; mend the ACL, and reload it";
            return Err(Refusal::conflict(cause));
        }
        list::settle(&engine)?;
        Ok(action.report(&list, count))
    })
    .await
}

async fn change_all(engine: Engine, selection: Selection, action: Action) -> Reply<usize> {
    let Selection { dispatcher, bridge, queue, through } = selection;
    let list = ListName { dispatcher, bridge, queue }.require(&engine)?;
    list.check_changeable()?;
    blocking(move || {
        let apply = |page: &LettersPage| action.apply(&engine, page);
        Ok(action.report(&list, list::drain(&engine, list.letters(), through, apply)?))
    })
    .await
}

#[derive(Clone, Copy)]
enum Action {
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

    /// Logs the change, and returns `count`.
    fn report(self, list: &List, count: usize) -> usize {
        let done = match self {
            Self::Replay => "replayed",
            Self::Purge => "purged",
        };
        match list {
            List::Owner(dispatcher) => info!(?dispatcher, count, "{done} dead letters"),
            List::Queue(queue) => info!(queue = ?queue.name, count, "{done} dead letters"),
        }
        count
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
