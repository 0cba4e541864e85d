//! The recipe for a container, in a bare root.

use crate::support::*;

#[test]
fn the_container_recipe_works_for_a_user_with_no_account_and_logs_to_the_output() {
    needs!("root", "setpriv");
    let sandbox = Sandbox::new("").with_repo();
    let recipe = read(project("contrib/container/Containerfile"));
    let step = |line: &str| match line.split_once(' ')? {
        ("COPY", names) => names.split_once(' ').map(|(from, to)| format!("install -D {from} root{to}")),
        ("RUN", command) => Some(format!("unshare --mount-proc=root/proc chroot root {command}")),
        // A forge's image would write `GITEA__SECTION__KEY` to app.ini, on a volume that outlives this image.
        ("ENV", settings) if settings.contains("__") => panic!("the recipe sets {settings}"),
        _ => None,
    };
    let script = format!(
        r#"cp $THROTTLE git-throttle; cp {settings} .; mkdir -p root/usr root/dev root/proc root/etc; mkdir -m 1777 root/tmp
        mount --bind /usr root/usr; mount -t tmpfs local root/usr/local; mount --rbind /dev root/dev; mount -t tmpfs shm root/dev/shm
        cp -a /bin /lib /lib64 root 2>/dev/null || true; cp -a repo.git root/tmp; chown -R 4242 root/tmp/repo.git
        unset HOME GIT_THROTTLE_CONFIG GIT_THROTTLE_STATE_DIR; export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
        {steps}
        mkfifo -m 666 output; cat output &
        unshare --pid --fork --mount-proc=root/proc chroot root setpriv --reuid 4242 --regid 4242 --clear-groups \
            sh -ec 'git clone -q file:///tmp/repo.git /tmp/x; git-throttle status; :' > output; wait"#,
        settings = project("contrib/container/container.toml").display(),
        steps = recipe.lines().filter_map(step).collect::<Vec<_>>().join("\n"),
    );
    let output = sandbox.command("unshare").args(["--mount", "sh", "-ec", &script]).ok();
    ["\"client\":\"uid 4242\"", "\"outcome\":\"admitted\"", "1 admitted"]
        .iter()
        .for_each(|part| has(&output, part));
}
