//! Runs the binary in a folder of its own, and follows what it prints.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_broker-server");

/// Only a failing test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// One TCP listener and no HTTP port.
pub(crate) const LOOPBACK: &str = "--listen tcp://127.0.0.1:0 --no-http";

/// The working folder of the commands that it makes.
pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn with(name: &str, contents: impl AsRef<[u8]>) -> Self {
        let folder = Self::new();
        folder.write(name, contents);
        folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        self.prepare(Command::new(BINARY), arguments)
    }

    /// The command, in a process that the shell has first changed with `setup`.
    pub(crate) fn command_after(&self, setup: &str, arguments: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{setup} && exec \"$0\" \"$@\""), BINARY]);
        self.prepare(shell, arguments)
    }

    pub(crate) fn start(&self, arguments: &str) -> Process {
        Process::spawn(&mut self.command(arguments))
    }

    pub(crate) fn run(&self, arguments: &str) -> Ended {
        self.start(arguments).finish()
    }

    fn prepare(&self, mut command: Command, arguments: &str) -> Command {
        command.args(arguments.split_whitespace()).current_dir(&self.0);
        command.env_remove("RUST_LOG").env_remove("HROTTI_URL");
        command
    }
}

/// A running process, killed on drop.
pub(crate) struct Process {
    child: Child,
    pub(crate) stdout: Output,
    pub(crate) stderr: Output,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let stdout = Output::follow(child.stdout.take().unwrap());
        let stderr = Output::follow(child.stderr.take().unwrap());
        Self { child, stdout, stderr }
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Stops it as a service manager would, and checks that it went cleanly.
    #[track_caller]
    pub(crate) fn stop(self) -> Ended {
        self.signal(Signal::TERM);
        self.finish().succeeded()
    }

    pub(crate) fn finish(mut self) -> Ended {
        // Both at once, since the process stops when either pipe is full.
        let mut stdout = self.stdout.take_rest();
        let stdout = thread::spawn(move || {
            stdout.seen.extend(stdout.lines.iter().map(|line| line + "\n"));
            stdout.seen
        });
        let (stderr, stdout) = (self.stderr.all(), stdout.join().unwrap());
        Ended { status: self.child.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// One of a process's streams. It is read only while a test waits on it.
pub(crate) struct Output {
    lines: Receiver<String>,
    seen: String,
}

impl Output {
    fn follow(stream: impl Read + Send + 'static) -> Self {
        let (sender, lines) = mpsc::sync_channel(0);
        thread::spawn(move || {
            BufReader::new(stream).lines().try_for_each(|line| sender.send(line.unwrap()))
        });
        Self { lines, seen: String::new() }
    }

    /// The next line that holds `text`.
    #[track_caller]
    pub(crate) fn wait_for(&mut self, text: &str) -> String {
        loop {
            match self.next_line() {
                Some(line) if line.contains(text) => return line,
                Some(_) => {}
                None => panic!("the output ended without {text:?}:\n{}", self.seen),
            }
        }
    }

    /// The address of the next listener with this scheme.
    #[track_caller]
    pub(crate) fn listening(&mut self, scheme: &str) -> SocketAddr {
        let marker = format!("listening url={scheme}://");
        let line = self.wait_for(&marker);
        line.split_once(&marker).unwrap().1.split('/').next().unwrap().parse().unwrap()
    }

    fn take_rest(&mut self) -> Self {
        std::mem::replace(self, Self { lines: mpsc::channel().1, seen: String::new() })
    }

    fn all(&mut self) -> String {
        while self.next_line().is_some() {}
        self.seen.clone()
    }

    #[track_caller]
    fn next_line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(PATIENCE) {
            Ok(line) => {
                self.seen.extend([&line, "\n"]);
                Some(line)
            }
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("silence after:\n{}", self.seen),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) status: ExitStatus,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ended {
    #[track_caller]
    pub(crate) fn succeeded(self) -> Self {
        assert!(self.status.success(), "{self:#?}");
        self
    }

    /// Checks for an exit, not a crash, and for an error that holds each of `parts`.
    #[track_caller]
    pub(crate) fn failed_with(self, parts: &[&str]) -> Self {
        assert!(matches!(self.status.code(), Some(1 | 2)), "{self:#?}");
        let error = self.stderr.lines().find(|line| line.starts_with("error: ")).unwrap_or("");
        assert!(parts.iter().all(|part| error.contains(part)), "expected {parts:?} in {self:#?}");
        self
    }
}
