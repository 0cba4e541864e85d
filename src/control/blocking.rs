//! Blocking and unblocking.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use super::cancel::block_waiters;
use crate::host::accounts::Accounts;
use crate::host::servers;
use crate::orders::Orders;
use crate::orders::blocks::{Block, Blocks, Target, TargetKind};
use crate::policy::class::DEFAULT;
use crate::policy::operation::Way;
use crate::policy::pattern::{matches, range};
use crate::pool::Connection;
use crate::pool::store::header::WaySeen;
use crate::setup::Setup;
use crate::text;

pub struct Blocked {
    /// How many operations that the block covers are running.
    pub running: usize,
    /// An error says why the block will not outlast a reboot.
    pub is_kept: Result<()>,
}

pub fn describe_end(length: Option<Duration>) -> String {
    length.map_or("until `git-throttle unblock`".into(), |time| format!("for {}", text::duration(time)))
}

/// Replaces any block of the same `target`.
pub fn block(
    connection: &mut Connection,
    target: Target,
    length: Option<Duration>,
    reason: &str,
) -> Result<Blocked> {
    let orders = connection.orders();
    let (_, written) =
        Blocks::change(orders, |old| *old == target, Some(Block::new(target, length, reason)))?;
    let is_kept = written.and_then(|()| orders.ensure_disk_is_seen());
    let why = if reason.is_empty() { String::new() } else { format!(": {reason}") };
    connection.setup.log().command("block", &format!("blocked {target} {}{why}", describe_end(length)));
    let running = block_waiters(connection, |requester| target.covers(requester))?;
    Ok(Blocked { running, is_kept })
}

/// Why `target` may miss the requests that it is meant for, to judge by the requests that the pool has seen so far.
pub fn doubt(connection: &Connection, target: Target) -> Option<String> {
    let ways = &connection.files.table.header.ways;
    let has_had = |sign: fn(&WaySeen) -> u8| ways.iter().any(|way| sign(way) != 0);
    let has_seen_any = ways.iter().any(|way| way.count > 0);
    let is_behind_gitea = || {
        if has_seen_any {
            ways[Way::Gitea as usize].lacked_address != 0
        } else {
            servers::find().iter().any(|server| server.software == servers::Software::Gitea)
        }
    };
    let is_an_address = range(target.pattern).is_some();
    let could_match_an_address =
        target.pattern.bytes().all(|byte| byte.is_ascii_hexdigit() || b".:/*?[]-".contains(&byte));
    let is_an_account = || Accounts::read().iter().any(|account| matches(target.pattern, account.name));
    let is_one_path = target.pattern.starts_with('/') && !target.pattern.contains(['*', '?', '[']);
    let exists_with = |ending: &str| Path::new(&[target.pattern, ending].concat()).exists();
    let classes = connection.setup.config.classes(None);
    let is_a_class = |name: &str| matches(target.pattern, name);
    let cause = match target.kind {
        TargetKind::Class
            if !is_a_class(DEFAULT) && !classes.rules.iter().any(|rule| is_a_class(&rule.name)) =>
        {
            "there is no class of that name, so this block matches nobody; `git-throttle config` lists them"
        }
        TargetKind::Client if classes.rules.iter().any(|rule| rule.name == target.pattern) => {
            "that is the name of a class, and this block is only for a client of that name; for the class, use --class"
        }
        TargetKind::Client if is_an_address && is_behind_gitea() => {
            "Gitea passes no address on over HTTP, so this block matches none of those requests; block the repository, or \
             the address in your proxy"
        }
        TargetKind::Agent if is_behind_gitea() && !has_had(|way| way.had_agent) => {
            "Gitea passes no user agent on, so this block can match nobody; block the repository, or the agent in your proxy"
        }
        TargetKind::Client if is_an_address && has_seen_any && !has_had(|way| way.had_address) => {
            "no request to this server has had an address, so this block may match nobody"
        }
        TargetKind::Client
            if has_seen_any
                && !has_had(|way| way.had_name)
                && !could_match_an_address
                && !is_an_account() =>
        {
            "no request to this server has had a name, so this block may match nobody; `git-throttle report` shows the clients"
        }
        TargetKind::Agent if has_seen_any && !has_had(|way| way.had_agent) => {
            "no request to this server has had a user agent, which only HTTP sends, so this block may match nobody"
        }
        TargetKind::Repo if is_one_path && !exists_with("") && !exists_with(".git") => {
            "there is no repository at that path, so this block may match nobody"
        }
        _ => return None,
    };
    Some(cause.into())
}

/// Lifts the block of `target`, or every block if there is no `target`. Returns how many blocks it lifted.
pub fn unblock(setup: &Setup, target: Option<Target>) -> Result<usize> {
    let connection = Connection::open_existing(setup)?;
    let orders = Orders { setup, state: connection.as_ref().map(Connection::folder) };
    let is_lifted = |old: &Target| target.is_none_or(|target| *old == target);
    let (lifted, written) = Blocks::change(orders, is_lifted, None)?;
    if lifted > 0 {
        let what = target.map_or_else(|| format!("all {lifted}"), |target| target.to_string());
        setup.log().command("unblock", &format!("unblocked {what}"));
    }
    let is_still_on_disk =
        Blocks::read(Orders { setup, state: None }).iter().any(|block| is_lifted(&block.target));
    if is_still_on_disk {
        written.context("it is lifted, but would be back after a reboot")?;
    }
    Ok(lifted)
}
