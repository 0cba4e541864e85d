//! What is known of an operation that has not ended. Its processes pass that on to the one that makes its record.

use std::net::IpAddr;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use strum::{FromRepr, IntoStaticStr};

use super::record::{End, Record, RecordKind, seconds};
use crate::config::LONGEST_NAME;
use crate::host::accounts::Accounts;
use crate::policy::buckets::WaitReason;
use crate::policy::entry::Entry;
use crate::policy::machine::Decision;
use crate::policy::operation::{CGI_SERVICE, Kind, Operation, OperationId};
use crate::policy::pattern::Requester;
use crate::policy::table::RefuseReason;
use crate::sys::clock::unix_ms;
use crate::sys::process::cpu_to_start;
use crate::text::{padded, unpadded};

/// What it takes for so many processes to end where nothing can measure them: each half of what our own start took.
pub fn unseen_cpu(ends: u32) -> Duration {
    cpu_to_start() / 2 * ends
}

/// What enforcing would have done. A higher number outranks a lower one.
#[derive(Clone, Copy, PartialEq, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
pub enum Would {
    Wait = 1,
    End = 2,
    Refuse = 3,
}

/// In each field, 0 stands for unknown or none. Texts are padded with zeros.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Notes {
    /// Tells an entry's notes from those of an earlier one in the same seat.
    pub entry: u64,
    operation: u64,
    pub arrived_ms: u64,
    pub waited_micros: u64,
    /// The most that a look at its processes has shown.
    pub cpu_micros: u64,
    pub memory: u64,
    pub via: u32,
    /// The CPU time that our own process had used when it was last admitted.
    pub overhead_micros: u32,
    /// What `git-http-backend` had used before it started the service, and what the steps of a push have used.
    pub backend_micros: u32,
    pub steps_millis: u32,
    /// How long it ran, if a meter has watched it to its end.
    pub metered_micros: u32,
    /// The CPU time that the scheduler expected of it, if its end was not seen.
    pub expected_millis: u32,
    /// A [`RecordKind`].
    pub kind: u8,
    /// An [`End`].
    pub end: u8,
    /// A [`Would`].
    pub would: u8,
    /// A [`WaitReason`].
    pub waited_for: u8,
    /// One more than the percentage of the CPUs in use when it was first held up.
    pub load: u8,
    /// Not 0 once its pack stage has begun, and once it has been recorded.
    pub has_pack_stage: u8,
    pub is_recorded: u8,
    pub is_anonymous: u8,
    /// Not 0 if the operation's class has a budget.
    pub has_budget: u8,
    /// Not 0 if that budget has been charged for a clone.
    pub has_drawn_a_clone: u8,
    /// Not 0 if its client will come back for the files that it has left out.
    pub is_a_partial_clone: u8,
    reserved: [u8; 5],
    uid: u32,
    service: [u8; 20],
    /// As IPv6.
    address: [u8; 16],
    class: [u8; LONGEST_NAME],
    client: [u8; 128],
    repo: [u8; 256],
    agent: [u8; 256],
}

impl Notes {
    pub fn of(operation: &Operation) -> Self {
        let kind = match operation.kind {
            Kind::Listing | Kind::PushListing | Kind::Fetch => RecordKind::Listing,
            Kind::WholeFetch => RecordKind::Fetch,
            Kind::Push => RecordKind::Push,
            Kind::Program if operation.service.ends_with("archive") => RecordKind::Archive,
            Kind::Walk => RecordKind::Page,
            Kind::Program if operation.service == CGI_SERVICE => RecordKind::Page,
            Kind::Gc => RecordKind::Gc,
            Kind::Program | Kind::Command => RecordKind::Command,
        };
        Self {
            arrived_ms: unix_ms(),
            kind: kind as u8,
            via: operation.via,
            backend_micros: operation.backend_micros,
            is_anonymous: operation.is_anonymous.into(),
            ..Self::zeroed()
        }
    }

    /// The same, with who has asked for what.
    pub fn with_names(self, operation: &Operation, class: &str) -> Self {
        Self {
            operation: operation.id.0,
            uid: operation.uid,
            service: padded(operation.service.as_bytes()),
            address: operation.address.map_or([0; 16], |address| match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            }),
            class: padded(class.as_bytes()),
            client: padded(&operation.client),
            repo: padded(&operation.repo),
            agent: padded(&operation.agent),
            ..self
        }
    }

    /// Whether its client is known only as a Unix user.
    pub fn is_unnamed(&self) -> bool {
        self.client[0] == 0
    }

    pub fn are_of(&self, entry: &Entry) -> bool {
        self.entry == entry.id
    }

    pub fn operation(&self) -> OperationId {
        OperationId(self.operation)
    }

    pub fn class(&self) -> String {
        unpadded(&self.class)
    }

    pub fn requester(&self, accounts: &Accounts) -> Requester {
        Requester {
            client: if self.is_unnamed() { accounts.name(self.uid) } else { unpadded(&self.client) },
            address: (self.address != [0; 16]).then(|| IpAddr::from(self.address).to_canonical()),
            repo: unpadded(&self.repo),
            service: unpadded(&self.service),
            agent: unpadded(&self.agent),
            class: self.class(),
            is_anonymous: self.is_anonymous != 0,
        }
    }

    /// Fills in what `record` does not say yet.
    pub fn complete(&self, record: &mut Record, accounts: &Accounts) {
        let requester = self.requester(accounts);
        // A pack stage that comes too late for the operation's record adds an extra record with all that it has used.
        let seen = |figure: u64| Some(figure).filter(|&figure| figure > 0 && self.has_pack_stage == 0);
        let seen_cpu = seen(self.cpu_micros).map(Duration::from_micros).map(seconds);
        let noted = Duration::from_micros(u64::from(self.overhead_micros) + u64::from(self.backend_micros));
        // `git-http-backend` is last seen as it starts the service.
        let unseen = unseen_cpu((self.backend_micros > 0).into());
        let overhead = Duration::from_secs_f64(record.overhead.unwrap_or(0.0)) + noted + unseen;
        *record = Record {
            version: Record::VERSION,
            id: self.operation().to_string().into(),
            time: self.arrived_ms as f64 / 1e3,
            client: requester.client.into(),
            class: requester.class.into(),
            repo: requester.repo.into(),
            agent: (!requester.agent.is_empty()).then(|| requester.agent.into()),
            kind: RecordKind::from_repr(self.kind).unwrap_or_default(),
            end: End::from_repr(self.end).unwrap_or_default(),
            wait: seconds(Duration::from_micros(self.waited_micros)),
            cpu: record.cpu.or(seen_cpu),
            overhead: Some(seconds(overhead)).filter(|&overhead| overhead > 0.0),
            memory: record.memory.or(seen(self.memory)),
            at_least: record.cpu.is_none() && seen_cpu.is_some() && self.metered_micros == 0,
            via: Some(self.via).filter(|&via| via != 0),
            waited_for: WaitReason::from_repr(self.waited_for).map(|reason| <&str>::from(reason).into()),
            load: self.load.checked_sub(1).map(|percent| f64::from(percent) / 100.0),
            would: Would::from_repr(self.would).map(|would| <&str>::from(would).into()),
            ..*record
        };
    }

    pub fn age(&self) -> Duration {
        Duration::from_millis(unix_ms().saturating_sub(self.arrived_ms))
    }

    pub fn add_wait(&mut self, time: Duration) {
        self.waited_micros += time.as_micros() as u64;
    }

    /// Takes in that its processes have used at least `cpu`, our own included.
    pub fn note_cpu(&mut self, cpu: Duration) {
        self.cpu_micros =
            self.cpu_micros.max((cpu.as_micros() as u64).saturating_sub(self.overhead_micros.into()));
    }

    /// The same for a push, whose `receive-pack` has used `own` by itself and `all` with its children. The kernel rounds the
    /// children's time down to its clock ticks, so the steps' own figure may be the better one.
    pub fn note_cpu_of_push(&mut self, [own, all]: [Duration; 2]) {
        self.note_cpu(all.max(own + Duration::from_millis(self.steps_millis.into())));
    }

    /// `load` is the share of the CPUs in use.
    pub fn note_hold_up(&mut self, reason: WaitReason, load: Option<f64>) {
        if self.waited_for == 0 {
            self.waited_for = reason as u8;
            self.load = load.map_or(0, |share| 1 + (share.min(1.0) * 100.0) as u8);
        }
    }

    pub fn note_would(&mut self, would: Would) {
        self.would = self.would.max(would as u8);
    }

    pub fn note_spared(&mut self, decision: Decision) {
        self.note_would(if matches!(decision, Decision::Wait(_)) { Would::Wait } else { Would::Refuse });
    }

    /// The first reason stands: whoever ends an operation knows better than its pack stage, which only sees it go.
    pub fn note_end(&mut self, end: End) {
        if self.end == End::Unknown as u8 {
            self.end = end as u8;
        }
    }

    /// Takes in how a step of the operation has waited, and whether it was ended.
    pub fn take_in_step(&mut self, step: &Self) {
        let end = if self.end == End::Unknown as u8 { step.end } else { self.end };
        self.continue_from(&Self { arrived_ms: self.arrived_ms, end, ..*step });
    }

    /// Takes in the notes of the operation's first stage.
    pub fn continue_from(&mut self, first: &Self) {
        self.arrived_ms = first.arrived_ms;
        self.would = self.would.max(first.would);
        self.backend_micros = self.backend_micros.max(first.backend_micros);
        self.waited_micros += first.waited_micros;
        if first.waited_for != 0 {
            self.waited_for = first.waited_for;
            self.load = first.load;
        }
        if first.end != End::Unknown as u8 && self.end != End::Done as u8 {
            self.end = first.end;
        }
    }
}

impl From<RefuseReason> for End {
    fn from(reason: RefuseReason) -> Self {
        match reason {
            RefuseReason::QueueFull => Self::QueueFull,
            RefuseReason::Timeout => Self::Timeout,
            RefuseReason::Cancelled => Self::Cancelled,
            RefuseReason::Blocked => Self::Blocked,
            RefuseReason::OverBudget => Self::OverBudget,
        }
    }
}
