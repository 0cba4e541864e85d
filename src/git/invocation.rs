//! What a command line asks git to do.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use strum::{EnumString, IntoStaticStr, VariantArray};

/// Git's global options that take the next word as their value.
const WITH_VALUE: [&str; 9] = [
    "-c",
    "-C",
    "--git-dir",
    "--work-tree",
    "--namespace",
    "--config-env",
    "--shallow-file",
    "--attr-source",
    "--super-prefix",
];
/// The global options after which git prints something, and runs no service.
const FINAL: [&str; 8] =
    ["-h", "--help", "-v", "--version", "--exec-path", "--html-path", "--man-path", "--info-path"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Service {
    UploadPack,
    ReceivePack,
    UploadArchive,
}

impl Service {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn program(self) -> String {
        ["git-", self.name()].concat()
    }

    pub fn named(name: &[u8]) -> Option<Self> {
        str::from_utf8(name).ok()?.parse().ok()
    }
}

/// A call of one of the three services.
#[derive(Clone, Debug)]
pub struct Invocation<'a> {
    pub service: Service,
    pub argv: &'a [OsString],
    /// Where the subcommand stands in `argv`; 0 if the program's name says it.
    pub subcommand: usize,
    pub stateless: bool,
    pub advertises: bool,
    /// Where `-C` options lead.
    pub directory: PathBuf,
    pub repository: Option<&'a OsStr>,
}

pub fn speaks_protocol_2() -> bool {
    std::env::var("GIT_PROTOCOL").is_ok_and(|protocol| protocol.split(':').any(|part| part == "version=2"))
}

/// The last part of `argv[0]`, less the dash of a login shell.
pub fn program_name(argv0: &OsStr) -> &[u8] {
    let name = argv0.as_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    name.strip_prefix(b"-").unwrap_or(name)
}

/// Where the global options of `git` end, and where its `-C` options lead.
pub fn skip_global_options(argv: &[OsString]) -> (usize, PathBuf) {
    let mut index = 1;
    let mut directory = PathBuf::new();
    while let Some(option) = argv.get(index).filter(|word| word.as_bytes().starts_with(b"-")) {
        if FINAL.iter().any(|last| option == last) || option.as_bytes().starts_with(b"--list-cmds=") {
            break;
        }
        if option == "-C"
            && let Some(path) = argv.get(index + 1)
        {
            directory.push(path);
        }
        index += if WITH_VALUE.iter().any(|known| option == known) { 2 } else { 1 };
    }
    (index, directory)
}

impl<'a> Invocation<'a> {
    /// `None` for every other git command.
    pub fn parse(argv: &'a [OsString]) -> Option<Self> {
        let (service, subcommand, directory) = match program_name(argv.first()?).strip_prefix(b"git-") {
            Some(name) => (Service::named(name)?, 0, PathBuf::new()),
            None => {
                let (index, directory) = skip_global_options(argv);
                (Service::named(argv.get(index)?.as_bytes())?, index, directory)
            }
        };
        let mut call = Self {
            service,
            argv,
            subcommand,
            directory,
            stateless: false,
            advertises: false,
            repository: None,
        };
        let mut words = argv[subcommand + 1..].iter();
        while let Some(word) = words.next() {
            match word.as_bytes() {
                b"--stateless-rpc" => call.stateless = true,
                b"--no-stateless-rpc" => call.stateless = false,
                b"--advertise-refs" | b"--http-backend-info-refs" => call.advertises = true,
                // Abbreviated or not, a negation must not get a whole fetch in on a cheap ticket.
                [b'-', b'-', b'n', b'o', b'-', b'a' | b'h', ..] => call.advertises = false,
                b"--timeout" => _ = words.next(),
                b"--" => call.repository = words.by_ref().last().map(OsString::as_os_str),
                [b'-', ..] => {}
                _ => call.repository = Some(word),
            }
        }
        call.advertises &= service != Service::UploadArchive;
        Some(call)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn a_service_is_found_after_global_options_but_not_as_their_value() {
        let argv = words("git -C a -c upload-pack -C b receive-pack --timeout 3 r.git");
        let call = Invocation::parse(&argv).unwrap();
        assert_eq!((call.service, call.subcommand), (Service::ReceivePack, 7));
        assert_eq!((call.directory.to_str(), call.repository), (Some("a/b"), Some("r.git".as_ref())));
        assert!(Invocation::parse(&words("git --version upload-pack")).is_none());
    }

    #[test]
    fn a_negated_option_makes_it_a_whole_fetch_again() {
        let advertises = |line: &str| Invocation::parse(&words(line)).unwrap().advertises;
        assert!(advertises("git-upload-pack --advertise-refs ."));
        assert!(!advertises("git-upload-pack --advertise-refs --no-adv ."));
    }
}
