//! The pools' keys, their defaults, and the fallbacks from one strategy to another.

use std::time::Duration;

use strum::{EnumString, IntoStaticStr};

use super::document::{Document, Invalid};
use super::expression;
use super::general::{General, Mode};
use super::plan::{Basis, Machine, Plan, PoolPlan};
use super::reader::Reader;
use super::value::{self, Choice};
use crate::policy::limit::backoff::Thresholds;
use crate::policy::limit::{adaptive, aimd};
use crate::policy::pool::{PerPool, Pool};
use crate::policy::rules::{ByUse, Policy, Rules, Stall, Strategy, UNLIMITED};

const MAX_QUEUE: u32 = 16384;
const USUAL_STALL: Duration = Duration::from_secs(10);
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// Bitbucket's knobs for its own control law, which a pasted file may carry.
const WITHOUT_EFFECT: [&str; 3] =
    ["adaptive.growth.max", "adaptive.cpu.smoothing", "adaptive.mem.per.ticket"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
enum PoolKind {
    Adaptive,
    Aimd,
    Fixed,
}

impl Choice for PoolKind {}

pub fn plan(reader: &mut Reader, general: &General, machine: &Machine) -> Plan {
    reader.section = "";
    let cpus = reader.get("cpus", machine.cpus, |text| {
        let wrong = Invalid::new("expected more than 0 CPUs", "write a number such as 8, or cpu/2");
        Some(expression::evaluate(text, machine.cpus)?).filter(|&cpus| cpus > 0.0 && cpus <= 1e5).ok_or(wrong)
    });
    let bare_hosting = reader.given("hosting", |text| value::count(text, cpus));
    let bare_refs = reader.given("refs", |text| value::count(text, cpus));
    let thresholds = thresholds(reader);
    let mut planner = Planner { reader, machine, cpus, thresholds, usual_stall: None, by_use: None };
    let mut hosting = planner.pool("hosting.", bare_hosting, PoolKind::Adaptive, 1.5, Rules::TIMEOUT);
    let by_use = planner.by_use.take();
    let charging = general.charging(by_use.is_some());
    // If whole connections enter on `refs` tickets, silent connections must not use those up.
    planner.usual_stall = hosting.rules.stall.after.filter(|_| charging.connect == Pool::Refs);
    let mut refs = planner.pool("refs.", bare_refs, PoolKind::Fixed, 16.0, Duration::from_secs(60));
    planner.usual_stall = None;
    let mut pack_objects = planner.pack_objects();
    hosting.rules.http_workers = general.http_workers;
    pack_objects.rules.http_workers = general.http_workers;
    let mut cache = planner.cache(&hosting.rules);
    let refs_terms = planner.by_use.take();
    if let Some(terms) = by_use {
        let light = |rules: &Rules, level_room: u32| ByUse {
            level_room,
            unchecked_room: None,
            heavy_room: rules.strategy.range().1,
            ..terms
        };
        hosting.rules.by_use = by_use;
        refs.rules.by_use = Some(light(&refs.rules, planner.per_cpu(1.0)));
        cache.rules.by_use = Some(light(&cache.rules, UNLIMITED));
        refs.rules.memory_per_ticket = refs.rules.memory_per_ticket.or(hosting.rules.memory_per_ticket);
    } else {
        refs.rules.by_use = refs_terms;
    }
    let mut pools = PerPool::<Option<PoolPlan>>::default();
    pools[Pool::Refs] = Some(refs);
    pools[Pool::Cache] = general.cache.enabled.then_some(cache);
    pools[Pool::Hosting] = Some(hosting);
    pools[Pool::PackObjects] = general.pack_objects_limiting.then_some(pack_objects);
    let mut policy = Policy { is_enforcing: general.mode == Mode::Enforce, ..Policy::default() };
    if general.mode != Mode::Off {
        for pool in Pool::all() {
            policy.pools[pool] = pools[pool].as_ref().map(|plan: &PoolPlan| plan.rules.clone());
        }
    }
    Plan { pools, policy, charging, mode: general.mode, cpus, faults: std::mem::take(&mut reader.faults) }
}

/// The keys outside the classes.
pub fn every_key() -> Vec<String> {
    let document = Document::default();
    let mut reader = Reader::recording(&document);
    let general = General::read(&mut reader);
    plan(&mut reader, &general, &Machine { cpus: 1.0, memory: 0, search_engines: 0 });
    reader.settings.into_iter().flatten().map(|setting| setting.key).collect()
}

fn thresholds(reader: &mut Reader) -> Thresholds {
    reader.section = "backoff.";
    let oom_kill = reader.get("oom_kill", true, value::switch);
    let mut share = |key: &str, default: f64| reader.get(key, Some(default), value::optional(value::share));
    Thresholds {
        oom_kill,
        memory: share("memory", 0.9),
        cpu_throttled: share("cpu_throttled", 0.5),
        cpu_pressure: share("cpu_pressure", 0.6),
        memory_pressure: share("memory_pressure", 0.2),
        io_pressure: share("io_pressure", 0.6),
        cpu_saturated: share("cpu_saturated", 0.95),
    }
}

struct Planner<'a, 'b> {
    reader: &'a mut Reader<'b>,
    machine: &'a Machine,
    cpus: f64,
    thresholds: Thresholds,
    /// The default of `stall.after` for a pool that is not adaptive.
    usual_stall: Option<Duration>,
    /// The terms of the last pool that has asked for `adaptive` with headroom, even if it has had to fall back.
    by_use: Option<ByUse>,
}

impl Planner<'_, '_> {
    fn per_cpu(&self, count: f64) -> u32 {
        value::round_count(count * self.cpus)
    }

    fn count(&mut self, key: &str, default: u32) -> u32 {
        self.reader.get(key, default, |text| value::count(text, self.cpus))
    }

    /// Reads one of Gitaly's counts, in which 0 has a meaning.
    fn whole(&mut self, key: &str, default: u32) -> u32 {
        self.reader.get(key, default, |text| value::whole(text, self.cpus))
    }

    /// Plans `[hosting]` or `[refs]`. `bare` is the limit that the deprecated bare key sets, if any.
    fn pool(
        &mut self,
        section: &'static str,
        bare: Option<u32>,
        usual: PoolKind,
        per_cpu: f64,
        timeout: Duration,
    ) -> PoolPlan {
        self.reader.section = section;
        let rejected_before = self.reader.rejected;
        let kind = self.reader.get("strategy", usual, value::choice("write adaptive, aimd or fixed"));
        let is_kind_valid = self.reader.rejected == rejected_before;
        let is_explicit = is_kind_valid && self.reader.line("strategy").is_some();
        let asked = if is_explicit { Basis::Explicit } else { Basis::Default };
        let fixed = Strategy::Fixed(self.count("fixed.limit", self.per_cpu(per_cpu)));
        // Every strategy's keys are read, since a key that nothing asks for counts as unknown.
        let adaptive = self.adaptive();
        let aimd = self.aimd();
        let mut memory_per_ticket = None;
        let mut memory_ceiling = None;
        let (strategy, basis) = match (bare, kind, adaptive) {
            (Some(limit), ..) => (Strategy::Fixed(limit), Basis::BareKey),
            (_, PoolKind::Fixed, _) => (fixed, asked),
            (_, PoolKind::Aimd, _) => {
                aimd.map_or((fixed, Basis::InvalidAimd), |aimd| (Strategy::Aimd(aimd), asked))
            }
            (_, PoolKind::Adaptive, _) if !is_kind_valid => (fixed, Basis::InvalidAdaptive),
            (_, PoolKind::Adaptive, None) => (fixed, Basis::InvalidAdaptive),
            (_, PoolKind::Adaptive, Some((settings, per_ticket, ceiling))) => {
                memory_per_ticket = settings.headroom.then_some(per_ticket);
                self.by_use = settings.headroom.then(|| ByUse {
                    level_room: settings.min,
                    unchecked_room: Some(self.per_cpu(4.0).max(4)),
                    heavy_room: settings.max,
                    cpu_target: settings.target,
                });
                memory_ceiling = (ceiling < settings.max).then_some(ceiling);
                if settings.headroom {
                    self.usual_stall.get_or_insert(USUAL_STALL);
                }
                if ceiling < settings.min {
                    (fixed, Basis::SmallMemory)
                } else {
                    let max = settings.max.min(ceiling);
                    (Strategy::Adaptive(adaptive::Settings { max, ..settings }), asked)
                }
            }
        };
        let rules = Rules {
            timeout: self.reader.get("timeout", timeout, value::time),
            queue_max: self
                .reader
                .get("queue.max", Rules::QUEUE_MAX, |text| queue_length(value::count(text, self.cpus)?)),
            memory_per_ticket,
            ..self.common(strategy)
        };
        PoolPlan { rules, basis, memory_ceiling }
    }

    /// The settings, one ticket's memory and the memory ceiling; `None` if anything is invalid.
    fn adaptive(&mut self) -> Option<(adaptive::Settings, u64, u32)> {
        let rejected_before = self.reader.rejected;
        let keys = ["adaptive.limit.min", "adaptive.limit.max"];
        let min = self.count(keys[0], self.per_cpu(1.0));
        let max = self.count(keys[1], self.per_cpu(12.0));
        if min > max {
            let cause = format!("{}adaptive.limit.min ({min}) is above the max ({max})", self.reader.section);
            self.reader.conflict(&keys, cause, "lower the min or raise the max");
        }
        let reader = &mut *self.reader;
        let target = reader.get("adaptive.cpu.target", 0.75, value::share);
        let headroom = reader.get("adaptive.headroom", true, value::switch);
        let per_ticket = reader.get("adaptive.memory.per_ticket", 256 << 20, |text| {
            let wrong = Invalid::new("one ticket needs some memory", "write a size such as 256MiB");
            Some(value::size(text)?).filter(|&bytes| bytes > 0).ok_or(wrong)
        });
        let service = reader.get("adaptive.memory.service", 512 << 20, value::size);
        let search = if self.machine.search_engines > 0 { 1 << 30 } else { 0 };
        let search = reader.get("adaptive.memory.search", search, value::size);
        // Asking for these keys keeps them from being reported as unknown.
        for key in WITHOUT_EFFECT {
            reader.line(key);
        }
        let ceiling =
            match self.machine.memory {
                0 => UNLIMITED,
                total => (total.saturating_sub(service).saturating_sub(search) / per_ticket)
                    .min(UNLIMITED.into()) as u32,
            };
        let settings = adaptive::Settings { min, max, target, headroom };
        (reader.rejected == rejected_before).then_some((settings, per_ticket, ceiling))
    }

    fn aimd(&mut self) -> Option<aimd::Settings> {
        let rejected_before = self.reader.rejected;
        let keys = ["aimd.limit.min", "aimd.limit.initial", "aimd.limit.max"];
        let min = self.count(keys[0], self.per_cpu(1.0));
        let max = self.count(keys[2], self.per_cpu(12.0));
        let initial = self.count(keys[1], self.per_cpu(2.0).min(max).max(min));
        let settings = self.aimd_range(&keys, [min, initial, max])?;
        (self.reader.rejected == rejected_before).then_some(settings)
    }

    fn aimd_range(&mut self, keys: &[&str], [min, initial, max]: [u32; 3]) -> Option<aimd::Settings> {
        if 0 < min && min <= initial && initial <= max {
            return Some(aimd::Settings { min, initial, max, thresholds: self.thresholds });
        }
        let section = self.reader.section.trim_end_matches('.');
        let cause = format!("[{section}] has an invalid range: min {min}, initial {initial}, max {max}");
        self.reader.conflict(keys, cause, &format!("make 0 < {} <= {} <= {}", keys[0], keys[1], keys[2]));
        None
    }

    /// The keys that every pool has.
    fn common(&mut self, strategy: Strategy) -> Rules {
        let interval =
            if matches!(strategy, Strategy::Aimd(_)) { Duration::from_secs(30) } else { Rules::INTERVAL };
        let stall_after =
            if matches!(strategy, Strategy::Adaptive(_)) { Some(USUAL_STALL) } else { self.usual_stall };
        let cpus = self.cpus;
        let cap = value::optional(move |text| value::count(text, cpus));
        Rules {
            strategy,
            interval: self.reader.get("interval", interval, |text| {
                let wrong = Invalid::new("the interval is under 10ms", "write a time such as 5s");
                Some(value::time(text)?).filter(|&time| time >= MIN_INTERVAL).ok_or(wrong)
            }),
            per_client: self.reader.get("per_client.max", None, &cap),
            per_repo: self.reader.get("per_repo.max", None, &cap),
            stall: Stall {
                after: self.reader.get("stall.after", stall_after, value::time_or_off),
                kill_after: self.reader.get("stall.kill_after", None, value::time_or_off),
                max: self.count("stall.max", self.per_cpu(24.0)),
            },
            ..Rules::fixed(1)
        }
    }

    /// `[pack_objects_limiting]`, with Gitaly's meanings.
    fn pack_objects(&mut self) -> PoolPlan {
        self.reader.section = "pack_objects_limiting.";
        let limit = self.whole("max_concurrency", 200);
        let fixed = Strategy::Fixed(if limit == 0 { UNLIMITED } else { limit });
        let keys = ["min_limit", "initial_limit", "max_limit", "adaptive"];
        // Gitaly lets the limit fall to 0, and so serve nobody. Here one pack can always be built.
        let range = [self.count(keys[0], 1), self.count(keys[1], 0), self.whole(keys[2], 0)];
        let (strategy, basis) = if self.reader.get("adaptive", false, value::switch) {
            self.aimd_range(&keys, range)
                .map_or((fixed, Basis::InvalidRange), |aimd| (Strategy::Aimd(aimd), Basis::Explicit))
        } else {
            (fixed, Basis::MaxConcurrency)
        };
        let length =
            |text: &str| queue_length(value::whole(text, self.cpus)?).map(|n| if n == 0 { 200 } else { n });
        let size = self.reader.given("max_queue_size", length);
        let queue_max = self.reader.get("max_queue_length", size.unwrap_or(200), length);
        let wait = self.reader.get("max_queue_wait", Duration::ZERO, value::time);
        let timeout = if wait.is_zero() { Duration::MAX } else { wait };
        PoolPlan { rules: Rules { timeout, queue_max, ..self.common(strategy) }, basis, memory_ceiling: None }
    }

    /// The readers of cached packs. They queue on the same terms as other fetches.
    fn cache(&mut self, hosting: &Rules) -> PoolPlan {
        self.reader.section = "pack_objects_cache.";
        let limit = self.count("max_readers", self.per_cpu(64.0));
        let stall = Stall { max: limit, ..hosting.stall };
        let rules =
            Rules { timeout: hosting.timeout, queue_max: hosting.queue_max, stall, ..Rules::fixed(limit) };
        PoolPlan { rules, basis: Basis::Default, memory_ceiling: None }
    }
}

fn queue_length(length: u32) -> Result<u32, Invalid> {
    if length > MAX_QUEUE {
        return Err(Invalid::new("the queue is too long", "use at most 16384"));
    }
    Ok(length)
}
