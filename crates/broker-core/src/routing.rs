//! Matching topics to subscribers, and the tables of retained messages and wills.

mod retained;
mod router;
mod will;

pub(crate) use self::retained::{Retained, Step};
pub(crate) use self::router::backlog::QueueBacklog;
pub(crate) use self::router::{Matches, Route, RouteId, Router, Subscriber};
pub(crate) use self::will::Wills;
