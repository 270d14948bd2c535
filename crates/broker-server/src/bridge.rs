//! Store-and-forward links to other brokers.
