//! A random host, a flood against it, and the bystanders who come meanwhile.

use fastrand::Rng;

/// Bystanders arrive, and the flood renews itself, for this long.
pub const BUSY_MS: u32 = 6000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    /// Its process is killed this long after it arrives.
    Killed(u32),
    /// Its process is stopped as soon as it has had to wait.
    Stopped,
}

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub arrives_ms: u32,
    pub client: u32,
    pub repo: u32,
    /// A job that is no pack is a push whose work is in its hooks, and so cannot be held.
    pub is_a_pack: bool,
    /// It sleeps first, as for a hook or a silent client, and then works.
    pub sleep_ms: u32,
    pub cpu_ms: u32,
    /// The most of one CPU that its client lets it use.
    pub pace: f64,
    /// It has `memory` once it has worked for `grows_for_ms`.
    pub memory: u64,
    pub grows_for_ms: u32,
    pub mishap: Option<Mishap>,
}

impl Job {
    fn new(random: &mut Rng, client: u32, repo: u32, most_ms: u32) -> Self {
        // Each doubling of size is as likely as any other.
        let cpu_ms = (5.0 * (f64::from(most_ms) / 5.0).powf(random.f64())) as u32;
        let memory = u64::from(cpu_ms / 8).clamp(2, 200) << 20;
        Self {
            arrives_ms: 0,
            client,
            repo,
            is_a_pack: true,
            sleep_ms: 0,
            cpu_ms,
            pace: 1.0,
            memory,
            grows_for_ms: 100,
            mishap: None,
        }
    }
}

pub struct Traffic {
    pub cpus: u32,
    pub memory: u64,
    /// Each job of the flood starts again when it ends.
    pub flood: Vec<Job>,
    pub bystanders: Vec<Job>,
}

impl Traffic {
    pub fn generate(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        // Large hosts take long to simulate, and are rarer.
        let cpus = [1, 2, 4, 2, 8, 1, 16, 2, 4, 1, 32, 2, 8, 4, 3, 128][seed as usize % 16];
        let flood = (1..=random.u32(1..=2)).flat_map(|number| flood(random, cpus, number)).collect();
        let bystanders = (0..8).map(|number| bystander(random, number)).collect();
        Self { cpus, memory: (1 << 30) + (u64::from(cpus) << 29), flood, bystanders }
    }

    /// A host of 512 MiB, with a storm of clones of which only two fit. They take their memory late, as in a search for
    /// deltas. The bystanders need little.
    pub fn short_of_memory(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let clone = |number: u32| Job {
            arrives_ms: random.u32(..500),
            cpu_ms: 16_000,
            memory: 240 << 20,
            grows_for_ms: 2000,
            ..Job::new(random, 1000 + number, 1000 + number % 3, 16_000)
        };
        let flood = (0..8).map(clone).collect();
        let bystanders = (0..8).map(|number| Job { memory: 8 << 20, ..bystander(random, number) });
        let bystanders = bystanders.filter(|job| job.is_a_pack).collect();
        Self { cpus: 2 << (seed % 3), memory: 512 << 20, flood, bystanders }
    }
}

fn flood(random: &mut Rng, cpus: u32, number: u32) -> Vec<Job> {
    let usual = Job::new(random, number, number, 16_000);
    let many = cpus * random.u32(1..=3) + random.u32(..24);
    let (count, usual) = match random.u32(..6) {
        // A few long clones, silent connections, and slow readers.
        0 => (cpus, Job { cpu_ms: 16_000, memory: 200 << 20, ..usual }),
        1 => (many + 100, Job { is_a_pack: false, sleep_ms: 60_000, cpu_ms: 5, memory: 1 << 20, ..usual }),
        2 => (many, Job { pace: 0.01, cpu_ms: 300, memory: 8 << 20, ..usual }),
        // A storm of clones that need much memory, and one of any size.
        3 => (many, Job { cpu_ms: 1000, memory: 240 << 20, ..usual }),
        _ => (many, usual),
    };
    // A flood has one client, or one repository, or both.
    let (has_many_clients, has_many_repos) =
        [(true, false), (false, true), (false, false)][random.usize(..3)];
    let runner = |runner: u32| Job {
        arrives_ms: random.u32(..500),
        client: if has_many_clients { 1000 * number + runner } else { number },
        repo: if has_many_repos { 1000 * number + runner % 20 } else { number },
        mishap: match random.u32(..20) {
            0 => Some(Mishap::Killed(random.u32(..2000))),
            1 => Some(Mishap::Stopped),
            _ => None,
        },
        ..usual
    };
    (0..count).map(runner).collect()
}

fn bystander(random: &mut Rng, number: u32) -> Job {
    // Some want the flood's repository.
    let repo = if random.u32(..4) == 0 { 1 } else { 100 + number };
    let job = Job { arrives_ms: random.u32(1000..BUSY_MS), ..Job::new(random, 100 + number, repo, 1000) };
    match random.u32(..5) {
        0 => Job { is_a_pack: false, sleep_ms: 300, ..job },
        1 => Job { is_a_pack: false, ..job },
        2 => Job { pace: 0.2, ..job },
        _ => job,
    }
}
