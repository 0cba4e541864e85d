//! Programs that serve git here and do not lead to us, and that `enable` cannot set up.

use super::servers::{Software, files, mentions, web_files};
use super::{nginx, process, programs, running};

const UWSGI_FILES: [&str; 3] = ["/etc/uwsgi/**/*", "/etc/uwsgi.d/*", "/etc/uwsgi.ini"];
const FOR_UWSGI: &str = "in uWSGI's config, name the git-http-backend of the shim folder";
const FOR_PAGES: &str = "have the web server run it through `git-throttle cgi`, as shims/cgit.sh does";
const FOR_A_DAEMON: &str = "start it with the shim folder first on PATH, as shims/git-daemon.service does";
/// What each one's process is called, and its usual name.
const DAEMONS: [(&str, &str); 4] =
    [("git-daemon", "git daemon"), ("gogs", "Gogs"), ("soft", "soft-serve"), ("gitaly", "Gitaly")];

pub struct OtherServer {
    pub name: &'static str,
    /// The web server that is in front of it.
    pub front: Option<Software>,
    /// The file or the process by which it was found.
    pub place: String,
    pub fix: &'static str,
}

pub fn find() -> Vec<OtherServer> {
    let mut found: Vec<OtherServer> = under_uwsgi().into_iter().collect();
    for front in
        [Software::Nginx, Software::Apache].into_iter().filter(|&front| running::master(front).is_some())
    {
        for (file, text) in web_files(front) {
            let is_run = |name: &&str| mentions(&text, &format!("{name}.cgi"));
            let pages = ["cgit", "gitweb"].into_iter().filter(is_run);
            let place = || file.display().to_string();
            found.extend(pages.map(|name| OtherServer {
                name,
                front: Some(front),
                place: place(),
                fix: FOR_PAGES,
            }));
        }
    }
    for (process_name, name) in DAEMONS {
        let is_unled = |&pid: &u32| {
            process::executed_name(pid).is_some_and(|name| name == process_name)
                && process::variable(pid, "PATH").is_some_and(|path| !path.contains("git-throttle"))
        };
        let pid = programs::named(&[process_name]).into_iter().find(is_unled);
        found.extend(pid.map(|pid| OtherServer {
            name,
            front: None,
            place: format!("process {pid}"),
            fix: FOR_A_DAEMON,
        }));
    }
    found
}

fn under_uwsgi() -> Option<OtherServer> {
    let own = files(&UWSGI_FILES).into_iter().find(|(_, text)| mentions(text, "git-http-backend"));
    let is_for_git = |pass: &nginx::Pass| {
        pass.protocol == "uwsgi" && pass.words.iter().any(|word| word.starts_with("GIT_"))
    };
    let file = match own {
        Some((file, text)) => (!mentions(&text, "git-throttle")).then_some(file)?,
        None => nginx::passes().into_iter().find(is_for_git)?.file,
    };
    let place = file.display().to_string();
    Some(OtherServer {
        name: "git-http-backend under uWSGI",
        front: Some(Software::Nginx),
        place,
        fix: FOR_UWSGI,
    })
}
