//! `cache clear` leaves nothing of what it was asked to remove, or says where something is.

use crate::support::*;

const ON: &str = "[pack_objects_cache]\nenabled = true\nmin_free = 0\n";
const CLONE: &str =
    "/usr/local/libexec/git-throttle/git -c safe.directory=* clone -q file:///srv/git/repo.git";
const PACKS: &str = "find /var/tmp /var/lib /home /proc/[0-9]*/root/var/tmp -name '*-*.pack' ! -name 'pack-*' 2>/dev/null | wc -l";

fn clone_as(account: &str) -> String {
    format!("cd /tmp; runuser -u {account} -- {CLONE} $(runuser -u {account} -- mktemp -d)")
}

fn guest(config: &str) -> Guest {
    let guest = Guest::new(config);
    guest.sh("git config --system safe.directory '*'").ok();
    guest
}

/// As systemd starts one with `PrivateTmp`. It has served a clone.
fn private_service(guest: &Guest, mount: &str) -> Process {
    let script =
        format!("{mount} /var/tmp; {}; echo in; exec runuser -u www-data -- cat", clone_as("www-data"));
    let service = guest.sh(&format!("exec unshare --mount sh -ec '{script}'")).start();
    service.await_in();
    service
}

#[track_caller]
fn await_entries(guest: &Guest, count: u32) {
    until("root sees every entry", || {
        guest.sh("git-throttle cache").ok().contains(&format!("entries  {count}\n"))
    });
}

#[test]
fn root_sees_and_clears_every_accounts_cache_wherever_it_is() {
    needs!("root", "ip");
    let guest = guest(ON);
    let own = format!(
        "useradd -m -G hosts bob; runuser -u bob -- sh -c 'mkdir -p ~/.config/git-throttle; cat > ~/.config/git-throttle/config.toml'; {}",
        clone_as("bob")
    );
    guest.sh(&own).fed(format!("{ON}dir = '/home/bob/cache'")).ok();
    guest
        .sh(&format!(
            "{}; mkdir -m 700 /var/tmp/systemd-private-a; mkdir -m 1777 /var/tmp/systemd-private-a/tmp",
            clone_as("git")
        ))
        .ok();
    let _services = ["mount -t tmpfs none", "mount --bind /var/tmp/systemd-private-a/tmp"]
        .map(|mount| private_service(&guest, mount));
    await_entries(&guest, 4);

    guest.sh(&clone_as("www-data")).ok();
    await_entries(&guest, 5);
    let partly = guest.sh("runuser -u git -- git-throttle cache clear").finish();
    assert_eq!(partly.code, 1);
    has(&partly.err, "/var/tmp/git-throttle-cache-33");

    has(&guest.sh("git-throttle cache clear").ok(), "removed 4 entries");
    assert_eq!(guest.sh(PACKS).ok(), "0\n");
    assert_eq!(guest.sh("find /var/tmp/git-throttle-cache-* /home/bob -user root").ok(), "");
}

#[test]
fn what_cannot_be_removed_is_named() {
    needs!("root", "ip");
    let guest = guest(ON);
    guest.sh(&clone_as("www-data")).ok();
    await_entries(&guest, 1);
    let result = guest.sh("cd /var/tmp; mount --bind -o ro git-throttle-cache-33 git-throttle-cache-33; git-throttle cache clear").finish();
    assert_eq!(result.code, 1);
    has(&result.err, "left in /var/tmp/git-throttle-cache-33");
}

#[test]
fn roots_report_has_the_history_of_a_service_with_private_tmp() {
    needs!("root", "ip");
    let guest = guest("");
    guest.sh("rm -r /var/lib/git-throttle").ok();
    let _service = private_service(&guest, "mount -t tmpfs none");
    has(&guest.sh("git-throttle report").ok(), "www-data");
}

#[test]
fn a_repository_is_named_as_for_block_and_must_exist() {
    let sandbox = crate::cache::cached("");
    sandbox.sh("mkdir team; cp -a repo.git team/big.git").ok();
    let fill = || {
        sandbox.shimmed("git clone -q file://$HOME/team/big.git $(mktemp -dp .); git clone -q file://$HOME/repo.git $(mktemp -dp .)").ok();
        until("both are stored", || sandbox.json("cache")["entries"] == 2);
    };
    for spelling in ["big", "team/*", "/tmp/*/big.git", "./team/big.git/"] {
        fill();
        has(&sandbox.throttle(&["cache", "clear", spelling]).ok(), "removed 1 entries");
    }
    sandbox.throttle(&["cache", "clear", "team/big"]).ok();
    let missing = sandbox.throttle(&["cache", "clear", "bug"]).finish();
    assert_eq!((missing.code, &sandbox.json("cache")["entries"]), (1, &1.into()));
    has(&missing.err, "there is no repository at bug");
    fill();
    has(&sandbox.sh("rm -r team; $THROTTLE cache clear $HOME/team/big.git").ok(), "removed 1 entries");
}

#[test]
fn uninstalling_removes_the_packs_and_says_what_it_leaves() {
    needs!("root", "ip");
    let guest = guest(ON);
    guest.sh(&clone_as("git")).ok();
    until("it is stored", || guest.sh(PACKS).ok() != "0\n");
    let said = guest.sh("/mnt/project/install.sh --uninstall").ok();
    assert_eq!(guest.sh(PACKS).ok(), "0\n");
    ["Removed the cached packs", "/etc/git-throttle/config.toml", "names clients: /var/lib/git-throttle"]
        .iter()
        .for_each(|part| has(&said, part));
}

#[test]
fn a_configured_folder_is_cleared_in_a_private_tmp_too() {
    needs!("root", "ip");
    let guest = guest(&format!("{ON}dir = '/var/tmp/packs'"));
    let _service = private_service(&guest, "mount -t tmpfs none");
    await_entries(&guest, 1);
    guest.sh("git-throttle cache clear").ok();
    assert_eq!(guest.sh(PACKS).ok(), "0\n");
}
