use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{BINARY, Process, Run, project, until};

/// Everything that a server touches is replaced, so that snippets can be used with their real paths
/// and accounts. With `/usr/local` empty, the server's git is the distribution's.
const BOOT: &str = r#"
mount -t tmpfs guest /mnt
mkdir /mnt/project
cp -a /etc /mnt/etc
cp -a "$1/install.sh" "$1"/*.md "$1/shims" "$1/man" "$1/contrib" "$1/docs" /mnt/project
cp "$2" /mnt/binary
[ -z "$3" ] || cp "$3" /mnt
mkdir -p /mnt/tools "$1/target/tools"
mount --bind "$1/target/tools" /mnt/tools
mount --bind /mnt/etc /etc
rm -rf /etc/git-throttle /etc/gitconfig
for folder in /run /srv /home /root /usr/local /var /tmp /dev/shm; do
    mount -t tmpfs -o mode=755 guest $folder
done
mkdir /var/cache /var/empty /var/lib /var/log /var/tmp
ln -s /run /var/run
chmod 1777 /var/tmp /tmp /dev/shm
# The checkout may be in one of those folders, and the newest sshd finds its helpers by their full paths.
mkdir -p "$1/target/tools"
mount --bind /mnt/tools "$1/target/tools"
ip link set lo up
cd /root
id git >/dev/null 2>&1 && userdel -f git
useradd --create-home --password '*' --shell /bin/sh git
groupadd -f hosts
usermod -aG hosts git
usermod -aG hosts www-data
(umask 077; /mnt/project/install.sh --binary /mnt/binary --shared hosts)
mkdir /srv/git
git config --system user.name Test
git config --system user.email test@example.com
git config --system init.defaultBranch main
git init -q work
git -C work commit -q --allow-empty -m first
git clone -q --bare work /srv/git/repo.git
chown -R git: /srv/git
echo up
exec cat
"#;
const PATH: &str = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A fresh machine with git-throttle installed: its own mounts, accounts, loopback and processes.
/// All of it ends when this is dropped.
pub struct Guest {
    boot: Process,
}

impl Guest {
    pub fn new(config: &str) -> Self {
        Self::with_program(config, Path::new(""))
    }

    /// With a copy of `program` in `/mnt`.
    pub fn with_program(config: &str, program: &Path) -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args([
            "--mount",
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-ec",
            BOOT,
            "sh",
        ]);
        let boot = unshare.arg(project("")).arg(BINARY).arg(program).env_clear().env("PATH", PATH).start();
        until("the guest is up", || {
            assert!(super::alive(boot.pid()), "the guest has failed");
            boot.out().ends_with("up\n")
        });
        let guest = Self { boot };
        guest.configure(config);
        guest
    }

    /// A script for root, in `/root`. `$SHIMS` has the installed snippets.
    pub fn sh(&self, script: &str) -> Command {
        let namespace = |flag: &str, file: &str| format!("--{flag}=/proc/{}/ns/{file}", self.boot.pid());
        let mut command = Command::new("nsenter");
        command.args([
            namespace("mount", "mnt"),
            namespace("net", "net"),
            namespace("pid", "pid_for_children"),
        ]);
        command
            .args(["sh", "-ec", &format!("cd /root\n{script}")])
            .env_clear()
            .env("PATH", PATH)
            .env("HOME", "/root");
        command.env("SHIMS", "/usr/local/share/git-throttle/shims").env("GIT_TERMINAL_PROMPT", "0");
        command
    }

    pub fn configure(&self, config: &str) {
        self.sh("cat > /etc/new; mv /etc/new /etc/git-throttle/config.toml").fed(config).ok();
    }

    /// Starts a server, and waits until it listens on `port`.
    pub fn serve(&self, script: &str, port: u16) -> Process {
        let server = self.sh(script).start();
        until(&format!("port {port} is open"), || {
            assert!(super::alive(server.pid()), "the server has ended");
            self.sh(&format!("ss -Hltn sport = :{port}")).ok().contains("LISTEN")
        });
        server
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.sh("git-throttle status --json").ok()).unwrap()
    }

    #[track_caller]
    pub fn await_count(&self, field: &str, count: u64) {
        until(&format!("hosting has {field} {count}"), || self.status()["pools"]["hosting"][field] == count);
    }

    pub fn hold(&self) -> Process {
        let job = self.sh("exec git-throttle run -- sh -c 'echo in; exec cat'").start();
        job.await_in();
        job
    }
}
