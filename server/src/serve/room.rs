//! The memory that one request holds, from the first byte of its body to the last of its answer.

use std::sync::{Arc, Mutex, PoisonError};

use crate::{
    failure::{Failure, Result},
    memory::{Memory, Reservation},
};

/// Every request has one of these in its extensions. The memory is returned when the last clone is dropped.
#[derive(Clone, Default)]
pub(super) struct Room(Arc<Mutex<Option<Reservation>>>);

impl Room {
    /// Makes the request hold this many bytes in all, or refuses it.
    pub fn resize(&self, memory: &Memory, bytes: usize) -> Result<()> {
        memory.check(bytes, || "the request".into())?;
        let mut reservation = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let has_room = memory.requests.resize(&mut reservation, bytes);
        has_room.then_some(()).ok_or(Failure::Full("the requests in progress take all the memory that they may"))
    }
}
