//! Matching topics to subscribers, and the tables of retained messages, wills and seen topics.

mod retained;
mod router;
mod seen;
mod will;

pub(crate) use self::retained::{Retained, Skip, Step, skip};
pub(crate) use self::router::backlog::QueueBacklog;
pub(crate) use self::router::{Matches, Route, RouteId, Router, Subscriber};
pub(crate) use self::seen::{MAX_PAYLOAD_BYTES, SeenTopic, SeenTopics};
pub(crate) use self::will::Wills;
