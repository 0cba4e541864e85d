//! The operator's own `uploadpack.packObjectsHook` runs just when plain git would run it.

use crate::support::*;

#[test]
fn the_operators_hook_runs_and_a_repositorys_does_not() {
    let sandbox = Sandbox::new("[pack_objects_limiting]").with_repo();
    sandbox.script("my hook", "echo \"$1 $2 $3\" >> $HOME/hooked; shift; exec \"$@\"");
    sandbox.sh("git -C repo.git config uploadpack.packObjectsHook \"'$HOME/my hook' repository\"").ok();
    sandbox.clone_to("one").ok();
    sandbox.sh("git config --global uploadpack.packObjectsHook \"'$HOME/my hook' global\"").ok();
    sandbox.clone_to("two").ok();
    sandbox.script(
        "serve",
        "exec $HOME/shims/git -c uploadpack.packObjectsHook=\"'$HOME/my hook' option\" upload-pack \"$@\"",
    );
    sandbox.sh("git clone -q -u ./serve file://$HOME/repo.git three").ok();
    sandbox.sh("git config --file included uploadpack.packObjectsHook \"'$HOME/my hook' include\"").ok();
    sandbox.script("serve", "exec $HOME/shims/git -c include.path=$HOME/included upload-pack \"$@\"");
    sandbox.sh("git clone -q -u ./serve file://$HOME/repo.git four").ok();
    let hooked = ["global", "option", "include"].map(|source| format!("{source} git pack-objects\n"));
    assert_eq!(read(sandbox.path("hooked")), hooked.concat());
    assert_eq!(sandbox.count("pack-objects", "admitted"), 4);
}

#[test]
fn conditional_includes_count_as_they_do_for_plain_git() {
    for git in gits() {
        let sandbox = Sandbox::with_git("on_error = 'refuse'\nfetch_ticket = 'pack'", git).with_repo();
        for name in ["outer", "inner"] {
            sandbox.script(name, &format!("echo {name} >> $HOME/hooked; exec \"$@\""));
        }
        sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/outer; git config -f included uploadpack.packObjectsHook $HOME/inner").ok();
        let base = read(sandbox.path(".gitconfig"));
        let conditions = [
            "gitdir:/",
            "gitdir:~/repo.git",
            "gitdir/i:/nowhere/",
            "onbranch:main",
            "hasconfig:remote.*.url:**",
        ];
        for (admitted, condition) in (1..).zip(conditions) {
            write(
                sandbox.path(".gitconfig"),
                format!("{base}[includeIf \"{condition}\"]\npath = ~/included\n"),
            );
            let hooked = |git: &str| {
                sandbox
                    .sh(&format!("{git} clone -q file://$HOME/repo.git x; cat hooked; rm -r x hooked"))
                    .ok()
            };
            assert_eq!(hooked("shims/git"), hooked("git"), "{condition}");
            assert_eq!(sandbox.count("hosting", "admitted"), admitted, "{condition}");
        }
    }
}

#[test]
fn it_runs_whatever_else_fails_and_doctor_says_when_it_cannot_be_looked_up() {
    let sandbox = Sandbox::new("log = '$HOME/log'\nfetch_ticket = 'pack'").with_repo().with_gate();
    sandbox.script(
        "broken/git",
        &format!("[ \"$1\" != config ] || exit 9\nexec {} \"$@\"", sandbox.real_git.display()),
    );
    let faults = [
        ("GIT_THROTTLE_GIT", "broken/git"),
        ("GIT_THROTTLE_STATE_DIR", "config.toml"),
        ("GIT_THROTTLE_CONFIG", "work"),
    ];
    let panics = ["configuration", "classification", "admission", "the pack stage"];
    let faults = faults.map(|(name, file)| (name, sandbox.path(file)));
    for (built, (name, value)) in
        (1..).zip(faults.into_iter().chain(panics.map(|step| ("GIT_THROTTLE_TEST_PANIC", step.into()))))
    {
        sandbox
            .sh(&format!("git clone -q -u $HOME/shims/git-upload-pack file://$HOME/repo.git c{built}"))
            .env(name, &value)
            .ok();
        assert_eq!(sandbox.packs_built(), built, "{name}={value:?}");
    }
    has(sandbox.logged("fault")[0]["message"].as_str().unwrap(), "git config failed");
    has(
        &sandbox.sh("GIT_THROTTLE_GIT=$HOME/broken/git $THROTTLE doctor --json").finish().out,
        "git config failed",
    );
}
