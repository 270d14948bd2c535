//! The metrics of bridges, with their lanes, links and budgets, and of the sites that report here.

use std::fmt;

use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::{BACKLOG, Exposition, Labels, Metric, label};
use crate::http::api::{Bridge, Budget, Lane, Link, Site, SiteBacklog, SiteDisk};

#[rustfmt::skip]
const BRIDGE: &[Metric<Bridge>] = &[
    ("connected", Gauge, "Whether it has its link", |bridge| bridge.connected.into()),
    ("connections", Counter, "Times that it has connected", |bridge| bridge.connections),
    ("messages_sent", Counter, "Messages sent to the remote broker", |bridge| bridge.messages_sent),
    ("messages_received", Counter, "Messages from the remote broker", |bridge| bridge.messages_received),
    ("messages_dropped", Counter, "Messages given up", |bridge| bridge.messages_dropped),
    ("possible_repeats", Counter, "Messages that may have crossed twice", |bridge| bridge.possible_repeats),
    ("restores_noticed", Counter, "Times that its remote session was lost or changed", |bridge| bridge.restores_noticed),
    ("clones_noticed", Counter, "Times that another bridge had used its remote session", |bridge| bridge.clones_noticed),
    ("link_sent_bytes", Counter, "Bytes written to the link", |bridge| bridge.link_bytes_sent),
    ("link_received_bytes", Counter, "Bytes read from the link", |bridge| bridge.link_bytes_received),
    ("dead_letters", Gauge, "Its dead letters", |bridge| bridge.dead_letters),
];

#[rustfmt::skip]
const LANE: &[Metric<Lane>] = &[
    ("connected", Gauge, "Whether the lane has a connection", |lane| lane.connected.into()),
    ("messages_sent", Counter, "Messages that the lane has sent", |lane| lane.messages_sent),
    ("messages_received", Counter, "Messages that the lane has brought in", |lane| lane.messages_received),
    ("messages_replaced", Counter, "Messages that a newer one replaced", |lane| lane.messages_replaced),
];

#[rustfmt::skip]
const LINK: &[Metric<Link>] = &[
    ("in_use", Gauge, "Whether its bridge is connected over it", |link| link.in_use.into()),
    ("sent_bytes", Counter, "Bytes written to this link", |link| link.bytes_sent),
    ("received_bytes", Counter, "Bytes read from this link", |link| link.bytes_received),
];

#[rustfmt::skip]
const BUDGET: &[Metric<Budget>] = &[
    ("budget_bytes", Gauge, "The bytes that may cross in a period", |budget| budget.bytes),
    ("budget_used_bytes", Gauge, "The bytes that have crossed in this period", |budget| budget.used_bytes),
    ("budget_spent", Gauge, "Whether only the lanes with over_budget flow", |budget| budget.spent.into()),
];

#[rustfmt::skip]
const SITE: &[Metric<Site>] = &[
    ("connected", Gauge, "Whether its bridge is connected", |site| site.connected.into()),
    ("last_heard_age_seconds", Gauge, "The time since its last report", |site| site.last_heard_seconds_ago as u64),
];

#[rustfmt::skip]
const SITE_DISK: &[Metric<SiteDisk>] = &[
    ("disk_used_bytes", Gauge, "What its store takes", |disk| disk.used_bytes),
    ("disk_room_bytes", Gauge, "What fits there before messages are refused", |disk| disk.room_bytes),
];

#[rustfmt::skip]
const SITE_BACKLOG: &[Metric<SiteBacklog>] = &[
    ("backlog_messages", Gauge, "Messages that wait there", |backlog| backlog.messages),
    ("backlog_bytes", Gauge, "The size of the messages that wait there", |backlog| backlog.bytes),
    ("backlog_oldest_age_seconds", Gauge, "The age of the oldest, at its last report", |backlog| {
        backlog.oldest_age_seconds.unwrap_or_default() as u64
    }),
];

impl Exposition<'_> {
    pub(super) fn bridges(&mut self, bridges: &[Bridge]) -> fmt::Result {
        self.named("bridge", BRIDGE, bridges, |bridge| (&bridge.name, &bridge.backlog))?;
        let labels =
            |bridge: &str, key, name: &str| vec![("bridge", label(bridge)), (key, label(name))];
        let lanes = bridges.iter().flat_map(|bridge| &bridge.lanes);
        let lanes = lanes.map(|lane| (labels(&lane.bridge, "lane", &lane.name), lane));
        self.table("lane_", LANE, lanes.clone())?;
        self.table("lane_", BACKLOG, lanes.map(|(labels, lane)| (labels, &lane.backlog)))?;
        let links = bridges.iter().flat_map(|bridge| &bridge.links);
        let links = links.map(|link| (labels(&link.bridge, "link", &link.name), link));
        self.table("link_", LINK, links.clone())?;
        self.table(
            "link_",
            BUDGET,
            links.filter_map(|(labels, link)| Some((labels, link.budget.as_ref()?))),
        )?;
        let own = bridges.iter().filter_map(|bridge| {
            Some((vec![("bridge", label(&bridge.name))], bridge.budget.as_ref()?))
        });
        self.table("bridge_", BUDGET, own)
    }

    pub(super) fn sites(&mut self, sites: &[Site]) -> fmt::Result {
        let labels = |site: &Site| -> Labels {
            let user = site.user.as_deref().map(|user| ("user", label(user)));
            [("client_id", label(&site.client_id))].into_iter().chain(user).collect()
        };
        let rows = sites.iter().map(|site| (labels(site), site));
        self.table("site_", SITE, rows.clone())?;
        self.table(
            "site_",
            SITE_DISK,
            rows.clone().filter_map(|(labels, site)| Some((labels, site.disk.as_ref()?))),
        )?;
        self.table(
            "site_",
            BUDGET,
            rows.clone().filter_map(|(labels, site)| Some((labels, site.budget.as_ref()?))),
        )?;
        let lanes = rows.flat_map(|(labels, site)| {
            site.lanes.iter().map(move |lane| {
                ([&labels[..], &[("lane", label(&lane.name))]].concat(), &lane.backlog)
            })
        });
        self.table("site_", SITE_BACKLOG, lanes)
    }
}
