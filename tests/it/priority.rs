//! Heavy work yields the CPU, also to work in other process sessions.

use crate::support::*;

/// The most for heavy work of a crowd that is no flood.
const FOR_SIZE: i32 = 4;
const MAKING_WAY: i32 = 15;
const ALL_ARE_LOW: &str = "[[class]]\nname = 'all'\nrepo = '*'\npriority = 'low'";

/// The niceness of a process, and of its session's autogroup. The file is empty in a session that the kernel began.
fn niceness(pid: u32) -> [i32; 2] {
    let own =
        read(format!("/proc/{pid}/stat")).rsplit_once(") ").unwrap().1.split(' ').nth(16).unwrap().parse();
    let group = read(format!("/proc/{pid}/autogroup"));
    [own.unwrap(), group.split_whitespace().last().map_or(0, |niceness| niceness.parse().unwrap())]
}

/// In nanoseconds; 0 before Linux 6.12, where a process cannot choose one.
#[allow(unsafe_code)]
fn time_slice(pid: u32) -> u64 {
    let mut attributes = [0_u64; 6];
    // SAFETY: the kernel writes no more than the size that it is given.
    let result =
        unsafe { libc::syscall(libc::SYS_sched_getattr, pid, &mut attributes, size_of::<[u64; 6]>(), 0) };
    assert_eq!(result, 0);
    attributes[std::mem::offset_of!(libc::sched_attr, sched_runtime) / 8]
}

/// A clone whose client takes nothing, and the process that builds its pack.
fn stuck_clone(sandbox: &Sandbox, launcher: &str) -> (Process, u32) {
    let mut fetch = sandbox.sh(&format!("{launcher} shims/git-upload-pack repo.git")).start_piped();
    fetch.send(sandbox.clone_request());
    let is_pack_objects = |pid: &u32| {
        let line = read_so_far(format!("/proc/{pid}/cmdline"));
        line.split_once('\0')
            .is_some_and(|(name, rest)| name.ends_with("git") && rest.starts_with("pack-objects"))
    };
    let find = || git_throttle::host::process::family(fetch.pid())?.into_iter().find(is_pack_objects);
    until("pack-objects starts", || find().is_some());
    let pack = find().unwrap();
    (fetch, pack)
}

#[test]
fn a_pack_of_low_priority_is_lowered_once_it_or_its_kind_has_proved_heavy_and_a_shared_session_never_is() {
    needs!("root", "autogroups");
    let sandbox = Sandbox::new(ALL_ARE_LOW).with_big_repo();
    let base = niceness(std::process::id());
    let (small, pack) = stuck_clone(&sandbox, "exec");
    sandbox.await_count("hosting", "idle", 1);
    assert_eq!(niceness(pack), [base[0], 0]);
    drop(small);

    sandbox.script("hook", "head -c 100000000 /dev/zero | sha256sum >/dev/null; exec \"$@\"");
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    let (_measured, pack) = stuck_clone(&sandbox, "exec");
    until("it has been measured", || {
        sandbox.count("hosting", "running") > 0 && niceness(pack)[1] == MAKING_WAY
    });
    sandbox.sh("git config --global --unset uploadpack.packObjectsHook").ok();
    until("its kind is known", || sandbox.pool("hosting")["holders"][0]["cost"] != serde_json::Value::Null);
    let (_remembered, pack) = stuck_clone(&sandbox, "exec");
    until("it is lowered", || niceness(pack) == [MAKING_WAY; 2]);
    // Its parent stays on and uses the table, which it must not hold up.
    let parent =
        read(format!("/proc/{pack}/stat")).rsplit_once(") ").unwrap().1.split(' ').nth(1).unwrap().parse();
    assert_eq!(niceness(parent.unwrap())[0], base[0]);
    assert_eq!(time_slice(pack), if time_slice(std::process::id()) == 0 { 0 } else { 10_000_000 });
    assert_eq!(niceness(std::process::id()), base);
}

#[test]
fn a_heavy_push_of_low_priority_is_lowered_but_its_hooks_keep_their_niceness() {
    needs!("root", "autogroups");
    let sandbox = Sandbox::new(ALL_ARE_LOW).with_repo();
    sandbox.script("repo.git/hooks/pre-receive", "head -c 100000000 /dev/zero | sha256sum; exec sleep 600");
    let serve = "SSH_CONNECTION='192.0.2.1 1 ::1 22' $HOME/shims/git-receive-pack";
    let push = sandbox.sh(&format!("git -C work push -q --exec=\"{serve}\" $HOME/repo.git main:new")).start();
    let (base, hook) = (niceness(std::process::id()), descendant(push.pid(), "sleep 600"));
    until("it has been measured", || {
        sandbox.count("hosting", "idle") == 1 && niceness(hook)[1] == MAKING_WAY
    });
    assert_eq!(niceness(hook)[0], base[0]);
    assert_eq!(niceness(push.pid()), base);
    signal(hook, Signal::SIGKILL);
}

#[test]
fn the_nice_key_lowers_a_session_that_is_the_operations_own() {
    needs!("root", "autogroups");
    let base = niceness(std::process::id());
    for (config, launcher) in [(String::new(), "exec"), (fixed(1), "SSH_CONNECTION='192.0.2.1 1 ::1 22'")] {
        let sandbox = Sandbox::new(&format!("nice = 12\n{config}")).with_big_repo();
        let (_fetch, pack) = stuck_clone(&sandbox, launcher);
        until("it is lowered", || niceness(pack) == [(base[0] + 12).min(19), 12]);
    }
    assert_eq!(niceness(std::process::id()), base);
}

#[test]
fn a_heavy_clone_keeps_its_priority_while_it_is_alone_and_a_flood_makes_way_until_its_queue_has_gone() {
    needs!("root", "autogroups");
    let sandbox = Sandbox::new("hosting.adaptive.limit = { min = 1, max = 1 }").with_repo();
    sandbox.script("hook", &format!("{BURN}; exec sh -c 'while [ -d $HOME ]; do :; done' spin"));
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    let first = sandbox.clone_to("first").start();
    let pack = descendant(first.pid(), "done spin");
    let await_session = |what: &str, is_right: &dyn Fn(i32) -> bool| {
        until(what, || sandbox.count("hosting", "running") > 0 && is_right(niceness(pack)[1]))
    };
    until("it is well past the size of heavy work", || {
        sandbox.pool("hosting")["holders"][0]["cpu_seconds"].as_f64() > Some(0.5)
    });
    assert_eq!(niceness(pack), [niceness(std::process::id())[0], 0]);
    let flood: Vec<Process> = (0..4).map(|name| sandbox.clone_to(&name.to_string()).start()).collect();
    await_session("it makes way", &|niceness| niceness == MAKING_WAY);
    drop(flood);
    await_session("it is raised again", &|niceness| niceness <= FOR_SIZE);
}

#[test]
fn pushes_that_were_let_in_asleep_and_all_wake_up_make_way_though_nobody_waits() {
    let server = crate::by_use::Server::new(65536, "hosting.adaptive.limit.min = 1");
    // Only git's own processes are lowered, so the work goes by that name.
    server.sh("mkdir named; ln -s /bin/sh named/git").ok();
    let work = "exec $HOME/named/git -c 'while [ -d $HOME ]; do :; done' spin";
    server.script("tiny.git/hooks/pre-receive", &format!("flock -s $HOME/gate true; {work}"));
    let gate = std::fs::File::create(server.path("gate")).unwrap();
    gate.lock().unwrap();
    let start = |number: u64| {
        let push = server.push(&format!("b{number}")).env("REMOTE_USER", format!("u{number}")).start();
        descendant(push.pid(), "flock -s");
        server.await_count("hosting", "idle", number);
        push
    };
    let pushes: Vec<Process> = (1..=4).map(start).collect();
    gate.unlock().unwrap();
    let workers: Vec<u32> = pushes.iter().map(|push| descendant(push.pid(), "done spin")).collect();
    // A level may hold twice its room, and a worker that is not lowered with the rest soon has a level to itself.
    until("all but two make way", || {
        server.shimmed("git ls-remote file://$HOME/repo.git").ok();
        workers.iter().filter(|&&worker| niceness(worker)[0] != MAKING_WAY).count() <= 2
    });
    assert_eq!(server.count("hosting", "queued"), 0);
}
