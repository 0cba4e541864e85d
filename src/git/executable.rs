//! Finding the real git, and never a shim again.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use crate::sys::entry::MARK;
use crate::sys::process::{Launch, started_as};
use crate::sys::trust::ensure_only_root_can_change;

pub const EXEC_PATH: &str = "GIT_EXEC_PATH";
/// Counts the wrapper scripts that we have handed over to, since one may call a shim in its turn.
const WRAPPERS: &str = "GIT_THROTTLE_WRAPPERS";
const MOST_WRAPPERS: u32 = 8;
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Shim,
    Script,
    Binary,
}

/// What kind of program is at `path`, if one is.
pub fn inspect(path: &Path) -> Option<Program> {
    let mut start = [0; 1024];
    let read = |mut file: File| file.read(&mut start);
    let length = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).and_then(read) {
        Ok(length) => Some(length),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return None,
        Err(_) => None,
    };
    access(path, AccessFlags::X_OK).ok()?;
    let Some(length) = length else {
        // Unreadable, or no descriptors are left. A link to us or a copy of us has our size.
        let size = fs::metadata(path).ok().filter(fs::Metadata::is_file)?.len();
        let ours = started_as().and_then(|path| fs::metadata(path).ok()).is_some_and(|own| own.len() == size);
        return Some(if ours { Program::Shim } else { Program::Binary });
    };
    Some(match &start[..length] {
        start if !start.starts_with(b"\x7fELF") => Program::Script,
        start if start.windows(MARK.len()).step_by(4).any(|window| window == MARK) => Program::Shim,
        _ => Program::Binary,
    })
}

pub fn is_shim_folder(folder: &Path) -> bool {
    inspect(&folder.join("git-upload-pack")) == Some(Program::Shim)
}

pub fn search_path() -> OsString {
    env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into())
}

fn wrappers_passed() -> u32 {
    env::var(WRAPPERS).ok().and_then(|count| count.parse().ok()).unwrap_or(0)
}

#[derive(Clone, Debug)]
pub struct RealGit {
    pub path: PathBuf,
    pub is_script: bool,
}

impl RealGit {
    pub fn at(path: &Path) -> Option<Self> {
        match inspect(path)? {
            Program::Shim => None,
            Program::Script if wrappers_passed() >= MOST_WRAPPERS => None,
            kind => Some(Self { path: path.to_owned(), is_script: kind == Program::Script }),
        }
    }

    /// The first `git` on PATH that is no shim. Relative entries are passed over: we may be running
    /// inside a repository that a client has pushed to.
    pub fn on_path() -> Option<Self> {
        Self::all_on_path().next()
    }

    pub fn all_on_path() -> impl Iterator<Item = Self> {
        let folders: Vec<PathBuf> =
            env::split_paths(&search_path()).filter(|folder| folder.is_absolute()).collect();
        folders.into_iter().filter_map(|folder| Self::at(&folder.join("git")))
    }

    /// For an operator's command. After `su`, root may have another account's PATH.
    pub fn trusted(first_choice: Option<Self>) -> Option<Self> {
        let mut choices = [first_choice?].into_iter().chain(Self::all_on_path());
        choices.find(|git| ensure_only_root_can_change(&git.path).is_ok())
    }

    /// The git that the variable names, else the one that the config file names, else the one on PATH. A variable that
    /// names nothing is an error; a config file that names nothing must not stop git.
    pub fn find(variable: Option<&Path>, configured: Option<&Path>) -> Option<Self> {
        if let Some(path) = variable.filter(|path| *path != "git") {
            match Self::at(path) {
                None if inspect(path).is_some() => {}
                named => return named,
            }
        }
        configured.and_then(Self::at).or_else(Self::on_path)
    }

    /// Git with `argv`, which starts with the name to call it by.
    pub fn launch(&self, argv: Vec<OsString>) -> Launch {
        let mut launch = Launch { program: self.path.clone(), argv, env: Vec::new() };
        if self.is_script {
            launch.env.push((WRAPPERS, Some((wrappers_passed() + 1).to_string().into())));
        }
        launch
    }

    /// What git says of its version, and the first two numbers in that text.
    pub fn version(&self) -> (String, Option<(u32, u32)>) {
        let output = self.launch(vec!["git".into(), "--version".into()]).child().output();
        let said = output
            .map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned())
            .unwrap_or_default();
        let mut numbers =
            said.trim_start_matches("git version ").split('.').map_while(|part| part.parse().ok());
        let version = numbers.next().zip(numbers.next());
        (said, version)
    }

    /// Whether this is the very file that git installed as `name`, and so acts on that name.
    pub fn answers_to(&self, name: &str) -> bool {
        let identity = |path: &Path| fs::metadata(path).ok().map(|status| (status.dev(), status.ino()));
        !self.is_script
            && identity(&self.path.with_file_name(name))
                .is_some_and(|twin| Some(twin) == identity(&self.path))
    }

    /// The folder of git's helper programs. It is found anew each time, so an upgrade cannot outdate it.
    pub fn exec_path(&self) -> Option<PathBuf> {
        let folder = fs::canonicalize(&self.path).ok()?.parent()?.to_owned();
        let prefix = folder.parent()?;
        let usual = [folder.clone(), prefix.join("libexec/git-core"), prefix.join("lib/git-core")];
        let found = usual.into_iter().find(|guess| !self.is_script && guess.join("git-sh-setup").is_file());
        found.or_else(|| {
            let mut ask = self.launch(vec!["git".into(), "--exec-path".into()]).child();
            let answer = ask.env_remove(EXEC_PATH).output().ok()?.stdout;
            let folder = PathBuf::from(String::from_utf8(answer).ok()?.trim_end_matches('\n'));
            (folder.is_absolute() && folder.is_dir()).then_some(folder)
        })
    }
}
