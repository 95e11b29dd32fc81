//! Which worker has which shard, where a worker goes on to further shards so that it loads the model only once.
//!
//! A shard's ticket is a file that only one worker can create, and that holds its number. The shard stays that
//! worker's, so whoever is started again under the number finishes it. Tickets only spare work: it does no harm if two
//! workers run one shard.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::output::SHARDS;
use crate::storage::Store;

/// A worker takes no further shard after this long, so that other jobs get a turn on its cores.
const LONGEST_TURN: Duration = Duration::from_mins(30);

pub struct Tickets {
    folder: Store,
    worker: u32,
    shards: u32,
    tried: HashSet<u32>,
    start: Instant,
}

pub struct Ticket {
    pub shard: u32,
    /// An earlier process with this worker's number took the shard, and may have finished it.
    pub is_inherited: bool,
}

impl Tickets {
    pub fn open(output: &Store, run: &str, worker: u32, shards: u32) -> Result<Self> {
        let folder = output.folder(&format!("{SHARDS}/{run}"))?;
        Ok(Self { folder, worker, shards, tried: HashSet::new(), start: Instant::now() })
    }

    /// Returns this worker's next shard. The first that it tries has its own number, so each shard has a ticket by the
    /// time that every worker has run.
    pub fn next(&mut self) -> Result<Option<Ticket>> {
        let Self { worker, shards, .. } = *self;
        // This file is written first, so that a listing shows which tickets may be a worker's.
        let bid = |shard: u32| format!("{shard}.by-{worker}");
        loop {
            let files: HashSet<_> = self.folder.list()?.into_iter().map(|file| file.name).collect();
            let mut untried = (worker..shards).chain(0..worker).filter(|shard| !self.tried.contains(shard));
            let inherited = untried.clone().find(|shard| files.contains(&bid(*shard)));
            let may_take = |shard: &u32| *shard == worker || self.start.elapsed() < LONGEST_TURN;
            let free = || untried.find(|shard| !files.contains(&shard.to_string())).filter(may_take);
            let Some(shard) = inherited.or_else(free) else { return Ok(None) };
            self.tried.insert(shard);
            self.folder.create(&bid(shard), Default::default())?;
            if self.take(shard)? {
                return Ok(Some(Ticket { shard, is_inherited: inherited.is_some() }));
            }
        }
    }

    fn take(&self, shard: u32) -> Result<bool> {
        let name = shard.to_string();
        let number = self.worker.to_string();
        self.folder.create(&name, number.clone().into())?;
        let holder = self.folder.stat(&name)?.map(|ticket| self.folder.read(&ticket)).transpose()?;
        Ok(holder.is_none_or(|holder| holder == number.as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::Access;

    #[test]
    fn each_shard_has_one_worker_and_stays_with_it_through_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let output = Store::open(folder.path().to_str().unwrap(), Access { purpose: "TEST", endpoint: None }).unwrap();
        let worker = |run, number| Tickets::open(&output, run, number, 4).unwrap();
        let next = |tickets: &mut Tickets| tickets.next().unwrap().map(|it| (it.shard, it.is_inherited));
        let mut first = worker("a", 0);
        assert_eq!(next(&mut worker("a", 1)), Some((1, false)));
        assert_eq!([next(&mut first), next(&mut first)], [Some((0, false)), Some((2, false))]);

        let mut again = worker("a", 0);
        let rest: Vec<_> = std::iter::from_fn(|| next(&mut again)).collect();
        assert_eq!(rest, [(0, true), (2, true), (3, false)]);
        assert_eq!(next(&mut worker("a", 2)), None);
        assert_eq!(next(&mut worker("b", 2)), Some((2, false)));
    }
}
