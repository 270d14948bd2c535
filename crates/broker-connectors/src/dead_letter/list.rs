//! Reading a list of dead letters a page at a time, and a letter as JSON. These calls block.

use std::ops::Range;

use broker_core::dispatch::{DeadLetter, Letters, LettersPage};
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use serde::Serialize;

use crate::envelope::Outgoing;

/// A dead letter's JSON form in files and in the HTTP API.
#[derive(Serialize)]
pub struct Entry<'a> {
    id: u64,
    dispatcher: &'a str,
    time: String,
    attempts: u32,
    cause: &'a str,
    message: Outgoing<'a>,
}

impl<'a> From<&'a DeadLetter> for Entry<'a> {
    fn from(letter: &'a DeadLetter) -> Self {
        Self {
            id: letter.id,
            dispatcher: &letter.dispatcher,
            time: humantime::format_rfc3339_millis(letter.time).to_string(),
            attempts: letter.attempts,
            cause: &letter.cause,
            message: Outgoing::new(&letter.topic, &letter.payload),
        }
    }
}

impl<'a> Entry<'a> {
    /// The letter with its payload as a string, even if that is JSON.
    pub fn raw(letter: &'a DeadLetter) -> Self {
        Self { message: Outgoing::raw(&letter.topic, &letter.payload), ..letter.into() }
    }
}

/// Reads at most `limit` letters of `list` whose ids are in `ids`.
pub fn read(
    engine: &Engine,
    list: Letters<'_>,
    ids: Range<u64>,
    limit: usize,
) -> Result<LettersPage, Error> {
    let read = engine.queues(|queues| queues.read_letters(list, ids, limit))?;
    engine.read(|log| read.run(log))
}

/// Waits until every change so far is durable.
pub fn settle(engine: &Engine) -> Result<(), Error> {
    pollster::block_on(engine.durable(engine.queues(|queues| queues.receipt())?))
}

/// Passes each page of a list to `take`, which removes its letters and returns their number.
/// Returns the total once the removals are durable.
///
/// Letters with an id above `through` are left, and so are those added after the call began, so a
/// replayed letter that fails again cannot keep the loop going.
pub fn drain<E: From<Error>>(
    engine: &Engine,
    list: Letters<'_>,
    through: Option<u64>,
    mut take: impl FnMut(&LettersPage) -> Result<usize, E>,
) -> Result<usize, E> {
    let last_id = engine.queues(|queues| queues.last_letter_id(list))?;
    let end = last_id.map_or(0, |id| id.min(through.unwrap_or(id)) + 1);
    let (mut taken, mut next_id) = (0, Some(0));
    settle(engine)?;
    while let Some(id) = next_id {
        let page = read(engine, list, id..end, usize::MAX)?;
        taken += take(&page)?;
        next_id = page.next_id();
        settle(engine)?;
    }
    Ok(taken)
}
