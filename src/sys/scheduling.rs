//! A thread's share of the CPU. If a change fails, the thread goes on as it was.

use std::time::Duration;

use rustix::process::{Pid, getpriority_process, setpriority_process};

pub fn niceness(thread: u32) -> i32 {
    getpriority_process(Pid::from_raw(thread as i32)).unwrap_or(0)
}

pub fn raise_niceness_to(thread: u32, wanted: i32) {
    if niceness(thread) < wanted {
        let _ = setpriority_process(Pid::from_raw(thread as i32), wanted);
    }
}

/// Returns false if the kernel refuses, as it does to all but root unless RLIMIT_NICE allows it.
pub fn lower_niceness_to(thread: u32, wanted: i32) -> bool {
    setpriority_process(Pid::from_raw(thread as i32), wanted) != Err(rustix::io::Errno::ACCESS)
}

/// Asks the scheduler for time slices of `length`, or for the usual ones if that is zero. Linux before 6.12 ignores the request.
pub fn set_time_slice(thread: u32, length: Duration) {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: 0,
        sched_flags: libc::SCHED_FLAG_KEEP_POLICY as u64,
        sched_nice: niceness(thread),
        sched_priority: 0,
        sched_runtime: length.as_nanos() as u64,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the attributes outlive the call, and give their own size.
    unsafe { libc::syscall(libc::SYS_sched_setattr, thread, &attributes, 0) };
}

/// This and [`schedule_as_idle`] ask the kernel directly, since musl's functions of these names always fail.
pub fn is_idle(thread: u32) -> bool {
    // SAFETY: it has no preconditions.
    unsafe { libc::syscall(libc::SYS_sched_getscheduler, thread) == libc::c_long::from(libc::SCHED_IDLE) }
}

pub fn schedule_as_idle(thread: u32) {
    let priority: libc::c_int = 0;
    // SAFETY: the kernel's `sched_param` is this one integer, which outlives the call.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, thread, libc::SCHED_IDLE, &priority) };
}
