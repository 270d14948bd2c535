//! Counts a bridge's bytes against its budgets, and keeps the counts in the store.
//!
//! The stored count runs a little ahead of the true one. So a crash forgets no bytes, and a budget
//! costs about a thousand records a period.

use std::time::{Duration, Instant, SystemTime};

use broker_core::dispatch::Usage;
use broker_runtime::engine::Engine;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::plan::LinkPlan;
use super::status::BudgetStatus;
use super::{Bridge, Budget, Period};

const DAY_SECS: u64 = 24 * 3600;
/// In the year 9000. A later time could not be written as a date.
const LAST_SECS: u64 = 222_000_000_000;
/// The stored count is ahead by between one and two of this many parts of the budget.
const RECORDS: u64 = 1000;

pub(super) struct Ledger {
    engine: Engine,
    bridge: String,
    accounts: Mutex<Vec<Account>>,
    /// The counts of budgets that have left the settings, in case they come back in this period.
    removed: Vec<Usage>,
    /// Told when a budget becomes spent.
    pub(super) spent: Notify,
}

struct Account {
    /// The index of its link, or none for the bridge's own budget.
    link: Option<usize>,
    budget: Budget,
    usage: Usage,
    recorded_bytes: u64,
    unseen_bytes: u64,
    /// The day on which it was last checked for renewal.
    checked_day: Option<u64>,
    /// Since when the clock has been far behind the period that was recorded.
    doubted_since: Option<Instant>,
}

/// What a link's budgets still allow.
#[derive(Debug, Clone, Copy)]
pub(super) struct Allowance {
    /// The bytes until lanes stop. A margin is kept for what is in flight then.
    pub(super) bytes: u64,
    /// The bytes until the socket is closed, with that margin.
    pub(super) last_bytes: u64,
}

impl Ledger {
    pub(super) fn new(
        engine: &Engine,
        bridge: &Bridge,
        links: &[LinkPlan],
        stored: &[Usage],
    ) -> Self {
        let own = [(None, "", bridge.budget)].into_iter();
        let links = links
            .iter()
            .enumerate()
            .map(|(index, link)| (Some(index), &link.name[..], link.budget));
        let accounts = own.chain(links).filter_map(|(link, name, budget)| {
            let usage = stored.iter().find(|usage| usage.link == name).cloned();
            let usage = usage.unwrap_or_else(|| Usage { link: name.into(), ..Usage::default() });
            Some(Account {
                link,
                budget: budget?,
                recorded_bytes: usage.bytes,
                usage,
                unseen_bytes: 0,
                checked_day: None,
                doubted_since: None,
            })
        });
        let (accounts, mut removed) = (Vec::from_iter(accounts), stored.to_vec());
        removed.retain(|usage| {
            usage.period_end_secs > now_secs()
                && accounts.iter().all(|own| own.usage.link != usage.link)
        });
        let (engine, bridge) = (engine.clone(), bridge.name.clone());
        Self { engine, bridge, accounts: Mutex::new(accounts), removed, spent: Notify::new() }
    }

    /// None if `link` has no budget.
    pub(super) fn allowance(&self, link: usize) -> Option<Allowance> {
        let (mut accounts, mut least) = (self.accounts.lock(), None::<Allowance>);
        for account in accounts.iter_mut().filter(|account| account.covers(link)) {
            account.renew(now_secs());
            let (own, other) = (account.allowance(), least.unwrap_or(account.allowance()));
            let (bytes, last_bytes) =
                (own.bytes.min(other.bytes), own.last_bytes.min(other.last_bytes));
            least = Some(Allowance { bytes, last_bytes });
        }
        least
    }

    pub(super) fn is_spent(&self, link: usize) -> bool {
        self.allowance(link).is_some_and(|allowance| allowance.bytes == 0)
    }

    /// `unseen_bytes`, if given, is about how much is on its way in. It counts as spent if the broker
    /// is killed, or if the budget has no more room than that.
    pub(super) fn charge(&self, link: usize, bytes: usize, unseen_bytes: Option<u64>) {
        let (mut accounts, mut is_due) = (self.accounts.lock(), false);
        for account in accounts.iter_mut().filter(|account| account.covers(link)) {
            account.renew(now_secs());
            let (had_room, step) =
                (account.allowance().bytes > 0, account.budget.bytes.get().div_ceil(RECORDS));
            account.usage.bytes += bytes as u64;
            account.unseen_bytes = unseen_bytes.unwrap_or(account.unseen_bytes);
            if account.allowance().bytes <= account.unseen_bytes {
                account.usage.bytes += account.allowance().bytes;
            }
            if had_room && account.allowance().bytes == 0 {
                tracing::warn!(link = ?account.usage.link, bytes = account.budget.bytes, "a budget is spent");
                self.spent.notify_one();
            }
            let least_bytes = account.usage.bytes + account.unseen_bytes + step;
            if least_bytes > account.recorded_bytes {
                (account.recorded_bytes, is_due) = (least_bytes + step, true);
            }
        }
        if is_due {
            self.record(&accounts);
        }
    }

    /// Records the true counts, once the links are closed.
    pub(super) fn close(&self) {
        let mut accounts = self.accounts.lock();
        accounts.iter_mut().for_each(|account| account.recorded_bytes = account.usage.bytes);
        if !accounts.is_empty() {
            self.record(&accounts);
        }
    }

    /// The budget of a link, or with none that of the bridge.
    pub(super) fn status(&self, link: Option<usize>) -> Option<BudgetStatus> {
        let (mut accounts, now_secs) = (self.accounts.lock(), now_secs());
        let account = accounts.iter_mut().find(|account| account.link == link)?;
        account.renew(now_secs);
        Some(BudgetStatus {
            budget: account.budget,
            used_bytes: account.usage.bytes,
            renews_in: Duration::from_secs(account.usage.period_end_secs.saturating_sub(now_secs)),
            is_spent: account.allowance().bytes == 0,
        })
    }

    fn record(&self, accounts: &[Account]) {
        let usage = accounts
            .iter()
            .map(|account| Usage { bytes: account.recorded_bytes, ..account.usage.clone() });
        let usage = Vec::from_iter(usage.chain(self.removed.iter().cloned()));
        // It fails only if the broker is stopping, and the last record is then ahead anyway.
        let _ = self.engine.queues(|queues| queues.bridge(&self.bridge).set_usage(&usage));
    }
}

impl Account {
    fn covers(&self, link: usize) -> bool {
        self.link.is_none_or(|own| own == link)
    }

    fn allowance(&self) -> Allowance {
        let whole = self.budget.bytes.get();
        let margin = (whole / 200).max((whole / 20).min(2 << 10));
        let last_bytes = whole.saturating_sub(self.usage.bytes);
        Allowance { bytes: last_bytes.saturating_sub(margin), last_bytes }
    }

    /// A clock that is behind, as one that starts at 1970 is, renews nothing when it is put
    /// right. If it stays behind for a whole period, it is believed.
    fn renew(&mut self, now_secs: u64) {
        if self.checked_day.replace(now_secs / DAY_SECS) == Some(now_secs / DAY_SECS) {
            return;
        }
        let left_secs = self.usage.period_end_secs.saturating_sub(now_secs);
        let period_secs = if self.budget.per == Period::Day { DAY_SECS } else { 31 * DAY_SECS };
        let is_over = if left_secs > period_secs {
            if self.doubted_since.get_or_insert_with(Instant::now).elapsed().as_secs() < period_secs
            {
                return;
            }
            true
        } else {
            left_secs == 0
        };
        if is_over {
            (self.usage.bytes, self.recorded_bytes, self.usage.period_end_secs) = (0, 0, 0);
        }
        let end_secs = period_end(self.budget.per, now_secs).max(self.usage.period_end_secs);
        (self.usage.period_end_secs, self.doubted_since) = (end_secs, None);
    }
}

fn now_secs() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().min(LAST_SECS)
}

fn period_end(per: Period, now_secs: u64) -> u64 {
    let is_first = |secs: &u64| {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(*secs);
        humantime::format_rfc3339_seconds(time).to_string().contains("-01T")
    };
    let mut midnights = (now_secs / DAY_SECS + 1..).map(|day| day * DAY_SECS);
    midnights.find(|secs| per == Period::Day || is_first(secs)).expect("they never end")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secs(time: &str) -> u64 {
        let time = humantime::parse_rfc3339_weak(time).unwrap();
        time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs()
    }

    fn spent(per: Period, now: &str) -> Account {
        let (budget, usage) = (Budget::new(1000.try_into().unwrap(), per), Usage::default());
        let mut account = Account {
            link: None,
            budget,
            usage,
            recorded_bytes: 0,
            unseen_bytes: 0,
            checked_day: None,
            doubted_since: None,
        };
        account.renew(secs(now));
        account.usage.bytes = 1000;
        account
    }

    #[test]
    fn a_budget_renews_at_midnight_or_on_the_first() {
        for (per, began, last, first) in [
            (Period::Day, "2026-03-14 00:00:00", "2026-03-14 23:59:59", "2026-03-15 00:00:00"),
            (Period::Month, "2028-02-01 00:00:00", "2028-02-29 23:59:59", "2028-03-01 00:00:00"),
            (Period::Month, "2026-12-01 00:00:00", "2026-12-31 23:59:59", "2027-01-01 00:00:00"),
            (Period::Month, "2100-02-03 12:00:00", "2100-02-28 23:59:59", "2100-03-01 00:00:00"),
        ] {
            let mut account = spent(per, began);
            account.renew(secs(last));
            assert_eq!(account.allowance().last_bytes, 0, "{last}");
            account.renew(secs(first));
            assert_eq!(account.allowance().last_bytes, 1000, "{first}");
        }
    }

    #[test]
    fn a_clock_that_starts_behind_and_is_put_right_renews_nothing() {
        let mut account = spent(Period::Day, "2026-03-14 08:00:00");
        let right = "2026-03-14 08:05:00";
        for now in ["1970-01-01 00:00:30", right, "2026-03-13 22:00:00", right] {
            account.renew(secs(now));
            assert_eq!(account.allowance().last_bytes, 0, "{now}");
        }
    }
}
