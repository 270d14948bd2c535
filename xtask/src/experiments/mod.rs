//! `cargo xtask experiments`: the text distribution paper's four experiments, and a slow link.
//!
//! Each one replaces what stands between its pair of markers in the manual.

#[cfg(feature = "ciphers")]
mod ciphers;
mod delivery;
mod sizes;
mod tampering;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use textdist_client::envelope::{Header, Sealer};
use textdist_client::{Key, Profile};

use crate::textdist::Programs;
use crate::workspace;

const MANUAL: &str = "../docs/internals/text-distribution.md";
const END: &str = "<!-- end -->";
const PROFILES: [Profile; 2] = [Profile::Paper, Profile::Sealed];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only these
    #[arg(value_enum)]
    only: Vec<Experiment>,
    /// Use this textdist, in place of a new debug build
    #[arg(long, value_name = "PATH")]
    textdist: Option<PathBuf>,
    /// Use this broker-server, in place of a new debug build
    #[arg(long, value_name = "PATH")]
    holdfast: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Experiment {
    Ciphers,
    Sizes,
    Tampering,
    Offline,
    Link,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let programs = || Programs::find(options.textdist.as_deref(), options.holdfast.as_deref());
    let all = Experiment::value_variants().iter();
    for experiment in all.filter(|one| options.only.is_empty() || options.only.contains(one)) {
        let results = match experiment {
            #[cfg(feature = "ciphers")]
            Experiment::Ciphers => ciphers::run(),
            #[cfg(not(feature = "ciphers"))]
            Experiment::Ciphers => Err(anyhow::anyhow!(
                "this xtask was built without the Cargo feature `ciphers`: \
                 run `cargo xtask experiments`, which turns it on"
            )),
            Experiment::Sizes => sizes::run(),
            Experiment::Tampering => tampering::run(&programs()?),
            Experiment::Offline => delivery::offline(&programs()?),
            Experiment::Link => delivery::slow_link(&programs()?),
        }?;
        println!("{results}");
        let (path, marker) =
            (workspace::source(MANUAL), format!("<!-- {experiment:?} -->").to_lowercase());
        let manual = replace(&fs::read_to_string(&path)?, &marker, &results);
        fs::write(&path, manual.with_context(|| format!("{} lacks {marker}", path.display()))?)?;
    }
    Ok(())
}

fn replace(page: &str, marker: &str, results: &str) -> Option<String> {
    let (before, rest) = page.split_once(marker)?;
    let (_, after) = rest.split_once(END)?;
    Some(format!("{before}{marker}\n{results}{END}{after}"))
}

/// Markdown, with every column but the first aligned to the right.
fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let head =
        format!("| {} |\n|---|{}\n", headings.join(" | "), "--:|".repeat(headings.len() - 1));
    rows.into_iter().fold(head, |table, row| table + &format!("| {} |\n", row.join(" | ")))
}

fn sealer(profile: Profile) -> Result<Sealer> {
    Ok(Sealer::new(&Key::generate(), "ship-7".parse()?, profile))
}

fn seal(sealer: &Sealer, text: &str) -> Result<Vec<u8>> {
    Ok(sealer.seal(&Header::default(), text.as_bytes())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(not(feature = "ciphers"))]
    fn without_its_feature_the_cipher_experiment_names_it() {
        let options = Options { only: vec![Experiment::Ciphers], textdist: None, holdfast: None };
        assert!(run(&options).unwrap_err().to_string().contains("feature `ciphers`"));
    }

    #[test]
    fn results_replace_their_own_block_alone() {
        let page = "a<!-- x -->\nold\n<!-- end -->b<!-- y -->\nkept\n<!-- end -->";
        assert_eq!(replace(page, "<!-- x -->", "new\n").unwrap(), page.replace("old", "new"));
        assert_eq!(replace(page, "<!-- z -->", "new\n"), None);
    }
}
