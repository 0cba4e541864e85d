//! Gitaly's keys that have no direct counterpart here. They earn a remark.

use super::document::{Document, Fault};

/// The start of each key that has no effect here, with advice on what does its job instead. The first match applies.
const EQUIVALENTS: [(&str, &str); 10] = [
    (
        "pack_objects_limiting.key",
        "the limit is for the whole host; per_repo.max and per_client.max limit each repository and client",
    ),
    ("pack_objects_limiting.max_per_repo", "set per_repo.max in this table"),
    ("pack_objects_limiting.unauthenticated.global.max_queue", QUEUE_ADVICE),
    ("pack_objects_limiting.unauthenticated.max_queue", QUEUE_ADVICE),
    (
        "pack_objects_limiting.unauthenticated.",
        "only max_concurrency applies; a [[class]] with anonymous = true can also have a priority and a budget",
    ),
    (
        "pack_objects_cache.backpressure",
        "a pack is always built at full speed; max_readers bounds those who read it",
    ),
    ("adaptive_limiting.cpu_throttled_threshold", "set cpu_throttled under [backoff]"),
    ("adaptive_limiting.memory_threshold", "set memory under [backoff]"),
    ("adaptive_limiting.", "[backoff] has the signals that lower a limit"),
    (
        "internal_clients",
        "a forge's own work is never held back; for any other client, add a [[class]] with exempt = true",
    ),
];
const QUEUE_ADVICE: &str = "all share the pool's queue, and a full one refuses whoever has most waiters; a [[class]] with anonymous = true and priority = \"low\" is refused first";

fn equivalent(key: &str) -> Option<&'static str> {
    // `unauthenticated` reads these limits, so they do have an effect.
    if key.starts_with("pack_objects_limiting.unauthenticated.") && key.ends_with(".max_concurrency") {
        return None;
    }
    EQUIVALENTS.iter().find(|(start, _)| key.starts_with(start)).map(|&(_, advice)| advice)
}

pub fn has_an_equivalent(key: &str) -> bool {
    equivalent(key).is_some()
}

pub fn remarks(document: &Document) -> Vec<Fault> {
    let remarks = document.assignments.iter().filter_map(|assignment| {
        let advice = equivalent(&assignment.key)?;
        let cause = format!("Gitaly's `{}` has no effect here", assignment.quoted(&assignment.key));
        Some(Fault::new(Some(assignment.line), cause, advice))
    });
    document.located(remarks.collect())
}
