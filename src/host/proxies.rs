//! The time-outs of nginx and Apache in front of a server. A client that is queued may be sent nothing, and they would then
//! give up on a clone that plain git serves.

use std::path::PathBuf;
use std::time::Duration;

use super::nginx::{self, Pass};
use super::servers::{Server, Software, config_text, ini_value, web_files};
use crate::text;

/// The default of both.
const USUAL: Duration = Duration::from_secs(60);
const MARGIN: Duration = Duration::from_secs(30);

struct Timeout {
    proxy: Software,
    file: PathBuf,
    /// The line that sets it; `None` if it has its default.
    line: Option<String>,
    length: Duration,
    /// What comes before a number of seconds, to set it.
    setting: String,
}

/// What to change, for each time-out in front of `server` that is no longer than `wait`.
pub fn too_impatient(server: &Server, wait: Duration) -> Vec<String> {
    let enough = wait.saturating_add(MARGIN).as_secs();
    let task = |Timeout { proxy, file, line, length, setting }| {
        let new = format!("{setting}{enough}{}", if proxy == Software::Nginx { "s;" } else { "" });
        let change = line.map_or(format!("add `{new}` where it hands requests on"), |old| {
            format!("put `{new}` in place of `{old}`")
        });
        format!(
            "{} gives up on a queued client after {}, and one may wait for {}: in {}, {change}",
            proxy.name(),
            text::duration(length),
            text::duration(wait),
            file.display()
        )
    };
    let mut tasks: Vec<String> =
        in_front_of(server).into_iter().filter(|timeout| timeout.length <= wait).map(task).collect();
    tasks.dedup();
    tasks
}

fn in_front_of(server: &Server) -> Vec<Timeout> {
    let of_nginx = |is_for_it: &dyn Fn(&str) -> bool| -> Vec<Timeout> {
        let passes = nginx::passes().into_iter();
        passes.filter(|pass| pass.words.iter().any(|word| is_for_it(word))).filter_map(timeout_of).collect()
    };
    match server.software {
        Software::Ssh | Software::Gitolite => Vec::new(),
        Software::Nginx | Software::Apache if !server.leads_to_us => Vec::new(),
        Software::Nginx => of_nginx(&|word| server.program == *word),
        Software::Apache => vec![of_apache(server.file.clone(), "CGIDScriptTimeout")],
        Software::Gitea => {
            let address = address_of_forge(server);
            let names_it = |word: &str| {
                word.split_once(&address)
                    .is_some_and(|(_, rest)| !rest.starts_with(|next: char| next.is_ascii_digit()))
            };
            of_nginx(&names_it).into_iter().chain(of_apaches_proxies(&names_it)).collect()
        }
    }
}

/// Its socket, or its port after a colon.
fn address_of_forge(server: &Server) -> String {
    let text = config_text(&server.file).unwrap_or_default();
    let socket = ini_value(&text, "server", "HTTP_ADDR").filter(|address| address.starts_with('/'));
    socket.map_or_else(
        || format!(":{}", ini_value(&text, "server", "HTTP_PORT").unwrap_or("3000")),
        str::to_owned,
    )
}

/// A bare number is in seconds.
fn length(value: &str) -> Option<Duration> {
    value.parse().map(Duration::from_secs).ok().or_else(|| text::parse_duration(value))
}

fn timeout_of(pass: Pass) -> Option<Timeout> {
    let setting = format!("{}_read_timeout ", pass.protocol);
    let (file, line, length) = match pass.read_timeout {
        Some((file, value)) => (file, Some(format!("{setting}{value};")), length(&value)?),
        None => (pass.file, None, USUAL),
    };
    Some(Timeout { proxy: Software::Nginx, file, line, length, setting })
}

/// Each line of Apache's config that starts with `name`, with its file.
fn lines_of_apache(name: &str) -> Vec<(PathBuf, String)> {
    let is_wanted =
        |line: &&str| line.split_whitespace().next().is_some_and(|first| first.eq_ignore_ascii_case(name));
    let files = web_files(Software::Apache);
    let lines =
        files.iter().flat_map(|(file, text)| text.lines().filter(is_wanted).map(move |line| (file, line)));
    lines.map(|(file, line)| (file.clone(), line.trim().to_owned())).collect()
}

/// The time-out `name` for what `file` sets up. Without it, the general `Timeout` applies.
fn of_apache(file: PathBuf, name: &str) -> Timeout {
    let value = |line: &str| length(line.split_whitespace().nth(1)?);
    let nearest = |name: &str| lines_of_apache(name).into_iter().max_by_key(|(other, _)| *other == file);
    let general = nearest("Timeout").and_then(|(_, line)| value(&line)).unwrap_or(USUAL);
    let own = nearest(name);
    let length = own.as_ref().and_then(|(_, line)| value(line)).unwrap_or(general);
    let (file, line) = own.map_or((file.clone(), None), |(file, line)| (file, Some(line)));
    Timeout { proxy: Software::Apache, file, line, length, setting: format!("{name} ") }
}

fn of_apaches_proxies(names_it: &dyn Fn(&str) -> bool) -> Vec<Timeout> {
    const OPTION: &str = "timeout=";
    let of_line = |(file, line): (PathBuf, String)| {
        let Some(option) = line.split_whitespace().find(|word| word.starts_with(OPTION)) else {
            return Some(of_apache(file, "ProxyTimeout"));
        };
        let length = length(&option[OPTION.len()..])?;
        Some(Timeout {
            proxy: Software::Apache,
            file,
            line: Some(option.into()),
            length,
            setting: OPTION.into(),
        })
    };
    lines_of_apache("ProxyPass").into_iter().filter(|(_, line)| names_it(line)).filter_map(of_line).collect()
}
