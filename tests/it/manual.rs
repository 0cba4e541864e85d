//! The manual, the samples and the completions match the program.

use std::collections::BTreeMap;

use clap::CommandFactory;
use git_throttle::config::Config;

use crate::support::*;

fn page(name: &str) -> String {
    read(project(name)).replace("\\-", "-")
}

#[test]
fn the_command_page_has_every_command_and_flag_and_no_others() {
    let text = page("man/git-throttle.1");
    let mut cli = git_throttle::cli::Cli::command();
    cli.build();
    let sections: Vec<&str> = text
        .split("\n.SH ")
        .find(|part| part.starts_with("COMMANDS"))
        .unwrap()
        .split("\n.SS ")
        .skip(1)
        .collect();
    let commands: Vec<_> = cli.get_subcommands().filter(|command| command.get_name() != "help").collect();
    assert_eq!(sections.len(), commands.len());
    let flags = |command: &clap::Command| -> Vec<String> {
        let shown = command.get_arguments().filter(|argument| !argument.is_hide_set());
        shown
            .filter_map(|argument| argument.get_long())
            .filter(|&long| long != "help")
            .map(|long| format!("--{long}"))
            .collect()
    };
    flags(&cli).iter().for_each(|flag| has(&text, flag));
    for (command, section) in commands.into_iter().zip(sections) {
        let mut words =
            section.lines().next().unwrap().split([' ', '[', ']', '"']).filter(|word| !word.is_empty());
        assert_eq!(words.next(), Some(command.get_name()));
        assert_eq!(
            words.filter(|word| word.starts_with("--") && word.len() > 2).collect::<Vec<_>>(),
            flags(command)
        );
    }
}

/// A key as a page shows it, with the name of its table in front.
struct Shown {
    key: String,
    value: String,
    is_an_example: bool,
}

fn keys_of_the_man_page() -> Vec<Shown> {
    let (mut table, mut shown) = (String::new(), Vec::new());
    for line in page("man/git-throttle.5").lines() {
        if let Some(name) = line.strip_prefix(".SH [") {
            table = format!("{}.", name.trim_matches(['[', ']']));
        } else if let Some((key, value)) =
            line.strip_prefix("\\fB").and_then(|rest| rest.split_once("\\fR = "))
        {
            let example = value.strip_prefix("\\fI").and_then(|rest| rest.strip_suffix("\\fR"));
            let value = example.unwrap_or(value).into();
            shown.push(Shown { key: format!("{table}{key}"), value, is_an_example: example.is_some() });
        }
    }
    shown
}

fn keys_of_the_shipped_file() -> Vec<Shown> {
    let (mut table, mut shown) = (String::new(), Vec::new());
    for line in read(project("contrib/config.toml")).lines().filter_map(|line| line.strip_prefix('#')) {
        if let Some(name) = line.strip_prefix('[') {
            table = name.replace(']', ".");
        } else if let Some((key, value)) = line.split_once(" = ") {
            let key = format!("{table}{}", key.trim());
            shown.push(Shown { key, value: value.into(), is_an_example: line.starts_with(' ') });
        }
    }
    shown
}

fn as_toml<'a>(keys: impl Iterator<Item = &'a Shown>) -> String {
    keys.map(|shown| format!("{} = {}\n", shown.key, shown.value)).collect()
}

#[test]
fn the_config_page_and_the_shipped_file_have_every_key_with_its_default_and_no_others() {
    let sandbox = Sandbox::new("");
    let values = |text: &str| {
        sandbox.configure(text);
        let settings = sandbox.json("config")["settings"].take();
        let all = settings.as_object().unwrap().iter();
        all.map(|(key, setting)| (key.clone(), setting["value"].clone())).collect::<BTreeMap<_, _>>()
    };
    let defaults = values("[pack_objects_limiting]");
    for mut keys in [keys_of_the_man_page(), keys_of_the_shipped_file()] {
        keys.retain(|shown| !shown.key.starts_with("class."));
        for (key, value) in values(&as_toml(keys.iter().filter(|shown| !shown.is_an_example))) {
            assert_eq!(value, defaults[&key], "{key}");
        }
        // This fails on a key that the program does not know.
        values(&as_toml(keys.iter()));
        for key in defaults.keys() {
            // The other pools' tables refer to that of `hosting`.
            let in_hosting = key.replace("refs.", "hosting.").replace("pack_objects_limiting.", "hosting.");
            assert!(
                keys.iter().any(|shown| shown.key == *key || shown.key == in_hosting),
                "{key} is missing"
            );
        }
    }
}

#[test]
fn the_config_page_has_every_key_of_a_class() {
    let keys = keys_of_the_man_page();
    let lines = as_toml(keys.iter().filter(|shown| shown.key.starts_with("class.")));
    let config = Config::of_toml(format!("[[class]]\n{}", lines.replace("class.", "")).as_bytes());
    let rule = serde_json::to_string(&config.classes(None).rules[0]).unwrap();
    lacks(&rule, "null");
    lacks(&rule, "[]");
}

/// The commands of a page, as they stand.
fn commands_of(page: &str) -> String {
    let text = read(project(&format!("docs/{page}.md")));
    let blocks: String =
        text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(!blocks.is_empty());
    blocks
}

#[test]
fn the_commands_of_the_task_pages_work_as_pasted() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    crate::hosts::enable::unshared(&guest);
    let release = format!(
        "name=git-throttle-{}-$(uname -m)-linux; cp -r /mnt/project $name; cp /mnt/binary $name/git-throttle
        tar -c $name | gzip -1 > $name.tar.gz; sha256sum $name.tar.gz > SHA256SUMS; rm -r $name
        /mnt/project/install.sh --uninstall
        runuser -u git -- git clone -q --bare /srv/git/repo.git /srv/git/team/app.git",
        env!("CARGO_PKG_VERSION")
    );
    let _sshd = crate::hosts::ssh::sshd(&guest, &release);
    // The reader is root already, and agrees to every question.
    let sudo = r#"sudo() { if [ "$1" = -u ]; then shift; runuser -u "$1" -- sh -c 'shift; exec "$@"' sh "$@"; else "$@"; fi; }"#;
    guest
        .sh("cat > /usr/local/bin/sudo; chmod 755 /usr/local/bin/sudo")
        .fed(format!("#!/bin/sh\n{sudo}\nsudo \"$@\"\n"))
        .ok();
    let follow = |page: &str| {
        let mut in_a_terminal = guest.sh(r#"exec script -qec 'sh -ec "$PAGE"' /dev/null"#);
        in_a_terminal.env("PAGE", commands_of(page)).fed("y\n").ok()
    };
    let clone =
        |name: &str| guest.sh(&format!("git clone -q git@127.0.0.1:/srv/git/team/app.git {name}")).ok();
    let job_of = |client: &str| {
        guest.sh(&format!("REMOTE_USER={client} exec git-throttle run -- sh -c 'echo in; exec cat'"))
    };

    has(&follow("installing"), env!("CARGO_PKG_VERSION"));
    let said = follow("first-week");
    has(&said, "Observing: ");
    has(&said, "class ci: ");
    assert_eq!(guest.status()["mode"], "enforce");

    let mut flood = job_of("ci-7").start();
    flood.await_in();
    follow("incident");
    assert_ne!(flood.wait().code, 0);
    assert_eq!(guest.status()["blocks"].as_array().unwrap().len(), 2);

    follow("backup");
    has(&guest.sh("tar -tf /var/tmp/git-backup.tar.gz").ok(), "git/team/app.git/HEAD");

    clone("cached");
    let cached = || guest.sh("find /var/cache/git-throttle -name '*.pack'").ok();
    until("the pack is stored", || !cached().is_empty());
    follow("purging-a-secret");
    assert_eq!(cached(), "");

    job_of("alice").ok();
    has(&follow("erasing-a-person"), "erased 1 records");

    follow("upgrading");
    clone("upgraded");
}

#[test]
fn the_pages_are_well_formed() {
    needs!("mandoc");
    std::process::Command::new("mandoc")
        .args(["-Tlint", "-Wwarning"])
        .args(["man/git-throttle.1", "man/git-throttle.5"].map(project))
        .ok();
}

#[test]
fn every_sample_config_is_valid() {
    let sandbox = Sandbox::new("");
    let pages = std::fs::read_dir(project("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([project("README.md")]);
    let pages: Vec<String> =
        pages.filter(|path| path.extension().is_some_and(|ending| ending == "md")).map(read).collect();
    let blocks = pages
        .iter()
        .flat_map(|page| page.split("```toml\n").skip(1))
        .map(|rest| rest.split("```").next().unwrap().to_owned());
    let files = ["contrib/busy-ci.toml", "contrib/public-host.toml", "shims/http.toml"];
    for sample in blocks.chain(files.map(|name| read(project(name)))) {
        sandbox.configure(&sample);
        assert_eq!(sandbox.throttle(&["config"]).finish().err, "", "{sample}");
    }
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let pages = ["*.md", "docs/*.md"].map(|pattern| glob::glob(project(pattern).to_str().unwrap()).unwrap());
    for page in pages.into_iter().flatten().map(Result::unwrap) {
        for link in read(&page).split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (name, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if name.is_empty() { page.clone() } else { page.with_file_name(name) };
            let slug = |heading: &str| {
                heading.to_lowercase().replace([',', ':', '\'', '?', '`'], "").replace(' ', "-")
            };
            let is_there =
                |line: &str| line.starts_with('#') && slug(line.trim_start_matches(['#', ' '])) == anchor;
            assert!(
                target.exists() && (anchor.is_empty() || read(&target).lines().any(is_there)),
                "{page:?}: {link}"
            );
        }
    }
}

#[test]
fn every_test_that_the_fault_page_names_exists() {
    let sources: String = glob::glob(project("tests/it/**/*.rs").to_str().unwrap())
        .unwrap()
        .map(|path| read(path.unwrap()))
        .collect();
    let page = read(project("docs/faults.md"));
    let rows = page.lines().filter_map(|line| line.strip_suffix("` |")?.rsplit('|').next());
    let names: Vec<&str> =
        rows.flat_map(|cell| cell.split([' ', ',', '`'])).filter(|word| !word.is_empty()).collect();
    assert!(names.len() > 15);
    names.iter().for_each(|name| assert!(sources.contains(&format!("fn {name}()")), "{name}"));
}

#[test]
fn completions_load_in_each_shell() {
    needs!("zsh", "fish");
    let sandbox = Sandbox::new("");
    let script = r#"mkdir bin; ln -s $THROTTLE bin/git-throttle; PATH=$HOME/bin:$PATH
        bash -c '. $0.bash; COMP_WORDS=(git-throttle doc) COMP_CWORD=1; $(complete -p git-throttle | sed "s/.*-F //; s/ .*//") git-throttle doc git-throttle; echo $COMPREPLY' $STEM
        fish -c "source $STEM.fish; complete -C 'git-throttle doc'" | cut -f1
        zsh -c "autoload compinit; compinit -u; . $STEM.zsh; functions _git-throttle_commands" | grep -o doctor"#;
    assert_eq!(
        sandbox.sh(script).env("STEM", project("contrib/completions/git-throttle")).ok(),
        "doctor\ndoctor\ndoctor\n"
    );
}

#[test]
fn the_help_leads_with_the_everyday_commands_and_lists_each_command_once() {
    let help = Sandbox::new("").throttle(&["--help"]).ok();
    let listed = help.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let mut listed: Vec<&str> = listed.filter(|word| word.starts_with(char::is_alphabetic)).collect();
    assert_eq!(listed[0], "status");
    has(help.split("Plumbing").nth(1).unwrap(), "pack-objects-hook");
    let cli = git_throttle::cli::Cli::command();
    let mut all: Vec<&str> = cli.get_subcommands().map(clap::Command::get_name).collect();
    listed.sort_unstable();
    all.sort_unstable();
    assert_eq!(listed, all);
}
