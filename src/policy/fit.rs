//! Fitting one pack to the host. Git's search for deltas takes a thread for each of the machine's CPUs, and each thread holds
//! ten files whatever their size.

/// With this much memory, git is left to take what it likes.
const ROOMY: u64 = 8 << 30;
/// A second thread is started only if each can have this much.
const LEAST_FOR_A_THREAD: u64 = 256 << 20;

/// Git's settings for a pack, on a host that has `memory` free for all our work, and `cpus` of the machine's `all_cpus`.
pub fn settings(memory: u64, cpus: f64, all_cpus: u64) -> Vec<(&'static str, u64)> {
    // Git keeps to the limit only between two files, and meanwhile takes over three times a file's size.
    let for_windows = memory / 2;
    let share = cpus.ceil() as u64;
    let threads = if memory < ROOMY { share.min(for_windows / LEAST_FOR_A_THREAD) } else { share }.max(1);
    let window_memory = (for_windows / threads.min(all_cpus)).max(1);
    let all =
        [("pack.threads", threads, threads < all_cpus), ("pack.windowmemory", window_memory, memory < ROOMY)];
    all.into_iter().filter(|&(.., is_needed)| is_needed).map(|(key, value, _)| (key, value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_that_lacks_memory_or_some_of_its_cpus_gets_any() {
        assert_eq!(settings(8 << 30, 4.0, 4), []);
        assert_eq!(settings(8 << 30, 1.5, 64), [("pack.threads", 2)]);
        assert_eq!(settings(4 << 30, 2.0, 2), [("pack.windowmemory", 1 << 30)]);
        assert_eq!(settings(256 << 20, 2.0, 2), [("pack.threads", 1), ("pack.windowmemory", 128 << 20)]);
    }
}
