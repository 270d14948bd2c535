//! `send`, `status` and `cancel`: clients of a running `serve`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use textdist_client::{Error, MAX_TEXT_BYTES, MessageId, MessageStatus, TextType, UserName};
use ureq::http::{Method, Request};

use crate::api::{NewText, Overview};
use crate::input;
use crate::listen::printable;

const PATIENCE: Duration = Duration::from_secs(60);
const PREVIEW_CHARS: usize = 40;

#[derive(clap::Args)]
struct Server {
    /// The address of `textdist serve`
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8090")]
    server: String,
    /// The token that it was started with, if any
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct Send {
    /// The recipients, with commas between
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = name, required_unless_present = "all")]
    to: Vec<UserName>,
    /// Send to everyone who has a key
    #[arg(long, conflicts_with = "to")]
    all: bool,
    /// A short label, such as `order`
    #[arg(long = "type", value_name = "TYPE", default_value_t)]
    text_type: TextType,
    /// The text, of up to 1 MiB [default: standard input]
    text: Option<String>,
    /// Print a line of JSON for each message
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

#[derive(clap::Args)]
pub(crate) struct Status {
    /// Print a line of JSON for each message, with `id`, `to`, `state` and more
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

#[derive(clap::Args)]
pub(crate) struct Cancel {
    /// The ids that `send` and `status` print
    #[arg(value_name = "ID", required = true)]
    ids: Vec<MessageId>,
    #[command(flatten)]
    server: Server,
}

impl Send {
    pub(crate) fn run(self) -> Result<()> {
        let text = self.text.map_or_else(standard_input, Ok)?;
        let new = NewText { to: self.to, all: self.all, text_type: self.text_type, text };
        let stored = self.server.request(Method::POST, "messages", serde_json::to_vec(&new)?)?;
        let messages: Vec<MessageStatus> = serde_json::from_slice(&stored).context(NOT_TEXTDIST)?;
        print(|out| {
            let line = |message: &MessageStatus| match self.json {
                true => json_line(out, message),
                false => writeln!(out, "{} {} {}", message.id, message.to, message.state),
            };
            messages.iter().try_for_each(line)
        })
    }
}

impl Status {
    pub(crate) fn run(self) -> Result<()> {
        let answer = self.server.request(Method::GET, "status", Vec::new())?;
        let overview: Overview = serde_json::from_slice(&answer).context(NOT_TEXTDIST)?;
        print(|out| match self.json {
            true => overview.messages.iter().try_for_each(|message| json_line(out, message)),
            false => table(out, &overview),
        })
    }
}

impl Cancel {
    pub(crate) fn run(self) -> Result<()> {
        let cancel =
            |id| self.server.request(Method::DELETE, &format!("messages/{id}"), Vec::new());
        self.ids.iter().try_for_each(|id| cancel(id).map(drop))
    }
}

const NOT_TEXTDIST: &str = "the server's answer is not that of `textdist serve`";

impl Server {
    fn request(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Vec<u8>> {
        let address = self.server.trim_start_matches("http://").trim_end_matches('/');
        ensure!(!address.contains("://"), "--server takes an http:// address, not {}", self.server);
        let mut request = Request::builder()
            .method(method)
            .uri(format!("http://{address}/api/{path}"))
            .header("content-type", "application/json");
        if let Some(path) = &self.token_file {
            request = request.header("authorization", format!("Bearer {}", input::token(path)?));
        }
        // Texts and the token go to that address alone, never to a proxy or a redirect.
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(PATIENCE))
            .build()
            .new_agent();
        let exchange = || {
            let mut response = agent.run(request.body(body)?)?;
            anyhow::Ok((response.status(), response.body_mut().with_config().read_to_vec()?))
        };
        let (status, answer) = exchange()
            .with_context(|| format!("no answer from `textdist serve` at http://{address}"))?;
        if status.is_success() {
            return Ok(answer);
        }
        let why: String = String::from_utf8_lossy(&answer).chars().take(500).collect();
        Err(anyhow!("{} ({status} from http://{address})", printable(&why)))
    }
}

/// A list is often typed with a space after each comma.
fn name(typed: &str) -> Result<UserName, textdist_client::LabelError> {
    typed.trim().parse()
}

fn standard_input() -> Result<String> {
    if io::stdin().is_terminal() {
        eprintln!("Type the text, then Ctrl-D on a line of its own (Ctrl-Z on Windows).");
    }
    let text = input::text(io::stdin(), MAX_TEXT_BYTES).context("cannot send standard input")?;
    let text = text.ok_or(Error::TooLarge)?;
    // Empty input usually means that an earlier command in the pipe failed.
    ensure!(!text.is_empty(), "standard input is empty, so nothing was sent");
    Ok(text)
}

/// A reader such as `head` may stop early, which is no failure.
fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write standard output"),
    }
}

fn json_line(out: &mut dyn Write, message: &MessageStatus) -> io::Result<()> {
    writeln!(out, "{}", serde_json::to_string(message)?)
}

fn table(out: &mut dyn Write, overview: &Overview) -> io::Result<()> {
    let notices = overview.disconnected.iter().map(|cause| format!("no broker: {cause}"));
    for notice in notices.chain(overview.key_errors.iter().cloned()) {
        writeln!(out, "{}", printable(&notice))?;
    }
    let names =
        overview.users.iter().map(|user| &user.name).chain(overview.messages.iter().map(|m| &m.to));
    let width = names.map(|name| name.as_str().chars().count()).fold(2, usize::max);
    for user in &overview.users {
        let presence = if user.online { "online" } else { "offline" };
        let problem = user.problem.as_ref().map(|problem| format!(" ({})", printable(problem)));
        writeln!(out, "{:width$}  {presence}{}", user.name, problem.unwrap_or_default())?;
    }
    writeln!(out, "\nID             {:width$}  STATE        BYTES   SEALED  TEXT", "TO")?;
    for message in &overview.messages {
        let MessageStatus { id, to, state, preview, text_bytes, envelope_bytes, .. } = message;
        let sealed = envelope_bytes.map_or("-".into(), |bytes| bytes.to_string());
        let start: String =
            preview.lines().next().unwrap_or_default().chars().take(PREVIEW_CHARS).collect();
        let start = printable(&start);
        writeln!(out, "{id:13}  {to:width$}  {state:9}  {text_bytes:7}  {sealed:>7}  {start}")?;
    }
    Ok(())
}
