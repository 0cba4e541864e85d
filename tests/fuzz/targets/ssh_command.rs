#![no_main]

use git_throttle::git::ssh_command::{SshCommand, parse};
use git_throttle::text::quote;

libfuzzer_sys::fuzz_target!(|command: &[u8]| {
    // Git's quoting has one spelling for each path, except that `!` may stand unescaped.
    if let Ok(SshCommand::Git(service, path)) = parse(command) {
        assert!(!path.as_encoded_bytes().starts_with(b"-"));
        let again = [service.program().as_bytes(), b" ", &quote(path.as_encoded_bytes())].concat();
        assert_eq!(parse(&again), Ok(SshCommand::Git(service, path)));
    }
});
