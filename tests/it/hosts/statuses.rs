//! What a refusal says in HTTP, to each client; and `cgi`.

use super::http::{ANONYMOUS, AUTH, HTTP, nginx};
use crate::support::*;

fn reply(guest: &Guest, path: &str) -> String {
    guest.sh(&format!("curl -si -A Bot/1 '127.0.0.1/{path}'")).ok()
}

#[track_caller]
fn says(reply: &str, status: u16, line: &str) {
    for part in [&format!("HTTP/1.1 {status} "), "Retry-After: ", line] {
        has(reply, part);
    }
}

#[test]
fn a_refusal_has_a_failing_status_and_every_client_still_shows_its_line() {
    needs!("root", "ip", "nginx", "fcgiwrap", "curl", "jgit", "dulwich", "/usr/bin/python3", NEWEST_GIT);
    let guest = Guest::new("refs.timeout = 0\nhosting.timeout = 0");
    let _nginx = nginx(&guest, "", "", "");
    let listing = "git/repo.git/info/refs?service=git-upload-pack";
    has(&reply(&guest, listing), "HTTP/1.1 200");
    let clients = [
        "git clone".to_owned(),
        format!("{NEWEST_GIT} clone"),
        format!("{JGIT} clone"),
        format!("{} clone", find_program("dulwich").unwrap().display()),
        "/usr/bin/python3 -c 'import pygit2, sys; pygit2.clone_repository(*sys.argv[1:])'".into(),
    ];
    let cases = [
        ("pause", 503, "paused for maintenance"),
        ("resume; git-throttle block --client 127.0.0.1 --for 1h", 429, "blocked by the server's operator"),
    ];
    for (order, status, line) in cases {
        guest.sh(&format!("git-throttle {order}")).ok();
        says(&reply(&guest, listing), status, line);
        for agent in ["git/1.0", "go-git/5.x"] {
            has(&guest.sh(&format!("curl -fsS -A {agent} '127.0.0.1/{listing}'")).ok(), "ERR git-throttle: ");
        }
        for client in &clients {
            let refused = guest.sh(&format!("rm -rf x; {client} {ANONYMOUS} x 2>&1")).finish();
            has(&refused.out, line);
            assert!(refused.code != 0 || client.contains("dulwich"), "{client}");
        }
    }
    has(&reply(&guest, listing), "Retry-After: 3");
}

#[test]
fn a_new_git_tries_again_by_itself_after_as_long_as_it_was_told() {
    needs!("root", "ip", "nginx", "fcgiwrap", NEWEST_GIT);
    let guest = Guest::new("");
    let _nginx = nginx(&guest, "", AUTH, "");
    let clone = format!("{NEWEST_GIT} -c http.maxRetries=3 clone -q {HTTP} x");
    let refused = || guest.status()["pools"]["refs"]["blocked"].as_u64().unwrap();
    until("a clone has met the block", || {
        guest
            .sh(&format!("rm -rf x; git-throttle block --client alice --for 3s; {clone}; git -C x fsck"))
            .ok();
        refused() > 0
    });
}

#[test]
fn a_clone_over_its_budget_is_refused_in_http_once_that_is_known_at_the_first_request() {
    needs!("root", "ip", "nginx", "fcgiwrap", "curl");
    let guest = Guest::new("[[class]]\nname = 'strangers'\nanonymous = true\nbudget.bytes = '100B/h'");
    let _nginx = nginx(&guest, "", "", "");
    guest.sh(&format!("git clone -q {ANONYMOUS} x")).ok();
    let listing = || reply(&guest, "git/repo.git/info/refs?service=git-upload-pack");
    until("it is charged", || !listing().contains("HTTP/1.1 200"));
    says(&listing(), 429, "over the budget for downloads");
}

#[test]
fn cgit_and_gitweb_wait_their_turn_and_are_refused_in_http() {
    needs!(
        "root",
        "ip",
        "nginx",
        "fcgiwrap",
        "curl",
        "/usr/lib/cgit/cgit.cgi",
        "/usr/share/gitweb/gitweb.cgi"
    );
    for (edit, page) in
        [("", "cgit/repo.git/log/"), ("s,lib/cgit/cgit,share/gitweb/gitweb,", "cgit/?p=repo.git;a=log")]
    {
        let guest = Guest::new(&fixed(1));
        let setup = format!(
            r#"sed '{edit}' $SHIMS/cgit.sh > cgit.sh; install -m 755 cgit.sh /usr/local/bin/throttled-cgit
            echo scan-path=/srv/git >> /etc/cgitrc; echo '$projectroot = "/srv/git";' >> /etc/gitweb.conf"#
        );
        guest.sh(&setup).ok();
        let _nginx = nginx(&guest, "", "include /usr/local/share/git-throttle/shims/cgit.nginx.conf;", "");
        let mut holder = guest.hold();
        let mut reader = guest.sh(&format!("curl -fsS '127.0.0.1/{page}'")).start();
        guest.await_count("queued", 1);
        let waiter = guest.status()["pools"]["hosting"]["waiters"][0].take();
        assert_eq!([&waiter["client"], &waiter["repo"]], ["127.0.0.1", "/repo.git"]);

        guest.configure(&format!("{}hosting.queue.max = 1", fixed(1)));
        says(&reply(&guest, page), 429, "the queue is full");
        holder.finish();
        has(&reader.wait().ok(), "first");
        guest.sh("git-throttle block --agent 'Bot/*'").ok();
        says(&reply(&guest, page), 429, "blocked");
        has(&guest.sh("git-throttle report --by kind").ok(), "\npage ");
    }
}
