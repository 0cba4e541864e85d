//! The type of a loose object of the repository in the current folder. To read it costs less than to start git.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use flate2::read::ZlibDecoder;

use super::pack_file::Id;

const LONGEST_TYPE: usize = 7;

/// `blob`, `tree`, `commit` or `tag`. `None` if the object is packed, borrowed or unreadable.
pub fn kind(id: Id) -> Option<String> {
    let name = id.to_string();
    let file = File::open(format!("objects/{}/{}", &name[..2], &name[2..])).ok()?;
    let mut kind = Vec::new();
    BufReader::new(ZlibDecoder::new(file).take(LONGEST_TYPE as u64)).read_until(b' ', &mut kind).ok()?;
    String::from_utf8(kind.strip_suffix(b" ")?.into()).ok()
}
