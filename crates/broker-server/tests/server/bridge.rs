//! Bridges between real brokers, over a link that is cut and stalled.
