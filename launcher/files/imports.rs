//! Reads the import statements of Python source, of any version and whether or not it is valid.

/// The dotted names that `source` may import. `from .a import b` gives `.a` and `.a.b`, since `b` may
/// be a module. A literal name that is passed to `import_module` or `__import__` counts too.
pub fn names(source: &str) -> Vec<String> {
    let (tokens, mut names) = (tokens(source), Vec::new());
    for statement in tokens.split(|it| matches!(*it, "\n" | ";" | ":")) {
        for call in statement.windows(3) {
            if call[1] == "(" && (call[0].ends_with("import_module") || call[0] == "__import__") {
                let literal = call[2].strip_prefix(['"', '\'']);
                names.extend(literal.map(|it| it.trim_matches(['"', '\'']).to_owned()));
            }
        }
        let Some(at) = statement.iter().position(|it| *it == "import") else { continue };
        let items = statement[at + 1..].split(|it| *it == ",");
        let items = items.filter_map(|it| it.iter().find(|it| !matches!(**it, "(" | ")" | "*")));
        if let ["from", parts @ ..] = &statement[..at] {
            let module = parts.concat();
            let dot = if module.ends_with('.') { "" } else { "." };
            names.extend(items.map(|it| format!("{module}{dot}{it}")));
            names.push(module);
        } else {
            names.extend(items.map(|it| (*it).to_owned()));
        }
    }
    names
}

/// Dotted words, strings and single characters. Only the newlines that end a statement are kept.
fn tokens(source: &str) -> Vec<&str> {
    let is_word = |it: char| it.is_alphanumeric() || it == '_' || it == '.';
    let (mut rest, mut tokens, mut depth) =
        (source.trim_start_matches('\u{feff}'), Vec::new(), 0_usize);
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '#' => rest.find('\n').unwrap_or(rest.len()),
            '\\' => rest.find('\n').map_or(rest.len(), |it| it + 1),
            '"' | '\'' => string_length(rest.as_bytes()),
            _ if is_word(first) => rest.find(|it| !is_word(it)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let token;
        (token, rest) = rest.split_at(length);
        match first {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.saturating_sub(1),
            '\n' if depth == 0 => {}
            _ if first.is_whitespace() || first == '#' || first == '\\' => continue,
            _ => {}
        }
        tokens.push(token);
    }
    tokens
}

/// The length of the string literal at the start of `text`.
fn string_length(text: &[u8]) -> usize {
    let quote = &text[..if text.starts_with(&[text[0]; 3]) { 3 } else { 1 }];
    let mut at = quote.len();
    while at < text.len() {
        match text[at] {
            _ if text[at..].starts_with(quote) => return at + quote.len(),
            b'\n' if quote.len() == 1 => return at,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
    text.len()
}

#[cfg(test)]
mod tests {
    #[test]
    fn statements_count_and_comments_and_strings_do_not() {
        let source = "\u{feff}from a import *\r\nimport b.c as x, \\\r\n d; import é\n\
            \"\"\"it's\nimport no\n\"\"\"\n# import no\ns = \"\\\" import no\"\n\
            try: from . import (e as y,  # no\n f,)\nexcept: importlib.import_module('g.h')\n\
            import_module(name)\n'\\";
        assert_eq!(super::names(source).join(" "), "a b.c d é .e .f . g.h");
    }
}
