//! A list is `{"items":[...],"next":...}`. Unless `next` is null, it is the next page's `from`.

use broker_core::admin::{Admin, Listing};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::engine::Engine;

/// The items that one hold of the core's lock describes.
const STEP_ITEMS: usize = 64;
/// A page ends once its names take this much, or after this many steps that may all find nothing.
const FULL_PAGE_BYTES: usize = 1 << 20;
const MAX_STEPS: usize = 1024;

#[derive(Serialize)]
pub(super) struct Page<Item, Key> {
    pub(super) items: Vec<Item>,
    pub(super) next: Option<Key>,
}

/// The most items in a page.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "usize")]
pub(super) struct Limit(usize);

impl Limit {
    pub(super) fn get(self) -> usize {
        self.0
    }
}

impl Default for Limit {
    fn default() -> Self {
        Self(100)
    }
}

impl TryFrom<usize> for Limit {
    type Error = &'static str;

    fn try_from(limit: usize) -> Result<Self, Self::Error> {
        if (1..=1000).contains(&limit) {
            Ok(Self(limit))
        } else {
            Err("limit must be from 1 to 1000")
        }
    }
}

/// An item that holds users' text, which can be long.
pub(super) trait Weighty {
    fn text_bytes(&self) -> usize;
}

impl<Item> Page<Item, String> {
    /// A page of a short list that is in order of `name`.
    pub(super) fn by_name(
        mut items: Vec<Item>,
        name: impl Fn(&Item) -> &String,
        from: Option<&str>,
        limit: Limit,
    ) -> Self {
        items.retain(|item| Some(name(item).as_str()) >= from);
        let next = items.get(limit.0).map(|item| name(item).clone());
        items.truncate(limit.0);
        Self { items, next }
    }

    /// A page of one of the core's tables, which `step` reads from a cursor, up to a count.
    /// Everybody else has a turn at the lock, and at this worker, between two steps.
    pub(super) async fn gather(
        engine: &Engine,
        from: u64,
        limit: Limit,
        step: impl Fn(&mut Admin<'_>, u64, usize) -> (Vec<Item>, Option<u64>),
    ) -> Result<Self, Error>
    where
        Item: Weighty,
    {
        let (mut items, mut next, mut bytes) = (Vec::new(), Some(from), 0);
        for _ in 0..MAX_STEPS {
            let wanted = STEP_ITEMS.min(limit.0 - items.len());
            let Some(cursor) = next.filter(|_| wanted > 0 && bytes < FULL_PAGE_BYTES) else {
                break;
            };
            let found;
            (found, next) = super::admin(engine, |admin| step(admin, cursor, wanted))?;
            bytes += found.iter().map(Weighty::text_bytes).sum::<usize>();
            items.extend(found);
            tokio::task::yield_now().await;
        }
        Ok(Self { items, next: next.map(|cursor| cursor.to_string()) })
    }
}

/// A listing's items, each described, and its cursor.
pub(super) fn described<T, Item>(
    listing: Listing<T, u64>,
    describe: impl FnMut(T) -> Item,
) -> (Vec<Item>, Option<u64>) {
    (listing.items.into_iter().map(describe).collect(), listing.next)
}
