//! One client, as a thread. It starts the server's program as sshd or a web server would, and talks to it over pipes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::fd::AsFd;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use git_throttle::sys::fd;

use super::draw::Manner;
use super::reply::{Digest, End};
use super::request::{FLUSH, Script};
use super::server::Caller;

/// How long a slow or silent client stays so.
const SLOW_SPELL: Duration = Duration::from_secs(2);
/// A client that hangs up reads no more of a pack, an archive or a page than this.
const MOST_BEFORE_HANGING_UP: u64 = 100_000;
const CHUNK: usize = 64 << 10;

pub struct Client<'a> {
    caller: Caller<'a>,
    manner: Manner,
    /// Where a fetch's pack goes.
    pack: Option<&'a File>,
    /// When a slow client sent or read its first content.
    flowing_since: Option<Instant>,
    leaves_at: Option<Instant>,
    pub connections: usize,
    pub talk: Digest,
    pub content: Digest,
}

struct Pipes {
    input: Option<ChildStdin>,
    output: BufReader<ChildStdout>,
}

/// Ends a conversation as an error does, but is no failure.
#[derive(Debug)]
struct HungUp;

impl std::fmt::Display for HungUp {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("the client hung up")
    }
}

impl Pipes {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.input
            .as_mut()
            .context("the request has ended")?
            .write_all(bytes)
            .context("cannot send the request")
    }
}

impl<'a> Client<'a> {
    pub fn new(caller: Caller<'a>, manner: Manner, pack: Option<&'a File>) -> Self {
        let (connections, talk, content) = Default::default();
        Self { caller, manner, pack, flowing_since: None, leaves_at: None, connections, talk, content }
    }

    pub fn play(&mut self, script: &Script, is_http: bool) -> End {
        let result = match script {
            Script::UploadPack(messages) if is_http => self.fetch_over_http(messages),
            Script::UploadPack(messages) => self.fetch_over_ssh(messages),
            Script::ReceivePack { commands, pack } if is_http => self.push_over_http(commands, pack),
            Script::ReceivePack { commands, pack } => self.push_over_ssh(commands, pack),
            Script::UploadArchive(arguments) => self.archive(arguments),
            Script::Page(page, query) => self.page(page, query),
        };
        match result {
            Ok(()) => End::Served,
            Err(error) if error.is::<HungUp>() => End::HungUp,
            Err(error) => End::Failed(format!("{error:#}")),
        }
    }

    fn fetch_over_ssh(&mut self, messages: &[String]) -> Result<()> {
        self.connect(self.caller.ssh("upload-pack"), |client, pipes| {
            client.read_to_flush(pipes)?;
            client.keep_silent();
            let Some((last, earlier)) = messages.split_last() else {
                pipes.send(FLUSH.as_bytes())?;
                return client.read_to_end(pipes);
            };
            for message in earlier {
                pipes.send(message.as_bytes())?;
                client.read_to_flush(pipes)?;
            }
            pipes.send(last.as_bytes())?;
            client.begin_waiting();
            // Under protocol 2 the server then waits for another command, and a flush says that there is none.
            if last.ends_with(FLUSH) {
                client.read_to_flush(pipes)?;
                pipes.input = None;
            }
            client.read_to_end(pipes)
        })
    }

    fn fetch_over_http(&mut self, messages: &[String]) -> Result<()> {
        self.get_refs("upload-pack")?;
        for (number, message) in (1..).zip(messages) {
            self.connect(self.caller.post("upload-pack", Some(message.len())), |client, pipes| {
                if number == messages.len() {
                    client.keep_silent();
                    client.begin_waiting();
                }
                pipes.send(message.as_bytes())?;
                pipes.input = None;
                client.read_headers(pipes)?;
                client.read_to_end(pipes)
            })?;
        }
        Ok(())
    }

    fn push_over_ssh(&mut self, commands: &str, pack: &[u8]) -> Result<()> {
        self.connect(self.caller.ssh("receive-pack"), |client, pipes| {
            client.read_to_flush(pipes)?;
            client.upload(pipes, commands, pack)?;
            client.read_report(pipes)
        })
    }

    fn push_over_http(&mut self, commands: &str, pack: &[u8]) -> Result<()> {
        self.get_refs("receive-pack")?;
        self.connect(self.caller.post("receive-pack", None), |client, pipes| {
            client.upload(pipes, commands, pack)?;
            pipes.input = None;
            client.read_headers(pipes)?;
            client.read_report(pipes)
        })
    }

    fn get_refs(&mut self, service: &str) -> Result<()> {
        self.connect(self.caller.get_refs(service), |client, pipes| {
            pipes.input = None;
            client.read_headers(pipes)?;
            client.read_to_end(pipes)
        })
    }

    fn archive(&mut self, arguments: &str) -> Result<()> {
        self.connect(self.caller.ssh("upload-archive"), |client, pipes| {
            client.keep_silent();
            pipes.send(arguments.as_bytes())?;
            client.begin_waiting();
            client.read_to_end(pipes)
        })
    }

    fn page(&mut self, page: &str, query: &str) -> Result<()> {
        self.connect(self.caller.page(page, query), |client, pipes| {
            pipes.input = None;
            client.keep_silent();
            client.begin_waiting();
            client.read_headers(pipes)?;
            while client.has_more(pipes)? {
                let length = pipes.output.buffer().len();
                client.take(pipes.output.buffer())?;
                pipes.output.consume(length);
            }
            Ok(())
        })
    }

    /// However `talk` ends, the pipes are closed and the program is left to notice, as under sshd.
    fn connect(
        &mut self,
        mut command: Command,
        talk: impl FnOnce(&mut Self, &mut Pipes) -> Result<()>,
    ) -> Result<()> {
        let mut errors = fd::file_with(b"")?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.try_clone()?);
        let mut child = command.spawn().context("cannot start the server's program")?;
        self.connections += 1;
        let output = BufReader::with_capacity(CHUNK, child.stdout.take().context("no pipe")?);
        let result = talk(self, &mut Pipes { input: child.stdin.take(), output });
        let status = child.wait()?;
        if result.is_ok() && status.success() {
            return Ok(());
        }
        errors.rewind()?;
        let said = io::read_to_string(errors).unwrap_or_default();
        let ending = format!("{status}, saying {:?}", said.lines().last().unwrap_or_default());
        result.context(ending.clone())?;
        bail!(ending)
    }

    fn upload(&mut self, pipes: &mut Pipes, commands: &str, pack: &[u8]) -> Result<()> {
        self.keep_silent();
        pipes.send(commands.as_bytes())?;
        if matches!(self.manner, Manner::HangsUp(_)) {
            pipes.send(&pack[..pack.len() / 2])?;
            bail!(HungUp);
        }
        for chunk in pack.chunks(CHUNK) {
            self.dawdle(chunk.len());
            pipes.send(chunk)?;
        }
        Ok(())
    }

    fn read_headers(&mut self, pipes: &mut Pipes) -> Result<()> {
        loop {
            let mut line = String::new();
            ensure!(self.has_more(pipes)?, "the reply has no headers");
            pipes.output.read_line(&mut line)?;
            let line = line.trim_end();
            ensure!(!line.starts_with("Status:") || line.starts_with("Status: 200"), "{line}");
            if line.is_empty() {
                return Ok(());
            }
        }
    }

    fn read_report(&mut self, pipes: &mut Pipes) -> Result<()> {
        let mut report = Vec::new();
        while self.has_more(pipes)? {
            if let Some(packet) = read_packet(&mut pipes.output)? {
                self.sort(&packet)?;
                report.extend(packet);
            }
        }
        let report = String::from_utf8_lossy(&report);
        ensure!(report.contains("ok refs/heads/main"), "the push was not taken: {report:?}");
        Ok(())
    }

    fn read_to_flush(&mut self, pipes: &mut Pipes) -> Result<()> {
        loop {
            ensure!(self.has_more(pipes)?, "the reply was cut short");
            let Some(packet) = read_packet(&mut pipes.output)? else { return Ok(()) };
            self.sort(&packet)?;
        }
    }

    fn read_to_end(&mut self, pipes: &mut Pipes) -> Result<()> {
        while self.has_more(pipes)? {
            self.read_to_flush(pipes)?;
        }
        Ok(())
    }

    /// Waits for more of the reply or for its end, unless this client hangs up first.
    fn has_more(&self, pipes: &mut Pipes) -> Result<bool> {
        if let Some(time) = self.leaves_at {
            let patience = time.saturating_duration_since(Instant::now());
            let is_ready =
                !pipes.output.buffer().is_empty() || fd::readable(pipes.output.get_ref().as_fd(), patience);
            if !is_ready || self.content.bytes > MOST_BEFORE_HANGING_UP {
                bail!(HungUp);
            }
        }
        Ok(!pipes.output.fill_buf()?.is_empty())
    }

    /// Tells the side bands from the rest.
    fn sort(&mut self, packet: &[u8]) -> Result<()> {
        match packet {
            [1, content @ ..] => self.take(content)?,
            [2, ..] => {}
            [3, words @ ..] | [b'E', b'R', b'R', b' ', words @ ..] => {
                bail!("{}", words.trim_ascii().escape_ascii())
            }
            _ => self.talk.add(packet),
        }
        Ok(())
    }

    fn take(&mut self, content: &[u8]) -> Result<()> {
        self.content.add(content);
        if let Some(mut pack) = self.pack {
            pack.write_all(content)?;
        }
        self.dawdle(content.len());
        Ok(())
    }

    fn begin_waiting(&mut self) {
        if let Manner::HangsUp(patience) = self.manner {
            self.leaves_at = Some(Instant::now() + patience);
        }
    }

    fn keep_silent(&self) {
        if self.manner == Manner::Silent {
            std::thread::sleep(SLOW_SPELL);
        }
    }

    /// Takes the time that `bytes` need on a slow client's link.
    fn dawdle(&mut self, bytes: usize) {
        if let Manner::Slow(bytes_per_second) = self.manner
            && bytes > 0
        {
            let left =
                SLOW_SPELL.saturating_sub(self.flowing_since.get_or_insert_with(Instant::now).elapsed());
            std::thread::sleep(left.min(Duration::from_secs_f64(bytes as f64 / bytes_per_second)));
        }
    }
}

/// A flush gives `None`, and a delimiter an empty packet.
fn read_packet(output: &mut impl Read) -> Result<Option<Vec<u8>>> {
    let mut digits = [0; 4];
    output.read_exact(&mut digits)?;
    let length = str::from_utf8(&digits).ok().and_then(|digits| usize::from_str_radix(digits, 16).ok());
    let length = length.with_context(|| format!("a packet starts with {}", digits.escape_ascii()))?;
    let mut packet = vec![0; length.saturating_sub(digits.len())];
    output.read_exact(&mut packet)?;
    Ok((length > 0).then_some(packet))
}
