//! The log: faults and refusals to syslog, or every decision to a file of JSON lines.
//!
//! Logging never fails an operation, and waits for neither syslog nor a FIFO. It does wait for a disk.

pub mod ledger;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::SystemTime;

use nix::fcntl::OFlag;
use serde_json::{Value, json};

use crate::host::accounts::Operator;
use crate::sys::fd;
use crate::sys::trust::Place;
use crate::text::printable;
use ledger::{Ledger, Topic};

#[derive(Clone, Copy)]
pub struct Log<'a> {
    /// `None` is syslog.
    pub file: Option<&'a Path>,
    pub state_dir: &'a Path,
}

impl Log<'_> {
    /// Writes a line to the log file, if there is one. Returns whether it did.
    pub fn record(&self, event: &str, fields: impl FnOnce() -> Value) -> bool {
        let Some(path) = self.file else { return false };
        let mut line = fields();
        line["event"] = event.into();
        line["time"] = humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH))
            .to_string()
            .into();
        // One write to a file opened for appending stays whole, and opening anew suits logrotate.
        let written = open(path).and_then(|mut file| file.write(format!("{line}\n").as_bytes()));
        if let Err(error) = &written {
            self.to_syslog(Topic::Log, &format!("cannot write {}: {error}", path.display()));
        }
        written.is_ok()
    }

    /// Reports a fault that every request will meet, at most once a minute.
    pub fn fault(&self, topic: Topic, message: &str) {
        if let Some(message) = self.limited(topic, message)
            && !self.record("fault", || json!({ "message": message }))
        {
            syslog(severity(topic), &message);
        }
    }

    /// Notes that the operator has run `command`, and `what` came of it. These lines have no rate limit.
    pub fn command(&self, command: &str, what: &str) {
        let who = Operator::this();
        let what = printable(what.as_bytes());
        let fields =
            || json!({ "command": command, "account": who.account, "login": who.login, "message": what });
        if !self.record("command", fields) {
            syslog(libc::LOG_NOTICE, &format!("{command} by {who}: {what}"));
        }
    }

    /// Sends a message to syslog, unless one on this topic has only just gone.
    pub fn to_syslog(&self, topic: Topic, message: &str) {
        if let Some(message) = self.limited(topic, message) {
            syslog(severity(topic), &message);
        }
    }

    fn limited(&self, topic: Topic, message: &str) -> Option<String> {
        let message = printable(message.as_bytes());
        match Ledger::of(self.state_dir).may_log(topic)? {
            0 => Some(message),
            more => Some(format!("{message} ({more} more like this were not logged)")),
        }
    }
}

/// One line on stderr, if it has room.
pub fn say(message: impl std::fmt::Display) {
    fd::write_if_room(fd::STDERR, format!("git-throttle: {message}\n").as_bytes());
}

/// Opens the log file as a shim does: shared with its group, and never waiting on a FIFO.
fn open(path: &Path) -> io::Result<File> {
    Place::behind(path)?.open(OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT, 0o660)
}

fn severity(topic: Topic) -> libc::c_int {
    if topic == Topic::Refusal { libc::LOG_WARNING } else { libc::LOG_ERR }
}

/// Not syslog(3), which blocks when the log daemon is stuck.
fn syslog(severity: libc::c_int, message: &str) {
    let line = format!("<{}>git-throttle[{}]: {message}", libc::LOG_DAEMON | severity, std::process::id());
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to(line.as_bytes(), "/dev/log")
    });
}
