//! Who and what each entry is, for display. Admission never reads these.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable};
use nix::fcntl::OFlag;

use crate::host::accounts::Accounts;
use crate::policy::entry::Entry;
use crate::policy::operation::{Operation, OperationId};
use crate::sys::folder::Folder;
use crate::text::unpadded;

const LABELS: &str = "labels.v2";

/// Stands at the same index as its seat. Texts are padded with zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Label {
    /// Tells this entry's label from that of an earlier one in the same seat.
    entry: u64,
    operation: u64,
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
    pub fn write(folder: &Folder, seat: usize, entry: &Entry, operation: &Operation) {
        let label = Self {
            entry: entry.id,
            operation: operation.id.0,
            uid: operation.uid,
            service: padded(operation.service_at(entry.stage).as_bytes()),
            client: padded(&operation.client),
            repo: padded(&operation.repo),
        };
        let offset = (seat * size_of::<Self>()) as u64;
        let _ =
            folder.shared_file(LABELS).and_then(|file| file.write_all_at(bytemuck::bytes_of(&label), offset));
    }

    pub fn read_all(folder: &Folder, count: usize) -> Vec<Self> {
        let mut labels = vec![Self::zeroed(); count];
        let read = |file: File| file.read_at(bytemuck::cast_slice_mut(&mut labels), 0);
        let _ = folder.file(LABELS, OFlag::O_RDONLY).and_then(read);
        labels
    }

    /// The operation's id, service, client and repository, safe to show.
    pub fn texts(&self, entry: &Entry, accounts: &Accounts) -> [String; 4] {
        if self.entry != entry.id {
            return ["unknown", "unknown", "unknown", ""].map(str::to_owned);
        }
        let client = if self.client[0] == 0 { accounts.name(self.uid) } else { unpadded(&self.client) };
        [OperationId(self.operation).to_string(), unpadded(&self.service), client, unpadded(&self.repo)]
    }
}
