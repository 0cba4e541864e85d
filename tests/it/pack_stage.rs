//! The `refs` and `pack-objects` pools, and `fetch_ticket = "pack"`.

use crate::support::*;

fn pack_mode(more: &str) -> Sandbox {
    Sandbox::new(&format!("fetch_ticket = 'pack'\n{}{more}", fixed(1))).with_repo()
}

#[test]
fn cheap_stateless_requests_take_a_refs_ticket_and_git_gets_all_its_input() {
    let sandbox = Sandbox::new(&format!("{}hosting.timeout = 0", fixed(1))).with_repo();
    let _holder = sandbox.hold("hosting");
    let stateless =
        |program: &str| format!("GIT_PROTOCOL=version=2 {program}git-upload-pack --stateless-rpc repo.git");
    write(sandbox.path("request"), "000cagent=x\n0014command=ls-refs\n00010009peel\n0000");
    let expected = sandbox.sh(&format!("{} < request", stateless(""))).ok();
    has(&expected, "refs/heads/main");
    for feed in ["< request", "cat request |"] {
        assert_eq!(sandbox.sh(&format!("{feed} {}", stateless("shims/"))).ok(), expected, "{feed}");
    }
    let (mut slow, request) = (sandbox.sh(&stateless("exec shims/")).start(), read(sandbox.path("request")));
    slow.send(&request[..19]);
    until("it waits for the rest", || {
        state_of(slow.pid()) == Some('S') && read(format!("/proc/{}/comm", slow.pid())) != "sh\n"
    });
    slow.send(&request[19..]);
    assert_eq!(slow.finish().ok(), expected);
    sandbox.shimmed("git-upload-pack --http-backend-info-refs repo.git; git receive-pack --stateless-rpc --advertise-refs repo.git").ok();
    assert_eq!(sandbox.count("refs", "admitted"), 5);
    assert_eq!(sandbox.sh(&stateless("shims/")).fed("0012command=fetch\n00010000").code, 75);
}

#[test]
fn ls_remote_and_an_up_to_date_fetch_pass_a_queue_of_clones() {
    let sandbox = pack_mode("refs.fixed.limit = 1");
    sandbox.clone_to("current").ok();
    let mut holder = sandbox.hold("hosting");
    let mut clones: Vec<Process> =
        (0..4).map(|number| sandbox.enqueue(&mut sandbox.clone_to(&format!("c{number}")))).collect();
    has(
        &sandbox.shimmed("cd current; git fetch; git -c protocol.version=0 fetch; git ls-remote").ok(),
        "refs/heads/main",
    );
    assert_eq!((sandbox.count("hosting", "queued"), sandbox.count("refs", "running")), (4, 0));
    holder.finish();
    clones.iter_mut().for_each(|clone| _ = clone.wait().ok());
}

#[test]
fn a_queued_client_sees_its_place_unless_quiet_and_gets_keepalives() {
    let sandbox = pack_mode("");
    sandbox.sh("git -C repo.git config uploadpack.keepAlive 1").ok();
    let mut holder = sandbox.hold("hosting");
    let mut quiet = sandbox.enqueue(&mut sandbox.clone_to("quiet"));
    let mut raw = sandbox.shim("git-upload-pack").arg("repo.git").start();
    raw.send(sandbox.clone_request());
    sandbox.await_count("hosting", "queued", 2);
    let loud = sandbox.enqueue(&mut sandbox.shimmed("git clone --progress file://$HOME/repo.git loud"));
    until("the place shows", || loud.err().contains("remote: git-throttle: waiting for"));
    has(&loud.err(), "place 3 of 3");
    until("a keepalive comes", || raw.out().contains("0005\x01"));
    holder.finish();
    assert_eq!(quiet.wait().err, "");
}

#[test]
fn a_refusal_at_the_pack_stage_says_busy_and_never_corrupt() {
    let limiter = "[pack_objects_limiting]\nmax_concurrency = 1\nmax_queue_wait = '10ms'";
    let modes = [
        ("hosting", format!("fetch_ticket = 'pack'\n{}hosting.timeout = 0", fixed(1))),
        ("pack-objects", limiter.into()),
    ];
    for (pool, config) in modes {
        let sandbox = Sandbox::new(&config).with_repo();
        let _holder = sandbox.hold(pool);
        for options in ["-c protocol.version=0 clone -q", "-c protocol.version=2 clone --progress"].repeat(5)
        {
            sandbox.shimmed(&format!("git {options} file://$HOME/repo.git x")).finish().was_refused();
        }
    }
}

#[test]
fn a_client_that_hangs_up_at_the_pack_stage_leaves_the_queue() {
    let sandbox = pack_mode("").with_gate();
    sandbox.sh("git -C repo.git config uploadpack.keepAlive 3600").ok();
    let _holder = sandbox.hold("hosting");
    let mut client = sandbox.shim("git-upload-pack").arg("repo.git").start_piped();
    client.send(sandbox.clone_request().replace("ofs-delta", "no-progress").replacen("004a", "004c", 1));
    sandbox.await_count("hosting", "queued", 1);
    client.child.stdout.take();
    client.wait();
    assert_eq!((sandbox.count("hosting", "departed"), sandbox.packs_built()), (1, 0));
}

#[test]
fn the_real_pack_objects_writes_straight_to_upload_pack() {
    let sandbox = Sandbox::new("[pack_objects_limiting]").with_big_repo();
    let mut client = sandbox.shim("git-upload-pack").arg("repo.git").start_piped();
    client.send(sandbox.clone_request());
    sandbox.await_count("pack-objects", "running", 1);
    let holder = sandbox.pool("pack-objects")["holders"][0]["pid"].as_u64().unwrap() as u32;
    let output = |pid: u32| std::fs::read_link(format!("/proc/{pid}/fd/1")).unwrap();
    assert_eq!(output(descendant(holder, "git pack-objects")), output(holder));
    assert_eq!(sandbox.count("hosting", "running"), 1);
}

#[test]
fn the_hook_can_be_named_in_system_config_with_or_without_a_shim() {
    let sandbox =
        Sandbox::new("[pack_objects_limiting]\nmax_concurrency = 1\nmax_queue_wait = '10ms'").with_repo();
    write(
        sandbox.path("system"),
        read(project("shims/hook.gitconfig")).replace("/usr/local/bin/git-throttle", BINARY),
    );
    let clone = |git: &str| {
        let script = format!(
            "rm -rf x; unset GIT_CONFIG_NOSYSTEM; GIT_CONFIG_SYSTEM=$HOME/system {git} clone -q file://$HOME/repo.git x"
        );
        sandbox.sh(&script).finish()
    };
    clone("git").ok();
    clone("shims/git").ok();
    assert_eq!(sandbox.count("pack-objects", "admitted"), 2);
    let _holder = sandbox.hold("pack-objects");
    clone("git").was_refused();
}

#[test]
fn a_copy_of_the_binary_in_an_odd_folder_can_call_itself_back() {
    let sandbox = pack_mode("");
    let script = "d=\"$HOME/it's a \\$dir!\"; mkdir \"$d\"; cp $THROTTLE \"$d/git-upload-pack\"; \"$d/git-upload-pack\" repo.git";
    has(&sandbox.sh(script).fed(sandbox.clone_request()).ok(), "PACK");
    assert_eq!(sandbox.count("hosting", "admitted"), 1);
}

#[test]
fn no_mix_of_limits_deadlocks() {
    for mode in ["connection", "pack"] {
        for limiter in ["", "[pack_objects_limiting]\nmax_concurrency = 1\n"] {
            for cache in ["", "[pack_objects_cache]\nenabled = true\nmax_readers = 1\ndir = '$HOME/cache'"] {
                let config =
                    format!("fetch_ticket = '{mode}'\nrefs.fixed.limit = 1\n{}{limiter}{cache}", fixed(1));
                let sandbox = Sandbox::new(&config).with_repo();
                // Each push clones what the other clients are cloning.
                sandbox.script(
                    "other.git/hooks/post-receive",
                    "unset GIT_DIR; $HOME/shims/git clone -q file://$HOME/repo.git $HOME/nested$$",
                );
                sandbox.sh("git init -q --bare other.git").ok();
                let push = |number| {
                    sandbox.shimmed(&format!("git -C work push -q file://$HOME/other.git main:b{number}"))
                };
                let mut clients: Vec<Process> = (0..3)
                    .flat_map(|n| [push(n).start(), sandbox.clone_to(&format!("c{n}")).start()])
                    .collect();
                clients.iter_mut().for_each(|client| _ = client.wait().ok());
                assert_eq!(sandbox.sh("ls -d nested*/file3 | wc -l").ok(), "3\n", "{config}");
            }
        }
    }
}

#[test]
fn a_refusal_at_the_pack_stage_is_readable_in_jgit_dulwich_and_libgit2() {
    let dulwich = project("target/tools/usr/bin/dulwich").display().to_string();
    needs!("jgit", &dulwich, "/usr/bin/python3");
    let sandbox = pack_mode("hosting.timeout = 0");
    let libgit2 = "/usr/bin/python3 -c 'import pygit2, sys
class Show(pygit2.RemoteCallbacks):
    def sideband_progress(self, text): print(text, file=sys.stderr)
pygit2.clone_repository(*sys.argv[1:], callbacks=Show())'";
    let jgit = format!("{JGIT} clone --quiet");
    let dulwich = dulwich + " clone";
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let clone = |client: &str| {
        let url = format!("git://{}$HOME/repo.git", listener.local_addr().unwrap());
        let mut client = sandbox.sh(&format!("rm -rf x; {client} {url} x")).start();
        until("the client ends", || {
            if let Ok((socket, _)) = listener.accept() {
                let [input, output] = [socket.try_clone().unwrap(), socket].map(std::os::fd::OwnedFd::from);
                let mut daemon = sandbox.shim("git");
                daemon
                    .args(["daemon", "--inetd", "--export-all"])
                    .stdin(input)
                    .stdout(output)
                    .status()
                    .unwrap();
            }
            !alive(client.pid())
        });
        client.wait()
    };
    let mut holder = sandbox.hold("hosting");
    for client in [&jgit, &dulwich, libgit2] {
        let refused = clone(client);
        // The error itself is all that a program around one of these two libraries sees.
        let said = refused.out + &refused.err;
        let is_error =
            |line: &&str| client == libgit2 || line.contains("Exception:") || line.contains("Error:");
        has(&said.lines().filter(is_error).collect::<String>(), "the server is busy (");
    }
    holder.finish();
    [&jgit, &dulwich, libgit2].iter().for_each(|client| _ = clone(client).ok());
}

#[test]
fn gitalys_two_tables_leave_packs_under_the_hosting_limit_unless_fetch_ticket_is_set() {
    let tables =
        "[pack_objects_limiting]\n[pack_objects_cache]\nenabled = true\ndir = '$HOME/cache'\nmin_free = 0";
    let sandbox = Sandbox::new(&format!("{}{tables}", fixed(1))).with_repo().with_gate();
    let mut first = sandbox.gated_clone("first");
    sandbox.await_gate("first");
    assert_eq!(["hosting", "pack-objects"].map(|pool| sandbox.count(pool, "running")), [1, 1]);
    let mut other = sandbox.enqueue(&mut sandbox.shimmed("git clone -q file://$HOME/work other"));
    sandbox.open_gate("first");
    first.wait().ok();
    other.wait().ok();

    sandbox.configure(&format!("fetch_ticket = 'pack'\n{}{tables}", fixed(1)));
    let _holder = sandbox.hold("hosting");
    sandbox.shimmed("git clone -q --depth 1 file://$HOME/work third").ok();
}
