//! What a builder tells its readers.
//!
//! A reader answers only with a byte now and then, to show that its client is taking data.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

const LONGEST_TEXT: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// Its process id, so that readers can tell if it has been stopped.
    Builder(u32),
    /// Its place in the queue, for the client.
    Waiting(String),
    /// The key of the client in whose name it asks for a ticket.
    QueuesFor(u32),
    Refused(String),
    /// It has its ticket.
    Started,
    /// The file has grown.
    Grown,
    /// `pack-objects` has failed.
    Failed,
    /// `pack-objects` has done nothing for a long time. Another run of it may fare better.
    Hung,
    /// The file can take no more: the remaining frames follow on this socket.
    Spilling,
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// A message is sent in one small write, so it arrives whole or not at all.
    pub fn read(source: &mut impl Read) -> io::Result<Self> {
        let (message, _) = postcard::from_io((source, &mut [0; LONGEST_TEXT])).map_err(io::Error::other)?;
        Ok(message)
    }
}
