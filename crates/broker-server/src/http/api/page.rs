//! A list is `{"items":[...],"next":...}`. Unless `next` is null, it is the next page's `from`.

use axum::response::{IntoResponse, Response};
use broker_core::admin::{Admin, Listing};
use broker_runtime::engine::Engine;
use serde::{Deserialize, Serialize};
use utoipa::openapi::{Ref, RefOr, Schema};
use utoipa::{IntoParams, IntoResponses, ToSchema};

use super::search::Ranked;
use crate::Error;
use crate::http::reply::{self, Json, Responses};

/// How many items are read each time the core's lock is taken.
const STEP_ITEMS: usize = 64;
/// A page ends once its client ids, users and filters take this much.
const FULL_PAGE_BYTES: usize = 1 << 20;
/// A page also ends after this many steps, since a search by prefix may find nothing in them.
const MAX_STEPS: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(crate) struct Page<Item, Key = String> {
    pub items: Vec<Item>,
    pub next: Option<Key>,
}

impl<Item: Serialize, Key: Serialize> IntoResponse for Page<Item, Key> {
    fn into_response(self) -> Response {
        Json(self).into_response()
    }
}

/// A page of a list that can be searched. `total` is the number of matches, if it was.
#[derive(Serialize)]
pub(super) struct Found<Item> {
    #[serde(flatten)]
    pub(super) page: Page<Item>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) total: Option<usize>,
}

impl<Item> From<Page<Item>> for Found<Item> {
    fn from(page: Page<Item>) -> Self {
        Self { page, total: None }
    }
}

impl<Item: Serialize> IntoResponse for Found<Item> {
    fn into_response(self) -> Response {
        Json(self).into_response()
    }
}

impl<Item: ToSchema, Key: ToSchema> IntoResponses for Page<Item, Key> {
    fn responses() -> Responses {
        describe_page(page_schema::<Item, Key>())
    }
}

impl<Item: ToSchema> IntoResponses for Found<Item> {
    fn responses() -> Responses {
        let mut schema = page_schema::<Item, String>();
        schema["properties"]["total"] = serde_json::json!({
            "type": "integer",
            "description": "With `search`, the number of matches on all pages.",
        });
        describe_page(schema)
    }
}

/// Not derived, since utoipa would then copy the item's schema in place of referring to it by name.
fn page_schema<Item: ToSchema, Key: ToSchema>() -> serde_json::Value {
    serde_json::json!({
        "type": "object",
        "required": ["items", "next"],
        "properties": {
            "items": { "type": "array", "items": Ref::from_schema_name(Item::name()) },
            "next": {
                "type": [serde_json::json!(Key::schema())["type"], "null"],
                "description": "The next page's `from`, or null at the end.",
            },
        },
    })
}

fn describe_page(schema: serde_json::Value) -> Responses {
    let schema: RefOr<Schema> = serde_json::from_value(schema).expect("it is a schema");
    reply::describe_json("A page.", schema)
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct NamePaging {
    /// The previous page's `next`.
    pub(super) from: Option<String>,
    /// The most items in a page.
    #[param(inline)]
    pub(super) limit: Limit,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(try_from = "usize")]
#[schema(minimum = 1, maximum = 1000, default = 100)]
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
        (1..=1000).contains(&limit).then_some(Self(limit)).ok_or("limit must be from 1 to 1000")
    }
}

/// An item that holds users' text, which can be long.
pub(super) trait TextSize {
    fn text_bytes(&self) -> usize;
}

impl<Item> Page<Item, String> {
    /// A page of a short list, which must be sorted by `name`.
    pub(super) fn by_name(
        mut items: Vec<Item>,
        name: impl Fn(&Item) -> &String,
        NamePaging { from, limit }: NamePaging,
    ) -> Self {
        items.retain(|item| Some(name(item)) >= from.as_ref());
        let next = items.get(limit.0).map(|item| name(item).clone());
        items.truncate(limit.0);
        Self { items, next }
    }

    /// A page of one of the core's tables, which `step` reads from a cursor, up to a count.
    /// Between steps the core's lock is released, and the worker's other tasks run.
    pub(super) async fn gather(
        engine: &Engine,
        from: u64,
        limit: Limit,
        step: impl Fn(&mut Admin<'_>, u64, usize) -> (Vec<Item>, Option<u64>),
    ) -> Result<Self, Error>
    where
        Item: TextSize,
    {
        let (mut items, mut next, mut bytes) = (Vec::new(), Some(from), 0);
        for _ in 0..MAX_STEPS {
            let wanted = STEP_ITEMS.min(limit.0 - items.len());
            let Some(cursor) = next.filter(|_| wanted > 0 && bytes < FULL_PAGE_BYTES) else {
                break;
            };
            let found;
            (found, next) = super::admin(engine, |admin| step(admin, cursor, wanted))?;
            bytes += found.iter().map(TextSize::text_bytes).sum::<usize>();
            items.extend(found);
            tokio::task::yield_now().await;
        }
        Ok(Self { items, next: next.map(|cursor| cursor.to_string()) })
    }
}

impl<Item: TextSize> Found<Item> {
    /// Describes a page of matches. `describe` gives `None` for one that has gone meanwhile.
    pub(super) fn describe<Name>(
        engine: &Engine,
        ranked: &Ranked<Name>,
        describe: impl Fn(&mut Admin<'_>, &Name) -> Option<Item>,
    ) -> Result<Self, Error> {
        let (mut items, mut taken, mut bytes) = (Vec::new(), 0, 0);
        for names in ranked.names.chunks(STEP_ITEMS) {
            let found: Vec<_> = super::admin(engine, |admin| {
                names.iter().filter_map(|name| describe(admin, name)).collect()
            })?;
            taken += names.len();
            bytes += found.iter().map(TextSize::text_bytes).sum::<usize>();
            items.extend(found);
            if bytes >= FULL_PAGE_BYTES {
                break;
            }
        }
        Ok(Self { page: Page { items, next: ranked.next_after(taken) }, total: Some(ranked.total) })
    }
}

/// Passes all of one of the core's tables to `visit`, which runs without the core's lock.
pub(super) fn scan<T>(
    engine: &Engine,
    step: impl Fn(&mut Admin<'_>, u64, usize) -> (Vec<T>, Option<u64>),
    mut visit: impl FnMut(T),
) -> Result<(), Error> {
    let mut next = Some(0);
    while let Some(cursor) = next {
        let found;
        (found, next) = super::admin(engine, |admin| step(admin, cursor, STEP_ITEMS))?;
        found.into_iter().for_each(&mut visit);
    }
    Ok(())
}

/// Converts a listing's items for the API, and keeps its cursor.
pub(super) fn map_listing<T, Item>(
    listing: Listing<T, u64>,
    describe: impl FnMut(T) -> Item,
) -> (Vec<Item>, Option<u64>) {
    (listing.items.into_iter().map(describe).collect(), listing.next)
}
