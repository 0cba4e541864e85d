//! The cache's part in a probe, which asks for no pack.

use crate::cache::Store;
use crate::config::Mode;
use crate::pool::probe;
use crate::setup::Setup;

pub fn try_the_cache(setup: &Setup) {
    let general = &setup.config.general;
    if general.cache.enabled
        && general.mode == Mode::Enforce
        && probe::is_one()
        && let Err(error) = Store::open(&general.cache).and_then(|store| store.rehearse())
    {
        probe::report_cache_fault(&error);
    }
}
