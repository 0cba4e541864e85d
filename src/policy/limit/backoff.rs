//! The signs of overload that make `aimd` halve its limit. A signal that is unknown is no event.

use std::fmt;

use strum::{EnumCount, VariantNames};

use super::sample::Sample;
use crate::text::percent;

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Signal {
    Memory,
    OomKill,
    CpuThrottled,
    CpuPressure,
    MemoryPressure,
    IoPressure,
    CpuSaturated,
}

/// The share at which each signal fires; `None` turns it off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Thresholds {
    pub memory: Option<f64>,
    pub oom_kill: bool,
    pub cpu_throttled: Option<f64>,
    pub cpu_pressure: Option<f64>,
    pub memory_pressure: Option<f64>,
    pub io_pressure: Option<f64>,
    pub cpu_saturated: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BackoffEvent {
    pub signal: Signal,
    share: f64,
}

impl fmt::Display for BackoffEvent {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let share = percent(self.share);
        match self.signal {
            Signal::Memory => write!(out, "memory {share} full"),
            Signal::OomKill => write!(out, "an OOM kill"),
            Signal::CpuThrottled => write!(out, "cpu throttled {share}"),
            Signal::CpuPressure => write!(out, "cpu pressure {share}"),
            Signal::MemoryPressure => write!(out, "memory pressure {share}"),
            Signal::IoPressure => write!(out, "io pressure {share}"),
            Signal::CpuSaturated => write!(out, "cpu saturated {share}"),
        }
    }
}

impl Thresholds {
    pub fn events(&self, round: &Sample) -> Vec<BackoffEvent> {
        let killed = round.oom_kills.filter(|&kills| kills > 0).map(|_| 1.0);
        // A busy CPU with nobody waiting for it is healthy. CPU use counts only where there is no PSI to
        // show whether anybody waits.
        let saturation = if round.cpu_pressure.is_none() { round.cpu } else { None };
        [
            (Signal::Memory, round.memory, self.memory),
            (Signal::OomKill, killed, self.oom_kill.then_some(1.0)),
            // Gitaly fires on throttling for over half of the round, not for exactly half.
            (Signal::CpuThrottled, round.throttled, self.cpu_throttled.map(f64::next_up)),
            (Signal::CpuPressure, round.cpu_pressure, self.cpu_pressure),
            (Signal::MemoryPressure, round.memory_pressure, self.memory_pressure),
            (Signal::IoPressure, round.io_pressure, self.io_pressure),
            (Signal::CpuSaturated, saturation, self.cpu_saturated),
        ]
        .into_iter()
        .filter_map(|(signal, share, threshold)| {
            (share? >= threshold?).then_some(BackoffEvent { signal, share: share? })
        })
        .collect()
    }
}
