//! `install.sh` and `install-shims`.

use crate::support::*;

fn install(sandbox: &Sandbox, arguments: &str) -> std::process::Command {
    sandbox.sh(&format!("{} --binary $THROTTLE {arguments}", project("install.sh").display()))
}

#[test]
fn installs_twice_throttles_and_uninstalls_only_its_own() {
    let sandbox = Sandbox::new("").with_repo();
    for name in ["my prefix/bin/git", "my prefix/etc/git-throttle/config.toml"] {
        write(sandbox.path(name), "theirs");
    }
    for _ in 0..2 {
        install(&sandbox, "--prefix 'my prefix'").ok();
    }
    has(
        &read(sandbox.path("my prefix/share/git-throttle/shims/nginx.conf")),
        "my prefix/libexec/git-throttle/git-http-backend",
    );
    let script = "PATH=\"$HOME/my prefix/libexec/git-throttle:$PATH:$HOME/my prefix/bin\"; git clone -q file://$HOME/repo.git x; git throttle status";
    has(&sandbox.sh(script).ok(), "1 admitted");
    install(&sandbox, "--prefix='my prefix' --uninstall").ok();
    assert_eq!(sandbox.sh("find 'my prefix' ! -type d -exec cat {} +").ok(), "theirstheirs");
}

#[test]
fn destdir_stages_everything_with_links_to_the_final_place() {
    let sandbox = Sandbox::new("");
    for _ in 0..2 {
        install(&sandbox, "--prefix /opt/gt --shared hosts").env("DESTDIR", sandbox.path("stage")).ok();
    }
    let staged = sandbox.sh("cd stage; readlink opt/gt/libexec/git-throttle/git-upload-pack; cat etc/tmpfiles.d/*; ls opt/gt/share/man/*").ok();
    for part in [
        "/opt/gt/bin/git-throttle\n",
        "d /run/git-throttle 2770 root hosts -\n",
        "git-throttle.1",
        "git-throttle.5",
    ] {
        has(&staged, part);
    }
    assert_eq!(install(&sandbox, "--prefix").finish().code, 2);
}

#[test]
fn the_shared_folder_comes_back_after_a_reboot_and_works_under_any_umask() {
    needs!("root", "ip", "systemd-tmpfiles");
    let guest = Guest::new(&fixed(1));
    guest.sh("rm -r /run/git-throttle; systemd-tmpfiles --create /etc/tmpfiles.d/git-throttle.conf").ok();
    let job = |account: &str| {
        guest
            .sh(&format!(
                "umask 777; exec runuser -u {account} -- git-throttle run -- sh -c 'echo in; exec cat'"
            ))
            .start()
    };
    let mut holder = job("git");
    holder.await_in();
    let waiter = job("www-data");
    guest.await_count("queued", 1);
    holder.finish();
    waiter.await_in();
}

#[test]
fn shims_never_replace_another_program() {
    let sandbox = Sandbox::new("");
    write(sandbox.path("bin/git-upload-pack"), "git's own");
    let refused = sandbox.throttle(&["install-shims", "bin"]).finish();
    assert_eq!(refused.code, 1);
    has(&refused.err, "git-upload-pack exists and is not a shim");
    assert_eq!(sandbox.sh("ls -A bin; cat bin/*").ok(), "git-upload-pack\ngit's own");
}

#[test]
fn an_upgrade_to_a_binary_that_does_not_run_changes_nothing() {
    let sandbox = Sandbox::new("").with_repo();
    install(&sandbox, "--prefix here").ok();
    sandbox.sh("head -c 5000 $THROTTLE > torn; chmod 755 torn").ok();
    has(&install(&sandbox, "--prefix here --binary torn").finish().err, "does not run here");
    sandbox.sh("here/libexec/git-throttle/git clone -q file://$HOME/repo.git x").ok();
}

#[test]
fn shims_work_for_all_from_a_relative_target_and_under_any_umask() {
    let sandbox = Sandbox::new("");
    sandbox
        .sh("ln -s $THROTTLE git-throttle; umask 077; $THROTTLE install-shims a/b --target ./git-throttle")
        .ok();
    has(&sandbox.sh("stat -c %a a a/b; a/b/git --version").ok(), "755\n755\ngit version");
}

#[test]
fn the_installer_works_under_busybox() {
    needs!("root", "ip", "busybox");
    let guest = Guest::new("");
    let script = "mkdir box; busybox --install -s box; ln -s /usr/bin/git box; PATH=/root/box
        sh /mnt/project/install.sh --binary /mnt/binary --prefix /usr/local/new/prefix; /usr/local/new/prefix/libexec/git-throttle/git --version
        sh /mnt/project/install.sh --prefix /usr/local/new/prefix --uninstall; [ ! -e /usr/local/new/prefix/bin/git-throttle ]";
    has(&guest.sh(script).ok(), "git version");
}
