//! Taking the shims out again, by what `enable` has recorded and by what runs now. It ends with git answering a request, or
//! else with everything as it was.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::journal::{Journal, Made, Undone};
use super::reload::{CHANGES_WITHIN, Reload, STARTS_WITHIN};
use super::step::Step;
use super::{service, serving};
use crate::host::accounts::Accounts;
use crate::host::keys::{self, Keys};
use crate::host::running;
use crate::host::servers::{self, SNIPPET, Server, Software};
use crate::host::sshd::SshdConfig;
use crate::host::systemd::{self, Unit};

pub struct WayBack<'a> {
    journal: &'a mut Journal,
    /// The kinds of server that are to stop using the shims now.
    leaving: Vec<Software>,
    /// Those of them that are here, as they were before `enable`.
    servers: Vec<Server>,
    /// Whether no other server is to be left with anything, not even one that the operator has set up by hand.
    is_for_all: bool,
    /// What the operator must do first, for a server that stays as it is until then.
    pub obstacles: Vec<String>,
}

#[derive(Default)]
pub struct Outcome {
    pub undone: Vec<Step>,
    pub reloaded: Vec<String>,
    /// The servers for which git has then answered a request.
    pub served: Vec<Software>,
    /// The restarts that only the operator can make. Until then, the server goes on using the shims.
    pub left: Vec<String>,
}

/// The servers that `enable` has changed. Up to 1.0.0 it recorded only its steps.
fn recorded(journal: &Journal) -> Vec<Server> {
    let found = servers::find();
    let mut all = journal.servers.clone();
    for made in &journal.made {
        let of_step = match (made.server, &made.step) {
            (Some(Software::Gitea), Step::Add { file, lines, .. }) if lines.contains("\n[git]\n") => {
                servers::gitea(file).ok()
            }
            (Some(software), Step::Add { file, .. })
                if software.is_web() && file.to_string_lossy().contains(SNIPPET) =>
            {
                Some(servers::web(software, PathBuf::new(), PathBuf::new()))
            }
            _ => None,
        };
        let of_its_kind =
            found.iter().filter(|server| server.software.is_login() && Some(server.software) == made.server);
        for server in of_step.into_iter().chain(of_its_kind.cloned()) {
            if !all.iter().any(|known| known.is_same_as(&server)) {
                all.push(server);
            }
        }
    }
    all
}

/// `server` as its files describe it now. A web server may have any number of locations for git.
fn as_it_is(server: &Server) -> Vec<Server> {
    let named = |now: Server| Server { account: server.account.clone(), ..now };
    match server.software {
        Software::Ssh | Software::Gitolite => vec![server.clone()],
        Software::Gitea => servers::gitea(&server.file).into_iter().map(named).collect(),
        software => servers::find().into_iter().filter(|now| now.software == software).map(named).collect(),
    }
}

fn answers(server: &Server) -> Result<Vec<Result<()>>> {
    let all: Result<Vec<_>> = as_it_is(server).iter().map(serving::answers).collect();
    Ok(all?.into_iter().flatten().collect())
}

/// Git's own shell refuses `git-throttle shell`, so it would lock out whoever is led to that.
fn locks_keys_out(step: &Step) -> Option<String> {
    let Step::Shell { account: name, .. } = step else { return None };
    let (accounts, sshd) = (Accounts::read(), SshdConfig::read());
    let account = accounts.named(name)?;
    let file = if sshd.as_ref().is_some_and(|sshd| sshd.forces_us_on(name)) {
        SshdConfig::file_to_edit().into()
    } else {
        Keys::of(&account, sshd.as_ref()).lead_to_us().then(|| keys::usual_file(&account))?
    };
    Some(format!(
        "take `git-throttle shell` out of {}, since git's own git-shell refuses that command",
        file.display()
    ))
}

impl<'a> WayBack<'a> {
    /// For `only` that kind of server, or else for all.
    pub fn new(journal: &'a mut Journal, only: Option<Software>) -> Self {
        let mut servers = recorded(journal);
        let mut leaving: Vec<Software> = servers.iter().map(|server| server.software).collect();
        leaving.extend(journal.made.iter().filter_map(|made| made.server));
        leaving.retain(|&software| only.is_none_or(|only| only == software));
        let edits = servers
            .iter()
            .filter(|server| server.software.is_web())
            .filter_map(|server| Some((server.software, service::edit_to_undo(server, &journal.shims)?)));
        let lockouts =
            journal.made.iter().filter_map(|made| Some((Software::Ssh, locks_keys_out(&made.step)?)));
        let held_up: Vec<(Software, String)> =
            edits.chain(lockouts).filter(|(software, _)| leaving.contains(software)).collect();
        leaving.retain(|software| held_up.iter().all(|(other, _)| other != software));
        servers.retain(|server| leaving.contains(&server.software));
        let is_for_all = only.is_none() && held_up.is_empty();
        Self {
            journal,
            leaving,
            servers,
            is_for_all,
            obstacles: held_up.into_iter().map(|(_, task)| task).collect(),
        }
    }

    /// Whether it will take our lines out of `file`.
    pub fn restores(&self, file: &Path) -> bool {
        self.journal.made.iter().any(|made| match &made.step {
            Step::Add { file: changed, .. } => changed == file,
            Step::Shell { .. } => file == Path::new("/etc/passwd"),
            _ => false,
        })
    }

    pub fn covers(&self, server: &Server) -> bool {
        self.servers.iter().any(|own| own.is_same_as(server))
    }

    /// How each service is made to take up the change.
    pub fn service_reloads(&self) -> Vec<Reload> {
        let mut reloads = Vec::new();
        for server in &self.servers {
            let has_steps = self.journal.made.iter().any(|made| made.server == Some(server.software));
            match server.software {
                Software::Gitea if has_steps || running::is_stale(server) => {
                    reloads.extend(Reload::of_service(server))
                }
                Software::Apache => reloads.extend(Reload::of_apache(server)),
                Software::Nginx => {
                    reloads.extend(Reload::of_config(Software::Nginx));
                    // Until it is restarted, fcgiwrap keeps its workers and its groups, which does no harm to git.
                    reloads.extend(Reload::of_service(server).filter(|restart| restart.command.is_some()));
                }
                _ => {}
            }
        }
        reloads
    }

    /// Undoes, reloads and tries each server. If that or `check` fails, or `stop` is raised, puts everything back.
    pub fn take(mut self, stop: &AtomicBool, check: impl FnOnce() -> Result<()>) -> Result<Outcome> {
        // A server that does not serve git as it is must not keep us installed.
        let before: Vec<Vec<bool>> = (self.servers.iter())
            .map(|server| answers(server).unwrap_or_default().iter().map(Result::is_ok).collect())
            .collect();
        let service_reloads = self.service_reloads();
        let mut undone = Vec::new();
        let mut reloads = Vec::new();
        let mut outcome = Outcome::default();
        let result = self.undo(&mut undone).and_then(|()| check()).and_then(|()| {
            reloads = reloads_of_files(&undone);
            reloads.extend(service_reloads);
            if self.leaving.contains(&Software::Nginx) && running::master(Software::Nginx).is_some() {
                service::check_nginx()?;
            }
            reloads.iter().try_for_each(Reload::run)?;
            for (server, before) in
                self.servers.iter().zip(&before).filter(|(_, before)| before.contains(&true))
            {
                await_answers(server, before, stop)?;
                outcome.served.push(server.software);
            }
            ensure!(!stop.load(Ordering::Relaxed), "interrupted");
            Ok(())
        });
        if let Err(error) = result {
            let put_back = self.journal.redo(undone).and_then(|()| reloads.iter().try_for_each(Reload::run));
            put_back.with_context(|| format!("{error:#}; putting things back failed too"))?;
            for (server, before) in
                self.servers.iter().zip(&before).filter(|(_, before)| before.contains(&true))
            {
                await_answers(server, before, stop)
                    .with_context(|| format!("{error:#}; everything was put back, and yet"))?;
            }
            return Err(error.context("everything was put back"));
        }
        self.journal.servers.retain(|server| !self.leaving.contains(&server.software));
        let still_uses_us = |server: &Server| server.software == Software::Gitea && running::is_stale(server);
        self.journal.servers.extend(self.servers.into_iter().filter(still_uses_us));
        self.journal.save()?;
        for reload in reloads {
            if reload.command.is_some() { &mut outcome.reloaded } else { &mut outcome.left }
                .push(reload.task);
        }
        outcome.undone = undone.into_iter().map(|undone| undone.made.step).collect();
        Ok(outcome)
    }

    /// Undoes the servers that are leaving, and then what none of the rest needs.
    fn undo(&mut self, undone: &mut Vec<Undone>) -> Result<()> {
        self.journal
            .undo(|made| made.server.is_some_and(|software| self.leaving.contains(&software)), undone)?;
        let mut staying = servers::find();
        staying.retain(|server| server.leads_to_us);
        staying.extend(
            self.journal.servers.iter().filter(|server| !self.leaving.contains(&server.software)).cloned(),
        );
        let has_others = self.journal.made.iter().any(|made| made.server.is_some())
            || !self.is_for_all && !staying.is_empty();
        let accounts = Accounts::read();
        let is_for = |step: &Step, server: &Server| match step {
            Step::Member { account, .. } => *account == server.account,
            Step::Add { file, .. } => accounts
                .named(&server.account)
                .is_some_and(|account| *file == Unit::of_logins(account.uid).drop_in()),
            _ => false,
        };
        let is_unused = |made: &Made| {
            let is_an_accounts =
                matches!(made.step, Step::Member { .. }) || made.step.is_under(systemd::FOLDER);
            is_an_accounts && !staying.iter().any(|server| is_for(&made.step, server))
        };
        self.journal.undo(|made| made.server.is_none() && (!has_others || is_unused(made)), undone)
    }
}

fn reloads_of_files(undone: &[Undone]) -> Vec<Reload> {
    let has_changed = |path: &str| undone.iter().any(|undone| undone.made.step.is_under(path));
    let mut reloads = Vec::new();
    if has_changed(systemd::FOLDER) && systemd::is_running() {
        reloads.push(Reload::of_systemd());
    }
    if has_changed(SshdConfig::FOLDER) {
        reloads.extend(Reload::of_config(Software::Ssh));
    }
    reloads
}

/// Waits until each way into `server` that was answered `before` is answered again.
fn await_answers(server: &Server, before: &[bool], stop: &AtomicBool) -> Result<()> {
    let started = Instant::now();
    loop {
        let (error, patience): (anyhow::Error, Duration) = match answers(server) {
            Err(error) => (error, STARTS_WITHIN),
            Ok(now) => match now
                .into_iter()
                .zip(before)
                .find_map(|(answer, &was_answered)| answer.err().filter(|_| was_answered))
            {
                Some(error) => {
                    (error, if server.software.is_login() { Duration::ZERO } else { CHANGES_WITHIN })
                }
                None => return Ok(()),
            },
        };
        if started.elapsed() >= patience || stop.load(Ordering::Relaxed) {
            bail!("{} does not serve git: {error:#}", server.software.name());
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}
