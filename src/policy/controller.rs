//! Turns a stream of samples into a pool's limit, by whichever strategy is in force.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::backoff::Event;
use super::rules::{Rules, Strategy};
use super::sample::{Round, Sample};
use super::{adaptive, aimd};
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
    pub fn observe(&mut self, rules: &Rules, sample: &Sample) -> Vec<Event> {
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
                let cpu = sample.cpu.filter(|_| held_by_limit);
                // What was measured under the old limit says nothing of the new one.
                cpu.and_then(|cpu| adaptive::early_rise(settings, self.limit, cpu))
                    .inspect(|_| self.round = Round::zeroed())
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
