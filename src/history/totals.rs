//! Running totals by class and kind, for the metrics. They are in the state folder, and end with it.

use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};

use super::record::{Record, RecordKind};
use crate::sys::folder::Folder;
use crate::sys::lock::flock_within;

/// The name changes with the layout of [`Totals`].
const NAME: &str = "totals.v1";
const LOCK_PATIENCE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Total {
    pub class: String,
    pub kind: RecordKind,
    pub operations: u64,
    /// `None` until an operation has been measured.
    pub cpu_seconds: Option<f64>,
    pub bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Totals(pub Vec<Total>);

impl Totals {
    /// Returns the file too, which is locked until it is dropped.
    fn open(folder: &Folder, flags: OFlag) -> io::Result<(Self, std::fs::File)> {
        let mut file = folder.file(NAME, flags)?;
        let mut bytes = Vec::with_capacity(1024);
        // Without the lock, the worst is a count that is short.
        flock_within(&file, LOCK_PATIENCE)?;
        file.read_to_end(&mut bytes)?;
        Ok((postcard::from_bytes(&bytes).unwrap_or_default(), file))
    }

    pub fn read(folder: &Folder) -> Self {
        Self::open(folder, OFlag::O_RDONLY).map(|(totals, _)| totals).unwrap_or_default()
    }

    pub fn add(folder: &Folder, records: &[Record]) -> io::Result<()> {
        let (Self(mut totals), file) = Self::open(folder, OFlag::O_RDWR | OFlag::O_CREAT)?;
        for Record { class, kind, cpu, bytes, extra, .. } in records {
            let index = totals
                .iter()
                .position(|total| (&total.class[..], total.kind) == (class, *kind))
                .unwrap_or_else(|| {
                    totals.push(Total {
                        class: class.to_string(),
                        kind: *kind,
                        operations: 0,
                        cpu_seconds: None,
                        bytes: None,
                    });
                    totals.len() - 1
                });
            let total = &mut totals[index];
            total.operations += u64::from(!extra);
            if let Some(cpu) = *cpu {
                total.cpu_seconds = Some(total.cpu_seconds.map_or(cpu, |sum| sum + cpu));
            }
            if let Some(bytes) = *bytes {
                total.bytes = Some(total.bytes.unwrap_or(0).saturating_add(bytes));
            }
        }
        file.write_all_at(&postcard::to_stdvec(&totals).map_err(io::Error::other)?, 0)
    }
}
