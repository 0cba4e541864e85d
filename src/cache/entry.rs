//! Checking a stored pack, and sending it to `upload-pack`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::frames::{self, MOST_DATA, Pointer};
use super::in_use::InUse;
use super::sealed;
use crate::git::pack_stamp::PackStamp;
use crate::sys::fd;
use crate::sys::folder::Folder;

/// What follows an entry's last frame.
#[derive(Clone, Serialize, Deserialize)]
pub struct Footer {
    /// What plain git needs for this pack.
    pub price: Duration,
    pub packs: PackStamp,
}

/// A pack in the cache, which may still be growing, and how far it has been read.
pub struct Entry<'a> {
    cache: &'a Folder,
    pub(super) own: InUse<'a>,
    /// The seed's pack, which the entry's frames point into.
    seed: Option<(File, InUse<'a>)>,
    next_frame: u64,
    /// What is left of the present frame.
    unsent: Piece,
    pub sent_bytes: u64,
    /// Whether the file had no room for the end of the pack, which has been sent past it.
    pub(super) was_ended_past_it: bool,
}

#[derive(PartialEq)]
pub enum Reached {
    FullOutput,
    EndOfFile,
    EndOfPack,
}

#[derive(Default)]
struct Piece {
    is_in_seed: bool,
    range: Range<u64>,
    checksum: u32,
}

impl<'a> Entry<'a> {
    pub(super) fn open(cache: &'a Folder, name: &str) -> io::Result<Self> {
        let own = InUse::open(cache, name)?;
        Ok(Self {
            cache,
            own,
            seed: None,
            next_frame: 0,
            unsent: Piece::default(),
            sent_bytes: 0,
            was_ended_past_it: false,
        })
    }

    /// The bytes of the frame at `offset`, which is moved past it. `None` if the file ends before. The last is empty.
    fn piece_at(&mut self, offset: &mut u64) -> Result<Option<Piece>> {
        while let Some(frame) = frames::locate(&self.own.file, *offset) {
            *offset = frame.body.end;
            let checksum = frame.checksum;
            match frame.pointer {
                None => return Ok(Some(Piece { is_in_seed: false, range: frame.body, checksum })),
                Some(Pointer::Range(range)) => return Ok(Some(Piece { is_in_seed: true, range, checksum })),
                Some(Pointer::Seed { folder, pack }) if self.seed.is_none() => {
                    self.seed = Some(super::seed::folder::open_file(self.cache, &folder, &pack)?)
                }
                Some(Pointer::Seed { .. }) => {}
            }
        }
        Ok(None)
    }

    fn file(&self, is_in_seed: bool) -> Result<&File> {
        Ok(if is_in_seed { &self.seed.as_ref().context("no seed is named")?.0 } else { &self.own.file })
    }

    /// Gives `take` the whole pack, checking it from the key's `salt` on.
    pub(super) fn read(
        &mut self,
        salt: u32,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<Footer> {
        let (mut offset, mut checksum) = (0, salt);
        let mut buffer = vec![0; MOST_DATA];
        loop {
            let piece = self.piece_at(&mut offset)?.context("the entry is cut short")?;
            let length = piece.range.end.wrapping_sub(piece.range.start) as usize;
            let data = buffer.get_mut(..length).context("a frame is too long")?;
            self.file(piece.is_in_seed)?.read_exact_at(data, piece.range.start)?;
            checksum = frames::advance(checksum, data);
            ensure!(checksum == piece.checksum, "the entry is damaged");
            if data.is_empty() {
                break;
            }
            take(data)?;
        }
        buffer.resize(self.own.file.metadata()?.len().saturating_sub(offset) as usize, 0);
        self.own.file.read_exact_at(&mut buffer, offset)?;
        sealed::decode(&buffer).context("the entry is damaged")
    }

    /// Opens the seed that the entry points into, so that it stays for as long as it is needed.
    pub(super) fn open_its_seed(&mut self) -> Result<()> {
        self.piece_at(&mut 0).map(drop)
    }

    /// Sends what there is of the pack, or what `output` takes if that does not wait.
    pub(super) fn send(&mut self, output: BorrowedFd) -> Result<Reached> {
        loop {
            let mut range = self.unsent.range.clone();
            let sent = fd::send_file(self.file(self.unsent.is_in_seed)?, &mut range, output);
            self.sent_bytes += range.start - self.unsent.range.start;
            self.unsent.range = range;
            match sent {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Reached::FullOutput),
                sent => sent?,
            }
            let mut offset = self.next_frame;
            match self.piece_at(&mut offset)? {
                None if self.was_ended_past_it => return Ok(Reached::EndOfPack),
                None => return Ok(Reached::EndOfFile),
                Some(piece) if piece.range.is_empty() => return Ok(Reached::EndOfPack),
                Some(piece) => (self.next_frame, self.unsent) = (offset, piece),
            }
        }
    }
}
