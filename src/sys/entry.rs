//! How the executable starts, and how one copy of it recognises another.

use std::ffi::{CStr, OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

/// Stands in the first page of every git-throttle executable, whatever its version or file name.
pub const MARK: [u8; 16] = *b"git-throttle\0shm";

/// An ELF note: linkers put notes right after the program headers, and `strip` keeps them.
#[repr(C, align(4))]
pub struct Note {
    name_size: u32,
    description_size: u32,
    kind: u32,
    name: [u8; 4],
    description: [u8; 16],
}

impl Note {
    pub const MARKED: Self =
        Self { name_size: 4, description_size: 16, kind: 0x6774, name: *b"GTH\0", description: MARK };
}

/// Without Rust's start-up code, `std::env::args` works only with glibc.
///
/// # Safety
///
/// `count` and `words` must be what the C `main` was given.
pub unsafe fn arguments(count: c_int, words: *const *const c_char) -> Vec<OsString> {
    // SAFETY: there are `count` pointers, each to a string that ends in a null.
    let word = |index: usize| unsafe { CStr::from_ptr(*words.add(index)) };
    (0..count as usize).map(|index| OsStr::from_bytes(word(index).to_bytes()).to_owned()).collect()
}

/// Defines the C `main` of a `#![no_main]` binary.
///
/// Rust's own start-up ignores SIGPIPE and reopens closed standard streams. Git would inherit both.
#[macro_export]
macro_rules! entry_point {
    ($main:path) => {
        #[allow(unsafe_code)]
        #[unsafe(link_section = ".note.git-throttle")]
        #[used]
        static NOTE: $crate::sys::entry::Note = $crate::sys::entry::Note::MARKED;

        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn main(
            count: ::std::ffi::c_int,
            words: *const *const ::std::ffi::c_char,
        ) -> ::std::ffi::c_int {
            ::std::hint::black_box(&NOTE);
            // SAFETY: these are the arguments of the C `main`.
            let argv = unsafe { $crate::sys::entry::arguments(count, words) };
            ::std::ffi::c_int::from($main(argv))
        }
    };
}
