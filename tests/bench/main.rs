//! The benchmark: `cargo bench`. It prints Markdown tables, and draws a plot of the heavy clones.
//! `docs/performance.md` has the method and the results.
#![allow(clippy::print_stdout, clippy::print_stderr)]

mod cache;
mod classes;
mod client;
mod compare;
#[path = "../comparison/mod.rs"]
mod comparison;
mod cost;
mod fleet;
mod forge;
mod heavy;
mod history;
mod hog;
mod host;
mod plot;
mod report;
mod run;
mod seeds;
mod sized;
mod small;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, ValueEnum};
use comparison::account::become_ordinary;
use git_throttle::git::executable::RealGit;
use git_throttle::load::{Rig, sample};

const BINARY: &str = env!("CARGO_BIN_EXE_git-throttle");
const COMMITS: u32 = 17_500;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Every other part but `compare`
    All,
    /// Drawn workloads beside plain git; this runs alone
    Compare,
    Small,
    Hog,
    Heavy,
    Cache,
    Fleet,
    Forge,
    Seeds,
    Overhead,
    Classes,
    History,
    Cost,
    Queue,
}

#[derive(Parser)]
pub struct Options {
    /// What to measure [default: the README's figures, with one run each]
    parts: Vec<Part>,
    /// The kind of host to imitate. All but the first need root [default: one-group for root]
    #[arg(long, default_value = if nix::unistd::geteuid().is_root() { "one-group" } else { "autogroups" }, hide_default_value = true)]
    host: host::Host,
    /// A repository of your own, which is only read
    #[arg(long)]
    repo: Option<PathBuf>,
    #[arg(long, default_value_t = 48)]
    clients: usize,
    #[arg(long, default_value_t = 3)]
    repeats: usize,
    /// For `fleet`: how many commits arrive
    #[arg(long, default_value_t = 24, value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(3..))]
    commits: usize,
    /// Only these contenders, such as `default,fixed 2`
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// For `small`: only these storms, such as `clones,polls`
    #[arg(long, value_delimiter = ',')]
    storms: Vec<String>,
    /// Where the plots go
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    comparing: compare::Comparing,
}

impl Options {
    /// With no part named, they are narrowed to what the README shows.
    fn read() -> Self {
        let mut options = Self::parse();
        if options.parts.contains(&Part::Compare) && options.parts.len() > 1 {
            Self::command().error(ErrorKind::ArgumentConflict, "`compare` runs alone").exit();
        }
        if options.parts.contains(&Part::All) {
            options.parts = Part::value_variants().to_vec();
        } else if options.parts.is_empty() {
            options.parts =
                vec![Part::Small, Part::Heavy, Part::Hog, Part::Cache, Part::Cost, Part::Fleet, Part::Forge];
            options.repeats = 1;
            options.storms = vec!["shallow fetches".into()];
            options.only = ["plain git", "default", "git-throttle"].map(String::from).into();
        }
        options
    }

    fn wants(&self, contender: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|name| name == contender)
    }
}

pub struct Bench {
    pub options: Options,
    pub binary: PathBuf,
    pub rig: Rig,
    pub cpus: u32,
    pub plain: client::Repo,
}

fn main() -> Result<()> {
    let options = Options::read();
    // A copy, as every installer makes: the linker's own output lies in the page cache in smaller pieces.
    let installed = tempfile::tempdir()?;
    let binary = installed.path().join("git-throttle");
    fs::copy(options.comparing.binary.as_deref().unwrap_or(Path::new(BINARY)), &binary)?;
    options.host.imitate()?;
    if options.parts == [Part::Compare] {
        compare::raise_priority();
        become_ordinary(&[installed.path()])?;
        // That account may not be able to enter the checkout.
        std::env::set_current_dir(installed.path())?;
        return compare::all(&options.comparing, options.host, &binary);
    }
    fs::create_dir_all(&options.out)?;
    become_ordinary(&[installed.path(), &options.out])?;
    // SAFETY: there is no other thread yet.
    #[allow(unsafe_code)]
    unsafe {
        std::env::set_var("HOME", installed.path());
    }
    let rig = Rig::new(&binary, &RealGit::on_path().context("no git")?)?;
    let git = |folder: &Path, arguments: &[&str]| git_throttle::load::git(&rig.git, folder, arguments);
    let plain = rig.path("plain.git");
    eprintln!("preparing the repositories");
    match &options.repo {
        // That part makes its own.
        _ if options.parts == [Part::Fleet] => sample::make(&rig.git, &plain, 10)?,
        Some(own) => {
            _ = git(
                Path::new("."),
                &["clone", "-q", "--bare", "--no-local", &own.to_string_lossy(), &plain.to_string_lossy()],
            )?
        }
        None => sample::make(&rig.git, &plain, COMMITS)?,
    }
    let size = git(&plain, &["count-objects", "-vH"])?;
    let facts: Vec<&str> =
        size.lines().filter(|line| line.starts_with("in-pack") || line.starts_with("size-pack")).collect();
    let cpus = std::thread::available_parallelism()?.get() as u32;
    println!(
        "{}, {}, {cpus} CPUs, {} clients; repository {}",
        git(&plain, &["--version"])?,
        <&str>::from(options.host),
        options.clients,
        facts.join(", ")
    );

    let plain = client::Repo::at(&rig, plain)?;
    let bench = Bench { options, binary, rig, cpus, plain };
    for part in &bench.options.parts {
        match part {
            Part::All | Part::Compare => Ok(()),
            Part::Small => small::all(&bench),
            Part::Hog => hog::clone_beside_it(&bench),
            Part::Heavy => heavy::clones(&bench),
            Part::Cache => cache::herd(&bench),
            Part::Fleet => fleet::all(&bench),
            Part::Forge => forge::crawled(&bench),
            Part::Seeds => seeds::all(&bench),
            Part::Overhead => seeds::overhead(&bench),
            Part::Classes => classes::all(&bench),
            Part::History => history::reading(&bench),
            Part::Cost => cost::uncontended(&bench),
            Part::Queue => cost::queue(&bench),
        }?;
    }
    Ok(())
}
