//! `seal`, `open` and `train`: the envelope alone, with no broker.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use textdist_client::envelope::{Error, Header, MAX_ENVELOPE_BYTES, Sealer};
use textdist_client::{
    Dictionary, DictionaryError, Key, MAX_TEXT_BYTES, MessageId, Profile, TextType, UserName,
};

use crate::input;

/// What both ends must agree on.
#[derive(clap::Args)]
pub(crate) struct Format {
    /// `sealed`, or `paper` for the published pipeline, which is larger and can be forged
    #[arg(long, default_value_t)]
    pub(crate) profile: Profile,
    /// A dictionary from `textdist train`
    #[arg(long, value_name = "FILE")]
    dict: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A key from `textdist keygen`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The recipient that the envelope is bound to
    #[arg(long, value_name = "NAME", default_value = "anyone")]
    user: UserName,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct Seal {
    #[command(flatten)]
    options: Options,
    /// The message id
    #[arg(long, default_value_t)]
    id: MessageId,
    /// A short label, such as `order`
    #[arg(long = "type", value_name = "TYPE", default_value_t)]
    text_type: TextType,
}

#[derive(clap::Args)]
pub(crate) struct Train {
    /// Files that each hold one text, or folders of them [default: standard input, a text a line]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Take each line as a text, as is done anyway for a single file
    #[arg(long)]
    lines: bool,
    /// Where to write the dictionary [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Format {
    pub(crate) fn dictionary(&self) -> Result<Option<Dictionary>> {
        Ok(self.dict.as_ref().map(Dictionary::read).transpose()?)
    }
}

impl Options {
    pub(crate) fn open(&self) -> Result<()> {
        let sealer = self.sealer()?;
        let opened = sealer.open(&standard_input(MAX_ENVELOPE_BYTES)?)?;
        print(&opened.text)
    }

    fn sealer(&self) -> Result<Sealer> {
        let sealer = Sealer::new(&Key::read(&self.key)?, self.user.clone(), self.format.profile);
        Ok(sealer.with_dictionary(self.format.dictionary()?))
    }
}

impl Seal {
    pub(crate) fn run(self) -> Result<()> {
        let sealer = self.options.sealer()?;
        ensure!(!io::stdout().is_terminal(), "an envelope is binary: add `> FILE`");
        let text = standard_input(MAX_TEXT_BYTES)?;
        print(&sealer.seal(&Header::new(self.id, self.text_type), &text)?)
    }
}

impl Train {
    pub(crate) fn run(self) -> Result<()> {
        let to_terminal = self.output.is_none() && io::stdout().is_terminal();
        ensure!(!to_terminal, "a dictionary is binary: add `--output FILE`");
        let mut room = Dictionary::MAX_TRAINING_BYTES;
        let mut read = |source: &mut dyn Read| {
            let text = input::text(source, room)?.ok_or(DictionaryError::TooMuchText)?;
            room -= text.len();
            anyhow::Ok(text)
        };
        let mut contents = Vec::new();
        if self.paths.is_empty() {
            contents.push(read(&mut io::stdin()).context("cannot use standard input")?);
        }
        for path in self.files()? {
            let text = File::open(&path).map_err(Into::into).and_then(|mut file| read(&mut file));
            contents.push(text.with_context(|| format!("cannot use {}", path.display()))?);
        }
        // Training needs at least two texts, so a single file is split into lines.
        let texts: Vec<&str> = if self.lines || contents.len() == 1 {
            let lines = contents.iter().flat_map(|text| text.split(['\r', '\n']));
            lines.filter(|line| !line.is_empty()).collect()
        } else {
            contents.iter().map(String::as_str).collect()
        };

        let dictionary = Dictionary::train(&texts)?;
        let bytes = dictionary.to_bytes();
        match &self.output {
            Some(path) => fs::write(path, &bytes)
                .with_context(|| format!("cannot write {}", path.display()))?,
            None => print(&bytes)?,
        }
        let id = dictionary.id();
        eprintln!("dictionary {id}: {} bytes, from {} texts", bytes.len(), texts.len());
        Ok(())
    }

    /// The paths, with each folder replaced by its visible files in order of name.
    fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for path in &self.paths {
            if path.is_dir() {
                files.extend(input::visible_files(path)?);
            } else {
                files.push(path.clone());
            }
        }
        Ok(files)
    }
}

fn standard_input(limit: usize) -> Result<Vec<u8>> {
    let bytes = input::bytes(io::stdin(), limit).context("cannot read standard input")?;
    Ok(bytes.ok_or(Error::TooLarge)?)
}

fn print(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout();
    out.write_all(bytes).and_then(|()| out.flush()).context("cannot write standard output")
}
