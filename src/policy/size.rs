//! An amount of memory that fits in what a record has to spare.

/// Seven bits: whole MiB up to 16, and then eight steps to each doubling. It rounds down, and stops at 240 GiB.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RoughSize(pub u8);

impl RoughSize {
    pub fn of(bytes: u64) -> Self {
        let mib = bytes >> 20;
        let shift = (mib | 8).ilog2() - 3;
        Self((u64::from(shift) * 8 + (mib >> shift)).min(127) as u8)
    }

    pub fn bytes(self) -> u64 {
        let shift = (self.0 / 8).saturating_sub(1);
        u64::from(self.0 - shift * 8) << (shift + 20)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_loses_less_than_an_eighth() {
        for bytes in (0..240 << 10).map(|mib: u64| mib << 20) {
            assert!((bytes - bytes / 8..=bytes).contains(&RoughSize::of(bytes).bytes()), "{bytes}");
        }
        assert_eq!(RoughSize::of(u64::MAX).bytes(), 240 << 30);
    }
}
