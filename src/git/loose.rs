//! Reading a loose object of the repository in the current folder. A small push leaves its objects loose, and to read a
//! few of them costs less than to start git.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use flate2::read::ZlibDecoder;

use super::pack_file::{self, Hash, Id};

const LONGEST_PREAMBLE: usize = 32;

pub struct Loose {
    id: Id,
    /// `blob`, `tree`, `commit` or `tag`.
    pub kind: String,
    pub size: u64,
    content: BufReader<ZlibDecoder<File>>,
}

impl Loose {
    /// `None` if the object is packed, borrowed or unreadable.
    pub fn open(id: Id) -> Option<Self> {
        let name = id.to_string();
        let file = File::open(format!("objects/{}/{}", &name[..2], &name[2..])).ok()?;
        let mut content = BufReader::with_capacity(LONGEST_PREAMBLE, ZlibDecoder::new(file));
        let mut preamble = Vec::new();
        content.by_ref().take(LONGEST_PREAMBLE as u64).read_until(0, &mut preamble).ok()?;
        let (kind, size) = str::from_utf8(preamble.strip_suffix(&[0])?).ok()?.split_once(' ')?;
        Some(Self { id, kind: kind.into(), size: size.parse().ok()?, content })
    }

    /// The object as it lies in a pack. `None` if it is damaged.
    pub fn packed(self, hash: Hash) -> Option<Vec<u8>> {
        let mut content = Vec::new();
        self.content.take(self.size).read_to_end(&mut content).ok()?;
        let (id, bytes) = pack_file::whole_object(&self.kind, &content, hash)?;
        (id == self.id).then_some(bytes)
    }
}
