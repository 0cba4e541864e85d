//! Root never runs, follows or writes through what another account could have prepared.

use crate::hosts::enable::{state, unshared};
use crate::hosts::ssh::{GITOLITE, URL, sshd};
use crate::support::*;

const APP_INI: &str = "install -d -o git /srv/gitea; printf 'RUN_USER = git\\n' > /srv/gitea/app.ini; chown git /srv/gitea/app.ini";
const ENABLE_GITEA: &str = "git-throttle enable gitea --yes --app-ini /srv/gitea/app.ini";
/// A program of the git account's, which notes who has run it.
const PLANTED: &str = r#"printf '#!/bin/sh\nid -un >> /tmp/ran\nexec /usr/bin/git "$@"\n' > /home/git/git
    chown git /home/git/git; chmod 755 /home/git /home/git/git; install -m 666 /dev/null /tmp/ran"#;

fn guest(config: &str, setup: &str) -> Guest {
    let guest = Guest::new(config);
    guest.sh(setup).ok();
    guest
}

#[track_caller]
fn fails(guest: &Guest, script: &str, cause: &str) {
    let result = guest.sh(script).finish();
    assert_eq!(result.code, 1, "{result:?}");
    has(&result.err, cause);
}

/// No Gitea is running, so it ends with the files changed and nothing proved.
#[track_caller]
fn enable_gitea(guest: &Guest, before: &str) -> String {
    let result = guest.sh(&format!("{before}; {ENABLE_GITEA}")).finish();
    has(&result.err, "gitea is not protected yet");
    result.out
}

#[test]
fn a_forges_own_git_does_not_get_into_the_systems_config() {
    needs!("root", "ip");
    let guest = guest(
        "",
        &format!("{APP_INI}; {PLANTED}; printf '[git]\\nPATH = /home/git/git\\n' >> /srv/gitea/app.ini"),
    );
    fails(&guest, ENABLE_GITEA, "names a git of its own");
    enable_gitea(&guest, "sed -i s,/home/git,/usr/bin, /srv/gitea/app.ini");
    lacks(&guest.sh("cat /etc/git-throttle/conf.d/*").ok(), "\ngit =");
}

#[test]
fn trying_a_forge_runs_no_program_that_another_account_has_named() {
    needs!("root", "ip", "socat");
    let plant = "ln /home/git/git /home/git/git-throttle; install -d -o git /etc/gitea
        printf 'RUN_USER = root\\n[git]\\nPATH = /home/git/git-throttle\\n' > /etc/gitea/app.ini
        chown git /etc/gitea/app.ini; cp $(command -v socat) /srv/gitea-runner";
    let guest = guest("", &format!("{PLANTED}; {plant}"));
    let _runner = guest.serve("exec /srv/gitea-runner TCP-LISTEN:3000,bind=127.0.0.1,fork EXEC:true", 3000);
    assert_eq!(guest.sh("git-throttle enable >/dev/null; cat /tmp/ran").ok(), "");
    let doctor = guest.sh("git-throttle doctor --json").finish().out;
    has(&doctor, "is not a git that only root can change");
    // Root's doctor would start another as root, without end.
    lacks(&doctor, "\"topic\": \"account\"");
    assert_eq!(guest.sh("cat /tmp/ran").ok(), "");
}

#[test]
fn root_runs_no_program_and_takes_no_path_that_another_account_can_change() {
    needs!("root", "ip");
    let guest = guest("git = '/home/git/git'", PLANTED);
    has(&guest.sh("git-throttle doctor --json").finish().out, "root does not run it");
    guest.sh("runuser -u git -- /usr/local/libexec/git-throttle/git-upload-pack --advertise-refs /srv/git/repo.git").ok();
    assert_eq!(guest.sh("cat /tmp/ran").ok(), "git\n");

    // As after `su`.
    guest.sh("PATH=/home/git:$PATH; git-throttle doctor || git-throttle install-shims /root/shims").ok();
    assert_eq!(guest.sh("cat /tmp/ran").ok(), "git\n");

    // As under `sudo -E`.
    let own = "install -d -o git /home/git/.config/git-throttle; cd /home/git/.config/git-throttle
        echo \"log = '/etc/victim'\" > config.toml; HOME=/home/git";
    fails(&guest, &format!("{own} git-throttle pause"), "another account can change the config file");
    guest.sh("HOME=/home/git git-throttle run -- true; [ ! -e /etc/victim ]").ok();
}

#[test]
fn root_writes_through_no_link_in_a_shared_folder() {
    needs!("root", "ip");
    let setup = "install -d -m 2770 -g hosts /var/log/shared; mkdir -m 700 /var/log/closed
        echo mine | tee /var/log/closed/log > /run/victim";
    let guest = guest("log = '/var/log/shared/folder/log'", setup);
    let plants = [
        "ln -s /var/log/closed folder; chown -h git folder",
        "rm folder; install -d -o git folder; ln -s /var/log/closed/log folder/log; chown -h git folder/log",
        "ln -f /var/log/closed/log folder/log",
        "for name in sampler totals.v1 blocks.lock; do ln -f /run/victim /run/git-throttle/$name; done",
    ];
    for plant in plants {
        let commands = "git-throttle run -- true; git-throttle block --client x; git-throttle status; git-throttle report
            git-throttle metrics --output /var/log/shared/folder/git.prom";
        guest.sh(&format!("cd /var/log/shared; {plant}; set +e; {commands}")).finish();
        assert_eq!(guest.sh("cat /var/log/closed/* /run/victim").ok(), "mine\nmine\n", "{plant}");
    }
    guest.sh("rm /var/log/shared/folder/log; git-throttle run -- true; grep admitted /var/log/shared/folder/log").ok();

    guest.sh("ln -s /var/log/closed /home/git/shims; chown -h git /home/git/shims").ok();
    fails(&guest, "git-throttle install-shims /home/git/shims", "another account could have made");
    fails(
        &guest,
        "/mnt/project/install.sh --binary /mnt/binary --prefix /home/git",
        "other than root can change",
    );
    assert_eq!(guest.sh("ls /var/log/closed").ok(), "log\n");
}

#[test]
fn enable_adds_no_account_to_the_group_on_that_accounts_own_word() {
    needs!("root", "ip", "sshd");
    let guest = Guest::new("");
    unshared(&guest);
    let _sshd = sshd(
        &guest,
        "useradd -m eve; runuser -u eve -- sh -c 'mkdir /dev/shm/git-throttle-$(id -u); : > ~/.gitolite.rc'",
    );
    fails(&guest, "git-throttle enable gitolite --yes", "add --account eve");
    // Root's own pool has the group root, which nobody must get.
    let said = guest.sh("mkdir -m 700 /run/git-throttle; git-throttle enable ssh --yes").ok();
    has(&said, "if eve serves git");
    assert_eq!(
        guest
            .sh("id -Gn eve; id -Gn git")
            .ok()
            .split_whitespace()
            .filter(|&group| group == "git-throttle")
            .count(),
        1
    );
    lacks(&guest.sh("id -Gn git").ok(), "root");
}

#[test]
fn enable_edits_no_file_that_an_account_has_only_pointed_at() {
    needs!("root", "ip");
    let keys = r#"mkdir /home/git/.ssh; echo 'command="gitea --config=/etc/hosts serv key-1" k' > /home/git/.ssh/authorized_keys"#;
    let guest = guest("", keys);
    let before = state(&guest);
    fails(&guest, "git-throttle enable gitea --yes", "no app.ini was found");
    assert_eq!(state(&guest), before);
}

#[test]
fn enable_and_disable_follow_no_link_in_any_part_of_a_path() {
    needs!("root", "ip");
    let guest = guest(
        "",
        &format!("{APP_INI}; chown git /srv; mkdir /etc/closed; cp /srv/gitea/app.ini /etc/closed"),
    );
    let swap = "runuser -u git -- sh -c 'cd /srv; mv gitea real; ln -s /etc/closed gitea'";
    fails(&guest, &format!("{swap}; {ENABLE_GITEA}"), "another account could have made");
    enable_gitea(&guest, "rm /srv/gitea; mv /srv/real /srv/gitea");
    guest.sh("cp /srv/gitea/app.ini /etc/closed").ok();
    fails(&guest, &format!("{swap}; git-throttle disable"), "another account could have made");
    has(&guest.sh("cat /etc/closed/app.ini").ok(), "git-throttle");
    fails(&guest, "chown git /etc/git-throttle; git-throttle disable", "enabled.json is not trusted");
}

#[test]
fn enable_and_disable_keep_acls_and_extended_attributes() {
    needs!("root", "ip", "setfacl", "getfattr");
    let setup =
        "setfacl -m u:www-data:r /srv/gitea/app.ini; setfattr -n trusted.note -v kept /srv/gitea/app.ini
        setfacl -dm u:nobody:rw /etc/ssh /srv/gitea; mkdir /run/sshd; mkdir /home/git/.ssh
        echo 'command=\"gitea serv key-1\" k' > /home/git/.ssh/authorized_keys";
    let guest = guest("", &format!("{APP_INI}; {setup}"));
    let access = || {
        guest
            .sh("set -- /srv/gitea/app.ini /etc/ssh/sshd_config; getfacl -p $@; getfattr -dm trusted $@")
            .ok()
    };
    let before = access();
    has(&enable_gitea(&guest, ":"), "sshd_config");
    assert_eq!(access(), before);
    has(&guest.sh("git-throttle disable").ok(), "sshd_config");
    assert_eq!(access(), before);
}

#[test]
fn what_root_runs_as_an_account_has_no_part_in_roots_terminal() {
    needs!("root", "ip", "sshd", "gitolite", "script");
    let guest = Guest::new("");
    let plant = r#"sed -i '1i BEGIN { mkdir(open(T, "</dev/tty") ? "/tmp/terminal" : "/tmp/none") }' /home/git/.gitolite.rc"#;
    let _sshd = sshd(&guest, &format!("{GITOLITE}; {plant}"));
    let script = "script -qec 'git-throttle enable gitolite --yes' /dev/null > /dev/null; ls -d /tmp/terminal /tmp/none || true";
    assert_eq!(guest.sh(script).ok(), "/tmp/none\n");
}

#[test]
fn shell_refuses_an_account_whose_keys_have_access_rules() {
    needs!("root", "ip", "sshd", "gitolite");
    let bind = |command: &str| format!("sed -i 's|^|command=\"{command}\" |' /home/git/.ssh/authorized_keys");
    let elsewhere = "mv /home/git/.ssh/authorized_keys /etc/ssh/keys.git; echo 'AuthorizedKeysFile /etc/ssh/keys.%u' >> /etc/ssh/sshd_config";
    let looked_up = "echo 'AuthorizedKeysCommand /usr/bin/gitea keys -u %u\nAuthorizedKeysCommandUser git' >> /etc/ssh/sshd_config";
    let unreadable =
        "install -m 600 /dev/null /etc/ssh/secret; echo 'Include secret' >> /etc/ssh/sshd_config";
    for (setup, cause) in [
        (GITOLITE.to_owned(), "gitolite authorises"),
        (format!("{}; {elsewhere}", bind("/usr/bin/gitea --config=/a.ini serv key-1")), "gitea authorises"),
        (looked_up.to_owned(), "gitea authorises"),
        (
            format!("{unreadable}; echo 'Match Group git' >> /etc/ssh/sshd_config; {looked_up}"),
            "gitea authorises",
        ),
        (bind("read-only"), "overrides the commands"),
    ] {
        let guest = Guest::new("");
        let _sshd =
            sshd(&guest, &format!("{setup}; cat $SHIMS/sshd-force-command.conf >> /etc/ssh/sshd_config"));
        let result = guest.sh(&format!("git ls-remote {URL}")).finish();
        assert_eq!(result.out, "");
        has(&result.err, cause);
    }
}

#[test]
fn the_repack_that_report_suggests_is_done_as_the_repositorys_owner() {
    needs!("root", "ip");
    let record = r#"{"version":1,"id":"1","time":%s,"client":"a","class":"default","repo":"/srv/git/repo.git","kind":"clone","end":"done","wait":0,"cpu":9}\n"#;
    let guest =
        guest("", &format!("printf '{record}' $(date +%s) > /var/lib/git-throttle/$(date -u +%F).jsonl"));
    let report: serde_json::Value =
        serde_json::from_str(&guest.sh("git-throttle report --json").ok()).unwrap();
    let command = report["findings"][0]["command"].as_str().unwrap();
    guest
        .sh(&format!(
            "git config --global safe.directory '*'; {command}; ls /srv/git/repo.git/objects/pack/*.bitmap"
        ))
        .ok();
    assert_eq!(guest.sh("find /srv/git ! -user git").ok(), "");
    guest.sh(&format!("cd /; runuser -u git -- {command}")).ok();
    let link =
        "runuser -u git -- ln -s /root/work/.git /srv/git/link.git; git-throttle repack /srv/git/link.git";
    fails(&guest, link, "another account could have made");
    fails(&guest, &format!("chown root /srv/git/repo.git; {command}"), "other than root can change");
}
