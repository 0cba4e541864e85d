//! Who goes next: clients, repositories, floods, and small fetches.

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

fn with_fetchers(config: &str, count: usize) -> Sandbox {
    let sandbox = Sandbox::new(&format!("fetch_ticket = 'pack'\n{config}")).with_repo();
    let behind = format!(
        "for n in $(seq {count}); do git clone -q file://$HOME/repo.git f$n; done
        cd work; git commit -q --allow-empty -m new; git push -q ../repo.git main"
    );
    sandbox.sh(&behind).ok();
    sandbox.with_gate()
}

#[test]
fn incremental_fetches_pass_a_clone_but_not_for_ever() {
    let sandbox = with_fetchers(&fixed(1), 10);
    let mut holder = sandbox.hold("hosting");
    sandbox.open_gate("clone");
    let mut clients = vec![sandbox.enqueue(sandbox.clone_to("clone").env("GATE", "clone"))];
    clients.extend(
        (1..=10).map(|number| sandbox.enqueue(&mut sandbox.shimmed(&format!("git -C f{number} fetch -q")))),
    );
    holder.finish();
    clients.iter_mut().for_each(|client| _ = client.wait().ok());
    let passed_by = read(sandbox.path("built")).lines().position(|name| name == "clone").unwrap();
    assert!((1..=8).contains(&passed_by), "{passed_by}");
}

#[test]
fn under_adaptive_a_small_fetch_borrows_a_ticket_but_never_past_the_maximum() {
    let machine = Machine::new();
    machine.cpu(100);
    let sandbox = with_fetchers(&format!("{}hosting.adaptive.limit.max = 3", machine.config()), 2);
    let _busy =
        [sandbox.hold("hosting"), sandbox.hold("hosting"), sandbox.enqueue(&mut sandbox.clone_to("clone"))];
    let _first = sandbox.shimmed("git -C f1 fetch -q").env("GATE", "small").start();
    sandbox.await_gate("small");
    let mut second = sandbox.enqueue(&mut sandbox.shimmed("git -C f2 fetch -q"));
    assert_eq!(["limit", "running", "lent"].map(|field| sandbox.count("hosting", field)), [3, 3, 1]);
    sandbox.open_gate("small");
    second.wait().ok();
    assert_eq!(sandbox.count("hosting", "queued"), 1);
}
