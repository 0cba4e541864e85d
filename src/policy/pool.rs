//! The pools that tickets come from.

use std::ops::{Index, IndexMut};

use bytemuck::{Pod, Zeroable};
use strum::{EnumCount, EnumString, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumString, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Pool {
    Refs,
    Cache,
    Hosting,
    PackObjects,
}

impl Pool {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::VARIANTS.iter().copied()
    }

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The lock order. Whoever holds a ticket waits only for a pool of higher rank, so nothing can deadlock.
    pub fn rank(self) -> u8 {
        match self {
            Self::Refs => 1,
            Self::Cache => 2,
            Self::Hosting => 3,
            Self::PackObjects => 4,
        }
    }
}

/// One value for each pool.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(transparent)]
pub struct PerPool<T>([T; Pool::COUNT]);

impl<T> Index<Pool> for PerPool<T> {
    type Output = T;

    fn index(&self, pool: Pool) -> &T {
        &self.0[pool as usize]
    }
}

impl<T> IndexMut<Pool> for PerPool<T> {
    fn index_mut(&mut self, pool: Pool) -> &mut T {
        &mut self.0[pool as usize]
    }
}
