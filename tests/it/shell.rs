//! `shell`, against the real `git-shell`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::*;

/// A sandbox whose `git` only notes its arguments.
fn recording() -> Sandbox {
    let sandbox = Sandbox::new("git = '$HOME/fake/git'\nshell.lfs_transfer = '$HOME/fake/git'");
    sandbox.script("fake/git", "printf '%s|' \"$@\" | od -c");
    sandbox
}

fn shell(sandbox: &Sandbox, command: impl AsRef<[u8]>) -> std::process::Command {
    let mut shell = sandbox.throttle(&["--config", "config.toml", "--state-dir", "state", "shell"]);
    shell.env("SSH_ORIGINAL_COMMAND", OsStr::from_bytes(command.as_ref()));
    shell
}

#[test]
fn accepts_exactly_what_git_shell_accepts() {
    needs!("git-shell");
    let sandbox = recording();
    let starts: [&[u8]; 9] =
        [b"git-", b"git-", b"git-", b"git ", b"git\t", b"git\n", b"git\x0c", b"git  ", b" git-"];
    let names: [&[u8]; 6] =
        [b"upload-pack", b"receive-pack", b"upload-archive", b"upload-pack", b"upload-packs", b"log"];
    let pieces: [&[u8]; 16] = [
        b"a", b"/b.git", b"~", b"~u/", b"-", b" ", b"'\\''", b"'\\!'", b"\xe9", b"$(id)", b";\n", b"\\",
        b"!", b"'", b"''", b"'\\a'",
    ];
    let mut random = fastrand::Rng::with_seed(7);
    let mut accepted = 0;
    for _ in 0..600 {
        let mut command = [starts[random.usize(..9)], names[random.usize(..6)], b" '"].concat();
        (0..random.usize(..4)).for_each(|_| command.extend(pieces[random.usize(..16)]));
        command.push(b'\'');
        match random.u32(..12) {
            0 => _ = command.remove(random.usize(..command.len())),
            1 => command.insert(random.usize(..=command.len()), b' '),
            _ => {}
        }
        let mut real = sandbox.command("git-shell");
        let real = real
            .env("GIT_EXEC_PATH", sandbox.path("fake"))
            .arg("-c")
            .arg(OsStr::from_bytes(&command))
            .output()
            .unwrap();
        let ours = shell(&sandbox, &command).output().unwrap();
        assert_eq!(
            (ours.status.code(), &ours.stdout),
            (real.status.code(), &real.stdout),
            "{}",
            command.escape_ascii()
        );
        accepted += usize::from(real.status.success());
    }
    assert!((100..500).contains(&accepted), "{accepted}");
}

#[test]
fn serves_home_paths_and_odd_names_with_real_git() {
    let sandbox = Sandbox::new("").with_repo();
    std::fs::rename(sandbox.path("repo.git"), sandbox.root().join(OsStr::from_bytes(b"it's \xe9!.git")))
        .unwrap();
    has(&shell(&sandbox, b"git upload-pack '~/it'\\''s \xe9'\\!''").fed("0000").ok(), "refs/heads/main");
}

#[test]
fn ignores_the_variables_that_a_client_could_set() {
    let sandbox = Sandbox::new("").with_repo();
    write(
        sandbox.path(".config/git-throttle/config.toml"),
        format!("state_dir = {:?}", sandbox.path("state")),
    );
    write(sandbox.path("evil/git-throttle/config.toml"), "git = '/bin/false'");
    let mut shell = sandbox.throttle(&["shell"]);
    shell.env("GIT_THROTTLE_GIT", "/bin/false").env("GIT_THROTTLE_STATE_DIR", sandbox.path("evil/state"));
    shell
        .env("GIT_THROTTLE_CONFIG", sandbox.path("evil/git-throttle/config.toml"))
        .env("XDG_CONFIG_HOME", sandbox.path("evil"));
    has(&shell.env("SSH_ORIGINAL_COMMAND", "git-upload-pack 'repo.git'").fed("0000").ok(), "refs/heads/main");
    assert_eq!(sandbox.count("refs", "admitted"), 1);
}

#[test]
fn refuses_logins_and_overlong_commands() {
    let sandbox = recording();
    for (command, cause) in
        [(String::new(), "only git"), (format!("git-upload-pack '{}'", "a".repeat(100_000)), "32 KiB")]
    {
        let refused = shell(&sandbox, command).finish();
        assert_eq!((refused.code, refused.out.as_str()), (128, ""));
        has(&refused.err, cause);
    }
}

#[test]
fn hands_on_only_the_lfs_commands_that_are_configured() {
    let sandbox = recording();
    let expected = sandbox.command(sandbox.path("fake/git")).args(["my repo;id", "upload"]).ok();
    for command in ["git-lfs-transfer my repo;id upload", "git-lfs-transfer 'my repo;id' upload"] {
        assert_eq!(shell(&sandbox, command).ok(), expected);
    }
    for command in
        ["git-lfs-authenticate repo upload", "git-lfs-transfer --help upload", "git-lfs-transfer repo delete"]
    {
        assert_eq!(shell(&sandbox, command).finish().code, 128, "{command}");
    }
}

#[test]
fn real_git_lfs_gets_through() {
    needs!("git-lfs");
    let sandbox = Sandbox::new("shell.lfs_authenticate = '$HOME/authenticate'").with_repo();
    sandbox.script("authenticate", "echo \"$1|$2\" > $HOME/asked; exit 1");
    // What sshd does with a ForceCommand.
    sandbox.script(
        "ssh",
        "for last; do :; done; SSH_ORIGINAL_COMMAND=$last exec $THROTTLE --config $HOME/config.toml shell",
    );
    sandbox.sh("cd work; git remote add origin ssh://127.0.0.1/srv/repo.git; GIT_SSH=$HOME/ssh git -c lfs.ssh.retries=0 lfs locks").finish();
    has(&read(sandbox.path("asked")), "/srv/repo.git|");
}
