//! Keeps secrets out of logs and reports.
//!
//! No list of names can tell a secret, so a command keeps in clear only what is plainly harmless.

use std::sync::LazyLock;

use regex::Regex;
use sha2::{Digest, Sha256};

const HIDDEN: &str = "***";
/// Shorter values would strike ordinary words out of a message.
const SHORTEST_SCRUBBED: usize = 4;

fn whole(pattern: &str) -> Option<Regex> {
    Regex::new(&format!("^(?:{pattern})$")).ok()
}

static FLAG: LazyLock<Option<Regex>> =
    LazyLock::new(|| whole(r"--?[A-Za-z]|-[a-z]{2}|--|--[A-Za-z][\w.-]{0,62}"));
/// What stands before the `=` of a flag, of a variable, or of an override such as `model.depth=4`.
static NAME: LazyLock<Option<Regex>> =
    LazyLock::new(|| whole(r"(?:--?|\+\+?)[A-Za-z][\w.-]{0,62}|[a-z][a-z0-9_.]{0,62}|[A-Z][A-Z0-9_]{0,62}"));
static HARMLESS: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let number = r"[-+]?(?:\d{1,7}|\d{0,7}\.\d{1,17})(?:[eE][-+]?\d{1,3})?";
    let file = r"(?:\./)?(?:[a-z0-9_-]{1,24}/){0,3}[a-z0-9_.-]{1,40}\.(?:py|sh|ya?ml|toml|json)";
    let words = "true|false|yes|no|on|off|none|null|auto|cpu|cuda(?::\\d+)?|mps|gloo|nccl|ddp|fsdp2?|eager|sdpa|\
        b?f(?:loat|p)?(?:8|16|32|64)|tf32|sgd|adamw?|adafactor|rmsprop|lion|muon|constant|linear|cosine|\
        train|eval|test|fit|mean|sum|relu|gelu|silu|tanh|env|sh|bash|python[\\d.]*|torchrun|torch\\.distributed\\.run|accelerate|launch|deepspeed|srun|mpirun";
    whole(&format!(r"{number}(?:[,x]{number})*|{file}|(?i:{words})|\*\*\*(?:[0-9a-f]{{4}})?|\{{\}}|"))
});

fn matches(pattern: &Option<Regex>, text: &str) -> bool {
    pattern.as_ref().is_some_and(|pattern| pattern.is_match(text))
}

/// Whether a value of this name is surely a secret. Tokens are renewed, so that it differs is no news either.
pub fn names_a_secret(name: &str) -> bool {
    let name = name.to_lowercase().replace(['-', '_', '.'], "");
    let ends = |end: &str, kinds: &str| kinds.split(' ').any(|kind| name.ends_with(&format!("{kind}{end}")));
    name.contains("secret")
        || name.contains("password")
        || ends("key", "api access private wandb")
        || (name.ends_with("token") && !ends("token", "pad eos bos unk mask sep cls max per"))
}

/// Under such a name even a number is not plainly harmless.
fn may_name_a_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    let parts = "pass pw pin key auth cred otp code sig cookie login session hook";
    name == "-p" || parts.split(' ').any(|part| name.contains(part))
}

/// The words with each value that is not plainly harmless replaced by `***` and 16 bits of its hash.
///
/// So few bits show that a value differs, and leave thousands of candidates in any list of passwords.
/// Masking twice changes nothing more.
pub fn mask(words: &[impl AsRef<str>]) -> Vec<String> {
    let mut flag = "";
    let mask_word = |word| {
        let name = std::mem::take(&mut flag);
        if matches(&FLAG, word) && !names_a_secret(name) {
            flag = word;
            return word.into();
        }
        mask_value(name, word)
    };
    words.iter().map(AsRef::as_ref).map(mask_word).collect()
}

/// The same for a script's command line, whose first word is the name of its file.
pub fn mask_command(words: &[impl AsRef<str>]) -> String {
    let Some((script, arguments)) = words.split_first() else { return String::new() };
    [vec![script.as_ref().to_owned()], mask(arguments)].concat().join(" ")
}

fn mask_value(name: &str, value: &str) -> String {
    if names_a_secret(name) {
        return HIDDEN.into();
    }
    // Base64 ends in `=`, and what stands before that is no name.
    let is_setting = |(inner, rest): &(&str, &str)| {
        matches(&NAME, inner)
            && !rest.trim_matches('=').is_empty()
            && (inner.starts_with("--") || !may_name_a_secret(name))
    };
    match value.split_once('=').filter(is_setting) {
        Some((inner, rest)) => format!("{inner}={}", mask_value(inner, rest)),
        None if matches(&HARMLESS, value) && (value.starts_with(HIDDEN) || !may_name_a_secret(name)) => {
            value.into()
        }
        None => {
            let hash = Sha256::digest(value);
            format!("{HIDDEN}{:02x}{:02x}", hash[0], hash[1])
        }
    }
}

/// Strikes out of a message what [`mask`] hides of these words, since an exception may quote an argument.
pub fn scrub(message: &str, words: &[impl AsRef<str>]) -> String {
    let mut hidden = Vec::new();
    for (word, masked) in words.iter().map(AsRef::as_ref).zip(mask(words)) {
        if let Some(value) = masked.find(HIDDEN).and_then(|start| word.get(start..)) {
            hidden.extend([value.into(), value.replace('\\', r"\\")]);
            hidden.extend(value.split(|letter: char| !letter.is_alphanumeric()).map(String::from));
        }
    }
    hidden.retain(|value| value.len() >= SHORTEST_SCRUBBED);
    hidden.iter().fold(message.into(), |message, value| message.replace(value, HIDDEN))
}

/// The words of a command, unless one may be a secret. The name of a file that exists is none.
pub fn harmless(command: &[std::ffi::OsString]) -> Option<Vec<String>> {
    let words: Vec<String> =
        command.iter().map(|word| word.to_str().map(String::from)).collect::<Option<_>>()?;
    let is_harmless =
        |(word, masked): (&String, String)| *word == masked || std::path::Path::new(word).exists();
    words.iter().zip(mask(&words)).all(is_harmless).then_some(words)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_command_that_may_hold_a_secret_is_not_harmless() {
        let is_harmless =
            |line: &str| super::harmless(&line.split(' ').map(Into::into).collect::<Vec<_>>()).is_some();
        assert!(
            !["python a.py --token 1", "env HF=a python a.py", "a.py --url x"].into_iter().any(is_harmless)
        );
        assert!(["/bin/sh a.sh --max-token 9", "python a.py --lr 0.1"].into_iter().all(is_harmless));
    }

    use super::*;

    fn words(line: &str) -> Vec<String> {
        shlex::split(line).unwrap()
    }

    #[test]
    fn no_way_to_pass_a_secret_leaves_it_in_clear() {
        for way in [
            "--db postgres://me:hunter2@host/db",
            "--data 'https://host/a.json?X-Signature=hunter2&a=b.json'",
            "--passwd hunter2",
            "--vendor_key=hunter2",
            r#"--config '{"key": "hunter2"}'"#,
            "--header 'Authorization: Bearer hunter2'",
            "--set=hub.token=hunter2",
            "--set hub.x=hunter2",
            "hunter2",
            "hunter2==",
            "-phunter2",
            "-u me:hunter2",
            "--token --hunter2",
            "--passwd hunter2=x",
            "--passwd hunter2.json",
            "HF=hunter2",
            "--pin 2222",
            "-p 2222",
            "--odbc 'Server=h;Pwd=hunter2;Uid=me'",
            "--login hunter2=x",
            "--notify T0/B0/hunter2.json",
            "--id 222222222222",
        ] {
            let masked = mask(&words(way));
            assert!(!["hunter2", "2222"].iter().any(|secret| masked.concat().contains(secret)), "{masked:?}");
            assert_eq!(mask(&masked), masked);
            assert!(!scrub(&format!("cannot use {way}"), &words(way)).contains("hunter2"), "{way}");
        }
        assert_eq!(scrub(r"OSError('a\\b-c')", &["--password", r"a\b-c"]), "OSError('***')");
        assert_eq!(scrub("wrong password hunter2", &["db://me:hunter2@host"]), "wrong password ***");
    }

    #[test]
    fn harmless_words_stay_and_hidden_ones_still_differ() {
        let harmless =
            words("python conf/a.yaml --lr 3e-4 --betas=0.9,0.95 -n 8 --amp --optimizer AdamW model.depth=4");
        assert_eq!(mask(&harmless), harmless);
        assert_ne!(mask(&["--data", "/a"]), mask(&["--data", "/b"]));
        assert_eq!(
            mask_command(&["a b.py", "--hub-token", "a", "--api-key=b"]),
            "a b.py --hub-token *** --api-key=***"
        );
    }
}
