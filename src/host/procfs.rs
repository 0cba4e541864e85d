//! Reading the kernel's text files.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The text of a kernel file. Process and mount names in it need not be UTF-8.
pub fn slurp(path: impl AsRef<Path>) -> Option<String> {
    let mut bytes = Vec::with_capacity(2048);
    // A FIFO in a file's place must not hold us up.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok()?;
    file.take(16 << 20).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

/// The number after `name` in lines such as `MemTotal: 1024 kB` or `anon 4096`.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(name)?.strip_prefix([':', ' '])?;
        rest.split_whitespace().next()?.parse().ok()
    })
}
