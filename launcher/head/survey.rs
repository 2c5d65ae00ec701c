//! Looks at the hosts without starting a rank.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rcx_runtime::topology::HostTopology;

use super::links::{Frames, Links};
use super::setup::greet;
use super::shipment::{self, Shipment};
use crate::error::Result;
use crate::job::{Host, Job};
use crate::protocol::Hello;
use crate::{environment, reach};

/// Each host's topology, or what the file `described` makes of it there.
pub fn topologies(
    hosts: &[Host],
    settings: &reach::Settings,
    described: Option<&Path>,
) -> Result<Vec<HostTopology>> {
    let described = described.map(shipment::topology).transpose()?;
    ask(hosts, settings, environment::portable(), described.as_ref())
}

pub(super) fn ask(
    hosts: &[Host],
    settings: &reach::Settings,
    environment: Vec<(OsString, OsString)>,
    described: Option<&Frames>,
) -> Result<Vec<HostTopology>> {
    super::block_on(async {
        let mut links = Links::open(hosts, settings);
        let answers = greet(
            &mut links,
            hosts,
            settings,
            Hello { environment, ..Hello::default() },
            described,
        )
        .await;
        links.finish().await;
        Ok(answers.map_err(|it| it.error)?.into_iter().map(|ready| ready.topology).collect())
    })
}

/// The first algorithm directory that the user named, once all are proven.
pub fn users_algorithms(job: &Job) -> Result<Option<PathBuf>> {
    Ok(Shipment::new(job)?.algorithms.into_iter().next().map(|it| it.source))
}
