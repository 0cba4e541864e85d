//! What the operator's commands see of the pools, and do to them. None of this runs for a client's request.

pub mod blocking;
pub mod budgets;
pub mod cancel;
pub mod forgetting;
pub mod pausing;
pub mod snapshot;
