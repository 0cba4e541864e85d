//! The snippets for sshd, git-shell and gitolite.

use super::is_protected;
use crate::support::*;

pub const URL: &str = "git@127.0.0.1:/srv/git/repo.git";
const FORCED: &str = "cat $SHIMS/sshd-force-command.conf >> /etc/ssh/sshd_config";
const KEYED: &str =
    r#"sed "s|KEY\$|$(cat key.pub)|" $SHIMS/authorized_keys > /home/git/.ssh/authorized_keys"#;
pub const STARTUPS: &str = "cat $SHIMS/sshd-startups.conf >> /etc/ssh/sshd_config";
pub const GITOLITE: &str = r#"cp key.pub /tmp/alice.pub; rm /home/git/.ssh/authorized_keys
        su - git -c 'gitolite setup -pk /tmp/alice.pub
            printf "repo secret\n RW+ = bob\nrepo readonly\n R = alice\n" >> .gitolite/conf/gitolite.conf; gitolite setup'"#;

pub fn sshd(guest: &Guest, setup: &str) -> Process {
    serve(guest, "/usr/sbin/sshd", setup)
}

pub fn serve(guest: &Guest, program: &str, setup: &str) -> Process {
    let keys = "ssh-keygen -q -t ed25519 -N '' -f /root/key; ssh-keygen -q -t ed25519 -N '' -f /root/host; mkdir /run/sshd
        git config --global core.sshCommand 'ssh -i /root/key -o StrictHostKeyChecking=no -o LogLevel=ERROR'
        install -d -o git /home/git/.ssh; install -o git /root/key.pub /home/git/.ssh/authorized_keys
        printf '%s\\n' 'ListenAddress 127.0.0.1' 'HostKey /root/host' 'AcceptEnv GIT_PROTOCOL' > /etc/ssh/sshd_config";
    guest.sh(&format!("{keys}\n{setup}")).ok();
    guest.serve(&format!("exec {program} -De -f /etc/ssh/sshd_config"), 22)
}

fn over_ssh(setup: &str, way: &str) {
    let guest = Guest::new("");
    let _sshd = sshd(&guest, setup);
    is_protected(&guest, URL, "/srv/git/repo.git/hooks/pre-receive", way);
}

#[test]
fn sshd_with_path() {
    needs!("root", "sshd", "ip");
    over_ssh("cat $SHIMS/sshd-path.conf >> /etc/ssh/sshd_config", "ssh");
}

#[test]
fn sshd_with_force_command() {
    needs!("root", "sshd", "ip");
    over_ssh(FORCED, "force-command");
}

#[test]
fn sshd_with_a_command_for_each_key() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("log = '/tmp/log'\nfetch_ticket = 'pack'");
    let _sshd = sshd(&guest, &format!("{KEYED}; {STARTUPS}"));
    assert_eq!(
        guest
            .sh(&format!("git clone -q {URL} named; grep decision /tmp/log | grep -c '\"client\":\"alice\"'"))
            .ok(),
        "2\n"
    );
    is_protected(&guest, URL, "/srv/git/repo.git/hooks/pre-receive", "force-command");
}

#[test]
fn git_shell_as_login_shell() {
    needs!("root", "sshd", "ip");
    over_ssh(&format!("sh $SHIMS/git-shell.sh; {STARTUPS}"), "ssh");
}

#[test]
fn gitolite_with_its_rules_enforced() {
    needs!("root", "sshd", "ip", "gitolite");
    let guest = Guest::new("");
    let setup = format!(
        "{GITOLITE}; cat $SHIMS/gitolite.rc /home/git/.gitolite.rc > rc; cat rc > /home/git/.gitolite.rc"
    );
    let _sshd = sshd(&guest, &format!("{setup}; {STARTUPS}"));
    guest.sh("git -C work push -q git@127.0.0.1:testing main").ok();
    for command in ["clone git@127.0.0.1:secret", "-C work push git@127.0.0.1:readonly main"] {
        has(&guest.sh(&format!("git {command}")).finish().err, "DENIED");
    }
    is_protected(
        &guest,
        "git@127.0.0.1:testing",
        "/home/git/repositories/testing.git/hooks/pre-receive",
        "gitolite",
    );
}

#[test]
fn a_forced_command_works_on_an_account_whose_shell_is_our_git_shell() {
    needs!("root", "sshd", "ip");
    for snippet in [FORCED, KEYED] {
        over_ssh(&format!("sh $SHIMS/git-shell.sh; {snippet}; {STARTUPS}"), "force-command");
    }
}

#[test]
fn our_git_shell_runs_no_command_of_ours_that_a_client_asks_for() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = sshd(&guest, "sh $SHIMS/git-shell.sh");
    for command in ["shell --client bob", "run -- touch /tmp/escaped", "pause"] {
        let ssh =
            format!("$(git config core.sshCommand) git@127.0.0.1 /usr/local/bin/git-throttle {command}");
        has(&guest.sh(&ssh).finish().err, "unrecognized command");
    }
}

#[test]
fn doctor_finds_what_sshd_would_break_or_widen() {
    needs!("root", "sshd", "ip");
    // A limit that the operator has chosen is pointed out, and is no problem.
    const CHOSEN: &str = "MaxStartups is 20";
    let own_shell = "usermod --shell /usr/bin/git-shell git";
    let included =
        "echo 'Include sshd_config.d/*.conf' >> /etc/ssh/sshd_config; mkdir -p /etc/ssh/sshd_config.d
        echo 'maxstartups=20:50:40' > /etc/ssh/sshd_config.d/a.conf";
    let restricted = "sed -i 's/^/command=\"read-only\" /' /home/git/.ssh/authorized_keys";
    for (setup, problem) in [
        (format!("{FORCED}; {own_shell}"), "git-shell refuses"),
        (format!("{KEYED}; {own_shell}"), "git-shell refuses"),
        (format!("{FORCED}; {restricted}"), "overrides the commands in"),
        (KEYED.to_owned(), "MaxStartups is 10"),
        (format!("{FORCED}; echo Match all >> /etc/ssh/sshd_config; {included}"), CHOSEN),
    ] {
        let guest = Guest::new("");
        let _sshd = sshd(&guest, &setup);
        guest.sh(&format!("git ls-remote {URL}")).finish();
        // Only root can ask sshd for its MaxStartups.
        let doctors = ["git-throttle doctor", "runuser -u git -- git-throttle doctor"];
        for doctor in &doctors[..if problem.starts_with("Max") { 1 } else { 2 }] {
            let report = guest.sh(&format!("{doctor} --json")).finish();
            has(&report.out, problem);
            assert_eq!(report.code, i32::from(problem != CHOSEN));
        }
    }
}

#[test]
fn sshd_drops_no_client_of_a_storm_that_has_yet_to_log_in() {
    needs!("root", "sshd", "ip");
    for snippet in ["sshd-path.conf", "sshd-force-command.conf", "sshd-startups.conf"] {
        let guest = Guest::new("");
        let earlier = "printf 'Match User nobody\\n PermitTTY no\\n' >> /etc/ssh/sshd_config";
        let _sshd = sshd(&guest, &format!("{earlier}; cat $SHIMS/{snippet} >> /etc/ssh/sshd_config"));
        // All stay connected and silent, as clients do while a busy server gets round to them.
        let storm = "for n in $(seq 120); do exec {fd}<>/dev/tcp/127.0.0.1/22; head -n 1 <&$fd; done";
        assert_eq!(guest.sh(&format!("bash -c '{storm}'")).ok().matches("SSH-2.0").count(), 120, "{snippet}");
    }
}
