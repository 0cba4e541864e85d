//! Acting as whichever of git's programs we are called as.

use std::ffi::OsString;

use super::callback::Handover;
use super::{connect, pack_stage, pass_through};
use crate::config::Places;
use crate::git::invocation::{Invocation, program_name};

/// Does a shim's work, if git has run us as its pack hook or `argv[0]` is one of git's names. Returns only with an exit
/// status, or `None` if this is an operator's command.
pub fn by_name(argv: &[OsString]) -> Option<u8> {
    if let Some(handover) = Handover::receive(argv) {
        return Some(pack_stage::run(handover, argv[1..].to_vec(), Places::new(None, None)));
    }
    let name = program_name(argv.first()?);
    let is_shim = name == b"git" || name.starts_with(b"git-") && !name.starts_with(b"git-throttle");
    if !is_shim {
        return None;
    }
    Some(match Invocation::parse(argv) {
        Some(call) => connect::serve(&call, Places::new(None, None), None),
        None => pass_through::run(name, argv),
    })
}
