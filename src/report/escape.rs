//! Names come from files, and must not drive a terminal, a CI runner or a spreadsheet.

/// GitHub's, Azure's and TeamCity's runners obey these anywhere in a line.
const RUNNER_COMMANDS: [&str; 3] = ["##[", "##vso[", "##teamcity["];

/// Control characters, what reorders or breaks a line, and what XML forbids.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

fn replace_unsafe(text: &str, spell: impl Fn(char) -> String, hash: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) { safe += &spell(character) } else { safe.push(character) }
    }
    RUNNER_COMMANDS
        .iter()
        .fold(safe, |safe, command| safe.replace(command, &format!("#{hash}{}", &command[2..])))
}

/// One line, with all that is unsafe spelled out.
pub fn plain(text: &str) -> String {
    let line = replace_unsafe(text, |character| character.escape_default().collect(), "\\#");
    // GitHub's runner obeys a line that starts so, however it is indented.
    if line.trim_start().starts_with("::") { line.replacen("::", "\\::", 1) } else { line }
}

/// The same JSON, spelled so that it is safe to print.
pub fn json(json: &str) -> String {
    replace_unsafe(json, |character| format!("\\u{:04x}", u32::from(character)), "\\u0023")
}

/// A spreadsheet would run a name that starts like a formula, in a cell as the user's locale splits them.
pub fn cell(name: &str) -> String {
    let piece = |piece: &str| match piece.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']) {
        true => format!("'{piece}"),
        false => piece.into(),
    };
    plain(name).split(';').map(piece).collect::<Vec<_>>().join(";")
}

/// Joins lines, each made [plain].
pub fn lines_to_text(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| plain(line.trim_end()) + "\n").collect()
}
