//! Counting the files of commits, in the repository in the current folder.

use std::process::Stdio;

use crate::sys::process::Launch;

fn count(command: &[&str], commits: &[&str]) -> Option<u64> {
    let options = ["-r", "-z", "--name-only", "--end-of-options"];
    let words = [&["git", "--no-replace-objects"], command, &options, commits].concat();
    let mut git = Launch::of(words.into_iter().map(Into::into).collect()).child();
    let output = git.stdin(Stdio::null()).stderr(Stdio::null()).output().ok()?;
    output.status.success().then(|| output.stdout.iter().filter(|&&byte| byte == 0).count() as u64)
}

pub fn count_files(commit: &str) -> Option<u64> {
    count(&["ls-tree"], &[commit])
}

pub fn count_changed_files(from: &str, to: &str) -> Option<u64> {
    count(&["diff-tree"], &[from, to])
}
