//! `docs/reference/conformance.md` says what is true: its tests exist, and it leaves out no clause.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;

/// Each section that has numbered statements, with the number of its last.
const SECTIONS: [(&str, &str); 2] = [
    (
        "MQTT",
        "1.5.3-3 2.2.2-2 2.3.1-7 3.1.0-2 3.1.2-24 3.1.3-11 3.1.4-5 3.2.0-1 3.2.2-6 3.3.1-12 \
         3.3.2-3 3.3.4-1 3.3.5-2 3.6.1-1 3.8.1-1 3.8.3-4 3.8.4-6 3.9.3-2 3.10.1-1 3.10.3-2 \
         3.10.4-6 3.12.4-1 3.14.1-1 3.14.4-3 4.1.0-2 4.3.1-1 4.3.2-2 4.3.3-2 4.4.0-1 4.5.0-2 \
         4.6.0-6 4.7.1-3 4.7.2-1 4.7.3-4 4.8.0-2 6.0.0-4 7.0.0-2 7.1.1-1 7.1.2-1",
    ),
    (
        "MQTT5",
        "1.5.4-3 1.5.5-1 1.5.7-1 2.1.3-1 2.2.1-6 2.2.2-1 3.1.0-2 3.1.2-30 3.1.3-12 3.1.4-6 \
         3.2.0-2 3.2.2-22 3.3.1-13 3.3.2-20 3.3.4-10 3.4.2-3 3.5.2-3 3.6.1-1 3.6.2-3 3.7.2-3 \
         3.8.1-1 3.8.3-5 3.8.4-8 3.9.2-2 3.9.3-2 3.10.1-1 3.10.3-2 3.10.4-6 3.11.2-2 3.11.3-2 \
         3.12.4-1 3.14.0-1 3.14.1-1 3.14.2-4 3.14.4-3 3.15.1-1 3.15.2-3 4.1.0-2 4.2.0-1 4.3.1-1 \
         4.3.2-5 4.3.3-13 4.4.0-2 4.5.0-2 4.6.0-6 4.7.0-1 4.7.1-2 4.7.2-1 4.7.3-4 4.8.2-6 4.9.0-3 \
         4.12.0-7 4.12.1-2 4.13.1-1 4.13.2-1 6.0.0-4",
    ),
];

/// A number that the standard passes over.
const UNUSED: &str = "MQTT5-2.2.1-1";

fn crate_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn page() -> String {
    fs::read_to_string(crate_root().join("../../docs/reference/conformance.md")).unwrap()
}

/// Each row of the page that has clauses, as those clauses and its last cell.
fn rows(page: &str) -> impl Iterator<Item = (BTreeSet<String>, &str)> {
    let rows = page.lines().filter_map(|line| line.split('|').map(str::trim).collect_tuple());
    let rows = rows.map(|(_, v3, v5, last, _)| {
        (clauses("MQTT", v3).chain(clauses("MQTT5", v5)).collect::<BTreeSet<_>>(), last)
    });
    rows.filter(|(clauses, _)| !clauses.is_empty())
}

/// The clauses in a cell such as `3.1.2-4, -5, 4.1.0-1`.
fn clauses(standard: &str, cell: &str) -> impl Iterator<Item = String> {
    let mut section = "";
    cell.split(", ").filter_map(move |clause| {
        let (own, number) = clause.split_once('-')?;
        section = if own.is_empty() { section } else { own };
        Some(format!("{standard}-{section}-{}", number.parse::<u8>().ok()?))
    })
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// Every test under `folder`, with the clauses that its comment cites.
fn tests_in(folder: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let mut tests = BTreeMap::new();
    for source in rust_files(folder).iter().map(|path| fs::read_to_string(path).unwrap()) {
        for item in source.split("\n\n").filter(|item| item.contains("test]\n")) {
            let Some((above, signature)) = item.split_once("fn ") else { continue };
            let cited = above.split(['[', ']']).filter(|part| part.starts_with("MQTT"));
            let name = signature.split('(').next().unwrap();
            tests.insert(name.into(), cited.map(String::from).collect());
        }
    }
    tests
}

#[test]
fn every_test_that_the_page_names_exists() {
    let (page, tests) = (page(), tests_in(&crate_root().join("..")));
    // Settings have names of the same form, and of three words at most.
    let is_test_name = |code: &&str| {
        code.split('_').count() > 3 && code.chars().all(|c| c == '_' || c.is_ascii_alphanumeric())
    };
    let named = page.split('`').skip(1).step_by(2).filter(is_test_name);
    // Those of the outside suites begin so.
    let named = named.filter(|name| !name.starts_with("test_")).collect_vec();
    assert!(named.len() > 100, "the page names only {} tests", named.len());
    let missing = named.into_iter().filter(|name| !tests.contains_key(*name)).collect_vec();
    assert!(missing.is_empty(), "no such tests: {missing:?}");
}

#[test]
fn the_page_gives_each_test_here_the_clauses_that_it_cites() {
    let page = page();
    let listed: BTreeMap<_, _> =
        rows(&page).map(|(found, last)| (last.trim_matches('`'), found)).collect();
    for (name, cited) in tests_in(&crate_root().join("tests/protocol")) {
        assert_eq!(listed.get(&*name).cloned().unwrap_or_default(), cited, "{name}");
    }
}

#[test]
fn the_page_has_a_row_for_every_clause() {
    let mut all = BTreeSet::new();
    for (standard, sections) in SECTIONS {
        for (section, last) in sections.split_whitespace().filter_map(|last| last.split_once('-')) {
            all.extend(
                (1..=last.parse().unwrap()).map(|n: u8| format!("{standard}-{section}-{n}")),
            );
        }
    }
    all.remove(UNUSED);
    let listed = rows(&page()).flat_map(|(clauses, _)| clauses).collect();
    let differences = all.symmetric_difference(&listed).collect_vec();
    assert!(differences.is_empty(), "missing from the page, or no clause: {differences:?}");
}
