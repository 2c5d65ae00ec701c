//! Creates, queries and ends the package's communicators. Time limits are in microseconds.

use std::time::Duration;

use rcx_runtime::{CommConfig, Communicator, PendingInit, UniqueId};

use super::cpython::{Argument, Object, Python, Result};
use super::handles::{communicator, is_inside_call};

fn config(python: Python, timeout: Argument) -> Result<CommConfig> {
    let config = CommConfig::default().without_gpu();
    Ok(python.limit(timeout)?.map_or(config, |limit| config.timeout(limit)))
}

/// Runs an init, which a signal handler's exception aborts.
fn init<T>(python: Python, make: impl FnOnce() -> PendingInit<T>) -> Result<Option<T>> {
    python.without_gil(|is_interrupted| {
        let init = make().start()?;
        init.ends_unless(Duration::MAX, is_interrupted).then(|| init.wait()).transpose()
    })
}

fn handle(python: Python, communicator: Option<Communicator>) -> Object {
    communicator.map_or_else(|| python.none(), |it| python.wrap(it))
}

pub(super) fn world(python: Python, [timeout]: [Argument; 1]) -> Result<Object> {
    let config = config(python, timeout)?;
    Ok(handle(python, init(python, || config.world())?))
}

/// # Safety
/// `target` is a writable buffer of [`UniqueId::BYTES`].
pub(super) unsafe fn unique_id(python: Python, [target]: [Argument; 1]) -> Result<Object> {
    let (id, target) = (UniqueId::new()?, python.address_of(target)?);
    // SAFETY: the buffer has room for an ID.
    unsafe { target.cast::<[u8; UniqueId::BYTES]>().write(*id.as_bytes()) };
    Ok(python.none())
}

/// `gpu` is an ordinal, or negative for none.
///
/// # Safety
/// `id` is a buffer of [`UniqueId::BYTES`].
pub(super) unsafe fn join(
    python: Python,
    [id, rank, size, gpu, timeout]: [Argument; 5],
) -> Result<Object> {
    // SAFETY: the buffer holds an ID's bytes.
    let id = UniqueId::from_bytes(unsafe { *python.address_of(id)?.cast() });
    let ([rank, size, gpu], config) =
        (python.integers([rank, size, gpu])?, config(python, timeout)?);
    let config = u32::try_from(gpu).map_or(config, |ordinal| config.gpu(ordinal));
    Ok(handle(python, init(python, || config.join(&id, rank as u32, size as u32))?))
}

/// A negative colour joins nothing, and gives `None`.
pub(super) fn split(
    python: Python,
    [parent, color, key, timeout]: [Argument; 4],
) -> Result<Object> {
    let (parent, config) = (communicator(python, &parent)?, config(python, timeout)?);
    let [color, key] = python.integers([color, key])?;
    let color = (color >= 0).then_some(color as i32);
    Ok(handle(python, init(python, || config.split(parent, color, key as i32))?.flatten()))
}

pub(super) fn rank(python: Python, [handle]: [Argument; 1]) -> Result<Object> {
    Ok(python.integer(python.unwrap::<Communicator>(&handle)?.rank().into()))
}

pub(super) fn size(python: Python, [handle]: [Argument; 1]) -> Result<Object> {
    Ok(python.integer(python.unwrap::<Communicator>(&handle)?.size().into()))
}

pub(super) fn check(python: Python, [handle]: [Argument; 1]) -> Result<Object> {
    python.unwrap::<Communicator>(&handle)?.check()?;
    Ok(python.none())
}

pub(super) fn set_timeout(python: Python, [handle, timeout]: [Argument; 2]) -> Result<Object> {
    let limit = python.limit(timeout)?.unwrap_or(Duration::MAX);
    python.unwrap::<Communicator>(&handle)?.set_timeout(limit);
    Ok(python.none())
}

pub(super) fn abort(python: Python, [handle]: [Argument; 1]) -> Result<Object> {
    let communicator = python.unwrap::<Communicator>(&handle)?;
    // An abort waits for the running call, which would wait for this signal handler.
    let end =
        if is_inside_call(communicator) { Communicator::interrupt } else { Communicator::abort };
    python.without_gil(|_| {
        end(communicator);
        Ok(())
    })?;
    Ok(python.none())
}

/// Raises only a failure that closing finds, or one on a GPU that no call has raised.
pub(super) fn close(python: Python, [handle]: [Argument; 1]) -> Result<Object> {
    let communicator = python.unwrap::<Communicator>(&handle)?;
    if is_inside_call(communicator) {
        return abort(python, [handle]);
    }
    python.without_gil(|is_interrupted| {
        if !communicator.requests_end_unless(is_interrupted) {
            communicator.abort();
        }
        communicator.close()
    })?;
    Ok(python.none())
}
