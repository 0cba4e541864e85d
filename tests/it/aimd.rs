//! Gitaly's three scenarios, line by line, with real clones.

use crate::support::*;

const POOL: &str = "pack-objects";
const STATIC: &str =
    "[pack_objects_limiting]\nmax_concurrency = 2\nmax_queue_length = 1\nmax_queue_wait = \"600s\"\n";
const ADAPTIVE: &str = "[pack_objects_limiting]\nmax_queue_length = 1\nmax_queue_wait = \"600s\"\nadaptive=true\nmin_limit = 1\ninitial_limit = 1\nmax_limit = 4\n";

struct Scenario {
    sandbox: Sandbox,
    machine: Machine,
    clones: Vec<Process>,
}

impl Scenario {
    /// Each round lasts long enough to be seen and to set up the next.
    fn new(block: &str) -> Self {
        let machine = Machine::new();
        let config = format!("{}log = '$HOME/log'\n{}{block}interval = '2s'", machine.config(), fixed(100));
        Self { sandbox: Sandbox::new(&config).with_repo().with_gate(), machine, clones: Vec::new() }
    }

    /// Starts a clone, and waits until it runs or queues. Clones are named by their number.
    fn pull(&mut self) {
        let seated = || self.sandbox.count(POOL, "running") + self.sandbox.count(POOL, "queued");
        let before = seated();
        let clone = self.sandbox.gated_clone(&self.clones.len().to_string());
        until("the clone has a seat", || seated() > before);
        self.clones.push(clone);
    }

    fn finish(&mut self, number: usize) {
        self.sandbox.open_gate(&number.to_string());
        self.clones[number].wait().ok();
    }

    fn runs(&self, number: usize) -> bool {
        self.sandbox.at_gate(&number.to_string())
    }

    /// The limit after each change.
    fn history(&self) -> Vec<u64> {
        let samples = self.sandbox.logged("sample").into_iter().filter(|line| line["pool"] == POOL);
        let mut limits: Vec<u64> =
            [1].into_iter().chain(samples.map(|line| line["limit"].as_u64().unwrap())).collect();
        limits.dedup();
        limits
    }

    fn overload(&self, on: bool) {
        self.machine.memory(65536, if on { 1000 } else { 65536 });
    }

    /// Keeps a clone waiting while the limit climbs to 4, which must let one more in each round.
    fn climb(&mut self) {
        for number in 0..4 {
            self.pull();
            self.sandbox.await_gate(&number.to_string());
            assert!(self.sandbox.count(POOL, "limit") > number);
        }
        until("it has risen by one each round", || self.history() == [1, 2, 3, 4]);
        let samples = self.sandbox.logged("sample").into_iter().filter(|line| line["pool"] == POOL);
        assert!(samples.into_iter().all(|line| line["running"].as_u64() <= line["limit"].as_u64()));
    }
}

#[test]
fn with_adaptive_off_the_limit_is_max_concurrency() {
    let mut scenario = Scenario::new(STATIC);
    (0..3).for_each(|_| scenario.pull());
    scenario.sandbox.clone_to("fourth").finish().was_refused();
    until("two rounds have passed", || {
        scenario.sandbox.logged("sample").iter().filter(|line| line["pool"] == POOL).count() >= 2
    });
    assert!(scenario.runs(0) && scenario.runs(1) && !scenario.runs(2));
    (0..3).for_each(|number| scenario.finish(number));
}

#[test]
fn the_limit_climbs_one_a_round_to_its_maximum_and_a_full_queue_rejects() {
    let mut scenario = Scenario::new(ADAPTIVE);
    scenario.climb();
    scenario.pull();
    let rejected = scenario.sandbox.clone_to("rejected").finish();
    rejected.was_refused();
    has(&rejected.err, "the queue is full");
    let rounds = scenario.sandbox.logged("sample").len();
    until("another round has passed", || scenario.sandbox.logged("sample").len() >= rounds + 3);
    assert!(scenario.history() == [1, 2, 3, 4] && !scenario.runs(4));
    (0..5).for_each(|number| scenario.finish(number));
}

#[test]
fn a_backoff_event_halves_the_limit_and_running_work_goes_on() {
    let mut scenario = Scenario::new(ADAPTIVE);
    scenario.climb();
    scenario.pull();
    scenario.overload(true);
    until("consecutive events have brought the minimum", || scenario.history() == [1, 2, 3, 4, 2, 1]);
    let pool = scenario.sandbox.pool(POOL);
    assert_eq!(
        (&pool["reason"], &pool["running"], &pool["queued"]),
        (&"backoff: memory 98% full".into(), &4.into(), &1.into())
    );

    for leftover in 0..4 {
        assert!(!scenario.runs(4));
        scenario.finish(leftover);
    }
    scenario.sandbox.await_gate("4");
    until("a third event leaves the minimum alone", || {
        scenario.sandbox.pool(POOL)["backoffs"]["memory"].as_u64() >= Some(3)
    });

    scenario.pull();
    scenario.overload(false);
    scenario.sandbox.await_gate("5");
    until("the calm round is logged", || scenario.history().len() > 6);
    assert_eq!(scenario.history()[..7], [1, 2, 3, 4, 2, 1, 2]);
    (4..6).for_each(|number| scenario.finish(number));
}

#[test]
fn rounds_that_pass_while_no_process_is_alive_count() {
    let machine = Machine::new();
    let sandbox = Sandbox::new(&format!(
        "{}[hosting]\nstrategy = 'aimd'\ninterval = '50ms'\naimd.limit.max = 9",
        machine.config()
    ));
    sandbox.throttle(&["run", "--", "true"]).ok();
    let left = std::time::Instant::now();
    until("six rounds have passed", || left.elapsed().as_millis() > 300);
    assert_eq!(sandbox.count("hosting", "limit"), 9);
}
