//! The kinds of value that a setting can have.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use super::document::Invalid;
use super::expression;
use crate::policy::budget::Rate;
use crate::text;

const MAX_COUNT: f64 = 1e6;
const MAX_TIME: Duration = Duration::from_secs(10 * 365 * 86400);

type Parsed<T> = Result<T, Invalid>;

fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// `None` for `off` or `none`.
pub fn optional<T>(parse: impl Fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |text| if is_any(text, &["off", "none", "false"]) { Ok(None) } else { parse(text).map(Some) }
}

/// Rounded down, and at least 1. A product that falls a hair short of a whole number counts as that number.
pub fn round_count(value: f64) -> u32 {
    ((value + 1e-9) as u32).max(1)
}

pub fn count(text: &str, cpus: f64) -> Parsed<u32> {
    let value = expression::evaluate(text, cpus)?;
    if value < 0.0 && text.starts_with('-') {
        return Err(Invalid::new("a count cannot be negative", "use 1 or more"));
    }
    if value > MAX_COUNT {
        return Err(Invalid::new("the count is too large", "use at most 1000000"));
    }
    Ok(round_count(value))
}

/// A count for which 0 has a meaning, such as no limit. Only a written 0 has that meaning: a small `cpu/4` counts as 1.
pub fn whole(text: &str, cpus: f64) -> Parsed<u32> {
    if text.trim().parse() == Ok(0.0) { Ok(0) } else { count(text, cpus) }
}

pub fn share(text: &str) -> Parsed<f64> {
    let wrong = Invalid::new("expected a share from 0 to 1", "write it as 0.75 or 75%");
    if text.contains(',') {
        return Err(Invalid::comma());
    }
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |number| (number.trim_end(), 100.0));
    number
        .parse()
        .map(|value: f64| value / scale)
        .ok()
        .filter(|value| (0.0..=1.0).contains(value))
        .ok_or(wrong)
}

pub fn time(text: &str) -> Parsed<Duration> {
    let wrong =
        Invalid::new("expected a time of at most ten years", "write seconds, or units as in 500ms or 1m30s");
    if text.contains(',') {
        return Err(Invalid::comma());
    }
    let time = if let Ok(seconds) = text.parse() {
        Some(Duration::from_secs(seconds))
    } else if let Ok(seconds) = text.parse() {
        Duration::try_from_secs_f64(seconds).ok()
    } else {
        // Lower case, since to humantime `M` is a month.
        text::parse_duration(&text.to_ascii_lowercase())
    };
    time.filter(|&time| time <= MAX_TIME).ok_or(wrong)
}

/// A time that is off when it is 0.
pub fn time_or_off(text: &str) -> Parsed<Option<Duration>> {
    Ok(optional(time)(text)?.filter(|time| !time.is_zero()))
}

pub fn size(text: &str) -> Parsed<u64> {
    if text.contains(',') {
        return Err(Invalid::comma());
    }
    // With more digits, parse-size can overflow and wrap to 0.
    if text.bytes().filter(u8::is_ascii_digit).count() > 19 {
        return Err(Invalid::new("the size has too many digits", "write it with a unit, as in 256MiB"));
    }
    // A bare `M` or `G` is binary, as it is to git and to Java.
    let binary = !text.ends_with(['b', 'B']);
    let units = if binary { parse_size::Config::new().with_binary() } else { parse_size::Config::new() };
    units.parse_size(text).map_err(|_| Invalid::new("expected a size", "write bytes, or a unit as in 256MiB"))
}

/// An amount for each second, minute, hour or day, as in `60/h`. `example` is the suggestion for a malformed rate.
pub fn rate(parse_amount: fn(&str) -> Parsed<f64>, example: &'static str) -> impl Fn(&str) -> Parsed<Rate> {
    move |text| {
        let (amount, unit) =
            text.split_once('/').ok_or(Invalid::new("expected an amount for each period", example))?;
        let seconds = match unit.trim().to_ascii_lowercase().as_str() {
            "s" => 1,
            "m" => 60,
            "h" => 3600,
            "d" => 86400,
            _ => return Err(Invalid::new("the period must be s, m, h or d", example)),
        };
        let amount = parse_amount(amount.trim()).map_err(|invalid| Invalid::new(invalid.cause, example))?;
        if amount > 0.0 {
            Ok(Rate { amount, period: Duration::from_secs(seconds), written: text.into() })
        } else {
            Err(Invalid::new(
                "a budget of nothing would refuse for ever",
                "write more, or use `git-throttle block`",
            ))
        }
    }
}

pub fn switch(text: &str) -> Parsed<bool> {
    if is_any(text, &["true", "yes", "on", "1"]) {
        Ok(true)
    } else if is_any(text, &["false", "no", "off", "0"]) {
        Ok(false)
    } else {
        Err(Invalid::new("expected true or false", "write true or false"))
    }
}

/// One of the variants of an enum, by its name in any case.
pub fn choice<T: FromStr>(suggestion: &'static str) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        text.to_ascii_lowercase().parse().map_err(|_| Invalid::new("not one of the choices", suggestion))
    }
}

/// An absolute path, or `None` for the word that stands for the default.
pub fn path_or(default: &'static str) -> impl Fn(&str) -> Parsed<Option<PathBuf>> {
    move |text| match text {
        _ if text.eq_ignore_ascii_case(default) => Ok(None),
        _ if text.starts_with('/') && !text.contains('\0') => Ok(Some(text.into())),
        // A relative path has no fixed meaning, since git runs us from inside whichever repository is being served.
        _ => Err(Invalid::new("the path is not absolute", "start it with /")),
    }
}

/// A TOML array, or words with commas between them.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    let list = text.strip_prefix('[').and_then(|list| list.strip_suffix(']')).unwrap_or(text);
    list.split(',').map(str::trim).filter(|word| !word.is_empty())
}

pub fn names(text: &str) -> Parsed<Vec<String>> {
    let valid = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let wrong =
        Invalid::new("expected names of environment variables", "write a list such as [\"REMOTE_USER\"]");
    words(text).map(|name| valid(name).then(|| name.to_owned()).ok_or(wrong)).collect()
}

/// How `config` shows a value, in a form that the file accepts.
pub trait Show {
    fn show(&self) -> serde_json::Value;
}

macro_rules! show_as_json {
    ($($kind:ty),*) => {$(
        impl Show for $kind {
            fn show(&self) -> serde_json::Value {
                self.clone().into()
            }
        }
    )*};
}
show_as_json!(u32, i32, f64, bool, String, Vec<String>);

/// An enum that [`choice`] reads.
pub trait Choice: Copy + Into<&'static str> {}

impl<T: Choice> Show for T {
    fn show(&self) -> serde_json::Value {
        (*self).into().into()
    }
}

/// Sizes are the only `u64` settings.
impl Show for u64 {
    fn show(&self) -> serde_json::Value {
        let short = text::size(*self);
        if size(&short) == Ok(*self) { short.replace(' ', "").into() } else { (*self).into() }
    }
}

impl Show for Duration {
    fn show(&self) -> serde_json::Value {
        if self.subsec_nanos() == 0 { self.as_secs().into() } else { self.as_secs_f64().into() }
    }
}

impl Show for Rate {
    fn show(&self) -> serde_json::Value {
        self.written.clone().into()
    }
}

impl Show for PathBuf {
    fn show(&self) -> serde_json::Value {
        self.to_string_lossy().into()
    }
}

impl<T: Show> Show for Option<T> {
    fn show(&self) -> serde_json::Value {
        self.as_ref().map_or(serde_json::Value::Null, Show::show)
    }
}
