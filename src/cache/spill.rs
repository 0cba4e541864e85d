//! Sending a pack straight to its readers, once the file can take no more.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::sys::fd::{self, Watch};

/// A reader whose client takes nothing for this long is left behind.
const SLOWEST_READER: Duration = Duration::from_secs(30);

/// What one reader has yet to take.
struct Delivery<'a> {
    socket: UnixStream,
    rest: &'a [u8],
    stirred: Instant,
}

impl Delivery<'_> {
    /// Sends what fits. Returns false if the reader has gone.
    fn advance(&mut self) -> bool {
        // One that is still catching up on the file takes nothing from us, but says that it moves.
        if matches!(self.socket.read(&mut [0; 512]), Ok(1..)) {
            self.stirred = Instant::now();
        }
        match self.socket.write(self.rest) {
            Ok(length) => (self.rest, self.stirred) = (&self.rest[length..], Instant::now()),
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
        true
    }
}

/// Goes at the pace of the slowest reader, and waits for all at once. A lone reader may take as long as it
/// likes.
pub fn deliver(readers: &mut Vec<UnixStream>, bytes: &[u8]) {
    let patience = if readers.len() > 1 { SLOWEST_READER } else { Duration::MAX };
    let stirred = Instant::now();
    let mut pending: Vec<Delivery> =
        readers.drain(..).map(|socket| Delivery { socket, rest: bytes, stirred }).collect();
    loop {
        pending.retain_mut(|delivery| delivery.advance() && delivery.stirred.elapsed() < patience);
        readers.extend(pending.extract_if(.., |delivery| delivery.rest.is_empty()).map(|done| done.socket));
        if pending.is_empty() {
            return;
        }
        let watch = |delivery: &Delivery| Watch::new(&delivery.socket, libc::POLLIN | libc::POLLOUT);
        fd::wait(&mut pending.iter().map(watch).collect::<Vec<_>>(), Duration::from_secs(1));
    }
}
