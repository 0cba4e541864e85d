//! `disable`: undoing what `enable` did.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::enable::{Journal, Step};
use crate::host::programs;
use crate::host::servers::{self, Sort};
use crate::host::sshd::SshdConfig;
use crate::shim::folder;
use crate::sys::clock::file_age;

#[derive(clap::Args)]
pub struct Arguments {
    /// Undo only what leads to this installation, and fail if any server still needs it
    #[arg(long)]
    for_uninstall: bool,
    /// It never asks.
    #[arg(long, short, hide = true)]
    yes: bool,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let (shims, executable) = (folder::in_use(), std::env::current_exe()?);
    let may_undo = Journal::exists() && (!arguments.for_uninstall || nix::unistd::geteuid().is_root());
    let journal = may_undo.then(Journal::open).transpose()?;
    let journal =
        journal.filter(|journal| !arguments.for_uninstall || Some(&journal.shims) == shims.as_ref());
    let undone = journal.map(|mut journal| journal.undo_to(0)).transpose()?.unwrap_or_default();
    for step in &undone {
        writeln!(out, "{}", step.describe_undone())?;
    }
    let restored =
        |wanted: &Path| undone.iter().any(|step| matches!(step, Step::Add { file, .. } if file == wanted));
    if restored(Path::new(SshdConfig::FILE)) {
        writeln!(out, "Left to do: reload sshd: systemctl reload ssh")?;
    }
    let mut needs: Vec<String> =
        (servers::files_that_name(&shims.as_deref().into_iter().chain([&*executable]).collect::<Vec<_>>())
            .iter())
        .map(|file| format!("take git-throttle out of {}", file.display()))
        .collect();
    needs.extend(forge_is_stale().then(|| "restart Gitea or Forgejo, whose app.ini has changed".into()));
    needs.iter().try_for_each(|need| writeln!(out, "Left to do: {need}"))?;
    if undone.is_empty() && !arguments.for_uninstall {
        writeln!(out, "`enable` has changed nothing here.")?;
    }
    out.flush()?;
    ensure!(
        needs.is_empty() || !arguments.for_uninstall,
        "git would stop working without git-throttle; do what is left, and try again"
    );
    Ok(())
}

/// Whether one is running that may still have our shim for its git.
fn forge_is_stale() -> bool {
    let files = servers::find().into_iter().filter(|server| server.sort == Sort::Gitea);
    let youngest =
        files.filter_map(|server| server.file.metadata().ok()?.modified().ok()).map(file_age).min();
    // It may write the file itself as it starts.
    youngest
        .is_some_and(|edited| programs::forges().iter().any(|forge| forge.age_seconds > edited.as_secs() + 2))
}
