//! Keeping a panic of ours from reaching the client or stopping git.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

/// Turns a panic into an error. Debug builds can be made to panic at a named `step`, for the tests.
pub fn surviving<T>(step: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let work = || {
        let injected = cfg!(debug_assertions)
            && std::env::var_os("GIT_THROTTLE_TEST_PANIC").is_some_and(|at| at == step);
        assert!(!injected, "injected");
        work()
    };
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(anyhow!("a bug in git-throttle: panic during {step}: {}", text.unwrap_or("no message")))
    })
}

/// Readies a process that will hand its streams and signals on to another program.
pub fn prepare_process() {
    super::fd::plug_closed_streams();
    super::signal::shield();
    // A client has no use for a panic's text. Once there is a config to name the log, it goes there.
    std::panic::set_hook(Box::new(|_| {}));
}
