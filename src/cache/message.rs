//! What a builder tells the fetch that started it.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use crate::history::notes::Notes;

const LONGEST_TEXT: usize = 512;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// The builder's time in the queue is over.
    Waited(Notes),
    /// The pack has been built from a seed.
    Seeded,
    /// The builder got no ticket, or met a ceiling. This is the line for the client.
    Refused(String),
    /// Another builder has begun the same pack.
    Overtaken,
    /// The file has grown, and may be sent.
    Grown,
    /// `pack-objects` has failed.
    Failed,
    /// The file can take no more: the remaining frames follow on this pipe.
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
