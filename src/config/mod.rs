//! Two file formats in, one checked model out.
//!
//! A fault never stops a load: the setting falls back, and the fault is kept for `config` to show.
//! Limits depend on the machine, so they are worked out in a second step, [`Config::plan`].

mod classes;
mod decode;
mod document;
pub mod expression;
mod file;
mod general;
mod gitaly;
mod loaded;
mod overrides;
mod places;
mod plan;
mod planner;
mod properties;
mod reader;
pub mod switch;
mod toml;
mod unauthenticated;
pub mod value;

pub use classes::{Classes, LONGEST_NAME};
pub use file::Source;
pub use general::{CacheSettings, Ceilings, General, HistorySettings, Mode, OnError};
pub use loaded::Config;
pub use places::Places;
pub use plan::{Machine, Plan, PoolPlan};
pub use reader::Setting;
pub use switch::Switch;
