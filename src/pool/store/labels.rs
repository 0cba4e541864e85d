//! Who and what each entry is, for the operator's commands and the history. The scheduler never reads these.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable};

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

    /// Whether its client is known only as a Unix user.
    pub fn is_unnamed(&self) -> bool {
        self.client[0] == 0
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

/// The file of labels. It is opened before the table is locked.
pub struct Labels(File);

impl Labels {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        folder.shared_file(LABELS).map(Self)
    }

    pub fn write(&self, seat: usize, entry: &Entry, label: Label) {
        let label = Label { entry: entry.id, ..label };
        let _ = self.0.write_all_at(bytemuck::bytes_of(&label), offset_of_seat(seat));
    }

    pub fn read(&self, seat: usize, entry: &Entry) -> Option<Label> {
        let mut label = Label::zeroed();
        self.0.read_exact_at(bytemuck::bytes_of_mut(&mut label), offset_of_seat(seat)).ok()?;
        label.is_of(entry).then_some(label)
    }

    /// Returns the label as it is after the change.
    pub fn update(&self, seat: usize, entry: &Entry, change: impl FnOnce(&mut Notes)) -> Option<Label> {
        let mut label = self.read(seat, entry)?;
        change(&mut label.notes);
        self.write(seat, entry, label);
        Some(label)
    }

    pub fn read_first(&self, count: usize) -> Vec<Label> {
        let mut labels = vec![Label::zeroed(); count];
        let _ = self.0.read_at(bytemuck::cast_slice_mut(&mut labels), 0);
        labels
    }

    /// Every label in the file, including those that are left over from entries of the past.
    pub fn read_all(&self) -> Vec<Label> {
        self.read_first(self.0.metadata().map_or(0, |status| status.len() as usize / size_of::<Label>()))
    }

    pub fn erase(&self, seat: usize) -> io::Result<()> {
        self.0.write_all_at(bytemuck::bytes_of(&Label::zeroed()), offset_of_seat(seat))
    }
}
