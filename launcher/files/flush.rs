//! Gets the drafts of a `--sync` onto the disk before any is put in place. That may take longer than
//! the host timeout, so a thread does it while the agent goes on answering.

use std::fs::File;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{io, mem, thread};

use super::stream;

/// Up to this many drafts are flushed one by one. Flushing the whole file system is faster for more,
/// but also waits for what other programs have written.
const MOST_OPEN: usize = 64;

#[derive(Default)]
pub struct Flush {
    drafts: Vec<File>,
    has_more: bool,
    result: Option<Receiver<io::Result<()>>>,
}

impl Flush {
    pub fn add(&mut self, draft: File) -> io::Result<()> {
        if self.drafts.len() < MOST_OPEN {
            self.drafts.push(draft);
            return Ok(());
        }
        self.has_more = true;
        stream::close(draft)
    }

    /// Returns whether all drafts are on disk. If not, it is to be called again.
    pub fn wait(&mut self, patience: Duration) -> io::Result<bool> {
        if let Some(first) = self.drafts.first() {
            let whole = self.has_more.then(|| first.try_clone()).transpose()?;
            let (drafts, (sender, result)) = (mem::take(&mut self.drafts), mpsc::channel());
            let flush = move || {
                whole.map(nix::unistd::syncfs).transpose()?;
                drafts.into_iter().try_for_each(|it| it.sync_all())
            };
            thread::Builder::new().spawn(move || sender.send(flush()).is_ok())?;
            self.result = Some(result);
        }
        match self.result.as_ref().map(|it| it.recv_timeout(patience)) {
            None => Ok(true),
            Some(Ok(result)) => result.map(|()| true),
            Some(Err(RecvTimeoutError::Timeout)) => Ok(false),
            Some(Err(error)) => Err(io::Error::other(error)),
        }
    }
}
