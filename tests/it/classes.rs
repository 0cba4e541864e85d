//! `[[class]]`: who is in which, and what that gets them.

use crate::support::*;

const CLASSES: &str = r#"
[[class]]
name = "backup"
client = "backup"
exempt = true

[[class]] # The runners.
name = "ci"
client = [
    "ci-*",
    "10.20.0.0/16",
    "2001:db8::/32",
]
priority = "low"

[[class]]
name = "bots"
agent = ["*Bot, v?*", "JGit*"]
max = "cpu/4"

[[class]]
name = "release"
repo = "repo"
service = "receive-pack"
priority = "high"

[[class]]
name = "people"
client = "dev-*"
priority = "high"
"#;

fn classed(more: &str) -> Sandbox {
    Sandbox::new(&format!("cpus = 4\nlog = '$HOME/log'\n{more}{CLASSES}")).with_repo()
}

fn job_of(sandbox: &Sandbox, client: &str) -> std::process::Command {
    let mut job = sandbox.throttle(&["run", "--", "sh", "-c", &format!("echo {client} >> order")]);
    job.env("REMOTE_USER", client);
    job
}

#[test]
fn the_first_class_that_matches_applies_and_config_says_which() {
    let sandbox = classed("");
    let cases = [
        ("REMOTE_USER=ci-7", "upload-pack", "--client ci-7", "ci"),
        (
            "GL_USER=dev-a SSH_CONNECTION='10.20.1.2 1 ::1 22'",
            "upload-pack",
            "--client dev-a --address 10.20.1.2",
            "ci",
        ),
        ("REMOTE_ADDR=2001:db8::7", "upload-pack", "--client 2001:db8::7", "ci"),
        ("REMOTE_USER=10.20.1.2", "upload-pack", "--client x", "default"),
        ("HTTP_USER_AGENT='A Bot, v2'", "upload-pack", "--agent 'A Bot, v2'", "bots"),
        ("", "receive-pack", "--repo repo.git --service git-receive-pack", "release"),
        ("REMOTE_USER=dev-a", "upload-pack", "--client dev-a --repo repo.git", "people"),
    ];
    for (variables, service, flags, class) in cases {
        sandbox.sh(&format!("{variables} shims/git-{service} --advertise-refs repo.git")).ok();
        assert_eq!(sandbox.logged("decision").pop().unwrap()["class"], class, "{variables}");
        has(&sandbox.sh(&format!("$THROTTLE config {flags}")).ok(), &format!("class {class}: "));
    }
    has(&sandbox.throttle(&["config"]).ok(), "name = \"bots\"\nagent = [\"*Bot, v?*\",\"JGit*\"]");
}

#[test]
fn a_higher_class_goes_first_and_a_lower_one_gets_every_eighth_ticket() {
    let sandbox = classed(&fixed(1));
    let mut holder = sandbox.hold("hosting");
    let clients = ["ci-1", "ci-2"].into_iter().chain(["dev-a"; 9]);
    let mut waiters: Vec<Process> =
        clients.map(|client| sandbox.enqueue(&mut job_of(&sandbox, client))).collect();
    has(&sandbox.throttle(&["status"]).ok(), " people  dev-a ");
    has(&sandbox.throttle(&["metrics"]).ok(), "class_queued{pool=\"hosting\",class=\"ci\"} 2\n");
    assert_eq!(sandbox.pool("hosting")["waiters"][0]["class"], "people");
    holder.finish();
    waiters.iter_mut().for_each(|waiter| _ = waiter.wait().ok());
    assert_eq!(read(sandbox.path("order")), "dev-a\n".repeat(7) + "ci-1\ndev-a\ndev-a\nci-2\n");
}

#[test]
fn a_full_queue_sheds_the_lowest_class_first() {
    let sandbox = classed(&format!("{}hosting.queue.max = 3\n", fixed(1)));
    let _holder = sandbox.hold("hosting");
    let mut waiters = ["ci-1", "a", "a"].map(|client| sandbox.enqueue(&mut job_of(&sandbox, client)));
    let _newcomer = job_of(&sandbox, "a").start();
    waiters[0].wait().was_refused();
    job_of(&sandbox, "ci-2").finish().was_refused();
}

#[test]
fn a_cap_holds_for_the_whole_class_and_an_edit_reaches_its_waiters() {
    let sandbox = classed(&fixed(3));
    let bot = |name: &str| {
        let mut job = sandbox.job("hosting");
        job.env("REMOTE_USER", name).env("HTTP_USER_AGENT", "JGit/6");
        job
    };
    let first = bot("a").start();
    first.await_in();
    let second = sandbox.enqueue(&mut bot("b"));
    assert_eq!(sandbox.pool("hosting")["waiters"][0]["waiting_for"], "class.max");
    let _other = sandbox.hold("hosting");
    sandbox.configure(&read(sandbox.path("config.toml")).replace("cpu/4", "cpu/2"));
    second.await_in();
}

#[test]
fn an_exempt_class_never_waits_but_is_shown() {
    let sandbox = classed(&fixed(1));
    let _holder = sandbox.hold("hosting");
    sandbox.throttle(&["pause"]).ok();
    sandbox.clone_to("x").env("REMOTE_USER", "backup").ok();
    let backup = sandbox.job("hosting").env("REMOTE_USER", "backup").start();
    backup.await_in();
    assert_eq!(sandbox.pool("hosting")["holders"][1]["class"], "backup");
}

#[test]
fn by_default_a_lower_class_cannot_hold_every_ticket() {
    let sandbox = classed("hosting.adaptive.limit = { min = 2, max = 2 }\nhosting.stall.after = 'off'\n");
    let _holders = ["ci-1", "ci-2"].map(|name| sandbox.spin_as(name));
    let _runner = sandbox.enqueue(&mut job_of(&sandbox, "ci-3"));
    job_of(&sandbox, "somebody").ok();
}

#[test]
fn a_bad_rule_is_named_and_ignored_and_stops_nothing() {
    let cases = [
        ("name = 'a'\nclients = 'x'", ":4: unknown key `clients`; did you mean `client`?"),
        ("name = 'a'\nclient = ['x', '10.0.0.0/33']", ":4: client = [x,10.0.0.0/33]: not a valid range"),
        ("name = 'a'\nrepo = '[x'", ":4: repo = [x: not a valid pattern"),
        ("name = 'a'\nclient = []", ":4: client = []: the list is empty"),
        ("name = 'a'\nservice = 'fetch'", ":4: service = fetch: no such service; write upload-pack"),
        ("name = 'a'\npriority = 'top'", ":4: priority = top: not one of the choices"),
        ("name = 'a'\nclient = ci-*", ":4: not valid TOML"),
        ("name = 'a \"b\"'", ":3: name = a \"b\": not a valid name"),
        ("max = 1", ":2: a class has no name"),
        ("name = 'a'\nagent = 'git/*'\npriority = 'high'", ":2: class `a` gives more for a user agent alone"),
        ("name = 'a'\nagent = '*'\nservice = 'upload-pack'\nexempt = true", ":2: class `a` gives more"),
        ("name = 'a'\nagent = '*'", ":2: class `a` gives more"),
    ];
    let sandbox = Sandbox::new("").with_repo();
    for (rule, fault) in cases {
        sandbox.configure(&format!("log = '$HOME/log'\n[[class]]\n{rule}\n[[class]]\nname = 'rest'\npriority = 'low'\n[hosting]\ntimeout = 7"));
        let report = sandbox.throttle(&["config"]).finish();
        assert_eq!((report.code, report.err.lines().count()), (2, 1), "{}", report.err);
        has(&report.err, &format!("config.toml{fault}"));
        has(&report.out, "hosting.timeout = 7");
        assert_eq!(sandbox.sh("shims/git-upload-pack --advertise-refs repo.git").finish().err, "");
        assert_eq!(sandbox.logged("decision").pop().unwrap()["class"], "rest");
        assert_eq!(sandbox.json("status")["config_faults"], 1);
    }
    sandbox.configure("[class]\nname = 'a'");
    has(&sandbox.throttle(&["config"]).finish().err, "[[class]]");
}

#[test]
fn a_damaged_copy_of_the_parsed_classes_is_not_used() {
    let sandbox = classed("");
    for _ in 0..2 {
        job_of(&sandbox, "ci-1").ok();
        assert_eq!(sandbox.logged("decision").pop().unwrap()["class"], "ci");
        sandbox.sh("sed -i s/ci-/xx-/ state/classes.v3").ok();
    }
}

#[test]
fn a_class_that_is_put_above_another_takes_over_none_of_its_running_work() {
    let class = |name: &str| format!("[[class]]\nname = '{name}'\nclient = '{name}'\nmax = 1\n");
    let sandbox = Sandbox::new(&format!("{}{}", fixed(8), class("old")));
    let job = |client: &str| {
        let mut job = sandbox.job("hosting");
        job.env("REMOTE_USER", client);
        job
    };
    let running = job("old").start();
    running.await_in();
    sandbox.configure(&format!("{}{}{}", fixed(8), class("new"), class("old")));
    let mut second = job("old").start();
    until("it waits", || {
        assert!(!second.is_in(), "the class has a fresh cap");
        sandbox.count("hosting", "queued") == 1
    });
    job("new").finish().ok();
    drop(running);
    second.finish().ok();
}
