//! `doctor` finds what leaves a server unprotected, and says how to fix it.

use crate::support::*;

/// The texts and fixes of the problems that it finds after `setup`.
fn problems(sandbox: &Sandbox, setup: &str) -> String {
    let result = sandbox.sh(&format!("{setup}\n$THROTTLE doctor --json $FLAGS")).finish();
    let report: serde_json::Value = serde_json::from_str(&result.out).unwrap();
    let found = report["findings"].as_array().unwrap().iter().filter(|finding| finding["level"] == "problem");
    let texts: String = found
        .map(|finding| format!("{} => {}\n", finding["text"], finding["fix"].as_str().unwrap()))
        .collect();
    assert_eq!(result.code, i32::from(!texts.is_empty()));
    texts
}

#[test]
fn a_server_is_well_only_once_git_has_taken_a_ticket() {
    let sandbox = Sandbox::new("").with_repo();
    has(&problems(&sandbox, "$THROTTLE run -- true"), "no git request has taken a ticket");
    sandbox.clone_to("x").ok();
    assert_eq!(problems(&sandbox, "PATH=$HOME/shims:$PATH"), "");
    has(&sandbox.throttle(&["doctor"]).ok(), "local: 1 tickets");
}

#[test]
fn each_kind_of_problem_is_found() {
    let cases = [
        ("FLAGS='--expect http'", "http has never taken a ticket"),
        ("PATH=$PATH:$HOME/shims", "put the shim folder first"),
        ("export GIT_THROTTLE_GIT=/nowhere", "no real git"),
        ("echo 'nise = 1' > config.toml", "did you mean `nice`"),
        ("echo \"proc = '/nowhere'\" > config.toml", "cpu use cannot be read"),
        ("echo \"cgroup = '/no/such.slice'\" > config.toml", "does not exist"),
        ("echo \"log = '/nowhere/log'\" > config.toml", "cannot write the log"),
        ("mv state real; ln -s real state", "is a symlink"),
        ("chmod 770 state", "chmod g+s"),
        ("$THROTTLE pause >/dev/null", "git-throttle resume"),
    ];
    for (setup, expected) in cases {
        let sandbox = Sandbox::new("").with_repo();
        sandbox.clone_to("x").ok();
        has(&problems(&sandbox, setup), expected);
    }
}

#[test]
fn accounts_that_cannot_share_the_pool_are_found() {
    needs!("root", "ip");
    let guest = Guest::new("");
    let doctor =
        |setup: &str| guest.sh(&format!("{setup}; git-throttle doctor --json --account nobody")).finish().out;
    has(&doctor("true"), "as nobody: the pool is unusable");
    has(&doctor("rm -r /run/git-throttle"), "nobody uses another pool");
    let status = guest.sh("runuser -u git -- git-throttle run -- true; git-throttle status").finish();
    has(&status.err, "is another account's pool");
}

#[test]
fn what_would_hide_or_delete_an_accounts_pool_or_config_is_named() {
    needs!("root", "ip");
    let guest = Guest::new("state_dir = '/dev/shm/named'");
    has(&guest.sh("git-throttle pause").finish().err, "shuts out all but root");

    let doctor = |setup: &str| {
        guest.sh(&format!("{setup}; runuser -u git -- git-throttle doctor --json")).finish().out
    };
    has(&doctor("chmod 750 /etc/git-throttle"), "cannot look for /etc/git-throttle/config.toml");
    has(&doctor("rm -r /run/git-throttle; mkdir -p /run/systemd/seats"), "enable-linger");
    lacks(&doctor("install -D /dev/null /var/lib/systemd/linger/git"), "enable-linger");
}
