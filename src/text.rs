//! Making text safe to show or to quote, and numbers easy to read.

use std::fmt::Write;
use std::time::Duration;

/// Spells out whatever a terminal or log reader might act on: control characters, marks that
/// reorder or break lines, and bytes that are not UTF-8.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            let invisible = matches!(character, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{61c}' | '\u{feff}');
            if character.is_control() || invisible {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// A text from a field that is padded with zeros, safe to show.
pub fn unpadded(field: &[u8]) -> String {
    printable(field.split(|&byte| byte == 0).next().unwrap_or_default())
}

/// One word as git quotes it, for `sh`, an SSH command or GIT_CONFIG_PARAMETERS.
pub fn quote(word: &[u8]) -> Vec<u8> {
    let mut quoted = vec![b'\''];
    for &byte in word {
        match byte {
            b'\'' | b'!' => quoted.extend([b'\'', b'\\', byte, b'\'']),
            _ => quoted.push(byte),
        }
    }
    quoted.push(b'\'');
    quoted
}

/// [`quote`], for a command that the operator is to paste.
pub fn quoted(word: &str) -> String {
    String::from_utf8_lossy(&quote(word.as_bytes())).into_owned()
}

/// A share from 0 to 1, as `41%`.
pub fn percent(share: f64) -> String {
    format!("{}%", (share * 100.0).round() as i64)
}

/// `250ms`, `12s`, `3m05s` or `2h10m`.
pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{}ms", time.as_millis()),
        seconds @ 1..120 => format!("{seconds}s"),
        seconds @ 120..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
    }
}

/// Reads a time with units, such as `1m30s`.
pub fn parse_duration(text: &str) -> Option<Duration> {
    // humantime panics on a sum of exactly 2^64 seconds. Below this, not even years add up to that.
    const MOST: f64 = 5e11;
    let joined: String = text.split_whitespace().collect();
    let numbers = joined.split(|character: char| !character.is_ascii_digit() && character != '.');
    let sum: f64 = numbers.filter_map(|number| number.parse::<f64>().ok()).sum();
    if sum < MOST { humantime::parse_duration(text).ok() } else { None }
}

/// Like [`duration`], for seconds as they stand in a snapshot.
pub fn seconds(count: f64) -> String {
    duration(Duration::try_from_secs_f64(count).unwrap_or_default())
}

/// A Unix time as `12-25 18:30`, in UTC.
pub fn minute(time: f64) -> String {
    let time = std::time::UNIX_EPOCH + Duration::from_secs((time as u64).min(u32::MAX.into()));
    humantime::format_rfc3339_seconds(time).to_string()[5..16].replace('T', " ")
}

/// `512 B`, `44 MiB` or `1.5 GiB`.
pub fn size(bytes: u64) -> String {
    let unit = (bytes.max(1).ilog2() / 10).min(4);
    let tenths = (u128::from(bytes) * 10) >> (unit * 10);
    let name = ["B", "KiB", "MiB", "GiB", "TiB"][unit as usize];
    if tenths < 100 && !tenths.is_multiple_of(10) {
        format!("{}.{} {name}", tenths / 10, tenths % 10)
    } else {
        format!("{} {name}", tenths / 10)
    }
}

/// FNV-1a. These values are stored in shared state, so they must not vary between builds.
pub fn fingerprint(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Keeps the end of a text that is too long: that is where repositories differ.
pub fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    let tail = &text[text.len().saturating_sub(N)..];
    let mut field = [0; N];
    field[..tail.len()].copy_from_slice(tail);
    field
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_a_terminal_would_obey() {
        assert_eq!(printable(b"a\x1b[2J\n\xff"), "a\\u{1b}[2J\\n\\xff");
        assert_eq!(printable("café\u{202e}".as_bytes()), "café\\u{202e}");
    }

    #[test]
    fn sizes_and_times_read_well() {
        assert_eq!([size(0), size(1536), size(44 << 20)], ["0 B", "1.5 KiB", "44 MiB"]);
        assert_eq!([seconds(0.25), seconds(185.0), seconds(7800.0)], ["250ms", "3m05s", "2h10m"]);
    }

    #[test]
    fn a_time_too_long_to_hold_is_no_time() {
        assert_eq!(parse_duration("0.9s 18446744073709551615.1s"), None);
        assert_eq!(parse_duration("0.9s 18 446 744 073 709 551 615.1s"), None);
        assert_eq!(parse_duration("315360000000ms"), parse_duration("3650d"));
        assert_eq!(parse_duration("1m 30.5s"), Some(Duration::from_millis(90_500)));
    }
}
