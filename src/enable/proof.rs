//! Making a request as a server would now, and seeing whether it takes a ticket.

use std::os::unix::net::UnixStream;

use anyhow::Result;

use super::confinement;
use super::evidence::{Evidence, Gap};
use super::request::{self, Request};
use crate::host::accounts::Accounts;
use crate::host::servers::{Server, Software};
use crate::host::tools::streams_of;
use crate::host::{nginx, running};
use crate::pool::probe::{self, Reply};

/// The repository that a request asks for. It need not exist, since a ticket is taken before git looks for it.
const NOWHERE: &str = "/nonexistent";

pub enum Proof {
    /// The text says what became of the request.
    Protected(&'static str),
    /// The request takes a ticket, and the mode is `observe`.
    Observed,
    /// Some requests take no ticket, or the cache is on and cannot be used.
    InPart(Gap),
    /// The requests that could be made take a ticket. The text names the keys by which none could.
    Untried(String),
    /// In this variant and the next two, the text gives the reason.
    Failed(String),
    Stale(String),
    Unknown(String),
}

impl Proof {
    pub fn reached_the_pool(&self) -> bool {
        !matches!(self, Self::Failed(_) | Self::Stale(_) | Self::Unknown(_))
    }
}

/// What a request of our own and the `evidence` of real clients say together.
pub fn prove(server: &Server, evidence: &Evidence) -> Proof {
    let proof = probe(server);
    let proof = if proof.reached_the_pool() {
        ask_selinux(server, evidence)
            .unwrap_or_else(|error| Some(Proof::Unknown(format!("{error:#}"))))
            .unwrap_or(proof)
    } else {
        proof
    };
    if !matches!(proof, Proof::Failed(_) | Proof::Stale(_))
        && let Some(gap) = evidence.gap_in(server)
    {
        return Proof::InPart(gap);
    }
    let accounts = Accounts::read();
    let account = accounts.named(&server.account).filter(|_| server.software == Software::Ssh);
    match (proof, account.as_ref().and_then(request::keys_not_tried)) {
        (Proof::Protected(_) | Proof::Observed, Some(keys)) if !evidence.has_a_ticket_by(server) => {
            Proof::Untried(keys)
        }
        (proof, _) => proof,
    }
}

/// `None` if SELinux keeps `server` out of no folder that it needs.
fn ask_selinux(server: &Server, evidence: &Evidence) -> Result<Option<Proof>> {
    let contexts = confinement::contexts(server)?;
    if let Some(obstacle) = confinement::obstacle(&contexts, [&evidence.state_dir])? {
        return Ok(Some(Proof::Failed(obstacle)));
    }
    let obstacle = confinement::obstacle(&contexts, &evidence.cache_dir)?;
    Ok(obstacle.map(|obstacle| Proof::InPart(Gap::of_the_cache(&obstacle))))
}

/// Why nginx cannot hand a request on, though it runs.
pub(super) fn dead_end(server: &Server) -> Option<String> {
    let socket = nginx::backends().into_iter().find(|backend| backend.file == server.file)?.socket?;
    let error = UnixStream::connect(&socket).err()?;
    running::worker(server)?;
    Some(format!(
        "fcgiwrap does not listen on {} ({error}); name its socket in the fastcgi_pass of {}",
        socket.display(),
        server.file.display()
    ))
}

pub(super) fn probe(server: &Server) -> Proof {
    let accounts = Accounts::read();
    let Some(account) = accounts.named(&server.account) else {
        return Proof::Unknown(format!("there is no account {} in /etc/passwd", server.account));
    };
    if let Some(cause) = request::hindrance(server, &account) {
        return Proof::Unknown(cause);
    }
    if server.software.is_web() && server.program.as_os_str().is_empty() {
        return Proof::Failed(format!(
            "nothing in {}'s config runs git-http-backend",
            server.software.name()
        ));
    }
    if server.software == Software::Nginx
        && let Some(cause) = dead_end(server)
    {
        return Proof::Failed(cause);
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

/// Every kind of key of an SSH account must come to us. Otherwise one request is enough, since gitolite may refuse the rest.
fn try_requests(server: &Server, requests: Vec<Request>) -> Result<Proof> {
    let (mut proof, mut gap) = (None, None);
    for Request { mut command, key_command } in requests {
        let [_, stderr] = streams_of(&mut command)?;
        gap = gap.or(probe::find_cache_fault(&stderr).map(Gap::of_the_cache));
        match (probe::find_reply(&stderr), key_command) {
            (Some(Reply::Enforced), _) => proof = Some(Proof::Protected("taken a ticket")),
            (Some(Reply::HeldBack), _) => proof = Some(Proof::Protected("been held back by the pool")),
            (Some(Reply::Observed), _) => proof = Some(Proof::Observed),
            (Some(Reply::Failed(cause)), _) => return Ok(Proof::Failed(cause.into())),
            (None, Some(command)) if server.leads_to_us => gap = Some(Gap::of_key(&command)),
            (None, _) if server.software == Software::Ssh => return Ok(no_ticket(server)),
            (None, _) => {}
        }
        if proof.is_some() && server.software != Software::Ssh {
            break;
        }
    }
    Ok(gap.map(Proof::InPart).or(proof).unwrap_or_else(|| no_ticket(server)))
}

fn no_ticket(server: &Server) -> Proof {
    let hint = match server.software {
        _ if !server.leads_to_us => format!("{} does not lead to the shims", server.file.display()),
        Software::Ssh => {
            format!(
                "`mode` is \"off\", or a start-up file of {}'s shell sets PATH, or only some of its keys lead to us",
                server.account
            )
        }
        Software::Gitolite => "`mode` is \"off\", or a trigger sets PATH".into(),
        _ => format!("`mode` is \"off\", or {} is no shim", server.program.display()),
    };
    Proof::Failed(format!("a request took no ticket: {hint}"))
}
