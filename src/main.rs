#![no_main]

git_throttle::entry_point!(start);

/// Acts as a shim or as the operator's command, by the name that it is called under.
fn start(argv: Vec<std::ffi::OsString>) -> u8 {
    git_throttle::sys::process::cpu_to_start();
    git_throttle::shim::dispatch::by_name(&argv).unwrap_or_else(|| git_throttle::cli::main(argv))
}
