#![no_main]

use git_throttle::git::pack_file::{Hash, Head, Index};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(head) = Head::parse(bytes, Hash::Sha1)
        && let Some(base) = head.base
    {
        assert_eq!(head.with_base(base), bytes[..head.length]);
    }
    // With a good start and a small count, so that the tables behind it are reached.
    let count = u32::from(bytes.first().copied().unwrap_or(0) % 8);
    let start = [&b"\xfftOc\0\0\0\x02"[..], &count.to_be_bytes().repeat(256)].concat();
    for file in [bytes.to_vec(), [&start, bytes].concat()] {
        let Ok(index) = Index::parse(file, Hash::Sha1) else { continue };
        for position in 0..index.count() {
            let _ = index.offset(position);
            let id = index.id(position);
            assert!(index.position(&id).is_none_or(|found| index.id(found) == id));
        }
    }
});
