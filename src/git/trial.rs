//! Finding out whether a pack is small, by building it on a budget. `pack-objects` changes nothing, and its output is
//! held back, so one that goes over can be ended and run again later.

use std::io::{self, PipeReader, Read, Seek, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use super::pack_request::{PackRequest, memory_file};
use crate::policy::cost::{SMALL_CPU, SMALL_OUTPUT};
use crate::sys::fd::{self, Raw, STDERR, STDOUT};
use crate::sys::process::{Launch, send};
use crate::sys::spawn::Spawned;

/// Work that waits for a disk uses little CPU, and is not small either.
const LONGEST: Duration = Duration::from_secs(5);

/// All that a small `pack-objects` said and did.
pub struct SmallPack {
    pub pack: Vec<u8>,
    messages: Vec<u8>,
    succeeded: bool,
}

impl SmallPack {
    /// Passes it on to `upload-pack`, and returns the exit status to end with.
    pub fn send(&self) -> u8 {
        let sent = Raw(STDERR).write_all(&self.messages).and_then(|()| Raw(STDOUT).write_all(&self.pack));
        u8::from(!self.succeeded || sent.is_err())
    }
}

/// `None` if it went over the budget.
pub fn run(pack_objects: &Launch, request: &PackRequest) -> io::Result<Option<SmallPack>> {
    let (input, mut messages, (output, sink)) = (request.as_input()?, memory_file()?, io::pipe()?);
    let child = Spawned::start(
        &pack_objects.argv,
        [input.as_fd(), sink.as_fd(), messages.as_fd()].map(Some),
        Signal::SIGKILL,
    )?;
    drop(sink);
    let Ok(Some(pack)) = read_within_budget(&child, output) else {
        send(child.id(), Signal::SIGKILL);
        child.status(true);
        return Ok(None);
    };
    let mut small = SmallPack { pack, messages: Vec::new(), succeeded: child.status(true) == Some(0) };
    messages.rewind()?;
    messages.read_to_end(&mut small.messages).map(|_| Some(small))
}

fn read_within_budget(child: &Spawned, mut output: PipeReader) -> io::Result<Option<Vec<u8>>> {
    let (clock, started) = (clock_getcpuclockid(Pid::from_raw(child.id() as i32))?, Instant::now());
    let (mut pack, mut buffer) = (Vec::new(), vec![0; 65536]);
    while let Some(left) = SMALL_CPU.checked_sub(clock.now()?.into())
        && pack.len() <= SMALL_OUTPUT
        && started.elapsed() < LONGEST
    {
        if fd::wait(vec![fd::for_input(&output)], left.max(Duration::from_millis(5)))[0] {
            match output.read(&mut buffer)? {
                0 => return Ok(Some(pack)),
                length => pack.extend(&buffer[..length]),
            }
        }
    }
    Ok(None)
}
