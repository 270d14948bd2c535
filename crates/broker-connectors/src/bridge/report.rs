//! What a site tells the Holdfast at the other end of its bridge: backlogs, disk, budget, dead letters.

use std::future::pending;
use std::num::NonZeroU64;
use std::time::{Duration, Instant, SystemTime};

use broker_core::dispatch::REPORT_TOPIC;
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use mqtt_trunk::MAX_LANES;
use tokio::time::sleep;

use super::monitor::Monitor;
use super::passage::Passage;
use super::status::{BridgeStatus, BudgetStatus};
use super::{Budget, Period};
use crate::dispatcher::check_name;

/// How often the figures are looked at, and so the shortest time between two reports.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
/// A backlog younger than this is traffic on its way, and no reason for a report.
const NOTABLE_AGE: Duration = Duration::from_secs(5);
const COUNT_POLL: Duration = Duration::from_millis(50);
const COUNT_POLLS: u32 = 100;

/// Another Holdfast, whose bridge reports to this broker.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Site {
    /// The user that its bridge logged in as. With `client_id`, that is all that identifies it.
    pub user: Option<String>,
    /// Its bridge's client id.
    pub client_id: String,
    /// Whether its bridge is connected.
    pub is_connected: bool,
    /// When its last report came.
    pub last_heard: SystemTime,
    /// What it said then.
    pub report: Report,
}

/// A site's figures.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The name of its bridge.
    pub bridge: String,
    /// The name of the link in use.
    pub link: String,
    /// The bytes that its store takes, and how many more fit. None for a store without bounds.
    pub disk: Option<(u64, u64)>,
    /// The budget with least left, of those that apply to that link, or else of all that it has.
    pub budget: Option<BudgetStatus>,
    /// Its lanes, the most urgent first.
    pub lanes: Vec<LaneReport>,
    /// The dead letters that its bridge keeps, such as messages that this broker has refused.
    pub dead_letters: u64,
}

/// What waits in one of a site's lanes.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneReport {
    /// The lane's name.
    pub name: String,
    /// The messages that are unsent or unacknowledged.
    pub messages: u64,
    /// The size of those that are unsent.
    pub bytes: u64,
    /// The age of the oldest.
    pub oldest_age: Option<Duration>,
}

/// A report as it is sent, in JSON: arrays, since names would cost more than the figures.
type Wire = (String, String, Option<(u64, u64)>, Option<WireBudget>, Vec<WireLane>, u64);
/// The budget, whether it is monthly, the bytes used, the seconds to renewal, and whether it is spent.
type WireBudget = (NonZeroU64, u8, u64, u32, u8);
type WireLane = (String, u64, u64, Option<u32>);

impl Report {
    pub(super) fn new(status: &BridgeStatus, disk: Option<(u64, u64)>) -> Self {
        let in_use = status.links.iter().find(|link| link.is_in_use);
        let left =
            |status: &BudgetStatus| status.budget.bytes.get().saturating_sub(status.used_bytes);
        let applying = status.budget.into_iter().chain(in_use.and_then(|link| link.budget));
        let others = status.links.iter().filter_map(|link| link.budget);
        let lanes = status.lanes.iter().take(MAX_LANES).map(|lane| LaneReport {
            name: lane.name.clone(),
            messages: lane.backlog.messages + lane.backlog.in_flight,
            bytes: lane.backlog.bytes,
            oldest_age: lane.backlog.oldest_age,
        });
        Self {
            bridge: status.name.clone(),
            link: in_use.map(|link| link.name.clone()).unwrap_or_default(),
            disk,
            budget: applying.min_by_key(left).or_else(|| others.min_by_key(left)),
            lanes: lanes.collect(),
            dead_letters: status.dead_letters,
        }
    }

    fn encode(&self) -> Vec<u8> {
        let secs = |time: Duration| time.as_secs().try_into().unwrap_or(u32::MAX);
        let budget = self.budget.map(|BudgetStatus { budget, used_bytes, renews_in, is_spent }| {
            (
                budget.bytes,
                (budget.per == Period::Month).into(),
                used_bytes,
                secs(renews_in),
                is_spent.into(),
            )
        });
        let lanes = self
            .lanes
            .iter()
            .map(|lane| (lane.name.clone(), lane.messages, lane.bytes, lane.oldest_age.map(secs)));
        let wire: Wire = (
            self.bridge.clone(),
            self.link.clone(),
            self.disk,
            budget,
            lanes.collect(),
            self.dead_letters,
        );
        serde_json::to_vec(&wire).expect("it has only text and numbers")
    }

    /// None unless it is a report that a bridge could have sent.
    fn decode(bytes: &[u8]) -> Option<Self> {
        let (bridge, link, disk, budget, lanes, dead_letters): Wire =
            serde_json::from_slice(bytes).ok()?;
        let time = |secs: u32| Duration::from_secs(secs.into());
        let budget =
            budget.map(|(bytes, is_monthly, used_bytes, renews_in, is_spent)| BudgetStatus {
                budget: Budget::new(
                    bytes,
                    if is_monthly == 1 { Period::Month } else { Period::Day },
                ),
                used_bytes,
                renews_in: time(renews_in),
                is_spent: is_spent == 1,
            });
        let is_valid = |(index, (name, ..)): (usize, &WireLane)| {
            check_name(name).is_ok() && lanes[..index].iter().all(|(other, ..)| other != name)
        };
        (lanes.len() <= MAX_LANES && lanes.iter().enumerate().all(is_valid)).then_some(())?;
        let lanes = lanes.into_iter().map(|(name, messages, bytes, age)| LaneReport {
            name,
            messages,
            bytes,
            oldest_age: age.map(time),
        });
        Some(Self { bridge, link, disk, budget, lanes: lanes.collect(), dead_letters })
    }

    /// Whether the shore would be misled by `last` until the next regular report.
    fn differs_from(&self, last: &Self) -> bool {
        let is_far = |one: u64, other: u64| one.abs_diff(other) > one.max(other) / 10;
        let waiting =
            |lane: &LaneReport| lane.messages * u64::from(lane.oldest_age >= Some(NOTABLE_AGE));
        let has_moved = |(lane, old): (&LaneReport, &LaneReport)| {
            is_far(waiting(lane), waiting(old)) || (lane.messages == 0 && old.messages > 0)
        };
        let spent = |report: &Self| {
            report.budget.map(|status| {
                (status.is_spent, status.used_bytes.saturating_mul(20) / status.budget.bytes)
            })
        };
        let room = |report: &Self| report.disk.map_or(0, |(_, room_bytes)| room_bytes);
        self.lanes.len() != last.lanes.len()
            || self.lanes.iter().zip(&last.lanes).any(has_moved)
            || spent(self) != spent(last)
            || is_far(room(self), room(last))
            || is_far(self.dead_letters, last.dead_letters)
    }
}

pub(super) fn disk(engine: &Engine) -> Result<Option<(u64, u64)>, Error> {
    let storage = engine.core(|core| core.admin(Instant::now()).storage())?;
    Ok(storage.map(|storage| (storage.used_bytes, storage.room_bytes)))
}

/// Reports at the start of a passage with a trunk, when the figures change much, and at least every
/// `interval`. It never returns.
pub(super) async fn keep_sending(monitor: &Monitor, passage: &Passage, interval: Option<Duration>) {
    // The lane that is the last to be closed.
    let plans = || passage.lanes.iter().map(|rank| &monitor.lanes[*rank].plan);
    let lane = plans()
        .position(|plan| plan.lane.over_budget)
        .or(plans().position(|plan| !plan.is_removed));
    let (Some(trunk), Some(interval), Some(lane)) = (&passage.trunk, interval, lane) else {
        return pending().await;
    };
    let (engine, mut last) = (&monitor.engine, None::<(Report, Instant)>);
    loop {
        for _ in 0..COUNT_POLLS {
            if engine.core(|core| core.admin(Instant::now()).are_backlogs_current()).unwrap_or(true)
            {
                break;
            }
            sleep(COUNT_POLL).await;
        }
        let was_spent = passage.state.borrow().is_spent;
        if let (Ok(status), Ok(disk)) = (monitor.read(), disk(engine)) {
            let report = Report::new(&status, disk);
            if last
                .as_ref()
                .is_none_or(|(last, at)| at.elapsed() >= interval || report.differs_from(last))
            {
                trunk.publish_ahead(lane, REPORT_TOPIC, &report.encode());
                last = Some((report, Instant::now()));
            }
        }
        // A spent budget is reported at once, since it may be about to end the connection.
        tokio::select! {
            () = sleep(LOOK_INTERVAL.min(interval)) => {}
            () = passage.until(|state| state.is_spent && !was_spent) => {}
        }
    }
}

/// Every site that has reported, by client id and then by user.
pub(super) fn sites(engine: &Engine) -> Result<Vec<Site>, Error> {
    let sites = engine.queues(|queues| queues.sites())?.into_iter().filter_map(|site| {
        let (user, client_id, report) = (site.user, site.client_id, Report::decode(&site.report)?);
        Some(Site {
            user,
            client_id,
            is_connected: site.is_connected,
            last_heard: site.last_heard,
            report,
        })
    });
    Ok(sites.collect())
}
