//! Each snippet in `shims/`, as installed, against the real server.

mod container;
pub mod enable;
mod evidence;
mod gitea;
mod http;
pub mod ssh;
mod statuses;
mod stock;
mod way_back;

use crate::support::*;

/// Notes whether two pushes were ever inside it together.
const JUDGE: &str = r#"printf '%s\n' '#!/bin/sh' 'mkdir /tmp/inside || : > /tmp/overlap' 'sleep 0.1; rmdir /tmp/inside; echo >> /tmp/judged' > $HOOK
    chmod 755 $HOOK; install -m 666 /dev/null /tmp/judged"#;

/// Clone and push work, the limit holds, and a refusal is readable, in both `fetch_ticket` modes.
/// The ticket that is in the way is root's, so the pool is shared between accounts too.
fn is_protected(guest: &Guest, url: &str, hook: &str, way: &str) {
    guest.sh(&format!("HOOK={hook}; {JUDGE}")).ok();
    for (mode, protocol) in [("connection", 0), ("connection", 2), ("pack", 0), ("pack", 2)] {
        let config = format!("fetch_ticket = '{mode}'\n{}hosting.queue.max = 8\n", fixed(1));
        let git = |command: &str| guest.sh(&format!("exec git -c protocol.version={protocol} {command}"));
        let clone = |name: &str| git(&format!("clone -q {url} {mode}{protocol}{name}"));
        let push = |name: &str| git(&format!("-C work push -q {url} main:{mode}{protocol}{name}"));
        guest.configure(&config);
        let mut holder = guest.hold();
        let mut clients = [clone("a").start(), push("a").start(), push("b").start(), push("c").start()];
        guest.await_count("queued", 4);

        guest.configure(&config.replace("max = 8", "max = 4"));
        clone("refused").finish().was_refused();
        push("refused").finish().was_refused();
        holder.finish();
        clients.iter_mut().for_each(|client| _ = client.wait().ok());
        guest.sh(&format!("git -C {mode}{protocol}a fsck; git -C {mode}{protocol}a cat-file -e $(git -C work rev-parse main)")).ok();
    }
    assert_eq!(guest.sh("[ ! -e /tmp/overlap ]; wc -l < /tmp/judged").ok(), "12\n");
    has(
        &guest.sh(&format!("git-throttle doctor --expect {way} --account git,www-data")).ok(),
        &format!("{way}: "),
    );
}

#[test]
fn git_daemon() {
    needs!("root", "ip");
    let guest = Guest::new("");
    let start = "exec runuser -u git -- $(sed -n 's/^ExecStart=//p' $SHIMS/git-daemon.service) --listen=127.0.0.1 --enable=receive-pack";
    guest.sh("touch /srv/git/repo.git/git-daemon-export-ok").ok();
    let _daemon = guest.serve(start, 9418);
    is_protected(&guest, "git://127.0.0.1/repo.git", "/srv/git/repo.git/hooks/pre-receive", "daemon");

    guest.configure(&fixed(1));
    let _holder = guest.hold();
    let client = guest.sh("exec git clone git://127.0.0.1/repo.git gone").start();
    guest.await_count("queued", 1);
    drop(client);
    guest.await_count("departed", 1);
}

#[test]
fn the_pack_hook_in_gits_system_config() {
    needs!("root", "ip");
    let guest = Guest::new(&fixed(1));
    guest.sh("cat $SHIMS/hook.gitconfig >> /etc/gitconfig").ok();
    let as_git = |script: &str| guest.sh(&format!("exec runuser -u git -- sh -ec 'cd ~git; {script}'"));
    let mut holder = guest.hold();
    let mut clone = as_git("git clone -q file:///srv/git/repo.git x").start();
    guest.await_count("queued", 1);
    holder.finish();
    clone.wait().ok();
    as_git("git -C x push -q origin main:pushed; git -C /srv/git/repo.git rev-parse pushed").ok();
}
