//! The kinds of repository that a draw chooses from.

use strum::Display;

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord)]
#[strum(serialize_all = "kebab-case")]
pub enum Shape {
    Tiny,
    Small,
    Medium,
    Large,
    ManyRefs,
    /// One file that takes much memory, and few bytes to send.
    BigFile,
    /// Files that do not compress.
    Assets,
}

#[derive(Clone, Copy)]
pub struct Contents {
    pub commits: usize,
    pub files: usize,
    pub file_bytes: usize,
    pub edits_in_a_commit: usize,
    /// Refs that only point into the main branch, as merged pull requests do.
    pub old_pulls: usize,
    pub big_file_bytes: usize,
    pub assets: usize,
}

pub const ASSET_BYTES: usize = 1 << 20;

impl Shape {
    pub fn contents(self) -> Contents {
        let text = |commits, files, file_bytes, edits_in_a_commit| Contents {
            commits,
            files,
            file_bytes,
            edits_in_a_commit,
            old_pulls: 0,
            big_file_bytes: 0,
            assets: 0,
        };
        let tiny = text(16, 6, 500, 1);
        match self {
            Self::Tiny => tiny,
            Self::Small => text(200, 150, 4_000, 2),
            Self::Medium => text(1_000, 700, 6_000, 3),
            Self::Large => text(3_000, 2_000, 8_000, 4),
            Self::ManyRefs => Contents { old_pulls: 50_000, ..text(200, 20, 1_000, 1) },
            Self::BigFile => Contents { big_file_bytes: 40 << 20, ..tiny },
            Self::Assets => Contents { assets: 6, ..tiny },
        }
    }
}
