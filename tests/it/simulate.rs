//! The control laws, through `simulate`.

use serde_json::{Value, json};

use crate::support::*;

fn decisions(config: &str, samples: &[Value]) -> Vec<Value> {
    let machine = Machine::new();
    let sandbox = Sandbox::new(&format!("{}{config}", machine.config()));
    let input: String = samples.iter().map(|sample| format!("{sample}\n")).collect();
    sandbox
        .throttle(&["simulate"])
        .fed(input)
        .ok()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn limits(config: &str, samples: &[Value]) -> Vec<u64> {
    decisions(config, samples).iter().map(|line| line["limit"].as_u64().unwrap()).collect()
}

/// For each pair, that many rounds at that CPU use.
fn adaptive(spells: &[(usize, f64)]) -> Vec<u64> {
    let samples = spells.iter().flat_map(|&(rounds, cpu)| vec![json!({ "seconds": 5, "cpu": cpu }); rounds]);
    limits("", &samples.collect::<Vec<_>>())
}

const AIMD: &str = "[hosting]\nstrategy = 'aimd'\naimd.limit = { min = 2, initial = 9, max = 12 }\n";

#[test]
fn adaptive_rises_when_idle_and_falls_to_the_minimum_under_sustained_load() {
    let limits = adaptive(&[(5, 0.05), (15, 1.0)]);
    assert_eq!(limits[..5], [4, 8, 16, 24, 24]);
    assert!(limits[4..].is_sorted_by(|a, b| a >= b) && limits[19] == 2, "{limits:?}");
}

#[test]
fn adaptive_ignores_one_spike_and_one_lull() {
    assert_eq!(adaptive(&[(5, 0.05), (9, 0.74), (1, 1.0), (5, 0.74)])[4..], [24; 16]);
    assert_eq!(adaptive(&[(5, 1.0), (1, 0.0), (5, 1.0)]), [2; 11]);
}

#[test]
fn adaptive_holds_still_around_its_target() {
    let noise = [0.72, 0.79, 0.75, 0.71, 0.78].map(|cpu| (1, cpu));
    assert_eq!(adaptive(&[&[(2, 0.1)][..], &noise, &noise, &noise].concat())[1..], [8; 16]);
}

#[test]
fn an_hours_idle_average_is_not_the_present_and_unknown_is_not_zero() {
    let (idle, hour) = (json!({ "seconds": 5, "cpu": 0.0 }), json!({ "seconds": 3600, "cpu": 0.0 }));
    assert_eq!(
        limits("", &[hour.clone(), json!({ "seconds": 5 }), idle.clone(), json!({}), idle, hour]),
        [2, 2, 4, 4, 8, 2]
    );
}

#[test]
fn aimd_adds_one_halves_and_stays_in_range() {
    let (calm, full) =
        (json!({ "seconds": 30, "cpu": 0.4 }), json!({ "seconds": 30, "memory": 0.9, "throttled": 0.9 }));
    let samples = [vec![calm.clone(); 4], vec![full; 4], vec![calm]].concat();
    assert_eq!(limits(AIMD, &samples), [10, 11, 12, 12, 6, 3, 2, 2, 3]);
}

#[test]
fn aimd_accounts_for_rounds_that_nobody_saw_and_for_parts_of_rounds() {
    let after = |seconds: &[u32]| {
        limits(AIMD, &seconds.iter().map(|seconds| json!({ "seconds": seconds })).collect::<Vec<_>>())
    };
    assert_eq!(after(&[60]), [11]);
    assert_eq!(after(&[45, 45]), [10, 12]);
    assert_eq!(after(&[10, 10, 10]), [9, 9, 10]);
}

#[test]
fn each_backoff_event_is_named_and_has_a_threshold() {
    let cases = [
        ("memory", json!(0.89), json!(0.9), "memory 90% full", "memory = 0.95"),
        ("oom_kills", json!(0), json!(1), "an OOM kill", "oom_kill = false"),
        ("throttled", json!(0.5), json!(0.51), "cpu throttled 51%", "cpu_throttled = '60%'"),
        ("cpu_pressure", json!(0.5), json!(0.7), "cpu pressure 70%", "cpu_pressure = 'off'"),
        ("memory_pressure", json!(0.1), json!(0.3), "memory pressure 30%", "memory_pressure = 0.4"),
        ("io_pressure", json!(0.5), json!(0.7), "io pressure 70%", "io_pressure = 0.8"),
        ("cpu", json!(0.9), json!(1.0), "cpu saturated 100%", "cpu_saturated = 'off'"),
    ];
    for (field, calm, bad, reason, relaxed) in cases {
        let samples = [calm, bad].map(|value| json!({ "seconds": 30, field: value }));
        let expected = [
            json!({ "limit": 10, "reason": "a calm round" }),
            json!({ "limit": 5, "reason": format!("backoff: {reason}") }),
        ];
        assert_eq!(decisions(AIMD, &samples), expected);
        assert_eq!(limits(&format!("{AIMD}[backoff]\n{relaxed}"), &samples), [10, 11]);
    }
    assert_eq!(limits(AIMD, &[json!({ "cpu": 1.0, "cpu_pressure": 0.1 })]), [10]);
}

#[test]
fn fixed_never_moves() {
    assert_eq!(limits(&fixed(7), &[json!({ "cpu": 1.0, "memory": 1.0 }), json!({ "cpu": 0.0 })]), [7, 7]);
}

#[test]
fn a_bad_line_is_named_and_the_rest_is_replayed() {
    let sandbox = Sandbox::new("");
    let long = format!("{{\"client\":\"{}\"}}", "x".repeat(3 << 20));
    for (line, cause) in [
        ("{\"cpu\": 40}", "share from 0 to 1"),
        ("{\"cup\": 0.4}", "unknown field `cup`"),
        ("cpu", "JSON object"),
        ("{\"cpu\": 0.", "JSON object"),
        (&long, "longer than 1 MiB"),
    ] {
        let result = sandbox.throttle(&["simulate"]).fed(format!("{{}}\r\n\n{line}\n{{}}\n"));
        assert_eq!((result.code, result.out.lines().count(), result.err.lines().count()), (2, 2, 1));
        has(&result.err, "line 3: ");
        has(&result.err, cause);
    }
}
