//! Waits for a job's exit code. A running head sends it, and a detached job's directory keeps it.

use std::io::{Read, Write};
use std::thread;
use std::time::Duration;

use nix::unistd::getsid;

use super::{ControlClient, Name, detach, request};
use crate::base::error::{Error, Result, code};

/// How soon a head that closed the connection, and is still there, is asked again.
const RETRY: Duration = Duration::from_millis(200);

pub struct JobEnd {
    name: Name,
    client: Option<ControlClient>,
    /// Whatever is stored under the name belongs to an earlier job.
    pub is_in_foreground: bool,
}

impl JobEnd {
    /// Asks at once, so that the code is not missed if the job ends before [`Self::code`].
    pub fn watch(name: &Name) -> Self {
        let client = ControlClient::open(name);
        // This fails only if the head has exited already.
        client.as_ref().map(|it| (&it.socket).write_all(&[request::WAIT]));
        // A detached head leads a session of its own.
        let session = client.as_ref().and_then(|it| Some((it.head, getsid(Some(it.head)).ok()?)));
        let is_in_foreground = session.is_some_and(|(head, id)| head.as_raw() > 0 && head != id);
        Self { name: name.clone(), client, is_in_foreground }
    }

    /// Returns once the head has gone, so that the job's name and its log directory are free.
    pub fn code(mut self) -> Result<u8> {
        let (name, head) = (self.name.clone(), self.client.as_ref().map(|it| it.head));
        let (mut sent, is_stored) = (None, !self.is_in_foreground);
        while let Some(client) = self.client.as_mut().filter(|it| Some(it.head) == head) {
            let mut answer = Vec::new();
            let _ = client.socket.read_to_end(&mut answer);
            match answer[..] {
                [code] => sent = Some(code),
                _ if sent.is_some() => thread::yield_now(),
                _ => thread::sleep(RETRY),
            }
            self = Self::watch(&name);
        }
        sent.or_else(|| detach::exit_code(&name).filter(|_| is_stored)).ok_or_else(|| {
            match (head, detach::directory(&name)) {
                (None, None) => super::unknown(&name),
                (Some(_), _) => {
                    Error::new(code::LAUNCH, format!("the rcx that supervised {name} was killed"))
                }
                (None, Some(_)) => Error::new(
                    code::LAUNCH,
                    format!(
                        "{name} has no exit code: its rcx was killed, or runs on another machine"
                    ),
                ),
            }
        })
    }
}
