//! Failures of real servers, replayed beside plain git: how long a bystander takes.

use std::fmt::Write as _;
use std::fs;
use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use git_throttle::git::pkt_line::packet;
use git_throttle::load::small_job::SmallJob;
use git_throttle::load::{Access, Herd, git};
use strum::{IntoStaticStr, VariantArray};

use crate::Bench;
use crate::client::{self, Repo};
use crate::report::{self, median};
use crate::run::{Contender, Server};
use crate::sized;

/// How long a flood has to settle, and how often the bystander is then timed.
const SETTLE: Duration = Duration::from_secs(3);
const TRIES: usize = 15;
const EMPTY_REPOS: u32 = 200;

#[derive(Clone, Copy, PartialEq, IntoStaticStr, VariantArray)]
enum Case {
    #[strum(serialize = "two packs of 16 s; a clone of 0.12 s")]
    LongClones,
    #[strum(serialize = "the same and a slow upload; a push with a hook of 0.3 s")]
    Hook,
    #[strum(serialize = "2,000 silent connections, with `cpus = 32`; a tiny clone")]
    Leaked,
    #[strum(serialize = "90 silent pollers of 200,000 refs; `ls-remote`")]
    Pollers,
    #[strum(serialize = "140 silent connections; a tiny clone from the same address")]
    OneAddress,
    #[strum(serialize = "24 clones at 32 KB/s; a clone of a 3 MB file")]
    SlowLinks,
    #[strum(serialize = "a clone whose hook is stuck, with the cache on; the same clone")]
    Stuck,
}

struct Subjects {
    long: Repo,
    short: Repo,
    large_file: Repo,
    tiny: Repo,
}

/// Clients that stay until this is dropped.
struct Flood {
    herd: Herd,
    /// The far ends of their inputs.
    inputs: Vec<PipeWriter>,
}

impl Flood {
    fn add_clone(&mut self, command: &mut Command, repo: &Repo, bytes_per_second: Option<f64>) -> Result<()> {
        let request = repo.clone_request();
        Ok(self.herd.spawn(command, move |server| client::fetch(server, &request, bytes_per_second))?)
    }

    /// Each reads the refs, sends `words`, and then says nothing more.
    fn add_silent(&mut self, commands: impl IntoIterator<Item = Command>, words: &[u8]) -> Result<()> {
        let (input, mut far_end) = io::pipe()?;
        for mut command in commands {
            let (mut output, near_end) = io::pipe()?;
            self.herd
                .spawn(command.stdin(input.try_clone()?).stdout(near_end).stderr(Stdio::null()), |_| true)?;
            drop(command);
            let mut refs = Vec::new();
            while !refs.ends_with(b"\n0000") && refs != b"0000" {
                let mut buffer = [0; 65536];
                let length = output.read(&mut buffer)?;
                ensure!(length > 0, "a connection was refused");
                refs.extend(&buffer[..length]);
            }
            far_end.write_all(words)?;
        }
        self.inputs.push(far_end);
        Ok(())
    }
}

impl Drop for Flood {
    fn drop(&mut self) {
        self.herd.stop();
        self.inputs.clear();
        std::mem::take(&mut self.herd).finish();
    }
}

fn write_script(bench: &Bench, name: &str, text: &str) -> io::Result<()> {
    fs::write(bench.rig.path(name), format!("#!/bin/sh\n{text}\n"))?;
    fs::set_permissions(bench.rig.path(name), PermissionsExt::from_mode(0o755))
}

/// A clone of `repo` on a server with a `packObjectsHook`.
fn through_the_hook(access: &Access, number: u32, repo: &Repo) -> Command {
    let mut command = client::serve(access, number, repo);
    command.env("GIT_CONFIG_GLOBAL", access.rig.path("hook.gitconfig"));
    command
}

impl Case {
    fn config(self) -> &'static str {
        match self {
            Self::Leaked => "cpus = 32",
            Self::Stuck => "hosting.timeout = 3\n[pack_objects_cache]\nenabled = true",
            _ => "",
        }
    }

    fn flood(self, bench: &Bench, server: &Server, subjects: &Subjects) -> Result<Flood> {
        let (mut flood, access) = (Flood { herd: Herd::default(), inputs: Vec::new() }, &server.access());
        let connection = |number: u32, name: &str| {
            let mut command = access.upload_pack(number);
            command.arg(name);
            command
        };
        match self {
            Self::LongClones | Self::Hook => {
                for number in 1..=2 {
                    flood.add_clone(
                        &mut client::serve(access, number, &subjects.long),
                        &subjects.long,
                        None,
                    )?;
                }
            }
            Self::Leaked => flood.add_silent(
                (0..2000).map(|n| connection(1, &format!("empty-{}.git", n % EMPTY_REPOS))),
                b"",
            )?,
            Self::Pollers => flood.add_silent((0..90).map(|n| connection(1 + n % 2, "polled.git")), b"")?,
            Self::OneAddress => flood.add_silent((0..140).map(|_| connection(0, "small.git")), b"")?,
            Self::SlowLinks => {
                for number in 1..=24 {
                    flood.add_clone(
                        &mut client::serve(access, number, &bench.bitmaps),
                        &bench.bitmaps,
                        Some(32e3),
                    )?;
                }
            }
            Self::Stuck => {
                flood.add_clone(
                    through_the_hook(access, 1, &subjects.tiny).env("STUCK", "1"),
                    &subjects.tiny,
                    None,
                )?;
            }
        }
        if self == Self::Hook {
            let mut upload = server.command(server.upload_pack().with_file_name("git-receive-pack"));
            upload.arg(bench.rig.path("empty-0.git"));
            let update =
                packet(&format!("{} {} refs/heads/main\0report-status", "0".repeat(40), "1".repeat(40)));
            flood.add_silent([upload], &[update.as_bytes(), b"0000PACK\0\0\0\x02\0\0\0\x09"].concat())?;
        }
        Ok(flood)
    }

    fn time_bystander(self, bench: &Bench, access: &Access, subjects: &Subjects) -> Result<f64> {
        match self {
            Self::LongClones => sized::time_clone(access, &subjects.short),
            Self::Hook => {
                write_script(bench, "pushed.git/hooks/update", "sleep 0.3")?;
                let seconds = SmallJob::Push.time(access);
                fs::remove_file(bench.rig.path("pushed.git/hooks/update"))?;
                seconds
            }
            Self::Leaked | Self::OneAddress => SmallJob::Clone.time(access),
            Self::Pollers => SmallJob::LsRemote.time(access),
            Self::SlowLinks => sized::time_clone(access, &subjects.large_file),
            Self::Stuck => {
                let started = Instant::now();
                let mut server = through_the_hook(access, 0, &subjects.tiny).spawn()?;
                let is_whole = client::fetch(&mut server, &subjects.tiny.clone_request(), None)
                    & server.wait()?.success();
                is_whole.then(|| started.elapsed().as_secs_f64()).context("a clone failed")
            }
        }
    }
}

fn set_up(bench: &Bench) -> Result<Subjects> {
    let rig = &bench.rig;
    let run = |line: &str| git(&rig.git, &rig.path(""), &line.split(' ').collect::<Vec<_>>());
    SmallJob::set_up(rig)?;
    for number in 0..EMPTY_REPOS {
        run(&format!("init -q --bare --template= empty-{number}.git"))?;
    }
    run("clone -q --bare small.git polled.git")?;
    let (tip, mut refs) =
        (run("-C small.git rev-parse HEAD")?, fs::read_to_string(rig.path("polled.git/packed-refs"))?);
    (0..200_000).try_for_each(|number| writeln!(refs, "{tip} refs/pull/{number:06}/head"))?;
    fs::write(rig.path("polled.git/packed-refs"), refs)?;

    run("clone -q small.git large-file")?;
    let mut content = vec![0; 3_000_000];
    fastrand::Rng::with_seed(1).fill(&mut content);
    fs::write(rig.path("large-file/file"), content)?;
    run("-C large-file -c user.name=Sample -c user.email=sample@example.com commit -q -a -m File")?;

    write_script(bench, "hook", "while [ -n \"$STUCK\" ]; do sleep 1; done; exec \"$@\"")?;
    fs::write(
        rig.path("hook.gitconfig"),
        format!("[uploadpack]\npackObjectsHook = {}\n", rig.path("hook").display()),
    )?;
    let [long, short] = sized::make_all(bench, [("long", 16.0), ("short", 0.12)])?;
    let [large_file, tiny] = ["large-file/.git", "small.git"].map(|name| Repo::at(rig, rig.path(name)));
    Ok(Subjects { long, short, large_file: large_file?, tiny: tiny? })
}

pub fn all(bench: &Bench) -> Result<()> {
    let subjects = &set_up(bench)?;
    let columns = ["", "Plain git: first try", "median", "git-throttle: first try", "median"];
    report::table("A bystander beside a flood, ms", &columns);
    for &case in Case::VARIANTS {
        let mut cells = vec![<&str>::from(case).to_owned()];
        let mut runs: [Vec<Vec<f64>>; 2] = Default::default();
        for _ in 0..bench.options.repeats {
            for (contender, runs) in
                [Contender::plain(), Contender::with("default", case.config())].iter().zip(&mut runs)
            {
                let server = Server::new(bench, contender)?;
                let _flood = case.flood(bench, &server, subjects)?;
                std::thread::sleep(SETTLE);
                let tries = (0..TRIES).map(|_| case.time_bystander(bench, &server.access(), subjects));
                runs.push(tries.collect::<Result<_>>()?);
            }
        }
        for runs in runs {
            let medians = [median(runs.iter().map(|tries| tries[0])), median(runs.concat())];
            cells.extend(medians.map(|seconds| format!("{:.1}", seconds * 1e3)));
        }
        report::row(cells);
    }
    Ok(())
}
