//! Reads SSH's configuration files on a machine that has no `ssh` command to do it.

use std::fs;
use std::path::{Path, PathBuf};

use super::config::{Values, home};
use super::pattern;
use crate::spec::Host;

const DEFAULTS: [(&str, &str); 4] = [
    ("pubkeyauthentication", "yes"),
    ("stricthostkeychecking", "ask"),
    ("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2"),
    ("globalknownhostsfile", "/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2"),
];
const DEFAULT_KEYS: [&str; 3] = ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"];
const DEEPEST_INCLUDE: u32 = 16;

pub fn read(host: &Host, files: &[PathBuf]) -> Result<Values, String> {
    let mut values = Values::new();
    values.extend(host.user.clone().map(|user| ("user".into(), vec![user])));
    values.extend(host.port.map(|port| ("port".into(), vec![port.to_string()])));
    for file in files {
        let folder = file.parent().unwrap_or(file);
        Reader { name: &host.name, folder, values: &mut values }.read(file, 0)?;
    }
    for (key, value) in DEFAULTS {
        values.entry(key.into()).or_insert_with(|| vec![value.into()]);
    }
    values.entry("identityfile".into()).or_insert_with(|| DEFAULT_KEYS.map(String::from).into());
    if let Some(names) = values.get_mut("hostname") {
        names[0] = names[0].replace("%h", &host.name);
    }
    Ok(values)
}

struct Reader<'a> {
    name: &'a str,
    /// Where relative `Include` paths start.
    folder: &'a Path,
    values: &'a mut Values,
}

impl Reader<'_> {
    fn read(&mut self, file: &Path, depth: u32) -> Result<(), String> {
        let Ok(bytes) = fs::read(file) else { return Ok(()) };
        let mut applies = true;
        for (number, line) in (1..).zip(String::from_utf8_lossy(&bytes).lines()) {
            let refuse = |why: &str| Err(format!("{}:{number}: {why}", file.display()));
            let line = line.trim();
            let Some((key, rest)) = line.split_once([' ', '\t', '=']) else { continue };
            let key = key.to_ascii_lowercase();
            if key.starts_with('#') {
                continue;
            }
            let Some(words) = shlex::split(rest.trim_start_matches([' ', '\t', '='])) else {
                return refuse("a quote is not closed");
            };
            match &*key {
                "host" => applies = pattern::any_match(words.iter().map(|it| &**it), self.name),
                "match" if words == ["all"] => applies = true,
                "match" => return refuse("Match needs the ssh command. Install OpenSSH's client."),
                _ if !applies => {}
                "include" if depth == DEEPEST_INCLUDE => return refuse("Include nests too deeply"),
                "include" => {
                    for path in words.iter().flat_map(|it| self.included(it)).collect::<Vec<_>>() {
                        self.read(&path, depth + 1)?;
                    }
                }
                _ => self.values.entry(key).or_default().push(words.join(" ")),
            }
        }
        Ok(())
    }

    /// The files that a pattern names, in order.
    fn included(&self, pattern: &str) -> Vec<PathBuf> {
        let whole =
            pattern.strip_prefix("~/").map_or(self.folder.join(pattern), |it| home().join(it));
        let mut paths = vec![PathBuf::new()];
        for part in whole.iter().map(|part| part.to_string_lossy()) {
            if part.contains(['*', '?']) {
                let entries = paths.iter().flat_map(fs::read_dir).flatten().flatten();
                let fitting =
                    entries.filter(|it| pattern::matches(&part, &it.file_name().to_string_lossy()));
                paths = fitting.map(|entry| entry.path()).collect();
            } else {
                paths.iter_mut().for_each(|path| path.push(&*part));
            }
        }
        paths.sort();
        paths
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_value_that_applies_wins_across_includes() {
        let folder = tempfile::tempdir().unwrap();
        let config = folder.path().join("config");
        fs::write(&config, "Include *.conf\nHost *\n  Port 9\n  User = all\n").unwrap();
        let included = "Host gpu? !gpu2 # some\n HostName %h.lab\n PORT=2222\nHost gpu2\n Port 7\n";
        fs::write(folder.path().join("a.conf"), included).unwrap();

        let first = |name: &str, key: &str| {
            let mut host = Host::default();
            host.name = name.into();
            read(&host, std::slice::from_ref(&config)).unwrap()[key][0].clone()
        };
        assert_eq!(first("gpu1", "hostname"), "gpu1.lab");
        assert_eq!(["gpu1", "gpu2", "gpu10"].map(|it| first(it, "port")), ["2222", "7", "9"]);
        assert_eq!(first("gpu1", "user"), "all");
        assert_eq!(first("gpu1", "stricthostkeychecking"), "ask");
    }
}
