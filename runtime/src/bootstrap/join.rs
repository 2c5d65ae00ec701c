//! A rank's side of the rendezvous.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{ControlSocket, Endpoint, Key, Route, TreeParent, UniqueId, dial, netns_id};
use crate::base::{log, wait};
use crate::{Error, ErrorKind, Result};

/// A rendezvous that answers at all answers within this time after a rank's own limit.
const TIME_TO_ANSWER: Duration = Duration::from_secs(5);
/// For getting the cards from another rank, before the rendezvous is asked after all.
const TIME_TO_FETCH: Duration = Duration::from_secs(10);

/// What a rank tells the rendezvous.
#[derive(Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    /// Tells apart the communicators that are made from one ID.
    pub(crate) round: u64,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// How long to wait for the others.
    pub(crate) limit: Option<Duration>,
    /// In postcard's form. A rank that cannot start comes to say why, or the others would wait.
    pub(crate) peer_info: Result<Vec<u8>>,
    /// `None` if it can neither pass the cards on nor get them from another rank.
    pub(crate) source: Option<TreeParent>,
}

/// The rank from which to get the cards. With `None` they follow.
pub(super) type Answer = Result<Option<TreeParent>>;
/// What a rank replies to a source. If it is false, the cards follow.
pub(super) type HasPeerInfos = bool;

pub(super) fn route(endpoint: &Endpoint) -> Route {
    if endpoint.netns_id == netns_id() { Route::Local } else { Route::Unknown }
}

/// Applies at the rendezvous that `id` names, and returns every rank's card in rank order. `ask`
/// gets them from another rank's service thread.
pub(crate) async fn join<Info: DeserializeOwned>(
    id: &UniqueId,
    request: &JoinRequest,
    ask: impl AsyncFnOnce(ControlSocket) -> io::Result<Vec<Info>>,
) -> Result<Vec<Info>> {
    let (stream, source) = apply(id, request).await?;
    if let Some(TreeParent { endpoint, key_name }) = source {
        let key = Key { name: key_name, secret: id.decode()?.0.secret };
        let fetch = async { ask(dial(&endpoint, &key, route(&endpoint)).await.ok()?).await.ok() };
        let peer_infos = wait::timeout(TIME_TO_FETCH, fetch).await.flatten();
        // If the rendezvous has gone, that matters only to a rank that must still read from it.
        let _ = stream.send(&(peer_infos.is_some() as HasPeerInfos)).await;
        if let Some(peer_infos) = peer_infos {
            return Ok(peer_infos);
        }
        log::info(format_args!("rank {} falls back on the rendezvous", request.rank));
    }
    within(request, async { stream.receive().await.map_err(lost) }).await
}

/// Returns once all ranks have come.
pub(super) async fn apply(
    id: &UniqueId,
    request: &JoinRequest,
) -> Result<(ControlSocket, Option<TreeParent>)> {
    let (key, endpoint) = id.decode()?;
    let meeting = async {
        let stream = dial(&endpoint, &key, route(&endpoint)).await.map_err(lost)?;
        stream.send(request).await.map_err(lost)?;
        let source = stream.receive::<Answer>().await.map_err(lost)??;
        Ok((stream, source))
    };
    within(request, meeting).await
}

async fn within<T>(request: &JoinRequest, work: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = request.limit.map_or(Duration::MAX, |it| it.saturating_add(TIME_TO_ANSWER));
    wait::timeout(limit, work).await.unwrap_or_else(|| Err(lost("it does not answer")))
}

fn lost(cause: impl Display) -> Error {
    let message = format!(
        "cannot reach the process that made the unique ID ({cause}); it must run until all ranks \
         have joined, an ID serves one communicator, and no firewall may block its port"
    );
    Error::new(ErrorKind::LostPeer, message)
}
