//! The CPU priority at which work runs.

use std::time::Duration;

use super::class::Priority;
use super::entry::{Entry, Flags};
use super::flood::are_alike;
use super::level::Level;
use super::operation::Kind;

/// The weight of this niceness is two fifths of the normal one. At any less, a busy neighbour can slow a clone
/// more than threefold.
const MOST_FOR_SIZE: u8 = 4;
/// For a flood, and for a class of low priority. Its weight is 4%.
pub const MAKING_WAY: u8 = 15;
/// Once work that makes way has starved, another program has the CPU, and a flood does not make way for this long.
pub const STARVED_FOR: Duration = Duration::from_secs(30);
const GRACE_MS: u32 = 3000;

/// `is_in_a_flood` says whether `entry` is part of what crowds its level, or of what the waiters there wait for. Work that is
/// owed plain git's pace is not lowered for its size, since it would fall behind beside whatever is not lowered.
pub fn of(entry: &Entry, level: Level, is_in_a_flood: bool, is_owed_a_pace: impl FnOnce() -> bool) -> u8 {
    // What an operator runs under a ticket keeps the priority that it was given.
    if entry.kind == Kind::Command {
        0
    } else if is_in_a_flood || level.is_heavy() && entry.class.priority == Priority::Low {
        MAKING_WAY
    } else if level.is_heavy() && !is_owed_a_pace() {
        level.0.min(MOST_FOR_SIZE)
    } else {
        0
    }
}

/// Whether a holder that wants the CPU has had it for under a tenth of its time.
pub fn is_starved(entry: &Entry) -> bool {
    entry.niceness == MAKING_WAY
        && !entry.is_idle()
        && entry.measured_at_ms > GRACE_MS.saturating_add(entry.cpu_ms.saturating_mul(10))
}

/// Whether `holder` belongs to the flood that keeps `waiter` waiting. Each comes with its level.
pub fn is_part_of((holder, own): (&Entry, Level), (waiter, level): (&Entry, Level)) -> bool {
    // Lowering cannot be undone. So having waited is no sign in work that may yet outgrow the flood, or has done so.
    let is_of_its_size = own <= level && (own.is_heavy() || !holder.is(Flags::HOLDABLE));
    (are_alike(holder, waiter) || holder.is(Flags::WAITED) && is_of_its_size)
        && holder.class.priority <= waiter.class.priority
}
