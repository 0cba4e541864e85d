//! `config`: every setting in force, and where it came from.

use std::io::Write;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::common::{FAULTY, print_json, warn};
use super::target::existing_repo;
use crate::cache::Store;
use crate::config::{Mode, Plan, Setting};
use crate::control::pausing::NO_BACKUPS;
use crate::policy::budget::Budget;
use crate::policy::class::{Membership, Rule};
use crate::policy::pattern::Requester;
use crate::policy::pool::Pool;
use crate::policy::rules::{UNLIMITED, reported};
use crate::setup::Setup;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    request: Option<SampleRequest>,
}

/// With any of these, it says only which class such a request would get.
#[derive(clap::Args)]
#[command(next_help_heading = "To see which class a request would get")]
struct SampleRequest {
    /// The client's name or address
    #[arg(long)]
    client: Option<String>,
    /// A named client's address
    #[arg(long)]
    address: Option<IpAddr>,
    /// The repository's path
    #[arg(long)]
    repo: Option<String>,
    /// Such as upload-pack or receive-pack [default: upload-pack]
    #[arg(long)]
    service: Option<String>,
    /// The HTTP user agent
    #[arg(long)]
    agent: Option<String>,
}

impl SampleRequest {
    fn requester(&self) -> Requester {
        let [client, repo, agent] =
            [&self.client, &self.repo, &self.agent].map(|text| text.clone().unwrap_or_default());
        let service = self.service.as_deref().unwrap_or("upload-pack");
        Requester {
            address: self.address.or(client.parse().ok()),
            is_anonymous: Requester::called(&client).is_anonymous,
            repo: existing_repo(&repo).unwrap_or(repo),
            service: service.strip_prefix("git-").unwrap_or(service).into(),
            client,
            agent,
            class: String::new(),
        }
    }
}

fn print_class(
    Membership { name, class, budget, exempt }: &Membership,
    json: bool,
    out: &mut impl Write,
) -> Result<()> {
    let priority: &str = class.priority.into();
    let max = (class.max > 0).then_some(class.max);
    if json {
        return print_json(
            &json!({ "version": 1, "class": name, "priority": priority, "max": max, "budget": budget, "exempt": exempt }),
            out,
        );
    }
    let rates = budget.iter().flat_map(Budget::rates);
    let terms = if *exempt { "exempt".into() } else { format!("{priority} priority") };
    Ok(writeln!(
        out,
        "class {name}: {terms}{}{}",
        max.map(|max| format!(", at most {max} at once")).unwrap_or_default(),
        rates
            .map(|(resource, rate)| format!(", {} {}", <&str>::from(resource), rate.written))
            .collect::<String>()
    )?)
}

/// `line 3`, after the file's name unless that is the `main` one.
fn place(file: Option<&str>, line: usize, main: Option<&Path>) -> String {
    let drop_in = file.map(Path::new).filter(|&file| Some(file) != main).and_then(Path::file_name);
    drop_in.map(|name| format!("conf.d/{}, ", name.display())).unwrap_or_default() + &format!("line {line}")
}

fn print_rule(rule: &Rule, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let (file, line) = setup.config.locate(rule.line);
    writeln!(
        out,
        "\n{:<56} # {}",
        "[[class]]",
        place(file.as_deref(), line.unwrap_or(0), setup.config.path())
    )?;
    let fields = json!(rule);
    for key in ["name", "client", "repo", "service", "agent", "priority", "max", "exempt"] {
        if ![json!([]), json!(false), Value::Null].contains(&fields[key]) {
            writeln!(out, "{key} = {}", fields[key])?;
        }
    }
    if let Some(anonymous) = rule.anonymous {
        writeln!(out, "anonymous = {anonymous}")?;
    }
    if let Some(max) = &rule.client_max {
        writeln!(out, "per_client.max = {}", json!(max))?;
    }
    if let Some(budget) = &rule.budget {
        for (resource, rate) in budget.rates() {
            writeln!(out, "budget.{} = {}", <&str>::from(resource), json!(rate.written))?;
        }
        writeln!(out, "budget.per = {}", json!(budget.per))?;
    }
    Ok(())
}

pub fn run(arguments: &Arguments, setup: &Setup, state_dir_flag: bool, out: &mut impl Write) -> Result<u8> {
    let (plan, mut settings) = setup.config.explain(&setup.machine());
    for setting in &mut settings {
        resolve(setting, setup, state_dir_flag);
    }
    // Top-level keys first; the order within each table stays.
    settings.sort_by_key(|setting| setting.key.split_once('.').map(|(table, _)| table.to_owned()));
    let file = setup.config.path();
    let classes = setup.config.classes(None);
    if let Some(request) = &arguments.request {
        print_class(&classes.of(&request.requester(), plan.cpus), arguments.json, out)?;
    } else if arguments.json {
        let settings: Map<String, Value> =
            settings.iter().map(|setting| (setting.key.clone(), json!(setting))).collect();
        let file = file.map(Path::to_string_lossy);
        print_json(
            &json!({ "version": 1, "file": file, "fetch_ticket": fetch_ticket(&plan), "pools": pools(&plan), "settings": settings, "classes": classes.rules, "faults": plan.faults }),
            out,
        )?;
    } else {
        print_text(file, &plan, &settings, out)?;
        for rule in &classes.rules {
            print_rule(rule, setup, out)?;
        }
    }
    // The faults come last, and matter even if nobody reads the rest.
    let _ = out.flush();
    for remark in setup.config.remarks(&settings) {
        warn(remark.at(file));
    }
    if plan.mode != Mode::Enforce {
        warn(NO_BACKUPS);
    }
    for fault in &plan.faults {
        warn(fault.at(file));
    }
    Ok(if plan.faults.is_empty() { 0 } else { FAULTY })
}

/// Fills in what flags, variables and the machine decide.
fn resolve(setting: &mut Setting, setup: &Setup, state_dir_flag: bool) {
    let text = |path: &Path| Value::from(path.to_string_lossy());
    let overriding = match setting.key.as_str() {
        "git" => {
            setting.value = super::common::real_git(setup).map_or(Value::Null, |git| text(&git.path));
            setup.places.git.as_ref().map(|_| "environment")
        }
        "mode" => {
            setting.value = <&str>::from(setup.config.general.mode).into();
            setup.config.switch().map(|_| "git-throttle mode")
        }
        "state_dir" => {
            setting.value = text(&setup.state_dir);
            setup.places.state_dir.as_ref().map(|_| if state_dir_flag { "flag" } else { "environment" })
        }
        key => {
            let automatic = match key {
                "log" => "syslog".into(),
                "proc" => "/proc".into(),
                "cgroup" => "auto".into(),
                "pack_objects_cache.dir" => text(&Store::path(&setup.config.general.cache)),
                "history.dir" => text(&setup.history().path),
                _ => Value::Null,
            };
            if setting.value.is_null() {
                setting.value = automatic;
            }
            None
        }
    };
    if let Some(source) = overriding {
        setting.source = source;
        setting.file = None;
        setting.line = None;
        setting.written = None;
    }
}

/// The stage for which a fetch takes its ticket, with a setting of `auto` resolved.
fn fetch_ticket(plan: &Plan) -> &'static str {
    if plan.charging.connect == Pool::Refs { "pack" } else { "connection" }
}

fn pools(plan: &Plan) -> Map<String, Value> {
    let describe = plan.pools().map(|(pool, plan)| {
        let (basis, reason) = plan.basis.describe();
        let (min, max) = plan.rules.strategy.range();
        let [min, max] = [min, max].map(reported);
        let strategy = plan.rules.strategy.name();
        let ceiling = plan.memory_ceiling;
        let fields = json!({
            "strategy": strategy, "basis": basis, "reason": reason,
            "min": min, "max": max, "memory_ceiling": ceiling,
        });
        (pool.name().to_owned(), fields)
    });
    describe.collect()
}

fn print_text(file: Option<&Path>, plan: &Plan, settings: &[Setting], out: &mut impl Write) -> Result<()> {
    writeln!(out, "# file: {}", file.map_or("none, so the defaults apply".into(), Path::to_string_lossy))?;
    for (pool, plan) in plan.pools() {
        let limit = match plan.rules.strategy.range() {
            (_, UNLIMITED) => "no limit".to_owned(),
            (min, max) if min == max => max.to_string(),
            (min, max) => format!("{min} to {max}"),
        };
        let ceiling =
            plan.memory_ceiling.map(|tickets| format!("; memory allows {tickets}")).unwrap_or_default();
        writeln!(
            out,
            "# {}: {}, {limit} ({}{ceiling})",
            pool.name(),
            plan.rules.strategy.name(),
            plan.basis.describe().1
        )?;
    }
    writeln!(out, "# a fetch is charged for its {}", fetch_ticket(plan))?;
    for setting in settings {
        let value = if setting.value.is_null() { "\"off\"".to_owned() } else { setting.value.to_string() };
        let origin =
            match (setting.line.map(|line| place(setting.file.as_deref(), line, file)), &setting.written) {
                (Some(line), Some(text)) if !value.contains(text.as_str()) => format!("{line}: {text}"),
                (Some(line), _) => line,
                (None, _) => setting.source.to_owned(),
            };
        writeln!(out, "{:<56} # {origin}", format!("{} = {value}", setting.key))?;
    }
    Ok(())
}
