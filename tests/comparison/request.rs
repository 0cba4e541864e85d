//! What git's client says for each job. Writing that out here costs the machine next to nothing, where real clients would
//! use more CPU than the server.

use std::collections::BTreeSet;

use git_throttle::git::pkt_line::packet;

use super::author;
use super::job::Job;
use super::templates::{State, Template};

pub const FLUSH: &str = "0000";
const DELIMITER: &str = "0001";
pub const AGENT: &str = "git/2.47.3";
const FETCH_OPTIONS: [&str; 4] = ["thin-pack", "no-progress", "include-tag", "ofs-delta"];

pub enum Script<'a> {
    /// The messages that follow the server's first. Each has a reply.
    UploadPack(Vec<String>),
    ReceivePack {
        commands: String,
        pack: &'a [u8],
    },
    UploadArchive(String),
    /// The page's name, and its query.
    Page(&'static str, String),
}

impl<'a> Script<'a> {
    pub fn new(job: Job, variant: usize, template: &'a Template, state: &State, is_protocol_2: bool) -> Self {
        let commit = &state.commits[variant % state.commits.len()];
        let page = |name| Self::Page(name, format!("{commit}:{}", author::path(0)));
        match job {
            Job::Listing if is_protocol_2 => Self::UploadPack(vec![list_refs(job)]),
            Job::Listing => Self::UploadPack(Vec::new()),
            Job::Push => {
                let (old, new) = ("0".repeat(commit.len()), &template.states[0].commits[0]);
                let update =
                    packet(&format!("{old} {new} refs/heads/main\0 report-status side-band-64k quiet"));
                Self::ReceivePack { commands: update + FLUSH, pack: &template.pack }
            }
            Job::Archive => {
                let format = ["zip", "tar.gz"][variant % 2];
                Self::UploadArchive(
                    lines([format!("argument --format={format}"), format!("argument {commit}")]) + FLUSH,
                )
            }
            Job::SearchPage => page("search"),
            Job::LogPage => page("log"),
            Job::BlamePage => page("blame"),
            _ if is_protocol_2 => {
                Self::UploadPack(vec![list_refs(job), Fetch::new(job, variant, state).in_protocol_2()])
            }
            _ => Self::UploadPack(vec![Fetch::new(job, variant, state).in_protocol_0()]),
        }
    }
}

fn lines<T: AsRef<str>>(lines: impl IntoIterator<Item = T>) -> String {
    lines.into_iter().map(|line| packet(&format!("{}\n", line.as_ref()))).collect()
}

fn command(name: &str, arguments: &str) -> String {
    let head = lines([format!("command={name}"), format!("agent={AGENT}"), "object-format=sha1".into()]);
    [&head, DELIMITER, arguments, FLUSH].concat()
}

fn list_refs(job: Job) -> String {
    let prefixes: &[&str] = match job {
        Job::Listing | Job::Mirror => &[],
        _ => &["ref-prefix HEAD", "ref-prefix refs/heads/", "ref-prefix refs/tags/"],
    };
    command("ls-refs", &lines(["peel", "symrefs"].iter().chain(prefixes)))
}

#[derive(Default)]
struct Fetch<'a> {
    wants: BTreeSet<&'a str>,
    /// The lines that narrow it down.
    limits: Vec<String>,
    have: Option<&'a str>,
}

impl<'a> Fetch<'a> {
    fn new(job: Job, variant: usize, state: &'a State) -> Self {
        let under = |prefixes: &'static [&str]| {
            let refs =
                state.refs.iter().filter(|(name, _)| prefixes.iter().any(|start| name.starts_with(start)));
            refs.map(|(_, object)| object.as_str())
        };
        let commit = |back: usize| state.commits[back % state.commits.len()].as_str();
        let quarter = state.commits.len() / 4;
        let (tip, recent, old) =
            (commit(0), commit(1 + variant % quarter), commit(quarter + variant % quarter));
        let clone = Self { wants: under(&["refs/heads/", "refs/tags/"]).collect(), ..Self::default() };
        let of = |object: &'a str| Self { wants: [object].into(), ..Self::default() };
        let depth = |depth: u32| format!("deepen {depth}");
        let shallow = |commit: &str| format!("shallow {commit}");
        let filter = |filter: &str| vec![format!("filter {filter}")];
        match job {
            Job::Clone => clone,
            Job::Mirror => Self { wants: under(&["refs/"]).collect(), ..clone },
            Job::SingleBranch => {
                let branches: Vec<&str> = under(&["refs/heads/"]).collect();
                of(branches[variant % branches.len()])
            }
            Job::Shallow => Self { limits: vec![depth(1)], ..of(commit(variant)) },
            Job::Incremental => Self { have: Some(recent), ..of(tip) },
            Job::Backlog => Self { have: Some(old), ..of(tip) },
            Job::CatchUp => Self { limits: vec![shallow(old), depth(1)], have: Some(old), ..of(tip) },
            Job::Deepen => {
                let own = commit(variant);
                Self { limits: vec![shallow(own), depth(100)], have: Some(own), ..of(own) }
            }
            Job::Blobless => Self { limits: filter("blob:none"), ..clone },
            Job::Treeless => Self { limits: filter("tree:0"), ..clone },
            Job::Checkout => Self {
                wants: state.blobs.iter().map(String::as_str).collect(),
                limits: filter("blob:none"),
                have: None,
            },
            _ => unreachable!("{job} is no fetch"),
        }
    }

    fn wants(&self) -> Vec<String> {
        self.wants.iter().map(|object| format!("want {object}")).collect()
    }

    fn ending(&self) -> String {
        lines(self.have.map(|commit| format!("have {commit}"))) + &lines(["done"])
    }

    fn in_protocol_2(&self) -> String {
        command(
            "fetch",
            &[lines(FETCH_OPTIONS), lines(&self.limits), lines(self.wants()), self.ending()].concat(),
        )
    }

    fn in_protocol_0(&self) -> String {
        let mut wants = self.wants();
        wants[0] +=
            &format!(" multi_ack_detailed side-band-64k filter {} agent={AGENT}", FETCH_OPTIONS.join(" "));
        [lines(wants), lines(&self.limits), FLUSH.into(), self.ending()].concat()
    }
}
