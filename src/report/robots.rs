//! Finding one robot behind many addresses: by its user agent, or by the range that the addresses lie in.

use std::net::IpAddr;

use ipnet::IpNet;

use super::groups::{Aggregate, Groups, OTHERS};
use crate::history::{Record, RecordKind};
use crate::policy::class::DEFAULT;
use crate::policy::pattern::address_of;

/// A robot has at least this many addresses and requests, and this share of all clones, archives and pages.
const LEAST_ADDRESSES: usize = 10;
const LEAST_REQUESTS: u64 = 20;
const LEAST_SHARE: f64 = 0.25;
/// People share a version of git, or an office's range, and each of them asks little. So a robot must also make this many
/// requests from each address, on average, unless it makes nearly all requests.
const LEAST_FOR_EACH: u64 = 3;
const NEARLY_ALL: f64 = 0.8;
/// Addresses are counted up to this many.
pub const MOST_ADDRESSES: usize = 64;

/// The requests of one agent, or from one range.
#[derive(Default)]
pub struct Spread {
    pub requests: u64,
    address_digests: Vec<u32>,
    /// The smallest range that has all the addresses, or `None` if that would be a large part of the internet.
    pub range: Option<IpNet>,
    /// The first few, by which to tell whether it has been blocked or put in a class since.
    pub some_clients: Vec<Box<str>>,
}

/// The range of one site that has `address`, and the widest that is still worth naming.
fn ranges(address: IpAddr) -> [IpNet; 2] {
    let lengths = if address.is_ipv4() { [24, 16] } else { [48, 32] };
    lengths.map(|length| IpNet::new_assert(address, length).trunc())
}

impl Aggregate for Spread {
    fn add(&mut self, record: &Record) {
        let Some(address) = address_of(&record.client) else { return };
        let [site, widest] = ranges(address);
        if self.requests == 0 {
            self.range = Some(site);
        }
        while let Some(range) = self.range
            && !range.contains(&site)
        {
            self.range = range.supernet().filter(|wider| wider.prefix_len() >= widest.prefix_len());
        }
        let digest = crc32fast::hash(record.client.as_bytes());
        if self.address_digests.len() < MOST_ADDRESSES && !self.address_digests.contains(&digest) {
            self.address_digests.push(digest);
            if self.some_clients.len() < LEAST_ADDRESSES {
                self.some_clients.push(record.client.as_ref().into());
            }
        }
        self.requests += 1;
    }

    fn weight(&self) -> f64 {
        self.requests as f64
    }
}

impl Spread {
    pub fn addresses(&self) -> usize {
        self.address_digests.len()
    }

    fn covers_range_of(&self, other: &Self) -> bool {
        self.range.zip(other.range).is_some_and(|(own, other)| own.contains(&other))
    }
}

#[derive(Default)]
pub struct Robots {
    by_agent: Groups<Spread>,
    by_range: Groups<Spread>,
    requests: u64,
}

impl Robots {
    pub fn add(&mut self, record: &Record) {
        if !matches!(
            record.kind,
            RecordKind::Clone | RecordKind::ShallowClone | RecordKind::Archive | RecordKind::Page
        ) {
            return;
        }
        self.requests += 1;
        if record.class != DEFAULT {
            return;
        }
        let Some(address) = address_of(&record.client) else { return };
        if let Some(agent) = &record.agent {
            self.by_agent.add(agent, record);
        }
        let [site, _] = ranges(address);
        self.by_range.add(&site.to_string(), record);
    }

    /// Each robot with its user agent, if it has one. A range is left out if one agent accounts for it.
    pub fn all(&self) -> Vec<(Option<String>, &Spread)> {
        let is_a_robot = |(name, spread): &(String, &Spread)| {
            let share = spread.requests as f64 / self.requests as f64;
            name != OTHERS
                && spread.addresses() >= LEAST_ADDRESSES
                && spread.requests >= LEAST_REQUESTS
                && share >= LEAST_SHARE
                && (spread.requests >= LEAST_FOR_EACH * spread.addresses() as u64 || share >= NEARLY_ALL)
        };
        let agents = self.by_agent.sorted().into_iter().filter(is_a_robot);
        let mut robots: Vec<(Option<String>, &Spread)> =
            agents.map(|(agent, spread)| (Some(agent), spread)).collect();
        for (_, spread) in self.by_range.sorted().into_iter().filter(is_a_robot) {
            if !robots.iter().any(|(_, robot)| robot.covers_range_of(spread)) {
                robots.push((None, spread));
            }
        }
        robots
    }
}
