//! "Protected" rests on what was seen, and each client is known.

use super::enable::{state, unshared};
use super::http::{ANONYMOUS, AUTH, nginx};
use super::ssh::{URL, sshd};
use crate::support::*;

const KEYS: &str = "/home/git/.ssh/authorized_keys";

/// sshd, for an account whose one key has this `command`.
fn with_key_command(guest: &Guest, command: &str) -> Process {
    unshared(guest);
    guest.sh("cat > command").fed(command.replace('"', "\\\"")).ok();
    sshd(guest, &format!(r#"printf 'command="%s" %s\n' "$(cat command)" "$(cat key.pub)" > {KEYS}"#))
}

#[track_caller]
fn is_held_by_a_pause(guest: &Guest, script: &str) {
    guest.sh("git-throttle pause").ok();
    let mut client = guest.sh(script).start();
    until("it waits", || {
        assert!(alive(client.pid()), "`{script}` has passed the pause");
        ["refs", "hosting"].iter().any(|pool| guest.status()["pools"][pool]["queued"] == 1)
    });
    guest.sh("git-throttle resume").ok();
    client.wait().ok();
}

fn metric(guest: &Guest, name: &str) -> String {
    guest.sh(&format!("git-throttle metrics | sed -n 's/^git_throttle_{name} //p'")).ok().trim().into()
}

#[test]
fn a_key_whose_command_is_gits_own_shell_is_throttled() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = with_key_command(&guest, r#"/usr/bin/git-shell -c "$SSH_ORIGINAL_COMMAND""#);
    assert_eq!(metric(&guest, "protected{server=\"ssh\"}"), "0");
    has(&guest.sh("git-throttle enable ssh --yes").ok(), "Protected: ");
    is_held_by_a_pause(&guest, &format!("exec git clone -q {URL} x"));
    is_held_by_a_pause(&guest, &format!("exec git -C work push -q {URL} main:new"));
    has(&guest.sh("git-throttle doctor").ok(), "All is well");
    assert_eq!(metric(&guest, "protected{server=\"ssh\"}"), "1");
    lacks(&guest.sh("git-throttle report --list").ok(), "/nonexistent");
    guest.sh("git-throttle mode off").ok();
    assert_eq!(metric(&guest, "protected{server=\"ssh\"}"), "0");
}

#[test]
fn a_server_that_cannot_use_the_cache_is_protected_only_in_part() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = with_key_command(&guest, r#"/usr/bin/git-shell -c "$SSH_ORIGINAL_COMMAND""#);
    guest.sh("git-throttle enable ssh --yes; chmod 500 /var/cache/git-throttle/$(id -u git)").ok();
    let doctor = guest.sh("git-throttle doctor --json").finish();
    has(&doctor.out, "cannot use the cache: cannot write to /var/cache/git-throttle/");
    assert_eq!(doctor.code, 1);
}

#[test]
fn a_key_that_names_gits_own_service_is_said_to_go_round_and_its_packs_are_held() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = with_key_command(&guest, "/usr/bin/git-upload-pack /srv/git/repo.git");
    let enabled = guest.sh("git-throttle enable ssh --yes").finish();
    has(&enabled.err, "protected only in part: the keys with the command `/usr/bin/git-upload-pack");
    lacks(&enabled.out, "Protected");
    assert_eq!(enabled.code, 1);
    is_held_by_a_pause(&guest, &format!("exec git clone -q {URL} x"));
    let doctor = guest.sh("git-throttle doctor --json").finish();
    has(&doctor.out, "started git as git, by the way `ssh`");
    has(&doctor.out, "have each key's command run git from /usr/local/libexec/git-throttle");
    assert_eq!((doctor.code, metric(&guest, "ways_round")), (1, "1".into()));

    guest.sh(&format!("sed -i s,/usr/bin/,/usr/local/libexec/git-throttle/, {KEYS}")).ok();
    has(&guest.sh("git-throttle doctor").ok(), "All is well");
    assert_eq!(metric(&guest, "ways_round"), "0");
}

#[test]
fn an_unknown_command_is_never_run_and_only_a_real_client_shows_where_it_leads() {
    needs!("root", "sshd", "ip");
    for (git, is_protected) in [("git", true), ("env -i /usr/bin/git", false)] {
        let guest = Guest::new("");
        let relay = format!("#!/bin/sh\n: > /tmp/ran\n{git} upload-pack /srv/git/repo.git\n");
        guest.sh("cat > /srv/relay; chmod 755 /srv/relay").fed(relay).ok();
        let _sshd = with_key_command(&guest, "/srv/relay");
        let enabled = guest.sh("git-throttle enable ssh --yes").finish();
        has(&enabled.err, "it is not known whether the keys with the command `/srv/relay` lead to us");
        has(&guest.sh("git-throttle enable").ok(), "not known");
        lacks(&guest.sh("git-throttle doctor; [ ! -e /tmp/ran ]").ok(), "All is well");

        is_held_by_a_pause(&guest, &format!("exec git clone -q {URL} x"));
        let doctor = guest.sh("git-throttle doctor --json").finish();
        has(&doctor.out, if is_protected { "ssh as git is protected" } else { "relay started git as git" });
        assert_eq!(doctor.code, i32::from(!is_protected));
    }
}

#[test]
fn the_net_keeps_the_operators_hook_spares_other_accounts_and_outlives_the_binary() {
    needs!("root", "sshd", "ip");
    for scope in ["git config --system", "runuser -u git -- git -C / config --global"] {
        let guest = Guest::new("");
        unshared(&guest);
        let own = format!(
            r#"useradd -m other; install -m 666 /dev/null /tmp/hooked; git config --system safe.directory '*'
            {scope} uploadpack.packObjectsHook 'id -un >> /tmp/hooked; exec'"#
        );
        let _sshd = sshd(&guest, &own);
        let before = state(&guest);
        guest.sh("git-throttle enable ssh --yes --no-cache").ok();
        let locally = |account: &str| {
            format!(
                "exec runuser -u {account} -- sh -ec 'cd; rm -rf x; /usr/bin/git clone -q file:///srv/git/repo.git x'"
            )
        };
        guest.sh(&format!("git clone -q {URL} x")).ok();
        is_held_by_a_pause(&guest, &locally("git"));
        has(&guest.sh("git-throttle doctor").ok(), "All is well");
        guest.sh(&format!("git-throttle pause; {}", locally("other"))).ok();
        guest.sh(&format!("mv /usr/local/bin/git-throttle away; {}", locally("git"))).ok();
        let others = if scope.contains("--system") { "other\n" } else { "" };
        assert_eq!(guest.sh("cat /tmp/hooked").ok(), format!("git\ngit\n{others}git\n"));
        guest.sh("mv away /usr/local/bin/git-throttle; git-throttle resume; git-throttle disable").ok();
        assert_eq!(state(&guest), before);
        lacks(&guest.sh("cat /home/git/.gitconfig || true").ok(), "throttle");
    }
}

#[test]
fn each_key_is_a_client_that_keeps_its_restrictions_and_is_still_matched_by_address() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("[[class]]\nname = 'near'\nclient = '127.0.0.*'");
    let keys = format!(
        r#"usermod --shell /usr/bin/git-shell git; echo 'Match LocalPort 2222' >> /etc/ssh/sshd_config
        add() {{ ssh-keygen -q -t ed25519 -N '' -C "$2" -f $1; echo "$3 $(cat $1.pub)" >> {KEYS}; }}
        add one 'runner 1' restrict; add two runner-2; add twin runner-2; add bare ''; add far far 'from="192.0.2.1"'
        install -D /bin/id /home/git/git-shell-commands/id"#
    );
    let _sshd = sshd(&guest, &keys);
    guest.sh("git-throttle enable ssh --yes").ok();
    let ssh = |key: &str| format!("ssh -i /root/{key} -o StrictHostKeyChecking=no -o BatchMode=yes");
    let clone = |key: &str| {
        guest.sh(&format!("rm -rf x; GIT_SSH_COMMAND='{}' git clone -q {URL} x", ssh(key))).finish()
    };
    ["one", "two", "twin", "bare"].into_iter().for_each(|key| _ = clone(key).ok());
    has(&clone("far").err, "Permission denied");
    has(&guest.sh(&format!("{} git@127.0.0.1 id", ssh("one"))).ok(), "(git)");

    let list: serde_json::Value =
        serde_json::from_str(&guest.sh("git-throttle report --list --json").ok()).unwrap();
    let operations = list["operations"].as_array().unwrap();
    let clients: Vec<&str> =
        operations.iter().map(|operation| operation["client"].as_str().unwrap()).collect();
    let fingerprints =
        guest.sh("for key in twin bare; do ssh-keygen -lf $key.pub | cut -d' ' -f2; done").ok();
    assert_eq!(clients, ["runner 1", "runner-2"].into_iter().chain(fingerprints.lines()).collect::<Vec<_>>());
    assert!(operations.iter().all(|operation| operation["class"] == "near"), "{list}");

    guest.sh("git-throttle block --client 'runner 1'").ok();
    has(&clone("one").err, "blocked");
    clone("two").ok();
    guest.sh("git-throttle block --client 127.0.0.0/8").ok();
    has(&clone("two").err, "blocked");
}

#[test]
fn enable_asks_for_an_account_that_it_cannot_find_and_then_remembers_it() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = sshd(&guest, "usermod -l scm git");
    has(&guest.sh("git-throttle enable ssh --yes").finish().err, "name the account with --account");
    let said = guest.sh("exec script -qec 'git-throttle enable ssh' /dev/null").fed("scm\nn\ny\n").ok();
    ["Which account serves git by ssh?", "Protected: "].iter().for_each(|part| has(&said, part));
    is_held_by_a_pause(&guest, &format!("exec git clone -q {} x", URL.replace("git@", "scm@")));

    guest.sh("sed -i /SetEnv/d /etc/ssh/sshd_config").ok();
    has(&guest.sh("git-throttle enable").ok(), "ssh       scm        NOT protected");
}

#[test]
fn a_backend_that_enable_cannot_set_up_is_named_with_its_own_advice() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let uwsgi = "location /git { uwsgi_param GIT_PROJECT_ROOT /srv/git; uwsgi_pass unix:/run/git.sock; }";
    let cgit = "location / { fastcgi_param SCRIPT_FILENAME /usr/lib/cgit/cgit.cgi; fastcgi_pass unix:/run/fcgiwrap.socket; }";
    for (location, name, advice) in [(uwsgi, "uWSGI", "uWSGI's config"), (cgit, "cgit", "git-throttle cgi")] {
        let guest = Guest::new("");
        let _nginx = nginx(&guest, "d", location, "");
        let before = state(&guest);
        for command in ["enable", "enable nginx --yes", "doctor --json"] {
            let said = guest.sh(&format!("git-throttle {command} 2>&1")).finish().out;
            [name, advice].iter().for_each(|part| has(&said, part));
            ["No git server", "snippets/"].iter().for_each(|part| lacks(&said, part));
        }
        assert_eq!(state(&guest), before);
    }
}

#[test]
fn enable_fails_if_fcgiwrap_is_not_where_nginx_looks_for_it() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new("");
    let _nginx = nginx(&guest, "s,/run/fcgiwrap.socket,/run/elsewhere.socket,", AUTH, "");
    let enabled = guest.sh("git-throttle enable nginx --yes --no-cache").finish();
    has(&enabled.out, "fcgiwrap does not listen on /run/elsewhere.socket");
    assert_eq!(enabled.code, 1);
}

#[test]
fn a_time_out_that_is_shorter_than_the_wait_is_named_with_its_line() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new("http.workers = 100");
    let _nginx = nginx(&guest, "s/read_timeout 930s/read_timeout 2m/", AUTH, "");
    let line =
        "in /etc/nginx/git.conf, put `fastcgi_read_timeout 330s;` in place of `fastcgi_read_timeout 2m;`";
    has(&guest.sh("git-throttle enable nginx --yes --no-cache").finish().out, line);
    let doctor = guest.sh("git-throttle doctor --json").finish();
    has(&doctor.out, line);
    assert_eq!(doctor.code, 1);
    guest.configure("http.workers = 100\nhosting.timeout = '90s'");
    guest.sh("git-throttle doctor").ok();
}

#[test]
fn a_clone_that_is_cancelled_over_http_reads_why_though_every_buffer_on_the_way_is_full() {
    needs!("root", "ip", "nginx", "fcgiwrap", "pgrep");
    let guest = Guest::new("");
    let setup = r#"git config --system core.compression 0; head -c 24M /dev/urandom > work/big; git -C work add big
        git -C work commit -qm big; chown -R root /srv/git; git -C work push -q /srv/git/repo.git main
        printf '#!/bin/sh\n: > /tmp/in; until [ -e /tmp/go ]; do sleep 0.02; done; exec "$@"' > /srv/hook; chmod 755 /srv/hook
        git config --system uploadpack.packObjectsHook /srv/hook"#;
    guest.sh(setup).ok();
    let _nginx = nginx(&guest, "", "", "");
    let written = || guest.sh("sed -n 's/^wchar: //p' /proc/$(pgrep -f '[u]pload-pack --stateless')/io").ok();
    for (protocol, is_full) in [(2, false), (2, true), (0, true)] {
        let clone = format!("exec git -c protocol.version={protocol} clone -q {ANONYMOUS} x");
        guest.sh("rm -f /tmp/in /tmp/go").ok();
        let mut clone = guest.sh(&clone).start();
        until("the pack has begun", || guest.sh("[ -e /tmp/in ]").finish().code == 0);
        let reader = descendant(clone.pid(), "git-remote-http");
        if is_full {
            signal(reader, Signal::SIGSTOP);
            guest.sh(": > /tmp/go").ok();
            until("the pack is stuck", || {
                let before = written();
                before.trim().len() > "999999".len() && (0..10).all(|_| written() == before)
            });
        }
        guest.sh("git-throttle cancel --client 127.0.0.1").ok();
        if is_full {
            signal(reader, Signal::SIGCONT);
        }
        has(&clone.wait().err, "cancelled by the server's operator");
    }
}

#[test]
fn uninstalling_removes_our_metrics_and_no_others() {
    needs!("root", "ip");
    let guest = Guest::new("");
    let script = "mkdir -p /var/lib/prometheus/node-exporter; cd /var/lib/prometheus/node-exporter; echo 'a 1' > other.prom
        git-throttle metrics --output ours.prom; /mnt/project/install.sh --uninstall > /dev/null; ls";
    assert_eq!(guest.sh(script).ok(), "other.prom\n");
}
