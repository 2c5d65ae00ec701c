//! Reads the library's settings, from the environment and from NCCL's configuration files. Other
//! modules ask for them by name. docs/settings.md lists them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fmt, fs};

use rcx_algorithms::{AlgoSet, Preferences};
use serde::{Deserialize, Serialize};

use crate::base::os::linking;
use crate::base::timeout::Timeout;
use crate::{Error, Result};

const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const SYSTEM_CONFIG_FILE: &str = "/etc/nccl.conf";

/// The variable that names the agent's socket in the abstract namespace, without the leading zero.
pub const AGENT_VARIABLE: &str = "RCX_AGENT";

/// The interfaces and ports that the ranks may use. The default allows any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketConfig {
    /// Interface names or prefixes, separated by commas. As in `NCCL_SOCKET_IFNAME`, a leading `^`
    /// excludes them and a leading `=` asks for exact names.
    pub interface: Option<String>,
    pub ports: Option<RangeInclusive<u16>>,
}

/// The transport between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Net {
    Auto,
    Plugin,
    Verbs,
    Tcp,
}

impl fmt::Display for Net {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The `NCCL_*` settings in NCCL's configuration files.
pub(crate) struct ConfigFiles(BTreeMap<String, OsString>);

impl ConfigFiles {
    /// Reads the files that a process with this environment would read.
    pub(crate) fn read(environment: impl Fn(&str) -> Option<OsString>) -> Self {
        Self::read_with_system_file(environment, Path::new(SYSTEM_CONFIG_FILE))
    }

    /// Follows NCCL's rules, so that one file means the same to both libraries: a file that cannot
    /// be read is skipped, nothing is unquoted, and the first value of a name wins.
    fn read_with_system_file(
        environment: impl Fn(&str) -> Option<OsString>,
        system_file: &Path,
    ) -> Self {
        let named = environment("NCCL_CONF_FILE").filter(|path| !path.is_empty());
        let in_home = || Some(Path::new(&environment("HOME")?).join(".nccl.conf"));
        let user_file = named.map(PathBuf::from).or_else(in_home);
        let mut settings = BTreeMap::new();
        for path in user_file.as_deref().into_iter().chain([system_file]) {
            let contents = fs::read(path).unwrap_or_default();
            let lines = contents.split(|&byte| byte == b'\n');
            for line in lines.filter(|line| line.starts_with(b"NCCL_")) {
                let line = line.strip_suffix(b"\r").unwrap_or(line);
                let Some(equals) = line.iter().position(|&byte| byte == b'=') else { continue };
                let name = String::from_utf8_lossy(&line[..equals]).into_owned();
                settings.entry(name).or_insert(OsStr::from_bytes(&line[equals + 1..]).into());
            }
        }
        Self(settings)
    }

    pub(crate) fn get(&self, name: &str) -> Option<OsString> {
        self.0.get(name).cloned()
    }
}

/// Returns the value that NCCL would find for a setting, in a process with this environment.
pub fn nccl_setting(
    name: &str,
    environment: impl Fn(&str) -> Option<OsString>,
) -> Option<OsString> {
    environment(name).or_else(|| ConfigFiles::read(environment).get(name))
}

/// Returns a setting's value. The environment wins over the files, even if its variable is empty.
fn value(name: &str) -> Option<OsString> {
    static FILES: LazyLock<ConfigFiles> = LazyLock::new(|| ConfigFiles::read(|it| env::var_os(it)));
    env::var_os(name).or_else(|| FILES.get(name))
}

/// Returns the settings that steer the choice of algorithm, and a warning for each that is ignored.
pub fn preferences() -> (Preferences, Vec<String>) {
    Preferences::from_variables(|name| Some(value(name)?.to_string_lossy().into_owned()))
}

/// Loads an algorithm directory. Its proof cache counts only where `rcx run` has written it.
pub(crate) fn algorithms(directory: &Path) -> Result<AlgoSet> {
    let proven = path(&["RCX_ALGO_PROVEN"]).unwrap_or_default();
    let is_proven = env::split_paths(&proven).any(|it| it == directory);
    Ok(if is_proven { AlgoSet::load_exported(directory) } else { AlgoSet::load(directory) }?)
}

/// Returns the value of the first of `names` that is set and not blank.
pub fn text(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| value(name)?.into_string().ok());
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

pub fn path(names: &[&str]) -> Option<PathBuf> {
    names.iter().filter_map(|name| value(name)).find(|value| !value.is_empty()).map(PathBuf::from)
}

/// Parses a setting, or returns `None` if it is unset. `form` completes the error's "set it to …".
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
    // An interface that `rcx run` chose for NCCL does not restrict this library, which finds a
    // working address for each peer by itself.
    let chosen = text(&["RCX_NCCL_IFNAME"]);
    let users = text(&["NCCL_SOCKET_IFNAME"]).filter(|it| Some(it) != chosen.as_ref());
    Ok(SocketConfig {
        interface: text(&["RCX_IFACE"]).or(users),
        ports: parsed("RCX_PORTS", "a range such as 40000-40100", range)?,
    })
}

pub(crate) fn net() -> Result<Net> {
    let named = |text: &str| {
        [Net::Auto, Net::Plugin, Net::Verbs, Net::Tcp]
            .into_iter()
            .find(|it| text.eq_ignore_ascii_case(&it.to_string()))
    };
    let for_nccl = || match text(&["NCCL_NET"]).map(|it| it.to_lowercase()).as_deref() {
        Some("socket") => Net::Tcp,
        Some("ib") => Net::Verbs,
        Some(_) => Net::Plugin,
        None => Net::Auto,
    };
    Ok(parsed("RCX_NET", "auto, plugin, verbs or tcp", named)?.unwrap_or_else(for_nccl))
}

pub(crate) fn is_one(name: &str) -> bool {
    text(&[name]).is_some_and(|it| it == "1")
}

/// Every group asks, so it is read once.
pub(crate) fn orders_launches() -> bool {
    static IS_SET: LazyLock<bool> = LazyLock::new(|| is_one("NCCL_LAUNCH_ORDER_IMPLICIT"));
    *IS_SET
}

pub(crate) fn is_verbs_disabled() -> bool {
    is_one("NCCL_IB_DISABLE")
}

/// Returns `None` for no limit. That is the default under `rcx run`, where the head detects stalls.
pub(crate) fn stall_timeout() -> Result<Option<Duration>> {
    let given = parsed("RCX_STALL_TIMEOUT", "a time such as 30s or 10m, or off", parse_limit)?;
    let supervised = text(&[AGENT_VARIABLE]).is_some();
    Ok(given.unwrap_or((!supervised).then_some(DEFAULT_STALL_TIMEOUT)))
}

/// Returns the value that the first init read, since the service thread must not race with the
/// program's `setenv`.
pub(crate) fn connect_timeout() -> Result<Duration> {
    static LIMIT: LazyLock<Result<Duration>> = LazyLock::new(|| {
        let given =
            parsed("RCX_CONNECT_TIMEOUT", "a time such as 30s or 10m, or off", parse_limit)?;
        Ok(given.map_or(DEFAULT_CONNECT_TIMEOUT, |limit| limit.unwrap_or(Duration::MAX)))
    });
    LIMIT.clone()
}

/// Returns `NCCL_MAX_CTAS`. NCCL ignores a value below 1, and job scripts use 0 to mean unset.
pub fn max_ctas() -> Result<Option<u32>> {
    let given = parsed("NCCL_MAX_CTAS", "a number", |text| text.parse::<i32>().ok())?;
    Ok(given.filter(|&limit| limit > 0).map(i32::cast_unsigned))
}

/// Parses `A-B` or a single number.
pub fn range<T: FromStr + PartialOrd>(text: &str) -> Option<RangeInclusive<T>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|it| !it.is_empty())
}

fn parse_limit(text: &str) -> Option<Option<Duration>> {
    text.parse().ok().map(|Timeout(limit)| limit.filter(|it| !it.is_zero()))
}

/// Returns the number of proxy threads, if the user has set it.
pub(crate) fn proxy_threads() -> Result<Option<u32>> {
    let count = |text: &str| text.parse().ok().filter(|it| (1..=64).contains(it));
    parsed("RCX_PROXY_THREADS", "a number from 1 to 64", count)
}

/// Returns whether the program was built for NCCL or RCCL, and has this library in their place.
/// Under other launchers no variable says so, but only a program built for rcx links `librcx`.
pub fn stands_in_for_vendor() -> bool {
    static BY_LINKING: LazyLock<bool> = LazyLock::new(|| {
        let objects = linking::loaded_objects();
        let is_vendors =
            |name: &String| ["libnccl.so", "librccl.so"].iter().any(|it| name.starts_with(it));
        let is_rcx = |name: &String| name == "librcx.so";
        let needed =
            || objects.iter().filter(|it| !is_vendors(&it.soname)).flat_map(|it| &it.needed);
        objects.iter().any(|it| is_rcx(&it.soname))
            && (needed().any(is_vendors) || !needed().any(is_rcx))
    });
    text(&["RCX_RUNTIME"]).is_some_and(|it| it == "rcx") || *BY_LINKING
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn configuration_files_are_found_and_read_as_in_nccl() {
        let folder = tempfile::tempdir().unwrap();
        let file = |name: &str, contents: &[u8]| {
            fs::write(folder.path().join(name), contents).unwrap();
            folder.path().join(name)
        };
        let system = file("system", b"NCCL_A=system\nNCCL_B==eth0\r\n");
        let named = file("named", b"NCCL_A=named");
        file(
            ".nccl.conf",
            b"# caf\xe9\n#NCCL_B=no\nNCCL_A=home\nNCCL_A=no\nNCCL_B =no\nNCCL_B\nRCX_C=no",
        );
        let read = |conf_file: &Path| {
            let environment = |name: &str| match name {
                "HOME" => Some(folder.path().into()),
                _ => Some(conf_file.into()),
            };
            ConfigFiles::read_with_system_file(environment, &system)
        };
        for (conf_file, expected) in
            [(Path::new(""), "home"), (&named, "named"), (Path::new("/nowhere"), "system")]
        {
            let files = read(conf_file);
            assert_eq!(files.get("NCCL_A").unwrap(), expected);
            assert_eq!(files.get("NCCL_B").unwrap(), "=eth0");
            assert_eq!(files.get("RCX_C"), None);
        }
    }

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
