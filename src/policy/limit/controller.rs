//! Turns a stream of samples into a pool's limit, by whichever strategy is in force.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::backoff::BackoffEvent;
use super::sample::{Round, Sample};
use super::{adaptive, aimd};
use crate::policy::rules::{Rules, Strategy};
use crate::text;

/// A round may end this much of an interval early, so that jitter cannot make it last two.
const ROUND_ENDS_AT: f64 = 0.95;
/// While clients wait, an adaptive pool looks this many times an interval for an early rise.
const EARLY_LOOKS: u32 = 20;
/// An average over more than a minute, and over this many intervals, says nothing of the present.
const STALE_INTERVALS: f64 = 12.0;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Controller {
    /// Which strategy the state below belongs to; 0 before the first use.
    kind: u32,
    limit: u32,
    round: Round,
    adaptive: adaptive::State,
    aimd: aimd::State,
    /// UTF-8, padded with zeros.
    reason: [u8; 128],
}

impl Controller {
    pub fn limit(&self) -> u32 {
        self.limit
    }

    /// Why the last round ended as it did; `None` if none has ended, as under `fixed`.
    pub fn reason(&self) -> Option<String> {
        Some(text::unpadded(&self.reason)).filter(|reason| !reason.is_empty())
    }

    /// Follows an edit of the configuration: a new strategy starts afresh, a new range clamps.
    pub fn conform(&mut self, strategy: &Strategy) {
        let (kind, start) = match strategy {
            Strategy::Fixed(limit) => (1, *limit),
            Strategy::Adaptive(settings) => (2, settings.min),
            Strategy::Aimd(settings) => (3, settings.initial),
        };
        if self.kind != kind {
            *self = Self { kind, limit: start, ..Self::zeroed() };
        }
        let (min, max) = strategy.range();
        self.limit = self.limit.clamp(min, max);
    }

    /// How long after the last sample the next one is wanted.
    pub fn next_sample(&self, rules: &Rules, clients_wait: bool) -> Duration {
        let passed = Duration::try_from_secs_f64(self.round.seconds).unwrap_or_default();
        let rest = rules.interval.saturating_sub(passed);
        match rules.strategy.with_headroom() {
            Some(settings) if clients_wait && self.limit < settings.max => {
                rest.min((rules.interval / EARLY_LOOKS).max(Duration::from_millis(250)))
            }
            _ => rest,
        }
    }

    /// Takes in one sample, and returns the backoff events that it set off.
    pub fn observe(&mut self, rules: &Rules, sample: &Sample) -> Vec<BackoffEvent> {
        self.conform(&rules.strategy);
        let interval = rules.interval.as_secs_f64();
        let seconds = sample.seconds.unwrap_or(interval);
        self.round.add(sample, seconds);
        let length = self.round.seconds;
        let round = (length >= interval * ROUND_ENDS_AT).then(|| self.round.close(sample));
        let mut events = Vec::new();
        let decision = match (&rules.strategy, round) {
            (Strategy::Adaptive(_), Some(_)) if length > (interval * STALE_INTERVALS).max(60.0) => {
                self.adaptive = Zeroable::zeroed();
                let in_use = sample.running.unwrap_or(0).saturating_add(1);
                let reason = format!("starting over: no sample for {}", text::seconds(length));
                Some((self.limit.min(in_use), reason))
            }
            (Strategy::Adaptive(settings), Some(round)) => Some(match round.cpu {
                Some(cpu) => self.adaptive.round(settings, self.limit, cpu),
                None => (self.limit, "cpu use is unknown".to_owned()),
            }),
            (Strategy::Adaptive(settings), None) => {
                let held_by_limit = sample.queued > Some(0) && sample.running >= Some(self.limit);
                let rise = match sample.cpu {
                    Some(cpu) if held_by_limit => adaptive::early_rise(settings, self.limit, cpu),
                    _ => None,
                };
                if rise.is_some() {
                    // What was measured under the old limit says nothing of the new one.
                    self.round = Round::zeroed();
                }
                rise
            }
            (Strategy::Aimd(settings), Some(round)) => {
                events = settings.thresholds.events(&round);
                Some(self.aimd.round(self.limit, length / interval, &events))
            }
            (Strategy::Aimd(_), None) | (Strategy::Fixed(_), _) => None,
        };
        if let Some((limit, reason)) = decision {
            self.limit = limit;
            self.conform(&rules.strategy);
            let length = reason.len().min(self.reason.len());
            self.reason.fill(0);
            self.reason[..length].copy_from_slice(&reason.as_bytes()[..length]);
        }
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::limit::adaptive::Settings;

    /// The limit every half second for ten minutes, on a machine with endless demand in which each ticket
    /// uses `cores` and other work uses the share `background`.
    fn closed_loop(
        controller: &mut Controller,
        cpus: u32,
        cores: f64,
        background: f64,
        random: &mut fastrand::Rng,
    ) -> Vec<u32> {
        let strategy =
            Strategy::Adaptive(Settings { min: cpus, max: 12 * cpus, target: 0.75, headroom: true });
        let rules = Rules { strategy, interval: Duration::from_secs(5), ..Rules::fixed(1) };
        controller.conform(&strategy);
        let mut running = controller.limit();
        let look = |_| {
            // A rise takes effect at once, and a cut only as work ends.
            running = controller.limit().max(running - running.div_ceil(20));
            let cpu =
                (background + f64::from(running) * cores / f64::from(cpus) + (random.f64() - 0.5) * 0.08)
                    .clamp(0.0, 1.0);
            controller.observe(
                &rules,
                &Sample {
                    seconds: Some(0.5),
                    cpu: Some(cpu),
                    running: Some(running),
                    queued: Some(50),
                    ..Sample::default()
                },
            );
            controller.limit()
        };
        (0..1200).map(look).collect()
    }

    #[test]
    fn the_limit_settles_without_oscillation_on_4_16_and_128_cpus() {
        for (seed, cpus) in (0..5).flat_map(|seed| [4, 16, 128].map(|cpus| (seed, cpus))) {
            let (mut controller, mut random) = (Controller::zeroed(), fastrand::Rng::with_seed(seed));
            // Each spell starts from where the one before left the limit.
            for (cores, background) in
                [(0.2, 0.0), (1.0, 0.0), (0.02, 0.1), (0.1, 0.3), (0.45, 0.0), (0.1, 0.9), (0.58, 0.0)]
            {
                let limits = closed_loop(&mut controller, cpus, cores, background, &mut random);
                let context = format!(
                    "seed {seed}, {cpus} cpus, {cores} cores a ticket: {:?}",
                    limits.iter().step_by(10).collect::<Vec<_>>()
                );
                let mut directions: Vec<bool> = limits
                    .windows(2)
                    .filter(|pair| pair[0] != pair[1])
                    .map(|pair| pair[0] < pair[1])
                    .collect();
                directions.dedup();
                assert!(directions.len() <= 3, "it keeps turning; {context}");
                let (settled, ticket) = (&limits[240..], cores / f64::from(cpus));
                let (low, high) = (*settled.iter().min().unwrap(), *settled.iter().max().unwrap());
                assert!(high - low <= (high / 10).max(1), "it has not settled after two minutes; {context}");
                let cpu = background + f64::from(limits[1199]) * ticket;
                let pinned = if cpu > 0.75 { cpus } else { 12 * cpus };
                assert!(
                    (cpu - 0.75).abs() <= 0.07_f64.max(ticket) || limits[1199] == pinned,
                    "cpu is {cpu}; {context}"
                );
            }
        }
    }
}
