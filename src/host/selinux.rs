//! Asking the kernel what SELinux's policy allows. A context is text such as `system_u:system_r:httpd_t:s0`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use super::procfs::slurp;
use super::servers::ini_value;

const FOLDER: &str = "/sys/fs/selinux";
/// The extended attribute that has a file's context.
pub const ATTRIBUTE: &str = "security.selinux";
/// In the flags of an answer: the domain's denials are only logged.
const PERMISSIVE: u32 = 1;

pub fn is_enforcing() -> bool {
    slurp(format!("{FOLDER}/enforce")).is_some_and(|text| text.trim() == "1")
}

/// The type in a context, which for a process is called its domain.
pub fn type_of(context: &str) -> &str {
    context.split(':').nth(2).unwrap_or(context)
}

fn trimmed(context: &str) -> String {
    context.trim_end_matches(['\0', '\n']).into()
}

pub fn of_process(pid: u32) -> Option<String> {
    slurp(format!("/proc/{pid}/attr/current")).as_deref().map(trimmed)
}

/// The context of `path`, or the one that it would inherit if it were made.
pub fn of_file(path: &Path) -> Result<String> {
    let path = path.ancestors().find(|path| path.exists()).unwrap_or(path);
    let mut value = [0; 4096];
    let length = rustix::fs::getxattr(path, ATTRIBUTE, &mut value[..])
        .with_context(|| format!("cannot read the label of {}", path.display()))?;
    Ok(trimmed(&String::from_utf8_lossy(&value[..length])))
}

/// The context of a login by `account`, who is in `groups`. Every policy names a user's role and domain after that user.
pub fn of_login(account: &str, groups: &[&str]) -> Option<String> {
    let config = slurp("/etc/selinux/config")?;
    let users = slurp(format!("/etc/selinux/{}/seusers", ini_value(&config, "", "SELINUXTYPE")?))?;
    let name = user_of(&users, account, groups)?.trim_end_matches("_u");
    Some(format!("{name}_u:{name}_r:{name}_t:s0"))
}

/// An account's own line in `seusers` wins, then the first for one of its groups, and then the default.
fn user_of<'a>(seusers: &'a str, account: &str, groups: &[&str]) -> Option<&'a str> {
    let find = |matches: &dyn Fn(&str) -> bool| {
        let mut lines = seusers.lines().filter_map(|line| line.trim().split_once(':'));
        lines.find(|(login, _)| matches(login))?.1.split(':').next()
    };
    find(&|login| login == account)
        .or_else(|| find(&|login| login.strip_prefix('%').is_some_and(|group| groups.contains(&group))))
        .or_else(|| find(&|login| login == "__default__"))
}

/// Each of these files takes one question, and then has its answer to read.
fn ask(file: &str, question: &str) -> Result<String> {
    let exchange = || {
        let mut file = File::options().read(true).write(true).open(format!("{FOLDER}/{file}"))?;
        file.write_all(question.as_bytes())?;
        std::io::read_to_string(file)
    };
    let answer = exchange().with_context(|| format!("SELinux has no answer to `{question}`"))?;
    Ok(trimmed(&answer))
}

fn number(file: &str) -> Result<u32> {
    let text = slurp(format!("{FOLDER}/class/{file}")).unwrap_or_default();
    text.trim().parse().with_context(|| format!("SELinux's policy has no {file}"))
}

pub fn is_known(context: &str) -> bool {
    ask("context", context).is_ok()
}

/// The context in which `program` runs if a process in `context` starts it.
pub fn after_exec(context: &str, program: &Path) -> Result<String> {
    ask("create", &format!("{context} {} {}", of_file(program)?, number("process/index")?))
}

/// The first of `permissions` that a process in `context` lacks on objects of `class` with the `label`.
pub fn first_denied<'a>(
    context: &str,
    label: &str,
    class: &str,
    permissions: &'a str,
) -> Result<Option<&'a str>> {
    let answer = ask("access", &format!("{context} {label} {}", number(&format!("{class}/index"))?))?;
    let field = |place: usize| {
        let number = answer.split(' ').nth(place).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        number.with_context(|| format!("SELinux has answered `{answer}`"))
    };
    let (allowed, flags) = (field(0)?, field(5)?);
    for permission in permissions.split(' ') {
        let bit = 1 << (number(&format!("{class}/perms/{permission}"))? - 1);
        if allowed & bit == 0 && flags & PERMISSIVE == 0 {
            return Ok(Some(permission));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_accounts_own_line_wins_over_its_groups_and_those_over_the_default() {
        let seusers =
            "# A note\n__default__:unconfined_u:s0-s0:c0.c1023\n%staff:staff_u:s0\ngit:guest_u:s0\n";
        assert_eq!(user_of(seusers, "git", &["staff"]), Some("guest_u"));
        assert_eq!(user_of(seusers, "scm", &["scm", "staff"]), Some("staff_u"));
        assert_eq!(user_of(seusers, "staff", &[]), Some("unconfined_u"));
    }
}
