//! What the machine did over a stretch of time.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

/// Shares run from 0 to 1. `None` is unknown, which is not zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub seconds: Option<f64>,
    pub cpu: Option<f64>,
    /// Memory that cannot be reclaimed, as a share of the tightest limit.
    pub memory: Option<f64>,
    /// Time that a cgroup spent throttled, as a share of `seconds`.
    pub throttled: Option<f64>,
    pub cpu_pressure: Option<f64>,
    pub memory_pressure: Option<f64>,
    pub io_pressure: Option<f64>,
    pub oom_kills: Option<u64>,
    pub running: Option<u32>,
    pub queued: Option<u32>,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Mean {
    sum: f64,
    seconds: f64,
}

impl Mean {
    fn add(&mut self, share: Option<f64>, seconds: f64) {
        if let Some(share) = share {
            self.sum += share * seconds;
            self.seconds += seconds;
        }
    }

    /// Rounded, so that a share given exactly on a threshold comes back exactly.
    fn get(self) -> Option<f64> {
        (self.seconds > 0.0).then(|| (self.sum / self.seconds * 1e9).round() / 1e9)
    }
}

/// The samples of one round, merged. Pools with different intervals share one stream of samples.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Round {
    pub seconds: f64,
    cpu: Mean,
    throttled: Mean,
    pressure: [Mean; 3],
    oom_kills: u64,
}

impl Round {
    pub fn add(&mut self, sample: &Sample, seconds: f64) {
        self.seconds += seconds;
        self.cpu.add(sample.cpu, seconds);
        self.throttled.add(sample.throttled, seconds);
        let pressures = [sample.cpu_pressure, sample.memory_pressure, sample.io_pressure];
        for (mean, share) in self.pressure.iter_mut().zip(pressures) {
            mean.add(share, seconds);
        }
        self.oom_kills = self.oom_kills.saturating_add(sample.oom_kills.unwrap_or(0));
    }

    /// Ends the round. Rates are averaged over it; levels are those of its `last` sample.
    pub fn close(&mut self, last: &Sample) -> Sample {
        let round = std::mem::replace(self, Self::zeroed());
        let [cpu_pressure, memory_pressure, io_pressure] = round.pressure.map(Mean::get);
        Sample {
            seconds: Some(round.seconds),
            cpu: round.cpu.get(),
            throttled: round.throttled.get(),
            cpu_pressure,
            memory_pressure,
            io_pressure,
            oom_kills: Some(round.oom_kills),
            ..*last
        }
    }
}
