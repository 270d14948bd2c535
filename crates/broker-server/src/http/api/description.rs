//! The OpenAPI description. Each handler's `#[utoipa::path]` and doc comment describe its
//! operation, and the doc comments of its query, body and reply describe their fields.

use utoipa::OpenApi;
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, HttpAuthScheme, HttpBuilder, SecurityScheme};
use utoipa::openapi::{Paths, Ref};

use super::{
    Route, backlogs, bridges, dead_letters, dispatchers, events, groups, histories, messages,
    publish, retained, retained_filter, schemas, sessions, sign_in, sites, stats, topics, trace,
    waiting,
};
use crate::http::access::Audience;
use crate::http::reply::Refusal;
use crate::http::{Endpoint, POST_PATHS, ingest};

/// All that does not come from the table of routes. `schemas` lists the replies and the items of
/// pages, and utoipa adds the types that they contain.
#[derive(OpenApi)]
#[openapi(
    info(
        title = "Holdfast",
        version = "1",
        description = "Posting to, watching and administering one broker. Fields and routes may be \
            added within version 1, and none is removed. A change is answered once it is on disk. \
            Client ids and topics may hold any character and be 64 KiB long, so changes name them \
            in a JSON body. A page may be short, or empty, before the end of its list: only a null \
            `next` ends it.",
    ),
    security(("token" = []), ("signIn" = []), ()),
    paths(ingest::post),
    components(
        responses(Refusal),
        schemas(
            backlogs::Reader, bridges::Bridge, schemas::Changed, dead_letters::LetterCount,
            dead_letters::Purged, dead_letters::Queue, dead_letters::Replayed,
            dispatchers::Dispatcher, dispatchers::DroppedCheckpoints, ingest::Acknowledgement,
            publish::Published, retained::WholeRetained,
            retained::Deleted, retained::Retained, schemas::Cluster, schemas::DeadLetter,
            sessions::Client, sessions::Disconnected, sessions::Dropped, groups::Group,
            histories::History, messages::MessagePage, messages::form::StoredMessage,
            retained_filter::RetainedCount, waiting::Rewound, waiting::Skipped,
            sessions::Loss, sessions::Session, sign_in::SignInStatus, stats::Stats,
            events::Event, topics::BranchPage, topics::TopicCount, topics::TopicPage,
            topics::TopicStatus, trace::TracePage,
            sites::Site,
        ),
    ),
)]
struct Base;

/// Describes posting and `routes`.
pub(in crate::http) fn describe(
    routes: impl Iterator<Item = Route<Endpoint>>,
) -> utoipa::openapi::OpenApi {
    let mut api = Base::openapi();
    let components = api.components.get_or_insert_default();
    components.add_security_schemes_from_iter(security_schemes());

    let mut alias = api.paths.paths[POST_PATHS[0]].clone();
    let post = alias.post.as_mut().expect("that path takes posts");
    post.operation_id = Some("postAsMmmq".into());
    post.summary = Some("Store and publish a message, on mmmq's later path".into());
    api.paths.paths.insert(POST_PATHS[1].into(), alias);

    for (audience, (schemas, mut paths, _)) in routes {
        if !matches!(audience, Audience::Administrators) {
            operations(&mut paths).for_each(|operation| operation.security = Some(Vec::new()));
        }
        components.schemas.extend(schemas);
        api.paths.merge(paths);
    }
    for operation in operations(&mut api.paths) {
        let refusal = Ref::from_response_name("Refusal");
        operation.responses.responses.insert("default".into(), refusal.into());
        // utoipa tags an operation with its Rust module.
        operation.tags = None;
    }
    api
}

fn operations(paths: &mut Paths) -> impl Iterator<Item = &mut Operation> {
    let items = paths.paths.values_mut();
    items.flat_map(|path| [&mut path.get, &mut path.post, &mut path.delete]).flatten()
}

fn security_schemes() -> [(&'static str, SecurityScheme); 3] {
    let http = |scheme, text: &str| {
        SecurityScheme::Http(HttpBuilder::new().scheme(scheme).description(Some(text)).build())
    };
    let token = "The contents of `admin_token_file`. While that is unset, the broker's own machine \
        needs no token and no other is answered.";
    let cookie = ApiKeyValue::with_description(
        "holdfast_8080",
        "Set by signing in. Its name ends with the port that the browser asked for.",
    );
    [
        ("token", http(HttpAuthScheme::Bearer, token)),
        ("signIn", SecurityScheme::ApiKey(ApiKey::Cookie(cookie))),
        ("user", http(HttpAuthScheme::Basic, "An MQTT user and password. The user's ACL applies.")),
    ]
}
