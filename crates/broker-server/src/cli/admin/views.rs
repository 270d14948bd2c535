//! The columns of each table.

use super::table::Kind::{Flag, Json, Long, Number, Rate, Seconds, Size, Text};
use super::table::{Kind, View};

type Column = (&'static str, &'static str, Kind);

const WAITING: Column = ("WAITING", "backlog.messages", Number);
const SIZE: Column = ("SIZE", "backlog.bytes", Size);
const INFLIGHT: Column = ("INFLIGHT", "backlog.inflight", Number);
const OLDEST: Column = ("OLDEST", "backlog.oldest_age_seconds", Seconds);
const GROWING: Column = ("GROWING", "backlog.growing", Flag);
const REPLAYING: Column = ("REPLAYING", "replaying", Flag);

pub(super) const BACKLOGS: View = View {
    route: "backlogs",
    plural: "backlogs",
    columns: &[
        ("KIND", "kind", Text),
        ("NAME", "name", Text),
        ("ONLINE", "online", Flag),
        WAITING,
        SIZE,
        INFLIGHT,
        OLDEST,
        GROWING,
        ("TOPIC", "topic", Text),
        ("USER", "user", Text),
    ],
};

pub(super) const WAITING_MESSAGES: View = View {
    route: "backlogs/show",
    plural: "waiting messages",
    columns: &[
        ("OFFSET", "offset", Number),
        ("TIME", "time", Text),
        ("IN FLIGHT", "in_flight", Flag),
        ("TOPIC", "topic", Text),
        ("QOS", "qos", Number),
        ("AS", "encoding", Text),
        ("PAYLOAD", "payload", Long),
    ],
};

pub(super) const MESSAGES: View = View {
    route: "messages",
    plural: "messages",
    columns: &[
        ("OFFSET", "offset", Number),
        ("TIME", "time", Text),
        ("TOPIC", "topic", Text),
        ("CLIENT ID", "client_id", Text),
        ("USER", "user", Text),
        ("QOS", "qos", Number),
        ("AS", "encoding", Text),
        ("PAYLOAD", "payload", Long),
    ],
};

pub(super) const HISTORIES: View = View {
    route: "histories",
    plural: "histories",
    columns: &[
        ("FILTERS", "filters", Json),
        ("CONFIGURED", "configured", Flag),
        ("KEEP", "keep_seconds", Seconds),
        ("MAX SIZE", "max_bytes", Size),
        ("MESSAGES", "messages", Number),
        ("SIZE", "bytes", Size),
        ("OLDEST", "oldest", Text),
        ("NEWEST", "newest", Text),
    ],
};

pub(super) const CLIENTS: View = View {
    route: "clients",
    plural: "clients",
    columns: &[
        ("CLIENT ID", "client_id", Text),
        ("USER", "user", Text),
        ("ADDRESS", "address", Text),
        ("MQTT", "protocol", Text),
        ("CONNECTED", "connected_seconds", Seconds),
        ("FILTERS", "subscriptions", Number),
        WAITING,
        INFLIGHT,
        ("UNSENT", "pending_bytes", Size),
        ("DROPPED", "dropped", Number),
    ],
};

pub(super) const SESSIONS: View = View {
    route: "sessions",
    plural: "sessions",
    columns: &[
        ("CLIENT ID", "client_id", Text),
        ("USER", "user", Text),
        ("ONLINE", "connected", Flag),
        ("AWAY", "away_seconds", Seconds),
        ("EXPIRES IN", "expires_in_seconds", Seconds),
        ("FILTERS", "subscriptions", Number),
        WAITING,
        SIZE,
        INFLIGHT,
        OLDEST,
        GROWING,
        REPLAYING,
    ],
};

pub(super) const SUBSCRIPTIONS: View = View {
    route: "subscriptions",
    plural: "subscriptions",
    columns: &[
        ("FILTER", "filter", Text),
        ("QOS", "qos", Number),
        ("REPLAY FROM", "replay_from", Text),
        ("REPLAY AT", "replay_offset", Number),
    ],
};

pub(super) const GROUPS: View = View {
    route: "groups",
    plural: "groups",
    columns: &[
        ("FILTER", "filter", Text),
        ("ONLINE", "members_connected", Number),
        WAITING,
        SIZE,
        INFLIGHT,
        OLDEST,
        GROWING,
        REPLAYING,
    ],
};

pub(super) const TOPICS: View = View {
    route: "topics",
    plural: "topics",
    columns: &[
        ("TOPIC", "topic", Text),
        ("RETAINED", "retained", Flag),
        ("PER SECOND", "messages_per_second", Rate),
        ("LAST SEEN", "last.time", Text),
        ("SAMPLED", "last.sampled", Flag),
        ("SIZE", "last.payload_bytes", Size),
        ("AS", "last.encoding", Text),
        ("PAYLOAD", "last.payload", Text),
    ],
};

pub(super) const EVENTS: View = View {
    route: "events",
    plural: "events",
    columns: &[
        ("TIME", "time", Text),
        ("EVENT", "event", Text),
        ("CLIENT ID", "client_id", Text),
        ("USER", "user", Text),
        ("ADDRESS", "address", Text),
        ("CAUSE", "cause", Text),
        ("COUNT", "count", Number),
        ("FILTER", "filter", Text),
        ("TOPIC", "topic", Text),
    ],
};

pub(super) const RETAINED: View = View {
    route: "retained",
    plural: "retained messages",
    columns: &[
        ("TOPIC", "topic", Text),
        ("QOS", "qos", Number),
        ("SIZE", "payload_bytes", Size),
        ("EXPIRES IN", "expires_in_seconds", Seconds),
        ("AS", "encoding", Text),
        ("PAYLOAD", "preview", Text),
    ],
};

pub(super) const DISPATCHERS: View = View {
    route: "dispatchers",
    plural: "dispatchers",
    columns: &[
        ("NAME", "name", Text),
        ("STATE", "state", Text),
        WAITING,
        SIZE,
        OLDEST,
        GROWING,
        ("RATE", "messages_per_second", Rate),
        ("ACKED", "acknowledged", Number),
        ("DEAD", "dead_letters", Number),
        ("FAILURES", "failures", Number),
        ("LAST FAILURE", "last_failure", Text),
    ],
};

pub(super) const DEAD_LETTERS: View = View {
    route: "dead-letters",
    plural: "dead letters",
    columns: &[
        ("ID", "id", Number),
        ("TIME", "time", Text),
        ("DISPATCHER", "dispatcher", Text),
        ("TOPIC", "message.topic.name", Text),
        ("CAUSE", "cause", Text),
        ("CONTENT", "message.content", Json),
    ],
};

pub(super) const DEAD_LETTER_QUEUES: View = View {
    route: "dead-letter-queues",
    plural: "dead-letter queues",
    columns: &[
        ("NAME", "name", Text),
        ("RUNNING", "running", Flag),
        ("WAITING", "dead_letters", Number),
    ],
};

const BUDGET: Column = ("BUDGET", "budget.bytes", Size);
const SPENT: Column = ("USED", "budget.used_bytes", Size);

pub(super) const LANES: View = View {
    route: "bridges/lanes",
    plural: "lanes",
    columns: &[
        ("BRIDGE", "bridge", Text),
        ("LANE", "name", Text),
        ("ONLINE", "connected", Flag),
        WAITING,
        SIZE,
        INFLIGHT,
        OLDEST,
        ("SENT", "messages_sent", Number),
        ("RECEIVED", "messages_received", Number),
        ("REPLACED", "messages_replaced", Number),
        ("REMOVED", "removed", Flag),
    ],
};

pub(super) const LINKS: View = View {
    route: "bridges/links",
    plural: "links",
    columns: &[
        ("BRIDGE", "bridge", Text),
        ("LINK", "name", Text),
        ("IN USE", "in_use", Flag),
        ("OUT", "bytes_sent", Size),
        ("IN", "bytes_received", Size),
        BUDGET,
        SPENT,
        ("RENEWS IN", "budget.renews_in_seconds", Seconds),
        ("LAST FAILURE", "last_failure", Text),
    ],
};

pub(super) const SITES: View = View {
    route: "sites",
    plural: "sites",
    columns: &[
        ("CLIENT ID", "client_id", Text),
        ("USER", "user", Text),
        ("ONLINE", "connected", Flag),
        ("HEARD", "last_heard_seconds_ago", Seconds),
        ("LINK", "link", Text),
        WAITING,
        SIZE,
        OLDEST,
        ("DISK ROOM", "disk.room_bytes", Size),
        BUDGET,
        SPENT,
        ("DEAD", "dead_letters", Number),
    ],
};

pub(super) const BRIDGES: View = View {
    route: "bridges",
    plural: "bridges",
    columns: &[
        ("NAME", "name", Text),
        ("STATE", "state", Text),
        ("FOR", "state_seconds", Seconds),
        WAITING,
        SIZE,
        INFLIGHT,
        OLDEST,
        ("LINK OUT", "link_bytes_sent", Size),
        ("LINK IN", "link_bytes_received", Size),
        BUDGET,
        SPENT,
        ("REPEATS", "possible_repeats", Number),
        ("RESTORES", "restores_noticed", Number),
        ("CLONES", "clones_noticed", Number),
        ("DEAD", "dead_letters", Number),
        ("LAST FAILURE", "last_failure", Text),
    ],
};
