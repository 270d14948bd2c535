// The parts of the API's answers that the page uses. `api/v1/openapi.json` has the rest. No browser loads this file.

/**
 * @typedef {{ token_required: boolean, signed_in: boolean }} Access
 * @typedef {{ count: number, buckets: { le: number, count: number }[] }} Histogram
 * @typedef {{ messages: number, bytes: number, inflight: number, oldest_age_seconds: number | null, growing: boolean }} Backlog
 * @typedef {{ kind: string, name: string, user: string | null, topic: string | null, online: boolean | null, backlog: Backlog }} Reader
 * @typedef {{ messages: number, groups: number, follows_disconnect: boolean }} Loss
 * @typedef {{ name: string, running: boolean, dead_letters: number }} DeadLetterQueue
 * @typedef {{ filter: string, qos: number }} Subscription
 * @typedef {{ filter: string, members_connected: number, replaying: boolean, backlog: Backlog }} Group
 *
 * @typedef {{ node: number, leader: number | null, nodes: ClusterNode[] }} Cluster
 * @typedef {{ id: number, address: string, role: string, progress: { lag_records: number, room_bytes: number, clock_skew_ms: number | null } | null, error: string | null }} ClusterNode
 *
 * @typedef {object} Stats
 * @property {string} version
 * @property {number} uptime_seconds
 * @property {boolean} ready
 * @property {number} clients_connected
 * @property {number} clients_disconnected
 * @property {number} bytes_received
 * @property {number} bytes_sent
 * @property {number} publishes_received
 * @property {number} publishes_sent
 * @property {number} messages_dispatched
 * @property {number} posts_stored
 * @property {number} dead_letters
 * @property {number} corrupt_records
 * @property {Record<string, number>} dropped
 * @property {Record<string, number>} refused
 * @property {Backlog} backlog
 * @property {{ used_bytes: number, room_bytes: number, used_percent: number, full: boolean, oversized_backlogs: number } | null} disk
 * @property {Histogram} sync_seconds
 * @property {Histogram} acknowledgement_seconds
 *
 * @typedef {object} Client
 * @property {string} client_id
 * @property {string | null} user
 * @property {string | null} address
 * @property {string} protocol
 * @property {number} keep_alive_seconds
 * @property {number} connected_seconds
 * @property {number} subscriptions
 * @property {number} pending_bytes
 * @property {number} dropped
 * @property {Backlog} backlog
 *
 * @typedef {object} Session
 * @property {string} client_id
 * @property {string | null} user
 * @property {boolean} connected
 * @property {boolean} persistent
 * @property {number | null} away_seconds
 * @property {number | null} expires_in_seconds
 * @property {number} subscriptions
 * @property {Subscription[]} filters
 * @property {boolean} replaying
 * @property {Backlog} backlog
 *
 * @typedef {object} Retained
 * @property {number} id
 * @property {string} topic
 * @property {number} qos
 * @property {number} payload_bytes
 * @property {string} preview
 * @property {"utf-8" | "base64"} encoding
 * @property {number | null} expires_in_seconds
 *
 * @typedef {Omit<Retained, "preview"> & Pick<Message, "payload" | "properties">} WholeRetained
 *
 * @typedef {{ time: string | null, qos: number, payload: string, encoding: string, payload_bytes: number, cut: boolean, sampled: boolean }} LastMessage
 * @typedef {{ topic: string, retained: boolean, messages: number, messages_per_second: number | null, last: LastMessage | null }} TopicStatus
 * @typedef {{ name: string, path: string, topics: number, messages_per_second: number | null, has_children: boolean, topic: TopicStatus | null }} Branch
 * @typedef {{ topics: number, messages_per_second: number | null, partial: boolean }} TopicCount
 *
 * @typedef {{ time: string, direction: "in" | "out" | "note", text: string }} TraceLine
 * @typedef {{ items: TraceLine[], next: string, lost: number, restarted: boolean }} TracePage
 *
 * @typedef {{ kind: string, name: string, user?: string, topic?: string }} ReaderName
 * @typedef {{ kind: "whole" | "since" | "some_topics" | "nothing" | "ahead", since: string | null, text: string }} Coverage
 * @typedef {{ items: Message[], next: string | null, coverage: Coverage, gap: string | null }} MessagePage
 * @typedef {{ messages: number, counted_all: boolean, coverage: Coverage }} Rewound
 * @typedef {{ filters: string[], configured: boolean, keep_seconds: number | null, max_bytes: number | null, messages: number, bytes: number, oldest: string | null }} History
 *
 * @typedef {object} Message
 * @property {number} offset
 * @property {string | null} time
 * @property {string} topic
 * @property {string | null} client_id
 * @property {string | null} user
 * @property {number} qos
 * @property {boolean} retain
 * @property {{ user_properties?: [string, string][], [name: string]: unknown }} properties
 * @property {string} payload
 * @property {string | null} [encoding]
 * @property {number} payload_bytes
 *
 * @typedef {object} ClientEvent
 * @property {string} time
 * @property {string} event
 * @property {string} client_id
 * @property {string | null} user
 * @property {string | null} address
 * @property {string} [protocol]
 * @property {boolean} [session_present]
 * @property {string} [action]
 * @property {string} [topic]
 * @property {string} [filter]
 * @property {number} [qos]
 * @property {string} [reason]
 * @property {number} [count]
 *
 * @typedef {object} Dispatcher
 * @property {string} name
 * @property {boolean} running
 * @property {number} topics
 * @property {"stopped" | "rewinding" | "paused" | "down" | "retrying" | "refusing" | "delivering" | "idle"} state
 * @property {number} messages_per_second
 * @property {number} topics_failing
 * @property {string | null} last_failure_at
 * @property {number} loops_cut
 * @property {number} topics_suspended
 * @property {number} messages_suspended
 * @property {number} acknowledged
 * @property {string | null} last_failure
 * @property {number} dead_letters
 * @property {Backlog} backlog
 *
 * @typedef {object} DeadLetter
 * @property {number} id
 * @property {string} dispatcher
 * @property {string} time
 * @property {number} attempts
 * @property {string} cause
 * @property {{ topic: { name: string }, content: string, encoding?: "base64" }} message
 *
 * @typedef {object} Bridge
 * @property {string} name
 * @property {string | null} url
 * @property {string} state
 * @property {number} state_seconds
 * @property {string | null} last_failure
 * @property {Backlog} backlog
 * @property {number} messages_sent
 * @property {number} messages_received
 * @property {number} link_bytes_sent
 * @property {number} link_bytes_received
 * @property {number} dead_letters
 * @property {Lane[]} lanes
 * @property {Link[]} links
 * @property {Budget | null} budget
 *
 * @typedef {{ bytes: number, per: string, used_bytes: number, renews_in_seconds: number, spent: boolean }} Budget
 * @typedef {{ bridge: string, name: string, removed: boolean, connected: boolean, backlog: Backlog, messages_sent: number, messages_received: number, messages_replaced: number }} Lane
 * @typedef {{ name: string, url: string, in_use: boolean, lanes: string[], budget: Budget | null, max_bytes_per_second: number | null, bytes_sent: number, bytes_received: number, last_failure: string | null }} Link
 *
 * @typedef {Pick<Backlog, "messages" | "bytes" | "oldest_age_seconds">} SiteBacklog
 * @typedef {object} Site
 * @property {string} client_id
 * @property {string | null} user
 * @property {boolean} connected
 * @property {number} last_heard_seconds_ago
 * @property {string} link
 * @property {{ used_bytes: number, room_bytes: number } | null} disk
 * @property {Budget | null} budget
 * @property {SiteBacklog} backlog
 * @property {{ name: string, backlog: SiteBacklog }[]} lanes
 */

/**
 * @template Item
 * @typedef {{ items: Item[], next: string | number | null, total?: number }} Page
 */

export {};
