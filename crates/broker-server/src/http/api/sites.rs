//! Sites: the other Holdfasts whose bridges report to this broker.

use axum::extract::{Query, State};
use broker_connectors::bridge::{self, LaneReport};
use serde::Serialize;
use utoipa::ToSchema;

use super::bridges::Budget;
use super::page::{NamePaging, Page};
use super::{Parameters, seconds};
use crate::Error;
use crate::http::reply::Reply;
use crate::http::{App, Shared};

/// A site's figures are those of its last report. Only `user` and `client_id` are not its own word.
#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct Site {
    #[serde(skip)]
    key: String,
    /// The user that its bridge logged in as.
    #[schema(required)]
    pub user: Option<String>,
    /// Its bridge's client id.
    pub client_id: String,
    pub connected: bool,
    /// When its last report came.
    #[schema(format = DateTime)]
    pub last_heard: String,
    pub last_heard_seconds_ago: f64,
    /// What it calls its bridge.
    pub bridge: String,
    /// What it calls the link that it used.
    pub link: String,
    /// Null if its store has no bounds.
    #[schema(required)]
    pub disk: Option<SiteDisk>,
    /// The one with least left, of those that apply to that link, or else of all that it has.
    #[schema(required)]
    pub budget: Option<Budget>,
    /// What waits in all its lanes.
    pub backlog: SiteBacklog,
    /// The most urgent first.
    pub lanes: Vec<SiteLane>,
    /// The dead letters that its bridge keeps, such as messages that this broker has refused.
    pub dead_letters: u64,
}

#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct SiteDisk {
    pub used_bytes: u64,
    /// How much more fits before messages are refused.
    pub room_bytes: u64,
}

#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct SiteLane {
    pub name: String,
    pub backlog: SiteBacklog,
}

#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct SiteBacklog {
    /// Messages that were unsent or unacknowledged.
    pub messages: u64,
    /// The size of those that were unsent.
    pub bytes: u64,
    /// The age that the oldest had then. Null if there was none.
    #[schema(required)]
    pub oldest_age_seconds: Option<f64>,
}

/// Sites, by client id and then by user
#[utoipa::path(
    get, path = "/api/v1/sites", operation_id = "listSites",
    params(NamePaging), responses(Page<Site>)
)]
pub(super) async fn list(
    State(App(shared)): State<App>,
    query: Parameters<NamePaging>,
) -> Reply<Page<Site>> {
    let Query(paging) = query?;
    Ok(Page::by_name(Site::all(&shared)?, |site| &site.key, paging))
}

impl Site {
    pub(in crate::http) fn all(shared: &Shared) -> Result<Vec<Self>, Error> {
        let mut sites = Vec::from_iter(shared.connectors.sites()?.into_iter().map(Self::new));
        sites.sort_by(|a, b| a.key.cmp(&b.key));
        // An empty user name is shown as none, and two rows with one name would fail a scrape.
        sites.dedup_by(|a, b| a.key == b.key);
        Ok(sites)
    }

    fn new(site: bridge::Site) -> Self {
        let report = site.report;
        let lanes = report.lanes.iter().map(|lane| SiteLane {
            name: lane.name.clone(),
            backlog: SiteBacklog::sum(std::slice::from_ref(lane)),
        });
        Self {
            key: format!("{}\t{}", site.client_id, site.user.as_deref().unwrap_or_default()),
            user: site.user,
            client_id: site.client_id,
            connected: site.is_connected,
            last_heard: humantime::format_rfc3339_seconds(site.last_heard).to_string(),
            last_heard_seconds_ago: seconds(site.last_heard.elapsed().unwrap_or_default()),
            backlog: SiteBacklog::sum(&report.lanes),
            lanes: lanes.collect(),
            dead_letters: report.dead_letters,
            bridge: report.bridge,
            link: report.link,
            disk: report.disk.map(|(used_bytes, room_bytes)| SiteDisk { used_bytes, room_bytes }),
            budget: report.budget.map(Into::into),
        }
    }
}

impl SiteBacklog {
    fn sum(lanes: &[LaneReport]) -> Self {
        Self {
            messages: lanes.iter().map(|lane| lane.messages).fold(0, u64::saturating_add),
            bytes: lanes.iter().map(|lane| lane.bytes).fold(0, u64::saturating_add),
            oldest_age_seconds: lanes.iter().filter_map(|lane| lane.oldest_age).max().map(seconds),
        }
    }
}
