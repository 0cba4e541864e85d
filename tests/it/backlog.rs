//! A long table, of which most transactions read only the front.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::by_use::Server;
use crate::support::*;

const MANY: u64 = 700;

/// The crowds of all these tests together can keep the holder of a table's lock off a small machine's CPUs until it seems stuck.
fn one_at_a_time() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts [`MANY`] copies of `command`, with `$n` from 1. The process ends when all have.
fn many(sandbox: &Sandbox, command: &str) -> Process {
    sandbox.shimmed(&format!("for n in $(seq {MANY}); do {command} & echo $! > pid$n; done; wait")).start()
}

/// A holder, and a long queue of jobs that note their number and whether they were alone.
fn long_queue(config: &str) -> (Sandbox, [Process; 2]) {
    let sandbox = Sandbox::new(&format!("log = '$HOME/log'\n{}{config}", fixed(1))).with_repo();
    sandbox.script("job", "mkdir inside || : > overlap; echo $1 >> served; rmdir inside");
    let holder = sandbox.hold("hosting");
    let queue = many(&sandbox, "REMOTE_USER=u$((n % 5)) $THROTTLE run -- ./job $n");
    sandbox.await_count("hosting", "queued", MANY);
    (sandbox, [holder, queue])
}

fn served(sandbox: &Sandbox) -> Vec<u64> {
    assert!(!sandbox.path("overlap").exists(), "two jobs ran at once");
    let mut numbers: Vec<u64> =
        read(sandbox.path("served")).lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort();
    numbers
}

/// Runs `script` until it reads less of the table at its last visit than a quarter of the seats take.
#[track_caller]
fn reads_only_the_front(sandbox: &Sandbox, script: &str) {
    until("only the front is read", || {
        sandbox.shimmed(&format!("strace -y -o trace -e trace=pread64,flock {script} >/dev/null")).ok();
        let trace = read(sandbox.path("trace"));
        let of_the_table: Vec<&str> = trace.lines().filter(|line| line.contains("/table.")).collect();
        let visit = of_the_table.rsplit(|line| line.contains("LOCK_EX")).next().unwrap();
        let bytes: u64 =
            visit.iter().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum();
        // The header, the flows and the front's own page take 16 KiB at most.
        (1..16384 + MANY / 4 * 128).contains(&bytes)
    });
}

const LISTING: &str = "git-upload-pack --advertise-refs repo.git";

#[test]
fn a_request_passes_a_long_queue_unread_and_every_waiter_that_lives_is_served_once() {
    needs!("strace");
    let _turn = one_at_a_time();
    let (sandbox, [mut holder, mut queue]) = long_queue("");
    reads_only_the_front(&sandbox, LISTING);
    let is_killed = |number: &u64| number.is_multiple_of(7) || (300..400).contains(number);
    for number in (1..=MANY).filter(is_killed) {
        signal(read(sandbox.path(&format!("pid{number}"))).trim().parse().unwrap(), Signal::SIGKILL);
    }
    holder.finish();
    queue.wait().ok();
    assert_eq!(served(&sandbox), Vec::from_iter((1..=MANY).filter(|number| !is_killed(number))));
    assert_eq!(sandbox.logged("fault").len(), 0);
}

#[test]
fn a_newcomer_goes_first_and_a_full_queue_refuses_the_flood() {
    let _turn = one_at_a_time();
    let (sandbox, [mut holder, mut queue]) = long_queue(&format!("hosting.queue.max = {MANY}"));
    let mut person = sandbox.sh("REMOTE_USER=alice $THROTTLE run -- ./job 0").start();
    until("a waiter is refused", || queue.err().contains("; retry in "));
    holder.finish();
    person.wait().ok();
    queue.wait().ok();
    assert!(read(sandbox.path("served")).lines().take(8).any(|line| line == "0"));
    assert_eq!(served(&sandbox).len() as u64, MANY);
}

#[test]
fn a_writer_that_is_killed_at_any_write_or_a_damaged_front_loses_no_waiter() {
    needs!("strace");
    let _turn = one_at_a_time();
    let (sandbox, [mut holder, mut queue]) = long_queue("");
    for write in 1..=8 {
        // The front is gone after `metrics`, so the listing reads all and writes a new one.
        let killed = format!(
            "$THROTTLE metrics; REMOTE_USER=u1 strace -o /dev/null -e inject=pwrite64:signal=KILL:when={write} {LISTING}"
        );
        sandbox.shimmed(&killed).finish();
        sandbox.shimmed(LISTING).ok();
        sandbox
            .sh(&format!(
                "head -c 64 /dev/urandom | dd of=state/table.v4 bs=64 seek={} conv=notrunc",
                191 + write
            ))
            .ok();
    }
    holder.finish();
    queue.wait().ok();
    assert_eq!(served(&sandbox), Vec::from_iter(1..=MANY));
}

#[test]
fn a_request_passes_idle_connections_unread_and_one_of_those_still_gets_its_pack_under_its_own_record() {
    needs!("strace");
    let _turn = one_at_a_time();
    let server = Server::new(65536, "hosting.stall.after = 'off'\nrefs.fixed.limit = 1000");
    let mut sleeper = server.shim("git-upload-pack").arg("repo.git").env("REMOTE_USER", "alice").start();
    server.sh("mkfifo silence").ok();
    let _idle = many(&server, "git-upload-pack tiny.git <>silence >/dev/null");
    until("all are idle", || server.count("refs", "idle") == MANY + 1);
    reads_only_the_front(&server, LISTING);
    sleeper.send(server.clone_request());
    has(&sleeper.wait().ok(), "PACK");
    let records = server.logged("operation");
    let hers: Vec<_> =
        records.iter().map(|line| &line["record"]).filter(|record| record["client"] == "alice").collect();
    assert!(hers.len() == 1 && hers[0]["kind"] == "clone" && hers[0]["extra"].is_null(), "{hers:?}");
}
