//! Draws and their results, in words.

use std::collections::BTreeMap;

use super::Comparison;
use super::draw::{Draw, Manner, Repository, Role};
use super::promises::{MIB, Verdict, peak_mib};
use super::reply::End;
use super::run::Run;

/// All that is needed to look into a draw, with the evidence for these `verdicts`.
pub fn report(draw: &Draw, comparison: &Comparison, verdicts: &[&Verdict], options: &str) -> String {
    let mut lines = workload(draw);
    lines.push(format!("Plain git:    {}", figures(draw, &comparison.plain)));
    lines.push(format!("git-throttle: {}", figures(draw, &comparison.ours)));
    let bystanders = (0..draw.requests.len()).filter(|&number| draw.requests[number].role == Role::Bystander);
    let times = |number: usize| {
        let [plain, ours] = [&comparison.plain, &comparison.ours].map(|run| run.replies[number].seconds());
        format!("{} {ours:.2} to {plain:.2}", draw.requests[number].job)
    };
    lines.push(format!("Bystander, s: {}.", bystanders.map(times).collect::<Vec<_>>().join(", ")));
    for verdict in verdicts {
        let word = if verdict.is_kept() { "Kept" } else { "BROKEN" };
        lines.push(format!("{word} {}: {}.", verdict.promise, verdict.evidence));
    }
    lines.push(format!(
        "To repeat it: cargo bench -- compare --seeds {} --work {}{options}",
        draw.seed, draw.work
    ));
    lines.iter().map(|line| format!("    {line}\n")).collect()
}

pub fn request(draw: &Draw, number: usize) -> String {
    let request = &draw.requests[number];
    let whose = match request.role {
        Role::WarmUp => "the warm-up's",
        Role::Flood => "the flood's",
        Role::Bystander => "the bystander's",
    };
    format!("{whose} {} ({}, request {number})", request.job, kind(&draw.repositories[request.repository]))
}

fn kind(repository: &Repository) -> String {
    format!("{} {}", if repository.is_tended { "tended" } else { "untended" }, repository.shape)
}

fn workload(draw: &Draw) -> Vec<String> {
    let flood = || draw.with_role(Role::Flood);
    let repositories = &draw.repositories[..draw.repositories.len() - 2];
    let forks = repositories.iter().filter(|repository| repository.fork_of.is_some()).count();
    let moving = repositories.iter().filter(|repository| repository.moves).count();
    let slow = flood().filter(|request| matches!(request.manner, Manner::Slow(_) | Manner::Silent)).count();
    let leaving = flood().filter(|request| matches!(request.manner, Manner::HangsUp(_))).count();
    let addresses = if draw.has_one_address { "one address" } else { "an address each" };
    let pace = draw.load.map_or("in a burst".into(), |load| format!("steadily, at {load:.1} times the CPUs"));
    let way = if draw.is_http { "HTTP" } else { "SSH" };
    let protocol = if draw.is_protocol_2 { 2 } else { 0 };
    let warmth = match draw.with_role(Role::WarmUp).count() {
        0 => "cold".into(),
        fetches => format!("warmed by {fetches} fetches over {} moves", draw.requests[0].moves),
    };
    let room = draw.tight_cache.map_or("roomy".into(), |kib| format!("holds {kib} KiB"));
    vec![
        format!(
            "Repositories: {}. {forks} are forks, and {moving} get force-pushes.",
            tally(repositories.iter().map(kind))
        ),
        format!(
            "Clients:      {} from {addresses}, {pace}. {slow} are slow, and {leaving} hang up.",
            draw.clients
        ),
        format!(
            "Requests:     {}; over {way}, in protocol {protocol}.",
            tally(flood().map(|request| request.job.to_string()))
        ),
        format!("Server:       The cache is {warmth}, and {room}. {} MiB are available.", draw.available_mib),
    ]
}

fn tally(names: impl Iterator<Item = String>) -> String {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for name in names {
        *counts.entry(name).or_default() += 1;
    }
    counts.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
}

fn figures(draw: &Draw, run: &Run) -> String {
    let times = |role: Role| -> Vec<f64> {
        let replies = draw.requests.iter().zip(&run.replies);
        let served = replies.filter(|(request, reply)| request.role == role && reply.end == End::Served);
        served.map(|(_, reply)| reply.seconds()).collect()
    };
    let mean = |times: Vec<f64>| times.iter().sum::<f64>() / times.len() as f64;
    format!(
        "{:.1} s in all, {:.2} s of CPU, peak {:.0} MiB, {:.1} MiB sent, {} packs started; mean {:.2} s, bystander's {:.2} s.",
        run.time().as_secs_f64(),
        run.usage.cpu_seconds,
        peak_mib(run),
        run.replies.iter().map(|reply| reply.talk.bytes + reply.content.bytes).sum::<u64>() as f64 / MIB,
        run.packs_started,
        mean(times(Role::Flood)),
        mean(times(Role::Bystander)),
    )
}
