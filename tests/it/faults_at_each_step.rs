//! SIGKILL and SIGSTOP at every system call of the protocol, delivered by strace.

use std::collections::HashMap;

use crate::faults::{one_ticket, throttles};
use crate::support::*;

/// A call's name, and which call of that name it is.
type Step = (String, usize);

/// One process's whole life: it takes the lease, makes the table's first sample, queues, watches a
/// holder, and takes its ticket. `inject` is what strace does to it on the way.
struct Life {
    sandbox: Sandbox,
    holder: Process,
    strace: Process,
}

impl Life {
    fn begin(inject: &str) -> Self {
        let sandbox = one_ticket();
        let holder = sandbox.hold("hosting");
        // With the table gone, it must repair it too, and a sample is due at once.
        sandbox.sh("rm state/table.v1").ok();
        let strace =
            sandbox.sh(&format!("exec strace -y -o trace {inject} $THROTTLE run -- /bin/true")).start();
        Self { sandbox, holder, strace }
    }

    fn trace(&self) -> String {
        read(self.sandbox.path("trace"))
    }

    /// Lets it go on until it has ended or has been stopped.
    fn unfold(&mut self) {
        let halted = |life: &Self| !alive(life.strace.pid()) || life.trace().contains("stopped by SIGSTOP");
        until("it sleeps or halts", || halted(self) || self.trace().contains("pidfd]>, events"));
        self.holder.finish();
        until("it halts", || halted(self));
    }
}

/// Each call that touches the state folder, and whether the table or the lease is locked after it.
fn steps() -> Vec<(Step, bool)> {
    let mut life = Life::begin("");
    life.unfold();
    let (mut counts, mut steps) = (HashMap::new(), Vec::new());
    for line in life.trace().lines().take_while(|line| !line.contains("execve(\"/bin/true")) {
        let Some((name, _)) = line.split_once('(') else { continue };
        let count = counts.entry(name.to_owned()).and_modify(|count| *count += 1).or_insert(1);
        if line.contains("/state") && !["statx", "fstat", "newfstatat", "pread64"].contains(&name) {
            let locked = line.contains("LOCK_EX") || name == "pwrite64" || line.contains("F_SETLK,");
            steps.push(((name.to_owned(), *count), locked));
        }
    }
    assert!(steps.len() > 30 && steps.iter().any(|((name, _), _)| name == "mknodat"), "{steps:?}");
    steps
}

fn in_parallel(steps: &[Step], test: impl Fn(&Step) + Sync) {
    std::thread::scope(|scope| {
        for part in steps.chunks(steps.len().div_ceil(4)) {
            scope.spawn(|| part.iter().for_each(&test));
        }
    });
}

#[test]
fn sigkill_at_every_step() {
    needs!("strace");
    let steps: Vec<Step> = steps().into_iter().map(|(step, _)| step).collect();
    in_parallel(&steps, |(name, count)| {
        let mut life = Life::begin(&format!("-e inject={name}:signal=KILL:when={count}"));
        life.unfold();
        throttles(&life.sandbox);
        assert_eq!(life.sandbox.logged("fault").len(), 0, "{name} {count}");
    });
}

#[test]
fn sigstop_with_the_table_or_the_lease_locked() {
    needs!("strace");
    let steps: Vec<Step> = steps().into_iter().filter(|&(_, locked)| locked).map(|(step, _)| step).collect();
    in_parallel(&steps, |(name, count)| {
        let mut life = Life::begin(&format!("-e inject={name}:signal=STOP:when={count}"));
        life.unfold();
        // It may have been stopped with its ticket in hand, so leave room for that.
        life.sandbox.configure(&format!("log = '$HOME/log'\n{}hosting.interval = '100ms'", fixed(2)));
        let mut other = life.sandbox.hold("hosting");
        until("sampling goes on", || life.sandbox.json("status")["machine"]["cpu"].is_f64());
        life.sandbox.configure(&format!("log = '$HOME/log'\n{}", fixed(1)));
        other.finish();
        life.strace.signal_group(Signal::SIGCONT);
        life.strace.wait().ok();
        throttles(&life.sandbox);
        assert_eq!(life.sandbox.logged("fault").len(), 0, "{name} {count}");
    });
}
