//! Heavy work yields the CPU, also to work in other process sessions.

use crate::support::*;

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
        let line = read(format!("/proc/{pid}/cmdline"));
        line.split_once('\0')
            .is_some_and(|(name, rest)| name.ends_with("git") && rest.starts_with("pack-objects"))
    };
    let find = || git_throttle::host::process::family(fetch.pid())?.into_iter().find(is_pack_objects);
    until("pack-objects starts", || find().is_some());
    let pack = find().unwrap();
    (fetch, pack)
}

#[test]
fn a_pack_is_lowered_once_it_or_its_kind_has_proved_costly_and_a_shared_session_never_is() {
    needs!("root", "autogroups");
    let sandbox = Sandbox::new("").with_big_repo();
    let (base, lowered) = (niceness(std::process::id()), [4, 4]);
    let (small, pack) = stuck_clone(&sandbox, "exec");
    sandbox.await_count("hosting", "idle", 1);
    assert_eq!(niceness(pack), [base[0], 0]);
    drop(small);

    sandbox.script("hook", "head -c 100000000 /dev/zero | sha256sum >/dev/null; exec \"$@\"");
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    let (_measured, pack) = stuck_clone(&sandbox, "exec");
    until("it has been measured", || {
        sandbox.count("hosting", "running") > 0 && niceness(pack)[1] == lowered[1]
    });
    sandbox.sh("git config --global --unset uploadpack.packObjectsHook").ok();
    until("its kind is known", || sandbox.pool("hosting")["holders"][0]["cost"] != serde_json::Value::Null);
    let (_remembered, pack) = stuck_clone(&sandbox, "exec");
    assert_eq!(niceness(pack), lowered);
    assert_eq!(time_slice(pack), if time_slice(std::process::id()) == 0 { 0 } else { 10_000_000 });
    assert_eq!(niceness(std::process::id()), base);
}

#[test]
fn a_costly_push_is_lowered_but_its_hooks_keep_their_niceness() {
    needs!("root", "autogroups");
    let sandbox = Sandbox::new("").with_repo();
    sandbox.script("repo.git/hooks/pre-receive", "head -c 100000000 /dev/zero | sha256sum; exec sleep 600");
    let serve = "SSH_CONNECTION='192.0.2.1 1 ::1 22' $HOME/shims/git-receive-pack";
    let push = sandbox.sh(&format!("git -C work push -q --exec=\"{serve}\" $HOME/repo.git main:new")).start();
    let (base, hook) = (niceness(std::process::id()), descendant(push.pid(), "sleep 600"));
    let expected = [base[0], 4];
    until("it has been measured", || sandbox.count("hosting", "idle") == 1 && niceness(hook) == expected);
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
        assert_eq!(niceness(pack), [(base[0] + 12).min(19), 12]);
    }
    assert_eq!(niceness(std::process::id()), base);
}

#[test]
fn a_crowd_of_costly_pushes_is_lowered_further_until_it_has_gone() {
    needs!("root", "autogroups");
    let sandbox = Sandbox::new("").with_repo();
    let hook = "head -c 50000000 /dev/zero | sha256sum; exec chrt --idle 0 sh -c 'while [ -d $HOME ]; do :; done' spin";
    sandbox.script("repo.git/hooks/pre-receive", hook);
    let serve = "SSH_CONNECTION='192.0.2.1 1 ::1 22' $HOME/shims/git-receive-pack";
    let start = |n: u32| {
        let script =
            format!("cp -a repo.git {n}.git; git -C work push -q --exec=\"{serve}\" $HOME/{n}.git main:new");
        sandbox.sh(&script).start()
    };
    let pushes: Vec<Process> =
        (0..3 * std::thread::available_parallelism().unwrap().get() as u32).map(start).collect();
    let hooks: Vec<u32> = pushes.iter().map(|push| descendant(push.pid(), "done spin")).collect();
    let await_niceness = |wanted: i32| {
        until(&format!("its session is at {wanted}"), || {
            sandbox.json("status");
            niceness(hooks[0])[1] == wanted
        })
    };
    await_niceness(8);
    hooks[1..].iter().for_each(|&hook| signal(hook, Signal::SIGKILL));
    await_niceness(4);
}

#[test]
fn packs_in_a_storm_begin_lower_still_and_are_raised_again() {
    needs!("root", "autogroups");
    let sandbox = Sandbox::new("").with_repo();
    let [making_way, usual] = [12, 4];
    let hook = format!(
        "read -r _ _ first </proc/self/autogroup; echo $first >>$HOME/began
        head -c 100000000 /dev/zero | sha256sum >/dev/null
        until grep -q 'nice {usual}$' /proc/self/autogroup || [ ! -d $HOME ]; do sleep 0.05; done; exec \"$@\""
    );
    sandbox.script("hook", &hook);
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    let clone = |names: std::ops::Range<usize>| {
        let clones: Vec<Process> = names.map(|name| sandbox.clone_to(&name.to_string()).start()).collect();
        until("all have begun, and are over", || {
            sandbox.count("hosting", "queued") + sandbox.count("hosting", "running") == 0
                && clones.iter().all(|clone| state_of(clone.pid()).is_none_or(|state| state == 'Z'))
        });
        clones.into_iter().for_each(|mut clone| _ = clone.wait().ok());
        let began = read(sandbox.path("began"));
        write(sandbox.path("began"), "");
        began.lines().map(|line| line.parse().unwrap()).max()
    };
    clone(0..1);
    assert_eq!(clone(1..2), Some(usual));
    sandbox.configure("hosting.adaptive.limit.min = 1\nhosting.adaptive.limit.max = 1");
    assert_eq!(clone(2..8), Some(making_way));
}

#[test]
fn the_commands_of_a_push_that_is_known_to_be_costly_begin_lowered() {
    needs!("root");
    let sandbox = Sandbox::new("").with_repo();
    sandbox.script("repo.git/hooks/pre-receive", "head -c 100000000 /dev/zero | sha256sum; exec sleep 600");
    let push = sandbox.shimmed("git -C work push -q file://$HOME/repo.git main:new").start();
    let hook = descendant(push.pid(), "sleep 600");
    until("its kind is known", || sandbox.pool("hosting")["holders"][0]["cost"] != serde_json::Value::Null);
    signal(hook, Signal::SIGKILL);

    let mut next = sandbox.sh("exec shims/git-receive-pack repo.git").start_piped();
    let command = format!("{} {} refs/heads/other", "0".repeat(40), "1".repeat(40));
    next.send(git_throttle::git::pkt_line::packet(&command) + "0000PACK\0\0\0\x02\0\0\x01\0");
    let index_pack = descendant(next.pid(), "index-pack");
    until("it is lowered", || niceness(index_pack)[0] == 4);
    assert_eq!(niceness(next.pid())[0], niceness(std::process::id())[0]);
}
