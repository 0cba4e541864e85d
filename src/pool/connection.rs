//! One process's connection to the pools: their files, and its own config.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::accounting::publish;
use super::ancestry::Ancestry;
use super::budgets::Allowance;
use super::driver::{Deferred, Transaction};
use super::monitor::lease;
use super::store::files::Files;
use super::store::header::Header;
use super::store::wake::{self, WakeFifo};
use super::store::writers;
use crate::config::{Machine, Plan};
use crate::git::repository;
use crate::history::Record;
use crate::history::balances::Payer;
use crate::history::notes::Notes;
use crate::host::accounts::Accounts;
use crate::log::ledger::Topic;
use crate::orders::Orders;
use crate::orders::blocks::{self, Blocks};
use crate::orders::pauses::{self, Pauses};
use crate::policy::class::Membership;
use crate::policy::operation::{Kind, Operation};
use crate::setup::Setup;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

pub struct Connection {
    pub(crate) setup: Setup,
    pub(crate) files: Files,
    plan: CachedPlan,
    /// How often the config has been read again.
    pub(super) edits: u32,
}

/// What the config and the blocks say of an operation.
#[derive(Default)]
pub(super) struct Standing {
    pub membership: Membership,
    pub blocked_for: Option<Duration>,
    pub allowance: Option<Allowance>,
}

/// The plan, and the machine that it was worked out for.
#[derive(Default)]
struct CachedPlan(Option<(Machine, Plan)>);

impl CachedPlan {
    /// The plan for the machine that `header` describes.
    fn get(&mut self, setup: &Setup, header: &mut Header) -> &Plan {
        if header.machine.cpus <= 0.0 {
            // The table is new, and the first sample is not in yet.
            header.machine = self.0.as_ref().map_or_else(|| setup.machine(), |(machine, _)| *machine);
        }
        if let Some((machine, _)) = &self.0
            && bytemuck::bytes_of(machine) != bytemuck::bytes_of(&header.machine)
        {
            self.0 = None;
        }
        &self.0.get_or_insert_with(|| (header.machine, setup.config.plan(&header.machine))).1
    }
}

impl Connection {
    /// Opens the state folder, making it if need be.
    pub fn open(setup: &Setup) -> Result<Self> {
        Self::within(Folder::open_or_make(&setup.state_dir)?, setup)
    }

    /// Opens the state folder if it exists. An operator's command must not make it: made by root, it
    /// would shut out the account that serves git.
    pub fn open_existing(setup: &Setup) -> Result<Option<Self>> {
        setup.ensure_reaches_git()?;
        Self::open_if_there(setup)
    }

    /// The same, even if another account's pool may be the one that is meant.
    pub fn open_if_there(setup: &Setup) -> Result<Option<Self>> {
        Folder::open(&setup.state_dir)?.map(|folder| Self::within(folder, setup)).transpose()
    }

    fn within(folder: Folder, setup: &Setup) -> Result<Self> {
        let mut connection =
            Self { setup: setup.clone(), files: Files::open(folder)?, plan: CachedPlan::default(), edits: 0 };
        connection.files.table.read_header()?;
        if connection.files.table.header.needs_repair != 0 {
            connection.restore_orders();
        }
        Ok(connection)
    }

    pub fn folder(&self) -> &Folder {
        &self.files.folder
    }

    /// Whether the clients last read another config file than this process.
    pub fn config_differs(&self) -> bool {
        lease::was_taken_with(self.folder(), &self.setup.config) == Some(false)
    }

    pub fn orders(&self) -> Orders<'_> {
        Orders { setup: &self.setup, state: Some(self.folder()) }
    }

    /// Brings the orders in the state folder and on disk into line.
    pub(super) fn restore_orders(&self) {
        let orders = self.orders();
        for order in [&blocks::FILE, &pauses::FILE] {
            if let Err(error) = orders.reconcile(order) {
                self.setup
                    .log()
                    .fault(Topic::Log, &format!("the {} are not kept safe: {error:#}", order.name));
            }
        }
    }

    /// Opens whatever has taken the place of a state folder that was deleted. Returns whether the folder was deleted.
    pub(crate) fn follow_the_folder(&mut self) -> Result<bool> {
        let has_gone = self.files.tickets.is_unlinked();
        if has_gone || self.files.table.is_unlinked() {
            self.files.reopen()?;
            self.restore_orders();
        }
        Ok(has_gone)
    }

    /// Checks that this account can do all that a waiter must.
    pub fn check(&mut self) -> Result<()> {
        self.administer(|transaction| {
            let fifo = WakeFifo::create(transaction.folder, 0);
            wake::remove(transaction.folder, 0);
            fifo.map(drop)
        })
    }

    /// Makes any pause wait for this process, which may write and has no ticket for that. Returns false if it must itself
    /// wait for a pause. If it `may_be_awaited` by a running push, it does so only once that pause has been sealed.
    pub fn count_as_writer(&self, may_be_awaited: bool) -> Result<bool> {
        if writers::is_inherited(self.folder()) {
            return Ok(true);
        }
        let descriptor = writers::join(self.folder())?;
        let pauses = Pauses::read(self.orders());
        let may_run = pauses.0.is_empty()
            || may_be_awaited && pauses.as_one().is_sealed == 0
            || pauses.let_us_pass(self.orders(), true);
        if may_run {
            std::mem::forget(descriptor);
        }
        Ok(may_run)
    }

    /// Whether this process or an ancestor holds a ticket.
    pub fn is_under_a_ticket(&self) -> io::Result<bool> {
        Ancestry::trace(&self.files.tickets)?.has_a_holder(&self.files.tickets)
    }

    /// Whether this process is part of work that a pause is waiting for, or has been made for.
    pub(super) fn is_part_of_begun_work(&self, writes: bool) -> bool {
        writers::is_inherited(self.folder())
            || self.files.table.header.shared.pause.since != Moment::NEVER
                && Pauses::read(self.orders()).let_us_pass(self.orders(), writes)
    }

    /// For a process that outlives the work that started it, and must not hold a pause up while it waits.
    pub fn stop_counting_as_writer(&self) {
        writers::disown(self.folder());
    }

    /// The plan, and the files as they were last read.
    pub(crate) fn view(&mut self) -> (&Plan, &Files) {
        (self.plan.get(&self.setup, &mut self.files.table.header), &self.files)
    }

    /// Takes in an edit of the config file. Returns whether there was one.
    pub(crate) fn refresh_config(&mut self) -> bool {
        let edited = self.setup.refresh();
        if edited {
            self.plan = CachedPlan::default();
            self.edits += 1;
        }
        edited
    }

    /// A fault in the config is logged.
    pub(super) fn identify(&mut self, operation: &Operation) -> Standing {
        let classes = self.setup.config.classes(Some(&self.files.folder));
        let blocks = Blocks::in_state(&self.files.folder);
        let plan = self.plan.get(&self.setup, &mut self.files.table.header);
        if let Some(fault) = plan.faults.iter().chain(&classes.faults).next() {
            let message =
                format!("{} (`git-throttle config` lists every fault)", fault.at(self.setup.config.path()));
            self.setup.log().fault(Topic::Config, &message);
        }
        if classes.rules.is_empty() && blocks.is_empty() {
            return Default::default();
        }
        let mut requester = operation.requester(|uid| Accounts::read().name(uid));
        let membership = classes.of(&requester, plan.cpus);
        requester.class = membership.name.clone();
        let may_be_barred = !operation.exempt && operation.kind != Kind::Walk;
        // A gc is the server's own work.
        let is_charged = may_be_barred && operation.kind != Kind::Gc;
        let allowance = match &membership.budget {
            Some(budget) if is_charged => Some(Allowance {
                payer: Payer::of(&membership.name, budget, &requester),
                repository_bytes: budget.bytes.as_ref().map_or(0, |_| {
                    repository::pack_sizes(Path::new(OsStr::from_bytes(&operation.repo))).sum()
                }),
                budget: budget.clone(),
            }),
            _ => None,
        };
        let blocked_for = if may_be_barred { blocks.against(&requester) } else { None };
        Standing { membership, blocked_for, allowance }
    }

    pub(super) fn publish(&self, notes: Notes, record: Record<'static>) {
        publish(&self.setup, self.folder(), vec![(notes, record)]);
    }

    /// Takes no lock.
    pub(super) fn notes_of(&mut self, id: u64) -> Option<Notes> {
        let table = &mut self.files.table;
        table.peek_at_front().ok()?;
        if table.seats.backlog().is_some() && table.seats.find(id).is_none() {
            table.peek().ok()?;
        }
        let seat = table.seats.find(id)?;
        self.files.labels.read(seat, &table.seats[seat])
    }

    /// Runs `work` on the table's front, then grants whatever that has made possible.
    pub(super) fn transact<T>(&mut self, work: impl FnMut(&mut Transaction) -> io::Result<T>) -> Result<T> {
        let Self { setup, files, plan, .. } = self;
        run(setup, files, Some(plan), work)
    }

    /// Runs `work` on the whole table, and decides nothing by this process's config.
    pub(crate) fn administer<T>(&mut self, work: impl FnMut(&mut Transaction) -> io::Result<T>) -> Result<T> {
        run(&self.setup, &mut self.files, None, work)
    }
}

fn run<T>(
    setup: &Setup,
    files: &mut Files,
    mut plan: Option<&mut CachedPlan>,
    mut work: impl FnMut(&mut Transaction) -> io::Result<T>,
) -> Result<T> {
    let mut deferred = Deferred::default();
    let result = files.locked(|files| {
        if plan.is_some() { files.table.read_front() } else { files.table.read() }?;
        // An attempt that is run again makes its records again.
        deferred.finished.clear();
        let header = &mut files.table.header;
        // Only an operator's command begins a pause, but one can end at any time.
        if plan.is_none() || header.needs_repair != 0 || header.shared.pause.since != Moment::NEVER {
            header.shared.pause = Pauses::read(Orders { setup, state: Some(&files.folder) }).as_one();
        }
        let plan = plan.as_mut().map(|plan| plan.get(setup, &mut files.table.header));
        let mut transaction = Transaction::begin(files, plan, &mut deferred)?;
        let result = work(&mut transaction)?;
        let front = transaction.finish()?;
        files.table.write(front.as_ref())?;
        Ok(result)
    });
    for waker in deferred.wakers {
        waker.wake();
    }
    if result.is_ok() {
        publish(setup, &files.folder, deferred.finished);
    }
    result
}
