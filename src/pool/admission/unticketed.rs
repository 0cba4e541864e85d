//! Work that may write and has no ticket of its own. A backup must still hold it, or wait for it.

use super::{Admission, Verdict};
use crate::policy::operation::Stage;
use crate::pool::ancestry::Ancestry;
use crate::pool::peer::Peer;
use crate::sys::panic::surviving;

impl Admission<'_> {
    /// Waits until no pause holds the operation, and has every later pause wait for it. One that is exempt, or that runs
    /// below a holder, goes on until a pause is sealed, since a running push may be waiting for it.
    pub fn wait_for_pauses(&mut self, peer: &mut dyn Peer) -> Verdict {
        let may_run = surviving("admission", || {
            let is_exempt = self.operation.exempt;
            let connection = self.connection()?;
            if connection.count_as_writer(is_exempt)? {
                return Ok(true);
            }
            let is_nested =
                Ancestry::trace(&connection.files.tickets)?.has_a_holder(&connection.files.tickets)?;
            self.operation.exempt |= is_nested;
            Ok(false)
        });
        // A pool that this account cannot use has no pause that is meant for it.
        if may_run.unwrap_or(true) {
            return Verdict::Go;
        }
        self.may_ride = false;
        self.operation.named_pool = None;
        let verdict = self.enter_with(Stage::Connect, peer, true);
        self.release(false);
        verdict
    }
}
