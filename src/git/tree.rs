//! Comparing commits, in the repository in the current folder.

use std::process::Stdio;

use crate::sys::process::Launch;

fn ask(command: &[&str], commits: &[&str]) -> Option<Vec<u8>> {
    let words = [&["git", "--no-replace-objects"], command, &["--end-of-options"], commits].concat();
    let mut git = Launch::of(words.into_iter().map(Into::into).collect()).child();
    let output = git.stdin(Stdio::null()).stderr(Stdio::null()).output().ok()?;
    output.status.success().then_some(output.stdout)
}

fn count(command: &str, commits: &[&str]) -> Option<u64> {
    let names = ask(&[command, "-r", "-z", "--name-only"], commits)?;
    Some(names.iter().filter(|&&byte| byte == 0).count() as u64)
}

pub fn count_files(commit: &str) -> Option<u64> {
    count("ls-tree", &[commit])
}

pub fn count_changed_files(from: &str, to: &str) -> Option<u64> {
    count("diff-tree", &[from, to])
}

/// By the commits' dates. A tie counts as newer.
pub fn is_newer(commit: &str, other: &str) -> bool {
    ask(&["rev-list", "--no-walk=sorted"], &[commit, other])
        .is_some_and(|list| list.starts_with(commit.as_bytes()))
}
