use super::{Process, Run, Sandbox, until};

pub struct Terminal<'a>(&'a Sandbox, #[allow(dead_code)] Process);

impl<'a> Terminal<'a> {
    pub fn new(sandbox: &'a Sandbox) -> Self {
        let server = sandbox.sh("exec tmux -S tmux -f /dev/null -D").start();
        until("tmux is up", || sandbox.path("tmux").exists());
        let terminal = Self(sandbox, server);
        terminal.tmux("new-session -d -x 110 -y 28 sh");
        terminal
    }

    pub fn tmux(&self, command: &str) -> String {
        self.0.sh(&format!("tmux -u -S tmux {command}")).ok()
    }

    pub fn enter(&self, line: &str) {
        self.tmux(&format!("send-keys '{line}' Enter"));
    }

    #[track_caller]
    pub fn shows(&self, part: &str) -> String {
        until(&format!("the screen shows {part}"), || self.tmux("capture-pane -p").contains(part));
        self.tmux("capture-pane -p -e")
    }
}
