//! Who and what each entry is, for the operator's commands and the history. The scheduler never reads these.

use std::fs::File;
use std::net::IpAddr;
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable};
use nix::fcntl::OFlag;

use crate::config::LONGEST_NAME;
use crate::history::notes::Notes;
use crate::host::accounts::Accounts;
use crate::policy::entry::Entry;
use crate::policy::operation::{Operation, OperationId};
use crate::policy::pattern::Requester;
use crate::sys::folder::Folder;
use crate::text::{padded, unpadded};

const LABELS: &str = "labels.v4";

/// Stands at the same index as its seat. Texts are padded with zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Label {
    /// Tells this entry's label from that of an earlier one in the same seat.
    entry: u64,
    operation: u64,
    pub notes: Notes,
    uid: u32,
    service: [u8; 20],
    /// As IPv6; all zeros if there is none.
    address: [u8; 16],
    class: [u8; LONGEST_NAME],
    client: [u8; 128],
    repo: [u8; 256],
    agent: [u8; 256],
}

fn offset_of_seat(seat: usize) -> u64 {
    (seat * size_of::<Label>()) as u64
}

impl Label {
    pub fn new(operation: &Operation, class: &str, notes: Notes) -> Self {
        Self {
            entry: 0,
            notes,
            operation: operation.id.0,
            uid: operation.uid,
            service: padded(operation.service.as_bytes()),
            address: operation.address.map_or([0; 16], |address| match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            }),
            class: padded(class.as_bytes()),
            client: padded(&operation.client),
            repo: padded(&operation.repo),
            agent: padded(&operation.agent),
        }
    }

    pub fn write(self, folder: &Folder, seat: usize, entry: &Entry) {
        let label = Self { entry: entry.id, ..self };
        let offset = offset_of_seat(seat);
        let _ =
            folder.shared_file(LABELS).and_then(|file| file.write_all_at(bytemuck::bytes_of(&label), offset));
    }

    pub fn read(folder: &Folder, seat: usize, entry: &Entry) -> Option<Self> {
        let file = folder.file(LABELS, OFlag::O_RDONLY).ok()?;
        let mut label = Self::zeroed();
        file.read_exact_at(bytemuck::bytes_of_mut(&mut label), offset_of_seat(seat)).ok()?;
        label.is_of(entry).then_some(label)
    }

    /// Returns the label as it is after the change.
    pub fn update(
        folder: &Folder,
        seat: usize,
        entry: &Entry,
        change: impl FnOnce(&mut Notes),
    ) -> Option<Self> {
        let mut label = Self::read(folder, seat, entry)?;
        change(&mut label.notes);
        label.write(folder, seat, entry);
        Some(label)
    }

    /// Whether its client is known only as a Unix user.
    pub fn is_unnamed(&self) -> bool {
        self.client[0] == 0
    }

    pub fn read_all(folder: &Folder, count: usize) -> Vec<Self> {
        let mut labels = vec![Self::zeroed(); count];
        let read = |file: File| file.read_at(bytemuck::cast_slice_mut(&mut labels), 0);
        let _ = folder.file(LABELS, OFlag::O_RDONLY).and_then(read);
        labels
    }

    /// Every label in the file, including those that are left over from entries of the past.
    pub fn read_file(folder: &Folder) -> Vec<Self> {
        Self::read_all(
            folder,
            folder.stat(LABELS).map_or(0, |status| status.st_size as usize / size_of::<Self>()),
        )
    }

    pub fn erase(folder: &Folder, seat: usize) -> std::io::Result<()> {
        folder.shared_file(LABELS)?.write_all_at(bytemuck::bytes_of(&Self::zeroed()), offset_of_seat(seat))
    }

    pub fn is_of(&self, entry: &Entry) -> bool {
        self.entry == entry.id
    }

    pub fn operation(&self) -> OperationId {
        OperationId(self.operation)
    }

    pub fn class(&self) -> String {
        unpadded(&self.class)
    }

    pub fn requester(&self, accounts: &Accounts) -> Requester {
        Requester {
            client: if self.is_unnamed() { accounts.name(self.uid) } else { unpadded(&self.client) },
            address: (self.address != [0; 16]).then(|| IpAddr::from(self.address).to_canonical()),
            repo: unpadded(&self.repo),
            service: unpadded(&self.service),
            agent: unpadded(&self.agent),
            class: self.class(),
            is_anonymous: self.notes.is_anonymous != 0,
        }
    }
}
