//! The pools that tickets come from.

use std::ops::{Index, IndexMut};

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};
use strum::{EnumCount, EnumString, FromRepr, IntoStaticStr, VariantArray};

/// By rank. Whoever holds a ticket waits only for a higher pool, so nothing can deadlock. The numbers are frozen: other
/// versions read them from our locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, NoUninit, CheckedBitPattern)]
#[derive(EnumCount, EnumString, FromRepr, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[repr(u8)]
pub enum Pool {
    Refs = 0,
    Cache = 1,
    Hosting = 2,
    PackObjects = 3,
}

impl Pool {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::VARIANTS.iter().copied()
    }

    pub fn name(self) -> &'static str {
        self.into()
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
