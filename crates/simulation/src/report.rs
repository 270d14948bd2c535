//! The result of a run: what it exercised, its trace, and its first violation.

use std::fmt::{self, Write};
use std::ops::AddAssign;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Adds a line to a report's trace. The arguments are formatted only when tracing.
macro_rules! note {
    ($report:expr, $($text:tt)+) => { $report.note(format_args!($($text)+)) };
}
pub(crate) use note;

macro_rules! counts {
    ($($name:ident $label:literal,)+) => {
        #[derive(Debug, Clone, Copy)]
        pub(crate) enum Count { $($name,)+ }

        const LABELS: &[&str] = &[$($label,)+];
    };
}

counts! {
    PowerCuts "crashes: power cuts",
    Kills "crashes: kills, with the page cache kept",
    CleanStops "clean stops",
    FailedOperations "file operations that failed",
    StruckCommits "faults in a commit",
    StruckRotations "faults in a rotation",
    StruckSnapshots "faults in recording a snapshot or freeing files",
    StruckCompactions "faults in a compaction",
    StruckUpkeep "faults in claiming the reserve",
    StruckReads "faults in a read",
    StruckRecoveries "faults in a recovery",
    StruckStops "faults in a clean stop",
    UncommittedCrashes "crashes with a batch taken and not reported",
    UnsyncedPowerCuts "power cuts within a sync interval",
    UnsyncedKills "kills within a sync interval, after its answers were read",
    RuleChanges "changes of the access rules",
    ClockSteps "steps of the wall clock",
    WrongStarts "starts with a clock that is years off",
    Commits "commits",
    Reclaims "snapshots reclaimed",
    Fetches "reads of a backlog",
    Connections "connections accepted",
    Resumptions "sessions resumed",
    Takeovers "connections opened while the broker had the last",
    Expiries "sessions expired",
    Cuts "links cut",
    BlockedWrites "writes to a full socket",
    SubscriptionChanges "subscription changes acknowledged",
    Acknowledged "messages acknowledged",
    Refused "messages refused for lack of space",
    Resent "messages sent again by their publisher",
    Deliveries "deliveries",
    ExactlyOnceDeliveries "deliveries at QoS 2",
    Releases "PUBRELs received",
    DowngradedDeliveries "deliveries at QoS 0 of what was published at QoS 2",
    RepeatedDeliveries "deliveries repeated at QoS 1",
    RetainedDeliveries "deliveries of retained messages",
    GroupDeliveries "deliveries through a group",
    RaisedDeliveries "deliveries to a bridge above the QoS published",
    LateAcks "PUBACKs kept for the next connection",
    OwedDeliveries "checked: messages owed to a session",
    OwedInOrder "checked: messages owed before a later one",
    OwedRetained "checked: retained messages owed to a subscription",
    OwedToGroups "checked: messages owed to a group",
    OwedToDispatchers "checked: messages owed to a dispatcher",
    OwedToBridges "checked: messages at QoS 0 owed to a bridge",
    CutMessages "checked: messages cut from a backlog, and counted",
    OwedWills "checked: wills owed to a session",
    WillsOfLeavers "checked: wills withdrawn by DISCONNECT",
    WillsOfReturners "checked: wills withdrawn by a return in time",
    Posts "posts acknowledged",
    Dispatches "dispatches",
    DeadLetters "dead letters",
    ReplayedDeliveries "deliveries from a history",
    SessionRewinds "rewinds of a session",
    GroupRewinds "rewinds of a group",
    DispatcherRewinds "rewinds of a dispatcher",
    Skips "messages skipped",
    OwedToQueries "checked: messages owed to a query",
    GivenUp "checked: messages given up, as a query's coverage says",
    OwedToReplays "checked: messages owed to a replay",
    OwedToNewDispatchers "checked: messages owed to a dispatcher that starts in a history",
    OwedToRewoundSessions "checked: messages owed to a rewound session",
    OwedToRewoundGroups "checked: messages owed to a rewound group",
    OwedToRewoundDispatchers "checked: messages owed to a rewound dispatcher",
    OwedLetters "checked: dead letters of skipped messages",
    Overflows "checked: histories that overflowed their store, with nothing refused",
    WearWithRoom "checked: bytes written for a trickle, in a store with room",
    WearWhenFilling "checked: bytes written for a trickle, from 80% full",
    WearWhenFull "checked: bytes written for a trickle, in a full store",
    SettledLogs "checked: logs that settled within their bound",
}

/// How often each thing that a run is meant to exercise happened.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Counts([u64; LABELS.len()]);

impl Counts {
    /// Power cuts and kills.
    pub fn crashes(&self) -> u64 {
        self.get(Count::PowerCuts) + self.get(Count::Kills)
    }

    pub(crate) fn get(&self, count: Count) -> u64 {
        self.0[count as usize]
    }

    /// Each count, with what it counts.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        LABELS.iter().copied().zip(self.0)
    }
}

impl Default for Counts {
    fn default() -> Self {
        Self([0; _])
    }
}

impl AddAssign<&Self> for Counts {
    fn add_assign(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|(label, count)| writeln!(f, "{count:>12}  {label}"))
    }
}

/// The outcome of one seed.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Report {
    counts: Counts,
    trace: Option<String>,
    violation: Option<String>,
    /// The true simulated time, which the broker's clocks need not agree with.
    pub(crate) now_ms: u64,
}

impl Report {
    /// What the run exercised.
    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    /// The first guarantee that the broker broke.
    pub fn violation(&self) -> Option<&str> {
        self.violation.as_deref()
    }

    /// A line for each event up to the violation, if the run was traced.
    pub fn trace(&self) -> &str {
        self.trace.as_deref().unwrap_or_default()
    }

    pub(crate) fn tracing() -> Self {
        Self { trace: Some(String::new()), ..Self::default() }
    }

    /// The true time, as the broker's monotonic clock shows it.
    pub(crate) fn now(&self) -> Instant {
        // Only differences from the origin matter, so its value cannot make two runs differ.
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        *ORIGIN + Duration::from_millis(self.now_ms)
    }

    pub(crate) fn count(&mut self, count: Count) {
        self.counts.0[count as usize] += 1;
    }

    pub(crate) fn note(&mut self, line: fmt::Arguments<'_>) {
        if let (Some(trace), None) = (&mut self.trace, &self.violation) {
            let (secs, millis) = (self.now_ms / 1000, self.now_ms % 1000);
            writeln!(trace, "{secs:>4}.{millis:03} {line}").expect("a string takes any text");
        }
    }

    pub(crate) fn fail(&mut self, violation: String) {
        note!(self, "VIOLATION: {violation}");
        self.violation.get_or_insert(violation);
    }
}
