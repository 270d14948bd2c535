//! The subscribers of one route that are online.

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::Subscriber;
use crate::ids::ConnectionId;

/// Most filters have one subscriber, which is kept inline to save routing a cache miss.
#[derive(Debug, Default)]
pub(crate) enum Online {
    #[default]
    None,
    One(Subscriber),
    Many(Box<Many>),
}

/// Several subscribers, and an index of their connections in the same order.
#[derive(Debug, Default)]
pub(crate) struct Many {
    subscribers: Vec<Subscriber>,
    connections: IndexSet<ConnectionId, RandomState>,
}

impl Online {
    #[inline]
    pub(crate) fn as_slice(&self) -> &[Subscriber] {
        match self {
            Self::None => &[],
            Self::One(only) => std::slice::from_ref(only),
            Self::Many(many) => &many.subscribers,
        }
    }

    /// Adds a subscriber, replacing any on the same connection.
    pub(super) fn insert(&mut self, new: Subscriber) {
        match self {
            Self::Many(many) => match many.connections.insert_full(new.connection) {
                (_, true) => many.subscribers.push(new),
                (index, false) => many.subscribers[index] = new,
            },
            &mut Self::One(other) if other.connection != new.connection => {
                *self = Self::Many(Box::default());
                [other, new].into_iter().for_each(|subscriber| self.insert(subscriber));
            }
            Self::None | Self::One(_) => *self = Self::One(new),
        }
    }

    pub(super) fn remove(&mut self, connection: ConnectionId) {
        match self {
            Self::Many(many) => {
                if let Some((index, _)) = many.connections.swap_remove_full(&connection) {
                    many.subscribers.swap_remove(index);
                }
                if let [only] = many.subscribers[..] {
                    *self = Self::One(only);
                }
            }
            Self::One(only) if only.connection == connection => *self = Self::None,
            Self::None | Self::One(_) => {}
        }
    }
}
