use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::{BINARY, Process, Run, find_program, read_so_far, search_path, until, write};

/// With this variable set, every sandbox is one [`Sandbox::with_next_git`].
const NEXT_GIT: &str = "TEST_NEXT_GIT";

/// A config with a fixed `hosting` limit. More dotted keys may follow it.
pub fn fixed(limit: u32) -> String {
    format!("hosting.strategy = 'fixed'\nhosting.fixed.limit = {limit}\n")
}

/// Every git on PATH, and those in `TEST_GITS`.
pub fn gits() -> BTreeSet<PathBuf> {
    let on_path = std::env::split_paths(&search_path()).map(|folder| folder.join("git")).collect::<Vec<_>>();
    let named = std::env::split_paths(&std::env::var("TEST_GITS").unwrap_or_default()).collect::<Vec<_>>();
    on_path
        .into_iter()
        .chain(named)
        .filter_map(|path| path.canonicalize().ok())
        .filter(|path| path.is_file())
        .collect()
}

/// A scratch home with shims, a config file and a state folder.
pub struct Sandbox {
    root: TempDir,
    pub real_git: PathBuf,
}

impl Sandbox {
    pub fn new(config: &str) -> Self {
        if std::env::var_os(NEXT_GIT).is_some() {
            return Self::with_next_git(config);
        }
        Self::with_git(config, find_program("git").unwrap())
    }

    pub fn with_git(config: &str, real_git: PathBuf) -> Self {
        let sandbox = Self { root: TempDir::new().unwrap(), real_git };
        sandbox.configure(config);
        write(
            sandbox.path(".gitconfig"),
            "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n",
        );
        sandbox.throttle(&["install-shims", "shims"]).ok();
        sandbox
    }

    /// The newest git, with what are to be the defaults of git 3.0. Only [`Sandbox::sh`] may use a bare repository unnamed.
    pub fn with_next_git(config: &str) -> Self {
        let sandbox = Self::with_git(config, super::NEWEST_GIT.into());
        sandbox.sh("git config --global init.defaultRefFormat reftable; git config --global init.defaultObjectFormat sha256").ok();
        write(sandbox.path("system-config"), "[safe]\nbareRepository = explicit\n");
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// `$HOME` in the text stands for the sandbox.
    pub fn configure(&self, config: &str) {
        write(self.path("config.new"), config.replace("$HOME", self.root.path().to_str().unwrap()));
        fs::rename(self.path("config.new"), self.path("config.toml")).unwrap();
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let path = format!("{}:{}", self.real_git.parent().unwrap().display(), search_path());
        command.env_clear().current_dir(self.root.path()).env("HOME", self.root.path()).env("PATH", path);
        command
            .env("GIT_THROTTLE_CONFIG", self.path("config.toml"))
            .env("GIT_THROTTLE_STATE_DIR", self.path("state"));
        if self.path("system-config").exists() {
            command.env("GIT_CONFIG_SYSTEM", self.path("system-config"));
        } else {
            command.env("GIT_CONFIG_NOSYSTEM", "1");
        }
        command.env("LC_ALL", "C.UTF-8").env("THROTTLE", BINARY);
        command.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|name| (name, "1700000000 +0000")));
        command
    }

    pub fn throttle(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(BINARY);
        command.args(arguments);
        command
    }

    pub fn shim(&self, name: &str) -> Command {
        self.command(self.path("shims").join(name))
    }

    /// A script in which `git` is the real one.
    pub fn sh(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-ec", script]).env("GIT_CONFIG_NOSYSTEM", "1");
        command
    }

    /// A script with the shim folder first on PATH.
    pub fn shimmed(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-ec", &format!("PATH=$HOME/shims:$PATH\n{script}")]);
        command
    }

    /// Written by another process: a file that this one had open for writing could not be executed
    /// while any thread forks.
    pub fn script(&self, name: &str, body: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        self.command("tee").arg(&path).fed(format!("#!/bin/sh\n{body}\n")).ok();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// Makes `work`, with three commits, and its bare clone `repo.git`.
    pub fn with_repo(self) -> Self {
        self.sh("git init -q work; cd work; git symbolic-ref HEAD refs/heads/main
            for n in 1 2 3; do echo $n > file$n; git add .; git commit -qm $n; done
            git clone -q --bare . ../repo.git")
            .ok();
        self
    }

    /// Like [`Sandbox::with_repo`], with a pack that no pipe can hold.
    pub fn with_big_repo(self) -> Self {
        let sandbox = self.with_repo();
        sandbox.sh("cd work; head -c 3000000 /dev/urandom > big; git add .; git commit -qm big
            git push -q ../repo.git main; git -C ../repo.git repack -qad; rm -f ../repo.git/objects/pack/*.bitmap").ok();
        sandbox
    }

    /// Gives git an operator's hook that notes each pack in the file `built`. A fetch with `GATE=name`
    /// then makes `name.in`, and waits for [`Sandbox::open_gate`]. With the cache on it spins, since nobody follows a sleeper.
    pub fn with_gate(self) -> Self {
        let body = r#"echo "${GATE:-}" >> "$HOME/built"
            if [ -n "${GATE:-}" ]; then
                : > "$HOME/$GATE.in"
                until [ -e "$HOME/$GATE.go" ] || [ ! -d "$HOME" ]; do [ -d "$HOME/cache" ] || sleep 0.02; done
            fi
            exec "$@""#;
        self.script("gate", body);
        self.sh("git config --global uploadpack.packObjectsHook $HOME/gate").ok();
        self
    }

    pub fn at_gate(&self, name: &str) -> bool {
        self.path(&format!("{name}.in")).exists()
    }

    #[track_caller]
    pub fn await_gate(&self, name: &str) {
        until(&format!("{name} builds its pack"), || self.at_gate(name));
    }

    pub fn open_gate(&self, name: &str) {
        write(self.path(&format!("{name}.go")), "");
    }

    pub fn packs_built(&self) -> usize {
        read_so_far(self.path("built")).lines().count()
    }

    /// A real clone of `repo.git` through the shims.
    pub fn clone_to(&self, name: &str) -> Command {
        self.shimmed(&format!("exec git clone -q file://$HOME/repo.git {name}"))
    }

    /// The same, stopping at the gate.
    pub fn gated_clone(&self, name: &str) -> Process {
        self.clone_to(name).env("GATE", name).start()
    }

    /// What a client sends to clone `repo.git` in protocol 0.
    pub fn clone_request(&self) -> String {
        let tip = self.sh("git -C repo.git rev-parse main").ok();
        let format = if tip.trim().len() == 64 { " object-format=sha256" } else { "" };
        let want = format!("want {} side-band-64k ofs-delta{format}\n", tip.trim());
        format!("{:04x}{want}00000009done\n", want.len() + 4)
    }

    /// Prints `in` once it has a ticket, and holds it until its input closes.
    pub fn job(&self, pool: &str) -> Command {
        self.throttle(&["run", "--pool", pool, "--", "sh", "-c", "echo in; exec cat"])
    }

    #[track_caller]
    pub fn hold(&self, pool: &str) -> Process {
        let job = self.job(pool).start();
        job.await_in();
        job
    }

    /// Holds a ticket in `hosting` as `client`, and always wants a CPU.
    #[track_caller]
    pub fn spin_as(&self, client: &str) -> Process {
        let job = self
            .throttle(&["run", "--", "sh", "-c", &format!("echo in; {}", super::SPIN)])
            .env("REMOTE_USER", client)
            .start();
        job.await_in();
        // A job that is measured while it starts may be found asleep.
        until("it spins", || {
            read_so_far(format!("/proc/{}/cmdline", job.pid())).starts_with("sh\0-c\0until")
        });
        job
    }

    /// Starts `command`, and waits until it has made the queue of `hosting` longer.
    #[track_caller]
    pub fn enqueue(&self, command: &mut Command) -> Process {
        let before = self.count("hosting", "queued");
        let process = command.start();
        self.await_count("hosting", "queued", before + 1);
        process
    }

    #[track_caller]
    pub fn waiter(&self) -> Process {
        self.enqueue(&mut self.job("hosting"))
    }

    #[track_caller]
    pub fn json(&self, command: &str) -> Value {
        serde_json::from_str(&self.throttle(&[command, "--json"]).ok()).unwrap()
    }

    #[track_caller]
    pub fn pool(&self, pool: &str) -> Value {
        self.json("status")["pools"][pool].take()
    }

    #[track_caller]
    pub fn count(&self, pool: &str, field: &str) -> u64 {
        self.pool(pool)[field].as_u64().unwrap()
    }

    #[track_caller]
    pub fn await_count(&self, pool: &str, field: &str, count: u64) {
        until(&format!("{pool} has {field} {count}"), || self.count(pool, field) == count);
    }

    /// The lines of `log = '$HOME/log'` that are of one kind.
    pub fn logged(&self, event: &str) -> Vec<Value> {
        let lines = read_so_far(self.path("log"));
        lines
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|line| line["event"] == event)
            .collect()
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let status = self.throttle(&["status"]).output().map(|output| output.stdout);
            let _ = std::io::Write::write_all(&mut std::io::stderr(), &status.unwrap_or_default());
        }
        // A fault in a state folder is noted outside it, and so is its history.
        let key = git_throttle::text::fingerprint(self.path("state").as_os_str().as_encoded_bytes());
        let _ =
            fs::remove_file(format!("/dev/shm/git-throttle.faults.{key:016x}.{}", nix::unistd::geteuid()));
        let _ = fs::remove_dir_all(format!(
            "/var/tmp/git-throttle-history-{}-{key:016x}",
            nix::unistd::geteuid()
        ));
    }
}
