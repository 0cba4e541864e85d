//! Work waits only for work of its own size, and holders count for what they use.

use crate::support::*;

pub const CACHE: &str = "[pack_objects_cache]\nenabled = true\ndir = '$HOME/cache'\nmin_free = 0";

/// A server whose CPUs are full, with the big `repo.git` and a tiny `tiny.git`.
pub struct Server {
    pub sandbox: Sandbox,
    pub machine: Machine,
}

impl std::ops::Deref for Server {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Server {
    pub fn new(memory_mib: u64, config: &str) -> Self {
        let machine = Machine::new();
        machine.cpu(100);
        machine.memory(memory_mib, memory_mib * 2 / 3);
        let sandbox =
            Sandbox::new(&format!("{}log = '$HOME/log'\n{config}", machine.config())).with_big_repo();
        let tiny = "git init -q --bare tiny.git; git -C work push -q ../tiny.git main~1:refs/heads/main
            git config --global uploadpack.allowFilter true; git clone -q tiny.git mine";
        sandbox.sh(tiny).ok();
        Self { sandbox, machine }
    }

    /// Its maximum of two, and the ticket that it keeps for a newcomer, are taken by work that does not end. A clone of
    /// `repo.git` is heavy.
    pub fn full(config: &str) -> (Self, [Process; 3]) {
        let server = Self::new(65536, &format!("hosting.adaptive.limit.max = 2\n{config}"));
        let heavy =
            "cd work; seq 1200000 > numbers; git add .; git commit -qm numbers; git push -q ../repo.git main";
        server.sh(heavy).ok();
        let holders = ["one", "two", "three"].map(|name| server.spin_as(name));
        (server, holders)
    }

    /// Starts a client, and waits until the queue has grown by it.
    fn queue_up(&self, script: &str) -> Process {
        let before = self.count("hosting", "queued");
        let client = self.shimmed(script).start();
        until(script, || {
            let pool = self.pool("hosting");
            pool["queued"] == before + 1
        });
        client
    }

    pub fn push(&self, branch: &str) -> std::process::Command {
        self.shimmed(&format!("exec git -C mine push -q file://$HOME/tiny.git main:{branch}"))
    }
}

#[test]
fn auto_charges_for_the_pack_unless_a_reference_system_is_asked_for() {
    for (config, charged) in [
        ("", "pack"),
        ("hosting.adaptive.memory.service = '100TiB'", "pack"),
        ("fetch_ticket = 'connection'", "connection"),
        ("hosting.adaptive.headroom = false", "connection"),
        ("hosting.strategy = 'fixed'", "connection"),
        ("hosting.strategy = 'aimd'", "connection"),
        ("hosting = 4", "connection"),
        (&format!("hosting.strategy = 'fixed'\n{CACHE}"), "pack"),
    ] {
        assert_eq!(Sandbox::new(config).json("config")["fetch_ticket"], charged, "{config}");
    }
}

#[test]
fn small_work_of_every_form_runs_while_clones_queue() {
    for config in ["", CACHE, "[pack_objects_limiting]"] {
        let (server, _holders) = Server::full(config);
        server.sh("git clone -q repo.git behind; git -C work commit -q --allow-empty -m new; git -C work push -q ../repo.git main").ok();
        let _clones = ["", "--depth 1"]
            .map(|options| server.queue_up(&format!("git clone -q {options} file://$HOME/repo.git c$$")));
        let jobs =
            "git -C mine commit -q --allow-empty -m mine; git -C mine push -q file://$HOME/tiny.git main
            git ls-remote file://$HOME/repo.git
            git -C behind pull -q file://$HOME/repo.git main
            git clone -q file://$HOME/tiny.git small; git -C small fsck
            git clone -qn --filter=blob:none file://$HOME/repo.git lazy; git -C lazy blame main -- file1
            git archive --remote=tiny.git main > archive";
        server.shimmed(jobs).ok();
        assert_eq!(server.sh("git -C behind log -1 --format=%s").ok(), "new\n");
        assert_eq!(server.count("hosting", "queued"), 2, "{config}");
    }
}

#[test]
fn requests_that_only_list_things_take_a_light_ticket() {
    let sandbox = Sandbox::new(&format!("{}hosting.timeout = 0", fixed(1))).with_repo();
    let _holder = sandbox.hold("hosting");
    for command in ["bundle-uri", "object-info"] {
        let mut request = sandbox.shimmed("GIT_PROTOCOL=version=2 git upload-pack --stateless-rpc repo.git");
        lacks(&request.fed(format!("{:04x}command={command}\n0000", command.len() + 13)).out, "busy");
    }
    assert_eq!(sandbox.count("refs", "admitted"), 2);
}

#[test]
fn heavy_work_queues_however_it_is_dressed_and_the_operators_hook_runs_once() {
    let (server, _holders) = Server::full("");
    let prepare = "git clone -q tiny.git behind; git -C work rm -q big numbers; git -C work commit -qm gone; git -C work push -q ../repo.git main
        git clone -q --depth 1 file://$HOME/repo.git shallow";
    server.sh(prepare).ok();
    let server = Server { sandbox: server.sandbox.with_gate(), ..server };
    let mut heavy = [
        server.queue_up("git -C behind fetch -q file://$HOME/repo.git main"),
        server.queue_up("git -C shallow fetch -q --unshallow"),
        server.queue_up("git clone -q file://$HOME/repo.git first"),
    ];
    server.shimmed("git clone -q file://$HOME/tiny.git small").ok();
    assert_eq!(server.packs_built(), 4);

    // What a clone of this repository costs is known by now, so the next is not even started.
    let admitted = server.count("hosting", "admitted");
    let mut second = server.queue_up("git clone -q file://$HOME/repo.git second");
    assert_eq!(server.count("hosting", "admitted"), admitted);
    write(server.path("stop"), "");
    heavy.iter_mut().chain([&mut second]).for_each(|client| _ = client.wait().ok());
    assert_eq!(server.packs_built(), 5);
    server.sh("cmp first/file3 second/file3; git -C shallow fsck").ok();
}

#[test]
fn no_number_of_fetches_keeps_a_push_out_by_the_limit_a_cap_or_the_queue() {
    let (server, _holders) =
        Server::full("hosting.queue.max = 2\nhosting.per_client.max = 1\nhosting.per_repo.max = 1");
    let _queued =
        ["a", "b"].map(|name| server.queue_up(&format!("git clone -q file://$HOME/repo.git {name}")));
    server.clone_to("refused").finish().was_refused();
    let push = "head -c 3000000 /dev/urandom > work/more; git -C work add .; git -C work commit -qm more
        git -C work push -q file://$HOME/repo.git main";
    server.shimmed(push).env("REMOTE_USER", "one").ok();
}

#[test]
fn a_push_passes_the_fetches_that_a_repositorys_cap_holds() {
    let server = Server::new(65536, "hosting.per_repo.max = 3");
    let server = Server { sandbox: server.sandbox.with_gate(), ..server };
    let _fetches: Vec<Process> = (0..9).map(|number| server.gated_clone(&format!("c{number}"))).collect();
    until("six wait", || {
        let pool = server.pool("hosting");
        assert!(pool["running"].as_u64() <= Some(3), "{pool}");
        pool["running"] == 3 && pool["queued"] == 6
    });
    server.shimmed("git -C work push -q file://$HOME/repo.git main:new").ok();
}

#[test]
fn a_flood_of_heavy_pushes_is_bounded_and_starves_neither_fetches_nor_small_pushes_to_the_same_repository() {
    let server = Server::new(65536, "");
    server.script("repo.git/hooks/pre-receive", &format!("case $(cat) in *heavy*) {BURN}; {SPIN}; esac"));
    let push = |client: &str, branch: &str| {
        let mut push = server.shimmed(&format!("git -C work push -q file://$HOME/repo.git main:{branch}"));
        push.env("REMOTE_USER", client).start()
    };
    let flood = |number: u32| push("flooder", &format!("heavy{number}"));
    let mut pushes: Vec<Process> = (0..2).map(flood).collect();
    until("they have proved heavy", || {
        (0..2).all(|holder| server.pool("hosting")["holders"][holder]["cost"] == "heavy")
    });
    pushes.extend((2..16).map(flood));
    let most_wait = || server.count("hosting", "queued") >= 8;
    until("most wait", most_wait);
    server.clone_to("heavy").ok();
    push("alice", "small").wait().ok();
    assert!(most_wait());
}

#[test]
fn sleeping_hooks_slow_uploads_and_silent_connections_keep_nobody_out_of_a_small_busy_host() {
    for memory_mib in [370, 1024, 65536] {
        let server = Server::new(memory_mib, "hosting.stall.after = 'off'");
        server.script("repo.git/hooks/pre-receive", "exec sleep 600");
        let hung =
            |n: u32| server.shimmed(&format!("git -C work push -q file://$HOME/repo.git main:b{n}")).start();
        let _hung: Vec<Process> = (0..4).map(hung).collect();
        let mut upload = crate::stalls::half_a_push(&server);
        let _silent: Vec<Process> =
            (0..40).map(|_| server.shim("git-upload-pack").arg("repo.git").start()).collect();
        server.await_count("hosting", "admitted", 5);
        let pack = std::fs::read(server.path("pack")).unwrap();
        let mut rest = pack[1_000_000..].iter();
        let mut clients = [server.clone_to("heavy").start(), server.push("small").start()];
        until("the others are served", || {
            upload.send([*rest.next().unwrap()]);
            clients.iter().all(|client| !alive(client.pid()))
        });
        clients.iter_mut().for_each(|client| _ = client.wait().ok());
    }
}

#[test]
fn on_a_small_host_a_heavy_pack_waits_for_memory_only_once_it_takes_much() {
    let server = Server::new(370, "");
    let commits = "git init -q -b main lean; cd lean
        for n in $(seq 40); do seq ${n}00000 ${n}50000 | tr 1-8 0 > $n; done; git add .; git commit -qm lean
        git clone -q ../lean ../greedy; cd ../greedy
        for n in 1 2 3; do seq $n 4000000 > large; git add .; git commit -qm $n; done";
    server.sh(commits).ok();
    let _large = server.spin_as("one");
    server.shimmed("git clone -q file://$HOME/lean a").ok();
    let _clone = server.queue_up("git clone -q file://$HOME/greedy greedy-clone");
    until("it waits for memory", || server.pool("hosting")["waiters"][0]["waiting_for"] == "memory");
}

#[test]
fn a_push_never_waits_for_the_fetch_that_its_hook_makes_over_a_new_connection() {
    let server = Server::new(370, "hosting.stall.after = 'off'\nhosting.per_client.max = 1");
    server.sh("mkfifo asked done").ok();
    server.script(
        "tiny.git/hooks/post-receive",
        "case $(cat) in *deploy) echo > $HOME/asked; cat $HOME/done; esac",
    );
    let deploy = "cat asked; git clone -q file://$HOME/repo.git deployed; git -C mine push -q file://$HOME/tiny.git main:mark; echo > done";
    let mut deployer = server.shimmed(deploy).start();
    server.push("deploy").ok();
    deployer.wait().ok();
}

#[test]
fn eighty_pollers_are_all_answered_beside_clones() {
    let (server, _holders) = Server::full("");
    let _clone = server.queue_up("git clone -q file://$HOME/repo.git x");
    let mut pollers: Vec<Process> =
        (0..80).map(|_| server.shimmed("git ls-remote file://$HOME/repo.git").start()).collect();
    pollers.iter_mut().for_each(|poller| has(&poller.wait().ok(), "refs/heads/main"));
}

#[test]
fn listings_of_very_many_refs_count_as_heavy_and_other_listings_pass_them() {
    let server = Server::new(65536, "");
    let many = "seq -f \"$(git -C tiny.git rev-parse main) refs/tags/%08.0f\" 1000000 > refs; cp -a tiny.git many.git
        (echo '# pack-refs with: peeled fully-peeled sorted '; cat refs) > many.git/packed-refs";
    server.sh(many).ok();
    // They are one client, so none of them is a newcomer, for whom each level has extra room.
    let poll =
        || server.shimmed("while git-upload-pack --advertise-refs many.git; do :; done >/dev/null").start();
    let mut pollers = vec![poll()];
    until("it has proved heavy", || server.pool("refs")["holders"][0]["cost"] == "heavy");
    pollers.extend((1..14).map(|_| poll()));
    until("they are a crowd", || server.count("refs", "queued") >= 12);
    let admitted = server.count("refs", "admitted");
    until("each poller has had its turn, and the first have had another", || {
        let pool = server.pool("refs");
        // A listing's cost varies enough to fall in either of two levels, and each has room for two.
        assert!(pool["running"].as_u64().unwrap() - pool["idle"].as_u64().unwrap() <= 4, "{pool}");
        pool["admitted"].as_u64() > Some(admitted + 16)
    });
    server.shimmed("git ls-remote file://$HOME/tiny.git").ok();
}

#[test]
fn busy_commands_silent_connections_and_stuck_readers_of_one_client_take_no_pool_from_another() {
    let server = Server::new(65536, &format!("refs.fixed.limit = 2\n{CACHE}\nmax_readers = 2"));
    let from =
        |client: &str, mut command: std::process::Command| command.env("REMOTE_USER", client).start_piped();
    let fetch = || server.shimmed("exec git-upload-pack repo.git");
    let _silent: Vec<Process> = (0..12).map(|_| from("flooder", fetch())).collect();
    server.await_count("refs", "running", 12);
    from("other", server.clone_to("one")).wait().ok();

    until("the pack is stored", || {
        fetch().fed(server.clone_request()).ok();
        server.json("cache")["hits"].as_u64() > Some(0)
    });
    let mut readers = [0; 4].map(|_| from("flooder", fetch()));
    readers.iter_mut().for_each(|reader| reader.send(server.clone_request()));
    server.await_count("cache", "running", 4);
    let _busy = ["hosting", "refs"].map(|pool| {
        let spin = || from("flooder", server.throttle(&["run", "--pool", pool, "--", "sh", "-c", SPIN]));
        let jobs = [0; 12].map(|_| spin());
        until("some of them wait", || server.count(pool, "queued") > 0);
        jobs
    });
    from("other", server.shimmed("git clone -q --depth 1 file://$HOME/repo.git two")).wait().ok();
}
