//! From a seed to a workload. This is pure, and the same on every machine.

use std::net::Ipv4Addr;
use std::time::Duration;

use fastrand::Rng;
use strum::VariantArray;

use super::job::{Estimate, Job};
use super::shape::Shape;

/// A flood's first round may be this many times the draw's work, so that many clients can have heavy jobs.
const OVERSIZE: f64 = 2.25;
const MOST_MEMORY_MIB: f64 = 6_000.0;
const MOST_SENT_MIB_PER_CPU_SECOND: f64 = 100.0;
const MOST_REQUESTS: usize = 1_200;
/// How many sets of repositories are tried for a flood. If it is too large on all, another flood is drawn.
const TRIES: usize = 30;
/// What HTTP adds to a job, in starting more programs.
const HTTP_CPU_SECONDS: f64 = 0.006;
const PLENTY_MIB: u64 = 16 << 10;

/// In a long run, the repositories that move do so this many times before the flood. Otherwise they do twice.
pub const MOVES: usize = 12;
const USUAL_MOVES: usize = 2;

/// Those that are listed twice are drawn twice as often.
const SHAPES: [Shape; 10] = [
    Shape::Tiny,
    Shape::Small,
    Shape::Medium,
    Shape::Medium,
    Shape::Large,
    Shape::Large,
    Shape::ManyRefs,
    Shape::BigFile,
    Shape::BigFile,
    Shape::Assets,
];

/// Each of these is done once on a tiny repository, and once on a larger one.
const BYSTANDERS_JOBS: [Job; 5] = [Job::Listing, Job::Push, Job::Incremental, Job::Clone, Job::Archive];

#[derive(Clone, Copy)]
pub struct Repository {
    pub shape: Shape,
    /// One pack with a bitmap, or else the packs and loose objects that pushes have left.
    pub is_tended: bool,
    /// Whether it gets new commits and force-pushes before the flood.
    pub moves: bool,
    /// The repository whose objects it borrows.
    pub fork_of: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    WarmUp,
    Flood,
    Bystander,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Prompt,
    /// For the first seconds, it sends and reads only so many bytes a second.
    Slow(f64),
    /// For the first seconds, it is connected and says nothing.
    Silent,
    /// It leaves when it has waited so long for its reply, or early in a long reply, or halfway through a push.
    HangsUp(Duration),
}

#[derive(Clone, Copy)]
pub struct Request {
    pub role: Role,
    /// One client's requests are made one after another.
    pub client: usize,
    pub address: Ipv4Addr,
    pub repository: usize,
    pub job: Job,
    /// Picks the commit or the branch.
    pub variant: usize,
    pub manner: Manner,
    /// It is not made before the machine has had time for so many CPU seconds.
    pub due: f64,
    /// How often the repositories have moved before it.
    pub moves: usize,
}

pub struct Draw {
    pub seed: u64,
    /// About how many CPU seconds plain git is to need.
    pub work: f64,
    /// The bystander's two come last.
    pub repositories: Vec<Repository>,
    pub requests: Vec<Request>,
    pub clients: usize,
    pub has_one_address: bool,
    /// For a steady flood, the CPU time that it asks for to what the machine has. A burst has none.
    pub load: Option<f64>,
    pub is_http: bool,
    pub is_protocol_2: bool,
    /// The cache's `max_size` in KiB, if it is tight.
    pub tight_cache: Option<u64>,
    /// The MiB that are available before the flood.
    pub available_mib: u64,
}

impl Draw {
    pub fn new(seed: u64, work: f64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let mut draw = Self {
            seed,
            work,
            repositories: Vec::new(),
            requests: Vec::new(),
            clients: 0,
            has_one_address: random.u8(..3) == 0,
            load: (random.u8(..3) == 0).then(|| between(random, 1.2, 4.0)),
            is_http: random.u8(..3) == 0,
            is_protocol_2: random.u8(..4) != 0,
            tight_cache: (random.u8(..3) == 0).then(|| between(random, 200.0, 20_000.0) as u64),
            available_mib: PLENTY_MIB,
        };
        while !draw.try_flood(random) {}
        draw.add_rounds(random);
        draw.add_manners(random);
        let flood_cpu = draw.schedule_flood();
        if random.bool() {
            draw.add_warm_up();
        }
        draw.add_bystander(random, flood_cpu);
        if random.u8(..3) == 0 {
            draw.make_memory_short(random);
        }
        if random.u8(..3) == 0 {
            draw.add_long_run(random);
        }
        draw
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(move |request| request.role == role)
    }

    fn estimate(&self, request: &Request) -> Estimate {
        let repository = self.repositories[request.repository];
        let of = |job: Job| job.estimate(repository.shape, repository.is_tended);
        let mut estimate = of(request.job);
        if request.job.is_fetch() && !self.is_protocol_2 {
            estimate.cpu_seconds += of(Job::Listing).cpu_seconds;
        }
        if self.is_http && request.job != Job::Archive && !request.job.is_page() {
            estimate.cpu_seconds += HTTP_CPU_SECONDS;
        }
        estimate
    }

    fn sum(&self, figure: impl Fn(Estimate) -> f64) -> f64 {
        self.requests.iter().map(|request| figure(self.estimate(request))).sum()
    }

    /// Draws each client's first request. Returns whether they fit the draw's work.
    fn try_flood(&mut self, random: &mut Rng) -> bool {
        self.clients = between(random, 8.0, 201.0) as usize;
        let count = between(random, 1.0, 61.0) as usize;
        let jobs: Vec<Job> = (0..pick(random, &[1, 1, 1, 2, 3, 6])).map(|_| draw_job(random)).collect();
        let variants = pick(random, &[1, 4, 48]);
        let request = |client| Request {
            role: Role::Flood,
            client,
            address: address(if self.has_one_address { 0 } else { client }),
            repository: random.usize(..count),
            job: pick(random, &jobs),
            variant: random.usize(..variants),
            manner: Manner::Prompt,
            due: 0.0,
            moves: USUAL_MOVES,
        };
        self.requests = (0..self.clients).map(request).collect();
        let mut fitting = Vec::new();
        for _ in 0..TRIES {
            self.repositories = draw_repositories(random, count, self.work);
            if self.is_within_bounds() {
                fitting.push((self.sum(|job| job.cpu_seconds), self.repositories.clone()));
            }
        }
        // Light jobs fit far more often than heavy ones, so half of the draws take the heaviest that fit.
        if random.bool() {
            fitting.sort_by(|one, other| one.0.total_cmp(&other.0));
        }
        let Some((_, repositories)) = fitting.pop() else { return false };
        self.repositories = repositories;
        true
    }

    fn is_within_bounds(&self) -> bool {
        self.sum(|job| job.cpu_seconds) <= OVERSIZE * self.work
            && self.sum(|job| job.memory_mib) <= MOST_MEMORY_MIB
            && self.sum(|job| job.sent_mib) <= MOST_SENT_MIB_PER_CPU_SECOND * self.work
    }

    /// The clients come back until the work is used up, each time for what one of them asked for at first.
    fn add_rounds(&mut self, random: &mut Rng) {
        while self.requests.len() < MOST_REQUESTS
            && self.sum(|job| job.cpu_seconds) < self.work
            && self.sum(|job| job.sent_mib) < MOST_SENT_MIB_PER_CPU_SECOND * self.work
        {
            let Request { client, address, .. } = self.requests[self.requests.len() % self.clients];
            self.requests.push(Request { client, address, ..pick(random, &self.requests[..self.clients]) });
        }
    }

    fn add_manners(&mut self, random: &mut Rng) {
        let slow_share = pick(random, &[0.0, 0.0, 0.2, 0.9]);
        let leaving_share = pick(random, &[0.0, 0.0, 0.1, 0.4]);
        for request in &mut self.requests[..self.clients] {
            if random.f64() < leaving_share {
                request.manner = Manner::HangsUp(Duration::from_secs_f64(between(random, 0.02, 2.0)));
            } else if random.f64() < slow_share {
                let slow = Manner::Slow(between(random, 30e3, 3e6));
                request.manner = pick(random, &[slow, slow, Manner::Silent]);
            }
        }
    }

    /// Returns the flood's CPU seconds.
    fn schedule_flood(&mut self) -> f64 {
        let cpu = self.sum(|job| job.cpu_seconds);
        if let Some(load) = self.load {
            let gap = cpu / load / self.requests.len() as f64;
            for (number, request) in self.requests.iter_mut().enumerate() {
                request.due = gap * number as f64;
            }
        }
        cpu
    }

    /// Two clients make the flood's first fetches beforehand, each twice, until a third of the work is used up.
    fn add_warm_up(&mut self) {
        let fetches = self.requests[..self.clients].iter().filter(|request| request.job.is_fetch());
        let twice =
            fetches.enumerate().flat_map(|(number, &fetch)| [Request { client: number % 2, ..fetch }; 2]);
        let mut cpu = 0.0;
        let mut warm_up = Vec::new();
        for fetch in twice {
            if cpu > self.work / 3.0 {
                break;
            }
            cpu += self.estimate(&fetch).cpu_seconds;
            warm_up.push(Request { role: Role::WarmUp, manner: Manner::Prompt, due: 0.0, moves: 0, ..fetch });
        }
        self.requests.extend(warm_up);
    }

    /// In place of a warm-up, a few of the flood's fetches are made after every move of their repositories, as by CI.
    fn add_long_run(&mut self, random: &mut Rng) {
        let mut fetches: Vec<Request> =
            self.with_role(Role::Flood).filter(|request| request.job.is_fetch()).copied().collect();
        random.shuffle(&mut fetches);
        let mut cpu = 0.0;
        fetches.retain(|fetch| {
            cpu += self.estimate(fetch).cpu_seconds * MOVES as f64;
            cpu <= self.work
        });
        fetches.truncate(random.usize(1..=MOVES));
        if fetches.is_empty() {
            return;
        }
        self.requests.retain(|request| request.role != Role::WarmUp);
        self.requests.iter_mut().for_each(|request| request.moves = MOVES);
        for (number, &fetch) in fetches.iter().enumerate() {
            let fetch =
                Request { role: Role::WarmUp, client: number % 2, manner: Manner::Prompt, due: 0.0, ..fetch };
            self.requests.extend((0..MOVES).map(|moves| Request { moves, ..fetch }));
        }
        // A fork moves with the repository whose objects it borrows.
        let stores: Vec<usize> = (0..self.repositories.len())
            .map(|index| self.repositories[index].fork_of.unwrap_or(index))
            .collect();
        let moving: Vec<usize> = fetches.iter().map(|fetch| stores[fetch.repository]).collect();
        for (repository, store) in self.repositories.iter_mut().zip(stores) {
            repository.moves |= moving.contains(&store);
        }
    }

    /// Its jobs come at fixed times, so that both runs do the same work. They come in the flood's first half, since near
    /// the end one run's flood may be over while the other's is not.
    fn add_bystander(&mut self, random: &mut Rng, flood_cpu: f64) {
        let larger = if fits(Shape::Medium, self.work) { Shape::Medium } else { Shape::Small };
        let mut jobs = Vec::new();
        for shape in [Shape::Tiny, larger] {
            jobs.extend(BYSTANDERS_JOBS.map(|job| (self.repositories.len(), job)));
            self.repositories.push(Repository { shape, is_tended: true, moves: false, fork_of: None });
        }
        random.shuffle(&mut jobs);
        let (start, end) = (0.1 * flood_cpu, 0.5 * flood_cpu);
        for (number, &(repository, job)) in jobs.iter().enumerate() {
            self.requests.push(Request {
                role: Role::Bystander,
                client: self.clients + number,
                address: Ipv4Addr::new(192, 0, 2, 1),
                repository,
                job,
                variant: 0,
                manner: Manner::Prompt,
                due: start + (end - start) * number as f64 / jobs.len() as f64,
                moves: USUAL_MOVES,
            });
        }
    }

    /// Leaves room for a few of the largest jobs, and for every client to wait.
    fn make_memory_short(&mut self, random: &mut Rng) {
        let largest =
            self.requests.iter().map(|request| self.estimate(request).memory_mib).fold(0.0, f64::max);
        self.available_mib = (largest * between(random, 1.5, 8.0)) as u64 + 2 * self.clients as u64 + 32;
    }
}

/// There are many kinds of fetch and of page, so each other job is drawn three times as often as one of those.
fn draw_job(random: &mut Rng) -> Job {
    let weighted =
        Job::VARIANTS.iter().flat_map(|&job| vec![job; if job.is_fetch() || job.is_page() { 1 } else { 3 }]);
    pick(random, &weighted.collect::<Vec<_>>())
}

/// Whether a repository of this shape is worth building for so little work.
fn fits(shape: Shape, work: f64) -> bool {
    [Job::Clone, Job::Push].iter().all(|job| job.estimate(shape, false).cpu_seconds <= work / 1.5)
}

fn draw_repositories(random: &mut Rng, count: usize, work: f64) -> Vec<Repository> {
    let shapes: Vec<Shape> = SHAPES.into_iter().filter(|&shape| fits(shape, work)).collect();
    let usual = pick(random, &shapes);
    let tended_share = pick(random, &[0.0, 0.5, 1.0]);
    let mut repositories: Vec<Repository> = Vec::new();
    for index in 0..count {
        let parent = (index > 0 && random.u8(..5) == 0).then(|| random.usize(..index));
        repositories.push(match parent {
            Some(parent) => {
                Repository { fork_of: repositories[parent].fork_of.or(Some(parent)), ..repositories[parent] }
            }
            None => Repository {
                shape: if random.u8(..5) == 0 { pick(random, &shapes) } else { usual },
                is_tended: random.f64() < tended_share,
                moves: random.bool(),
                fork_of: None,
            },
        });
    }
    repositories
}

fn address(client: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, client as u8, 0, 1)
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Each doubling is as likely as any other.
fn between(random: &mut Rng, least: f64, most: f64) -> f64 {
    least * (most / least).powf(random.f64())
}
