//! The priority at which an admitted process goes on.

use std::env;

use nix::sys::signal::Signal;

use crate::host::priority::{lower_own_session, lower_self, renice_session};
use crate::policy::entry::{Entry, Flags};
use crate::policy::niceness::when_costly;
use crate::policy::operation::{Kind, Stage};
use crate::sys::process::add_niceness;

/// Gives this process the priority that goes with its `ticket`, and readies it to be lowered later. Returns false
/// if it is left to the watcher to try again.
pub fn apply(ticket: &Entry, nice: i32, by_cost: bool) -> bool {
    if by_cost || nice != 0 {
        take_own_session(ticket);
    }
    // A fetch's light ticket and small work are meant to be quick.
    if nice != 0 && !ticket.yields() && !ticket.is(Flags::SMALL) {
        add_niceness(nice);
        renice_session(std::process::id(), 0, nice as u8);
    }
    if !by_cost || !ticket.is(Flags::COSTLY) {
        return true;
    }
    // A push's hooks may start services, which must not inherit its priority.
    if !ticket.is_push() {
        lower_self(std::process::id());
    }
    lower_own_session(when_costly(ticket).max(ticket.niceness))
}

/// Only a session of its own can be lowered. A service gets one only under sshd: elsewhere its server, or a user's
/// terminal, may want to signal its process group.
fn take_own_session(ticket: &Entry) {
    let is_under_sshd = || env::var_os("SSH_CONNECTION").is_some() && env::var_os("SSH_TTY").is_none();
    if ticket.stage == Stage::BuildPack {
        // What would have ended it along with `upload-pack` no longer reaches it.
        let _ = nix::unistd::setsid().and_then(|_| nix::sys::prctl::set_pdeathsig(Signal::SIGTERM));
    } else if ticket.stage == Stage::Connect && ticket.kind != Kind::Command && is_under_sshd() {
        let _ = nix::unistd::setsid();
    }
}
