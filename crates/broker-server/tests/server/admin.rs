//! The API, the metrics and the `admin` command.
