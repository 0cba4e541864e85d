//! SIGKILL and SIGSTOP at every system call of the protocol, delivered by strace.

use std::collections::HashMap;

use crate::faults::throttles;
use crate::support::*;

/// Whose call it is, its name, and which call of that name it is.
type Step = (Role, String, usize);

#[derive(Clone, Copy, Debug)]
enum Role {
    /// It repairs the table, takes the lease, makes the first sample, queues, watches a holder, and
    /// grants itself the ticket.
    Watcher,
    /// It queues while another keeps the watch, is woken, and takes up its grant.
    Sleeper,
}

const ROLES: [Role; 2] = [Role::Watcher, Role::Sleeper];

/// One process's whole life. `inject` is what strace does to it on the way.
struct Life {
    sandbox: Sandbox,
    holder: Process,
    strace: Process,
    /// A holder of `refs`, and the waiter behind it that keeps the watch for a sleeper.
    _bystanders: Vec<Process>,
}

fn config(limit: u32) -> String {
    format!("log = '$HOME/log'\nrefs.fixed.limit = 1\n{}", fixed(limit))
}

impl Life {
    fn begin(role: Role, inject: &str) -> Self {
        let sandbox = Sandbox::new(&config(1));
        let holder = sandbox.hold("hosting");
        let mut _bystanders = Vec::new();
        match role {
            Role::Watcher => _ = sandbox.sh("rm state/table.v4").ok(),
            Role::Sleeper => {
                _bystanders = vec![sandbox.hold("refs"), sandbox.job("refs").start()];
                sandbox.await_count("refs", "queued", 1);
            }
        }
        let strace =
            sandbox.sh(&format!("exec strace -y -o trace {inject} $THROTTLE run -- /bin/true")).start();
        Self { sandbox, holder, strace, _bystanders }
    }

    fn trace(&self) -> String {
        read_so_far(self.sandbox.path("trace"))
    }

    /// Lets it go on until it has ended or has been stopped.
    fn unfold(&mut self) {
        let halted = |life: &Self| !alive(life.strace.pid()) || life.trace().contains("stopped by SIGSTOP");
        until("it sleeps or halts", || halted(self) || self.trace().contains("events=POLLIN"));
        self.holder.finish();
        until("it halts", || halted(self));
    }
}

/// Each call that touches the state folder, and whether the table or the lease is locked after it.
fn steps(role: Role) -> Vec<(Step, bool)> {
    let mut life = Life::begin(role, "");
    life.unfold();
    let (mut counts, mut steps) = (HashMap::new(), Vec::new());
    for line in life.trace().lines().take_while(|line| !line.contains("execve(\"/bin/true")) {
        let Some((name, _)) = line.split_once('(') else { continue };
        let count = counts.entry(name.to_owned()).and_modify(|count| *count += 1).or_insert(1);
        if matches!(role, Role::Sleeper) && line.contains("events=POLLIN") {
            // Up to its sleep, its life is the watcher's over again.
            steps.clear();
        } else if line.contains("/state") && !["statx", "fstat", "newfstatat", "pread64"].contains(&name) {
            let locked = line.contains("LOCK_EX") || name == "pwrite64" || line.contains("F_SETLK,");
            steps.push(((role, name.to_owned(), *count), locked));
        }
    }
    let calls = |call: &str| steps.iter().any(|((_, name, _), _)| name == call);
    match role {
        Role::Watcher => assert!(steps.len() > 30 && calls("mknodat"), "{steps:?}"),
        Role::Sleeper => assert!(calls("pwrite64"), "{steps:?}"),
    }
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
    let steps: Vec<Step> = ROLES.into_iter().flat_map(steps).map(|(step, _)| step).collect();
    in_parallel(&steps, |(role, name, count)| {
        let mut life = Life::begin(*role, &format!("-e inject={name}:signal=KILL:when={count}"));
        life.unfold();
        throttles(&life.sandbox);
        assert_eq!(life.sandbox.logged("fault").len(), 0, "{role:?} {name} {count}");
    });
}

#[test]
fn sigstop_with_the_table_or_the_lease_locked() {
    needs!("strace");
    let steps: Vec<Step> =
        ROLES.into_iter().flat_map(steps).filter(|&(_, locked)| locked).map(|(step, _)| step).collect();
    in_parallel(&steps, |(role, name, count)| {
        let mut life = Life::begin(*role, &format!("-e inject={name}:signal=STOP:when={count}"));
        life.unfold();
        // It may have been stopped with its ticket in hand, so leave room for that.
        life.sandbox.configure(&format!("{}hosting.interval = '100ms'", config(2)));
        let mut other = life.sandbox.hold("hosting");
        until("sampling goes on", || life.sandbox.json("status")["machine"]["cpu"].is_f64());
        life.sandbox.configure(&config(1));
        other.finish();
        life.strace.signal_group(Signal::SIGCONT);
        life.strace.wait().ok();
        throttles(&life.sandbox);
        assert_eq!(life.sandbox.logged("fault").len(), 0, "{role:?} {name} {count}");
    });
}
