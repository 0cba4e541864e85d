//! Each snippet in `shims/`, as installed, against the real server.

use crate::support::*;

const URL: &str = "git@127.0.0.1:/srv/git/repo.git";
const HTTP: &str = "http://127.0.0.1/git/repo.git";

/// Notes whether two pushes were ever inside it together.
const JUDGE: &str = r#"printf '%s\n' '#!/bin/sh' 'mkdir /tmp/inside || : > /tmp/overlap' 'sleep 0.1; rmdir /tmp/inside; echo >> /tmp/judged' > $HOOK
    chmod 755 $HOOK; install -m 666 /dev/null /tmp/judged"#;

fn sshd(guest: &Guest, setup: &str) -> Process {
    let keys = "ssh-keygen -q -t ed25519 -N '' -f /root/key; ssh-keygen -q -t ed25519 -N '' -f /root/host; mkdir /run/sshd
        git config --global core.sshCommand 'ssh -i /root/key -o StrictHostKeyChecking=no -o LogLevel=ERROR'
        install -d -o git /home/git/.ssh; install -o git /root/key.pub /home/git/.ssh/authorized_keys
        printf '%s\\n' 'ListenAddress 127.0.0.1' 'HostKey /root/host' 'AcceptEnv GIT_PROTOCOL' > /etc/ssh/sshd_config";
    guest.sh(&format!("{keys}\n{setup}")).ok();
    guest.serve("exec /usr/sbin/sshd -De", 22)
}

fn nginx(guest: &Guest, edit: &str, workers: &str) -> Process {
    let script = format!(
        r#"chown -R www-data: /srv/git; git config --system http.receivepack true; mkdir /var/log/nginx /var/lib/nginx
        chmod 777 /run
        . $SHIMS/fcgiwrap.default; runuser -u www-data -- /usr/sbin/fcgiwrap "$DAEMON_OPTS" {workers} -s unix:/run/fcgiwrap.socket &
        until [ -S /run/fcgiwrap.socket ]; do sleep 0.02; done
        sed '{edit}' $SHIMS/nginx.conf > /etc/nginx/git.conf
        echo 'user www-data; daemon off; events {{}} http {{ log_format how "$http_content_encoding $http_transfer_encoding";
            access_log /var/log/nginx/how how; server {{ listen 127.0.0.1:80; include git.conf; }} }}' > /etc/nginx/nginx.conf
        exec nginx -e stderr"#
    );
    guest.serve(&script, 80)
}

/// Clone and push work, the limit holds, and a refusal is readable, in both `fetch_ticket` modes.
/// The ticket that is in the way is root's, so the pool is shared between accounts too.
fn is_protected(guest: &Guest, url: &str, hook: &str, way: &str) {
    guest.sh(&format!("HOOK={hook}; {JUDGE}")).ok();
    for (mode, protocol) in [("connection", 0), ("connection", 2), ("pack", 0), ("pack", 2)] {
        let config = format!("fetch_ticket = '{mode}'\n{}hosting.queue.max = 8\n", fixed(1));
        let git = |command: &str| guest.sh(&format!("exec git -c protocol.version={protocol} {command}"));
        let clone = |name: &str| git(&format!("clone -q {url} {mode}{protocol}{name}"));
        let push = |name: &str| git(&format!("-C work push -q {url} main:{mode}{protocol}{name}"));
        guest.configure(&config);
        let mut holder = guest.hold();
        let mut clients = [clone("a").start(), push("a").start(), push("b").start(), push("c").start()];
        guest.await_count("queued", 4);

        guest.configure(&config.replace("max = 8", "max = 4"));
        clone("refused").finish().was_refused();
        push("refused").finish().was_refused();
        holder.finish();
        clients.iter_mut().for_each(|client| _ = client.wait().ok());
        guest.sh(&format!("git -C {mode}{protocol}a fsck; git -C {mode}{protocol}a cat-file -e $(git -C work rev-parse main)")).ok();
    }
    assert_eq!(guest.sh("[ ! -e /tmp/overlap ]; wc -l < /tmp/judged").ok(), "12\n");
    has(
        &guest.sh(&format!("git-throttle doctor --expect {way} --account git,www-data")).ok(),
        &format!("{way}: "),
    );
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
    over_ssh("cat $SHIMS/sshd-force-command.conf >> /etc/ssh/sshd_config", "force-command");
}

#[test]
fn sshd_with_a_command_for_each_key() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("log = '/tmp/log'\nfetch_ticket = 'pack'");
    let _sshd = sshd(
        &guest,
        "sed \"s|KEY\\$|$(cat key.pub)|\" $SHIMS/authorized_keys > /home/git/.ssh/authorized_keys",
    );
    assert_eq!(
        guest.sh(&format!("git clone -q {URL} named; grep -c '\"client\":\"alice\"' /tmp/log")).ok(),
        "2\n"
    );
    is_protected(&guest, URL, "/srv/git/repo.git/hooks/pre-receive", "force-command");
}

#[test]
fn git_shell_as_login_shell() {
    needs!("root", "sshd", "ip");
    over_ssh("sh $SHIMS/git-shell.sh", "ssh");
}

#[test]
fn gitolite_with_its_rules_enforced() {
    needs!("root", "sshd", "ip", "gitolite");
    let guest = Guest::new("");
    let setup = r#"cp key.pub /tmp/alice.pub; rm /home/git/.ssh/authorized_keys
        su - git -c 'gitolite setup -pk /tmp/alice.pub
            printf "repo secret\n RW+ = bob\nrepo readonly\n R = alice\n" >> .gitolite/conf/gitolite.conf; gitolite setup'
        cat $SHIMS/gitolite.rc /home/git/.gitolite.rc > rc; cat rc > /home/git/.gitolite.rc"#;
    let _sshd = sshd(&guest, setup);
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
fn git_daemon() {
    needs!("root", "ip");
    let guest = Guest::new("");
    let start = "exec runuser -u git -- $(sed -n 's/^ExecStart=//p' $SHIMS/git-daemon.service) --listen=127.0.0.1 --enable=receive-pack";
    guest.sh("touch /srv/git/repo.git/git-daemon-export-ok").ok();
    let _daemon = guest.serve(start, 9418);
    is_protected(&guest, "git://127.0.0.1/repo.git", "/srv/git/repo.git/hooks/pre-receive", "daemon");

    guest.configure(&fixed(1));
    let _holder = guest.hold();
    let client = guest.sh("exec git clone git://127.0.0.1/repo.git gone").start();
    guest.await_count("queued", 1);
    drop(client);
    guest.await_count("departed", 1);
}

#[test]
fn http_backend_under_nginx_and_fcgiwrap() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new("");
    let _nginx = nginx(&guest, "", "");
    is_protected(&guest, HTTP, "/srv/git/repo.git/hooks/pre-receive", "http");

    // Many branches make git compress its request, and a large push is sent in chunks.
    let large = "git clone -q work large; cd large; for n in $(seq 60); do git commit -q --allow-empty -m $n; git branch b$n; done
        head -c 5000000 /dev/urandom > big; git add big; git commit -qm big";
    guest.sh(large).ok();
    let push = || guest.sh(&format!("git -C large push -q --all {HTTP}")).finish();
    guest.configure(&format!("{}hosting.timeout = 0", fixed(1)));
    let mut holder = guest.hold();
    push().was_refused();
    guest.sh(&format!("git ls-remote {HTTP}")).ok();
    holder.finish();
    push().ok();
    let how =
        guest.sh(&format!("git clone -q {HTTP} back; cmp back/big large/big; cat /var/log/nginx/how")).ok();
    has(&how, "gzip -");
    has(&how, "- chunked");
}

#[test]
fn case_11_a_quiet_clone_outlasts_the_proxys_read_timeout() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new(&format!("fetch_ticket = 'pack'\n{}", fixed(1)));
    guest.sh("git config --system uploadpack.keepAlive 1").ok();
    let _nginx = nginx(&guest, "s/330s/3s/", "");
    let mut holder = guest.hold();
    let mut clones = [0, 2].map(|protocol| {
        guest.sh(&format!("git -c protocol.version={protocol} clone -q {HTTP} c{protocol}")).start()
    });
    guest.await_count("queued", 2);
    until("they have waited twice the time-out", || {
        guest.status()["pools"]["hosting"]["waiters"][1]["seconds"].as_f64() > Some(6.0)
    });
    holder.finish();
    clones.iter_mut().for_each(|clone| _ = clone.wait().ok());
}

#[test]
fn case_13_the_snippets_have_enough_workers_and_doctor_notices_too_few() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    for (workers, code, finding) in [("", 0, "has 100 workers"), ("-c 4", 1, "start it with -c 89 or more")] {
        let guest = Guest::new(&read(project("shims/http.toml")));
        let _nginx = nginx(&guest, "", workers);
        let doctor = guest.sh(&format!("git clone -q {HTTP} x; git-throttle doctor")).finish();
        has(&doctor.out, finding);
        assert_eq!(doctor.code, code);
    }
}

#[test]
#[ignore = "needs Gitea: GITEA=/path/to/gitea cargo test --test it -- --ignored gitea"]
fn gitea_over_http_and_ssh() {
    assert!(std::env::var_os("GITEA").is_some() && available(&["root", "sshd", "ip", "curl"]));
    let guest = Guest::new("");
    let setup = r#"install -d -o git /srv/gitea; rm /home/git/.ssh/authorized_keys
        printf '%s\n' 'WORK_PATH = /srv/gitea' 'RUN_USER = git' '[server]' 'HTTP_ADDR = 127.0.0.1' 'OFFLINE_MODE = true' \
            '[database]' 'DB_TYPE = sqlite3' '[security]' 'INSTALL_LOCK = true' '[cron.update_checker]' 'ENABLED = false' > app.ini
        cat $SHIMS/gitea.ini >> app.ini; install -o git app.ini /srv/gitea/app.ini
        su - git -c '/mnt/gitea -c /srv/gitea/app.ini migrate
            /mnt/gitea -c /srv/gitea/app.ini admin user create --username alice --password secret-123 --email a@example.com --must-change-password=false'"#;
    let _sshd = sshd(&guest, setup);
    let _gitea = guest.serve("exec su - git -c 'exec /mnt/gitea -c /srv/gitea/app.ini web'", 3000);
    let post = "post() { curl -fsS -u alice:secret-123 -H content-type:application/json -d \"$2\" 127.0.0.1:3000/api/v1/user/$1; }";
    guest.sh(&format!(r#"{post}; post keys "{{\"title\":\"k\",\"key\":\"$(cat key.pub)\"}}"; post repos '{{"name":"web","private":true}}'; post repos '{{"name":"ssh"}}'"#)).ok();
    for (url, name) in [
        ("http://alice:secret-123@127.0.0.1:3000/alice/web.git", "web"),
        ("git@127.0.0.1:alice/ssh.git", "ssh"),
    ] {
        guest.sh(&format!("rm -rf connection* pack*; git -C work push -q {url} main")).ok();
        is_protected(
            &guest,
            url,
            &format!("/srv/gitea/data/gitea-repositories/alice/{name}.git/hooks/pre-receive.d/judge"),
            "gitea",
        );
    }
}
