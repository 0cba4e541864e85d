//! `forget`: erasing a person.

use crate::support::*;

fn traces(sandbox: &Sandbox, name: &str) -> String {
    sandbox.sh(&format!("grep -rlas {name} state history log* || true")).ok()
}

#[test]
fn a_client_is_erased_from_all_that_is_stored_and_the_others_stay() {
    let config =
        "log = '$HOME/log'\nhistory.dir = '$HOME/history'\n[[class]]\nname = 'all'\nbudget.clones = '9/h'";
    let sandbox = Sandbox::new(config).with_repo();
    for (number, client) in ["alice", "bob", "alice"].into_iter().enumerate() {
        sandbox.clone_to(&number.to_string()).env("REMOTE_USER", client).ok();
    }
    let script = "git ls-remote file://$HOME/repo.git; cp log log.1
        echo '{\"version\":1,\"client\":\"alice\",\"cut' >> history/2001-01-01.jsonl";
    sandbox.shimmed(script).env("REMOTE_USER", "alice").ok();
    has(&traces(&sandbox, "alice"), "state/budgets");

    let said = sandbox.throttle(&["forget", "--client", "alice"]).ok();
    has(&said, "erased 4 records");
    has(&said, "not erased: syslog");
    let report = sandbox.json("report");
    assert_eq!(traces(&sandbox, "alice"), "");
    assert_eq!((&report["total"]["operations"], &report["rows"][0]["name"]), (&1.into(), &"bob".into()));
    assert_eq!(report["damaged_lines"], 0);
    has(&sandbox.throttle(&["status"]).ok(), "bob: left clones 8");
}

#[test]
fn forget_fails_and_says_so_while_the_name_may_still_be_somewhere() {
    let sandbox = Sandbox::new("log = '$HOME/log'\nhistory.dir = '$HOME/history'");
    let forget = || sandbox.throttle(&["forget", "--client", "alice"]).finish();
    let mut job = sandbox.job("hosting").env("REMOTE_USER", "alice").start();
    job.await_in();
    let said = forget();
    assert_eq!(said.code, 1);
    has(&said.err, "1 operations that have not ended");
    job.finish();

    sandbox.sh("gzip -c log > log.2.gz").ok();
    has(&forget().err, "log.2.gz: it is compressed");
    sandbox.sh("rm log.2.gz; $THROTTLE block --client alice").ok();
    has(&forget().ok(), "kept: the block of alice");
}

#[test]
fn root_reaches_every_accounts_history_and_pool_and_follows_no_link_of_theirs() {
    needs!("root", "ip");
    let guest = Guest::new("");
    crate::hosts::enable::unshared(&guest);
    let script = r#"for account in git www-data; do
            runuser -u $account -- env REMOTE_USER=alice git-throttle run -- true
            runuser -u $account -- env REMOTE_USER=bob git-throttle run -- true
            runuser -u $account -- git-throttle report
        done
        echo '{"client":"alice"}' > /etc/precious
        runuser -u git -- ln -s /etc/precious /var/tmp/git-throttle-history-$(id -u git)/2001-01-01.jsonl"#;
    guest.sh(script).ok();
    let traces = |name: &str| guest.sh(&format!("grep -rlas {name} /dev/shm /var/tmp || true")).ok();
    assert!(traces("alice").lines().count() >= 2);
    has(&guest.sh("runuser -u git -- git-throttle forget --client alice").finish().err, "run this as root");
    has(&guest.sh("git-throttle forget --client alice").finish().err, "2001-01-01.jsonl");
    assert_eq!(traces("alice"), "");
    assert!(traces("bob").lines().count() >= 2);
    has(&guest.sh("cat /etc/precious").ok(), "alice");
}

#[test]
fn a_closed_output_does_not_turn_a_failure_into_a_success() {
    let sandbox = Sandbox::new("");
    let job = sandbox.job("hosting").env("REMOTE_USER", "alice").start();
    job.await_in();
    let status = |arguments: &[&str]| {
        let (_, writer) = std::io::pipe().unwrap();
        sandbox.throttle(arguments).stdout(writer).output().unwrap().status.code()
    };
    assert_eq!([status(&["forget", "--client", "alice"]), status(&["status"])], [Some(1), Some(0)]);
}

#[test]
fn a_name_that_stays_in_a_repositorys_path_is_pointed_out_and_erased_with_the_repository() {
    let config = "log = '$HOME/log'\nhistory.dir = '$HOME/history'\n[pack_objects_cache]\nenabled = true\ndir = '$HOME/cache'\nmin_free = 0";
    let sandbox = Sandbox::new(config).with_repo();
    let clones = "git clone -q --bare repo.git alice/notes.git
        for repo in alice/notes repo; do REMOTE_USER=bob shims/git clone -q file://$HOME/$repo.git bobs/$repo; done";
    sandbox.sh(clones).ok();
    until("all has ended", || sandbox.throttle(&["status"]).ok().matches(" 0 running").count() == 3);
    let result = sandbox.throttle(&["forget", "--client", "Alice"]).finish();
    assert_eq!(result.code, 1);
    has(&result.err, "git-throttle forget --repo '");

    let command = result.err.split('`').nth(1).unwrap().replace("git-throttle forget", "$THROTTLE forget");
    has(&sandbox.sh(&format!("$THROTTLE block --repo alice/notes; {command}")).ok(), "kept: the block of");
    sandbox.sh("$THROTTLE unblock --all; sed -i '/\"command\"/d' log").ok();
    assert_eq!(sandbox.sh("grep -rlas alice state history log cache || true").ok(), "");
    assert_eq!(sandbox.json("report")["total"]["operations"], 1);
    sandbox.throttle(&["forget", "--client", "Alice"]).ok();
}
