use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use tempfile::TempDir;

const STOP: u64 = u64::MAX;

/// A `/proc` whose load the test sets, so that other tests' load cannot disturb it.
pub struct Machine {
    proc: TempDir,
    cpu_percent: Arc<AtomicU64>,
    clock: Option<JoinHandle<()>>,
}

fn replace(path: PathBuf, text: String) {
    let fresh = path.with_extension("new");
    super::write(&fresh, text);
    fs::rename(fresh, path).unwrap();
}

impl Machine {
    /// Idle, with 64 GiB free.
    pub fn new() -> Self {
        let (proc, cpu_percent) = (TempDir::new_in("/dev/shm").unwrap(), Arc::new(AtomicU64::new(0)));
        let (stat, percent) = (proc.path().join("stat"), Arc::clone(&cpu_percent));
        replace(stat.clone(), "cpu  0 0 0 1 0 0 0 0 0 0\n".into());
        let clock = std::thread::spawn(move || {
            let (mut busy, mut idle) = (0, 1);
            while let share @ 0..=100 = percent.load(Ordering::Relaxed) {
                (busy, idle) = (busy + share, idle + 100 - share);
                replace(stat.clone(), format!("cpu  {busy} 0 0 {idle} 0 0 0 0 0 0\n"));
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        let machine = Self { proc, cpu_percent, clock: Some(clock) };
        machine.memory(65536, 65536);
        machine
    }

    /// Config lines that make it the machine, with two CPUs.
    pub fn config(&self) -> String {
        format!("proc = {:?}\ncpus = 2\n", self.proc.path())
    }

    pub fn cpu(&self, percent: u64) {
        self.cpu_percent.store(percent, Ordering::Relaxed);
    }

    pub fn memory(&self, total_mib: u64, available_mib: u64) {
        self.set(
            "meminfo",
            &format!("MemTotal: {} kB\nMemAvailable: {} kB\n", total_mib << 10, available_mib << 10),
        );
    }

    pub fn set(&self, file: &str, text: &str) {
        replace(self.proc.path().join(file), text.into());
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.cpu(STOP);
        let _ = self.clock.take().unwrap().join();
    }
}
