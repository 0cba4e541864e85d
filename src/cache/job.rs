//! Running git for a builder, for as long as somebody waits for the pack.

use std::io::{PipeWriter, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::flight::Lead;
use super::frames::MOST_DATA;
use super::hang_detector::LOOK_EVERY;
use super::message::Message;
use crate::log::say;
use crate::pool::{Admission, Peer, Progress};
use crate::runner::{Runner, Stop, Work};
use crate::sys::fd::{self, PollFd};

/// How often [`Job::read`] calls back while git prints nothing.
const TICK: Duration = Duration::from_millis(20);

/// Those who wait for the pack.
pub struct Audience<'a> {
    /// `None` once the fetch that started the builder has left.
    reader: Option<PipeWriter>,
    /// `None` once nobody else can have the pack.
    pub lead: Option<Lead<'a>>,
    /// Whether the pack has been served, so that what is left is for later fetches.
    is_served: bool,
    is_quiet: bool,
}

impl Peer for Audience<'_> {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        self.reader.iter().map(fd::for_hang_up).collect()
    }

    fn has_left(&mut self, _: &[bool]) -> bool {
        self.reader = None;
        self.has_given_up()
    }

    fn has_given_up(&mut self) -> bool {
        !self.is_served && self.reader.is_none() && !self.lead.as_ref().is_some_and(Lead::has_followers)
    }

    fn tell(&mut self, progress: &Progress) {
        if !self.is_quiet && self.reader.is_some() {
            say(progress);
        }
    }

    fn keep_alive(&mut self) -> Duration {
        if self.reader.is_some() { Duration::MAX } else { LOOK_EVERY }
    }
}

pub struct Job<'a, 'b> {
    pub admission: &'a mut Admission<'b>,
    pub audience: Audience<'a>,
    runner: Runner,
    /// Whether it has been ended for good.
    is_given_up: bool,
}

impl<'a, 'b> Job<'a, 'b> {
    pub fn new(admission: &'a mut Admission<'b>, reader: PipeWriter, lead: Lead<'a>, is_quiet: bool) -> Self {
        let audience = Audience { reader: Some(reader), lead: Some(lead), is_served: false, is_quiet };
        Self { admission, audience, runner: Runner::default(), is_given_up: false }
    }

    /// Starts the clock of the ceilings again.
    pub fn start_afresh(&mut self) {
        self.runner.restart_the_clock();
    }

    /// Never waits: a reader whose pipe is full has plenty to wake up to.
    pub fn tell(&self, message: &Message) {
        if let Some(reader) = &self.audience.reader {
            fd::write_if_room(reader.as_fd(), &message.encode());
        }
    }

    /// Waits for the reader to take `bytes`.
    pub fn send(&mut self, bytes: &[u8]) {
        if let Some(reader) = &mut self.audience.reader
            && reader.write_all(bytes).is_err()
        {
            self.audience.reader = None;
        }
    }

    /// Lets all who wait go on with the pack.
    pub fn serve(&mut self) {
        self.audience.is_served = true;
        self.close();
    }

    fn close(&mut self) {
        self.audience.lead = None;
        self.audience.reader = None;
    }

    pub fn has_lost_its_client(&self) -> bool {
        self.audience.reader.is_none()
    }

    pub fn is_given_up(&self) -> bool {
        self.is_given_up
    }

    pub fn start(&mut self, command: &mut Command) -> Result<Work> {
        ensure!(!self.is_given_up, "nobody wants the pack");
        Ok(self.runner.start(command, &self.admission.on_behalf_of(&mut self.audience))?)
    }

    /// Waits for an event on one of `fds`, and returns a flag for each.
    pub fn wait_for(
        &mut self,
        work: &mut Work,
        fds: Vec<PollFd>,
        timeout: Duration,
    ) -> Result<Vec<bool>, Stop> {
        let scheduler = &mut self.admission.on_behalf_of(&mut self.audience);
        let events = self.runner.wait_for(work, fds, timeout.min(LOOK_EVERY), scheduler);
        self.take_in(events.as_ref().err());
        events
    }

    pub fn finish(&mut self, work: Work) -> Result<u8, Stop> {
        let status = self.runner.finish(work, &mut self.admission.on_behalf_of(&mut self.audience));
        self.take_in(status.as_ref().err());
        status
    }

    /// Tells the reader how long git was held, and why it was ended. What has met a ceiling can still be tried another way.
    fn take_in(&mut self, stop: Option<&Stop>) {
        let for_good = stop.filter(|stop| !matches!(stop, Stop::Ceiling(_)));
        self.admission.note_run(&self.runner, for_good);
        // Once the pack itself goes through the pipe, no message can.
        if self.admission.has_waited() && self.audience.lead.is_some() {
            let wait = self.admission.take_wait();
            self.tell(&Message::Waited(wait));
        }
        if let Some(stop) = for_good {
            if let (Stop::Refused(line), Some(_)) = (stop, &self.audience.lead) {
                self.tell(&Message::Refused(line.clone()));
            }
            self.is_given_up = true;
            self.close();
        }
    }

    /// Runs `command` with `input`, and gives `take` the child's id and what it prints. While the child prints nothing,
    /// `take` is called now and then with no bytes.
    pub fn read(
        &mut self,
        mut command: Command,
        input: &[u8],
        take: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        ensure!(!self.is_given_up, "nobody wants the pack");
        command.stdin(fd::file_with(input)?).stderr(Stdio::null()).env("GIT_FLUSH", "0");
        let status = self.runner.read(
            &mut command,
            (2 * MOST_DATA, TICK),
            &mut self.admission.on_behalf_of(&mut self.audience),
            take,
        );
        self.take_in(status.as_ref().err().and_then(|error| error.downcast_ref()));
        match status? {
            0 => Ok(()),
            status => Err(Failed(status).into()),
        }
    }

    /// All that `command` prints.
    pub fn ask(&mut self, command: Command, input: &[u8]) -> Result<Vec<u8>> {
        let mut answer = Vec::new();
        self.read(command, input, |_, bytes| Ok(answer.write_all(bytes)?))?;
        Ok(answer)
    }
}

/// Git has run to its end, with this exit status.
#[derive(Debug)]
pub struct Failed(pub u8);

impl std::fmt::Display for Failed {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("git failed")
    }
}

impl std::error::Error for Failed {}
