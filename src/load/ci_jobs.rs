//! Fetches as CI makes them, from clients that cost next to nothing, and what the server spends on them.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::prctl::set_child_subreaper;

use super::access::Access;
use super::git::git;
use super::herd::end_family;
use crate::git::pkt_line::packet;
use crate::sys::fd;
use crate::sys::process::children_cpu;

#[derive(Clone, Copy)]
pub struct ServerCost {
    pub cpu_seconds: f64,
    pub bytes: u64,
}

/// What one job sends in protocol 2, on each of its connections in turn.
pub type Connections = Vec<Vec<u8>>;

/// A job of one request. Each of `lines` is an argument such as `want ID`.
pub fn request(lines: &[String]) -> Connections {
    let is_sha256 = lines.iter().any(|line| line.starts_with("want ") && line.len() > 64);
    let format = if is_sha256 { packet("object-format=sha256") } else { String::new() };
    let usual = ["thin-pack", "ofs-delta", "include-tag", "no-progress"].into_iter();
    let arguments: String =
        usual.chain(lines.iter().map(String::as_str)).chain(["done"]).map(packet).collect();
    vec![format!("{}{format}0001{arguments}0000", packet("command=fetch")).into()]
}

/// The last `count` commits of `repo`, the oldest first.
pub fn last_commits(program: &Path, repo: &Path, count: usize) -> Result<Vec<String>> {
    let list =
        git(program, repo, &["rev-list", "--first-parent", "--reverse", &format!("-{count}"), "HEAD"])?;
    Ok(list.lines().map(str::to_owned).collect())
}

pub fn at_depth_1(commit: &String) -> Connections {
    request(&[format!("want {commit}"), "deepen 1".into()])
}

/// Returns the bytes that came back.
fn connect(mut command: Command, input: &[u8], stop: &AtomicBool) -> Result<u64> {
    let mut server =
        command.env("GIT_PROTOCOL", "version=2").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut requests = server.stdin.take().context("no pipe")?;
    let mut reply = server.stdout.take().context("no pipe")?;
    let mut buffer = vec![0; 65536];
    let mut bytes = 0;
    std::thread::scope(|scope| {
        // The last flush says goodbye.
        scope.spawn(|| requests.write_all(&[input, b"0000"].concat()));
        while !stop.load(Ordering::Relaxed) {
            if fd::readable(reply.as_fd(), Duration::from_millis(200)) {
                match reply.read(&mut buffer)? {
                    0 => return Ok(()),
                    length => bytes += length as u64,
                }
            }
        }
        end_family(server.id());
        bail!("interrupted")
    })?;
    ensure!(server.wait()?.success(), "a fetch failed");
    Ok(bytes)
}

/// Runs all `jobs` at once. The CPU time includes whatever outlives them, so this process must have no other child.
pub fn serve(access: &Access, repo: &Path, jobs: &[Connections], stop: &AtomicBool) -> Result<ServerCost> {
    set_child_subreaper(true)?;
    let before = children_cpu();
    let run = |client: u32, job: &Connections| {
        let send = |input: &Vec<u8>| {
            let mut command = access.upload_pack(client);
            command.arg(repo);
            connect(command, input, stop)
        };
        job.iter().map(send).sum::<Result<u64>>()
    };
    let bytes = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (1..).zip(jobs).map(|(client, job)| scope.spawn(move || run(client, job))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .sum::<Result<u64>>()
    });
    while nix::sys::wait::wait().is_ok() {}
    set_child_subreaper(false)?;
    Ok(ServerCost { cpu_seconds: (children_cpu() - before).as_secs_f64(), bytes: bytes? })
}
