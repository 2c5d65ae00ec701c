//! Applies the visible-devices variables as the vendors' runtimes do: a list filters, reorders and
//! renumbers, and its first invalid entry ends it.

use super::{Gpu, Variables, Vendor};

/// What a runtime does when a list names a GPU twice.
#[derive(Clone, Copy)]
enum Repeat {
    HidesAll,
    EndsList,
    IsSkipped,
}

/// Returns the visible ones of `gpus`, which are in CUDA's or ROCm's order, and gives each a
/// selector if it has none.
pub(super) fn select(
    mut gpus: Vec<Gpu>,
    variables: &Variables,
    notes: &mut Vec<String>,
) -> Vec<Gpu> {
    for (index, gpu) in gpus.iter_mut().enumerate().filter(|(_, gpu)| gpu.selector.is_empty()) {
        gpu.selector = index.to_string();
    }
    let cuda = ("CUDA_VISIBLE_DEVICES", variables.cuda_visible_devices.as_deref());
    let rocr = ("ROCR_VISIBLE_DEVICES", variables.rocr_visible_devices.as_deref());
    let hip = ("HIP_VISIBLE_DEVICES", variables.hip_visible_devices.as_deref());
    match gpus.first().map(|gpu| gpu.vendor) {
        None => gpus,
        Some(Vendor::Nvidia) => filter(gpus, cuda, Repeat::HidesAll, notes),
        Some(Vendor::Amd) => {
            let left: Vec<Gpu> = filter(gpus, rocr, Repeat::EndsList, notes);
            let second = if hip.1.is_some() { hip } else { cuda };
            filter(left, second, Repeat::IsSkipped, notes)
        }
    }
}

fn filter(
    gpus: Vec<Gpu>,
    (name, list): (&str, Option<&str>),
    repeat: Repeat,
    notes: &mut Vec<String>,
) -> Vec<Gpu> {
    let Some(list) = list.filter(|_| !gpus.is_empty()) else { return gpus };
    let mut chosen: Vec<(usize, &str)> = Vec::new();
    for entry in list.split(',').map(str::trim) {
        let Some(index) = resolve(&gpus, entry) else {
            // An empty entry and -1 are the usual ways to end the list, so they need no note.
            if !entry.is_empty() && entry != "-1" {
                let count: usize = gpus.len();
                notes.push(format!(
                    "{name} ends at {entry:?}, which is not one of the {count} GPUs it chooses from"
                ));
            }
            break;
        };
        if !chosen.iter().any(|&(earlier, _)| earlier == index) {
            chosen.push((index, entry));
            continue;
        }
        match repeat {
            Repeat::IsSkipped => continue,
            Repeat::EndsList => notes.push(format!("{name} ends where it repeats {entry:?}")),
            Repeat::HidesAll => {
                notes.push(format!("{name} repeats {entry:?}, which hides every GPU"));
                chosen.clear();
            }
        }
        break;
    }
    let keep = |(index, entry): (usize, &str)| {
        let mut gpu: Gpu = gpus[index].clone();
        // CUDA's order of unlike GPUs is only guessed, but the user's own entry is sure to select
        // what it selected before.
        if gpu.vendor == Vendor::Nvidia {
            entry.clone_into(&mut gpu.selector);
        }
        gpu
    };
    chosen.into_iter().map(keep).collect()
}

/// Returns the GPU that an entry names: by index, by UUID, or by a unique prefix of a UUID.
fn resolve(gpus: &[Gpu], entry: &str) -> Option<usize> {
    if let Ok(index) = entry.parse::<usize>() {
        // CUDA numbers cards, and a card in MIG mode stands for its first instance.
        let is_numbered = |gpu: &Gpu| gpu.vendor == Vendor::Amd || gpu.partition.unwrap_or(0) == 0;
        return (0..gpus.len()).filter(|&at| is_numbered(&gpus[at])).nth(index);
    }
    let prefix: String = entry.to_ascii_lowercase();
    let mut matches = (0..gpus.len()).filter(|&index| {
        gpus[index].uuid.as_ref().is_some_and(|uuid| uuid.to_ascii_lowercase().starts_with(&prefix))
    });
    matches.next().filter(|_| prefix.len() > "gpu-".len() && matches.next().is_none())
}
