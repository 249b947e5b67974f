//! Follows what a program writes with aya-log.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use aya_log::EbpfLogger;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Error;

/// The messages of a loaded program. Those that find its buffer full are lost.
pub struct Messages {
    logger: EbpfLogger<Collector>,
    collected: Receiver<String>,
}

impl Messages {
    /// The name of the ring buffer that a program has if it uses aya-log.
    pub const MAP: &str = "AYA_LOGS";

    /// Opens the messages of the program with this id.
    pub fn open(program_id: u32) -> Result<Self, Error> {
        let (sender, collected) = channel();
        let logger = EbpfLogger::init_from_id_with_logger(program_id, Collector(sender))
            .map_err(|cause| Error::system("open the program's log", std::io::Error::other(cause)))?;
        Ok(Self { logger, collected })
    }

    /// Waits up to `patience` for messages, and returns those that have come, each with its level.
    pub fn wait(&mut self, patience: Duration) -> impl Iterator<Item = String> {
        // A wait that is interrupted is merely shorter.
        let _ =
            poll(&mut [PollFd::new(&self.logger, PollFlags::IN)], Timespec::try_from(patience).ok().as_ref());
        self.logger.flush();
        self.collected.try_iter()
    }
}

struct Collector(Sender<String>);

impl log::Log for Collector {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        // The receiver lives as long as this does.
        let _ = self.0.send(format!("{:5} {}", record.level(), record.args()));
    }

    fn flush(&self) {}
}
