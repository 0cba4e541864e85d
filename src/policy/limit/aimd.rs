//! Gitaly's strategy: additive increase, multiplicative decrease.
//!
//! ```text
//! any backoff event:  limit = floor(limit / 2)
//! otherwise:          limit = limit + 1 for each round that has passed
//! ```

use bytemuck::{Pod, Zeroable};

use super::backoff::{BackoffEvent, Thresholds};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    pub min: u32,
    pub initial: u32,
    pub max: u32,
    pub thresholds: Thresholds,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct State {
    /// The part of a calm round that has passed and has not earned a ticket yet.
    credit: f64,
}

impl State {
    /// The limit after `rounds` intervals, and why. Several pass at once when no process was alive.
    pub fn round(&mut self, limit: u32, rounds: f64, events: &[BackoffEvent]) -> (u32, String) {
        if !events.is_empty() {
            self.credit = 0.0;
            let causes: Vec<String> = events.iter().map(BackoffEvent::to_string).collect();
            return (limit / 2, format!("backoff: {}", causes.join(", ")));
        }
        let earned = (self.credit + rounds + 1e-9).floor().max(1.0);
        self.credit = (self.credit + rounds - earned).max(0.0);
        let reason = match earned as u32 {
            1 => "a calm round".to_owned(),
            count => format!("{count} calm rounds"),
        };
        (limit.saturating_add(earned as u32), reason)
    }
}
