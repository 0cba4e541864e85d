//! What a builder tells its readers: a tag, a length, and that many bytes of text.
//!
//! A reader answers only with a byte now and then, to show that its client is taking data.

use std::io::{self, Read};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// Its process id, so that readers can tell if it has been stopped.
    Builder(u32),
    /// Its place in the queue, for the client.
    Waiting(String),
    /// The key of the client in whose name it asks for a ticket.
    QueuesFor(u64),
    Refused(String),
    /// It has its ticket.
    Started,
    /// The file has grown.
    Grown,
    /// `pack-objects` has failed.
    Failed,
    /// `pack-objects` has not stirred for a long time. Another run of it may fare better.
    Hung,
    /// The file can take no more: the remaining frames follow on this socket.
    Spilling,
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let number;
        let (tag, text) = match self {
            Self::Builder(pid) => {
                number = pid.to_string();
                (b'b', number.as_str())
            }
            Self::QueuesFor(client) => {
                number = client.to_string();
                (b'c', number.as_str())
            }
            Self::Waiting(text) => (b'w', text.as_str()),
            Self::Refused(text) => (b'r', text.as_str()),
            Self::Started => (b's', ""),
            Self::Grown => (b'g', ""),
            Self::Failed => (b'f', ""),
            Self::Hung => (b'h', ""),
            Self::Spilling => (b'x', ""),
        };
        let text = &text.as_bytes()[..text.len().min(u8::MAX.into())];
        [&[tag, text.len() as u8], text].concat()
    }

    /// A message is sent in one small write, so it arrives whole or not at all.
    pub fn read(source: &mut impl Read) -> io::Result<Self> {
        let mut head = [0; 2];
        source.read_exact(&mut head)?;
        let mut text = vec![0; head[1].into()];
        source.read_exact(&mut text)?;
        Ok(match head[0] {
            b'b' => Self::Builder(crate::text::printable(&text).parse().unwrap_or(0)),
            b'c' => Self::QueuesFor(crate::text::printable(&text).parse().unwrap_or(0)),
            b'w' => Self::Waiting(crate::text::printable(&text)),
            b'r' => Self::Refused(crate::text::printable(&text)),
            b's' => Self::Started,
            b'g' => Self::Grown,
            b'h' => Self::Hung,
            b'x' => Self::Spilling,
            _ => Self::Failed,
        })
    }
}
