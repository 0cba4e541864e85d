//! Making a pause, waiting until nothing can change a repository, and seeing that it stays so.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use strum::IntoEnumIterator;

use crate::config::Mode;
use crate::host::accounts::Accounts;
use crate::host::activity::ActivityReader;
use crate::host::process;
use crate::log::ledger::Ledger;
use crate::orders::Orders;
use crate::orders::pauses::{Owner, Pause, Pauses, Phase};
use crate::policy::entry::{Entry, Flags};
use crate::policy::operation::Way;
use crate::policy::pool::Pool;
use crate::pool::Connection;
use crate::pool::store::writers;
use crate::setup::Setup;
use crate::sys::clock::Moment;
use crate::text::{self, fingerprint, printable};

/// Work that holds a ticket or has begun, and the words for it.
struct Running {
    entry: Entry,
    description: String,
}

/// The work that still runs once nothing can write.
pub struct Readers {
    pub descriptions: Vec<String>,
    /// Changes whenever one of them does anything.
    pub activity: u64,
}

/// A pause that this process has made.
pub struct OwnPause {
    connection: Connection,
    pause: Pause,
    locks: Vec<File>,
    /// How often `on_error` had let work through when the pause began.
    let_through: u64,
}

impl OwnPause {
    /// A pause that `is_tied` ends with this process. The inner error says why the pause would not outlast the state folder.
    pub fn begin(
        connection: Connection,
        length: Option<Duration>,
        is_tied: bool,
        holds_only_writes: bool,
    ) -> Result<(Self, Result<()>)> {
        let setup = &connection.setup;
        let pid = std::process::id();
        let pause = Pause {
            boot: setup.host().boot(),
            since: Moment::now().0,
            length,
            phase: Phase::Begun,
            holds_only_writes,
            owner: is_tied.then(|| Owner { pid, started: process::started(pid) }),
        };
        let let_through = Ledger::of(&setup.state_dir).let_through();
        let mut own = Self { connection, pause, locks: Vec::new(), let_through };
        if is_tied {
            own.locks = pause.lock(own.connection.orders())?;
        }
        let mut kept = own.change(|pauses| pauses.push(pause))?;
        if own.setup().is_private() {
            kept = kept.and_then(|()| own.connection.orders().ensure_disk_is_seen());
        }
        own.connection.setup.log().command("pause", &own.describe());
        Ok((own, kept))
    }

    pub fn describe(&self) -> String {
        let what = if self.pause.holds_only_writes { "writes" } else { "new work" };
        let end = match (self.pause.owner, self.pause.length) {
            (Some(_), _) => "until the command ends".into(),
            (None, Some(length)) => format!("for {}", text::duration(length)),
            (None, None) => "until `git-throttle resume`".into(),
        };
        format!("paused {what} in {} {end}", self.setup().state_dir.display())
    }

    fn change(&mut self, change: impl FnOnce(&mut Vec<Pause>)) -> Result<Result<()>> {
        let kept = Pauses::change(self.connection.orders(), change)?;
        // Whoever was granted a ticket before this is in the table by now, and nobody will be after it.
        self.connection.administer(|_| Ok(()))?;
        Ok(kept)
    }

    pub fn end(mut self) -> Result<()> {
        let since = self.pause.since;
        self.connection.setup.log().command("resume", "ended its own pause");
        self.connection.follow_the_folder()?;
        self.change(|pauses| pauses.retain(|pause| pause.since != since)).map(drop)
    }

    /// Fails once a write could get past this pause, or has.
    pub fn ensure_it_holds(&mut self) -> Result<()> {
        self.connection.refresh_config();
        if self.connection.follow_the_folder()? {
            ensure!(
                self.pause.phase == Phase::Sealed,
                "the state folder was removed, so the work that was running is out of sight"
            );
            if self.pause.owner.is_some() {
                self.locks = self.pause.lock(self.connection.orders())?;
            }
            let pause = self.pause;
            let _ = self.change(|pauses| {
                pauses.retain(|other| other.since != pause.since);
                pauses.push(pause);
            })?;
            let admitted = self.connection.files.table.header.shared.pools[Pool::Hosting].counters.admitted;
            ensure!(
                admitted == 0,
                "the state folder was removed, and work was let in before the pause was back"
            );
        }
        ensure_enforced(&self.connection.setup)?;
        self.connection.files.table.read_header()?;
        let header = &self.connection.files.table.header;
        ensure!(
            !self.connection.config_differs() || header.is_unenforced == 0,
            "clients read another config file, whose mode holds nothing back"
        );
        let is_by_hook_alone = self.has_seen(Way::Hook)
            && Way::iter().all(|way| matches!(way, Way::Hook | Way::Run) || !self.has_seen(way));
        ensure!(!is_by_hook_alone, "only the pack hook is in use here, and pushes do not pass through that");
        ensure!(
            Ledger::of(&self.setup().state_dir).let_through() == self.let_through,
            "work has run unthrottled after a fault; the log has the cause"
        );
        let pauses = Pauses::read(self.connection.orders());
        let own =
            pauses.0.iter().find(|pause| pause.since == self.pause.since).context("the pause has ended")?;
        ensure!(own.phase != Phase::Overrun, "the command of another pause has run something that may write");
        Ok(())
    }

    pub fn setup(&self) -> &Setup {
        &self.connection.setup
    }

    pub fn has_seen_git(&self) -> bool {
        Way::iter().any(|way| way != Way::Run && self.has_seen(way))
    }

    pub fn has_seen(&self, way: Way) -> bool {
        self.connection.files.table.header.ways[way as usize].count > 0
    }

    fn running(&mut self) -> Result<Vec<Running>> {
        let accounts = Accounts::read();
        self.connection.administer(|transaction| {
            transaction.reap_all(|entry| entry.counts() || entry.holds_lock())?;
            let describe = |(seat, entry): (usize, &Entry)| {
                let description = match transaction.labels.read(seat, entry) {
                    Some(notes) => format!("{}, {}", notes.operation(), notes.requester(&accounts)),
                    None => format!("process {}", entry.pid),
                };
                Running { entry: *entry, description }
            };
            Ok(transaction.seats.holders().map(describe).collect())
        })
    }

    /// Describes the writers that this account can see, which may be none of them. `None` if nothing may write any more.
    fn writers(&mut self) -> Result<Option<Vec<String>>> {
        let running = self.running()?.into_iter().filter(|work| work.entry.is(Flags::WRITES));
        let operations: Vec<String> = running.map(|work| work.description).collect();
        if !operations.is_empty() {
            return Ok(Some(operations));
        }
        if !writers::any(self.connection.folder())? {
            return Ok(None);
        }
        self.enter(Phase::AwaitingJobs)?;
        let describe = |pid: u32| {
            let command = printable(process::command(pid).join(" ").trim_end().as_bytes());
            format!("process {pid}, which may write: {command}")
        };
        Ok(Some(writers::processes(self.connection.folder()).into_iter().map(describe).collect()))
    }

    /// If nothing may write any more, makes sure that nothing begins to. Otherwise returns what may.
    pub fn seal(&mut self) -> Result<Option<Vec<String>>> {
        if let Some(writers) = self.writers()? {
            return Ok(Some(writers));
        }
        // A writer takes its lock and then looks for the seal. So one of the two must notice the other.
        self.enter(Phase::Sealed)?;
        let latecomers = self.writers()?;
        if latecomers.is_some() {
            self.enter(Phase::Begun)?;
        }
        Ok(latecomers)
    }

    fn enter(&mut self, phase: Phase) -> Result<()> {
        if self.pause.phase == phase {
            return Ok(());
        }
        self.pause.phase = phase;
        let own = self.pause;
        self.change(|pauses| {
            if let Some(pause) = pauses.iter_mut().find(|pause| pause.since == own.since) {
                *pause = own;
            }
        })
        .map(drop)
    }

    pub fn readers(&mut self) -> Result<Readers> {
        let running = self.running()?;
        let mut reader = ActivityReader::default();
        let sign = |work: &Running| {
            let activity = self.connection.files.root_process(&work.entry).and_then(|root| reader.read(root));
            [work.entry.id, activity.map_or(0, |activity| activity.activity.into())]
        };
        let signs: Vec<[u64; 2]> = running.iter().map(sign).collect();
        let mut descriptions: Vec<String> = running.into_iter().map(|work| work.description).collect();
        descriptions.sort();
        descriptions.dedup();
        Ok(Readers { descriptions, activity: fingerprint(bytemuck::cast_slice(&signs)) })
    }
}

/// What whoever takes the server out of the mode `enforce` must be told.
pub const NO_BACKUPS: &str =
    "Unless the mode is \"enforce\", `pause -- COMMAND` refuses to run, so a backup that uses it will fail.";

pub fn ensure_enforced(setup: &Setup) -> Result<()> {
    let mode = setup.config.general.mode;
    ensure!(mode == Mode::Enforce, "a pause holds nothing back while mode is \"{}\"", <&str>::from(mode));
    Ok(())
}

/// Ends every pause but those of running commands. Returns how many it ended, and the owners of the rest.
pub fn resume(setup: &Setup) -> Result<(usize, Vec<Owner>)> {
    let mut connection = Connection::open_existing(setup)?;
    let orders = Orders { setup, state: connection.as_ref().map(Connection::folder) };
    let mut ended = 0;
    let mut owners = Vec::new();
    let kept = Pauses::change(orders, |pauses| {
        ended = pauses.extract_if(.., |pause| pause.owner.is_none()).count();
        owners = pauses.iter().filter_map(|pause| pause.owner).collect();
    })?;
    if let Some(connection) = &mut connection {
        connection.administer(|_| Ok(()))?;
    }
    setup.log().command("resume", &format!("ended {ended} pauses"));
    // A stale copy on disk would bring the pause back with the next state folder.
    let is_stale = Pauses::read(Orders { setup, state: None }).0.iter().any(|pause| pause.owner.is_none());
    if is_stale {
        kept?;
    }
    Ok((ended, owners))
}
