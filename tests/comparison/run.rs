//! One run of a draw on one server: the warm-up, and then the flood with the bystander beside it.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::client::Client;
use super::draw::Draw;
use super::packs::Packs;
use super::reply::{End, Reply};
use super::repositories;
use super::request::Script;
use super::server::{Caller, HistoryRow, Server};
use super::templates::Templates;
use super::watch::{CLIENT_THREAD, Clock, Usage, watch};

pub struct Run {
    /// One for each of the draw's requests.
    pub replies: Vec<Reply>,
    pub usage: Usage,
    pub packs_started: usize,
    pub bytes_traced: usize,
    pub history: Option<Vec<HistoryRow>>,
}

impl Run {
    /// Until the last reply.
    pub fn time(&self) -> Duration {
        self.replies.iter().map(|reply| reply.ended).max().unwrap_or_default()
    }
}

struct Clients<'a> {
    draw: &'a Draw,
    templates: &'a Templates,
    server: &'a Server,
    packs: &'a Packs,
    clock: &'a Clock,
}

pub fn run(
    draw: &Draw,
    templates: &Templates,
    server: &Server,
    packs: &Packs,
    patience: Duration,
) -> Result<Run> {
    repositories::lay_out(draw, templates, &server.repositories())?;
    let play = |clock: &Clock| {
        let clients = Clients { draw, templates, server, packs, clock };
        let mut replies = BTreeMap::new();
        for moves in draw.requests.iter().map(|request| request.moves).collect::<BTreeSet<usize>>() {
            repositories::move_on(draw, templates, &server.repositories(), moves)?;
            replies.extend(clients.play(moves)?);
        }
        Ok(replies.into_values().collect())
    };
    let (replies, usage) = watch(patience, |bytes| server.show_memory_in_use(bytes), play)?;
    Ok(Run {
        replies,
        usage,
        packs_started: server.packs_started()?,
        bytes_traced: server.bytes_traced_by_packs()?,
        history: server.history()?,
    })
}

impl Clients<'_> {
    /// Makes the requests that come after so many `moves`. Returns their replies, by their numbers.
    fn play(&self, moves: usize) -> Result<BTreeMap<usize, Reply>> {
        let mut clients: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (number, request) in self.draw.requests.iter().enumerate() {
            if request.moves == moves {
                clients.entry(request.client).or_default().push(number);
            }
        }
        let cpus = thread::available_parallelism()?.get() as f64;
        let start = self.clock.now();
        let in_turn = |numbers: &[usize]| {
            let when_due = |&number: &usize| {
                let due = start + Duration::from_secs_f64(self.draw.requests[number].due / cpus);
                thread::sleep(due.saturating_sub(self.clock.now()));
                Ok((number, self.ask(number)?))
            };
            numbers.iter().map(when_due).collect::<Result<Vec<_>>>()
        };
        thread::scope(|scope| {
            let mut threads = Vec::new();
            // The bystander comes first, since its threads would be slow to start once the flood runs.
            for numbers in clients.values().rev() {
                threads.push(
                    thread::Builder::new()
                        .name(CLIENT_THREAD.into())
                        .spawn_scoped(scope, || in_turn(numbers))?,
                );
            }
            let mut replies = BTreeMap::new();
            for thread in threads {
                replies.extend(thread.join().expect("a client panicked")?);
            }
            Ok(replies)
        })
    }

    fn ask(&self, number: usize) -> Result<Reply> {
        let (draw, request) = (self.draw, &self.draw.requests[number]);
        let template = self.templates.of(&draw.repositories[request.repository]);
        let state = repositories::state_for(draw, self.templates, request);
        let script = Script::new(request.job, request.variant, template, state, draw.is_protocol_2);
        let repository = &repositories::name_for(number, request);
        let caller = Caller { server: self.server, address: request.address, repository };
        let pack = request.job.is_fetch().then(|| self.packs.new_file()).transpose()?;

        let mut client = Client::new(caller, request.manner, pack.as_ref().map(|pack| pack.as_file()));
        let started = self.clock.now();
        let too_late = End::Failed("not served when the run was given up".into());
        let end = match (!self.clock.is_over()).then(|| client.play(&script, draw.is_http)) {
            Some(End::Failed(_)) if self.clock.is_over() => too_late,
            end => end.unwrap_or(too_late),
        };
        let Client { connections, talk, content, .. } = client;
        let reply = Reply { end, started, ended: self.clock.now(), connections, talk, content };
        if let Some(pack) = pack.filter(|_| reply.end == End::Served) {
            self.packs.keep(pack, content)?;
        }
        Ok(reply)
    }
}
