//! The plans that a rank has made ready for its kernel.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use rcx_algorithms::{Algorithm, Collective, NodeMap, Plan, Schedule};

use super::open::Opened;
use super::program::{Program, Role};
use super::store::Stored;
use crate::base::log;
use crate::base::os::lock;
use crate::{CollectiveCall, Error, Result};

/// An algorithm, its collective and root, and whether it is a custom plan run in place.
type Purpose = (Algorithm, Collective, u32, bool);

pub(super) struct Programs {
    layout: NodeMap,
    /// The number indexes `stored`.
    known: HashMap<Purpose, Option<(Program, usize)>>,
    pub stored: Vec<Stored>,
}

impl Programs {
    pub fn new(layout: NodeMap) -> Self {
        Self { layout, known: HashMap::new(), stored: Vec::new() }
    }

    /// `None`, on all ranks alike, where the plan is too large and a direct path must stand in.
    pub fn find(
        &mut self,
        opened: &Opened,
        algorithm: &Algorithm,
        details: &CollectiveCall,
        in_place: bool,
    ) -> Result<Option<&(Program, usize)>> {
        let &CollectiveCall { collective, root, .. } = details;
        let (geometry, rank, custom) = (&opened.geometry, opened.rank, custom_schedule(algorithm));
        let custom_in_place = custom.is_some() && in_place;
        let place = match self.known.entry((algorithm.clone(), collective, root, custom_in_place)) {
            Entry::Occupied(known) => return Ok(known.into_mut().as_ref()),
            Entry::Vacant(place) => place,
        };
        let plans: Vec<Plan> =
            (0..geometry.ranks).filter_map(|it| algorithm.plan(&self.layout, it)).collect();
        let role = Role { collective, rank, is_root: rank == root, custom, custom_in_place };
        let program = match Program::new(&plans, role, geometry) {
            Ok(program) => {
                self.stored.push(lock(&opened.resources.store).add(&program.image)?);
                Some((program, self.stored.len() - 1))
            }
            Err(size) => {
                let problem = format!("{algorithm} is too large for a GPU: {size}");
                if custom.is_some() || !geometry.has_direct_paths() {
                    return Err(Error::usage(format!("{problem}; use a smaller algorithm")));
                }
                if rank == 0 {
                    log::warn(format_args!("{problem}; a direct path runs instead"));
                }
                None
            }
        };
        Ok(place.insert(program).as_ref())
    }
}

pub(super) fn custom_schedule(algorithm: &Algorithm) -> Option<&Schedule> {
    let Algorithm::File(file) = algorithm else { return None };
    file.is_custom().then(|| file.schedule())
}
