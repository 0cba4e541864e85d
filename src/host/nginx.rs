//! nginx's configuration, as far as is needed to see how it runs git, and whether it takes a client's word for its name.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::procfs::slurp;
use crate::sys::clock::last_written;

const FOLDER: &str = "/etc/nginx";
const MAIN_FILE: &str = "/etc/nginx/nginx.conf";
const MOST_DEPTH: u32 = 32;

struct Directive {
    file: PathBuf,
    words: Vec<String>,
    block: Vec<Directive>,
}

/// Words, and `;`, `{` and `}`, without the comments and the quotes.
fn tokens(text: &str) -> Vec<String> {
    let mut tokens = Vec::new();
    let mut word = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            '#' if word.is_empty() => _ = characters.find(|&next| next == '\n'),
            '"' | '\'' if word.is_empty() => {
                let quoted: String = characters.by_ref().take_while(|&next| next != character).collect();
                tokens.push(quoted.replace(['{', '}', ';'], " "));
            }
            '{' if word.ends_with('$') => word.extend(characters.by_ref().take_while(|&next| next != '}')),
            ';' | '{' | '}' => tokens.extend([std::mem::take(&mut word), character.into()]),
            _ if character.is_whitespace() => tokens.push(std::mem::take(&mut word)),
            _ => word.push(character),
        }
    }
    tokens.retain(|token| !token.is_empty());
    tokens
}

fn files(pattern: &str) -> Vec<PathBuf> {
    let paths =
        glob::glob(&Path::new(FOLDER).join(pattern).to_string_lossy()).into_iter().flatten().flatten();
    paths.filter(|path| path.is_file()).filter_map(|path| path.canonicalize().ok()).collect()
}

/// The directives of `file`, with its includes in their places. It adds those files to `included`.
fn read(file: &Path, included: &mut BTreeSet<PathBuf>, depth: u32) -> Vec<Directive> {
    parse(&mut tokens(&slurp(file).unwrap_or_default()).into_iter(), file, included, depth)
}

fn parse(
    tokens: &mut impl Iterator<Item = String>,
    file: &Path,
    included: &mut BTreeSet<PathBuf>,
    depth: u32,
) -> Vec<Directive> {
    let mut directives = Vec::new();
    let mut words = Vec::<String>::new();
    while let Some(token) = tokens.next()
        && token != "}"
        && depth < MOST_DEPTH
    {
        match (token.as_str(), &words[..]) {
            (";", [include, pattern]) if include == "include" => {
                for other in files(pattern) {
                    directives.extend(read(&other, included, depth + 1));
                    included.insert(other);
                }
                words.clear();
            }
            (";" | "{", _) => {
                let block = if token == "{" { parse(tokens, file, included, depth + 1) } else { Vec::new() };
                directives.push(Directive { file: file.into(), words: std::mem::take(&mut words), block });
            }
            _ => words.push(token),
        }
    }
    directives
}

/// A location that runs `git-http-backend`.
pub struct Backend {
    /// The file that names the `program`.
    pub file: PathBuf,
    pub program: PathBuf,
    /// Where nginx finds fcgiwrap, if that is a Unix socket.
    pub socket: Option<PathBuf>,
}

fn find_backends(block: &[Directive], found: &mut Vec<Backend>) {
    let mut socket = None;
    let mut script = None;
    for directive in block {
        match &directive.words[..] {
            [name, address] if name == "fastcgi_pass" => {
                socket = address.strip_prefix("unix:").map(PathBuf::from)
            }
            [name, key, program] if name == "fastcgi_param" && key == "SCRIPT_FILENAME" => {
                script = Some((&directive.file, program))
            }
            _ => find_backends(&directive.block, found),
        }
    }
    if let Some((file, program)) = script.filter(|(_, program)| program.ends_with("git-http-backend")) {
        found.push(Backend { file: file.clone(), program: program.into(), socket });
    }
}

/// The backends that are in force, or will be after a reload.
pub fn backends() -> Vec<Backend> {
    let mut found = Vec::new();
    find_backends(&read(Path::new(MAIN_FILE), &mut BTreeSet::new(), 0), &mut found);
    found
}

/// A location that hands its requests to another server.
pub struct Pass {
    pub file: PathBuf,
    /// Such as `proxy`, `fastcgi` or `uwsgi`.
    pub protocol: String,
    /// The words of the location's own directives, and of the `upstream` that it names.
    pub words: Vec<String>,
    /// The file and the value of the `PROTOCOL_read_timeout` that applies; `None` if that has its default.
    pub read_timeout: Option<(PathBuf, String)>,
}

/// `outer` are the directives of the blocks around `block`, the outermost first.
fn find_passes<'a>(block: &'a [Directive], outer: &[&'a Directive], found: &mut Vec<Pass>) {
    let in_force: Vec<&Directive> = outer.iter().copied().chain(block).collect();
    for directive in block {
        find_passes(&directive.block, &in_force, found);
        let [name, target] = &directive.words[..] else { continue };
        let Some(protocol) = name.strip_suffix("_pass") else { continue };
        let host =
            target.rsplit("://").next().and_then(|rest| rest.split(['/', '$']).next()).unwrap_or_default();
        let upstream =
            in_force.iter().filter(|other| other.words == ["upstream", host]).flat_map(|other| &other.block);
        let timeout = format!("{protocol}_read_timeout");
        found.push(Pass {
            file: directive.file.clone(),
            protocol: protocol.into(),
            words: block.iter().chain(upstream).flat_map(|other| other.words.clone()).collect(),
            read_timeout: in_force.iter().rev().find_map(|other| match &other.words[..] {
                [name, value] if *name == timeout => Some((other.file.clone(), value.clone())),
                _ => None,
            }),
        });
    }
}

pub fn passes() -> Vec<Pass> {
    let mut found = Vec::new();
    find_passes(&read(Path::new(MAIN_FILE), &mut BTreeSet::new(), 0), &[], &mut found);
    found
}

/// When the newest of the files in force was written.
pub fn changed() -> Option<SystemTime> {
    let mut files = BTreeSet::from([MAIN_FILE.into()]);
    read(Path::new(MAIN_FILE), &mut files, 0);
    files.iter().filter_map(last_written).max()
}

/// What a block passes on to those inside it.
#[derive(Clone, Copy, Default)]
struct Inherited {
    asks_for_password: bool,
    accepts_other_proof: bool,
    passes_name: bool,
}

fn find_unchecked_names(block: &[Directive], mut inherited: Inherited, found: &mut BTreeSet<PathBuf>) {
    let named = |name: &'static str| {
        block.iter().filter(move |directive| directive.words.first().is_some_and(|first| first == name))
    };
    let for_pushes = named("limit_except").flat_map(|directive| &directive.block);
    for directive in block.iter().chain(for_pushes) {
        match &directive.words[..] {
            [name, realm] if name == "auth_basic" => inherited.asks_for_password = realm != "off",
            [name, value] if name == "satisfy" => inherited.accepts_other_proof = value == "any",
            _ => {}
        }
    }
    // A block with any parameter of its own inherits none, and of two values fcgiwrap takes the last.
    if named("fastcgi_param").next().is_some() {
        let name =
            named("fastcgi_param").rfind(|param| param.words.get(1).is_some_and(|key| key == "REMOTE_USER"));
        inherited.passes_name =
            name.is_some_and(|param| param.words.iter().any(|word| word == "$remote_user"));
    }
    let backend = named("fastcgi_param")
        .find(|param| param.words.iter().any(|word| word.ends_with("git-http-backend")));
    let is_checked = inherited.asks_for_password && !inherited.accepts_other_proof;
    if let Some(backend) = backend
        && inherited.passes_name
        && !is_checked
    {
        found.insert(backend.file.clone());
    }
    for directive in block {
        find_unchecked_names(&directive.block, inherited, found);
    }
}

/// The files in which git is given a user name whose password nobody has checked. Git takes any name for a login.
pub fn files_open_to_any_push() -> BTreeSet<PathBuf> {
    let mut included = BTreeSet::new();
    let all: Vec<_> = files("**/*").into_iter().map(|file| (read(&file, &mut included, 0), file)).collect();
    let mut found = BTreeSet::new();
    for (directives, _) in all.iter().filter(|(_, file)| !included.contains(file)) {
        find_unchecked_names(directives, Inherited::default(), &mut found);
    }
    found
}
