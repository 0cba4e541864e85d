//! Naming our pack hook in git's config, so that a fetch which goes round the shims still takes a ticket.

use std::path::{Path, PathBuf};

use super::changes::{Changes, add, is_plain};
use crate::git::config::{PACK_HOOK, is_the_net, system_file};
use crate::git::executable::RealGit;
use crate::host::accounts::Account;
use crate::host::tools::{run_as, streams_of};
use crate::shim::callback::{COMMAND, operators_among};
use crate::shim::net;

/// The git that a path round the shims is most likely to name.
const USUAL_GIT: &str = "/usr/bin/git";

pub fn spread(changes: &mut Changes, account: &Account) {
    let Some(executable) =
        changes.shims.join("git").canonicalize().ok().filter(|path| is_plain(&path.to_string_lossy()))
    else {
        return;
    };
    let gits =
        [RealGit::on_path(), RealGit::at(Path::new(USUAL_GIT))].into_iter().filter_map(RealGit::trusted);
    let mut files: Vec<PathBuf> = Vec::new();
    for git in gits.filter(|git| !git.is_script) {
        let [system, global] = ["--system", "--global"].map(|scope| hooks(&git, account, scope));
        // The account's own hook wins over the system's.
        let own_file = (!global.is_empty()).then(|| account.home.join(".gitconfig"));
        for (file, hooks) in [(system_file(&git), system), (own_file, global)] {
            if let Some(file) = file.filter(|file| !files.contains(file)) {
                add_hook(changes, &file, &hooks, &executable);
                files.push(file);
            }
        }
    }
}

/// The pack hooks that `git` finds in one `scope` of the account's config.
fn hooks(git: &RealGit, account: &Account, scope: &str) -> Vec<String> {
    let mut ask = run_as(account.name, &git.path);
    let [values, _] = streams_of(ask.args(["config", scope, "--includes", "--null", "--get-all", PACK_HOOK]))
        .unwrap_or_default();
    values.split_terminator('\0').map(str::to_owned).collect()
}

fn add_hook(changes: &mut Changes, file: &Path, earlier: &[String], executable: &Path) {
    if earlier.last().is_some_and(|hook| is_the_net(hook.as_bytes()) || hook.contains(COMMAND)) {
        return;
    }
    if file.is_symlink() {
        let task = "is a symlink, so add shims/hook.gitconfig to its target, to catch fetches that go round the shims";
        return changes.advice.push(format!("{} {task}", file.display()));
    }
    let hook = net::hook(executable, operators_among(earlier.iter().map(String::as_bytes)).as_deref());
    let escaped = hook.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    changes.share(add(file, '#', &format!("[uploadpack]\n\tpackObjectsHook = \"{escaped}\"")));
}
