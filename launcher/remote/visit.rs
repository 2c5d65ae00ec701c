//! Looks in on an agent over a new connection, which starts a second agent beside it.
//!
//! TCP doubles its pauses during a break, so the old connection may stay silent for as long again
//! once the network is back. A new one shows at once whether it is, and tells the agent too. If the
//! agent has died, the second one ends what it left.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Connection;
use super::links::Frames;
use crate::protocol::frame::Decoder;
use crate::protocol::{Mark, ToAgent, ToHead};
use crate::remote;
use crate::spec::Host;

/// Whether the agent answered, or `None` if its host did not.
pub async fn visit(host: &Host, settings: &remote::Settings, mark: Mark) -> Option<bool> {
    let Connection { mut reader, mut writer, carrier } =
        remote::connect(host, &settings.without_questions()).await.ok()?;
    writer.write_all(Frames::new([&ToAgent::Visit(mark)]).bytes()).await.ok()?;
    writer.flush().await.ok()?;
    let mut decoder = Decoder::default();
    loop {
        match decoder.message().ok()? {
            Some(ToHead::Visited(has_answered)) => {
                drop((reader, writer));
                tokio::spawn(carrier.close());
                return Some(has_answered);
            }
            Some(_) => {}
            None => {
                let length = reader.read(decoder.space()).await.ok().filter(|&it| it > 0)?;
                decoder.filled(length);
            }
        }
    }
}
