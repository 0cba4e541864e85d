#![no_main]

use git_throttle::config::{Config, Machine};
use git_throttle::policy::budget::Balance;
use git_throttle::policy::pattern::Requester;
use git_throttle::sys::clock::Moment;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The bytes as a file, and as the value of each key of a budget.
    let text = String::from_utf8_lossy(bytes);
    let rules =
        ["cpu", "clones", "bytes"].map(|key| format!("[[class]]\nname = '{key}'\nbudget.{key} = '{text}'"));
    for file in [bytes, rules.join("\n").as_bytes()] {
        let config = Config::of_toml(file);
        config.explain(&Machine { cpus: 4.0, memory: 8 << 30, search_engines: 0 });
        let classes = config.classes(None);
        classes.of(&Requester::called("192.0.2.1"), 4.0);
        for budget in classes.rules.iter().filter_map(|rule| rule.budget.as_ref()) {
            // A budget that has not been drawn on lets a clone in.
            let balance: Balance = bytemuck::Zeroable::zeroed();
            assert_eq!(budget.overdraft(&balance, true, Moment(1)), None);
        }
    }
});
