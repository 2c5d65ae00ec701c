//! Checks on an agent over a new connection, which starts a second agent on its host.
//!
//! TCP doubles its retransmission timeout during an outage, so the old connection may stay silent
//! for as long again afterwards. A new connection shows at once that the network is back, to the
//! head and to the agent. If the agent has died, the second one kills what it left.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Connection;
use super::pool::Frames;
use crate::protocol::frame::Decoder;
use crate::protocol::{AgentId, ConnReport, ConnRequest, ToHead};
use crate::spec::Host;

/// Whether the agent answered, or `None` if its host did not.
pub async fn probe(host: &Host, connector: &super::Connector, agent_id: AgentId) -> Option<bool> {
    let Connection { mut reader, mut writer, process } =
        super::connect(host, &connector.without_prompts()).await.ok()?;
    let requests = Frames::new([connector.init(host), ConnRequest::ProbeAgent(agent_id)]);
    writer.write_all(requests.bytes()).await.ok()?;
    writer.flush().await.ok()?;
    let mut decoder = Decoder::default();
    loop {
        match decoder.message().ok()? {
            Some(ToHead::Conn(ConnReport::AgentProbed(has_answered))) => {
                drop((reader, writer));
                tokio::spawn(process.close());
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
