//! `metrics`: the snapshot as Prometheus text. No label value comes from a client.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cache::Store;
use crate::config::Mode;
use crate::control::budgets::BudgetView;
use crate::control::snapshot::{Observer, PoolView, Snapshot, Work};
use crate::enable::{Evidence, survey};
use crate::history::Total;
use crate::host::servers::config_text;
use crate::host::{process, programs};
use crate::log::ledger::Ledger;
use crate::policy::table::WAIT_BUCKETS;
use crate::setup::Setup;
use crate::sys::clock::unix_ms;
use crate::sys::trust::Place;

/// Where node_exporter is told to look for files, and where the distributions have it look.
const TEXTFILE_OPTION: &str = "--collector.textfile.directory=";
const TEXTFILE_FOLDERS: [&str; 2] = ["/var/lib/prometheus/node-exporter", "/var/lib/node_exporter/**"];

type Pools = BTreeMap<&'static str, PoolView>;

#[derive(clap::Args)]
pub struct Arguments {
    /// Replace this file in one step, for node_exporter's textfile collector
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, setup: Setup, out: &mut impl Write) -> Result<()> {
    let mut observer = Observer::new(setup.clone(), false);
    observer.records_ended = true;
    let snapshot = observer.snapshot();
    let unthrottled = match &snapshot {
        Ok(snapshot) => snapshot.unthrottled,
        Err(_) => Ledger::of(&setup.state_dir).let_through(),
    };
    // An unusable pool is when these first ones matter most, so they go out before the error does.
    let mut metrics = Exposition::default();
    metrics.single("pool_usable", "0 if the pools cannot be read.", Some(u8::from(snapshot.is_ok())));
    metrics.single(
        "table_locked_seconds_total",
        "How long the lock that all requests share has been held.",
        snapshot.as_ref().ok().map(|snapshot| snapshot.locked_seconds),
    );
    metrics.single(
        "unthrottled_total",
        "Times that on_error let work run without a ticket.",
        Some(unthrottled),
    );
    metrics.single(
        "timestamp_seconds",
        "When these metrics were taken, in Unix time.",
        Some(unix_ms() / 1000),
    );
    if let Ok(snapshot) = &snapshot {
        render(snapshot, &mut metrics);
        render_protection(&setup, &mut metrics);
        let store = Store::open_existing(&setup.config.general.cache).ok().flatten();
        let usage = store.and_then(|store| store.usage().ok());
        metrics.single("cache_seeds", "Seeds in this account's cache.", usage.map(|usage| usage.seeds));
        metrics.single("cache_seed_bytes", "What they take on disk.", usage.map(|usage| usage.seed_bytes));
    }
    match &arguments.output {
        Some(path) => {
            replace(path, &metrics.text).with_context(|| format!("cannot write {}", path.display()))?
        }
        None => out.write_all(metrics.text.as_bytes())?,
    }
    snapshot.map(drop)
}

fn render_protection(setup: &Setup, metrics: &mut Exposition) {
    let evidence = Evidence::gather(setup);
    let is_enforcing = setup.config.general.mode == Mode::Enforce;
    // The servers here do not use a pool that only this command was told of.
    let verdicts = setup.places.state_dir.is_none().then(|| survey::verdicts(setup, &evidence));
    let servers = verdicts.into_iter().flatten().map(|(software, is_protected)| {
        (format!("server=\"{}\"", software.name()), u8::from(is_protected && is_enforcing))
    });
    metrics.series("protected", "1 if the server was protected when it was last tried.", servers);
    let gaps = evidence.count_gaps(survey::servers);
    metrics.single(
        "ways_round",
        "Accounts for which a fetch has gone round the shims in the last day.",
        Some(gaps),
    );
}

/// Removes the files that we have written for node_exporter, which would go on serving their figures. Returns them.
pub fn remove_files() -> Vec<PathBuf> {
    let named = programs::named(&["node_exporter", "prometheus-node"]).into_iter().flat_map(|pid| {
        let words = process::command(pid).join("=");
        let folder = words.split_once(TEXTFILE_OPTION).and_then(|(_, rest)| rest.split('=').next());
        folder.map(str::to_owned)
    });
    let patterns = named.chain(TEXTFILE_FOLDERS.map(String::from)).map(|folder| format!("{folder}/*.prom"));
    let files = patterns.filter_map(|pattern| glob::glob(&pattern).ok()).flatten().flatten();
    let is_ours =
        |file: &PathBuf| config_text(file).is_ok_and(|text| text.starts_with("# HELP git_throttle_"));
    files.filter(|file| is_ours(file) && Place::of(file).and_then(|place| place.remove()).is_ok()).collect()
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    Place::of(path)?.replace(text.as_bytes(), |file, _| file.set_permissions(Permissions::from_mode(0o644)))
}

#[derive(Default)]
struct Exposition {
    text: String,
}

impl Exposition {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        self.text += &format!("# HELP git_throttle_{name} {help}\n# TYPE git_throttle_{name} {kind}\n");
    }

    fn line(&mut self, name: &str, labels: &str, value: impl Display) {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        self.text += &format!("git_throttle_{name}{labels} {value}\n");
    }

    /// A counter if its name ends in `_total`, else a gauge.
    fn series<V: Display>(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (String, V)>) {
        self.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        for (labels, value) in values {
            self.line(name, &labels, value);
        }
    }

    fn single(&mut self, name: &str, help: &str, value: Option<impl Display>) {
        self.series(name, help, value.map(|value| (String::new(), value)));
    }

    fn by_pool<V: Display>(&mut self, pools: &Pools, name: &str, help: &str, value: impl Fn(&PoolView) -> V) {
        self.series(name, help, pools.iter().map(|(pool, view)| (format!("pool=\"{pool}\""), value(view))));
    }

    fn by_pool_and(
        &mut self,
        pools: &Pools,
        label: &str,
        name: &str,
        help: &str,
        values: impl Fn(&PoolView) -> Vec<(&'static str, u64)>,
    ) {
        let lines = pools.iter().flat_map(|(pool, view)| {
            values(view)
                .into_iter()
                .map(move |(kind, count)| (format!("pool=\"{pool}\",{label}=\"{kind}\""), count))
        });
        self.series(name, help, lines);
    }

    fn by_class(&mut self, snapshot: &Snapshot, name: &str, help: &str, work: fn(&PoolView) -> &Vec<Work>) {
        let lines = snapshot.pools.iter().flat_map(|(pool, view)| {
            snapshot.classes.iter().map(move |class| {
                let count = work(view).iter().filter(|work| work.class == *class).count();
                (format!("pool=\"{pool}\",class=\"{class}\""), count)
            })
        });
        self.series(name, help, lines);
    }

    fn by_class_and_kind(
        &mut self,
        snapshot: &Snapshot,
        name: &str,
        help: &str,
        value: fn(&Total) -> Option<f64>,
    ) {
        let labels = |total: &Total| format!("class={:?},kind=\"{}\"", total.class, <&str>::from(total.kind));
        self.series(
            name,
            help,
            snapshot.totals.0.iter().filter_map(|total| Some((labels(total), value(total)?))),
        );
    }

    fn budgets(&mut self, budgets: &[BudgetView]) {
        let shares = budgets.iter().flat_map(|budget| {
            budget.rates.keys().map(move |resource| {
                let least =
                    budget.balances.iter().map(|balance| balance.shares[resource]).fold(1.0, f64::min);
                (format!("class=\"{}\",resource=\"{resource}\"", budget.class), least.max(0.0))
            })
        });
        self.series(
            "budget_left_ratio",
            "The share that is left in the emptiest balance of a class.",
            shares,
        );
        let used_up = budgets.iter().map(|budget| (format!("class=\"{}\"", budget.class), budget.used_up));
        self.series("budgets_used_up", "Balances of a class that have nothing left.", used_up);
    }

    fn waits(&mut self, pools: &Pools) {
        self.family("wait_seconds", "histogram", "How long admitted operations waited.");
        for (pool, view) in pools {
            let ends = WAIT_BUCKETS.iter().map(f64::to_string).chain(["+Inf".into()]);
            for (end, count) in ends.zip(view.wait_histogram.iter().chain([&view.admitted])) {
                self.line("wait_seconds_bucket", &format!("pool=\"{pool}\",le=\"{end}\""), count);
            }
            self.line("wait_seconds_sum", &format!("pool=\"{pool}\""), view.wait_seconds);
            self.line("wait_seconds_count", &format!("pool=\"{pool}\""), view.admitted);
        }
    }
}

fn render(snapshot: &Snapshot, metrics: &mut Exposition) {
    let pools = &snapshot.pools;
    metrics.by_pool(pools, "limit", "Tickets in the pool; 0 is no limit.", |pool| pool.limit);
    metrics.by_pool(pools, "running", "Operations that count against the limit.", |pool| pool.running);
    metrics.by_pool(pools, "stalled", "Holders set aside for being idle.", |pool| pool.stalled);
    metrics.by_pool(pools, "queued", "Operations that wait for a ticket.", |pool| pool.queued);
    metrics.by_pool(pools, "longest_wait_seconds", "How long the oldest waiter has waited.", |pool| {
        pool.waiters.iter().map(|work| work.seconds).fold(0.0, f64::max)
    });
    metrics.by_pool(pools, "admitted_total", "Operations that got a ticket.", |pool| pool.admitted);
    metrics.by_pool(pools, "departed_total", "Waiters that left by themselves.", |pool| pool.departed);
    metrics.by_pool(pools, "killed_total", "Holders ended by stall.kill_after.", |pool| pool.killed);
    metrics.by_pool_and(pools, "strategy", "strategy_info", "The strategy in force.", |pool| {
        vec![(pool.strategy, 1)]
    });
    metrics.by_pool_and(
        pools,
        "reason",
        "refused_total",
        "Operations refused, for load or by a block or a budget.",
        |pool| pool.refused_by_reason.clone().into_iter().collect(),
    );
    metrics.by_pool_and(
        pools,
        "signal",
        "backoff_events_total",
        "Signs of overload that aimd acted on.",
        |pool| pool.backoffs.clone().into_iter().collect(),
    );
    metrics.by_pool(pools, "cancelled_total", "Operations ended by cancel.", |pool| {
        pool.interventions.cancelled
    });
    metrics
        .by_pool(pools, "blocked_total", "Operations refused by a block.", |pool| pool.interventions.blocked);
    metrics.by_pool(pools, "over_budget_total", "Operations refused by a budget.", |pool| {
        pool.interventions.over_budget
    });
    metrics.budgets(&snapshot.budgets);
    metrics.by_pool_and(
        pools,
        "decision",
        "observed_total",
        "What mode = observe kept from happening.",
        |pool| vec![("wait", pool.interventions.would_wait), ("refuse", pool.interventions.would_refuse)],
    );
    metrics.by_class(snapshot, "class_running", "Holders of each class.", |pool| &pool.holders);
    metrics.by_class(snapshot, "class_queued", "Waiters of each class.", |pool| &pool.waiters);
    metrics.series("mode_info", "The mode in force.", [(format!("mode=\"{}\"", snapshot.mode), 1)]);
    metrics.single("blocks", "Blocks in force.", Some(snapshot.blocks.len()));
    metrics.by_class_and_kind(snapshot, "operations_total", "Finished operations.", |total| {
        Some(total.operations as f64)
    });
    metrics.by_class_and_kind(
        snapshot,
        "cpu_seconds_total",
        "Their CPU time, as far as it is known.",
        |total| total.cpu_seconds,
    );
    metrics.by_class_and_kind(snapshot, "sent_bytes_total", "The packs sent to them.", |total| {
        Some(total.bytes? as f64)
    });
    metrics.waits(pools);
    let cache = snapshot.cache;
    let lookups = [("hit", cache.hits), ("miss", cache.misses), ("bypass", cache.bypasses)];
    let lookups = lookups.map(|(result, count)| (format!("result=\"{result}\""), count));
    metrics.series("cache_lookups_total", "Packs asked of the cache.", lookups);
    metrics.single(
        "cache_generated_bytes_total",
        "Bytes of packs built through the cache.",
        Some(cache.bytes_built),
    );
    metrics.single(
        "cache_served_bytes_total",
        "Bytes sent through the cache.",
        Some(cache.bytes_built + cache.bytes_saved),
    );
    metrics.single("cache_seeds_made_total", "Seeds that packs have left.", Some(snapshot.seeds.made));
    metrics.single("cache_seeded_total", "Packs built from a seed.", Some(snapshot.seeds.used));
    metrics.single("paused", "1 during a pause.", Some(u8::from(snapshot.paused.is_some())));
    metrics.single("config_faults", "Faults in the config file.", Some(snapshot.config_faults));
    metrics.single("cpu_ratio", "CPU use in the last sample.", snapshot.machine.cpu);
    metrics.single(
        "memory_ratio",
        "Memory that could not be reclaimed in the last sample.",
        snapshot.machine.memory,
    );
}
