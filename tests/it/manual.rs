//! The manual, the samples and the completions match the program.

use clap::CommandFactory;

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

#[test]
fn the_config_page_has_every_key() {
    let text = page("man/git-throttle.5");
    for key in Sandbox::new("").json("config")["settings"].as_object().unwrap().keys() {
        let tables =
            ["hosting.", "refs.", "backoff.", "history.", "pack_objects_limiting.", "pack_objects_cache."];
        let name = tables.iter().find_map(|table| key.strip_prefix(table)).unwrap_or(key);
        has(&text, &format!("\\fB{name}\\fR"));
    }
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
fn every_sample_config_is_valid_and_the_commented_one_shows_the_defaults() {
    let sandbox = Sandbox::new("");
    let values = |text: &str| {
        sandbox.configure(text);
        let settings = sandbox.json("config")["settings"].take();
        settings.as_object().unwrap().values().map(|setting| setting["value"].clone()).collect::<Vec<_>>()
    };
    let commented = read(project("contrib/config.toml"));
    let uncommented: String = commented
        .lines()
        .map(|line| {
            format!("{}\n", line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line))
        })
        .collect();
    assert_eq!(values(&uncommented), values(""));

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
    for sample in blocks.chain(["contrib/busy-ci.toml", "shims/http.toml"].map(|name| read(project(name)))) {
        values(&sample);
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
