//! Running `pack-objects` as a child that writes straight to `upload-pack`, to hold it to its ceilings and see it end.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::signal::Signal;

use super::ceilings::Watch;
use super::interrupt;
use crate::sys::fd;
use crate::sys::process::{Launch, pidfd};
use crate::sys::spawn::Spawned;

/// For a kernel with no pidfd.
const POLL_EVERY: Duration = Duration::from_millis(5);

/// Returns the status to exit with. It fails only if the child could not be started.
pub fn run(launch: &Launch, watch: &mut Watch) -> io::Result<u8> {
    let child = Spawned::start(&launch.argv, [None; 3], Signal::SIGTERM)?;
    // `upload-pack` ends its hook with the signal that ends it.
    let is_told_to_end = Arc::new(AtomicBool::new(false));
    let _ = signal_hook::flag::register(libc::SIGTERM, Arc::clone(&is_told_to_end));
    let ended = pidfd(child.id()).ok();
    loop {
        let timeout = watch.until_next_look().min(if ended.is_some() { Duration::MAX } else { POLL_EVERY });
        fd::wait(ended.iter().map(fd::for_input).collect(), timeout);
        if is_told_to_end.swap(false, Ordering::Relaxed) {
            interrupt::own_child(child.id());
        }
        if let Some(status) = child.status(watch.enforce(child.id())) {
            return Ok(status);
        }
    }
}
