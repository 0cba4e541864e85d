//! Hosts as they come: what `enable` and `doctor` say of them is true. `tests/manual/debian.sh` has what needs systemd.

use super::enable::{state, unshared};
use super::ssh::{GITOLITE, URL, sshd};
use crate::support::*;

const BYPASS: &str = "usermod --shell /bin/bash git; echo PATH=/usr/bin:/bin > /home/git/.bashrc";

#[track_caller]
fn fails(guest: &Guest, script: &str, cause: &str) {
    let result = guest.sh(script).finish();
    assert_eq!(result.code, 1, "{result:?}");
    has(&format!("{}{}", result.out, result.err), cause);
}

fn tickets(guest: &Guest, way: &str) -> u64 {
    guest.status()["ways_in"][way]["admitted"].as_u64().unwrap_or(0)
}

#[track_caller]
fn takes_a_ticket(guest: &Guest, url: &str, way: &str) {
    let before = tickets(guest, way);
    guest.sh(&format!("git ls-remote {url}")).ok();
    assert_eq!(tickets(guest, way), before + 1);
}

#[test]
fn enable_has_its_way_with_an_old_and_a_new_sshd_and_a_hardening_drop_in() {
    needs!("root", "sshd", "ip", NEWEST_SSHD, NEWEST_GIT);
    for (program, git) in [("/usr/sbin/sshd", "/usr/bin/git"), (NEWEST_SSHD, NEWEST_GIT)] {
        let guest = Guest::new("git = '/srv/real/git'");
        // A copy, which only root can change.
        guest.sh(&format!("install -D {git} /srv/real/git; ln -s /mnt/tools/newest-git/lib /srv/lib")).ok();
        let setup = format!(
            "mkdir -p /usr/local/sbin /etc/ssh/sshd_config.d; ln -s {program} /usr/local/sbin/sshd
            sed -i '1i Include /etc/ssh/sshd_config.d/*.conf' /etc/ssh/sshd_config; echo 'PidFile /run/pid' >> /etc/ssh/sshd_config
            echo 'LoginGraceTime 60' > /etc/ssh/sshd_config.d/hardening.conf"
        );
        let _sshd = super::ssh::serve(&guest, program, &setup);
        has(&guest.sh("git-throttle enable ssh --yes").ok(), "Protected");
        has(
            &guest.sh(&format!("{program} -T -f /etc/ssh/sshd_config")).ok().to_lowercase(),
            "maxstartups 500:",
        );
        takes_a_ticket(&guest, URL, "ssh");
        guest.sh("git-throttle doctor").ok();
    }
}

#[test]
fn enable_works_before_sshd_has_ever_started() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    has(&guest.sh("[ ! -e /run/sshd ]; git-throttle enable ssh --yes").ok(), "has taken a ticket");
    has(&guest.sh("git-throttle pause; git-throttle enable ssh").ok(), "has been held back");
}

#[test]
fn a_path_in_a_start_up_file_is_found_whatever_tickets_were_taken_before() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = sshd(&guest, "");
    guest.sh("git-throttle enable ssh --yes").ok();
    takes_a_ticket(&guest, URL, "ssh");
    guest.sh(BYPASS).ok();
    for doctor in ["git-throttle doctor", "runuser -u git -- git-throttle doctor --expect ssh"] {
        fails(&guest, &format!("{doctor} --json"), "a start-up file of git's shell sets PATH");
    }
    has(&guest.sh("git-throttle enable").ok(), "NOT protected");

    guest.sh("git-throttle disable").ok();
    let before = state(&guest);
    fails(&guest, "git-throttle enable ssh --yes", "a start-up file");
    assert_eq!(state(&guest), before);
}

#[test]
fn a_file_that_was_merely_edited_protects_nothing_until_enable_has_reloaded_it() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = sshd(&guest, "");
    guest.sh(&format!("git ls-remote {URL}; cat $SHIMS/sshd-path.conf >> /etc/ssh/sshd_config")).ok();
    has(&guest.sh("git-throttle enable").ok(), "NOT protected");
    fails(&guest, "git-throttle doctor --json", "sshd has not read its config");
    has(&guest.sh("git-throttle enable ssh --yes").ok(), "Protected");
    takes_a_ticket(&guest, URL, "ssh");
}

#[test]
fn a_quiet_server_is_well_and_anything_unthrottled_is_not() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = sshd(&guest, "cat $SHIMS/sshd-path.conf >> /etc/ssh/sshd_config");
    let said = guest.sh("git-throttle doctor").ok();
    ["ssh as git is protected", "git uses the same pool", "CPU priorities work for ssh"]
        .iter()
        .for_each(|part| has(&said, part));

    let connect = |program: &str| {
        let ssh = "exec ssh -i key -o StrictHostKeyChecking=no -o LogLevel=ERROR git@127.0.0.1";
        let connection = guest.sh(&format!("{ssh} {program} /srv/git/repo.git")).start();
        until("it has its refs", || connection.out().contains("refs/heads"));
        connection
    };
    let (_throttled, mut plain) = (connect("git-upload-pack"), connect("/usr/bin/git-upload-pack"));
    until("it is noticed", || {
        guest
            .sh("git-throttle doctor --json")
            .finish()
            .out
            .contains("1 of git's services are running with no ticket")
    });
    plain.finish();

    guest.sh("runuser -u nobody -- /usr/local/libexec/git-throttle/git-upload-pack /nowhere || true").ok();
    fails(&guest, "git-throttle doctor --json", "1 operations have run unthrottled");
}

#[test]
fn debians_gitolite_is_protected_whatever_path_its_config_sets() {
    needs!("root", "sshd", "ip", "gitolite");
    let guest = Guest::new("");
    let packaged = r#"mkdir -p /etc/gitolite3; sed '1i $ENV{PATH} = "/usr/bin:/bin";' /home/git/.gitolite.rc > /etc/gitolite3/gitolite.rc
        runuser -u git -- ln -sf /etc/gitolite3/gitolite.rc /home/git/.gitolite.rc"#;
    let _sshd = sshd(&guest, &format!("{GITOLITE}\n{packaged}"));
    let before = state(&guest);
    has(&guest.sh("git-throttle enable gitolite --yes").ok(), "Protected");
    until("it serves again", || guest.sh("git ls-remote git@127.0.0.1:testing").finish().code == 0);
    takes_a_ticket(&guest, "git@127.0.0.1:testing", "gitolite");
    guest.sh("git-throttle disable").ok();
    assert_eq!(state(&guest), before);

    // As the line once stood.
    guest.sh("sed -i \"1r $SHIMS/gitolite.rc\" /etc/gitolite3/gitolite.rc; echo '$ENV{PATH} = \"/usr/bin\";' >> /etc/gitolite3/gitolite.rc").ok();
    has(&guest.sh("git-throttle enable").ok(), "NOT protected");
}

#[test]
fn one_server_is_disabled_and_the_other_stays_protected() {
    needs!("root", "sshd", "ip", "gitolite");
    let guest = Guest::new("");
    unshared(&guest);
    let _sshd = sshd(&guest, &format!("{GITOLITE}; useradd -m -p '*' -s /usr/bin/git-shell repos"));
    let before = state(&guest);
    guest.sh("git-throttle enable gitolite --yes; git-throttle enable ssh --account repos --yes").ok();
    guest.sh("git-throttle disable ssh").ok();
    lacks(&guest.sh("id repos; getent passwd repos").ok(), "git-throttle");
    takes_a_ticket(&guest, "git@127.0.0.1:testing", "gitolite");
    guest.sh("git-throttle disable gitolite").ok();
    assert_eq!(state(&guest), before);
}

#[test]
fn a_holder_is_lowered_by_its_own_account_when_the_watcher_may_not() {
    needs!("root", "ip", "autogroups");
    // A runner would lower its child by itself.
    let guest = Guest::new(
        "fetch_ticket = 'connection'\nhistory.enabled = false\n[[class]]\nname = 'all'\nrepo = '*'\npriority = 'low'",
    );
    let hook = "printf '#!/bin/sh\\nuntil [ -e /tmp/go ]; do sleep 0.1; done\\nexec sh -c \"while :; do :; done\" spin\\n' > /srv/hook
        chmod 755 /srv/hook; git config --system uploadpack.packObjectsHook /srv/hook";
    guest.sh(hook).ok();
    let as_git = "runuser -u git -- /usr/local/libexec/git-throttle/git";
    let serve = "--upload-pack 'setsid git-upload-pack'";
    let clone = guest.sh(&format!("exec {as_git} clone -q {serve} file:///srv/git/repo.git /tmp/x")).start();
    guest.await_count("running", 1);
    let _watcher =
        guest.sh("git-throttle pause; exec runuser -u www-data -- git-throttle run -- true").start();
    guest.await_count("queued", 1);
    guest.sh(": > /tmp/go").ok();
    let group = format!("/proc/{}/autogroup", descendant(clone.pid(), "done spin"));
    until("it is past its last change of niceness", || {
        guest.status()["pools"]["hosting"]["holders"][0]["cpu_seconds"].as_f64() > Some(2.5)
    });
    has(&read(&group), "nice 0");
    until("an arrival has lowered it", || {
        guest.sh(&format!("GIT_THROTTLE_PROBE=1 {as_git} upload-pack /nowhere")).finish();
        read(&group).contains("nice 15")
    });
}
