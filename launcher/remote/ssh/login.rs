//! Authenticates a libssh2 session: with ssh-agent's keys, then with key files.

use std::collections::HashMap;
use std::env;
use std::path::PathBuf;

use ssh2::{ErrorCode, Session};

use super::SshError;
use super::config::Config;
use super::key::{KeyFile, PublicKey};

/// libssh2's codes for a key that the server does not want, and for a file that it cannot read.
const REFUSED: ErrorCode = ErrorCode::Session(-18);
const UNREADABLE: [ErrorCode; 2] = [ErrorCode::Session(-16), ErrorCode::Session(-48)];
const PASSPHRASE_TRIES: usize = 3;

/// The passphrases that the user has typed for each key file. An empty one skips the file.
pub type Passphrases = HashMap<PathBuf, Vec<String>>;

pub struct Refusal {
    /// The keys that were offered.
    tried: Vec<String>,
    /// A key file whose passphrase is still to be asked for.
    pub locked: Option<PathBuf>,
    /// Whether the `ssh` command has a key or a method that libssh2 lacks and that needs no prompt.
    pub ssh_may_succeed: bool,
    pub takes_passwords: bool,
}

pub fn log_in(session: &Session, config: &Config, typed: &Passphrases) -> Result<(), SshError> {
    let user = config.user();
    let paths = config.all("identityfile").iter().map(|it| config.path(it));
    let files: Vec<KeyFile> = paths.filter_map(KeyFile::read).collect();
    let mut refusal =
        Refusal { tried: Vec::new(), locked: None, ssh_may_succeed: false, takes_passwords: false };

    let offered = offer_agent_keys(session, config, &files, &mut refusal);
    for file in files.iter().filter(|file| file.is_private) {
        if session.authenticated() {
            break;
        }
        if file.certificate.is_some()
            || !file.public.as_ref().is_some_and(|it| offered.contains(it))
        {
            offer_file(session, &user, file, typed, &mut refusal);
        }
    }
    // This also tries the method "none", which some servers accept.
    let methods =
        if session.authenticated() { "" } else { session.auth_methods(&user).unwrap_or("") };
    if session.authenticated() {
        return Ok(());
    }
    let usable = |method: &str, key: &str| methods.contains(method) && config.is_on(key);
    refusal.ssh_may_succeed |=
        usable("gssapi", "gssapiauthentication") || usable("hostbased", "hostbasedauthentication");
    refusal.takes_passwords = usable("password", "passwordauthentication")
        || usable("keyboard-interactive", "kbdinteractiveauthentication");
    Err(SshError::Refused(refusal))
}

/// Returns the keys that it offered.
fn offer_agent_keys(
    session: &Session,
    config: &Config,
    files: &[KeyFile],
    refusal: &mut Refusal,
) -> Vec<PublicKey> {
    let socket = match config.get("identityagent").unwrap_or("SSH_AUTH_SOCK") {
        "none" => None,
        "SSH_AUTH_SOCK" => env::var_os("SSH_AUTH_SOCK").map(PathBuf::from),
        path => match path.strip_prefix('$').filter(|name| !name.starts_with('{')) {
            Some(variable) => env::var_os(variable).map(PathBuf::from),
            None => Some(config.path(path)),
        },
    };
    let open = || {
        let mut agent = session.agent().ok()?;
        agent.set_identity_path(&socket?).ok()?;
        agent.connect().and_then(|()| agent.list_identities()).ok()?;
        Some((agent.identities().ok()?, agent))
    };
    let Some((mut identities, agent)) = open() else { return Vec::new() };

    let certificates = files.iter().filter_map(|it| PublicKey::from_file(it.certificate.as_ref()?));
    let named: Vec<PublicKey> =
        files.iter().filter_map(|it| it.public.clone()).chain(certificates).collect();
    let is_named = |identity: &ssh2::PublicKey| named.iter().any(|key| key.0 == identity.blob());
    identities.retain(|identity| is_named(identity) || !config.is_on("identitiesonly"));
    // Servers allow only a few tries, so the keys that the configuration names go first.
    identities.sort_by_key(|identity| !is_named(identity));

    let mut offered: Vec<PublicKey> = Vec::new();
    for identity in identities {
        let Err(error) = agent.userauth(&config.user(), &identity) else { break };
        let key = PublicKey(identity.blob().into());
        refusal.ssh_may_succeed |= error.code() != REFUSED || key.kind().ends_with("@openssh.com");
        refusal.tried.push(format!("ssh-agent's {}", identity.comment()));
        offered.push(key);
    }
    offered
}

fn offer_file(
    session: &Session,
    user: &str,
    file: &KeyFile,
    typed: &Passphrases,
    refusal: &mut Refusal,
) {
    let answers = typed.get(&file.path).map_or(&[][..], Vec::as_slice);
    let passphrase = answers.last().map(String::as_str);
    let mut locked = file.is_encrypted && passphrase.is_none();
    if passphrase == Some("") {
        return;
    }
    if !locked {
        let certificate = file.certificate.as_deref();
        for public in certificate.map(Some).into_iter().chain([None]) {
            let Err(error) = session.userauth_pubkey_file(user, public, &file.path, passphrase)
            else {
                return;
            };
            locked = file.is_encrypted && UNREADABLE.contains(&error.code());
            refusal.ssh_may_succeed |= error.code() != REFUSED && !locked || certificate.is_some();
        }
    }
    if !locked {
        refusal.tried.push(file.path.display().to_string());
    } else if answers.len() < PASSPHRASE_TRIES {
        refusal.locked.get_or_insert(file.path.clone());
    }
}

impl Refusal {
    pub fn explain(&self, config: &Config) -> String {
        let user = config.user();
        let remedy = match &self.locked {
            Some(file) => format!(
                "{} needs its passphrase: add it to ssh-agent with ssh-add.",
                file.display()
            ),
            None => format!(
                "Add your public key to ~/.ssh/authorized_keys of {user} there, as ssh-copy-id does."
            ),
        };
        if self.tried.is_empty() {
            format!("there is no SSH key to log in with as {user}.\n{remedy}")
        } else {
            format!("it refused every key for {user}: {}.\n{remedy}", self.tried.join(", "))
        }
    }
}
