#![no_main]

use git_throttle::config::{Config, Machine};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let machine = Machine { cpus: 4.0, memory: 8 << 30, search_engines: 0 };
    let (plan, _) = Config::of_properties(bytes).explain(&machine);
    for (_, pool) in plan.pools() {
        let (min, max) = pool.rules.strategy.range();
        assert!(0 < min && min <= max && !pool.rules.interval.is_zero());
    }
    assert!(plan.faults.iter().all(|fault| !fault.cause.contains(char::is_control)));
});
