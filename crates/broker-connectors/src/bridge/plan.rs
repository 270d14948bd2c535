//! Validates a bridge's settings, and derives those of each lane and each link.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use broker_core::access::Scope;
use broker_core::dispatch::{DEFAULT_LANE, Intake, lane_id};
use mqtt_client::{Backoff, BrokerUrl, Options};
use mqtt_codec::{FilterBuf, QoS, Topic, Version};

use super::mapping::{Mapping, covers, overlap};
use super::secrets::{check_text, without_query};
use super::{Bridge, BridgeProtocol, Budget, Lane, Link};
use crate::dispatcher::check_name;

const FIRST_RETRY: Duration = Duration::from_millis(500);
/// A trunk has room for these, the default lane, and some that have been removed and still drain.
const MAX_LANES: usize = 12;
const MAX_LINKS: usize = 8;

/// One lane's validated settings.
pub(super) struct Plan {
    /// The bridge's settings, with the lane's filters, prefixes and QoS.
    pub(super) bridge: Bridge,
    pub(super) lane: Lane,
    /// The name of the lane's stored state.
    pub(super) key: String,
    /// Its place in the order of urgency.
    pub(super) rank: usize,
    /// Whether it has left the settings, and runs only until it has drained.
    pub(super) is_removed: bool,
    pub(super) mapping: Mapping,
    /// The mapping of every lane, by rank.
    pub(super) mappings: Arc<[Mapping]>,
    /// The remote filters of more urgent lanes that overlap this one's.
    pub(super) urgent_inbound: Vec<FilterBuf>,
    /// The URL of each link, without secrets.
    pub(super) urls: Vec<String>,
}

/// One link's validated settings.
pub(super) struct LinkPlan {
    pub(super) name: String,
    pub(super) options: Options,
    /// The ranks of the lanes that it carries.
    pub(super) lanes: Vec<usize>,
    pub(super) budget: Option<Budget>,
    pub(super) max_bytes_per_second: Option<NonZeroU32>,
}

impl Plan {
    pub(super) fn backoff(&self) -> Backoff {
        self.bridge.backoff()
    }

    /// Whether the lane checks its remote session for restores. That costs bytes on each
    /// connection, so named lanes do it only where exactly-once depends on it.
    pub(super) fn wants_markers(&self) -> bool {
        self.lane.name == DEFAULT_LANE || (self.bridge.qos == QoS::ExactlyOnce && !self.is_guest())
    }

    /// The rank of a lane whose session would get a message on this remote topic.
    pub(super) fn taker_of(&self, topic: Topic<'_>) -> Option<usize> {
        let first = self.mappings.iter().position(|mapping| mapping.to_local(topic).is_some())?;
        Some(if self.bridge.one_session { self.rank } else { first })
    }

    /// Whether the lane has no session of its own at the remote broker.
    pub(super) fn is_guest(&self) -> bool {
        self.bridge.one_session && self.lane.name != DEFAULT_LANE
    }

    pub(super) fn intake(&self) -> Intake {
        let urgent = self.mappings[..self.rank].iter().flat_map(|other| &other.local_filters);
        let scopes = self.mapping.local_filters.iter().map(|filter| {
            let except = urgent.clone().filter(|other| overlap(filter, other));
            Scope::new(filter.clone(), BTreeSet::from_iter(except).into_iter().cloned().collect())
        });
        Intake {
            name: self.key.clone(),
            scopes: scopes.collect(),
            // A lane at QoS 0 keeps its messages too, until the answer to a ping confirms them.
            qos: self.bridge.qos.max(QoS::AtLeastOnce),
            latest_only: self.lane.latest_only.then(|| self.lane.min_interval.unwrap_or_default()),
            has_siblings: self.mappings.len() > 1,
        }
    }
}

impl Bridge {
    /// Checks that the bridge could start. The error never quotes a secret.
    pub fn check(&self) -> Result<(), String> {
        let (_, links) = self.plan(&[])?;
        links.iter().try_for_each(|link| self.read_secrets(&link.options.url).map(drop))
    }

    /// What is allowed but is probably a mistake: each filter of a lane that an earlier lane covers.
    pub fn warnings(&self) -> Vec<String> {
        let mapped =
            |lane: &Lane| Some((lane.name.clone(), Mapping::new(&self.for_lane(lane)).ok()?));
        let (lanes, mut warnings) =
            (Vec::from_iter(self.lanes.iter().filter_map(mapped)), Vec::new());
        for (key, is_out) in [("out", true), ("in", false)] {
            let filters = Vec::from_iter(lanes.iter().flat_map(|(name, mapping)| {
                let own = if is_out { &mapping.local_filters } else { &mapping.remote_filters };
                own.iter().map(move |filter| (name, filter))
            }));
            for (name, filter) in &filters {
                let mut earlier = filters.iter().take_while(|(other, _)| other != name);
                if let Some((other, _)) = earlier.find(|(_, wide)| covers(wide, filter)) {
                    warnings.push(format!(
                        "bridge {:?}: the lane {name:?} gets nothing for its {key} filter {:?}, since \
                         the earlier lane {other:?} takes it all; put the narrower lane first",
                        self.name,
                        filter.as_str(),
                    ));
                }
            }
        }
        warnings
    }

    pub(super) fn backoff(&self) -> Backoff {
        Backoff::new(FIRST_RETRY, self.max_retry_delay)
    }

    /// Validates the settings without reading any file. Secrets are read when the bridge connects.
    ///
    /// The lanes are in order: those of the settings, the `removed` ones, and the default one.
    pub(super) fn plan(&self, removed: &[Lane]) -> Result<(Vec<Plan>, Vec<LinkPlan>), String> {
        check_name(&self.name)?;
        if self.timeout.is_zero() || self.max_retry_delay.is_zero() {
            return Err("timeout and max_retry_delay must be above zero".into());
        }
        if let Some(id) = &self.client_id {
            check_text("client_id", id)?;
        }
        self.check_lanes()?;
        let (outbound, inbound) = (self.outbound.clone(), self.inbound.clone());
        let default = Lane { outbound, inbound, ..Lane::new(DEFAULT_LANE) };
        let lanes = Vec::from_iter(self.lanes.iter().chain(removed).chain([&default]));
        let links = self.plan_links(&lanes)?;
        let bridges = Vec::from_iter(lanes.iter().map(|lane| self.for_lane(lane)));
        let mut mappings = bridges.iter().map(Mapping::new).collect::<Result<Vec<_>, _>>()?;
        if self.one_session {
            if self
                .lanes
                .iter()
                .filter_map(|lane| lane.qos)
                .chain([self.qos])
                .any(|qos| qos == QoS::ExactlyOnce)
            {
                return Err(
                    "one_session gives messages new packet ids, so qos must be 0 or 1".into()
                );
            }
            // Each lane still renames its own topics, but the last subscribes for all.
            let all =
                mappings.iter_mut().flat_map(|mapping| std::mem::take(&mut mapping.remote_filters));
            let all = Vec::from_iter(BTreeSet::from_iter(all));
            mappings[lanes.len() - 1].remote_filters = all;
        }
        let mappings: Arc<[_]> = mappings.into();
        let plans = lanes.iter().zip(bridges).enumerate().map(|(rank, (&lane, bridge))| {
            let mapping = mappings[rank].clone();
            let urgent = mappings[..rank].iter().flat_map(|other| &other.remote_filters);
            let urgent =
                urgent.filter(|other| mapping.remote_filters.iter().any(|own| overlap(own, other)));
            Plan {
                key: lane_id(&self.name, &lane.name),
                is_removed: removed.contains(lane),
                urgent_inbound: urgent.cloned().collect(),
                urls: links.iter().map(|link| without_query(&link.options.url)).collect(),
                mappings: mappings.clone(),
                lane: lane.clone(),
                bridge,
                rank,
                mapping,
            }
        });
        Ok((plans.collect(), links))
    }

    fn for_lane(&self, lane: &Lane) -> Self {
        let Lane { outbound, inbound, local_prefix, remote_prefix, qos, .. } = lane.clone();
        Self {
            outbound,
            inbound,
            local_prefix: local_prefix.unwrap_or_else(|| self.local_prefix.clone()),
            remote_prefix: remote_prefix.unwrap_or_else(|| self.remote_prefix.clone()),
            qos: qos.unwrap_or(self.qos),
            ..self.clone()
        }
    }

    fn check_lanes(&self) -> Result<(), String> {
        const NO_FILTERS: &str = "it needs filters in out or in; \"#\" takes every topic";
        if self.lanes.len() > MAX_LANES {
            return Err(format!("it has {} lanes, and may have {MAX_LANES}", self.lanes.len()));
        }
        if self.lanes.is_empty() && self.outbound.is_empty() && self.inbound.is_empty() {
            return Err(NO_FILTERS.into());
        }
        for (index, lane) in self.lanes.iter().enumerate() {
            let fault = match check_name(&lane.name) {
                Err(cause) => cause,
                _ if lane.name == DEFAULT_LANE => {
                    "that name is taken by the bridge's own out and in; choose another".into()
                }
                _ if self.lanes[..index].iter().any(|other| other.name == lane.name) => {
                    "there is another of that name".into()
                }
                _ if lane.outbound.is_empty() && lane.inbound.is_empty() => NO_FILTERS.into(),
                _ if lane.latest_only && lane.outbound.is_empty() => {
                    "latest_only applies to what goes out, and it has no out".into()
                }
                _ if lane.min_interval.is_some() && !lane.latest_only => {
                    "min_interval drops the messages between, so it needs latest_only = true".into()
                }
                _ => match Mapping::new(&self.for_lane(lane)) {
                    Err(cause) => cause,
                    Ok(_) => continue,
                },
            };
            return Err(format!("lane {:?}: {fault}", lane.name));
        }
        Ok(())
    }

    fn plan_links(&self, lanes: &[&Lane]) -> Result<Vec<LinkPlan>, String> {
        let links = match (&self.url[..], &self.links[..]) {
            ("", []) => return Err("it needs a url, or [[bridge.link]] tables".into()),
            ("", links) if links.len() <= MAX_LINKS => links,
            ("", links) => {
                return Err(format!("it has {} links, and may have {MAX_LINKS}", links.len()));
            }
            (url, []) => &[Link::new(url)][..],
            _ => return Err("it has both a url and links; give the url a link of its own".into()),
        };
        let configured = || self.lanes.iter().map(|lane| &lane.name[..]).chain([DEFAULT_LANE]);
        let lists = |link: &Link, name: &str| {
            link.lanes.as_ref().is_none_or(|names| names.iter().any(|listed| listed == name))
        };
        // A lane that has been removed goes where the default one does. If that has no filters and
        // no link lists it, any link takes what is left in it.
        let carries = |link: &Link, lane: &Lane| {
            let name = configured().find(|name| *name == lane.name).unwrap_or(DEFAULT_LANE);
            lists(link, name) || !links.iter().any(|link| lists(link, name))
        };
        let mut plans = Vec::<LinkPlan>::new();
        for link in links {
            let url = link.url.parse::<BrokerUrl>().map_err(|cause| cause.to_string())?;
            link.name.as_deref().map(check_name).transpose()?;
            let name = link.name.clone().unwrap_or_else(|| without_query(&url));
            let unknown =
                link.lanes.iter().flatten().find(|lane| configured().all(|name| name != *lane));
            if let Some(lane) = unknown {
                return Err(format!("link {name:?} lists the lane {lane:?}, which does not exist"));
            }
            if link.lanes.as_ref().is_some_and(Vec::is_empty) {
                return Err(format!("link {name:?} lists no lanes; leave lanes out to carry all"));
            }
            if plans.iter().any(|other| other.name == name) {
                return Err(format!("two links are called {name:?}; give each its own name"));
            }
            let rates = [link.max_bytes_per_second, self.max_bytes_per_second];
            plans.push(LinkPlan {
                name,
                options: self.options(url)?,
                lanes: (0..lanes.len()).filter(|rank| carries(link, lanes[*rank])).collect(),
                budget: link.budget,
                max_bytes_per_second: rates.into_iter().flatten().min(),
            });
        }
        let has_filters = |lane: &&&Lane| !(lane.outbound.is_empty() && lane.inbound.is_empty());
        let is_stranded = |lane: &&&Lane| !links.iter().any(|link| lists(link, &lane.name));
        if let Some(lane) = lanes.iter().filter(has_filters).find(is_stranded) {
            return Err(format!(
                "no link carries the lane {:?}, so it would never drain",
                lane.name
            ));
        }
        self.check_tls(&plans).map(|()| plans)
    }

    fn check_tls(&self, links: &[LinkPlan]) -> Result<(), String> {
        let has_tls = links.iter().any(|link| link.options.url.is_tls());
        match &self.alpn {
            _ if self.cert.is_some() != self.key.is_some() => Err("cert and key go together"),
            _ if !has_tls && (self.ca.is_some() || self.cert.is_some()) => {
                Err("ca, cert and key need a tls:// or wss:// URL")
            }
            Some(_) if !has_tls => Err("alpn needs a tls:// or wss:// URL"),
            Some(name) if !(1..=255).contains(&name.len()) => Err("alpn must be 1 to 255 bytes"),
            _ => Ok(()),
        }
        .map_err(Into::into)
    }

    fn options(&self, url: BrokerUrl) -> Result<Options, String> {
        let mut options = Options::new(url, "");
        (options.version, options.bridge) = match self.protocol {
            BridgeProtocol::Auto => (None, true),
            BridgeProtocol::V5 => (Some(Version::V5), false),
            BridgeProtocol::V3_1_1 => (Some(Version::V3_1_1), true),
            BridgeProtocol::V3_1_1Plain => (Some(Version::V3_1_1), false),
        };
        (options.clean_start, options.compress) = (false, self.compress);
        let keep_alive = u16::try_from(self.keep_alive.as_secs()).ok().filter(|secs| *secs > 0);
        options.keep_alive_secs = keep_alive.ok_or("keep_alive must be from 1s to 18h")?;
        (options.patience, options.probe_after) = (self.timeout, Some(self.timeout / 4));
        options.slowest_bytes_per_sec = self.min_bytes_per_second;
        Ok(options)
    }
}
