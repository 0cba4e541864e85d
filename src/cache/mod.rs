//! One pack for many identical fetches. `docs/cache.md` gives the rules.
//!
//! A builder process writes the pack to a file. Readers follow the file, and hold a socket to the
//! builder: on it they hear of new data and of its death, and it sees when all of them have left.

mod builder;
mod frames;
mod key;
mod message;
mod reader;
mod repacks;
mod spill;
mod store;
mod trailer;
mod vigil;
mod wants;

pub use builder::Builder;
pub use key::Key;
pub use reader::{Interruption, Reader, Sent};
pub use store::{Found, Store, Usage};
pub use wants::Wants;
