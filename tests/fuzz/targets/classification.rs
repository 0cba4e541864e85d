#![no_main]

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use git_throttle::git::invocation::Invocation;
use git_throttle::git::pkt_line::is_cheap_request;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let argv: Vec<OsString> =
        bytes.split(|&byte| byte == 0).map(|word| OsString::from_vec(word.into())).collect();
    if let Some(call) = Invocation::parse(&argv) {
        assert!(call.subcommand == 0 || argv[call.subcommand] == call.service.name());
    }
    // An answer that was given for the start of a request must stand for the whole.
    if let Some(early) = is_cheap_request(&bytes[..bytes.len() / 2], true) {
        assert_eq!(is_cheap_request(bytes, true), Some(early));
    }
});
