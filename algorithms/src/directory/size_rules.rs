//! Turns a directory into the ordered rules that the selector applies for one communicator.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::{AlgoSet, Entry};
use crate::{Choice, Collective, Error, FileAlgorithm, Generator, Memory, Preferences};

/// An algorithm, and the calls that a directory assigns to it.
#[derive(Clone, Debug)]
pub(crate) struct SizeRule {
    pub collective: Collective,
    pub bytes: RangeInclusive<u64>,
    pub choice: Choice,
    /// The directory's own file of that name, since another directory may have one too.
    pub file: Option<FileAlgorithm>,
}

impl AlgoSet {
    /// Parses and proves only the files that the communicator could use.
    pub(crate) fn usable_files(
        &self,
        ranks: u32,
        preferences: &Preferences,
    ) -> Result<Vec<FileAlgorithm>, Error> {
        let is_usable = |Entry { header, .. }: &&Entry| {
            let is_pivot = header.name.starts_with(Generator::Pivot.name());
            preferences.files_enabled()
                && header.ranks == ranks
                && header.collective.is_some()
                && preferences.most_channels.is_none_or(|most| header.channels <= most)
                && !(is_pivot && preferences.pivot == Some(false))
        };
        self.0.entries.iter().filter(is_usable).map(Entry::proven).collect()
    }

    /// Returns the index's rules, then a rule for each other file with the sizes that the file
    /// states.
    pub(crate) fn size_rules(
        &self,
        files: &[FileAlgorithm],
        ranks: u32,
        memory: Memory,
        preferences: &Preferences,
    ) -> Vec<SizeRule> {
        let rules = self.index().rules.iter().filter(|it| it.ranks == ranks && it.memory == memory);
        let indexed = rules.filter_map(|rule| {
            let file = match &rule.choice {
                Choice::File(name) => Some(files.iter().find(|it| it.name() == name)?.clone()),
                Choice::Generated(Generator::Pivot, _) if preferences.pivot == Some(false) => {
                    return None;
                }
                _ => None,
            };
            let (bytes, choice) = (rule.bytes.clone(), rule.choice.clone());
            Some(SizeRule { collective: rule.collective, bytes, choice, file })
        });
        let own = files.iter().filter_map(|file| {
            Some(SizeRule {
                collective: file.header().collective?,
                bytes: file.bytes(),
                choice: Choice::File(file.name().to_owned()),
                file: Some(file.clone()),
            })
        });
        if preferences.files_forced {
            return own.chain(indexed).collect();
        }
        // A rule for the other kind of memory counts too, since a file that was fastest there may
        // be slow here.
        let named: HashSet<&Choice> = self.index().rules.iter().map(|rule| &rule.choice).collect();
        indexed.chain(own.filter(|it| !named.contains(&it.choice))).collect()
    }
}
