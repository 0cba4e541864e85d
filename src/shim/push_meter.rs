//! What a push has used. Nothing of ours outlives the push, but the commands that `receive-pack` starts pass through
//! the `git` shim, and by then the kernel has added the CPU time of the earlier children to that of `receive-pack`. The
//! commands of a heavy push lower their own priority here.

use std::env;
use std::os::unix::process::parent_id;

use super::callback::FIRST_ENTRY;
use crate::config::Places;
use crate::host::priority::lower_self;
use crate::host::process::{cpu_time, is_receive_pack};
use crate::pool::{Connection, accounting};
use crate::setup::Setup;
use crate::sys::panic::surviving;

/// `words` are the arguments of a git command, from the subcommand on.
pub fn look(words: &[&[u8]], places: &Places) {
    // `receive-pack` stores and checks what it receives with the first two of these, and ends with one of the others.
    let is_last = match words {
        [b"index-pack" | b"rev-list", ..] => false,
        [b"gc" | b"maintenance", ..] => true,
        _ => return,
    };
    if let Some(entry) = env::var(FIRST_ENTRY).ok().and_then(|id| id.parse().ok())
        && is_receive_pack(parent_id())
        && let Some(cpu) = cpu_time(parent_id())
        && let Some(setup) = Setup::for_shim(places.clone())
    {
        let note = || accounting::note_cpu(&mut Connection::open(&setup)?, entry, cpu, is_last);
        let niceness = surviving("the record of a push", note).unwrap_or(0);
        if niceness > 0 && !is_last {
            lower_self(parent_id(), niceness);
        }
    }
}
