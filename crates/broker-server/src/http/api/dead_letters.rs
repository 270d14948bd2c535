//! Dead letters: listing, replaying and purging them. Their owner is a dispatcher or a bridge.

use axum::extract::{Path, Query, State};
use axum::response::Response;
use broker_core::dispatch::{DeadLetter, Letters, LettersPage, bridge_client_id};
use serde::Deserialize;
use serde_json::json;
use tracing::info;

use super::page::{Limit, Page};
use super::{Parameters, Segment};
use crate::dead_letter::list::{self, Entry};
use crate::dispatcher::blocking;
use crate::engine::Engine;
use crate::http::reply::{self, Refusal, Reply};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Whose {
    dispatcher: Option<String>,
    bridge: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Paging {
    dispatcher: Option<String>,
    bridge: Option<String>,
    from: Option<u64>,
    #[serde(default)]
    limit: Limit,
}

impl Whose {
    /// The one that is named, which must exist.
    fn find(self, engine: &Engine) -> Result<Option<String>, Refusal> {
        let (kind, owner, name) = match (self.dispatcher, self.bridge) {
            (None, None) => return Ok(None),
            (Some(name), None) => ("dispatcher", name.clone(), name),
            (None, Some(name)) => ("bridge", bridge_client_id(&name), name),
            _ => return Err(Refusal::bad_request("name a dispatcher or a bridge, not both")),
        };
        if !owners(engine)?.contains(&owner) {
            return Err(Refusal::not_found(format!("there is no {kind} {name:?}")));
        }
        Ok(Some(owner))
    }
}

fn owners(engine: &Engine) -> Result<Vec<String>, Refusal> {
    Ok(engine.queues(|queues| queues.letter_owners())?)
}

pub(super) async fn list(State(engine): State<Engine>, paging: Parameters<Paging>) -> Reply {
    let Query(Paging { dispatcher, bridge, from, limit }) = paging?;
    let owner = Whose { dispatcher, bridge }.find(&engine)?;
    blocking(move || {
        let owners = owner.map_or_else(|| owners(&engine), |owner| Ok(vec![owner]))?;
        list::settle(&engine)?;
        let (mut letters, mut next) = (Vec::new(), from.or(Some(0)));
        while let Some(from) = next.filter(|_| letters.is_empty()) {
            (letters, next) = merged_page(&engine, &owners, from, limit.get())?;
        }
        Ok(reply::json(&Page { items: letters.iter().map(Entry::from).collect(), next }))
    })
    .await
}

/// The first letters of several lists, as far as all of them have been read, and where to go on.
fn merged_page(
    engine: &Engine,
    owners: &[String],
    from: u64,
    limit: usize,
) -> Result<(Vec<DeadLetter>, Option<u64>), Refusal> {
    let (mut letters, mut end) = (Vec::new(), u64::MAX);
    for owner in owners {
        let page = list::read(engine, Letters::Dispatcher(owner), from..end, limit)?;
        letters.extend(page.letters());
        letters.sort_by_key(|letter| letter.id);
        let past_limit = letters.get(limit).map(|letter| letter.id);
        end = page.next_id().into_iter().chain(past_limit).fold(end, u64::min);
        letters.retain(|letter| letter.id < end);
    }
    Ok((letters, (end < u64::MAX).then_some(end)))
}

pub(super) async fn show(State(engine): State<Engine>, id: Segment<u64>) -> Reply {
    let Path(id) = id?;
    blocking(move || Ok(reply::json(&Entry::from(&find_letter(&engine, id)?.0)))).await
}

pub(super) async fn change_one(
    State(engine): State<Engine>,
    id: Segment<u64>,
    action: Action,
) -> Reply {
    let Path(id) = id?;
    blocking(move || {
        let (letter, page) = find_letter(&engine, id)?;
        let count = action.apply(&engine, &page)?;
        list::settle(&engine)?;
        Ok(action.report(&letter.dispatcher, count))
    })
    .await
}

pub(super) async fn change_all(
    State(engine): State<Engine>,
    whose: Parameters<Whose>,
    action: Action,
) -> Reply {
    let unnamed = || Refusal::bad_request("name whose letters, as dispatcher=NAME or bridge=NAME");
    let dispatcher = whose?.0.find(&engine)?.ok_or_else(unnamed)?;
    blocking(move || {
        let letters = Letters::Dispatcher(&dispatcher);
        let count = list::drain(&engine, letters, |page| action.apply(&engine, page))?;
        Ok(action.report(&dispatcher, count))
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

    fn report(self, dispatcher: &str, count: usize) -> Response {
        let done = match self {
            Self::Replay => "replayed",
            Self::Purge => "purged",
        };
        info!(?dispatcher, count, "{done} dead letters");
        reply::json(&json!({ done: count }))
    }
}

fn find_letter(engine: &Engine, id: u64) -> Result<(DeadLetter, LettersPage), Refusal> {
    for owner in owners(engine)? {
        let page = list::read(engine, Letters::Dispatcher(&owner), id..id.saturating_add(1), 1)?;
        let letter = page.letters().next();
        if let Some(letter) = letter {
            return Ok((letter, page));
        }
    }
    Err(Refusal::not_found(format!("there is no dead letter {id}")))
}
