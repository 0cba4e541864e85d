//! `mode`, and config files that override each other.

use crate::hosts::ssh::{URL, sshd};
use crate::support::*;

#[test]
fn mode_wins_over_the_config_lets_waiters_go_outlasts_a_reboot_and_is_logged() {
    let sandbox = Sandbox::new(&format!("mode = 'enforce'\nlog = '$HOME/log'\n{}", fixed(1)));
    has(&sandbox.throttle(&["mode"]).ok(), "enforce, from ");
    let _holder = sandbox.hold("hosting");
    let waiters = [0; 3].map(|_| sandbox.waiter());
    has(&sandbox.throttle(&["mode", "off"]).ok(), "`pause -- COMMAND` refuses to run");
    waiters.iter().for_each(Process::await_in);
    assert_eq!(sandbox.logged("command")[0]["message"], "set the mode to off");
    for view in ["mode", "config", "doctor"] {
        let said = sandbox.throttle(&[view]).finish();
        let said = (said.out + &said.err).split_whitespace().collect::<Vec<_>>().join(" ");
        ["`git-throttle mode`", "config.toml:1"].iter().for_each(|part| has(&said, part));
    }

    sandbox.sh("rm -r state; $THROTTLE run -- true; [ ! -e state ]").ok();
    assert_eq!(sandbox.json("status")["mode"], "off");
    sandbox.throttle(&["mode", "config"]).ok();
    assert_eq!(sandbox.json("status")["mode"], "enforce");
}

#[test]
fn roots_switch_reaches_every_account_whatever_its_config_and_however_broken_its_pool() {
    needs!("root", "sshd", "ip");
    let guest = Guest::new("");
    let _sshd = sshd(&guest, "");
    let own_config = "git-throttle enable ssh --yes --observe; chmod 700 /run/git-throttle
        runuser -u git -- sh -c 'mkdir -p ~/.config/git-throttle; echo on_error = \\\"refuse\\\" > ~/.config/git-throttle/config.toml'";
    has(&guest.sh(own_config).ok(), "`pause -- COMMAND` refuses to run");
    let works = || guest.sh(&format!("git ls-remote {URL}")).finish().code == 0;
    assert!(!works());
    guest.sh("(umask 077; git-throttle mode off)").ok();
    assert!(works());
    let overruled = guest.sh("runuser -u git -- git-throttle mode enforce").finish();
    assert_eq!(overruled.code, 1);
    has(&overruled.err, "run this as root");

    let hidden = "/home/git/.config/git-throttle/config.toml: this file is read in place of /etc/git-throttle/config.toml";
    has(&guest.sh("runuser -u git -- git-throttle config").finish().err, hidden);
    guest.sh("git-throttle mode config").ok();
    assert!(!works());
}

#[test]
fn off_in_the_config_file_is_not_undone_by_a_file_that_observes() {
    let sandbox = Sandbox::new("mode = 'off'");
    write(sandbox.path("conf.d/observe.toml"), "mode = 'observe'");
    assert_eq!(sandbox.json("status")["mode"], "off");
    let said = sandbox.throttle(&["config"]).finish().err;
    ["config.toml:1: mode overrides", "conf.d/observe.toml:1"].iter().for_each(|part| has(&said, part));
}

#[test]
fn config_and_doctor_name_both_files_where_one_overrides_another() {
    let sandbox = Sandbox::new("nice = 1\nhosting.timeout = 5\n[[class]]\nname = 'ci'");
    write(sandbox.path("conf.d/more.toml"), "nice = 1\n[hosting]\ntimeout = 6\n[[class]]\nname = 'ci'");
    let [main, more] =
        ["config.toml", "conf.d/more.toml"].map(|name| sandbox.path(name).display().to_string());
    for said in
        [sandbox.throttle(&["config"]).finish().err, sandbox.throttle(&["doctor", "--json"]).finish().out]
    {
        has(&said, &format!("{more}:3: hosting.timeout overrides the value in {main}:2"));
        has(&said, &format!("{main}:3: class `ci` overrides the one in {more}:4"));
        lacks(&said, "nice overrides");
    }
}

#[test]
fn a_key_that_is_appended_to_a_file_gets_a_hint_and_the_last_class_holds() {
    let sandbox = Sandbox::new("");
    for line in ["mode = \"off\"", "hosting.timeout = 5"] {
        sandbox.configure(&format!("{}{line}\n", read(project("contrib/public-host.toml"))));
        let result = sandbox.throttle(&["config", "--client", "192.0.2.1"]).finish();
        has(&result.out, "class strangers");
        has(&result.err, "at the top of the file");
        lacks(&result.err, "class is ignored");
    }
    sandbox.configure("[hosting]\nmode = 'off'");
    has(&sandbox.throttle(&["config"]).finish().err, "at the top of the file");
}
