//! Who goes next: clients, repositories and floods.

use crate::support::*;

fn from(sandbox: &Sandbox, client: &str) -> std::process::Command {
    let mut job = sandbox.job("hosting");
    job.env("REMOTE_USER", client);
    job
}

#[test]
fn a_newcomer_is_next_or_next_but_one_and_each_client_keeps_its_order() {
    let sandbox = Sandbox::new(&format!("log = '$HOME/log'\n{}", fixed(1)));
    let mut holder = sandbox.hold("hosting");
    let enqueue = |client: &str, name: &str| {
        sandbox.enqueue(
            sandbox
                .throttle(&["run", "--", "sh", "-c", &format!("echo {name} >> order")])
                .env("REMOTE_USER", client),
        )
    };
    let mut jobs: Vec<Process> = (0..20).map(|number| enqueue("a", &number.to_string())).collect();
    jobs.push(enqueue("b", "b"));
    holder.finish();
    jobs.iter_mut().for_each(|job| _ = job.wait().ok());
    let mut expected: Vec<String> = (0..20).map(|number| number.to_string()).collect();
    expected.insert(1, "b".into());
    assert_eq!(read(sandbox.path("order")).lines().collect::<Vec<_>>(), expected);
}

#[test]
fn a_hot_repository_holds_up_no_other() {
    let sandbox = Sandbox::new(&format!("{}hosting.per_repo.max = 1\nhosting.queue.max = 2", fixed(3)))
        .with_repo()
        .with_gate();
    let _first = sandbox.gated_clone("first");
    sandbox.await_gate("first");
    let _flood =
        ["repo", "repo.git/"].map(|spelling| sandbox.enqueue(sandbox.shim("git-upload-pack").arg(spelling)));
    sandbox.shimmed("git clone -q file://$HOME/work other").ok();
    assert_eq!(sandbox.pool("hosting")["waiters"][1]["waiting_for"], "per_repo.max");
}

#[test]
fn a_client_at_its_cap_blocks_nobody_else() {
    let sandbox = Sandbox::new(&format!("{}hosting.per_client.max = 1", fixed(3)));
    let mut first = from(&sandbox, "a").start();
    first.await_in();
    let second = sandbox.enqueue(&mut from(&sandbox, "a"));
    from(&sandbox, "b").ok();
    assert!(!second.is_in());
    first.finish();
    second.await_in();
}

#[test]
fn a_flood_gets_only_the_flooder_refused() {
    let sandbox = Sandbox::new(&format!("{}hosting.queue.max = 3", fixed(1)));
    let mut holder = sandbox.hold("hosting");
    let mut flood = [0; 3].map(|_| sandbox.enqueue(&mut from(&sandbox, "a")));
    let other = from(&sandbox, "b").start();
    flood[2].wait().was_refused();
    from(&sandbox, "a").finish().was_refused();
    holder.finish();
    flood[0].finish().ok();
    other.await_in();
}

#[test]
fn many_addresses_on_one_repository_crowd_out_no_other_in_the_order_or_in_a_full_queue() {
    let sandbox = Sandbox::new(&format!("{}hosting.queue.max = 12", fixed(1))).with_repo();
    let mut holder = sandbox.hold("hosting");
    let mut crawlers: Vec<Process> = (0..12)
        .map(|n| {
            sandbox.enqueue(
                sandbox.shim("git-upload-pack").arg("repo.git").env("REMOTE_ADDR", format!("192.0.2.{n}")),
            )
        })
        .collect();
    let mut other =
        sandbox.shimmed("git clone -q file://$HOME/work other").env("REMOTE_USER", "alice").start();
    has(&crawlers[11].wait().out, "the queue is full");
    assert_eq!(sandbox.pool("hosting")["waiters"][1]["client"], "alice");
    holder.finish();
    // A crawler that hung up in the queue would leave its turn to the next one.
    until("the first crawler is served", || !crawlers[0].out().is_empty());
    crawlers[0].finish();
    other.wait().ok();
}
