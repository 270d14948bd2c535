//! The dashboard: static files, built into the binary, that draw what `/api/v1` answers.
//!
//! They hold no data, so they need no sign-in. Their Content-Security-Policy allows requests to
//! this port alone, and stops a script from turning a client id or topic into markup.

use axum::Router;
use axum::routing::get;
use http::header::CONTENT_TYPE;

const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    // So that no cached script outlives an upgrade of the broker.
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

/// The path and contents of each of these files.
macro_rules! embed {
    ($($name:literal),+) => {
        [$((concat!("/dashboard/", $name), include_str!(concat!("dashboard/", $name)))),+]
    };
}

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let scripts = embed!(
        "actions.mjs",
        "address.mjs",
        "api.mjs",
        "dom.mjs",
        "format.mjs",
        "health.mjs",
        "json.mjs",
        "kept.mjs",
        "main.mjs",
        "navigation.mjs",
        "pages/bridge.mjs",
        "pages/client.mjs",
        "pages/history.mjs",
        "pages/letter.mjs",
        "pages/lists.mjs",
        "pages/overview.mjs",
        "pages/publish.mjs",
        "pages/reader.mjs",
        "pages/retained.mjs",
        "pages/sites.mjs",
        "pages/topic.mjs",
        "pages/topics.mjs",
        "parts/backlog.mjs",
        "parts/cells.mjs",
        "parts/chart.mjs",
        "parts/cluster.mjs",
        "parts/details.mjs",
        "parts/dialog.mjs",
        "parts/events.mjs",
        "parts/history.mjs",
        "parts/message.mjs",
        "parts/numbers.mjs",
        "parts/pager.mjs",
        "parts/payload.mjs",
        "parts/plot.mjs",
        "parts/range.mjs",
        "parts/table.mjs",
        "parts/trace.mjs",
        "parts/tree.mjs",
        "poll.mjs",
        "readings.mjs"
    );
    let kinds: [(_, &[_]); 4] = [
        ("text/html; charset=utf-8", &[("/", include_str!("dashboard/index.html"))]),
        ("text/css; charset=utf-8", &embed!("style.css")),
        ("image/svg+xml", &embed!("icon.svg")),
        ("text/javascript; charset=utf-8", &scripts),
    ];
    let mut router = Router::new();
    for (kind, files) in kinds {
        for &(path, contents) in files {
            let file = async move || (HEADERS, [(CONTENT_TYPE, kind)], contents);
            router = router.route(path, get(file));
        }
    }
    router
}
