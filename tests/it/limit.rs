//! The adaptive limit at work in real processes: the lease, headroom, memory and the fallbacks.

use crate::support::*;

/// A holder that never counts as idle.
const BUSY: &str = "exec chrt --idle 0 sh -c 'while :; do :; done'";

fn sandbox(machine: &Machine, config: &str) -> Sandbox {
    Sandbox::new(&format!("{}log = '$HOME/log'\n{config}", machine.config()))
}

fn waiting_for(sandbox: &Sandbox) -> String {
    sandbox.pool("hosting")["waiters"][0]["waiting_for"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn the_pool_resizes_itself_with_nobody_but_waiters_to_sample() {
    let machine = Machine::new();
    machine.cpu(100);
    let sandbox = sandbox(
        &machine,
        "hosting.interval = '100ms'\nhosting.adaptive.headroom = false\nhosting.adaptive.limit.max = 6",
    );
    let jobs: Vec<Process> = (0..8).map(|_| sandbox.job("hosting").start()).collect();
    let running = || jobs.iter().filter(|job| job.is_in()).count();
    let limits = || {
        sandbox
            .logged("sample")
            .into_iter()
            .filter(|line| line["pool"] == "hosting")
            .map(|line| line["limit"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    until("five busy rounds have passed", || running() == 2 && limits().len() >= 5);
    assert!(limits().iter().all(|&limit| limit == 2));
    machine.cpu(5);
    until("the limit is at its maximum", || running() == 6);
    machine.cpu(100);
    until("the limit is at its minimum", || limits().last() == Some(&2));
    assert_eq!(running(), 6);
    has(sandbox.pool("hosting")["reason"].as_str().unwrap(), "% is over the 75% target");
}

#[test]
fn a_crowd_takes_one_sample_an_interval() {
    let machine = Machine::new();
    let sandbox = sandbox(&machine, &format!("{}hosting.interval = '200ms'", fixed(4)));
    let _crowd = sandbox
        .sh("for n in 1 2 3 4; do (for i in $(seq 2000); do $THROTTLE run -- true; done) & done; wait")
        .start();
    until("there are ten samples", || sandbox.logged("sample").len() >= 10);
    assert!(sandbox.logged("sample").iter().all(|line| line["seconds"].as_f64().unwrap() >= 0.2));
}

#[test]
fn the_real_machine_is_read() {
    let sandbox = Sandbox::new("hosting.interval = '100ms'");
    sandbox.throttle(&["run", "--", "true"]).ok();
    until("there is a sample", || sandbox.json("status")["machine"]["cpu"].is_f64());
    let machine = &sandbox.json("status")["machine"];
    assert!(machine["cpus"].as_f64() > Some(0.0) && machine["memory_bytes"].as_u64() > Some(64 << 20));
}

#[test]
fn tickets_above_the_minimum_need_cpu_headroom_now() {
    let machine = Machine::new();
    let sandbox = sandbox(&machine, "hosting.interval = '50ms'");
    sandbox.throttle(&["run", "--", "true"]).ok();
    sandbox.await_count("hosting", "limit", 24);
    sandbox.configure(&format!("{}hosting.interval = '1h'", machine.config()));
    machine.cpu(100);
    let holders = [0; 2].map(|_| sandbox.throttle(&["run", "--", "sh", "-c", BUSY]).start());
    sandbox.await_count("hosting", "running", 2);
    // Two looks at the machine, so that the newest covers only the busy time.
    sandbox.configure(&format!("{}hosting.interval = '1h'\nrefs.interval = '150ms'", machine.config()));
    until("the load shows", || sandbox.json("status")["machine"]["cpu"] == 1.0);
    let third = sandbox.waiter();
    assert_eq!((waiting_for(&sandbox).as_str(), sandbox.count("hosting", "limit")), ("cpu", 24));
    machine.cpu(10);
    third.await_in();
    drop(holders);
}

#[test]
fn slow_readers_are_all_let_in_and_all_finish() {
    let machine = Machine::new();
    let sandbox = sandbox(&machine, "").with_big_repo();
    let request = sandbox.clone_request();
    let mut readers: Vec<Process> =
        (0..12).map(|_| sandbox.shim("git-upload-pack").arg("repo.git").start_piped()).collect();
    readers.iter_mut().for_each(|reader| reader.send(&request));
    sandbox.await_count("hosting", "running", 12);
    for reader in &mut readers {
        assert!(
            std::io::copy(reader.child.stdout.as_mut().unwrap(), &mut std::io::sink()).unwrap() > 3_000_000
        );
        reader.wait().ok();
    }
}

#[test]
fn memory_taken_after_start_up_slows_admission_but_one_can_always_run() {
    // The second machine is too small for the adaptive range, and falls back to a fixed limit.
    for (total, strategy) in [(65536, "adaptive"), (900, "fixed")] {
        let machine = Machine::new();
        machine.memory(total, total);
        let sandbox = sandbox(&machine, "refs.interval = '100ms'");
        sandbox.throttle(&["run", "--", "true"]).ok();
        machine.memory(total, 100);
        until("the loss shows", || sandbox.json("status")["machine"]["memory"].as_f64() > Some(0.8));
        let (_first, second) = (sandbox.spin_as("first"), sandbox.waiter());
        assert_eq!(
            (waiting_for(&sandbox).as_str(), sandbox.pool("hosting")["strategy"].as_str()),
            ("memory", Some(strategy))
        );
        machine.memory(total, total);
        second.await_in();
    }
}

#[test]
fn memory_sets_a_ceiling_less_the_service_and_a_local_search_engine() {
    needs!("root");
    let machine = Machine::new();
    machine.memory(4096, 4096);
    let sandbox = sandbox(&machine, "");
    // In a PID namespace, so that no other test sees this engine, and this one no real engine.
    let maximum = |engine: &str| {
        let script = format!("{engine}\n$THROTTLE config --json");
        let output = sandbox.command("unshare").args(["-pf", "--mount-proc", "sh", "-ec", &script]).ok();
        serde_json::from_str::<serde_json::Value>(&output).unwrap()["pools"]["hosting"]["max"].clone()
    };
    assert_eq!(maximum(""), (4096 - 512) / 256);
    let java = "cp /bin/sh java; ./java -c ': > up; sleep 600; :' org.opensearch.bootstrap.OpenSearch & until [ -e up ]; do sleep 0.01; done";
    assert_eq!(maximum(java), (4096 - 512 - 1024) / 256);
}

#[test]
fn all_four_ways_into_fixed_are_named_by_status_and_config() {
    let machine = Machine::new();
    let cases = [
        ("=25", 65536, "bare_key", 25, 0),
        (".strategy=fixed\nthrottle.resource.scm-hosting.fixed.limit=25", 65536, "explicit", 25, 0),
        (".adaptive.limit.min=30", 65536, "invalid_adaptive", 3, 2),
        (".adaptive.cpu.target=1.5", 65536, "invalid_adaptive", 3, 2),
        (".strategy=adaptive", 900, "small_memory", 3, 0),
    ];
    for (property, memory, basis, limit, code) in cases {
        machine.memory(memory, memory);
        let sandbox = Sandbox::new("");
        write(
            sandbox.path("b.properties"),
            format!("git-throttle.{}throttle.resource.scm-hosting{property}", machine.config()),
        );
        let ask = |command: &str| sandbox.throttle(&["--config", "b.properties", command, "--json"]).finish();
        let (status, config) = (ask("status"), ask("config"));
        assert_eq!(config.code, code, "{config:?}");
        for output in [status.out, config.out] {
            let pool = &serde_json::from_str::<serde_json::Value>(&output).unwrap()["pools"]["hosting"];
            assert_eq!(
                (&pool["strategy"], &pool["basis"], &pool["max"]),
                (&"fixed".into(), &basis.into(), &limit.into())
            );
        }
    }
}

#[test]
fn without_memory_one_operation_runs_beside_stalled_holders() {
    let machine = Machine::new();
    machine.memory(65536, 100);
    let sandbox = sandbox(&machine, "hosting.stall.after = '200ms'").with_big_repo();
    let _dead = [0; 3].map(|_| sandbox.hold("hosting"));
    sandbox.clone_to("x").ok();
    sandbox.await_count("hosting", "stalled", 3);
}

#[test]
fn a_command_that_is_confined_does_not_resize_the_pools() {
    let machine = Machine::new();
    let sandbox = sandbox(&machine, "hosting.interval = '10ms'");
    until("clients have sampled", || {
        sandbox.throttle(&["run", "--", "true"]).ok();
        sandbox.json("status")["machine"]["memory"].is_f64()
    });
    // As a timer with MemoryMax would see it.
    machine.memory(64, 64);
    assert_eq!(sandbox.pool("hosting")["strategy"], "adaptive");
    until("the clients' last sample is not taken for the present", || {
        sandbox.json("status")["machine"]["memory"].is_null()
    });
    until("a client has seen the same", || {
        sandbox.throttle(&["run", "--", "true"]).ok();
        sandbox.pool("hosting")["strategy"] == "fixed"
    });
}
