//! Whether git answers a request that is made as a server would make it, with us in the way or not.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use super::request::{self, Request};
use crate::host::accounts::{Account, Accounts};
use crate::host::servers::Server;
use crate::host::tools::streams_of;
use crate::pool::probe;

/// An empty repository of the account's. It is in `/run`, since a service may have a `/tmp` of its own.
fn scratch_repository(account: &Account) -> Result<(TempDir, PathBuf)> {
    let folder = tempfile::Builder::new().prefix("git-check-").tempdir_in("/run")?;
    let repo = folder.path().join("empty.git");
    for path in [folder.path().to_owned(), repo.clone(), repo.join("objects"), repo.join("refs")] {
        fs::create_dir_all(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o755))?;
    }
    fs::write(repo.join("HEAD"), "ref: refs/heads/main\n")?;
    fs::set_permissions(repo.join("HEAD"), Permissions::from_mode(0o644))?;
    // Git serves only what the account owns. Root writes nothing there after this.
    chown(&repo, Some(account.uid), None)?;
    Ok((folder, repo))
}

/// For root: what came of a request by each way into `server`. One that stops at our pool counts as answered.
pub fn answers(server: &Server) -> Result<Vec<Result<()>>> {
    let accounts = Accounts::read();
    let account = accounts.named(&server.account).context("its account has gone")?;
    if let Some(cause) = request::hindrance(server, &account) {
        bail!("{cause}");
    }
    let (_folder, repo) = scratch_repository(&account)?;
    let answer = |mut request: Request| {
        let [refs, said] = streams_of(&mut request.command)?;
        if refs.ends_with("0000") || probe::find_reply(&said).is_some() {
            return Ok(());
        }
        bail!("git gave no refs: {}", said.lines().next().unwrap_or("it said nothing"))
    };
    Ok(request::all(server, &account, &repo)?.into_iter().map(answer).collect())
}
