//! Making a request as a server would now, and seeing whether it takes a ticket.

use std::process::Command;

use anyhow::Result;

use super::request;
use crate::host::accounts::Accounts;
use crate::host::running;
use crate::host::servers::{Server, Software};
use crate::host::tools::streams_of;
use crate::pool::probe::{self, Reply};

/// The repository that a request asks for. It need not exist, since a ticket is taken before git looks for it.
const NOWHERE: &str = "/nonexistent";

pub enum Proof {
    /// The text says what became of the request.
    Protected(&'static str),
    /// The request takes a ticket, and the mode is `observe`.
    Observed,
    /// In this variant and the next two, the text gives the reason.
    Failed(String),
    Stale(String),
    Unknown(String),
}

impl Proof {
    pub fn reached_the_pool(&self) -> bool {
        matches!(self, Self::Protected(_) | Self::Observed)
    }
}

pub fn prove(server: &Server) -> Proof {
    let accounts = Accounts::read();
    let Some(account) = accounts.named(&server.account) else {
        return Proof::Unknown(format!("there is no account {} in /etc/passwd", server.account));
    };
    if let Some(cause) = request::hindrance(server, &account) {
        return Proof::Unknown(cause);
    }
    let requests = request::all(server, &account, NOWHERE.as_ref());
    match requests.and_then(|requests| try_requests(server, requests)) {
        Ok(proof) if proof.reached_the_pool() && running::is_stale(server) => {
            let name = if server.software == Software::Ssh { "sshd" } else { server.software.name() };
            Proof::Stale(format!("{name} has not read its config since that changed"))
        }
        Ok(proof) => proof,
        Err(error) => Proof::Failed(format!("{error:#}")),
    }
}

/// The first request that comes to us decides.
fn try_requests(server: &Server, requests: Vec<Command>) -> Result<Proof> {
    for mut request in requests {
        let [_, stderr] = streams_of(&mut request)?;
        match probe::find_reply(&stderr) {
            Some(Reply::Enforced) => return Ok(Proof::Protected("taken a ticket")),
            Some(Reply::HeldBack) => return Ok(Proof::Protected("been held back by the pool")),
            Some(Reply::Observed) => return Ok(Proof::Observed),
            Some(Reply::Failed(cause)) => return Ok(Proof::Failed(cause.into())),
            None => {}
        }
    }
    let hint = match server.software {
        _ if !server.leads_to_us => format!("{} does not lead to the shims", server.file.display()),
        Software::Ssh => {
            format!("`mode` is \"off\", or a start-up file of {}'s shell sets PATH", server.account)
        }
        Software::Gitolite => "`mode` is \"off\", or a trigger sets PATH".into(),
        _ => format!("`mode` is \"off\", or {} is no shim", server.program.display()),
    };
    Ok(Proof::Failed(format!("a request took no ticket: {hint}")))
}
