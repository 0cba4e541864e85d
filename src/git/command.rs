//! Which git commands may change a repository.

/// Any other command is taken to write, and so is an alias.
const READERS: [&str; 46] = [
    "annotate",
    "archive",
    "blame",
    "cat-file",
    "check-attr",
    "check-ignore",
    "check-mailmap",
    "check-ref-format",
    "cherry",
    "count-objects",
    "credential",
    "describe",
    "diff",
    "diff-files",
    "diff-index",
    "diff-tree",
    "fast-export",
    "for-each-ref",
    "format-patch",
    "grep",
    "help",
    "log",
    "ls-files",
    "ls-remote",
    "ls-tree",
    "merge-base",
    "name-rev",
    "patch-id",
    "range-diff",
    "rev-list",
    "rev-parse",
    "shortlog",
    "show",
    "show-branch",
    "show-index",
    "show-ref",
    "status",
    "stripspace",
    "var",
    "verify-commit",
    "verify-pack",
    "verify-tag",
    "version",
    "daemon",
    "http-backend",
    "shell",
];

/// `words` are git's arguments from the subcommand on.
pub fn may_write(words: &[&[u8]]) -> bool {
    let Some((name, arguments)) = words.split_first() else { return false };
    let has = |starts: &[&str]| {
        arguments.iter().any(|word| starts.iter().any(|start| word.starts_with(start.as_bytes())))
    };
    match *name {
        b"config" => !has(&["--get", "--list", "--global"]),
        b"branch" | b"tag" => !has(&["--contains", "--list", "--points-at", "--merged"]),
        b"bundle" => has(&["unbundle"]),
        // A new work tree is no repository that anybody serves.
        b"clone" => has(&["--bare", "--mirror"]),
        b"fsck" => has(&["--lost-found"]),
        b"hash-object" => has(&["-w"]),
        b"pack-objects" => !has(&["--stdout"]),
        b"read-tree" => !has(&["--index-output"]),
        b"remote" => arguments.first().is_some_and(|&action| action != b"get-url"),
        b"symbolic-ref" => {
            has(&["-d", "--delete"]) || arguments.iter().filter(|word| !word.starts_with(b"-")).count() > 1
        }
        [b'-', ..] => false,
        name => !READERS.iter().any(|reader| reader.as_bytes() == name),
    }
}

/// Whether a forge runs this for its repositories' upkeep or its mirrors, and never for somebody who waits. What it fetches
/// for a pull request or a merge, it fetches with `--no-tags`.
pub fn is_upkeep(words: &[&[u8]]) -> bool {
    let has = |option: &str| words.contains(&option.as_bytes());
    match words {
        [b"gc" | b"fsck", ..] | [b"remote", b"update", ..] => true,
        [b"fetch", ..] => has("--tags"),
        [b"push", ..] => has("--mirror"),
        _ => false,
    }
}
