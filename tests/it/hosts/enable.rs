//! `enable` and `disable`, on the real servers.

use super::is_protected;
use super::ssh::{GITOLITE, URL, sshd};
use crate::support::*;

const HOOK: &str = "/srv/git/repo.git/hooks/pre-receive";
/// Every file that `enable` could change, with its owner and mode. The accounts' tools keep backups of their own.
const STATE: &str = "find /etc /home/git/.gitolite.rc /srv/gitea/app.ini -type f ! -name '*-' ! -name '.pwd.lock' -printf '%p %u %g %m ' -exec cksum {} ';' 2>/dev/null | sort; ls /run";

/// As after a plain `install.sh`.
pub fn unshared(guest: &Guest) {
    guest.sh("rm -r /run/git-throttle /var/lib/git-throttle /etc/tmpfiles.d/git-throttle.conf").ok();
}

pub fn state(guest: &Guest) -> String {
    guest.sh(STATE).ok()
}

/// Also lets in the second account that [`is_protected`] checks.
pub fn check_protected(guest: &Guest, url: &str, hook: &str, way: &str) {
    guest.sh("gpasswd -a www-data git-throttle").ok();
    is_protected(guest, url, hook, way);
    guest.configure("");
}

#[test]
fn ssh_is_enabled_by_the_right_way_for_its_shell_and_disabled_to_the_byte() {
    needs!("root", "sshd", "ip");
    for shell in ["/bin/sh", "/usr/bin/git-shell"] {
        let guest = Guest::new("");
        unshared(&guest);
        let setup = format!(
            "usermod --shell {shell} git; printf 'SetEnv \"KEPT=a b\"\\nPidFile /tmp/pid' >> /etc/ssh/sshd_config"
        );
        let _sshd = sshd(&guest, &setup);
        let before = state(&guest);
        assert_eq!(
            guest.sh("git-throttle enable").ok(),
            "ssh       git        NOT protected  /etc/ssh/sshd_config\n"
        );
        has(&guest.sh("git-throttle doctor").finish().out, "git-throttle enable ssh");
        let unasked = guest.sh("git-throttle enable ssh").finish();
        has(&unasked.out, "    + MaxStartups 500");
        has(
            &unasked.out,
            "keep the contents of repositories in /var/cache/git-throttle: up to 4 GiB, for 24h00m at most",
        );
        lacks(&guest.sh("git-throttle enable ssh --no-cache").finish().out, "pack_objects_cache");
        assert_eq!((unasked.code, state(&guest)), (1, before.clone()));

        let said = guest.sh("git-throttle enable ssh --yes").ok();
        ["Then reload sshd", "Protected: a request by ssh"].iter().for_each(|part| has(&said, part));
        let enabled = state(&guest);
        has(&guest.sh("git-throttle enable ssh --yes --cache").ok(), "nothing to change");
        assert_eq!(state(&guest), enabled);
        has(&guest.sh("/usr/sbin/sshd -T -C user=git").ok(), "setenv KEPT=a b");
        guest.sh(&format!("git clone -q {URL} /tmp/cached; ls /var/cache/git-throttle/*/*.pack")).ok();
        guest.sh("rm /etc/git-throttle/conf.d/cache.toml").ok();
        has(&guest.sh("git-throttle enable ssh --yes").ok(), "nothing to change");
        check_protected(&guest, URL, HOOK, "ssh");

        guest.sh("git-throttle disable").ok();
        until("it serves again", || guest.sh(&format!("git ls-remote {URL}")).finish().code == 0);
        assert_eq!(state(&guest), before);
    }
}

#[test]
fn gitolite_is_enabled_with_its_rules_and_never_as_plain_ssh() {
    needs!("root", "sshd", "ip", "gitolite");
    let guest = Guest::new("");
    unshared(&guest);
    let _sshd = sshd(&guest, GITOLITE);
    let before = state(&guest);
    has(&guest.sh("git-throttle enable ssh --yes").finish().err, "run `git-throttle enable gitolite`");
    let said = guest
        .sh("git-throttle enable gitolite --yes --no-cache --observe; git-throttle enable; git-throttle doctor")
        .ok();
    has(&said, "Observing: a request by gitolite");
    lacks(&said.to_lowercase(), " protected");
    has(&guest.sh("git-throttle status; rm /etc/git-throttle/conf.d/observe.toml").ok(), "OBSERVING");
    has(&guest.sh("git clone git@127.0.0.1:secret").finish().err, "DENIED");
    guest.sh("git -C work push -q git@127.0.0.1:testing main").ok();
    check_protected(
        &guest,
        "git@127.0.0.1:testing",
        "/home/git/repositories/testing.git/hooks/pre-receive",
        "gitolite",
    );

    guest.sh("echo '# mine' >> /home/git/.gitolite.rc; git-throttle disable").ok();
    until("it serves again", || guest.sh("git ls-remote git@127.0.0.1:testing").finish().code == 0);
    guest
        .sh("[ \"$(tail -n 1 /home/git/.gitolite.rc)\" = '# mine' ]; sed -i '$d' /home/git/.gitolite.rc")
        .ok();
    assert_eq!(state(&guest), before);
}

#[test]
fn a_step_that_fails_or_is_interrupted_leaves_everything_as_it_was() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    unshared(&guest);
    let _sshd = sshd(&guest, "");
    let before = state(&guest);
    let fake = |body: &str| {
        format!(
            "mkdir -p /usr/local/sbin; printf '#!/bin/sh\\n{body}\\nexec /usr/sbin/sshd \"$@\"\\n' > /usr/local/sbin/sshd; chmod 755 /usr/local/sbin/sshd"
        )
    };
    for (fault, said) in [
        (
            "[ -z \"${5##*/.tmp*}\" ] && [ -z \"${5##/etc/*}\" ] && { echo bad >&2; exit 1; }",
            "sshd failed: bad",
        ),
        ("[ -z \"${5##*/.tmp*}\" ] && [ -z \"${5##/etc/*}\" ] && kill -INT $PPID", "interrupted"),
    ] {
        let result = guest.sh(&format!("{}; git-throttle enable ssh --yes", fake(fault))).finish();
        has(&result.err, said);
        assert_eq!((result.code, state(&guest)), (1, before.clone()));
    }
    guest
        .sh(&format!(
            "{}; git-throttle enable ssh --yes",
            fake("[ -z \"${5##*/.tmp*}\" ] && [ -z \"${5##/etc/*}\" ] && kill -KILL $PPID")
        ))
        .finish();
    guest.sh("git-throttle disable; rm /usr/local/sbin/sshd /etc/ssh/.tmp*").ok();
    assert_eq!(state(&guest), before);

    guest.sh("printf 'Match User git\\n SetEnv A=b\\n' >> /etc/ssh/sshd_config").ok();
    let before = state(&guest);
    has(&guest.sh("git-throttle enable ssh --yes").finish().err, "an earlier Match block");
    assert_eq!(state(&guest), before);
}

#[test]
fn uninstalling_undoes_enable_and_stops_at_a_snippet_that_was_applied_by_hand() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = sshd(&guest, "sh $SHIMS/git-shell.sh");
    let refused = guest.sh("/mnt/project/install.sh --uninstall").finish();
    has(&refused.out, "take git-throttle out of /etc/passwd");
    assert_eq!(refused.code, 1);
    let script = format!(
        "git ls-remote {URL}; usermod --shell /usr/bin/git-shell git; git-throttle enable ssh --yes
        /mnt/project/install.sh --uninstall; [ ! -e /usr/local/bin/git-throttle ]"
    );
    guest.sh(&script).ok();
    until("it serves again", || guest.sh(&format!("git clone -q {URL} x")).finish().code == 0);
}

#[test]
fn a_missing_tool_is_named_before_anything_is_changed_and_a_vendors_sshd_config_is_never_hidden() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    unshared(&guest);
    let like_opensuse = "mkdir /mnt/upper /mnt/work /mnt/local; mount --bind /usr/local /mnt/local
        mount -t overlay -o lowerdir=/usr,upperdir=/mnt/upper,workdir=/mnt/work usr /usr; mount --bind /mnt/local /usr/local
        mkdir -p /usr/etc/ssh /etc/ssh/sshd_config.d; rm -f /etc/ssh/sshd_config.d/*; mv /usr/bin/gpasswd /root
        echo 'Include /etc/ssh/sshd_config.d/*.conf' | cat - /etc/ssh/sshd_config > /usr/etc/ssh/sshd_config; rm /etc/ssh/sshd_config
        printf '#!/bin/sh\\nexec /usr/sbin/sshd -D -f /usr/etc/ssh/sshd_config' > vendors; chmod 755 vendors";
    let _sshd = super::ssh::serve(&guest, "./vendors", like_opensuse);
    let before = state(&guest);
    has(&guest.sh("git-throttle enable ssh --yes").finish().err, "this needs gpasswd");
    assert_eq!(state(&guest), before);

    has(
        &guest.sh("mv gpasswd /usr/bin; git-throttle enable ssh --yes; [ ! -e /etc/ssh/sshd_config ]").ok(),
        "Protected: ",
    );
    guest
        .sh(&format!(
            "git clone -q {URL} x; git-throttle report --list | grep -q clone; git-throttle disable"
        ))
        .ok();
    assert_eq!(state(&guest), before);
}
