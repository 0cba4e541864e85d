//! Giving the records of finished operations to all who keep count.
//!
//! Whoever sees an operation's end records it: a fetch's pack stage, a runner, the gc's supervisor, the last command that a push
//! starts, or a shim that is refused. The rest became git and ended unseen. Their entries stay in the table as `Ended`
//! for a moment, and are then recorded together, so that one shim seldom pays for another's record.

use std::io;

use serde_json::json;

use crate::history::balances::{Balances, Payer};
use crate::history::notes::Notes;
use crate::history::{End, Record, Totals};
use crate::host::accounts::Accounts;
use crate::log::ledger::Topic;
use crate::setup::Setup;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

/// Completes each record from its notes, and gives it to the totals in `state`, to the budgets, to the log and to the history.
/// No failure here is a client's business.
pub fn publish(setup: &Setup, state: &Folder, finished: Vec<(Notes, Record<'static>)>) {
    if finished.is_empty() {
        return;
    }
    let (all_notes, mut records): (Vec<Notes>, Vec<Record>) = finished.into_iter().unzip();
    let accounts = Accounts::read_if(all_notes.iter().any(Notes::is_unnamed));
    for (notes, record) in all_notes.iter().zip(&mut records) {
        notes.complete(record, &accounts);
    }
    let _ = Totals::add(state, &records);
    if let Err(error) = settle(setup, state, &all_notes, &records, &accounts) {
        setup.log().fault(Topic::Pool, &format!("a budget was not charged: {error}"));
    }
    for record in &records {
        setup.log().record("operation", || json!({ "record": record }));
    }
    if setup.config.general.history.enabled
        && let Err(error) = setup.history().append(&records)
    {
        setup.log().fault(Topic::Log, &format!("no history is kept: {error:#}"));
    }
}

/// Charges what each operation has used. An operation that was refused gets its clone back.
fn settle(
    setup: &Setup,
    state: &Folder,
    all_notes: &[Notes],
    records: &[Record],
    accounts: &Accounts,
) -> io::Result<()> {
    if all_notes.iter().all(|notes| notes.has_budget == 0) {
        return Ok(());
    }
    let classes = setup.config.classes(Some(state));
    let balances = Balances::open(state)?;
    for (notes, record) in all_notes.iter().zip(records) {
        if notes.has_budget == 0 {
            continue;
        }
        let rule = classes.rules.iter().find(|rule| rule.name == record.class);
        let Some(budget) = rule.and_then(|rule| rule.budget.as_ref()) else { continue };
        let cpu = match record.cpu {
            Some(cpu) if !record.at_least => cpu,
            seen => seen.unwrap_or(0.0).max(f64::from(notes.expected_millis) / 1e3),
        };
        let was_refused = record.was_refused() || record.would.as_deref() == Some("refuse");
        let left_without_running =
            record.end == End::Left && record.cpu.is_none() && notes.expected_millis == 0;
        let amounts = if was_refused {
            [0.0, -f64::from(notes.has_drawn_a_clone), 0.0]
        } else if left_without_running {
            continue;
        } else {
            [cpu, 0.0, record.bytes.unwrap_or(0) as f64]
        };
        let payer = Payer::of(&record.class, budget, &notes.requester(accounts));
        if !balances.charge(&payer, budget, amounts, Moment::now())? {
            let message = format!(
                "too many clients of the class {} are over their budgets, so some share one",
                record.class
            );
            setup.log().fault(Topic::Pool, &message);
        }
        if notes.is_a_partial_clone != 0 && record.end == End::Done {
            balances.give_grace(&payer, Moment::now())?;
        }
    }
    Ok(())
}
