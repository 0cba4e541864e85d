//! Gitaly's limits for clients with no name, which become a class.

use super::reader::Reader;
use super::value;
use crate::policy::class::Rule;

/// The class that `[pack_objects_limiting.unauthenticated]` stands for.
const NAME: &str = "unauthenticated";

/// The class for clients with no name, if a limit is set for them. As in Gitaly, `max_concurrency` is for each address,
/// and `global.max_concurrency` is for all such clients together.
pub fn class(reader: &mut Reader) -> Option<Rule> {
    reader.section = "pack_objects_limiting.";
    let keys = ["unauthenticated.max_concurrency", "unauthenticated.global.max_concurrency"];
    let line = keys.iter().filter_map(|key| reader.line(key)).min();
    let [client_max, max] = keys.map(|key| {
        let limit: u32 = reader.get(key, 0, |text| value::whole(text, 1.0));
        (limit > 0).then(|| limit.to_string())
    });
    (client_max.is_some() || max.is_some()).then(|| Rule {
        name: NAME.into(),
        line: line.unwrap_or(0),
        service: vec!["upload-pack".into()],
        anonymous: Some(true),
        max,
        client_max,
        ..Rule::default()
    })
}
