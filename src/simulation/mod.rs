//! Seeded simulations that drive [`crate::policy::machine::step`] itself.
//!
//! `host` runs `traffic` on a model of a server, with the throttle and with plain git, and the tests here compare the
//! two. `promises` throws random events at a `world` of one pool instead, and checks what no sequence of them may break.
//! `scenarios`, `growth` and `scarcity` have fixed sequences for it, and `starvation` floods that never end.

mod growth;
mod host;
mod promises;
mod scarcity;
mod scenarios;
mod starvation;
mod traffic;
mod world;

use std::ops::Range;

use host::{Blindfold, Throttle};
use traffic::Traffic;

/// What a job may take beyond twice its time with plain git: a few looks at the holders.
const ALLOWANCE_MS: u32 = 250;
const SEEDS: Range<u64> = 0..36;

/// The first way in which the throttle fails the traffic of `seed`.
fn judge(seed: u64, generate: fn(u64) -> Traffic, blindfold: Option<Blindfold>) -> Result<(), String> {
    let traffic = generate(seed);
    let plain = host::run(&traffic, None);
    let throttled = host::run(&traffic, Some(Throttle::new(&traffic, blindfold)));
    let host = format!("seed {seed}, {} CPUs", traffic.cpus);
    if throttled.most_memory > traffic.memory {
        return Err(format!("{host}: out of memory, with {} MiB in use", throttled.most_memory >> 20));
    }
    for ((job, plain_ms), took_ms) in traffic.bystanders.iter().zip(plain.took_ms).zip(throttled.took_ms) {
        let plain_ms = plain_ms.expect("plain git refuses nobody");
        if took_ms.is_none_or(|took_ms| took_ms > 2 * plain_ms + ALLOWANCE_MS) {
            return Err(format!(
                "{host}: a bystander took {took_ms:?} ms, and {plain_ms} with plain git: {job:?}"
            ));
        }
    }
    Ok(())
}

#[test]
fn outside_a_flood_no_job_takes_more_than_twice_its_time_with_plain_git() {
    let failures: Vec<String> = SEEDS.filter_map(|seed| judge(seed, Traffic::generate, None).err()).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_pack_that_needs_little_memory_does_not_wait_for_those_that_need_much() {
    let failures: Vec<String> =
        SEEDS.filter_map(|seed| judge(seed, Traffic::short_of_memory, None).err()).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_simulation_fails_without_any_one_of_the_four_rules() {
    let rules = [
        (Blindfold::Use, "a bystander"),
        (Blindfold::Size, "a bystander"),
        (Blindfold::Turn, "a bystander"),
        (Blindfold::Room, "out of memory"),
    ];
    for (blindfold, harm) in rules {
        let traffic = if blindfold == Blindfold::Room { Traffic::short_of_memory } else { Traffic::generate };
        let mut failures = SEEDS.filter_map(|seed| judge(seed, traffic, Some(blindfold)).err());
        assert!(failures.any(|failure| failure.contains(harm)), "nothing needs {blindfold:?}");
    }
}
