//! OpenSSH's wildcard patterns.

/// Whether `name` fits one of `patterns` and none of those that start with `!`.
pub fn any_match<'a>(patterns: impl IntoIterator<Item = &'a str>, name: &str) -> bool {
    let mut found = false;
    for pattern in patterns {
        match pattern.strip_prefix('!') {
            Some(negated) if matches(negated, name) => return false,
            Some(_) => {}
            None => found |= matches(pattern, name),
        }
    }
    found
}

/// `*` stands for any text and `?` for one character. Letter case does not count.
pub fn matches(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.as_bytes(), name.as_bytes());
    let (mut p, mut n) = (0, 0);
    // Where to resume if the last `*` has to cover one more character.
    let mut resume: Option<(usize, usize)> = None;
    while n < name.len() {
        (p, n) = match (pattern.get(p), resume) {
            (Some(b'*'), _) => *resume.insert((p + 1, n)),
            (Some(it), _) if *it == b'?' || it.eq_ignore_ascii_case(&name[n]) => (p + 1, n + 1),
            (_, Some((after_star, covered))) => *resume.insert((after_star, covered + 1)),
            (_, None) => return false,
        };
    }
    pattern[p..].iter().all(|&it| it == b'*')
}
