//! The way back, on every kind of server: serve, `enable`, serve, do what the manual suggests, `disable`, uninstall, and
//! serve again with no restart by hand.

use super::enable::unshared;
use super::gitea::{API, gitea_installed};
use super::http::{AUTH, HTTP, nginx};
use super::ssh::{GITOLITE, URL, sshd};
use crate::support::*;

const UNINSTALL: &str = "/mnt/project/install.sh --uninstall";
const SUGGESTED: &str = "git-throttle mode enforce
    cp /usr/local/share/git-throttle/busy-ci.toml /usr/local/share/git-throttle/public-host.toml /etc/git-throttle/conf.d/
    echo 'log = \"/var/log/git-throttle/log\"' > /etc/git-throttle/config.toml; git-throttle block --client eve";
const NAMED_KEY: &str =
    r#"sed "s|KEY\$|$(cat key.pub)|" $SHIMS/authorized_keys > /home/git/.ssh/authorized_keys"#;
const PLAIN_KEY: &str = "cat key.pub > /home/git/.ssh/authorized_keys";

#[track_caller]
fn serves(guest: &Guest, urls: &[&str]) {
    for url in urls {
        let script = format!(
            "git -C work commit -q --allow-empty -m more; git -C work push -q {url} main
            rm -rf copy; git clone -q -b main {url} copy; git -C copy cat-file -e $(git -C work rev-parse main)"
        );
        guest.sh(&script).ok();
    }
}

/// Runs `command`. If it leaves an edit to the operator, makes just the edit that it names, and runs it again.
#[track_caller]
fn as_advised(guest: &Guest, command: &str) -> String {
    let first = guest.sh(command).finish();
    let Some(advice) = first.out.lines().find_map(|line| line.strip_prefix("Left to do: in ")) else {
        return first.ok();
    };
    assert_eq!(first.code, 1);
    let (file, words) = (advice.split(',').next().unwrap(), advice.split('`').collect::<Vec<_>>());
    assert!(words[2].contains("in place of"), "{advice}");
    guest.sh(&format!("grep -qF '{0}' {file}; sed -i 's|{0}|{1}|g' {file}", words[3], words[1])).ok();
    guest.sh(command).ok()
}

/// `meanwhile` runs while the server is protected.
fn there_and_back(guest: &Guest, server: &str, urls: &[&str], meanwhile: impl Fn()) {
    let files = || {
        guest.sh("cat /etc/ssh/sshd_config /etc/passwd /etc/group /etc/nginx/git.conf /etc/apache2/apache2.conf || true").ok()
    };
    unshared(guest);
    serves(guest, urls);
    let before = files();
    has(&as_advised(guest, &format!("git-throttle enable {server} --yes --observe")), "Observing");
    serves(guest, urls);
    guest.sh(SUGGESTED).ok();
    meanwhile();
    let admitted = || guest.status()["pools"]["hosting"]["admitted"].as_u64().unwrap();
    let so_far = admitted();
    serves(guest, urls);
    assert!(admitted() > so_far);

    has(&as_advised(guest, "git-throttle disable"), "git has served a request");
    serves(guest, urls);
    guest
        .sh(&format!(
            "{UNINSTALL}; [ ! -e /usr/local/libexec/git-throttle ]; [ ! -e /etc/git-throttle/mode ]"
        ))
        .ok();
    serves(guest, urls);
    assert_eq!(files(), before);
}

#[test]
fn ssh_with_each_shell() {
    needs!("root", "sshd", "ip");
    for shell in ["/bin/sh", "/usr/bin/git-shell"] {
        let guest = Guest::new("");
        let _sshd = sshd(&guest, &format!("usermod --shell {shell} git"));
        there_and_back(&guest, "ssh", &[URL], || {
            guest.sh(NAMED_KEY).ok();
            serves(&guest, &[URL]);
            // Git's own shell would lock that key out, and so would the loss of our binary.
            let command = if shell == "/bin/sh" { UNINSTALL } else { "git-throttle disable" };
            let stopped = guest.sh(command).finish();
            assert_eq!(stopped.code, 1);
            has(&stopped.out, "/home/git/.ssh/authorized_keys");
            serves(&guest, &[URL]);
            guest.sh(PLAIN_KEY).ok();
        });
    }
}

#[test]
fn gitolite() {
    needs!("root", "sshd", "ip", "gitolite");
    let guest = Guest::new("");
    let _sshd = sshd(&guest, GITOLITE);
    there_and_back(&guest, "gitolite", &["git@127.0.0.1:testing"], || {});
}

/// It is started with no `-c`, so only its environment leads to its config.
const GITEAS_INIT_SCRIPT: &str = r#"#!/bin/sh
daemon() { start-stop-daemon -q --pidfile /run/gitea.pid "$@"; }
case $1 in
    status) daemon --status ;;
    restart) daemon --stop --oknodo --retry KILL/10
        [ -e /run/broken ] && { rm /run/broken; echo 'it is broken' >&2; exit 1; }
        GITEA_WORK_DIR=/srv/gitea USER=git HOME=/home/git daemon --start -bmc git --exec /mnt/gitea -- web ;;
esac
"#;

#[test]
fn gitea_that_does_not_name_its_config() {
    needs!("root", "sshd", "ip", "curl", "gitea");
    let (guest, _sshd) = gitea_installed(":");
    let start = "install -d -o git /srv/gitea/custom /srv/gitea/custom/conf; mv /srv/gitea/app.ini /srv/gitea/custom/conf
        cat > /etc/init.d/gitea; chmod 755 /etc/init.d/gitea; /etc/init.d/gitea restart";
    guest.sh(start).fed(GITEAS_INIT_SCRIPT).ok();
    let page =
        || guest.sh("curl -fsS -o /dev/null 127.0.0.1:3000/alice/web/commits/branch/main").finish().code;
    let fill =
        r#"api user/repos '{"name":"web"}'; api user/keys "{\"title\":\"k\",\"key\":\"$(cat key.pub)\"}""#;
    until("it listens", || guest.sh("ss -Hltn sport = :3000").ok().contains("LISTEN"));
    guest.sh(&format!("{API}; {fill}")).ok();
    let urls = ["http://alice:secret-123@127.0.0.1:3000/alice/web.git", "git@127.0.0.1:alice/web.git"];
    there_and_back(&guest, "gitea --app-ini /srv/gitea/custom/conf/app.ini", &urls, || {
        let failed = guest.sh("touch /run/broken; git-throttle disable").finish();
        ["it is broken", "put back"].iter().for_each(|part| has(&failed.err, part));
        assert_eq!(failed.code, 1);
    });
    assert_eq!(page(), 0);
}

#[test]
fn nginx_with_a_location_of_its_own() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new("");
    // Nothing here can restart fcgiwrap, so it has the pool's group from the start.
    guest.sh("groupadd --system git-throttle; gpasswd -a www-data git-throttle").ok();
    let _nginx = nginx(&guest, "s,/usr/local/libexec/git-throttle,/usr/lib/git-core,; /^ *#/d", AUTH, "");
    there_and_back(&guest, "nginx", &[HTTP], || {
        // This is what 1.0.0 advised.
        let without = guest
            .sh("cp /etc/nginx/git.conf /tmp; sed -i /snippets/d /etc/nginx/git.conf; git-throttle disable")
            .finish();
        has(&without.out, "fastcgi_param SCRIPT_FILENAME /usr/lib/git-core/git-http-backend;");
        assert_eq!(without.code, 1);
        guest.sh("cp /tmp/git.conf /etc/nginx").ok();
    });
}

#[test]
fn apache_with_an_alias_of_its_own() {
    needs!("root", "ip", "apache2");
    let guest = Guest::new("");
    let script = r#"groupadd --system git-throttle; gpasswd -a www-data git-throttle; chown -R www-data: /srv/git
        echo 'alice:{SHA}5en6G6MezRroT3XKqkdPOmY/BfQ=' > /srv/users; mkdir -p /etc/apache2 /run/apache2
        printf '#!/bin/sh\nexec apache2 -f /etc/apache2/apache2.conf -k "$1"\n' | install -D /dev/stdin /usr/local/sbin/apachectl
        cd /etc/apache2; rm -rf ./*
        for module in mpm_event authn_core authn_file authz_core authz_user auth_basic alias cgid setenvif; do
            echo "LoadModule ${module}_module /usr/lib/apache2/modules/mod_$module.so"
        done > apache2.conf
        printf '%s\n' 'ServerName localhost' 'Listen 127.0.0.1:80' 'User www-data' 'Group www-data' 'ErrorLog /srv/errors' \
            'PidFile /run/apache2/apache2.pid' 'ScriptSock /run/apache2/cgi' '<Location /git/>' 'AuthType Basic' 'AuthName git' \
            'AuthUserFile /srv/users' 'Require valid-user' '</Location>' >> apache2.conf
        sed 's,/usr/local/libexec/git-throttle,/usr/lib/git-core,; /^#/d' $SHIMS/apache.conf >> apache2.conf
        exec apache2 -f /etc/apache2/apache2.conf -DFOREGROUND"#;
    let _apache = guest.serve(script, 80);
    there_and_back(&guest, "apache", &[HTTP], || {});
}

#[test]
fn all_is_put_back_if_git_would_no_longer_be_served() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    unshared(&guest);
    let _sshd = sshd(&guest, "");
    // The only git-upload-pack that is left on a login's PATH is our shim.
    guest.sh("git-throttle enable ssh --yes; printf '#!/bin/sh\\nexit 1\\n' | install /dev/stdin /usr/local/bin/git-upload-pack").ok();
    let before = guest.sh("cat /etc/ssh/sshd_config /etc/git-throttle/enabled.json").ok();
    for command in ["git-throttle disable", UNINSTALL] {
        let failed = guest.sh(command).finish();
        assert_eq!(failed.code, 1);
        has(&failed.err, "put back");
        assert_eq!(guest.sh("cat /etc/ssh/sshd_config /etc/git-throttle/enabled.json").ok(), before);
        serves(&guest, &[URL]);
    }
}

#[test]
fn uninstalling_stops_for_a_server_that_still_runs_with_our_lines_and_waits_for_a_fetch_that_needs_us() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let sshd =
        sshd(&guest, "cp /etc/ssh/sshd_config .; cat $SHIMS/sshd-force-command.conf >> /etc/ssh/sshd_config");
    let mut fetch = guest
        .sh("exec $(git config core.sshCommand) git@127.0.0.1 \"git-upload-pack '/srv/git/repo.git'\"")
        .start();
    until("it has its refs", || fetch.out().contains("refs/heads"));
    let stopped = guest.sh(&format!("cp sshd_config /etc/ssh; {UNINSTALL}")).finish();
    has(&stopped.out, "Left to do: reload sshd");
    assert_eq!(stopped.code, 1);

    guest.sh("kill -HUP $(cat /run/sshd.pid)").ok();
    until("sshd is back", || sshd.err().matches("Server listening").count() == 2);
    until("it has written its pid file", || {
        guest.sh("[ /run/sshd.pid -nt /etc/ssh/sshd_config ]").finish().code == 0
    });
    let mut uninstall = guest.sh(UNINSTALL).start();
    until("it waits", || uninstall.out().contains("Waiting for") || !alive(uninstall.pid()));
    has(&uninstall.out(), "Waiting for");
    let want = format!("want {} side-band-64k\n", guest.sh("git -C work rev-parse main").ok().trim());
    fetch.send(format!("{:04x}{want}00000009done\n", want.len() + 4));
    has(&fetch.wait().ok(), "PACK");
    uninstall.wait().ok();
    serves(&guest, &[URL]);
}

/// The answers of a systemd whose slice for the account has `$LIMIT`. `tests/manual/debian.sh` has the real one.
const SYSTEMCTL: &str = r#"#!/bin/sh
case "$*" in
    *DisableControllers*) grep -qs cpu /etc/systemd/system/user-*.slice.d/zz-git-throttle.conf && echo cpu ;;
    *CPUQuotaPerSecUSec*user-*) cat /run/quota 2>/dev/null || echo infinity ;;
    *CPUQuotaPerSecUSec*) echo infinity ;;
    *CPUWeight*) echo '[not set]' ;;
esac
exit 0
"#;

#[test]
fn enable_leaves_the_operators_own_limits_as_they_are() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = sshd(&guest, "echo 'MaxStartups 10:30:60' >> /etc/ssh/sshd_config");
    let mock = "mkdir -p /run/systemd/system /usr/local/sbin; install /dev/stdin /usr/local/sbin/systemctl; echo 500ms > /run/quota";
    guest.sh(mock).fed(SYSTEMCTL).ok();
    let said = guest.sh("git-throttle enable ssh --yes").ok();
    lacks(&said, "+ DisableControllers");
    ["CPUQuota", "MaxStartups", "Protected"].iter().for_each(|part| has(&said, part));
    has(&guest.sh("sshd -T").ok(), "maxstartups 10:30:60");
    guest.sh("git-throttle doctor").ok();

    // A quota that is set later has no effect.
    has(&guest.sh("rm /run/quota; git-throttle enable ssh --yes").ok(), "+ DisableControllers");
    let doctor = guest.sh("echo 500ms > /run/quota; git-throttle doctor --json").finish();
    has(&doctor.out, "CPUQuota of user-");
    assert_eq!(doctor.code, 1);
}
