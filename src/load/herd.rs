//! Many clients at once, with their server side measured from outside.

use std::fs;
use std::io;
use std::path::Path;
use std::process::{Child, Command};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::git::executable::{Program, inspect};
use crate::host::process::{family, is_upload_pack, usage};
use crate::sys::process::send;

/// Ends a client that this process has started, with all that is below it.
pub fn end_family(client: u32) {
    for pid in family(client).unwrap_or_else(|| vec![client]) {
        send(pid, nix::sys::signal::Signal::SIGTERM);
    }
}

struct Member {
    pid: u32,
    /// Gives the time that the client took, or `None` if the client failed.
    thread: JoinHandle<Option<Duration>>,
}

#[derive(Default)]
pub struct Herd {
    members: Vec<Member>,
    result: HerdResult,
}

#[derive(Clone, Debug, Default)]
pub struct HerdResult {
    /// The seconds that each successful client took, in rising order.
    pub seconds: Vec<f64>,
    pub failed: usize,
    /// How many packs were being built, at each look.
    pub packs_at_once: Vec<usize>,
    /// Anonymous memory of the whole server side, waiting shims included.
    pub peak_memory: u64,
}

impl HerdResult {
    pub fn mean(&self) -> f64 {
        self.seconds.iter().sum::<f64>() / self.seconds.len() as f64
    }

    /// The time within which `share` of the clients were done.
    pub fn percentile(&self, share: f64) -> f64 {
        percentile(self.seconds.iter().copied(), share)
    }
}

/// The least of `values` that `share` of them do not exceed; not a number if there are none.
pub fn percentile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(values, 0.5)
}

impl Herd {
    /// Starts a client. `drive` talks to it on a thread, and says whether it got what it came for.
    pub fn spawn(
        &mut self,
        command: &mut Command,
        drive: impl FnOnce(&mut Child) -> bool + Send + 'static,
    ) -> io::Result<()> {
        let started = Instant::now();
        let mut child = command.spawn()?;
        let pid = child.id();
        let thread = std::thread::spawn(move || {
            let served = drive(&mut child);
            (child.wait().is_ok_and(|status| status.success()) && served).then(|| started.elapsed())
        });
        self.members.push(Member { pid, thread });
        Ok(())
    }

    fn active(&self) -> impl Iterator<Item = u32> {
        self.members.iter().filter(|member| !member.thread.is_finished()).map(|member| member.pid)
    }

    pub fn remaining(&self) -> usize {
        self.active().count()
    }

    /// Measures the server side once, and returns how many packs are being built.
    pub fn measure(&mut self) -> usize {
        let server = |client: u32| {
            if is_upload_pack(client) {
                Some(client)
            } else {
                family(client)?.into_iter().find(|&pid| is_upload_pack(pid))
            }
        };
        let servers: Vec<u32> = self.active().filter_map(server).collect();
        // Below a fetch that waits there is only our own hook.
        let is_at_work = |pid: &u32| {
            let program = fs::read_link(format!("/proc/{pid}/exe"));
            program.is_ok_and(|path| inspect(Path::new(&path)) == Some(Program::Binary))
        };
        let is_building = |server: &&u32| family(**server).unwrap_or_default().iter().skip(1).any(is_at_work);
        let building = servers.iter().filter(is_building).count();
        let memory = servers.iter().filter_map(|&pid| Some(usage(pid)?.memory_bytes)).sum();
        self.result.packs_at_once.push(building);
        self.result.peak_memory = self.result.peak_memory.max(memory);
        building
    }

    /// Ends the clients that are still at work.
    pub fn stop(&self) {
        for client in self.active() {
            end_family(client);
        }
    }

    /// Waits for every client.
    pub fn finish(mut self) -> HerdResult {
        for member in self.members {
            match member.thread.join() {
                Ok(Some(time)) => self.result.seconds.push(time.as_secs_f64()),
                _ => self.result.failed += 1,
            }
        }
        self.result.seconds.sort_by(f64::total_cmp);
        self.result
    }
}
