//! Work that outgrows its level is held, and is never thrown away or left stopped.

use std::process::Command;

use git_throttle::host::process::{family, parent};

use crate::by_use::{CACHE, Server};
use crate::history::records;
use crate::support::*;

const CLONE: &str = "exec git clone -q file://$HOME/repo.git copy";
const PUSH: &str = "exec git -C work push -q file://$HOME/empty.git main";
const ARCHIVE: &str = "exec git archive --format=zip --remote=file://$HOME/repo.git main > copy.zip";
const PAGE: &str = "exec $THROTTLE cgi -- $HOME/page";
/// A client, and what the server starts for it.
const KINDS: [(&str, &str); 4] =
    [(CLONE, "pack-objects"), (PUSH, "unpack-objects"), (ARCHIVE, "--writer"), (PAGE, "sha256sum")];

/// A server with no room for heavy work, until the file `stop` is made.
fn full(config: &str) -> (Server, [Process; 3]) {
    let (server, holders) = Server::full(config);
    let more = "git init -q --bare empty.git; git config --global pack.compression 9; git config --global core.looseCompression 9";
    server.sh(more).ok();
    server.script(
        "page",
        &format!("echo >> $HOME/pages; {}; echo whole", BURN.replace(" >/dev/null", " > $HOME/sum")),
    );
    (server, holders)
}

/// Starts a client, and returns it with its `worker` on the server once that is held.
fn held(server: &Server, client: &mut Command, worker: &str) -> (Process, u32) {
    let client = server.enqueue(client);
    let pid = descendant(client.pid(), worker);
    until("it is stopped", || state_of(pid) == Some('T'));
    (client, pid)
}

fn is_absent(server: &Server) -> bool {
    server.sh("git -C empty.git for-each-ref; find empty.git/objects -type f").ok().is_empty()
}

#[test]
fn heavy_work_of_every_kind_is_held_and_then_goes_on_where_it_was() {
    for config in ["", CACHE] {
        let (server, _holders) = full(config);
        let mut clients = KINDS.map(|(script, worker)| {
            // One heavy push can always run, so the first takes that place.
            let first = (script == PUSH).then(|| busy_push(&server));
            (held(&server, server.shimmed(script).env("GIT_TRACE", server.path("traced")), worker).0, first)
        });
        write(server.path("stop"), "");
        clients.iter_mut().for_each(|(client, _)| _ = client.wait().ok());
        assert_eq!(clients[3].0.out(), "whole\n");
        server.sh("git -C copy fsck; git -C empty.git fsck; git archive --format=zip --remote=repo.git main | cmp - copy.zip").ok();
        let trace = read(server.path("traced"));
        let starts = |command: &str| trace.matches(&format!("built-in: git {command}")).count();
        // One of the packs is the pusher's.
        assert_eq!(
            [starts("pack-objects"), starts("unpack-objects"), starts("upload-archive--writer")],
            [2, 1, 1]
        );
        assert_eq!(read(server.path("pages")), "\n");
    }
}

/// A push whose hook stays busy.
fn busy_push(server: &Server) -> Process {
    server.script("tiny.git/hooks/pre-receive", &format!("{BURN}; {SPIN}"));
    let push = server.push("busy").env("REMOTE_USER", "four").start();
    until("it is heavy", || {
        let holders = server.pool("hosting")["holders"].take();
        holders
            .as_array()
            .unwrap()
            .iter()
            .any(|holder| holder["client"] == "four" && holder["cost"] == "heavy")
    });
    push
}

#[test]
fn nothing_stays_stopped_whoever_is_killed_and_a_push_is_then_absent() {
    for (script, worker) in KINDS {
        let (server, _holders) = full("");
        let _first = (script == PUSH).then(|| busy_push(&server));
        // The runner's child, the runner, git's service and the client. A kind that is known to be heavy is not started, so each round has its own.
        for generations in 0..4 {
            let mut command = server.shimmed(&script.replace("repo.git", &format!("repo{generations}.git")));
            server.sh(&format!("rm -rf copy; cp -a repo.git repo{generations}.git")).ok();
            let (mut client, pid) =
                held(&server, command.env("PATH_INFO", format!("/{generations}")), worker);
            let stopped: Vec<u32> =
                family(client.pid()).unwrap().into_iter().filter(|&pid| state_of(pid) == Some('T')).collect();
            let above: Vec<u32> = std::iter::successors(Some(pid), |&pid| parent(pid)).collect();
            let is_the_runner = |pid: &u32| read_so_far(format!("/proc/{pid}/comm")) == "git-throttle\n";
            let runner = above.iter().position(is_the_runner).unwrap();
            let is_the_client = generations == 3 || generations == 2 && script == PAGE;
            let victim = if is_the_client { client.pid() } else { above[runner + generations - 1] };
            // A pusher's own child shares its connection.
            let sender = (is_the_client && script == PUSH).then(|| descendant(client.pid(), "pack-objects"));
            for victim in [victim].into_iter().chain(sender) {
                signal(victim, Signal::SIGKILL);
            }
            until(&format!("nothing is left of {worker} after {generations}"), || {
                !stopped.iter().any(|&pid| alive(pid))
            });
            client.wait();
            server.await_count("hosting", "queued", 0);
            assert_eq!(server.sh("git -C empty.git for-each-ref").ok(), "");
        }
    }
}

/// Its runner is killed at each call by which it stops its child and lets it go on again.
#[test]
fn nothing_stays_stopped_at_whichever_step_of_holding_the_runner_is_killed() {
    needs!("strace");
    let (server, _holders) = full("hosting.timeout = '300ms'");
    server.script("page", &format!("echo $$ > $HOME/pid; {SPIN}"));
    let run = |round: usize, inject: &str| {
        let script = format!("exec strace -o trace {inject} $THROTTLE cgi -- $HOME/page");
        server.shimmed(&script).env("PATH_INFO", format!("/{round}")).finish();
        let page = read(server.path("pid")).trim().parse().unwrap();
        until(&format!("the page has ended after `{inject}`"), || !alive(page));
        server.await_count("hosting", "queued", 0);
    };
    run(0, "");
    let trace = read(server.path("trace"));
    let calls: Vec<&str> = trace.lines().collect();
    let stop = calls.iter().position(|call| call.contains("SIGSTOP)")).unwrap();
    let go_on = calls.iter().position(|call| call.contains("SIGCONT)")).unwrap();
    let name = |call: &str| call.split('(').next().unwrap().to_owned();
    let steps: Vec<usize> = (stop - 10..=stop + 2).chain(go_on - 2..=go_on + 6).collect();
    for step in steps.into_iter().filter(|&step| !calls[step].starts_with("---")) {
        let count = calls[..=step].iter().filter(|call| name(call) == name(calls[step])).count();
        run(step, &format!("-e inject={}:signal=KILL:when={count}", name(calls[step])));
    }
}

#[test]
fn held_work_is_refused_at_the_time_out_and_can_be_cancelled() {
    for (script, worker) in KINDS {
        let (server, _holders) = full("");
        let _first = (script == PUSH).then(|| busy_push(&server));
        let (mut client, pid) = held(&server, server.shimmed(script).env("REMOTE_USER", "alice"), worker);
        server.throttle(&["cancel", "--client", "alice"]).ok();
        let ended = client.wait();
        has(&(ended.out + &ended.err), "cancelled by the server's operator");
        assert!(ended.code != 0 && is_absent(&server));
        until("it has ended", || !alive(pid));

        let config = read(server.path("config.toml"));
        server.configure(&format!("hosting.timeout = '300ms'\n{config}"));
        let ended = server.shimmed(script).finish();
        has(&(ended.out + &ended.err), "timed out");
        assert!(ended.code != 0 && is_absent(&server));
    }
}

#[test]
fn a_page_that_has_a_lock_is_never_stopped() {
    for lock in ["exec 5> $HOME/slot; flock 5", "exec 5> $HOME/slot.lock"] {
        let (server, _holders) = full("");
        server.script("page", &format!("{lock}; {BURN}; echo whole"));
        assert_eq!(server.shimmed(PAGE).ok(), "whole\n");
    }
}

#[test]
fn a_pack_ends_at_once_when_its_client_is_killed() {
    for config in ["", CACHE] {
        let server = Server::new(65536, config);
        server.script("hook", SPIN);
        server.sh("git config --global uploadpack.packObjectsHook $HOME/hook; git config --global uploadpack.keepAlive 0").ok();
        let clone = server.shimmed(CLONE).start();
        let pack = descendant(clone.pid(), "until");
        clone.signal(Signal::SIGKILL);
        until("the pack has ended", || !alive(pack));
    }
}

#[test]
fn with_no_memory_to_spare_archives_pushes_and_pages_start_one_at_a_time() {
    let server = Server::new(7, "");
    server.script("page", &format!("echo in; {SPIN}"));
    let first = server.shimmed(PAGE).start();
    first.await_in();
    server.sh("git init -q --bare empty.git").ok();
    let mut others = [PUSH, ARCHIVE, PAGE].map(|script| server.enqueue(&mut server.shimmed(script)));
    until("all wait for memory", || {
        (0..3).all(|at| server.pool("hosting")["waiters"][at]["waiting_for"] == "memory")
    });
    write(server.path("stop"), "");
    others.iter_mut().for_each(|client| _ = client.wait().ok());
}

#[test]
fn what_a_step_starts_does_not_pass_through_the_shims() {
    let server = Server::new(65536, "");
    let note = server.script("note", "echo $GIT_EXEC_PATH > $HOME/noted");
    server.sh(&format!("git -C tiny.git config core.alternateRefsCommand {}", note.display())).ok();
    server.push("topic").start().wait().ok();
    let folder = read(server.path("noted"));
    assert!(std::path::Path::new(folder.trim()).join("mergetools").is_dir(), "{folder} is not git's own");
}

#[test]
fn a_slow_reader_with_much_memory_holds_up_no_clone_that_fits() {
    let server = Server::new(352, "");
    let large = "cd work; head -c 40M /dev/urandom > large; git add .; git commit -qm large; git push -q ../repo.git main";
    server
        .sh(&format!(
            "git config --global core.compression 0; git config --global receive.unpackLimit 100; {large}"
        ))
        .ok();
    let mut reader = server
        .shimmed(
            "git-upload-pack --stateless-rpc repo.git | { head -c 100000 >/dev/null; echo in; sleep 600; }",
        )
        .start();
    reader.send(server.clone_request());
    reader.await_in();
    server.clone_to("copy").ok();
}

#[test]
fn work_that_has_slept_asks_again_for_the_memory_that_it_had_not_taken() {
    let server = Server::new(65536, "");
    let _largest = {
        server.script("spin", &format!("echo in; {SPIN}"));
        let page = server.shimmed("exec $THROTTLE cgi -- $HOME/spin").env("PATH_INFO", "/spin").start();
        page.await_in();
        page
    };
    server.sh("mkfifo wake end").ok();
    server.script(
        "page",
        "echo in; cat $HOME/wake; { head -c 10M /dev/zero; cat $HOME/end; } | tail >/dev/null",
    );
    let mut sleeper = server.shimmed(PAGE).start();
    sleeper.await_in();
    let runner = procfs::process::Process::new(sleeper.pid() as i32).unwrap();
    let sleeps = || runner.status().unwrap().voluntary_ctxt_switches.unwrap();
    let before = sleeps();
    server.machine.memory(65536, 4);
    until("its runner has looked a few times", || sleeps() > before + 4);
    server.sh(": > wake").ok();
    until("it waits for memory", || server.pool("hosting")["waiters"][0]["waiting_for"] == "memory");
    server.machine.memory(65536, 65536);
    server.sh(": > end").ok();
    sleeper.wait().ok();
}

#[test]
fn a_full_queue_refuses_ever_new_addresses_before_a_person_who_has_signed_in() {
    let sandbox = Sandbox::new(&format!("{}hosting.queue.max = 6", fixed(1))).with_repo();
    let holder = sandbox.hold("hosting");
    let clone = |variable: &str, name: String| sandbox.clone_to(&name).env(variable, &name).start();
    let _crowd: Vec<Process> =
        (1..=6).map(|number| clone("REMOTE_ADDR", format!("192.0.2.{number}"))).collect();
    sandbox.await_count("hosting", "queued", 6);
    let mut people: Vec<Process> =
        (1..=3).map(|number| clone("REMOTE_USER", format!("person{number}"))).collect();
    sandbox.await_count("hosting", "refused", 3);
    drop(holder);
    people.iter_mut().for_each(|person| _ = person.wait().ok());
}

#[test]
fn the_history_has_the_cpu_time_and_bytes_of_pages_and_archives() {
    let (server, holders) = full("");
    drop(holders);
    server.shimmed(PAGE).ok();
    server.shimmed(ARCHIVE).ok();
    let archive = std::fs::metadata(server.path("copy.zip")).unwrap().len();
    for (kind, bytes) in [("page", 6), ("archive", archive)] {
        let record = records(&server).into_iter().find(|record| record["kind"] == kind).unwrap();
        assert!(record["cpu"].as_f64() > Some(0.05) && record.get("at_least").is_none(), "{record}");
        assert!(record["bytes"].as_u64() >= Some(bytes) && record["end"] == "done", "{record}");
    }
}

/// The page passes the signal that ends it back up, as a service does by dying first.
#[test]
fn abandoned_work_is_recorded_though_its_runner_is_told_to_end_meanwhile() {
    let server = Server::new(65536, "");
    server.script(
        "page",
        &format!("trap 'kill $PPID; exit' TERM; {BURN}; echo in; while [ -d $HOME ]; do :; done"),
    );
    let mut client = server.shimmed(PAGE).start();
    client.await_in();
    client.signal(Signal::SIGTERM);
    client.wait();
    let record = records(&server).remove(0);
    assert!(record["cpu"].as_f64() > Some(0.05) && record["end"] == "left", "{record}");
}

/// Every process of ours is stopped as it opens the config. The step has by then seen that its parent is the service.
#[test]
fn a_step_that_loses_its_service_as_it_starts_is_not_charged_for_the_process_that_adopts_it() {
    needs!("strace");
    let server = Server::new(65536, "");
    let strace = "exec strace -f -o trace -P $HOME/config.toml -e inject=open,openat:signal=STOP:when=1";
    let mut client = server.shimmed(&ARCHIVE.replace("exec", strace)).start();
    let has_stopped = |pid: u32| {
        let trace = read_so_far(server.path("trace"));
        trace.lines().any(|line| line.starts_with(&format!("{pid} ")) && line.contains("stopped by"))
    };
    let is_the_step = |pid: &u32| read_so_far(format!("/proc/{pid}/cmdline")).contains("--writer");
    let go_on =
        |pid: u32| _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), Signal::SIGCONT);
    until("the step has stopped", || {
        let stopped = family(client.pid()).unwrap().into_iter().filter(|&pid| has_stopped(pid));
        let (steps, others): (Vec<u32>, Vec<u32>) = stopped.partition(is_the_step);
        others.into_iter().for_each(go_on);
        !steps.is_empty()
    });
    let step = descendant(client.pid(), "--writer");
    let service = parent(step).unwrap();
    signal(service, Signal::SIGKILL);
    until("the step is adopted", || parent(step) != Some(service));
    go_on(step);
    client.wait();
    let charged: f64 = records(&server).iter().filter_map(|record| record["cpu"].as_f64()).sum();
    assert!(charged < 5.0, "{charged} s");
}
