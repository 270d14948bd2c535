//! The destination table as the catalog has it now.
//!
//! The name in the settings is only ever a parameter, and keys are only looked up here. Each name
//! that goes into a statement has come from the catalog, quoted by the server.

use std::collections::HashMap;

use tokio_postgres::Row;

use super::value::Kind;

/// One row for each column of the table `$1`. A domain counts as the type below it.
pub(super) const QUERY: &str = "
    SELECT format('%I.%I', n.nspname, c.relname), quote_ident(n.nspname), c.relname::text,
        c.relpersistence = 'p', a.attname::text, quote_ident(a.attname),
        coalesce(e.oid, b.oid), e.oid IS NOT NULL,
        a.atthasdef OR a.attidentity <> '' OR t.typdefault IS NOT NULL OR c.relkind = 'v',
        a.attgenerated <> '', has_column_privilege(c.oid, a.attnum, 'INSERT')
    FROM pg_class c
    JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    JOIN pg_type t ON t.oid = a.atttypid
    JOIN pg_type b ON b.oid = CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.oid END
    LEFT JOIN pg_type e ON b.typcategory = 'A' AND e.oid = b.typelem
    WHERE c.oid = to_regclass($1)
    ORDER BY a.attnum";

pub(super) struct Table {
    /// With its schema, and quoted.
    pub(super) name: String,
    /// Quoted.
    pub(super) schema: String,
    /// As errors spell it.
    pub(super) bare_name: String,
    /// Those that can be written.
    pub(super) columns: Vec<Column>,
    /// The index in `columns`, or why the column cannot be written.
    by_name: HashMap<String, Result<usize, &'static str>>,
}

pub(super) struct Column {
    pub(super) quoted: String,
    /// For an array, the kind of its elements.
    pub(super) kind: Kind,
    pub(super) is_array: bool,
    /// Whether leaving it out differs from writing NULL.
    pub(super) has_default: bool,
}

impl Table {
    /// `rows` are those of [`QUERY`] for the name `wanted`.
    pub(super) fn new(wanted: &str, rows: &[Row]) -> Result<Self, String> {
        let first = rows.first().ok_or_else(|| format!("the table {wanted} does not exist"))?;
        let (name, schema, bare_name): (String, _, _) = (first.get(0), first.get(1), first.get(2));
        if !first.get::<_, bool>(3) {
            return Err(format!(
                "the table {name} is unlogged, so a crash would empty it unnoticed; run ALTER TABLE \
                 {name} SET LOGGED"
            ));
        }
        let (mut columns, mut by_name) = (Vec::new(), HashMap::new());
        for row in rows {
            let index = match (row.get(9), row.get(10)) {
                (true, _) => Err("generates its column"),
                (_, false) => Err("does not grant INSERT on its column"),
                (false, true) => {
                    let (quoted, kind) = (row.get(5), Kind::of(row.get(6)));
                    let (is_array, has_default) = (row.get(7), row.get(8));
                    columns.push(Column { quoted, kind, is_array, has_default });
                    Ok(columns.len() - 1)
                }
            };
            by_name.insert(row.get(4), index);
        }
        if columns.is_empty() {
            return Err(format!("the table {name} does not grant INSERT to this user"));
        }
        Ok(Self { name, schema, bare_name, columns, by_name })
    }

    /// The index of the column called `key`, or why there is none to write.
    pub(super) fn find(&self, key: &str) -> Result<usize, &'static str> {
        self.by_name.get(key).copied().unwrap_or(Err("has no column"))
    }
}
