//! The snippets for nginx, fcgiwrap and git-http-backend.

use super::is_protected;
use crate::support::*;

pub const HTTP: &str = "http://alice:secret@127.0.0.1/git/repo.git";
pub const ANONYMOUS: &str = "http://127.0.0.1/git/repo.git";
pub const AUTH: &str = "auth_basic git; auth_basic_user_file users;";
const BIG_COMMIT: &str =
    "head -c 3000000 /dev/urandom > work/big; git -C work add big; git -C work commit -qm big";

/// `edit` is a sed script for the snippet, and `server` goes in the server block before it.
pub fn nginx(guest: &Guest, edit: &str, server: &str, workers: &str) -> Process {
    let script = format!(
        r#"chown -R www-data: /srv/git; mkdir /var/log/nginx /var/lib/nginx
        chmod 777 /run; echo 'alice:{{PLAIN}}secret' > /etc/nginx/users
        . $SHIMS/fcgiwrap.default; runuser -u www-data -- /usr/sbin/fcgiwrap "$DAEMON_OPTS" {workers} -s unix:/run/fcgiwrap.socket &
        until [ -S /run/fcgiwrap.socket ]; do sleep 0.02; done
        sed '{edit}' $SHIMS/nginx.conf > /etc/nginx/git.conf
        echo 'user www-data; daemon off; events {{}} http {{ log_format how "$http_content_encoding $http_transfer_encoding";
            access_log /var/log/nginx/how how; server {{ listen 127.0.0.1:80; {server} include git.conf; }} }}' > /etc/nginx/nginx.conf
        exec nginx -e stderr"#
    );
    guest.serve(&script, 80)
}

#[test]
fn http_backend_under_nginx_and_fcgiwrap() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new("");
    let _nginx = nginx(&guest, "", AUTH, "");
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
fn a_quiet_clone_outlasts_the_proxys_read_timeout() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new(&format!("fetch_ticket = 'pack'\n{}", fixed(1)));
    guest.sh("git config --system uploadpack.keepAlive 1").ok();
    let _nginx = nginx(&guest, "s/930s/3s/", AUTH, "");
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
fn the_snippets_have_enough_workers_and_doctor_notices_too_few() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    for (workers, code, finding) in [("", 0, "has 100 workers"), ("-c 4", 1, "start it with -c 100 or more")]
    {
        let guest = Guest::new(&read(project("shims/http.toml")));
        let _nginx = nginx(&guest, "", AUTH, workers);
        let doctor = guest.sh(&format!("git clone -q {HTTP} x; git-throttle doctor")).finish();
        has(&doctor.out, finding);
        assert_eq!(doctor.code, code);
    }
}

#[test]
fn only_a_name_that_nginx_has_checked_allows_a_push_and_names_the_client() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let by_address_or_password = format!("satisfy any; allow 127.0.0.1; deny all; {AUTH}");
    let by_address_and_password = format!("allow 192.0.2.1; deny all; {AUTH}");
    for (server, credentials, client, pushes) in [
        ("", "alice:made-up", Some("127.0.0.1"), false),
        (AUTH, "alice:made-up", None, false),
        (AUTH, "alice:secret", Some("alice"), true),
        (&by_address_or_password, "alice:made-up", Some("127.0.0.1"), false),
        (&by_address_and_password, "alice:secret", None, false),
    ] {
        let guest = Guest::new("log = '/tmp/log'");
        let _nginx = nginx(&guest, "", server, "");
        let git =
            format!("git -c http.extraHeader=\"Authorization: Basic $(printf {credentials} | base64)\"");
        let works = |command: &str| guest.sh(&format!("{git} {command}")).finish().code == 0;
        assert_eq!(works(&format!("clone {ANONYMOUS} x")), client.is_some(), "{server} {credentials}");
        assert_eq!(works(&format!("-C work push {ANONYMOUS} main:new")), pushes, "{server} {credentials}");
        if server.is_empty() {
            guest.sh(&format!("git clone -q {ANONYMOUS} nameless")).ok();
        }
        let names = guest.sh(r#"cat /tmp/log | sed -n 's/.*"client":"\([^"]*\)".*/\1/p' | sort -u"#).ok();
        assert_eq!(names.trim(), client.unwrap_or_default());
    }
}

#[test]
fn a_large_push_outlasts_the_proxys_time_outs_and_sees_its_place() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new(&fixed(1));
    let _nginx = nginx(
        &guest,
        "/_timeout/d",
        &format!("{AUTH} fastcgi_send_timeout 3s; fastcgi_read_timeout 3s;"),
        "",
    );
    let mut holder = guest.hold();
    let mut push = guest.sh(&format!("{BIG_COMMIT}; git -C work push --progress {HTTP} main")).start();
    until("it has waited twice the time-outs", || {
        guest.status()["pools"]["hosting"]["waiters"][0]["seconds"].as_f64() > Some(6.0)
    });
    holder.finish();
    has(&push.wait().err, "remote: git-throttle: waiting for");
    push.wait().ok();
    guest.sh(&format!("git clone -q {HTTP} back; cmp back/big work/big")).ok();
}

#[test]
fn an_abandoned_push_leaves_nothing_behind() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new(&fixed(1));
    let _nginx = nginx(&guest, "", AUTH, "");
    let state = || guest.sh("cd /srv/git/repo.git; find . | sort; cat refs/heads/* packed-refs || true").ok();
    let is_quiet =
        || guest.sh("grep -qsa 'http-backen[d]\\|receive-pac[k]' /proc/[0-9]*/cmdline").finish().code != 0;
    let before = state();
    let mut holder = guest.hold();
    for (departed, commit) in (1..).zip(["git -C work commit -q --allow-empty -m small", BIG_COMMIT]) {
        let push = guest.sh(&format!("{commit}; exec git -C work push {HTTP} main")).start();
        guest.await_count("queued", 1);
        // Not SIGINT: everything below a shell's background job ignores that, and the suite may be run as one.
        push.signal_group(Signal::SIGKILL);
        guest.await_count("departed", departed);
        until("its worker is free", is_quiet);
    }
    holder.finish();

    // A body that is cut short on its way to the CGI program.
    let cut = "git -C work pack-objects -q --all --stdout </dev/null > pack
        (printf '0074%040d %s refs/heads/cut\\0report-status\\n0000' 0 $(git -C work rev-parse main); head -c 1000000 pack) |
        GIT_PROJECT_ROOT=/srv/git GIT_HTTP_EXPORT_ALL= PATH_INFO=/repo.git/git-receive-pack REMOTE_USER=alice \\
        REQUEST_METHOD=POST CONTENT_TYPE=application/x-git-receive-pack-request CONTENT_LENGTH=3000000 \\
        runuser -u www-data -- /usr/local/libexec/git-throttle/git-http-backend";
    has(&guest.sh(&cut.replace("0074", "0073")).finish().out, "ng refs/heads/cut");
    assert_eq!(state(), before);
}

#[test]
fn dumb_http_takes_tickets_and_is_paused() {
    needs!("root", "ip", "nginx", "fcgiwrap", "curl");
    let guest = Guest::new(&fixed(1));
    guest.sh("runuser -u git -- git -C /srv/git/repo.git repack -qad").ok();
    let _nginx = nginx(&guest, "", "", "");
    let clone = |name: &str| guest.sh(&format!("GIT_SMART_HTTP=0 git clone -q {ANONYMOUS} {name}")).start();
    let mut holder = guest.hold();
    let mut queued = clone("queued");
    guest.await_count("queued", 1);
    assert_eq!(guest.status()["pools"]["hosting"]["waiters"][0]["repo"], "/srv/git/repo.git");
    holder.finish();
    queued.wait().ok();

    guest.configure("hosting.timeout = 0\nrefs.timeout = 0");
    guest.sh("git-throttle pause").ok();
    for file in ["HEAD", "objects/pack/$(cd /srv/git/repo.git/objects/pack; echo *.pack)"] {
        let reply = guest.sh(&format!("curl -si {ANONYMOUS}/{file}")).ok();
        ["HTTP/1.1 503", "paused for maintenance"].iter().for_each(|part| has(&reply, part));
    }
}

#[test]
fn http_backend_under_apache() {
    needs!("root", "ip", "apache2");
    let guest = Guest::new("");
    let script = r#"chown -R www-data: /srv/git; echo 'alice:{SHA}5en6G6MezRroT3XKqkdPOmY/BfQ=' > /srv/users; chmod 777 /run
        for module in mpm_event authn_core authn_file authz_core authz_user auth_basic alias cgid setenvif; do
            echo "LoadModule ${module}_module /usr/lib/apache2/modules/mod_$module.so"
        done > /srv/httpd.conf
        printf '%s\n' 'ServerName localhost' 'Listen 127.0.0.1:80' 'Listen 127.0.0.1:81' 'User www-data' 'Group www-data' 'ErrorLog /srv/errors' \
            'PidFile /run/pid' 'ScriptSock /run/cgi' '<Directory />' 'Require all denied' '</Directory>' \
            '<VirtualHost *:81>' "Include $SHIMS/apache.conf" '</VirtualHost>' '<VirtualHost *:80>' "Include $SHIMS/apache.conf" '<Location /git/>' \
            'AuthType Basic' 'AuthName git' 'AuthUserFile /srv/users' 'Require valid-user' '</Location>' '</VirtualHost>' >> /srv/httpd.conf
        exec apache2 -d /srv -f httpd.conf -DFOREGROUND"#;
    let _apache = guest.serve(script, 80);
    is_protected(&guest, HTTP, "/srv/git/repo.git/hooks/pre-receive", "http");
    guest
        .sh(&format!(
            "{BIG_COMMIT}; git -C work push -q {HTTP} main; git clone -q http://127.0.0.1:81/git/repo.git x"
        ))
        .ok();
    let unchecked = "git -C work -c http.extraHeader='Authorization: Basic Ym9iOng=' push http://127.0.0.1:81/git/repo.git main:b";
    has(&guest.sh(unchecked).finish().err, "403");
}

#[test]
fn nginx_is_protected_by_one_command_and_one_include_in_the_operators_own_location() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new("");
    let _nginx =
        nginx(&guest, "s,/usr/local/libexec/git-throttle,/usr/lib/git-core,; /BUFFERING/d", AUTH, "");
    assert_eq!(
        guest.sh("git-throttle enable").ok(),
        "nginx     www-data   NOT protected  /etc/nginx/git.conf\n"
    );
    let include = "include /etc/nginx/snippets/git-throttle-backend.conf;";
    let unfinished = guest.sh("git-throttle enable nginx --yes --no-cache").finish();
    has(&unfinished.out, include);
    assert_eq!(unfinished.code, 1);

    guest
        .sh(&format!("git ls-remote {HTTP}; sed -i '/SCRIPT_FILENAME/c {include}' /etc/nginx/git.conf"))
        .ok();
    has(&guest.sh("git-throttle enable").ok(), "NOT protected");
    has(&guest.sh("git-throttle enable nginx --yes").ok(), "Protected: a request by nginx");
    guest.sh("git-throttle pause").ok();
    let _clone = guest.sh(&format!("exec git clone -q {HTTP} x")).start();
    until("it waits", || guest.status()["pools"]["refs"]["queued"] == 1);

    let refused = guest.sh("git-throttle disable").finish();
    has(&refused.out, &format!("in place of `{include}`"));
    assert_eq!(refused.code, 1);
    guest.sh("nginx -t").ok();
}

#[test]
fn doctor_tries_a_service_with_the_groups_that_it_is_running_with() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let guest = Guest::new(&read(project("shims/http.toml")));
    guest.sh("gpasswd -d www-data hosts").ok();
    let _nginx = nginx(&guest, "", AUTH, "");
    let doctor = guest.sh("gpasswd -a www-data hosts; git-throttle doctor --json").finish();
    has(&doctor.out, "nginx as www-data is not protected: the pool is unusable");
}

#[test]
fn doctor_finds_an_nginx_that_lets_anybody_push() {
    needs!("root", "ip", "nginx", "fcgiwrap");
    let included = "s/^ *fastcgi_param REMOTE_USER.*/include fastcgi_params;/";
    for (edit, server, is_open) in [(included, "", true), (included, AUTH, false), ("", "", false)] {
        let guest = Guest::new("");
        let _nginx = nginx(&guest, edit, server, "");
        let forged =
            r#"git -C work -c "http.extraHeader=Authorization: Basic $(printf eve:x | base64)" push -q"#;
        assert_eq!(guest.sh(&format!("{forged} {ANONYMOUS} main:eve")).finish().code == 0, is_open);
        let found = guest.sh("git-throttle doctor --json").finish().out;
        assert_eq!(found.contains("anybody can push over HTTP: in /etc/nginx/git.conf"), is_open, "{found}");
    }
}
