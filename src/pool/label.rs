//! Who and what each seat is, for display. Admission never reads these.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable};
use nix::fcntl::OFlag;

use super::layout::LABELS;
use super::request::Request;
use crate::host::accounts::Accounts;
use crate::sys::folder::Folder;
use crate::text::unpadded;

/// Stands at the same index as its seat. Texts are padded with zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Label {
    /// Tells this seat's label from an earlier occupant's.
    id: u64,
    uid: u32,
    service: [u8; 20],
    client: [u8; 64],
    repo: [u8; 160],
}

/// Keeps the end of a text that is too long: that is where repositories differ.
fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    let tail = &text[text.len().saturating_sub(N)..];
    let mut field = [0; N];
    field[..tail.len()].copy_from_slice(tail);
    field
}

impl Label {
    pub fn write(folder: &Folder, index: usize, id: u64, request: &Request) {
        let label = Self {
            id,
            uid: request.uid,
            service: padded(request.service.as_bytes()),
            client: padded(&request.client),
            repo: padded(&request.repo),
        };
        let offset = (index * size_of::<Self>()) as u64;
        let _ =
            folder.shared_file(LABELS).and_then(|file| file.write_all_at(bytemuck::bytes_of(&label), offset));
    }

    pub fn read_all(folder: &Folder, count: usize) -> Vec<Self> {
        let mut labels = vec![Self::zeroed(); count];
        let read = |file: File| file.read_at(bytemuck::cast_slice_mut(&mut labels), 0);
        let _ = folder.file(LABELS, OFlag::O_RDONLY).and_then(read);
        labels
    }

    /// Service, client and repository of the seat `id`, safe to show.
    pub fn texts(&self, id: u64, accounts: &Accounts) -> [String; 3] {
        if self.id != id {
            return ["unknown", "unknown", ""].map(str::to_owned);
        }
        let client = if self.client[0] == 0 { accounts.name(self.uid) } else { unpadded(&self.client) };
        [unpadded(&self.service), client, unpadded(&self.repo)]
    }
}
