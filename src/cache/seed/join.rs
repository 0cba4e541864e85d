//! Joining a pack from two parts: the remainder, which git builds, and what can be copied from a seed.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use sha2::digest::DynDigest;

use super::folder::{Index, Seed};
use super::listing::Listing;
use super::wanted::git;
use crate::cache::frames::{MOST_DATA, Pointer};
use crate::cache::job::Job;
use crate::cache::part::Part;
use crate::git::pack_file::{self, Base, HEADER_BYTES, Hash, Head};
use crate::git::trailer::Tail;
use crate::sys::fd;

/// Git might have found deltas for all of a remainder, so only its size bounds how much larger than git's own the pack is.
const MOST_REMAINDER: f64 = 0.09;
/// A shorter run of the seed costs less to write into the entry than to point to.
const LEAST_POINTED_TO: usize = 8 << 10;

/// The seed is not as it was written.
#[derive(Debug)]
pub struct DamagedSeed;

impl std::fmt::Display for DamagedSeed {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("the seed is damaged")
    }
}

enum Piece {
    Copy(Range<usize>),
    /// The new head of a delta whose base has moved.
    Head(Vec<u8>),
}

/// What is copied from a seed's pack, in that pack's order.
struct Copied {
    file: File,
    pack: Mmap,
    hash: Hash,
    pieces: Vec<Piece>,
    bytes: usize,
    /// A low estimate for the wanted objects that cannot be copied.
    lacking_bytes: usize,
}

impl Copied {
    /// `None` if the seed's pack is missing or cut short. The seed is then removed.
    fn nothing(seed: &Seed, hash: Hash) -> Option<Self> {
        let open = || {
            let file = seed.open_file(seed.file(".pack")?.0)?;
            let pack = fd::map(&file)?;
            ensure!(pack.len() >= HEADER_BYTES + hash.bytes(), DamagedSeed);
            Ok(Self { file, pack, hash, pieces: Vec::new(), bytes: 0, lacking_bytes: 0 })
        };
        open().inspect_err(|_| seed.discard()).ok()
    }

    /// Where the seed's last object ends.
    fn end(&self) -> usize {
        self.pack.len() - self.hash.bytes()
    }

    fn add(&mut self, range: Range<usize>) {
        self.bytes += range.len();
        match self.pieces.last_mut() {
            Some(Piece::Copy(last)) if last.end == range.start => last.end = range.end,
            _ => self.pieces.push(Piece::Copy(range)),
        }
    }

    /// Adds each wanted object that is whole, or a delta against another that is wanted. Returns, for each position in
    /// `index`, where that object is among the copied bytes. `None` if the pack is damaged. Each of the `new` objects, which
    /// the seed does not have, is taken to be half the median size, since commits and trees are among them.
    fn add_objects(&mut self, index: &Index, is_wanted: &[bool], new: usize) -> Option<Vec<Option<usize>>> {
        let located =
            (0..index.count()).map(|position| Some((index.offset(position).ok()? as usize, position)));
        let mut in_order: Vec<(usize, usize)> = located.collect::<Option<_>>()?;
        in_order.sort_unstable_by_key(|&(offset, _)| offset);
        let ends = in_order.iter().skip(1).map(|&(offset, _)| offset).chain([self.end()]);
        let mut new_offsets: Vec<Option<usize>> = vec![None; index.count()];
        // For each object, the size of the whole one at the start of its chain of deltas.
        let mut whole_bytes: Vec<usize> = vec![0; index.count()];
        let mut sizes = Vec::with_capacity(index.count());
        for (&(offset, position), end) in in_order.iter().zip(ends) {
            let head = Head::parse(self.pack.get(offset..end)?, self.hash)?;
            let base = match head.base {
                None => None,
                Some(Base::Back(distance)) => {
                    let found =
                        in_order.binary_search_by_key(&offset.checked_sub(distance)?, |&(offset, _)| offset);
                    Some(in_order[found.ok()?].1)
                }
                Some(Base::Id(_)) => return None,
            };
            sizes.push(end - offset);
            whole_bytes[position] = base.map_or(end - offset, |base| whole_bytes[base]);
            if !is_wanted[position] {
                continue;
            }
            let new_offset = self.bytes;
            let mut data = offset..end;
            if let Some(base) = base {
                if !is_wanted[base] {
                    self.lacking_bytes += whole_bytes[position];
                    continue;
                }
                let new_base = match new_offsets[base] {
                    Some(base_offset) => Base::Back(new_offset - base_offset),
                    None => Base::Id(index.id(base)),
                };
                if head.base != Some(new_base) {
                    let moved = head.with_base(new_base);
                    data.start += head.length;
                    self.bytes += moved.len();
                    self.pieces.push(Piece::Head(moved));
                }
            }
            self.add(data);
            new_offsets[position] = Some(new_offset);
        }
        if !sizes.is_empty() {
            self.lacking_bytes += new * *sizes.select_nth_unstable(index.count() / 2).1 / 2;
        }
        Some(new_offsets)
    }

    fn write(&self, checksum: u32, writer: &mut Writer) -> Result<()> {
        ensure!(self.file.metadata()?.len() == self.pack.len() as u64, DamagedSeed);
        for piece in &self.pieces {
            match piece {
                Piece::Head(head) => writer.data(head)?,
                Piece::Copy(range) => {
                    let chunks = self.pack[range.clone()].chunks(MOST_DATA);
                    for (offset, bytes) in range.clone().step_by(MOST_DATA).zip(chunks) {
                        writer.seed_bytes(offset as u64, bytes)?;
                    }
                }
            }
        }
        ensure!(crc32fast::hash(&self.pack) == checksum, DamagedSeed);
        Ok(())
    }
}

pub struct Join {
    pub seed: Seed,
    copied: Copied,
    remainder: Listing,
    /// How many objects the whole pack has.
    objects: usize,
}

impl Join {
    /// For a request that wants all of `seed`, and the `rest`.
    pub fn with_all_of(seed: Seed, hash: Hash, remainder: Listing) -> Option<Self> {
        let mut copied = Copied::nothing(&seed, hash)?;
        copied.add(HEADER_BYTES..copied.end());
        let objects = seed.manifest.objects as usize + remainder.objects.len();
        Some(Self { seed, copied, remainder, objects })
    }

    /// For a request that wants the objects in `wanted`, which have these `positions` in the seed's `index`.
    pub fn with_some_of(
        seed: Seed,
        index: &Index,
        hash: Hash,
        wanted: &Listing,
        positions: &[Option<usize>],
    ) -> Option<Self> {
        let mut is_wanted = vec![false; index.count()];
        for &position in positions.iter().flatten() {
            is_wanted[position] = true;
        }
        let mut copied = Copied::nothing(&seed, hash)?;
        let new = positions.iter().filter(|position| position.is_none()).count();
        let Some(new_offsets) = copied.add_objects(index, &is_wanted, new) else {
            seed.discard();
            return None;
        };
        let mut remainder = Listing::default();
        for (object, position) in wanted.objects.iter().zip(positions) {
            if position.is_none_or(|position| new_offsets[position].is_none()) {
                remainder.objects.push(object.clone());
            }
        }
        Some(Self { seed, copied, remainder, objects: wanted.objects.len() })
    }

    /// Writes all frames into the empty `part`, and returns the pack's size. `None` if the pack would be too large.
    pub fn write(&self, job: &mut Job, part: &mut Part) -> Result<Option<u64>> {
        let (name, checksum) = self.seed.file(".pack")?;
        part.add_pointer(&Pointer::Seed { folder: self.seed.name.clone(), pack: name.into() }, &[])?;
        let mut writer = Writer { part, hasher: self.copied.hash.hasher(), pending: Vec::new() };
        writer.data(&pack_file::header(self.objects.try_into().context("the pack has too many objects")?))?;
        let most_bytes = (self.copied.bytes as f64 * MOST_REMAINDER) as usize;
        if self.copied.lacking_bytes > most_bytes {
            return Ok(None);
        }
        let Some(bytes) = self.write_remainder(job, &mut writer, most_bytes)? else { return Ok(None) };
        self.copied.write(checksum, &mut writer)?;
        writer.finish()?;
        Ok(Some((self.copied.bytes + bytes) as u64))
    }

    /// Returns its size. Git is ended once that passes `most_bytes`.
    fn write_remainder(
        &self,
        job: &mut Job,
        writer: &mut Writer,
        most_bytes: usize,
    ) -> Result<Option<usize>> {
        if self.remainder.objects.is_empty() {
            return Ok(Some(0));
        }
        let mut command = git(&["pack-objects", "--quiet", "--stdout", "--delta-base-offset"]);
        if self.remainder.edges.is_none() {
            // Among a few unrelated files, the search for deltas costs much and finds little.
            command.arg("--window=0");
        }
        let (mut header, mut tail, mut bytes) = (Vec::<u8>::new(), Tail::new(self.copied.hash), 0);
        let read = job.read(command, &self.remainder.as_input(), |_, output| {
            let passed = tail.pass(output);
            let (start, objects) = passed.split_at(passed.len().min(HEADER_BYTES - header.len()));
            header.extend(start);
            bytes += objects.len();
            ensure!(bytes <= most_bytes, "the remainder is too large");
            writer.data(objects)
        });
        if bytes > most_bytes {
            return Ok(None);
        }
        read?;
        ensure!(
            pack_file::count(&header) == Some(self.remainder.objects.len() as u64),
            "git has packed other objects"
        );
        Ok(Some(bytes))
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
        if bytes.len() < LEAST_POINTED_TO {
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
