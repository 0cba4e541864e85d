//! What a client can ask for, and roughly what that costs plain git.

use strum::{Display, VariantArray};

use super::shape::Shape;

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Job {
    Listing,
    Clone,
    Mirror,
    SingleBranch,
    /// A recent commit at depth 1.
    Shallow,
    /// A few new commits, into a full clone.
    Incremental,
    /// A quarter of the history, into a full clone.
    Backlog,
    /// The tip at depth 1, into a shallow clone that is as far behind.
    CatchUp,
    /// More history for a shallow clone.
    Deepen,
    Blobless,
    Treeless,
    /// The files that a blobless clone asks for next.
    Checkout,
    /// The whole main branch.
    Push,
    Archive,
    /// A page that looks for a word in every change.
    SearchPage,
    LogPage,
    BlamePage,
}

/// Estimates, which only size a draw. They are not measured as the rig runs, so that a seed always gives the same draw.
pub struct Estimate {
    pub cpu_seconds: f64,
    pub memory_mib: f64,
    pub sent_mib: f64,
}

impl Job {
    pub fn is_fetch(self) -> bool {
        !matches!(self, Self::Listing | Self::Push | Self::Archive) && !self.is_page()
    }

    pub fn is_page(self) -> bool {
        matches!(self, Self::SearchPage | Self::LogPage | Self::BlamePage)
    }

    pub fn estimate(self, shape: Shape, is_tended: bool) -> Estimate {
        let milliseconds = self.milliseconds()[usize::from(is_tended)][shape as usize];
        let memory_mib = match self {
            _ if milliseconds < 50 => [2; 7],
            Self::SearchPage => [2, 2, 18, 85, 2, 42, 2],
            Self::LogPage => [2, 2, 6, 16, 2, 80, 2],
            _ => [2, 2, 8, 35, 2, 42, 15],
        };
        let sent_mib = match self {
            Self::Clone | Self::Mirror | Self::SingleBranch => [0, 1, 3, 17, 0, 0, 6],
            Self::Shallow | Self::Checkout => [0, 0, 2, 8, 0, 0, 6],
            Self::Backlog | Self::CatchUp | Self::Blobless => [0, 0, 1, 4, 0, 0, 0],
            _ => [0; 7],
        };
        Estimate {
            cpu_seconds: f64::from(milliseconds) / 1e3,
            memory_mib: memory_mib[shape as usize].into(),
            sent_mib: sent_mib[shape as usize].into(),
        }
    }

    /// For each [`Shape`] in order, untended and then tended.
    fn milliseconds(self) -> [[u16; 7]; 2] {
        match self {
            Self::Listing => [[3, 3, 3, 3, 15, 3, 3]; 2],
            Self::Clone | Self::Mirror | Self::SingleBranch => {
                [[18, 190, 780, 5000, 120, 170, 330], [6, 8, 22, 90, 12, 7, 35]]
            }
            Self::Shallow | Self::Checkout => [[7, 80, 340, 1200, 10, 160, 330], [6, 12, 35, 70, 6, 7, 35]],
            Self::Incremental => [[12, 20, 15, 15, 13, 11, 13], [6; 7]],
            Self::Backlog => [[12, 75, 180, 1100, 30, 11, 13], [6, 7, 18, 55, 6, 6, 6]],
            Self::CatchUp => [[8, 30, 130, 700, 10, 8, 8], [6, 16, 110, 420, 7, 6, 6]],
            Self::Deepen => [[9, 120, 70, 120, 60, 8, 10], [7, 15, 60, 130, 10, 6, 6]],
            Self::Blobless => [[14, 90, 80, 230, 85, 13, 15], [6, 6, 10, 25, 6, 6, 6]],
            Self::Treeless => [[11, 45, 30, 60, 45, 11, 11], [6; 7]],
            Self::Push => [[30, 45, 250, 1100, 25, 280, 210]; 2],
            Self::Archive => [[5, 30, 150, 500, 6, 160, 160]; 2],
            Self::SearchPage => [[5, 60, 240, 1200, 30, 75, 10], [4, 17, 120, 600, 6, 70, 10]],
            Self::LogPage => [[5, 70, 85, 160, 45, 150, 10], [4, 30, 70, 120, 9, 140, 8]],
            Self::BlamePage => [[5, 18, 14, 30, 24, 5, 5], [4, 4, 8, 18, 4, 4, 4]],
        }
    }
}
