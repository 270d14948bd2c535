//! A PostgreSQL server in a folder of its own.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Output};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use socket2::{Domain, Socket, Type};

use crate::http::wait_until;
use crate::process::Folder;

pub(super) const PASSWORD: &str = "s3cret";
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

/// It has the user `holdfast`, who may create tables, and insert into those that others make.
pub(super) struct Database {
    server: Option<Child>,
    folder: Folder,
    /// Bound and never listening, which keeps others off the port while the server is down.
    port: Socket,
}

impl Database {
    pub(super) fn with(sql: &str) -> Self {
        let port = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        port.set_reuse_address(true).unwrap();
        port.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let mut database = Self { server: None, folder: Folder::new(), port };
        database.give("");
        let options = "-D data -U postgres -E UTF8 --locale=C --no-sync --wal-segsize=1";
        succeeded(database.program("initdb").args(options.split(' ')).output().unwrap());
        let (port, folder) = (database.address().port(), database.folder.path(""));
        let settings = format!(
            "port = {port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = '{}'\n\
             fsync = off\nshared_buffers = 16MB\ntimezone = UTC\ninclude_if_exists = '../more.conf'",
            folder.display()
        );
        database.write("data/postgresql.conf", &settings);
        database.allow("host all all 127.0.0.1/32 scram-sha-256");
        database.start();
        database.query(&format!(
            "CREATE USER holdfast PASSWORD '{PASSWORD}'; GRANT CREATE ON SCHEMA public TO holdfast;
             ALTER DEFAULT PRIVILEGES GRANT INSERT ON TABLES TO holdfast; {sql}"
        ));
        database
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.port.local_addr().unwrap().as_socket().unwrap()
    }

    /// Writes a file that only the server's user can read.
    pub(super) fn write(&self, name: &str, contents: &str) {
        self.folder.write(name, contents);
        fs::set_permissions(self.folder.path(name), PermissionsExt::from_mode(0o600)).unwrap();
        self.give(name);
    }

    /// Sets who may connect over TCP, from the next start.
    pub(super) fn allow(&self, lines: &str) {
        self.write("data/pg_hba.conf", &format!("local all all trust\n{lines}\n"));
    }

    pub(super) fn start(&mut self) {
        let log = File::create(self.folder.path("server.log")).unwrap();
        let server = self.program("postgres").args(["-D", "data"]).stderr(log).spawn();
        self.server = Some(server.unwrap());
        self.wait_until_ready();
    }

    /// Ends every process at once and with no checkpoint, so the next start has to recover.
    pub(super) fn crash(&mut self) {
        if let Some(mut server) = self.server.take() {
            let _ = kill_process(Pid::from_child(&server), Signal::QUIT);
            server.wait().unwrap();
        }
    }

    /// Sends SIGKILL to the process that serves the broker, upon which the server restarts itself.
    pub(super) fn kill_backend(&mut self) {
        let find = "SELECT min(pid) FROM pg_stat_activity WHERE usename = 'holdfast'";
        wait_until(|| {
            let pid = self.query(find).parse().ok().and_then(Pid::from_raw);
            pid.is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
        });
        let log = self.folder.path("server.log");
        wait_until(|| fs::read_to_string(&log).unwrap().contains("reinitializing"));
        self.wait_until_ready();
    }

    pub(super) fn back_up(&mut self) {
        self.crash();
        succeeded(self.as_owner("cp".into()).args(["-a", "data", "backup"]).output().unwrap());
        self.start();
    }

    pub(super) fn restore(&mut self) {
        self.crash();
        fs::remove_dir_all(self.folder.path("data")).unwrap();
        succeeded(self.as_owner("cp".into()).args(["-a", "backup", "data"]).output().unwrap());
        self.start();
    }

    /// Runs `sql` as the superuser. Returns a line for each row, with `|` between its values.
    #[track_caller]
    pub(super) fn query(&self, sql: &str) -> String {
        succeeded(self.psql(sql))
    }

    fn psql(&self, sql: &str) -> Output {
        let mut psql = self.program("psql");
        psql.args(["-XAtq", "-U", "postgres", "-p", &self.address().port().to_string(), "-h"]);
        psql.arg(self.folder.path("")).args(["-c", sql]).output().unwrap()
    }

    fn wait_until_ready(&mut self) {
        wait_until(|| {
            let has_ended = self.server.as_mut().unwrap().try_wait().unwrap().is_some();
            assert!(!has_ended, "{}", fs::read_to_string(self.folder.path("server.log")).unwrap());
            self.psql("SELECT").status.success()
        });
    }

    /// Debian keeps the server's programs off `PATH`.
    fn program(&self, name: &str) -> Command {
        let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let folders = versions.map(|version| version.path().join("bin"));
        let folder = folders.filter(|folder| folder.join("initdb").exists()).max();
        self.as_owner(folder.unwrap_or_default().join(name))
    }

    fn as_owner(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.path("")).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("PGCLIENTENCODING", "UTF8");
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn give(&self, name: &str) {
        if geteuid().is_root() {
            chown(self.folder.path(name), Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.crash();
    }
}

#[track_caller]
fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end_matches('\n').into()
}
