//! The most memory and time that one pack may take.

use std::time::{Duration, Instant};

use super::interrupt;
use crate::config::Ceilings;
use crate::host::process::usage;
use crate::text;

/// Memory is measured this often. Git can grow by a few tens of megabytes in that time.
const MEASURE_EVERY: Duration = Duration::from_millis(20);

pub struct Watch {
    ceilings: Ceilings,
    is_enforcing: bool,
    /// Whether a ceiling has been met, and the pack let go on.
    pub was_spared: bool,
    started: Instant,
    measured: Instant,
    /// The line for the client, once a ceiling has been met.
    pub breach: Option<String>,
}

impl Watch {
    pub fn new(ceilings: Ceilings, is_enforcing: bool) -> Self {
        Self {
            ceilings,
            is_enforcing,
            was_spared: false,
            started: Instant::now(),
            measured: Instant::now(),
            breach: None,
        }
    }

    pub fn until_next_look(&self) -> Duration {
        let memory = self.ceilings.max_memory.map(|_| MEASURE_EVERY.saturating_sub(self.measured.elapsed()));
        let time = self.ceilings.max_time.map(|most| most.saturating_sub(self.started.elapsed()));
        memory.into_iter().chain(time).min().unwrap_or(Duration::MAX)
    }

    /// If `child` and its descendants have met a ceiling, ends them and returns true.
    pub fn enforce(&mut self, child: u32) -> bool {
        if !self.until_next_look().is_zero() {
            return false;
        }
        self.measured = Instant::now();
        let memory = (self.ceilings.max_memory)
            .filter(|&most| usage(child).is_some_and(|usage| usage.memory_bytes > most))
            .map(|most| ("memory", text::size(most)));
        let time = self.ceilings.max_time.filter(|&most| self.started.elapsed() >= most);
        let Some((what, most)) = memory.or(time.map(|most| ("time", text::duration(most)))) else {
            return false;
        };
        if !self.is_enforcing {
            (self.ceilings, self.was_spared) = (Ceilings::default(), true);
            return false;
        }
        self.breach = Some(format!(
            "this fetch needs more {what} than the server allows (max_{what} is {most}); ask for less, as with --depth or --filter"
        ));
        interrupt::own_child(child);
        true
    }
}
