//! `cargo xtask check-layers`: fails if the top-level modules of a broker crate form a circle.
//!
//! It reads tokens, so comments, doc links and strings do not count, and macro calls do. One module
//! uses another if it has a path from the crate's root to that module, or to a name that `lib.rs`
//! imports from it.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::workspace;

const CRATES: [&str; 5] =
    ["broker-core", "broker-cluster", "broker-runtime", "broker-connectors", "broker-server"];

/// For each top-level module: the modules that it uses, each with one file that does so.
type Graph = BTreeMap<String, BTreeMap<String, PathBuf>>;

pub(crate) fn run() -> Result<()> {
    let mut failures = 0;
    for name in CRATES {
        match check(&workspace::source("../crates").join(name).join("src")) {
            Ok(()) => println!("{name}: no circle"),
            Err(cause) => {
                println!("{name}: {cause:#}");
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} crates are not in layers", CRATES.len());
    Ok(())
}

/// Fails with the shortest circle among the modules in the folder `src`.
fn check(src: &Path) -> Result<()> {
    let graph = read_graph(src)?;
    let circles = graph.keys().filter_map(|module| circle_through(&graph, module));
    let Some(circle) = circles.min_by_key(Vec::len) else { return Ok(()) };
    let steps = circle.windows(2).map(|step| {
        format!("\n  {} uses {} in {}", step[0], step[1], graph[step[0]][step[1]].display())
    });
    Err(anyhow!("circle {}{}", circle.join(" -> "), String::from_iter(steps)))
}

fn read_graph(src: &Path) -> Result<Graph> {
    let mut files = Vec::new();
    find_files(src, Path::new(""), &mut files)?;
    files.retain(|file| file != Path::new("lib.rs") && file != Path::new("main.rs"));
    let mut graph = Graph::from_iter(files.iter().map(|file| (top_module(file), BTreeMap::new())));

    // Each name at the crate's root, and the module that it comes from.
    let mut origins = BTreeMap::from_iter(graph.keys().map(|name| (name.clone(), name.clone())));
    let root = tokens(&src.join("lib.rs"))?;
    for start in (0..root.len()).filter(|index| is(&root[*index], "use")) {
        for (path, name) in use_tree(&root[start + 1..]) {
            let module = path.iter().find(|part| !matches!(part.as_str(), "self" | "crate"));
            if let Some(module) = module.filter(|module| graph.contains_key(*module)) {
                ensure!(name != "*", "lib.rs imports {module}::*; list the names instead");
                origins.insert(name, module.clone());
            }
        }
    }

    for file in files {
        let (user, mut names) = (top_module(&file), Vec::new());
        let depth = file.components().count() - usize::from(file.ends_with("mod.rs"));
        find_root_names(&tokens(&src.join(&file))?, depth, &mut names);
        let is_used = |name: &String| names.iter().any(|used| used == name || used == "*");
        for (_, module) in origins.iter().filter(|(name, module)| is_used(name) && **module != user)
        {
            graph.entry(user.clone()).or_default().entry(module.clone()).or_insert(file.clone());
        }
    }
    Ok(graph)
}

/// Adds the Rust files under `folder`, as paths from `src`.
fn find_files(src: &Path, folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = fs::read_dir(src.join(folder));
    for entry in entries.with_context(|| format!("cannot list {}", src.join(folder).display()))? {
        let path = folder.join(entry?.file_name());
        if src.join(&path).is_dir() {
            find_files(src, &path, files)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files.sort();
    Ok(())
}

fn top_module(file: &Path) -> String {
    file.iter().next().unwrap_or_default().to_string_lossy().trim_end_matches(".rs").into()
}

fn tokens(file: &Path) -> Result<Vec<TokenTree>> {
    let failure = || format!("cannot read {}", file.display());
    let stream = fs::read_to_string(file).with_context(failure)?.parse::<TokenStream>();
    Ok(stream.map_err(|cause| anyhow!("{}: {cause}", failure()))?.into_iter().collect())
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

/// What follows `word::`, if `tokens` start with that.
fn after<'a>(tokens: &'a [TokenTree], word: &str) -> Option<&'a [TokenTree]> {
    let ([first, second, third], rest) = tokens.split_first_chunk()?;
    (is(first, word) && is(second, ":") && is(third, ":")).then_some(rest)
}

/// Adds the first name of each path from the crate's root. `tokens` are `depth` modules below it.
fn find_root_names(tokens: &[TokenTree], depth: usize, names: &mut Vec<String>) {
    for (index, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            if continues_path(&tokens[..index]) {
                continue;
            }
            let is_module = index >= 2 && is(&tokens[index - 2], "mod");
            find_root_names(&Vec::from_iter(group.stream()), depth + usize::from(is_module), names);
        } else if is(token, "crate") || (is(token, "super") && !continues_path(&tokens[..index])) {
            for (path, _) in use_tree(&tokens[index..]) {
                let supers = path.iter().take_while(|part| *part == "super").count();
                let is_from_root = supers == 0 || supers == depth;
                names.extend(path.get(supers.max(1)).filter(|_| is_from_root).cloned());
            }
        }
    }
}

/// Whether the token that follows `before` is in the middle of a path.
fn continues_path(before: &[TokenTree]) -> bool {
    matches!(before, [.., first, second] if is(first, ":") && is(second, ":"))
}

/// The paths in the path or `use` tree that `tokens` start with, each with the name that it binds.
fn use_tree(tokens: &[TokenTree]) -> Vec<(Vec<String>, String)> {
    match tokens {
        [TokenTree::Group(list), ..] if list.delimiter() == Delimiter::Brace => {
            Vec::from_iter(list.stream()).split(|token| is(token, ",")).flat_map(use_tree).collect()
        }
        [first, keyword, name, ..] if is(keyword, "as") => {
            vec![(vec![first.to_string()], name.to_string())]
        }
        [first, ..] => {
            let first = first.to_string();
            let Some(rest) = after(tokens, &first) else {
                return vec![(vec![first.clone()], first)];
            };
            let mut paths = use_tree(rest);
            paths.iter_mut().for_each(|(path, _)| path.insert(0, first.clone()));
            paths
        }
        [] => Vec::new(),
    }
}

/// The shortest way from `start` back to itself, with `start` at both ends.
fn circle_through<'a>(graph: &'a Graph, start: &'a str) -> Option<Vec<&'a str>> {
    let (mut ways, mut seen) = (VecDeque::from([vec![start]]), Vec::new());
    while let Some(way) = ways.pop_front() {
        for next in graph[way[way.len() - 1]].keys() {
            let longer = [&way[..], &[next.as_str()]].concat();
            if next == start {
                return Some(longer);
            } else if !seen.contains(&next) {
                seen.push(next);
                ways.push_back(longer);
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks a crate in which `top` uses `middle`, which uses `low`, after adding `text` to `file`.
    fn check_with(file: &str, text: &str) -> Result<(), String> {
        let src = tempfile::tempdir().unwrap();
        fs::create_dir(src.path().join("low")).unwrap();
        for (name, start) in [
            ("lib.rs", "mod low; mod middle; mod top; pub use top::{Top, inner::Old as New};"),
            ("top.rs", "use crate::middle::Middle;"),
            ("middle.rs", "use crate::low::Low;"),
            ("low.rs", "mod part;"),
            ("low/part.rs", ""),
        ] {
            let added = if name == file { text } else { "" };
            fs::write(src.path().join(name), format!("{start}\n{added}")).unwrap();
        }
        check(src.path()).map_err(|cause| cause.to_string())
    }

    #[test]
    fn a_circle_is_found_however_its_path_is_written() {
        for (file, text) in [
            ("low.rs", "use crate::top::Top;"),
            ("low.rs", "use crate::Top;"),
            ("low.rs", "use crate::New as Newer;"),
            ("low.rs", "use crate::{low::Low, {top::{self, inner}}};"),
            ("low.rs", "use super::top;"),
            ("low.rs", "struct Low { field: crate::Top }"),
            ("low.rs", "mod tests { use super::super::Top; }"),
            ("low/part.rs", "use super::{Low, super::Top};"),
            ("low/part.rs", "fn show() { println!(\"{}\", crate::top::NAME); }"),
        ] {
            let failure = check_with(file, text).expect_err(text);
            assert!(failure.starts_with("circle low -> top -> middle -> low\n"), "{failure}");
            assert!(failure.contains(&format!("low uses top in {file}")), "{failure}");
        }
    }

    #[test]
    fn comments_strings_and_paths_within_a_module_make_no_circle() {
        for (file, text) in [
            ("low.rs", "/// See [`Top`](crate::Top).\npub(crate) struct Low; // crate::top"),
            ("low.rs", "/* use crate::top; */ const TEXT: &str = \"crate::top\";"),
            ("low.rs", "mod tests { use super::*; use super::top; }"),
            ("low/part.rs", "use super::top; use other_crate::top::Top;"),
            ("low/part.rs", "mod tests { use super::super::top; }"),
        ] {
            assert_eq!(check_with(file, text), Ok(()), "{text}");
        }
    }
}
