//! The shim becomes git, and git cannot tell.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::*;

const SERVICES: [&str; 3] = ["git-upload-pack", "git-receive-pack", "git-upload-archive"];

#[test]
fn becomes_git_under_the_same_pid_and_arguments() {
    let sandbox = Sandbox::new(&fixed(3)).with_repo();
    let mut running = Vec::new();
    for service in SERVICES {
        let process = sandbox.shim(service).arg("repo.git").start();
        let proc = format!("/proc/{}", process.pid());
        let real = sandbox.real_git.canonicalize().unwrap();
        until("it is git", || std::fs::read_link(format!("{proc}/exe")).is_ok_and(|exe| exe == real));
        until("it has its arguments", || {
            read(format!("{proc}/cmdline")).ends_with(&format!("{service}\0repo.git\0"))
        });
        running.push(process);
    }
    assert_eq!(sandbox.count("hosting", "running"), 3);
}

#[test]
fn git_inherits_signals_limits_umask_and_environment_even_after_a_wait() {
    let sandbox = Sandbox::new(&fixed(1));
    let report = "exec grep -hE '^(Sig(Blk|Ign)|Umask|Max )' /proc/self/status /proc/self/limits";
    sandbox.script("fake/git", &format!("env | grep -v WRAPPERS | sort; {report}"));
    for setting in ["", "trap '' PIPE URG XFSZ; umask 027; ulimit -Sn 100; ulimit -Sc 1"] {
        let through =
            |program: &str| sandbox.sh(&format!("PATH=$HOME/fake:$PATH\n{setting}\nexec {program} x"));
        let expected = through("fake/git").ok();
        let mut holder = sandbox.hold("hosting");
        let mut waiter = sandbox.enqueue(&mut through("shims/git-upload-pack"));
        holder.finish();
        assert_eq!(waiter.wait().ok(), expected);
    }
}

#[test]
fn closed_streams_stay_closed_and_the_ticket_stays_clear_of_them() {
    let sandbox = Sandbox::new(&fixed(1));
    let probe = "for n in 0 1 2 3 4 5 6 7 8 9; do [ ! -e /proc/$$/fd/$n ] || open=$open$n; done; echo \"[$open]\" > fds";
    sandbox.sh(&format!("exec $THROTTLE run -- sh -c '{probe}' <&- >&- 2>&-")).ok();
    assert_eq!(read(sandbox.path("fds")), "[]\n");
    assert_eq!(sandbox.count("hosting", "admitted"), 1);
}

#[test]
fn arguments_that_are_not_utf8_and_the_exit_status_pass_through() {
    let sandbox = Sandbox::new("");
    let fake = sandbox.script("fake/git", "printf '%s|' \"$@\" > arguments; exit 42");
    let odd = OsStr::from_bytes(b"caf\xe9 'x'\n");
    assert_eq!(
        sandbox.shim("git-receive-pack").env("GIT_THROTTLE_GIT", fake).args([odd, "".as_ref()]).finish().code,
        42
    );
    assert_eq!(std::fs::read(sandbox.path("arguments")).unwrap(), b"receive-pack|caf\xe9 'x'\n||");
}

#[test]
fn never_finds_a_shim_again() {
    let sandbox = Sandbox::new("").with_repo();
    sandbox.script("wrapper/git", "exec $HOME/shims/git \"$@\"");
    // The copy has other bytes at its end, as another version would.
    let script = "mkdir link copy; ln -s ../shims/git link/git; cp $THROTTLE copy/git; echo >> copy/git
        export PATH=$HOME/shims:$HOME/link:$HOME/copy:$HOME/shims:$HOME/wrapper:$PATH
        git-upload-pack --advertise-refs repo.git; GIT_THROTTLE_GIT=$HOME/copy/git git version";
    let output = sandbox.sh(script).ok();
    has(&output, "refs/heads/main");
    has(&output, "git version");
    assert_eq!(sandbox.count("refs", "admitted"), 1);
}

#[test]
fn no_real_git_is_127() {
    let sandbox = Sandbox::new("");
    for name in ["git-upload-pack", "git"] {
        let lost = sandbox.shim(name).arg("x").env("PATH", sandbox.path("shims")).finish();
        assert_eq!(lost.code, 127);
        has(&lost.err, "no real git");
    }
    assert_eq!(sandbox.shim("git-upload-pack").env("GIT_THROTTLE_GIT", "/nowhere/git").finish().code, 127);
    assert_eq!(sandbox.throttle(&["run", "--", "/nowhere"]).finish().code, 127);
}

#[test]
fn a_config_file_that_names_a_missing_git_does_not_stop_git() {
    let sandbox = Sandbox::new("git = '/nowhere/git'\nlog = '$HOME/log'").with_repo();
    sandbox.clone_to("clone").ok();
    has(sandbox.logged("fault")[0]["message"].as_str().unwrap(), "/nowhere/git");
}

#[test]
fn nice_is_added_once_however_deep_the_nesting() {
    let sandbox = Sandbox::new("nice = 7");
    let base: i32 = sandbox.command("nice").ok().trim().parse().unwrap();
    let nested = sandbox.throttle(&["run", "--", BINARY, "run", "--", "nice"]).ok();
    assert_eq!(nested.trim(), (base + 7).min(19).to_string());
}

#[test]
fn clients_are_named_by_the_first_variable_that_is_set() {
    let sandbox = Sandbox::new("log = '$HOME/log'");
    let name = |variables: &[(&str, &str)]| {
        sandbox.throttle(&["run", "--", "true"]).envs(variables.iter().copied()).ok();
        sandbox.logged("decision").pop().unwrap()["client"].as_str().unwrap().to_owned()
    };
    let ssh = ("SSH_CONNECTION", "2001:db8:1:2:3:4:5:6 5000 ::1 22");
    assert_eq!(name(&[]), sandbox.sh("id -un").ok().trim());
    assert_eq!(name(&[ssh]), "2001:db8:1:2::/64");
    assert_eq!(name(&[ssh, ("REMOTE_ADDR", "[::ffff:192.0.2.7]"), ("REMOTE_USER", "")]), "192.0.2.7");
    for variable in ["GL_USER", "GITEA_PUSHER_NAME", "SOFT_SERVE_USERNAME", "REMOTE_USER"] {
        assert_eq!(name(&[ssh, (variable, "alice")]), "alice");
    }
    sandbox.configure("log = '$HOME/log'\nclient_from = ['SSH_CONNECTION', 'GL_USER']");
    assert_eq!(name(&[ssh, ("GL_USER", "alice")]), "2001:db8:1:2::/64");
}

#[test]
fn every_spelling_of_a_path_is_one_repository() {
    let sandbox = Sandbox::new("log = '$HOME/log'").with_repo();
    let script = "ln -s repo.git alias; mkdir tree; echo 'gitdir: ../repo.git' > tree/.git
        for path in repo repo.git/ ./work/../repo.git $HOME//repo '~/repo' alias tree; do
            git-upload-pack --advertise-refs \"$path\"
        done
        git -C work -C ../repo.git upload-pack --advertise-refs .";
    sandbox.shimmed(script).ok();
    let names: Vec<_> = sandbox.logged("decision").iter().map(|line| line["repository"].clone()).collect();
    assert_eq!(names, vec![sandbox.path("repo.git").canonicalize().unwrap().to_str().unwrap(); 8]);
}

#[test]
fn concurrent_local_clones_and_pushes() {
    std::process::Command::new(project("tests/shell/local.sh")).arg(BINARY).ok();
}

#[test]
fn concurrent_clones_and_pushes_through_sshd() {
    needs!("sshd", "ssh");
    std::process::Command::new(project("tests/shell/sshd.sh")).arg(BINARY).ok();
}
