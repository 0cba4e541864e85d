//! `mode`: showing the mode, and the switch that wins over every config file.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::config::{Mode, Switch};
use crate::control::pausing::NO_BACKUPS;
use crate::orders::Orders;
use crate::setup::Setup;
use crate::sys::folder::Folder;
use crate::sys::trust::Place;
use crate::text::printable;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Choice {
    /// Throttle
    Enforce,
    /// Decide and record, but hold nothing back
    Observe,
    /// Just run git
    Off,
    /// Let the config files decide again
    Config,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The new mode; with none, it prints the present one
    mode: Option<Choice>,
}

pub fn run(arguments: &Arguments, mut setup: Setup, out: &mut impl Write) -> Result<()> {
    if let Some(choice) = arguments.mode {
        let mode = match choice {
            Choice::Enforce => Some(Mode::Enforce),
            Choice::Observe => Some(Mode::Observe),
            Choice::Off => Some(Mode::Off),
            Choice::Config => None,
        };
        set(mode, &mut setup)?;
    }
    let mode = setup.config.general.mode;
    let (written, place) = setup.config.written_mode();
    let written_origin = place.map_or("by default".into(), |place| format!("from {place}"));
    let line = match setup.config.switch() {
        Some(Switch { file, .. }) => format!(
            "{}, set by `git-throttle mode` in {}. Without that it would be {}, {written_origin}.",
            <&str>::from(mode),
            file.display(),
            <&str>::from(written)
        ),
        None => format!("{}, {written_origin}.", <&str>::from(mode)),
    };
    writeln!(out, "{}", printable(line.as_bytes()))?;
    if mode != Mode::Enforce {
        writeln!(out, "{NO_BACKUPS}")?;
    }
    Ok(())
}

/// `None` removes the switch. Nothing here needs the pool to work, since a broken pool is a reason to switch off.
fn set(mode: Option<Mode>, setup: &mut Setup) -> Result<()> {
    let [host, state, history] = setup.switch_folders();
    let is_for_the_host = nix::unistd::geteuid().is_root() && setup.places.are_the_hosts();
    if !is_for_the_host && Switch::read(&host).is_some() {
        bail!("root has set the mode for the whole host; run this as root, with no --config or --state-dir");
    }
    match mode {
        None => {
            for folder in [&host, &state, &history].into_iter().skip(usize::from(!is_for_the_host)) {
                Switch::remove(folder);
            }
        }
        Some(mode) if is_for_the_host => Switch::write(&hosts_folder(&host)?, mode)?,
        Some(mode) => set_for_the_pool(mode, setup)?,
    }
    setup.refresh();
    if let Some(other) = setup.config.switch().filter(|switch| Some(switch.mode) != mode) {
        bail!("{} still sets the mode, and cannot be changed", other.file.display());
    }
    let what = mode.map_or("handed the mode back to the config files".into(), |mode| {
        format!("set the mode to {}", <&str>::from(mode))
    });
    setup.log().command("mode", &what);
    Ok(())
}

fn hosts_folder(path: &Path) -> Result<Folder> {
    // This makes the folder, open for every account to read.
    Place::making(&path.join("mode"))?;
    Folder::open(path)?.with_context(|| format!("cannot make {}", path.display()))
}

fn set_for_the_pool(mode: Mode, setup: &Setup) -> Result<()> {
    let state = Folder::open(&setup.state_dir).ok().flatten();
    let orders = Orders { setup, state: state.as_ref() };
    if state.as_ref().is_none_or(|state| Switch::write(state, mode).is_err()) {
        Switch::remove(&setup.state_dir);
    }
    let kept = orders
        .make_disk()
        .and_then(|disk| Switch::write(&disk, mode))
        .and_then(|()| orders.ensure_disk_is_seen());
    kept.context("the mode may not reach every client, or outlast a reboot")
}
