//! The environment variables that the library reads. docs/settings.md lists them.

use std::env;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::timeout::Timeout;
use crate::{Error, Result};

const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Holds the name of the agent's socket in the abstract namespace, without the leading zero.
pub const AGENT_VARIABLE: &str = "RCX_AGENT";

/// Limits on the ranks' traffic. The default is any interface and any port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketConfig {
    /// Names or their beginnings, with commas between them. As in `NCCL_SOCKET_IFNAME`, a leading
    /// `^` excludes them and a leading `=` asks for whole names.
    pub interface: Option<String>,
    pub ports: Option<RangeInclusive<u16>>,
}

/// The first of `names` that is set and not blank.
pub fn text(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| env::var(name).ok());
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

pub fn path(names: &[&str]) -> Option<PathBuf> {
    names.iter().filter_map(env::var_os).find(|value| !value.is_empty()).map(PathBuf::from)
}

/// `form` completes "set it to …".
pub fn parsed<T>(
    name: &str,
    form: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    let Some(value) = text(&[name]) else { return Ok(None) };
    let refusal = || Error::argument(format!("{name} is {value:?}; set it to {form}"));
    parse(&value).map(Some).ok_or_else(refusal)
}

pub(crate) fn network() -> Result<SocketConfig> {
    Ok(SocketConfig {
        interface: text(&["RCX_IFACE", "NCCL_SOCKET_IFNAME"]),
        ports: parsed("RCX_PORTS", "a range such as 40000-40100", range)?,
    })
}

/// `None` for no limit, which is the default under `rcx run`, where the head decides.
pub(crate) fn stall_timeout() -> Result<Option<Duration>> {
    let given = parsed("RCX_STALL_TIMEOUT", "a time such as 30s or 10m, or off", parse_limit)?;
    let supervised = text(&[AGENT_VARIABLE]).is_some();
    Ok(given.unwrap_or((!supervised).then_some(DEFAULT_STALL_TIMEOUT)))
}

/// Read once, at the first init, since the service thread must not race the program's `setenv`.
pub(crate) fn connect_timeout() -> Result<Duration> {
    static LIMIT: LazyLock<Result<Duration>> = LazyLock::new(|| {
        let given =
            parsed("RCX_CONNECT_TIMEOUT", "a time such as 30s or 10m, or off", parse_limit)?;
        Ok(given.map_or(DEFAULT_CONNECT_TIMEOUT, |limit| limit.unwrap_or(Duration::MAX)))
    });
    LIMIT.clone()
}

/// `A-B`, or a single number.
pub fn range<T: FromStr + PartialOrd>(text: &str) -> Option<RangeInclusive<T>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|it| !it.is_empty())
}

fn parse_limit(text: &str) -> Option<Option<Duration>> {
    text.parse().ok().map(|Timeout(limit)| limit.filter(|it| !it.is_zero()))
}

/// Whether the program was built for NCCL or RCCL, and has this library preloaded in their place.
pub fn stands_in_for_vendor() -> bool {
    text(&["RCX_RUNTIME"]).is_some_and(|it| it == "rcx")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_take_the_launchers_units() {
        for (text, millis) in [("500ms", 500), ("30S", 30_000), ("1.5m", 90_000), ("2", 2000)] {
            assert_eq!(parse_limit(text), Some(Some(Duration::from_millis(millis))), "{text}");
        }
        assert_eq!(["off", "0"].map(parse_limit), [Some(None); 2]);
        for text in ["soon", "-1", "nan", "1e99h", "ms"] {
            assert_eq!(parse_limit(text), None, "{text}");
        }
    }

    #[test]
    fn ports_are_a_rising_range_or_one_number() {
        assert_eq!(range::<u16>("40000-40100"), Some(40000..=40100));
        assert_eq!(range::<u16>("80"), Some(80..=80));
        assert_eq!(range::<u16>("9-1"), None);
        assert_eq!(range::<u16>("1-70000"), None);
    }
}
