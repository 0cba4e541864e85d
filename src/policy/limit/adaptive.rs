//! Bitbucket's strategy: keep smoothed CPU use at a target.
//!
//! Each round, with `u` the CPU use of that round:
//!
//! ```text
//! s = (s + median of the last three u) / 2
//! min(s, u) > target + band:  limit = floor(limit * target / min(s, u))
//! max(s, u) < target - band:  limit = floor(limit * min(2, target / max(s, u)))
//! ```
//!
//! The median hides one spike. Steering by whichever of `s` and `u` is nearer the target means that
//! the lag of `s` cannot carry the limit past the point of balance. Where rounding leaves no rise,
//! one more ticket is tried; if that is undone, it is not tried again until the load drops.

use bytemuck::{Pod, Zeroable};

use crate::text::percent;

const BAND: f64 = 0.05;
/// How far CPU use must drop before a ticket that proved one too many is tried again.
const RETRY_DROP: f64 = 0.1;
/// Under this share of the target, a queue need not wait for the end of the round.
const CLEARLY_IDLE: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    pub min: u32,
    pub max: u32,
    pub target: f64,
    /// Whether admission also looks at the load of the moment, which makes early rises safe.
    pub headroom: bool,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct State {
    recent: [f64; 3],
    smoothed: f64,
    /// CPU use when one more ticket was last tried; 0 if the last rise was proportional.
    tried_at: f64,
    /// Whether a cut has followed that try.
    undone: u32,
    primed: u32,
}

fn scaled(limit: u32, factor: f64) -> u32 {
    (f64::from(limit) * factor + 1e-9) as u32
}

impl State {
    /// The limit after a round in which CPU use was `cpu`, and why.
    pub fn round(&mut self, settings: &Settings, limit: u32, cpu: f64) -> (u32, String) {
        self.smooth(cpu);
        let target = settings.target;
        let band = BAND.min((1.0 - target) / 2.0).min(target / 2.0);
        let (low, high) = (self.smoothed.min(cpu), self.smoothed.max(cpu));
        let against = |share: f64, word: &str| {
            format!("cpu {} is {word} the {} target", percent(share), percent(target))
        };
        if low > target + band {
            self.undone = 1;
            (scaled(limit, target / low).min(limit.saturating_sub(1)), against(low, "over"))
        } else if high < target - band {
            (self.rise(limit, target, high), against(high, "under"))
        } else if (cpu - target).abs() <= band {
            (limit, against(cpu, "near"))
        } else {
            (limit, format!("cpu {} has not lasted: smoothed it is {}", percent(cpu), percent(self.smoothed)))
        }
    }

    fn smooth(&mut self, cpu: f64) {
        if self.primed == 0 {
            *self = Self { recent: [cpu; 3], smoothed: cpu, primed: 1, ..Self::zeroed() };
        }
        self.recent = [self.recent[1], self.recent[2], cpu];
        let mut sorted = self.recent;
        sorted.sort_unstable_by(f64::total_cmp);
        self.smoothed = (self.smoothed + sorted[1]) / 2.0;
    }

    fn rise(&mut self, limit: u32, target: f64, cpu: f64) -> u32 {
        let proportional = scaled(limit, (target / cpu).min(2.0));
        if proportional > limit {
            self.tried_at = 0.0;
            self.undone = 0;
            return proportional;
        }
        if self.undone != 0 && self.tried_at > 0.0 && cpu > self.tried_at - RETRY_DROP {
            return limit;
        }
        self.tried_at = cpu;
        self.undone = 0;
        limit.saturating_add(1)
    }
}

/// A rise within a round, for clients who wait on the limit while the CPU clearly idles.
pub fn early_rise(settings: &Settings, limit: u32, cpu: f64) -> Option<(u32, String)> {
    let raised = scaled(limit, (settings.target / cpu).min(4.0)).min(settings.max);
    (settings.headroom && cpu < settings.target * CLEARLY_IDLE && raised > limit)
        .then(|| (raised, format!("clients wait while cpu is only {}", percent(cpu))))
}
