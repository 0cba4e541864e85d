//! What git-throttle promises for every draw, as bounds that follow from plain git's run.

use strum::Display;

use super::draw::{Draw, Role};
use super::job::Job;
use super::reply::{End, Reply};
use super::run::Run;
use super::server::HistoryRow;
use super::{Comparison, print};

pub const MIB: f64 = 1048576.0;
/// What can be on its way to a client when it hangs up: two pipes, and a buffer of git's before and after each.
const UNREAD_BYTES: f64 = 6.0 * 65536.0;

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord)]
#[strum(serialize_all = "kebab-case")]
pub enum Promise {
    Bystander,
    Cpu,
    Memory,
    MemoryAvailable,
    Objects,
    Bytes,
    HistoryCpu,
    HistoryBytes,
    Failed,
    PacksStarted,
}

pub struct Verdict {
    pub promise: Promise,
    pub figure: f64,
    /// The most that the figure may be.
    pub bound: f64,
    /// Both sides' figures, in words.
    pub evidence: String,
}

impl Verdict {
    pub fn is_kept(&self) -> bool {
        self.figure <= self.bound
    }

    /// The figure to its bound. Where the bound is none at all, it is the count itself.
    pub fn ratio(&self) -> f64 {
        if self.bound == 0.0 { self.figure } else { self.figure / self.bound }
    }
}

/// A promise that does not apply to this draw has no verdict.
pub fn judge(draw: &Draw, comparison: &Comparison) -> Vec<Verdict> {
    let verdicts = [
        bystander(draw, comparison),
        Some(cpu(comparison)),
        Some(memory(comparison)),
        memory_available(draw, comparison),
        Some(none_of(Promise::Objects, &comparison.differences)),
        bytes(draw, comparison),
        history_cpu(&comparison.ours),
        history_bytes(draw, &comparison.ours),
        Some(failed(draw, comparison)),
        Some(packs_started(draw, comparison)),
    ];
    verdicts.into_iter().flatten().collect()
}

/// Each job may take 2 times plain git's time, plus 250 ms. Memory has lasted for a job if the draw's largest would have
/// fitted at every moment of it.
fn bystander(draw: &Draw, Comparison { plain, ours, .. }: &Comparison) -> Option<Verdict> {
    let has_memory_lasted = |reply: &Reply| {
        let mut during =
            ours.usage.memory.iter().filter(|sample| (reply.started..=reply.ended).contains(&sample.at));
        during.all(|sample| sample.bytes + plain.usage.largest_job <= draw.available_mib << 20)
    };
    let jobs = (0..draw.requests.len()).filter(|&number| draw.requests[number].role == Role::Bystander);
    let verdicts = jobs.filter(|&number| has_memory_lasted(&ours.replies[number])).map(|number| {
        let [plain, ours] = [plain, ours].map(|run| run.replies[number].seconds());
        let evidence =
            format!("{} took {ours:.3} s, to plain git's {plain:.3}", print::request(draw, number));
        Verdict { promise: Promise::Bystander, figure: ours, bound: 2.0 * plain + 0.25, evidence }
    });
    worst(verdicts)
}

/// 1.25 times plain git's, plus 3 ms a request and one seed.
fn cpu(comparison: &Comparison) -> Verdict {
    let [plain, ours] = [&comparison.plain, &comparison.ours].map(|run| run.usage.cpu_seconds);
    let requests: usize = comparison.ours.replies.iter().map(|reply| reply.connections).sum();
    let seed = comparison.seed_cpu;
    Verdict {
        promise: Promise::Cpu,
        figure: ours,
        bound: 1.25 * plain + 0.003 * requests as f64 + seed,
        evidence: format!(
            "{ours:.2} s, to plain git's {plain:.2}, with {requests} requests and a seed of {seed:.2} s"
        ),
    }
}

/// No more than plain git's, plus 1 MiB a request. Only requests that are open at one time count.
fn memory(comparison: &Comparison) -> Verdict {
    let [plain, ours] = [&comparison.plain, &comparison.ours].map(peak_mib);
    let replies = &comparison.ours.replies;
    let open_at = |time| replies.iter().filter(|reply| (reply.started..reply.ended).contains(&time)).count();
    let requests = replies.iter().map(|reply| open_at(reply.started)).max().unwrap_or(0);
    Verdict {
        promise: Promise::Memory,
        figure: ours,
        bound: plain + requests as f64,
        evidence: format!("{ours:.0} MiB, to plain git's {plain:.0}, with {requests} requests at once"),
    }
}

/// Within what is available, if one job fits.
fn memory_available(draw: &Draw, comparison: &Comparison) -> Option<Verdict> {
    let (peak, available) = (peak_mib(&comparison.ours), draw.available_mib as f64);
    let largest = comparison.plain.usage.largest_job as f64 / MIB;
    (largest <= available).then(|| Verdict {
        promise: Promise::MemoryAvailable,
        figure: peak,
        bound: available,
        evidence: format!("{peak:.0} MiB of {available:.0}, where the largest job needs {largest:.0}"),
    })
}

/// Each reply may have 1.1 times plain git's bytes.
fn bytes(draw: &Draw, Comparison { plain, ours, .. }: &Comparison) -> Option<Verdict> {
    let replies = plain.replies.iter().zip(&ours.replies).enumerate();
    let served = replies.filter(|(_, (plain, ours))| plain.end == End::Served && ours.end == End::Served);
    worst(served.map(|(number, (plain, ours))| {
        let [plain, ours] = [plain, ours].map(|reply| (reply.talk.bytes + reply.content.bytes) as f64);
        let evidence = format!("{} got {ours} bytes, to plain git's {plain}", print::request(draw, number));
        Verdict { promise: Promise::Bytes, figure: ours, bound: 1.1 * plain, evidence }
    }))
}

/// Within a tenth of the kernel's.
fn history_cpu(run: &Run) -> Option<Verdict> {
    let recorded: f64 = run.history.as_ref()?.iter().filter_map(|row| row.cpu_seconds).sum();
    let used = run.usage.cpu_seconds;
    Some(Verdict {
        promise: Promise::HistoryCpu,
        figure: (recorded - used).abs(),
        bound: used / 10.0,
        evidence: format!("the history has {recorded:.2} s, and the kernel {used:.2}"),
    })
}

/// Within a tenth of what came through the pipes, in packs, archives and pages.
fn history_bytes(draw: &Draw, run: &Run) -> Option<Verdict> {
    let sends_content = |row: &&HistoryRow| !["listing", "push"].contains(&row.name.as_str());
    let recorded =
        run.history.as_ref()?.iter().filter(sends_content).filter_map(|row| row.bytes).sum::<u64>() as f64;
    let replies = || draw.requests.iter().zip(&run.replies).filter(|(request, _)| request.job != Job::Push);
    let read = replies().map(|(_, reply)| reply.content.bytes).sum::<u64>() as f64;
    let unread = replies().filter(|(_, reply)| reply.end != End::Served).count() as f64 * UNREAD_BYTES;
    let sent = recorded.clamp(read, read + unread + run.bytes_traced as f64);
    Some(Verdict {
        promise: Promise::HistoryBytes,
        figure: (recorded - sent).abs(),
        bound: sent / 10.0,
        evidence: format!(
            "the history has {:.2} MiB, and the clients read {:.2}",
            recorded / MIB,
            read / MIB
        ),
    })
}

/// Every request is served, and the server then comes to rest. A failure of plain git's makes the draw worthless, so it
/// counts too.
fn failed(draw: &Draw, comparison: &Comparison) -> Verdict {
    let mut failures = Vec::new();
    for (side, run) in [("plain git", &comparison.plain), ("git-throttle", &comparison.ours)] {
        if run.usage.is_cut_off {
            failures.push(format!("with {side}, the server was still at work when the run was given up"));
        }
        for (number, reply) in run.replies.iter().enumerate() {
            if let End::Failed(reason) = &reply.end {
                failures.push(format!("with {side}, {}: {reason}", print::request(draw, number)));
            }
        }
    }
    none_of(Promise::Failed, &failures)
}

/// No pack is built twice. Plain git builds one for each fetch, unless its client leaves first.
fn packs_started(draw: &Draw, comparison: &Comparison) -> Verdict {
    let [plain, ours] = [&comparison.plain, &comparison.ours].map(|run| run.packs_started);
    let fetches = draw.requests.iter().filter(|request| request.job.is_fetch()).count();
    Verdict {
        promise: Promise::PacksStarted,
        figure: ours as f64,
        bound: plain.max(fetches) as f64,
        evidence: format!("{ours} starts of pack-objects, to plain git's {plain}, for {fetches} fetches"),
    }
}

pub fn peak_mib(run: &Run) -> f64 {
    run.usage.memory.iter().map(|sample| sample.bytes).max().unwrap_or(0) as f64 / MIB
}

fn none_of(promise: Promise, faults: &[String]) -> Verdict {
    let first: Vec<&str> = faults.iter().take(3).map(String::as_str).collect();
    let evidence = if faults.is_empty() {
        "none".into()
    } else {
        format!("{} in all; {}", faults.len(), first.join("; "))
    };
    Verdict { promise, figure: faults.len() as f64, bound: 0.0, evidence }
}

fn worst(verdicts: impl Iterator<Item = Verdict>) -> Option<Verdict> {
    verdicts.max_by(|one, other| one.ratio().total_cmp(&other.ratio()))
}
