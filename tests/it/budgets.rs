//! Budgets, and the classes of clients that have no name.

use std::process::Command;

use serde_json::Value;

use crate::history::records;
use crate::support::*;

fn budgeted(more: &str, budget: &str) -> Sandbox {
    Sandbox::new(&format!("{more}\n[[class]]\nname = 'all'\n{budget}")).with_big_repo()
}

fn clone_as(sandbox: &Sandbox, client: &str) -> Command {
    let mut clone = sandbox.shimmed("exec git clone -q --bare file://$HOME/repo.git $(mktemp -d -p .)");
    clone.env("REMOTE_USER", client);
    clone
}

#[track_caller]
fn is_over(finished: Finished, what: &str) -> String {
    assert_ne!(finished.code, 0, "{finished:#?}");
    let line = format!("over the budget for {what}; retry in ");
    has(&finished.err, &line);
    finished.err.split_once(&line).unwrap().1.lines().next().unwrap().trim().to_owned()
}

fn balance(sandbox: &Sandbox) -> Value {
    sandbox.json("status")["budgets"][0]["balances"][0].take()
}

#[test]
fn a_client_over_its_clones_is_told_how_long_to_wait_and_can_still_fetch_and_push() {
    for more in [String::new(), fixed(2), "fetch_ticket = 'connection'".into(), crate::cache::config("")] {
        let sandbox = budgeted(&more, "budget.clones = '2/h'");
        sandbox.clone_to("kept").env("REMOTE_USER", "alice").ok();
        clone_as(&sandbox, "alice").ok();
        let wait = is_over(clone_as(&sandbox, "alice").finish(), "clones");
        let wait = humantime::parse_duration(&wait).unwrap().as_secs();
        assert!((1700..=1801).contains(&wait), "{wait}");
        clone_as(&sandbox, "bob").ok();
        let script =
            "git -C work commit -q --allow-empty -m new; git -C work push -q file://$HOME/repo.git main
            git -C kept fetch -q";
        sandbox.shimmed(script).env("REMOTE_USER", "alice").ok();
        assert_eq!(records(&sandbox).iter().filter(|record| record["end"] == "over_budget").count(), 1);
    }
}

#[test]
fn a_client_that_waits_as_long_as_it_was_told_is_served() {
    let sandbox = budgeted("", "budget.bytes = '1MB/s'");
    clone_as(&sandbox, "alice").ok();
    let mut refused = clone_as(&sandbox, "alice").finish();
    while refused.code == 0 {
        refused = clone_as(&sandbox, "alice").finish();
    }
    // The time is what is under test.
    std::thread::sleep(humantime::parse_duration(&is_over(refused, "downloads")).unwrap());
    clone_as(&sandbox, "alice").ok();
}

#[test]
fn many_clones_at_once_cannot_overspend_a_count() {
    for (per, more) in [("client", String::new()), ("class", crate::cache::config(""))] {
        let sandbox = budgeted(&more, &format!("budget.clones = '3/d'\nbudget.per = '{per}'"));
        let name = |number: u32| if per == "class" { format!("ci-{number}") } else { "ci".into() };
        let mut clones: Vec<Process> =
            (0..12).map(|number| clone_as(&sandbox, &name(number)).start()).collect();
        assert_eq!(clones.iter_mut().filter_map(|clone| (clone.wait().code == 0).then_some(())).count(), 3);
    }
}

#[test]
fn running_work_finishes_over_its_budget_and_the_next_is_refused() {
    let sandbox = budgeted("", "budget.cpu = '50ms/d'");
    let hook = sandbox.script("hook", &format!("{BURN}; exec \"$@\""));
    sandbox.sh(&format!("git config --global uploadpack.packObjectsHook {}", hook.display())).ok();
    clone_as(&sandbox, "alice").ok();
    let used = records(&sandbox)[0]["cpu"].as_f64().unwrap();
    let left = balance(&sandbox)["left"]["cpu"].as_f64().unwrap();
    assert!(used > 0.05 && (left - (0.05 - used)).abs() < 0.01, "{used} {left}");
    is_over(clone_as(&sandbox, "alice").finish(), "server time");
}

#[test]
fn a_budget_is_charged_with_no_history_and_for_commands() {
    let sandbox = budgeted("history.enabled = false", "budget.bytes = '1MB/d'\nbudget.cpu = '50ms/d'");
    clone_as(&sandbox, "alice").ok();
    until("it is charged", || balance(&sandbox)["left"]["bytes"].as_f64() < Some(-1e6));
    let burn = || sandbox.throttle(&["run", "--", "sh", "-c", BURN]).env("REMOTE_USER", "bob").finish();
    until("its commands are refused", || burn().code != 0);
    is_over(burn(), "server time");
}

#[test]
fn polls_are_charged_to_a_budget_of_cpu_time() {
    let sandbox = budgeted("", "budget.cpu = '100ms/d'");
    sandbox.sh("cd repo.git; seq -f \"$(git rev-parse main) refs/tags/t%06g\" 20000 >> packed-refs; sed -i 1d packed-refs").ok();
    let poll = || sandbox.shimmed("git ls-remote file://$HOME/repo.git >/dev/null").finish();
    until("its polls are refused", || poll().code != 0);
    is_over(poll(), "server time");
}

#[test]
fn a_clone_that_is_refused_for_load_costs_nothing() {
    let config = format!("fetch_ticket = 'pack'\n{}hosting.timeout = 0", fixed(1));
    let sandbox = budgeted(&config, "client = 'alice'\nbudget.clones = '1/d'");
    let mut holder = sandbox.hold("hosting");
    clone_as(&sandbox, "alice").finish().was_refused();
    holder.finish();
    clone_as(&sandbox, "alice").ok();
}

#[test]
fn observe_mode_shows_what_a_budget_would_have_refused() {
    let sandbox = budgeted("mode = 'observe'", "budget.clones = '1/d'");
    for _ in 0..3 {
        clone_as(&sandbox, "alice").ok();
    }
    assert_eq!(records(&sandbox).iter().filter(|record| record["would"] == "refuse").count(), 2);
    has(&sandbox.throttle(&["report"]).ok(), "refused 2");
    has(&sandbox.throttle(&["status"]).ok(), "USED UP");
}

#[test]
fn status_top_and_the_metrics_show_what_is_left() {
    needs!("tmux");
    let sandbox = budgeted("", "budget.clones = '4/d'");
    has(&sandbox.throttle(&["status"]).ok(), "budget of all, each client: left clones 4 of 4/d");
    clone_as(&sandbox, "al\x1b[2Jice").ok();
    let line = "budget of all, al\\u{1b}[2Jice: left clones 3 of 4/d";
    has(&sandbox.throttle(&["status"]).ok(), line);
    has(&sandbox.throttle(&["metrics"]).ok(), "budget_left_ratio{class=\"all\",resource=\"clones\"} 0.75");
    let terminal = Terminal::new(&sandbox);
    terminal.enter("$THROTTLE top");
    terminal.shows(line);
}

#[test]
fn anonymous_matches_those_with_only_an_address_or_nothing() {
    let sandbox =
        Sandbox::new("log = '$HOME/log'\n[[class]]\nname = 'strangers'\nanonymous = true").with_repo();
    for (variables, class) in [
        ("", "strangers"),
        ("REMOTE_ADDR=192.0.2.1", "strangers"),
        ("SSH_CONNECTION='2001:db8::1 1 ::1 22'", "strangers"),
        ("REMOTE_ADDR=192.0.2.1 REMOTE_USER=alice", "default"),
        ("REMOTE_USER=192.0.2.1", "default"),
    ] {
        sandbox.sh(&format!("{variables} shims/git-upload-pack --advertise-refs repo.git")).ok();
        assert_eq!(sandbox.logged("decision").pop().unwrap()["class"], class, "{variables}");
    }
}

#[test]
fn gitalys_limits_for_strangers_hold_for_each_address_and_for_all_together() {
    let config = "[pack_objects_limiting]\nmax_concurrency = 10
        [pack_objects_limiting.unauthenticated]\nmax_concurrency = 1
        [pack_objects_limiting.unauthenticated.global]\nmax_concurrency = 2";
    let sandbox = Sandbox::new(config).with_repo().with_gate();
    let clone = |name: &str, variable: &str, value: &str| {
        sandbox.clone_to(name).env("GATE", name).env(variable, value).start()
    };
    let reasons = || {
        let status = sandbox.json("status");
        let pools = status["pools"].as_object().unwrap().values();
        let waiters = pools.flat_map(|pool| pool["waiters"].as_array().unwrap());
        waiters.map(|waiter| waiter["waiting_for"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let _first = clone("a", "REMOTE_ADDR", "192.0.2.1");
    sandbox.await_gate("a");
    let _again = clone("b", "REMOTE_ADDR", "192.0.2.1");
    until("the same address waits", || reasons() == ["per_client.max"]);
    let _second = clone("c", "REMOTE_ADDR", "192.0.2.2");
    sandbox.await_gate("c");
    let _third = clone("d", "REMOTE_ADDR", "192.0.2.3");
    until("a third address waits", || reasons().contains(&"class.max".into()));
    let _named = clone("e", "REMOTE_USER", "alice");
    sandbox.await_gate("e");
}

#[test]
fn each_of_gitalys_other_keys_has_its_equivalent_named() {
    let sandbox = Sandbox::new("");
    for (text, advice) in [
        ("[pack_objects_limiting]\nkey = 'repository'", "per_repo.max"),
        ("[pack_objects_cache]\nbackpressure = true", "max_readers"),
        ("[pack_objects_limiting.unauthenticated]\nmax_queue_length = 5", "anonymous = true"),
        ("[adaptive_limiting]\nmemory_threshold = 0.9", "memory under [backoff]"),
    ] {
        sandbox.configure(text);
        let said = sandbox.throttle(&["config"]).finish();
        assert_eq!(said.code, 0, "{said:#?}");
        has(&said.err.split_whitespace().collect::<Vec<_>>().join(" "), advice);
        lacks(&said.err, "did you mean");
    }
}

#[test]
fn doctor_says_what_bitbuckets_old_key_costs() {
    let sandbox = Sandbox::new("");
    write(sandbox.path("old.properties"), "throttle.resource.scm-hosting=1.5*${scaling.concurrency}\n");
    let doctor = sandbox.throttle(&["--config", "old.properties", "doctor", "--json"]).finish();
    has(&doctor.out, "pushes and small fetches wait behind clones");
}

#[test]
fn a_bad_budget_is_named_with_its_line_and_a_suggestion_and_stops_nothing() {
    let sandbox = Sandbox::new("").with_repo();
    for (rule, cause, suggestion) in [
        ("budget.cpu = '10m'", "expected an amount for each period", "10m/h"),
        ("budget.clones = '5/week'", "the period must be s, m, h or d", "60/h"),
        ("budget.clones = '0/h'", "would refuse for ever", "git-throttle block"),
        ("budget.clones = '1.5/h'", "a whole number", "60/h"),
        ("budget.bytes = 'much/d'", "size", "5GiB/d"),
        ("budget.clone = '5/h'", "unknown key", "budget.clones"),
        ("budget.per = 'class'", "there is no budget", "add budget.cpu"),
        ("anonymous = 'perhaps'", "anonymous", "true"),
    ] {
        sandbox.configure(&format!("[[class]]\nname = 'a'\n{rule}"));
        let said = sandbox.throttle(&["config"]).finish();
        assert_eq!(said.code, 2, "{rule}");
        for part in ["config.toml:3: ", cause, suggestion] {
            has(&said.err, part);
        }
        assert_eq!(clone_as(&sandbox, "alice").finish().code, 0);
    }
}

#[test]
fn a_damaged_file_of_balances_stops_no_clone() {
    let sandbox = budgeted("", "budget.clones = '9/h'\nbudget.cpu = '1h/h'");
    clone_as(&sandbox, "alice").ok();
    for damage in ["head -c 4000000 /dev/urandom >", "truncate -s 100", "rm state/budgets.v1; mkdir"] {
        sandbox.sh(&format!("{damage} state/budgets.v1")).ok();
        clone_as(&sandbox, "alice").ok();
        sandbox.throttle(&["status"]).ok();
    }
}

#[test]
fn a_very_long_name_does_not_escape_its_budget() {
    let sandbox = budgeted("", "budget.bytes = '1MB/d'");
    let name = "long".repeat(100);
    clone_as(&sandbox, &name).ok();
    is_over(clone_as(&sandbox, &name).finish(), "downloads");
}

#[test]
fn a_budget_can_be_written_as_a_table_of_its_own() {
    let sandbox = budgeted("", "[class.budget]\nclones = '1/d'\n[hosting]\ntimeout = 7");
    has(&sandbox.throttle(&["config"]).ok(), "hosting.timeout = 7");
    clone_as(&sandbox, "alice").ok();
    is_over(clone_as(&sandbox, "alice").finish(), "clones");
}

#[test]
fn no_user_agent_gets_a_client_out_of_its_budget_or_of_gitalys_limits() {
    let sandbox = Sandbox::new("");
    let budget = "[[class]]\nname = 'rest'\nbudget.clones = '10/h'";
    for (terms, later, is_a_loophole) in [
        ("priority = 'low'", budget, true),
        ("budget.clones = '1/m'", budget, true),
        ("budget.cpu = '1s/h'", budget, true),
        ("budget.clones = '24/d'", budget, false),
        ("", "[pack_objects_limiting.unauthenticated]\nmax_concurrency = 1", true),
    ] {
        sandbox.configure(&format!("[[class]]\nname = 'bots'\nagent = 'Bot'\n{terms}\n{later}"));
        let said = sandbox.throttle(&["config"]).finish().err;
        assert_eq!(said.contains("gives more for a user agent alone"), is_a_loophole, "{terms}: {said}");
    }
}

#[test]
fn pages_archives_and_bundles_are_charged_what_they_use() {
    let sandbox =
        budgeted("throttle_commands = ['bundle']", "budget.cpu = '150ms/d'\nbudget.bytes = '1MiB/d'");
    sandbox.script("page", &format!("{BURN}; {BURN}"));
    let jobs = [
        ("$THROTTLE cgi -- $HOME/page", "server time"),
        ("git archive --remote=file://$HOME/repo.git main > tar", "downloads"),
        ("git --git-dir repo.git bundle create -q - main > bundle", "downloads"),
    ];
    for (number, (job, what)) in jobs.into_iter().enumerate() {
        let run = || sandbox.shimmed(job).env("REMOTE_USER", format!("crawler{number}")).finish();
        run().ok();
        let again = run();
        has(&(again.out + &again.err), &format!("over the budget for {what}"));
    }
}

#[test]
fn a_dumb_clone_is_a_clone_and_its_bytes_are_charged() {
    for (budget, what) in [("clones = '1/d'", "clones"), ("bytes = '1MiB/d'", "downloads")] {
        let sandbox = budgeted("", &format!("budget.{budget}"));
        let get = "REQUEST_METHOD=GET GIT_HTTP_EXPORT_ALL=1 GIT_PROJECT_ROOT=$HOME \
            PATH_INFO=/$(echo repo.git/objects/pack/*.pack) git http-backend | head -c 4000000 | tr -d '\\0' | cut -c 1-200 | sed -n 1p";
        lacks(&sandbox.shimmed(get).ok(), "Status");
        has(&sandbox.shimmed(get).ok(), &format!("over the budget for {what}"));
    }
}

#[test]
fn many_clones_at_once_overspend_bytes_by_only_a_few() {
    for more in ["", crate::by_use::CACHE] {
        let sandbox = budgeted(more, "budget.bytes = '3MiB/d'");
        let mut clones: Vec<Process> = (0..24).map(|_| clone_as(&sandbox, "crawler").start()).collect();
        let served = clones.iter_mut().map(Process::wait).filter(|ended| ended.code == 0).count();
        assert!((1..=5).contains(&served), "{served} were served");
    }
}

#[test]
fn a_partial_clone_that_uses_up_the_bytes_still_gets_its_files() {
    let sandbox = budgeted("", "budget.bytes = '100/d'");
    sandbox.sh("git config --global uploadpack.allowFilter true").ok();
    sandbox.shimmed("git clone -q --filter=blob:none file://$HOME/repo.git lazy; cmp lazy/big work/big").ok();
    is_over(sandbox.clone_to("more").finish(), "downloads");
}
