//! Naming clients and repositories: by a glob, or by a range of addresses.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

/// Who asks for what. The texts are in the form in which they are shown.
#[derive(Clone, Debug, Default)]
pub struct Requester {
    pub client: String,
    /// Whether it has no checked name: only an address, or nothing.
    pub is_anonymous: bool,
    pub address: Option<IpAddr>,
    pub repo: String,
    pub service: String,
    pub agent: String,
    /// Empty until it has been put in one.
    pub class: String,
}

impl fmt::Display for Requester {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} for {} {}", self.service, self.client, self.repo)
    }
}

/// The address of a client that goes by its address, or by its IPv6 network.
pub fn address_of(client: &str) -> Option<IpAddr> {
    client.trim_end_matches("/64").parse().ok()
}

impl Requester {
    /// A client of which only the name is known, as from the history.
    pub fn called(client: &str) -> Self {
        let address = address_of(client);
        Self {
            client: client.into(),
            is_anonymous: address.is_some() || client.is_empty(),
            address,
            ..Self::default()
        }
    }

    /// A range, or a glob such as `10.20.*`, also matches a named client's address.
    pub fn is_client(&self, pattern: &str) -> bool {
        if pattern == self.client {
            return true;
        }
        match range(pattern) {
            Some(range) => self.address.is_some_and(|address| range.contains(&address)),
            None if is_for_addresses(pattern) => {
                let address = self.address.map(|address| address.to_string());
                matches(pattern, &self.client) || address.is_some_and(|address| matches(pattern, &address))
            }
            None => matches(pattern, &self.client),
        }
    }

    /// A pattern that does not start at the root names the end of the path. `.git` may be left out.
    pub fn is_repo(&self, pattern: &str) -> bool {
        let bare = self.repo.strip_suffix(".git").map_or("", |bare| bare.trim_end_matches('/'));
        [&self.repo[..], bare].into_iter().filter(|path| !path.is_empty()).any(|path| {
            let mut tails = path.match_indices('/').map(|(slash, _)| &path[slash + 1..]);
            matches(pattern, path)
                || !pattern.starts_with(['/', '*']) && tails.any(|tail| matches(pattern, tail))
        })
    }
}

fn is_for_addresses(glob: &str) -> bool {
    glob.starts_with(|first: char| first.is_ascii_hexdigit())
        && glob.contains(['.', ':'])
        && glob.bytes().all(|byte| byte.is_ascii_hexdigit() || b".:*?[]-".contains(&byte))
}

pub fn range(pattern: &str) -> Option<IpNet> {
    // Every request tries every block, and most names show within a few bytes that they are no address.
    let is_v6 = match pattern.bytes().find(|byte| !byte.is_ascii_hexdigit())? {
        b':' => true,
        b'.' => false,
        _ => return None,
    };
    let slash = pattern.bytes().rposition(|byte| byte == b'/');
    let (address, length) = slash.map_or((pattern, None), |at| (&pattern[..at], Some(&pattern[at + 1..])));
    let address = if is_v6 { IpAddr::V6(address.parse().ok()?) } else { IpAddr::V4(address.parse().ok()?) };
    length.map_or(Some(address.into()), |length| IpNet::new(address, length.parse().ok()?).ok())
}

/// `*` matches slashes too.
pub fn matches(pattern: &str, text: &str) -> bool {
    // Most patterns fail on their plain start or end, and need not be compiled.
    let is_plain = |(byte, _): &(u8, u8)| !matches!(byte, b'*' | b'?' | b'[' | b']');
    pattern.bytes().zip(text.bytes()).take_while(is_plain).all(|(a, b)| a == b)
        && pattern.bytes().rev().zip(text.bytes().rev()).take_while(is_plain).all(|(a, b)| a == b)
        && glob::Pattern::new(pattern).is_ok_and(|glob| glob.matches(text))
}

/// Why `pattern` is no glob, and what to write.
pub fn check(pattern: &str) -> Result<(), (&'static str, &'static str)> {
    if pattern.is_empty() {
        return Err(("the pattern is empty", "write a name, or * for all"));
    }
    match glob::Pattern::new(pattern) {
        Ok(_) => Ok(()),
        Err(_) => Err(("not a valid pattern", "use *, ? and [a-z]; write [*] for the character itself")),
    }
}

/// The same for a client, which may also be a range.
pub fn check_client(pattern: &str) -> Result<(), (&'static str, &'static str)> {
    let is_address =
        |start: &str| start.contains(':') || start.bytes().all(|byte| b"0123456789.".contains(&byte));
    match pattern.split_once('/') {
        Some((start, _)) if is_address(start) && range(pattern).is_none() => {
            Err(("not a valid range of addresses", "write it as 10.20.0.0/16 or 2001:db8::/32"))
        }
        _ => check(pattern),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_goes_by_its_name_or_its_address() {
        let named = |address: &str| Requester {
            client: "ci-7".into(),
            address: address.parse().ok(),
            ..Requester::default()
        };
        let patterns =
            ["ci-*", "ci-[0-9]", "ci", "10.20.0.0/16", "10.20.3.4", "10.21.0.0/16", "2001:db8::/32"];
        let found = |address| patterns.map(|pattern| u8::from(named(address).is_client(pattern)));
        assert_eq!(found("10.20.3.4"), [1, 1, 0, 1, 1, 0, 0]);
        assert_eq!(
            ["10.20.*", "10.21.*", "1*"].map(|glob| named("10.20.3.4").is_client(glob)),
            [true, false, false]
        );
        assert_eq!(found("2001:db8:1::5"), [1, 1, 0, 0, 0, 0, 1]);
        assert_eq!(
            ["10.0.0.0/33", "10.0/8", "[", "team/bot"].map(|text| check_client(text).is_ok()),
            [false, false, false, true]
        );
    }

    #[test]
    fn a_repository_goes_by_its_whole_path_or_its_end() {
        let requester = Requester { repo: "/srv/git/team/big.git".into(), ..Requester::default() };
        let found = |pattern| requester.is_repo(pattern);
        assert!(["/srv/*", "big", "big.git", "team/*", "*ig*", "/srv/git/team/big"].into_iter().all(found));
        assert!(!["ig.git", "/team/*", "team", "/srv"].into_iter().any(found));
    }
}
