//! Joining a pack from two parts: the remainder, which git builds, and what can be copied from a seed.

use std::fs::File;
use std::io::{BufReader, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use sha2::digest::DynDigest;

use super::folder::{self, Seed};
use super::wanted::{Listing, git};
use crate::cache::frames::{MOST_DATA, Pointer};
use crate::cache::part::Part;
use crate::cache::runner::Runner;
use crate::git::pack_file::{self, Base, DeltaHead, HEADER_BYTES, Hash, Index};
use crate::git::trailer::Tail;
use crate::sys::folder::Folder;

/// If a remainder cannot have deltas against the seed, only its size bounds how much larger than git's own the pack is.
const MOST_REMAINDER: f64 = 0.09;
/// A shorter run of the seed costs less to write into the entry than to point to.
const LEAST_POINTED_TO: u64 = 8 << 10;

/// The seed is not as it was written.
#[derive(Debug)]
pub struct DamagedSeed;

impl std::fmt::Display for DamagedSeed {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("the seed is damaged")
    }
}

enum Piece {
    Copy(Range<u64>),
    /// The new head of a delta whose base has moved.
    Head(Vec<u8>),
}

pub struct Join {
    pub seed: Seed,
    pack: File,
    hash: Hash,
    /// What comes from the seed, in the seed's order.
    pieces: Vec<Piece>,
    copied_objects: usize,
    copied_bytes: u64,
    pub remainder: Listing,
}

impl Join {
    fn new(cache: &Folder, seed: Seed, hash: Hash, remainder: Listing) -> Result<Self> {
        let pack = folder::open_file(cache, &seed.name, seed.file(".pack")?.0)?;
        Ok(Self { seed, pack, hash, pieces: Vec::new(), copied_objects: 0, copied_bytes: 0, remainder })
    }

    /// Where the seed's last object ends.
    fn end(&self) -> Result<u64> {
        self.pack.metadata()?.len().checked_sub(self.hash.bytes() as u64).context(DamagedSeed)
    }

    /// For a request that wants all of `seed`, and the `remainder`.
    pub fn with_all_of(cache: &Folder, seed: Seed, hash: Hash, remainder: Listing) -> Result<Self> {
        let mut join = Self::new(cache, seed, hash, remainder)?;
        join.copy(HEADER_BYTES as u64..join.end()?);
        join.copied_objects = join.seed.manifest.objects as usize;
        Ok(join)
    }

    /// For a request that wants the objects in `wanted`. An object is copied if the seed has it whole, or as a delta
    /// against another that is wanted.
    pub fn with_some_of(
        cache: &Folder,
        seed: Seed,
        index: &Index,
        hash: Hash,
        wanted: &Listing,
    ) -> Result<Self> {
        let mut join = Self::new(cache, seed, hash, Listing::default())?;
        let positions: Vec<Option<usize>> =
            wanted.objects.iter().map(|object| index.position(&object.id)).collect();
        let mut is_wanted = vec![false; index.count()];
        for &position in positions.iter().flatten() {
            is_wanted[position] = true;
        }
        let new_offsets = join.choose_objects(index, &is_wanted).context(DamagedSeed)?;
        for (object, position) in wanted.objects.iter().zip(positions) {
            if position.is_none_or(|position| new_offsets[position].is_none()) {
                join.remainder.objects.push(object.clone());
            }
        }
        Ok(join)
    }

    /// Returns, for each position in `index`, where that object is among the copied bytes.
    fn choose_objects(&mut self, index: &Index, is_wanted: &[bool]) -> Result<Vec<Option<u64>>> {
        let located = (0..index.count()).map(|position| Ok((index.offset(position)?, position)));
        let mut in_order: Vec<(u64, usize)> = located.collect::<Result<_>>()?;
        in_order.sort_unstable();
        let ends = in_order.iter().skip(1).map(|&(offset, _)| offset).chain([self.end()?]);
        let mut pack = BufReader::new(self.pack.try_clone()?);
        let mut new_offsets = vec![None; index.count()];
        let mut read_to = pack.seek(SeekFrom::Start(0))?;
        for (&(offset, position), end) in in_order.iter().zip(ends) {
            if !is_wanted[position] {
                continue;
            }
            pack.seek_relative(offset as i64 - read_to as i64)?;
            // The limit is there only to count the bytes that are read.
            let mut counted = std::io::Read::take(&mut pack, u64::MAX);
            let head = DeltaHead::read(&mut counted)?;
            read_to = offset + (u64::MAX - counted.limit());
            let new_offset = self.copied_bytes;
            let mut data = offset..end;
            if let Some(head) = head {
                let base_offset = offset.checked_sub(head.distance).context(DamagedSeed)?;
                let found = in_order.binary_search_by_key(&base_offset, |&(offset, _)| offset);
                let base = in_order[found.ok().context(DamagedSeed)?].1;
                if !is_wanted[base] {
                    continue;
                }
                let distance = new_offsets[base].map(|base_offset: u64| new_offset - base_offset);
                if distance != Some(head.distance) {
                    let moved = head.with_base(distance.map_or(Base::Id(index.id(base)), Base::Back));
                    self.copied_bytes += moved.len() as u64;
                    self.pieces.push(Piece::Head(moved));
                    data.start += head.length;
                }
            }
            ensure!(data.start < data.end, DamagedSeed);
            self.copy(data);
            self.copied_objects += 1;
            new_offsets[position] = Some(new_offset);
        }
        Ok(new_offsets)
    }

    fn copy(&mut self, range: Range<u64>) {
        self.copied_bytes += range.end.saturating_sub(range.start);
        match self.pieces.last_mut() {
            Some(Piece::Copy(last)) if last.end == range.start => last.end = range.end,
            _ => self.pieces.push(Piece::Copy(range)),
        }
    }

    /// Writes the whole entry into the empty `part`. Returns false if the pack would be too large.
    pub fn write(&self, runner: &mut Runner, part: &mut Part) -> Result<bool> {
        let (name, checksum) = self.seed.file(".pack")?;
        part.add_pointer(&Pointer::Seed { folder: self.seed.name.clone(), pack: name.into() }, &[])?;
        let mut writer = Writer { part, hasher: self.hash.hasher(), pending: Vec::new() };
        writer.data(&pack_file::header((self.copied_objects + self.remainder.objects.len()).try_into()?))?;
        if !self.write_remainder(runner, &mut writer)? {
            return Ok(false);
        }
        let mut seed_reader = SeedReader::new(&self.pack);
        for piece in &self.pieces {
            match piece {
                Piece::Head(head) => writer.data(head)?,
                Piece::Copy(range) => {
                    seed_reader.read_to(range.start, |_, _| Ok(()))?;
                    seed_reader.read_to(range.end, |offset, bytes| writer.seed_bytes(offset, bytes))?;
                }
            }
        }
        seed_reader.read_to(self.pack.metadata()?.len(), |_, _| Ok(()))?;
        ensure!(seed_reader.checksum.finalize() == checksum, DamagedSeed);
        writer.finish()?;
        Ok(true)
    }

    fn write_remainder(&self, runner: &mut Runner, writer: &mut Writer) -> Result<bool> {
        if self.remainder.objects.is_empty() {
            return Ok(true);
        }
        let mut command = git(&["pack-objects", "--quiet", "--stdout", "--delta-base-offset"]);
        let is_thin = self.remainder.edges.is_some();
        let most_bytes = if is_thin { u64::MAX } else { (self.copied_bytes as f64 * MOST_REMAINDER) as u64 };
        if !is_thin {
            // Among a few unrelated files, the search for deltas costs much and finds little.
            command.arg("--window=0");
        }
        let mut header = Vec::<u8>::new();
        let mut tail = Tail::new(self.hash);
        let mut bytes = 0;
        let read = runner.read(command, &self.remainder.as_input(), |_, output| {
            let passed = tail.pass(output);
            let (start, objects) = passed.split_at(passed.len().min(HEADER_BYTES - header.len()));
            header.extend(start);
            bytes += objects.len() as u64;
            ensure!(bytes <= most_bytes, "the remainder is too large");
            writer.data(objects)
        });
        if bytes > most_bytes {
            return Ok(false);
        }
        read?;
        ensure!(
            header == pack_file::header(self.remainder.objects.len() as u32),
            "git has packed other objects"
        );
        Ok(true)
    }
}

/// Reads a seed's pack once from start to end, so that its checksum is that of the very bytes that were copied.
struct SeedReader<'a> {
    pack: &'a File,
    checksum: crc32fast::Hasher,
    buffer: Vec<u8>,
    /// Which bytes of the pack are in the buffer, and how far they have been handed out.
    buffered: Range<u64>,
    offset: u64,
}

impl<'a> SeedReader<'a> {
    fn new(pack: &'a File) -> Self {
        Self {
            pack,
            checksum: crc32fast::Hasher::new(),
            buffer: vec![0; MOST_DATA],
            buffered: 0..0,
            offset: 0,
        }
    }

    fn read_to(&mut self, end: u64, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        while self.offset < end {
            if self.offset == self.buffered.end {
                let length = self.pack.read_at(&mut self.buffer, self.offset)?;
                ensure!(length > 0, DamagedSeed);
                self.checksum.update(&self.buffer[..length]);
                self.buffered = self.offset..self.offset + length as u64;
            }
            let stop = end.min(self.buffered.end);
            let within = (self.offset - self.buffered.start) as usize..(stop - self.buffered.start) as usize;
            take(self.offset, &self.buffer[within])?;
            self.offset = stop;
        }
        Ok(())
    }
}

/// Turns the bytes of the new pack into frames, and adds its trailer.
struct Writer<'w, 'a> {
    part: &'w mut Part<'a>,
    hasher: Box<dyn DynDigest>,
    pending: Vec<u8>,
}

impl Writer<'_, '_> {
    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.pending.extend(bytes);
        if self.pending.len() >= MOST_DATA { self.flush() } else { Ok(()) }
    }

    fn seed_bytes(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        if (bytes.len() as u64) < LEAST_POINTED_TO {
            return self.data(bytes);
        }
        self.flush()?;
        self.hasher.update(bytes);
        self.part.add_pointer(&Pointer::Range(offset..offset + bytes.len() as u64), bytes)
    }

    fn flush(&mut self) -> Result<()> {
        for chunk in self.pending.chunks(MOST_DATA) {
            self.part.add_data(chunk)?;
        }
        self.pending.clear();
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        self.pending.extend(self.hasher.finalize_reset());
        self.flush()?;
        self.part.add_data(&[])
    }
}
