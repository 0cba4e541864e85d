//! A model of a server, on which all who want a CPU share them equally, and a driver for the state machine on it.
//! Niceness has no effect here, as on a host that gives each connection a cgroup.

use std::time::Duration;

use bytemuck::Zeroable;

use super::traffic::{BUSY_MS, Job, Mishap, Traffic};
use crate::config::{Config, Machine};
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::limit::sample::Sample;
use crate::policy::load::LOAD_EVERY;
use crate::policy::machine::{self, Action, Decision, Event, GRANT_LAPSES, Measurement, measure_every};
use crate::policy::operation::{Kind, Stage};
use crate::policy::order::Flows;
use crate::policy::pool::Pool;
use crate::policy::rules::{Policy, Rules};
use crate::policy::seats::Seats;
use crate::policy::table::{Shared, Table};
use crate::sys::clock::Moment;

const TICK_MS: u32 = 10;
const LONGEST_MS: u32 = 300_000;

/// Hides from the state machine what one of its rules goes by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blindfold {
    /// Every holder seems to want a CPU.
    Use,
    /// All work seems to be of one size.
    Size,
    /// All work seems to be one client's, for one repository.
    Turn,
    /// Memory seems endless.
    Room,
}

pub struct JobResult {
    /// For each bystander; `None` if it was refused or never ended.
    pub took_ms: Vec<Option<u32>>,
    pub most_memory: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum JobPhase {
    Due,
    Waiting,
    /// It waits, with the work that it has done so far.
    Held,
    Stopped,
    Running,
    Done,
    Failed,
}

struct Process {
    job: Job,
    phase: JobPhase,
    seat: usize,
    started_ms: u32,
    ended_ms: u32,
    cpu_ms: f64,
    is_runnable: bool,
}

impl Process {
    fn new(job: Job) -> Self {
        let phase = JobPhase::Due;
        Self { job, phase, seat: 0, started_ms: 0, ended_ms: 0, cpu_ms: 0.0, is_runnable: false }
    }

    fn start(&mut self, now_ms: u32) {
        if self.phase != JobPhase::Held {
            self.started_ms = now_ms;
        }
        self.phase = JobPhase::Running;
    }

    fn works(&self, now_ms: u32) -> bool {
        self.phase == JobPhase::Running && now_ms >= self.started_ms + self.job.sleep_ms
    }

    fn memory(&self) -> u64 {
        let grown = (self.cpu_ms / f64::from(self.job.grows_for_ms)).min(1.0);
        if matches!(self.phase, JobPhase::Running | JobPhase::Held) {
            (self.job.memory as f64 * grown) as u64
        } else {
            0
        }
    }
}

/// Runs `traffic` under `throttle`, or with plain git if there is none.
pub fn run(traffic: &Traffic, mut throttle: Option<Throttle>) -> JobResult {
    let mut processes: Vec<_> =
        traffic.bystanders.iter().chain(&traffic.flood).copied().map(Process::new).collect();
    let bystanders = traffic.bystanders.len();
    let mut most_memory = 0;
    let is_over = |process: &Process| matches!(process.phase, JobPhase::Done | JobPhase::Failed);
    for now_ms in (0..LONGEST_MS).step_by(TICK_MS as usize) {
        let busy = share_the_cpus(&mut processes, traffic.cpus, now_ms);
        let memory = processes.iter().map(Process::memory).sum();
        most_memory = most_memory.max(memory);
        for (number, process) in processes.iter_mut().enumerate() {
            let Job { arrives_ms, cpu_ms, mishap, .. } = process.job;
            let is_killed =
                matches!(mishap, Some(Mishap::Killed(after_ms)) if now_ms >= arrives_ms + after_ms);
            let is_done = process.phase == JobPhase::Running && process.cpu_ms >= cpu_ms.into();
            if is_done
                || is_killed
                    && matches!(process.phase, JobPhase::Waiting | JobPhase::Held | JobPhase::Running)
            {
                if let Some(throttle) = &mut throttle {
                    throttle.end(process, is_done);
                }
                process.phase = JobPhase::Done;
                process.ended_ms = now_ms;
            }
            if is_over(process) && number >= bystanders && now_ms < BUSY_MS {
                *process = Process::new(Job { arrives_ms: now_ms + TICK_MS, mishap: None, ..process.job });
            }
            if process.phase == JobPhase::Due && now_ms >= process.job.arrives_ms && throttle.is_none() {
                process.start(now_ms);
            }
        }
        if let Some(throttle) = &mut throttle {
            throttle.tick(&mut processes, now_ms, busy, traffic.memory.saturating_sub(memory));
        }
        if processes[..bystanders].iter().all(is_over) {
            break;
        }
    }
    let took = |process: &Process| {
        (process.phase == JobPhase::Done).then(|| process.ended_ms - process.job.arrives_ms)
    };
    JobResult { took_ms: processes[..bystanders].iter().map(took).collect(), most_memory }
}

/// Runs one tick, and returns the share of the CPUs that was in use.
fn share_the_cpus(processes: &mut [Process], cpus: u32, now_ms: u32) -> f64 {
    let mut working: Vec<_> = processes.iter_mut().filter(|process| process.works(now_ms)).collect();
    working.sort_by(|one, other| one.job.pace.total_cmp(&other.job.pace));
    let mut left = f64::from(cpus);
    let count = working.len();
    for (served, process) in working.into_iter().enumerate() {
        let share = process.job.pace.min(left / (count - served) as f64);
        process.is_runnable = share < process.job.pace || process.job.pace == 1.0;
        process.cpu_ms += share * f64::from(TICK_MS);
        left -= share;
    }
    1.0 - left / f64::from(cpus)
}

/// The mean of the CPU use since it was last taken.
#[derive(Default)]
struct Meter {
    sum: f64,
    ticks: u32,
}

impl Meter {
    fn add(&mut self, busy: f64) -> Duration {
        self.sum += busy;
        self.ticks += 1;
        Duration::from_millis((self.ticks * TICK_MS).into())
    }

    fn take(&mut self) -> f64 {
        let Self { sum, ticks } = std::mem::take(self);
        sum / f64::from(ticks.max(1))
    }
}

/// Does what the waiters, the watcher and the runners do, with the default config.
pub struct Throttle {
    policy: Policy,
    shared: Shared,
    flows: Flows,
    seats: Seats,
    now: Moment,
    last_id: u64,
    cpus: f64,
    for_load: Meter,
    for_sample: Meter,
    has_news: bool,
    blindfold: Option<Blindfold>,
}

impl Throttle {
    pub fn new(traffic: &Traffic, blindfold: Option<Blindfold>) -> Self {
        let memory = if blindfold == Some(Blindfold::Room) { 0 } else { traffic.memory };
        let machine = Machine { cpus: traffic.cpus.into(), memory, search_engines: 0 };
        let mut throttle = Self {
            policy: Config::of_properties(b"").plan(&machine).policy,
            shared: Shared::zeroed(),
            flows: Flows::zeroed(),
            seats: Seats::default(),
            now: Moment(1),
            last_id: 0,
            cpus: machine.cpus,
            for_load: Meter::default(),
            for_sample: Meter::default(),
            has_news: false,
            blindfold,
        };
        let strategy = throttle.rules().strategy;
        throttle.shared.pools[Pool::Hosting].controller.conform(&strategy);
        throttle.read_the_machine(LOAD_EVERY, Duration::ZERO, traffic.memory);
        throttle
    }

    fn rules(&self) -> &Rules {
        self.policy.rules(Pool::Hosting).unwrap()
    }

    fn hides(&self, what: Blindfold) -> bool {
        self.blindfold == Some(what)
    }

    /// Returns the answer, if the event has one.
    fn step(&mut self, event: Event) -> Option<Decision> {
        let table = Table { shared: &mut self.shared, flows: &mut self.flows, seats: &mut self.seats };
        self.has_news = !matches!(event, Event::Schedule);
        match machine::step(table, &self.policy, event, self.now).pop() {
            Some(Action::Answer(decision)) => Some(decision),
            _ => None,
        }
    }

    fn tick(&mut self, processes: &mut [Process], now_ms: u32, busy: f64, available: u64) {
        self.now = Moment(1 + u64::from(now_ms) * 1000);
        let is_due = |process: &Process| process.phase == JobPhase::Due && now_ms >= process.job.arrives_ms;
        // With no daemon, only an arrival or a waiter looks at the machine.
        let is_attended = self.seats.queued(Pool::Hosting) > 0 || processes.iter().any(is_due);
        let since_load = self.for_load.add(busy);
        let since_sample = self.for_sample.add(busy);
        if is_attended {
            self.read_the_machine(since_load, since_sample, available);
            self.measure(processes);
        }
        for process in processes.iter_mut() {
            match process.phase {
                JobPhase::Due if is_due(process) => self.arrive(process, now_ms),
                JobPhase::Running => self.review(process, now_ms),
                _ => {}
            }
        }
        if self.has_news {
            self.step(Event::Schedule);
        }
        for process in processes
            .iter_mut()
            .filter(|process| matches!(process.phase, JobPhase::Waiting | JobPhase::Held | JobPhase::Stopped))
        {
            let entry = self.seats[process.seat];
            match (process.phase, entry.state) {
                (JobPhase::Waiting | JobPhase::Held, state) if state != State::Waiting => {
                    self.ask(process, now_ms, false)
                }
                (_, State::Granted) if self.now.since(entry.since) > GRANT_LAPSES => {
                    self.step(Event::FellSilent(process.seat));
                }
                _ => {}
            }
        }
    }

    fn read_the_machine(&mut self, since_load: Duration, since_sample: Duration, available: u64) {
        if since_load >= LOAD_EVERY {
            let available = (!self.hides(Blindfold::Room)).then_some(available);
            self.shared.load.update(self.now, self.cpus, Some(self.for_load.take()), available, &self.seats);
            self.has_news = true;
        }
        let clients_wait = self.seats.queued(Pool::Hosting) > 0;
        if since_sample >= self.shared.pools[Pool::Hosting].controller.next_sample(self.rules(), clients_wait)
        {
            let seconds = Some(since_sample.as_secs_f64());
            let cpu = Some(self.for_sample.take());
            self.step(Event::Sampled(Sample { seconds, cpu, ..Sample::default() }));
        }
    }

    fn measure(&mut self, processes: &[Process]) {
        let holders = self.seats.holders().count();
        let mut has_measured = false;
        for process in processes.iter().filter(|process| process.phase == JobPhase::Running) {
            let entry = &self.seats[process.seat];
            let since = Duration::from_millis((entry.age_ms(self.now) - entry.measured_at_ms).into());
            if measure_every(entry, self.rules(), holders).is_some_and(|every| since >= every) {
                let is_runnable = process.is_runnable || self.hides(Blindfold::Use);
                let cpu_ms = process.cpu_ms as u32;
                let memory = process.memory();
                let activity = if self.hides(Blindfold::Use) { self.now.0 as u32 } else { cpu_ms };
                let measurement = Some(Measurement { cpu_ms, memory, is_runnable, activity });
                self.step(Event::Measured { seat: process.seat, measurement, may_be_ended: true });
                has_measured = true;
            }
        }
        if has_measured {
            self.step(Event::Reviewed);
        }
    }

    fn arrive(&mut self, process: &mut Process, now_ms: u32) {
        let job = process.job;
        let (client, repo) = if self.hides(Blindfold::Turn) { (1, 1) } else { (job.client, job.repo) };
        let (kind, stage) =
            if job.is_a_pack { (Kind::Fetch, Stage::BuildPack) } else { (Kind::Push, Stage::Connect) };
        self.last_id += 1;
        self.step(Event::Arrived(Entry {
            kind,
            stage,
            flags: if job.is_a_pack { Flags::HOLDABLE } else { Flags::empty() },
            client,
            repo: repo.try_into().ok(),
            cost_key: job.repo * 20_011 + job.cpu_ms,
            least_ms: if self.hides(Blindfold::Size) { 16_000 } else { 0 },
            ..Entry::new(self.last_id, Pool::Hosting, State::Waiting, self.now)
        }));
        process.seat = self.seats.find(self.last_id).unwrap();
        self.ask(process, now_ms, true);
    }

    fn ask(&mut self, process: &mut Process, now_ms: u32, is_new: bool) {
        let seat = process.seat;
        let waited = Duration::from_millis((now_ms - process.job.arrives_ms).into());
        match self.step(Event::Asked { seat, waited, is_new, may_wait: true }).unwrap() {
            Decision::Admit => {
                self.step(Event::TookUp { seat, overhead_ms: 0 });
                process.start(now_ms);
            }
            Decision::Wait(_) if process.phase == JobPhase::Held => {}
            Decision::Wait(_) if process.job.mishap == Some(Mishap::Stopped) => {
                process.phase = JobPhase::Stopped
            }
            Decision::Wait(_) => process.phase = JobPhase::Waiting,
            Decision::Refuse(_) => {
                self.step(Event::Left(seat));
                process.phase = JobPhase::Failed;
            }
        }
    }

    /// What a runner does.
    fn review(&mut self, process: &mut Process, now_ms: u32) {
        let (seat, cpu_ms, memory) = (process.seat, process.cpu_ms as u32, process.memory());
        let is_past = |(cpu, most): (Duration, u64)| u128::from(cpu_ms) >= cpu.as_millis() || memory >= most;
        if self.seats[seat].allowance().is_some_and(is_past) {
            self.step(Event::Outgrew { seat, cpu_ms, memory });
            process.phase = JobPhase::Held;
            self.ask(process, now_ms, true);
        }
    }

    fn end(&mut self, process: &Process, is_done: bool) {
        let seat = process.seat;
        if is_done && process.job.is_a_pack {
            self.step(Event::Finished { seat, cpu_ms: process.job.cpu_ms, memory: process.memory() });
        }
        self.step(Event::Died(seat));
        self.step(Event::Left(seat));
    }
}
