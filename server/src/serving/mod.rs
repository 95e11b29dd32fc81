//! How `gleaner-server` runs a model: instances x threads x batch, and which requests to refuse.
//!
//! An item is one text, pair or image. Its length is in tokens, or in any unit that its cost
//! grows with.

pub mod budget;
pub mod capacity;
pub mod costs;
pub mod freezes;
pub mod queue;
pub mod threads;
