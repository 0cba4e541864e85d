//! The snippet for Gitea.

use super::enable::{check_protected, state, unshared};
use super::is_protected;
use super::ssh::{STARTUPS, sshd};
use crate::support::*;

pub const API: &str = r#"api() { curl -fsS -u alice:secret-123 -H content-type:application/json -d "$2" 127.0.0.1:3000/api/v1/$1; }"#;
const WEB: &str = "exec su - git -c 'exec /mnt/gitea -c /srv/gitea/app.ini web'";
const REMOTES: [(&str, &str); 2] =
    [("http://alice:secret-123@127.0.0.1:3000/alice/web.git", "web"), ("git@127.0.0.1:alice/ssh.git", "ssh")];

/// Gitea and sshd, with a user who has each of [`REMOTES`].
fn gitea() -> (Guest, [Process; 2]) {
    gitea_with(&format!("cat $SHIMS/gitea.ini >> /srv/gitea/app.ini; {STARTUPS}"))
}

/// sshd, and a Gitea that has a user and is not running.
pub fn gitea_installed(snippets: &str) -> (Guest, Process) {
    let guest = Guest::with_program("", &find_program("gitea").unwrap());
    let setup = r#"install -d -o git /srv/gitea; rm /home/git/.ssh/authorized_keys
        printf '%s\n' 'WORK_PATH = /srv/gitea' 'RUN_USER = git' '[server]' 'HTTP_ADDR = 127.0.0.1' 'OFFLINE_MODE = true' \
            '[database]' 'DB_TYPE = sqlite3' '[security]' 'INSTALL_LOCK = true' '[cron.update_checker]' 'ENABLED = false' > app.ini
        install -o git app.ini /srv/gitea/app.ini
        su - git -c '/mnt/gitea -c /srv/gitea/app.ini migrate
            /mnt/gitea -c /srv/gitea/app.ini admin user create --username alice --password secret-123 --email a@example.com --must-change-password=false'"#;
    let sshd = sshd(&guest, &format!("{setup}; {snippets}"));
    (guest, sshd)
}

fn gitea_with(snippets: &str) -> (Guest, [Process; 2]) {
    let (guest, sshd) = gitea_installed(snippets);
    let servers = [sshd, guest.serve(WEB, 3000)];
    let fill = r#"api user/keys "{\"title\":\"k\",\"key\":\"$(cat key.pub)\"}"
        api user/repos '{"name":"web","private":true}'; api user/repos '{"name":"ssh"}'"#;
    guest.sh(&format!("{API}; {fill}")).ok();
    REMOTES.iter().for_each(|(url, _)| _ = guest.sh(&format!("git -C work push -q {url} main")).ok());
    (guest, servers)
}

#[test]
fn gitea_over_http_and_ssh() {
    needs!("root", "sshd", "ip", "curl", "gitea");
    let (guest, _servers) = gitea();
    for (url, name) in REMOTES {
        guest.sh("rm -rf connection* pack*").ok();
        let hook = format!("/srv/gitea/data/gitea-repositories/alice/{name}.git/hooks/pre-receive.d/judge");
        is_protected(&guest, url, &hook, "gitea");
    }
}

#[test]
fn giteas_own_work_for_a_pull_request_never_waits_for_the_push_that_caused_it() {
    needs!("root", "sshd", "ip", "curl", "gitea");
    let (guest, _servers) = gitea();
    for (url, name) in REMOTES {
        let push = format!(
            "date +%N > work/file; git -C work add .; git -C work commit -qm more; git -C work push -q {url} main:topic"
        );
        guest.configure("");
        guest.sh(&format!(r#"{API}; {push}; api repos/alice/{name}/pulls '{{"title":"t","head":"topic","base":"main"}}'"#)).ok();
        for mode in ["connection", "pack"] {
            guest.await_count("running", 0);
            guest.configure(&format!("fetch_ticket = '{mode}'\n{}hosting.timeout = '1h'", fixed(1)));
            guest.sh(&push).ok();
            let head = format!("cat /srv/gitea/data/gitea-repositories/alice/{name}.git/refs/pull/1/head");
            until("the pull request follows", || {
                guest.sh(&head).ok() == guest.sh("git -C work rev-parse main").ok()
            });
        }
        // A merge fetches and pushes, and is the web process's own work from start to end.
        guest.await_count("running", 0);
        let _holder = guest.hold();
        let merge = format!(r#"{API}; api repos/alice/{name}/pulls/1/merge '{{"Do":"merge"}}'"#);
        until("it is merged", || guest.sh(&merge).finish().code == 0);
    }
}

#[test]
fn a_running_gitea_is_found_enabled_and_disabled() {
    needs!("root", "sshd", "ip", "curl", "gitea");
    let (guest, [_sshd, web]) = gitea_with(":");
    unshared(&guest);
    let before = state(&guest);
    has(&guest.sh("git-throttle enable").ok(), "gitea     git        NOT protected  /srv/gitea/app.ini");
    let unfinished = guest.sh("git-throttle enable gitea --yes --no-cache").finish();
    has(&unfinished.out, "Left to do: restart Gitea");
    assert_eq!(unfinished.code, 1);
    has(&guest.sh("git-throttle enable").ok(), "gitea     git        NOT protected");
    let stop = |web: Process| {
        signal(descendant(web.pid(), "app.ini web"), Signal::SIGKILL);
        until("it has stopped", || guest.sh("ss -Hltn sport = :3000").ok().is_empty());
    };
    stop(web);
    let web = guest.serve(WEB, 3000);
    let hook = "/srv/gitea/data/gitea-repositories/alice/web.git/hooks/pre-receive.d/judge";
    check_protected(&guest, REMOTES[0].0, hook, "gitea");
    has(&guest.sh("git-throttle enable gitea").ok(), "Protected: ");

    let refused = guest.sh("/mnt/project/install.sh --uninstall").finish();
    assert_eq!(refused.code, 1);
    has(&refused.out, "Left to do: restart Gitea");
    guest.sh(&format!("git clone -q {} still", REMOTES[0].0)).ok();
    has(&guest.sh("/mnt/project/install.sh --uninstall").finish().out, "Left to do: restart Gitea");
    stop(web);
    guest.sh("/mnt/project/install.sh --uninstall").ok();
    assert_eq!(state(&guest), before);
}

#[test]
fn giteas_own_commits_wait_for_a_backup_which_says_what_it_cannot_hold() {
    needs!("root", "sshd", "ip", "curl", "gitea");
    let (guest, _servers) = gitea();
    let sums = "find /srv/gitea/data/gitea-repositories -type f -exec cksum {} + | sort | cksum";
    let mut backup = guest.sh(&format!("exec git-throttle pause -- sh -c '{sums}; cat; {sums}'")).start();
    until("the backup has begun", || !backup.out().is_empty());
    has(&backup.err(), "a forge changes its database");
    has(&backup.err(), "LFS uploads");
    let mut changes = [
        r#"api repos/alice/ssh/contents/new '{"content":"aGk="}'"#,
        r#"api repos/alice/web/tags '{"tag_name":"v1","target":"main"}'"#,
    ]
    .map(|change| guest.sh(&format!("{API}; {change}")).start());
    until("both wait", || {
        assert!(changes.iter().all(|change| alive(change.pid())), "Gitea has changed a repository");
        guest.status()["pools"]["hosting"]["queued"].as_u64() >= Some(2)
    });
    guest.sh("for page in \"\" commits/branch/main branches tags; do curl -fsS -o /dev/null 127.0.0.1:3000/alice/ssh/$page; done").ok();
    let sums = backup.finish().ok();
    assert_eq!(sums.lines().next(), sums.lines().nth(1));
    changes.iter_mut().for_each(|change| _ = change.wait().ok());
}

#[test]
fn a_client_that_is_refused_at_the_listing_learns_that_the_server_is_busy() {
    needs!("root", "sshd", "ip", "curl", "gitea", NEWEST_GIT);
    let (guest, _servers) = gitea();
    guest.configure(&format!(
        "fetch_ticket = 'pack'\n{}hosting.timeout = 0\nrefs.fixed.limit = 1\nrefs.timeout = 0",
        fixed(1)
    ));
    let _holders = ["refs", "hosting"].map(|pool| {
        let holder =
            guest.sh(&format!("exec git-throttle run --pool {pool} -- sh -c 'echo in; exec cat'")).start();
        holder.await_in();
        holder
    });
    for git in ["/usr/bin/git", NEWEST_GIT] {
        for (url, _) in REMOTES {
            for command in
                ["-c protocol.version=0 ls-remote", "-c protocol.version=2 ls-remote", "-C work push --all"]
            {
                let result = guest.sh(&format!("{git} {command} {url}")).finish();
                result.was_refused();
                lacks(&result.err, "access rights");
            }
        }
    }
}

#[test]
fn a_push_through_gitea_serv_has_a_session_of_its_own() {
    needs!("root", "sshd", "ip", "curl", "gitea");
    let (guest, _servers) = gitea();
    let hook = "/srv/gitea/data/gitea-repositories/alice/ssh.git/hooks/pre-receive.d/session";
    let script = format!(
        "printf '#!/bin/sh\\ncat /proc/$(cut -d\" \" -f6 /proc/$$/stat)/cmdline > /tmp/leader\\n' > {hook}; chmod 755 {hook}
        git -C work push -q {} main:other; cat /tmp/leader",
        REMOTES[1].0
    );
    has(&guest.sh(&script).ok(), "receive-pack");
    lacks(&guest.sh("cat /tmp/leader").ok(), "gitea\0");
}

#[test]
fn the_commands_that_walk_history_for_giteas_pages_take_tickets_and_no_page_waits_for_itself() {
    needs!("root", "sshd", "ip", "curl", "gitea");
    let (guest, _servers) = gitea();
    has(&guest.sh("git-throttle enable gitea --yes --no-cache").finish().out, "page_commands");
    // The least room that there can be, and it is taken.
    guest
        .configure("log = '/tmp/log'\nhosting.adaptive.limit = { min = 1, max = 1 }\nhosting.timeout = '1h'");
    let change = format!(
        "install -m 666 /dev/null /tmp/log; echo text > work/file; git -C work add .; git -C work commit -qm more
        git -C work push -q {} main",
        REMOTES[1].0
    );
    guest.sh(&change).ok();
    let pages = "blame/branch/main/file commits/branch/main/file commit/$(git -C work rev-parse main) search?q=text graph";
    let read = format!("for page in {pages}; do curl -fsS -o /dev/null 127.0.0.1:3000/alice/ssh/$page; done");
    let mut readers = [(); 4].map(|()| guest.sh(&read).start());
    for reader in &mut readers {
        reader.wait().ok();
    }
    let services =
        r#"grep '"(pages)"' /tmp/log | sed -n 's/.*"service":"\([^"]*\)".*/\1/p' | sort -u | xargs"#;
    assert_eq!(guest.sh(services).ok(), "blame diff grep log rev-list\n");
    has(&guest.sh("git-throttle report --by kind").ok(), "\npage ");

    guest.sh(&format!("git ls-remote {}", REMOTES[0].0)).ok();
    has(&guest.sh("git-throttle block --client 192.0.2.0/24").finish().err, "Gitea passes no address");
}

#[test]
fn a_deploy_key_is_no_person_an_anonymous_client_reads_its_refusal_and_a_proxys_time_out_is_named() {
    needs!("root", "sshd", "ip", "curl", "gitea");
    let (guest, _servers) = gitea();
    let deploy = r#"ssh-keygen -q -t ed25519 -N '' -f deploy; api repos/alice/web/keys "{\"title\":\"d\",\"key\":\"$(cat deploy.pub)\"}""#;
    guest.sh(&format!("{API}; {deploy}; git-throttle block --client alice")).ok();
    guest.sh("GIT_SSH_COMMAND='ssh -i /root/deploy -o StrictHostKeyChecking=no' git clone -q git@127.0.0.1:alice/web.git x").ok();
    has(&guest.sh("git-throttle report --list --client '(deploy key *)'").ok(), "web.git: done");

    guest.sh("git-throttle block --repo ssh").ok();
    let refused = guest.sh("git clone -q http://127.0.0.1:3000/alice/ssh.git y").finish();
    has(&refused.err, "blocked by the server's operator");
    lacks(&refused.err, "access rights");

    let proxies = "echo 'http { upstream forge { server 127.0.0.1:3000; } server { location / { proxy_pass http://forge; } } }' > /etc/nginx/nginx.conf
        mkdir -p /etc/apache2; echo 'ProxyPass / http://localhost:3000/ timeout=20' > /etc/apache2/forge.conf";
    let said = guest.sh(&format!("{proxies}; git-throttle doctor --json")).finish().out;
    has(
        &said,
        "nginx gives up on a queued client after 60s, and one may wait for 5m00s: in /etc/nginx/nginx.conf, add `proxy_read_timeout 330s;`",
    );
    has(&said, "in /etc/apache2/forge.conf, put `timeout=330` in place of `timeout=20`");
}

#[test]
fn giteas_upkeep_and_mirrors_are_lowered_and_recorded_and_wait_for_nobody() {
    needs!("root", "sshd", "ip", "curl", "gitea");
    let (guest, _servers) = gitea_with(
        "printf '[migrations]\\nALLOW_LOCALNETWORKS = true\\n' | cat - $SHIMS/gitea.ini >> /srv/gitea/app.ini
        su - git -c '/mnt/gitea -c /srv/gitea/app.ini admin user create --username boss --password secret-123 --email b@example.com --admin --must-change-password=false'",
    );
    let mirrors = r#"api repos/migrate '{"clone_addr":"http://127.0.0.1:3000/alice/ssh.git","repo_name":"copy","mirror":true}'
        api repos/alice/ssh/push_mirrors '{"remote_address":"http://127.0.0.1:3000/alice/web.git","remote_username":"alice","remote_password":"secret-123","interval":"8h"}'
        cd /srv/gitea/data/gitea-repositories/alice/ssh.git; install -m 666 /dev/null /tmp/niceness
        printf '#!/bin/sh\nnice >> /tmp/niceness\n' > hooks/pre-push; chmod 755 hooks/pre-push"#;
    guest.sh(&format!("{API}; {mirrors}")).ok();
    guest.configure("log = '/tmp/log'\nhosting.adaptive.limit = { min = 1, max = 1 }");
    let _holder = guest.hold();
    let night = "install -m 666 /dev/null /tmp/log; api repos/alice/copy/mirror-sync ''; api repos/alice/ssh/push_mirrors-sync ''
        for task in git_gc_repos repo_health_check; do curl -fsS -u boss:secret-123 -d '' 127.0.0.1:3000/api/v1/admin/cron/$task; done";
    guest.sh(&format!("{API}; {night}")).ok();
    let services =
        r#"grep '"(upkeep)"' /tmp/log | sed -n 's/.*"service":"\([^"]*\)".*/\1/p' | sort -u | xargs"#;
    until("each kind has run", || guest.sh(services).ok() == "fetch fsck gc push\n");
    // A fetch, a push, a gc of each of the three, and an fsck of the two that are no mirror.
    until("all are recorded", || {
        guest.sh("git-throttle report --list --client '(upkeep)' | grep -c ': done'").ok() == "7\n"
    });
    assert!(guest.sh("cat /tmp/niceness").ok().trim().parse::<u8>().unwrap() > 0);
}
