#![no_main]

use git_throttle::config::{expression, value};

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(expression::evaluate(text, 4.0).ok().is_none_or(f64::is_finite));
    assert!(value::count(text, 4.0).ok().is_none_or(|count| count >= 1));
    assert!(value::share(text).ok().is_none_or(|share| (0.0..=1.0).contains(&share)));
    let _ = (value::time(text), value::size(text));
});
