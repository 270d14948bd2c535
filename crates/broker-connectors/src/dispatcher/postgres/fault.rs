//! Tells a bad row from a fault that every row would meet.

use std::error::Error as _;
use std::iter;

use tokio_postgres::Error;
use tokio_postgres::error::{DbError, SqlState};

use crate::dispatcher::SinkError;

/// PostgreSQL's messages quote the value that they refuse, however long it is.
const MAX_CAUSE_CHARS: usize = 300;

pub(super) fn describe(error: &Error) -> String {
    let text = match error.as_db_error() {
        Some(error) => format!("{} (SQLSTATE {})", error.message(), error.code().code()),
        None => {
            let causes = iter::successors(error.source(), |&cause| cause.source());
            causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
        }
    };
    shorten(&text)
}

pub(super) fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_CAUSE_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// For an error that no row can have caused.
pub(super) fn unavailable(error: Error) -> SinkError {
    SinkError::Unavailable(format!("PostgreSQL: {}", describe(&error)))
}

/// For an error while rows are written to the table called `table`, or committed. `items` has the
/// item of each line of the `COPY`.
pub(super) fn of_rows(error: Error, table: &str, items: &[usize]) -> SinkError {
    let Some(server) = error.as_db_error() else { return unavailable(error) };
    let (line, column) = place(server, table).unzip();
    let column = column.flatten();
    let is_bad_row = match &server.code().code()[..2] {
        // The connection, a deadlock, resources, a lock, an operator, the operating system.
        "08" | "40" | "53" | "55" | "57" | "58" => false,
        // A wrong value, a constraint, a view's check, a limit such as an index entry's size, and
        // a trigger's assertion.
        "22" | "23" | "44" | "54" | "P0" => {
            *server.code() != SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED
        }
        // A type may report a wrong value under any code, and a trigger may raise any.
        _ => column.is_some() || server.routine() == Some("exec_stmt_raise"),
    };
    if !is_bad_row {
        return unavailable(error);
    }
    let column = column.map(|name| format!(" in the column {name}")).unwrap_or_default();
    let cause = format!("PostgreSQL refused the row{column}: {}", describe(&error));
    SinkError::Refused { cause, item: line.and_then(|line| items.get(line - 1)).copied() }
}

/// The line and perhaps the column of a failed `COPY`, if the server speaks English.
fn place<'a>(error: &'a DbError, table: &str) -> Option<(usize, Option<&'a str>)> {
    let (_, rest) = error.where_()?.split_once(&format!("COPY {table}, line "))?;
    let rest = rest.split(':').next()?;
    let (line, column) = rest.split_once(", column ").map_or((rest, None), |(a, b)| (a, Some(b)));
    Some((line.parse().ok().filter(|line| *line > 0)?, column))
}
