//! The one rule by which the cache spends: an account must not be overdrawn, once the gain that is in sight is counted in.
//!
//! There is an account for the whole cache, and one for each kind of request. Each is credited with what the cache has
//! saved and with a share of the CPU time that git has been seen to spend. This file is pure, and counts in microseconds.

use bytemuck::{Pod, Zeroable};

/// The whole cache may lose a fifth of what git spends. One kind may lose just enough to try again now and then.
const SHARE_OF_THE_WHOLE: i64 = 5;
const SHARE_OF_A_KIND: i64 = 32;
/// A kind saves up at most this many times its price, so that it soon notices when it no longer pays.
const MOST_SAVED_UP: i64 = 2;
/// What a pack is taken to cost until git has built one of its kind.
const LEAST_PRICE: i64 = 10_000;

/// What may be removed to make room. Each also covers those before it, which go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Evicts {
    Nothing,
    Packs,
    UntriedSeeds,
    Anything,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Kind {
    balance: i64,
    /// What git's last pack cost, and its size. A pack that has found no room counts as endless until its size is known.
    price: i64,
    pub bytes: u64,
    /// What the next pack from a seed is expected to save.
    gain_of_a_join: i64,
}

/// The accounts that one request draws on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accounts {
    pub whole: i64,
    pub kind: Kind,
    /// How often the very same pack has been asked for again, since the first time or since the cache last had it.
    pub repeats: u32,
}

impl Accounts {
    fn allow(&self, gain: i64) -> bool {
        self.whole.min(self.kind.balance) + gain >= 0
    }

    fn price(&self) -> i64 {
        self.kind.price.max(LEAST_PRICE)
    }

    /// To store a pack that nobody else has asked for, or to make a seed of it, is a bet.
    pub fn may_bet(&self) -> bool {
        self.allow(0)
    }

    pub fn may_store(&self) -> bool {
        self.allow(self.price() * i64::from(self.repeats))
    }

    /// A seed that is new, or that paid last time, is how a kind gets out of debt.
    pub fn may_join(&self) -> bool {
        let gain = self.kind.gain_of_a_join;
        self.allow(0) || gain > 0 && self.whole + gain >= 0
    }

    /// What may make way for a pack that several want. If its kind has no size yet, it may be as large as its repository.
    pub fn room_for_a_repeat(&self, max_size: u64, repository_bytes: impl FnOnce() -> u64) -> Evicts {
        let bytes = if self.kind.bytes == 0 { repository_bytes() } else { self.kind.bytes };
        if bytes <= max_size { Evicts::Anything } else { Evicts::Packs }
    }

    /// Sets the likely cost of a bet aside, so that many at once do not overdraw. Returns the amount, which is to be given
    /// back when the bet is booked; `None` if the cache is overdrawn by more than that already.
    pub fn stake(&mut self) -> Option<i64> {
        let stake = self.price() / 2;
        (self.whole + stake >= 0).then(|| {
            self.whole -= stake;
            stake
        })
    }

    pub fn return_stake(&mut self, stake: i64) {
        self.whole += stake;
    }

    /// Books what the cache has saved, or spent if that is negative.
    pub fn book(&mut self, saved: i64) {
        self.whole += saved;
        self.kind.balance = (self.kind.balance + saved).min(MOST_SAVED_UP * self.price());
    }

    /// Git has built a whole pack by itself.
    pub fn note_price(&mut self, price: i64, bytes: u64) {
        self.kind = Kind { price, bytes, balance: self.kind.balance + price / SHARE_OF_A_KIND, ..self.kind };
        self.whole += price / SHARE_OF_THE_WHOLE;
    }

    /// A seed has been tried. The next try is expected to save what this one has `saved`.
    pub fn note_join(&mut self, saved: i64) {
        self.kind.gain_of_a_join = saved.max(0);
    }

    pub fn note_new_seed(&mut self) {
        self.kind.gain_of_a_join = self.price();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRICE: i64 = 1_000_000;

    /// What each step costs, in hundredths of the price. A join that does not help is followed by git's own pack.
    #[derive(Clone, Copy)]
    struct Costs {
        storing: i64,
        seeding: i64,
        joining: i64,
        helps: bool,
    }

    /// Serves one request that is never repeated, and returns its cost.
    fn serve(accounts: &mut Accounts, has_a_seed: &mut bool, costs: Costs) -> i64 {
        let [storing, seeding, joining] =
            [costs.storing, costs.seeding, costs.joining].map(|cost| cost * PRICE / 100);
        let may_bet = accounts.may_bet();
        let mut spent = 0;
        if *has_a_seed && accounts.may_join() {
            let saved = if costs.helps { PRICE - joining } else { -joining };
            accounts.note_join(saved);
            accounts.book(saved);
            if costs.helps {
                return joining;
            }
            spent += joining;
        }
        accounts.note_price(PRICE, 1);
        if may_bet {
            accounts.book(-storing - seeding);
            accounts.note_new_seed();
            *has_a_seed = true;
            spent += storing + seeding;
        }
        spent + PRICE
    }

    #[test]
    fn no_sequence_costs_over_a_quarter_more_than_plain_git_and_one_seed_with_one_try_of_it() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut kinds = vec![(Kind::default(), false); random.usize(1..200)];
            let (mut whole, mut spent, mut dearest_seed, luck) = (0, 0, 0, random.u8(..));
            for count in 1..=500 {
                let number = random.usize(..kinds.len());
                let (kind, has_a_seed) = &mut kinds[number];
                let mut accounts = Accounts { whole, kind: *kind, repeats: 0 };
                let costs = Costs {
                    storing: random.i64(0..40),
                    seeding: random.i64(0..100),
                    joining: random.i64(0..60),
                    helps: random.u8(..) < luck / 4,
                };
                spent += serve(&mut accounts, has_a_seed, costs);
                (whole, *kind) = (accounts.whole, accounts.kind);
                dearest_seed =
                    dearest_seed.max((costs.storing + costs.seeding + costs.joining) * PRICE / 100);
                assert!(spent <= count * PRICE * 5 / 4 + dearest_seed, "seed {seed}, request {count}");
            }
        }
    }

    #[test]
    fn a_kind_that_stops_paying_goes_back_to_git_and_is_tried_again_later() {
        let (mut accounts, mut has_a_seed) = (Accounts::default(), false);
        let paying = Costs { storing: 10, seeding: 30, joining: 5, helps: true };
        let mut percent =
            |costs| (0..1000).map(|_| serve(&mut accounts, &mut has_a_seed, costs)).sum::<i64>() / PRICE / 10;
        assert_eq!(percent(paying), 5);
        assert_eq!(percent(Costs { helps: false, ..paying }), 103);
        assert_eq!(percent(Costs { joining: 300, ..paying }), 103);
        assert!(percent(paying) < 12);
    }

    #[test]
    fn a_seed_that_cost_more_than_a_pack_is_used_while_it_pays() {
        let (mut accounts, mut has_a_seed) = (Accounts { whole: 9 * PRICE, ..Accounts::default() }, false);
        let costs = Costs { storing: 50, seeding: 200, joining: 70, helps: true };
        assert_eq!([0; 3].map(|_| serve(&mut accounts, &mut has_a_seed, costs) * 100 / PRICE), [350, 70, 70]);
    }

    #[test]
    fn a_pack_that_is_asked_for_again_is_stored_though_bets_have_been_lost() {
        let mut accounts = Accounts::default();
        accounts.note_price(PRICE, 1);
        accounts.book(-PRICE * 3 / 2);
        let allowed = [0, 1, 2].map(|repeats| Accounts { repeats, ..accounts }.may_store());
        assert_eq!(allowed, [false, false, true]);
    }

    #[test]
    fn an_empty_cache_makes_one_bet_at_a_time() {
        let mut accounts = Accounts::default();
        assert!(accounts.may_bet());
        let stake = accounts.stake().unwrap();
        assert!(!accounts.may_bet());
        accounts.return_stake(stake);
        assert!(accounts.may_bet());
    }

    #[test]
    fn a_pack_that_may_be_too_large_evicts_no_seed() {
        let mut accounts = Accounts::default();
        assert_eq!(
            [99, 101].map(|bytes| accounts.room_for_a_repeat(100, || bytes)),
            [Evicts::Anything, Evicts::Packs]
        );
        accounts.note_price(PRICE, 50);
        assert_eq!(accounts.room_for_a_repeat(100, || 101), Evicts::Anything);
    }
}
