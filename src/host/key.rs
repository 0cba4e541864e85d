//! One line of `authorized_keys`, or of a file of principals.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use sha2::{Digest, Sha256};

#[derive(Debug, PartialEq)]
pub struct Key<'a> {
    /// What sshd gives the account's shell in place of the client's command.
    pub command: Option<String>,
    /// The key itself, in base64.
    pub blob: &'a str,
    pub comment: &'a str,
}

/// The first word of `text`, and the rest.
fn split_word(text: &str) -> (&str, &str) {
    text.split_once([' ', '\t']).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// The options at the start of `line` without their quotes, and the rest.
fn split_options(line: &str) -> (Vec<String>, &str) {
    let (mut options, mut option, mut is_quoted) = (Vec::new(), String::new(), false);
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' if characters.as_str().starts_with('"') => option.extend(characters.next()),
            '"' => is_quoted = !is_quoted,
            ',' if !is_quoted => options.push(std::mem::take(&mut option)),
            ' ' | '\t' if !is_quoted => break,
            _ => option.push(character),
        }
    }
    options.push(option);
    (options, characters.as_str().trim_start())
}

impl<'a> Key<'a> {
    /// `None` for a comment or a blank line.
    pub fn parse(line: &'a str) -> Option<Self> {
        let line = Some(line.trim()).filter(|line| !line.is_empty() && !line.starts_with('#'))?;
        let has_options = !["ssh-", "ecdsa-", "sk-"].iter().any(|kind| line.starts_with(kind));
        let (options, rest) = if has_options { split_options(line) } else { (Vec::new(), line) };
        let command = options.iter().find_map(|option| {
            let (name, value) = option.split_once('=')?;
            name.eq_ignore_ascii_case("command").then(|| value.to_owned())
        });
        let (blob, comment) = split_word(split_word(rest).1);
        Some(Self { command, blob, comment })
    }

    /// The words of its command; empty if it has none.
    pub fn words(&self) -> Vec<String> {
        let split = |command: &String| shlex::split(command).unwrap_or_else(|| vec![command.clone()]);
        self.command.as_ref().map(split).unwrap_or_default()
    }
}

/// As `ssh-keygen -l` prints it. That of a certificate is the whole certificate's.
pub fn fingerprint(blob: &str) -> Option<String> {
    let digest = Sha256::digest(BASE64_STANDARD.decode(blob).ok()?);
    Some(format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(digest)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_read_as_sshd_reads_it() {
        let bound = r#" restrict,from="a,b",Command="git-shell -c \"$X\""	ssh-ed25519  AAAA ci runner 1 "#;
        let command = Some(r#"git-shell -c "$X""#.to_owned());
        assert_eq!(Key::parse(bound), Some(Key { command, blob: "AAAA", comment: "ci runner 1" }));
        let plain = Key { command: None, blob: "AAAA", comment: "command=\"x\"" };
        assert_eq!(Key::parse("ssh-rsa AAAA command=\"x\"\r"), Some(plain));
        assert_eq!(["", " # ssh-rsa AAAA"].map(Key::parse), [None, None]);
    }
}
