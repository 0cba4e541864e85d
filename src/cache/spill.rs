//! Sending a pack straight to its readers, once the file can take no more.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::sys::fd::{self, PollFd, PollFlags};

/// A reader whose client takes nothing for this long is left behind.
const SLOWEST_READER: Duration = Duration::from_secs(30);
/// So is one that moves, but keeps the others waiting this long while it catches up on the file.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(120);

/// What one reader has yet to take.
struct Delivery<'a> {
    socket: UnixStream,
    rest: &'a [u8],
    moved: Instant,
}

impl Delivery<'_> {
    /// Sends what fits. Returns false if the reader has gone.
    fn advance(&mut self) -> bool {
        // One that is still catching up on the file takes nothing from us, but says that it moves.
        if matches!(self.socket.read(&mut [0; 512]), Ok(1..)) {
            self.moved = Instant::now();
        }
        match self.socket.write(self.rest) {
            Ok(length) => (self.rest, self.moved) = (&self.rest[length..], Instant::now()),
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
        true
    }
}

/// Goes at the pace of the slowest reader, and waits for all at once. A lone reader may take as long as it
/// likes.
pub fn deliver(readers: &mut Vec<UnixStream>, bytes: &[u8]) {
    let (shared, started) = (readers.len() > 1, Instant::now());
    let time_left = |delivery: &Delivery| {
        let deadline = (delivery.moved + SLOWEST_READER).min(started + LONGEST_CATCH_UP);
        if shared { deadline.saturating_duration_since(Instant::now()) } else { Duration::MAX }
    };
    let mut pending: Vec<Delivery> =
        readers.drain(..).map(|socket| Delivery { socket, rest: bytes, moved: started }).collect();
    loop {
        pending.retain_mut(Delivery::advance);
        readers.extend(pending.extract_if(.., |delivery| delivery.rest.is_empty()).map(|done| done.socket));
        pending.retain(|delivery| !time_left(delivery).is_zero());
        // No idle wake-ups: a builder whose readers have stalled must look stalled itself.
        let Some(timeout) = pending.iter().map(time_left).min() else { return };
        let sockets =
            pending.iter().map(|delivery| PollFd::new(&delivery.socket, PollFlags::IN | PollFlags::OUT));
        fd::wait(sockets.collect(), timeout);
    }
}
