//! Lets one process at a time change a compiled filter, with no file and no lock that a crash could leave behind.
//!
//! Each contender creates a map of its own as a token, enters its id in a map that is bound to the program, and then
//! looks for the tokens of others. The kernel destroys a token with its process, however that ends.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{io, thread};

use xdpfit_bpf::{MapDef, MapKind};

use crate::sys::{self, Map, MapExtras};

/// Long enough for the largest rules to reach a card.
const PATIENCE: Duration = Duration::from_secs(600);
const MAX_CONTENDERS: u32 = 1024;

/// No map has this id, so under it the digest is kept.
const DIGEST_KEY: [u8; 4] = [0; 4];

/// The tokens, and a digest of the tables while they are known to be at rest.
#[derive(Debug)]
pub(super) struct Gate(pub(super) Map);

/// The right to change the filter, until it is dropped.
pub(super) struct Lock {
    _token: Map,
}

impl Gate {
    pub(super) const NAME: &str = "rules_gate";

    pub(super) fn new() -> io::Result<Self> {
        Map::create(&MapDef::new(Self::NAME, MapKind::HASH, 4, 8, MAX_CONTENDERS), MapExtras::default())
            .map(Self)
    }

    pub(super) fn lock(&self) -> io::Result<Lock> {
        let token = Map::create(&MapDef::new("rules_token", MapKind::ARRAY, 4, 4, 1), MapExtras::default())?;
        let (id, start) = (sys::map_id(token.as_fd())?, Instant::now());
        while start.elapsed() < PATIENCE {
            self.0.set(&id.to_ne_bytes(), &[0; 8])?;
            if !self.has_other_token(id)? {
                return Ok(Lock { _token: token });
            }
            self.0.remove_all(&id.to_ne_bytes())?;
            // Two that came together wait for different times.
            thread::sleep(Duration::from_millis(20 + u64::from(id % 32)));
        }
        Err(io::Error::other("another xdpfit is changing them, and has not finished"))
    }

    /// Removes those of the dead on the way.
    fn has_other_token(&self, own: u32) -> io::Result<bool> {
        for &key in
            self.0.keys()?.as_chunks().0.iter().filter(|&&key| key != DIGEST_KEY && key != own.to_ne_bytes())
        {
            match sys::open_map(u32::from_ne_bytes(key)) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => self.0.remove_all(&key)?,
                living => return living.map(|_| true),
            }
        }
        Ok(false)
    }

    pub(super) fn digest(&self) -> io::Result<Option<u64>> {
        Ok(self.0.get(&DIGEST_KEY)?.and_then(|value| value.first_chunk().copied()).map(u64::from_ne_bytes))
    }

    pub(super) fn set_digest(&self, digest: Option<u64>) -> io::Result<()> {
        match digest {
            Some(digest) => self.0.set(&DIGEST_KEY, &digest.to_ne_bytes()),
            None => self.0.remove_all(&DIGEST_KEY),
        }
    }
}
