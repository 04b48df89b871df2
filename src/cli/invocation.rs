//! A command line of samerun as its parts, from which the next one is built.

use std::ffi::{OsStr, OsString};

use clap::parser::ValueSource;
use clap::{ArgMatches, Command};

#[derive(Clone, Default)]
pub struct Invocation {
    pub subcommand: String,
    files: Vec<OsString>,
    /// Each flag without its dashes, and its value unless it is a switch.
    flags: Vec<(String, Option<OsString>)>,
    /// The command after `--`.
    pub script: Vec<OsString>,
}

impl Invocation {
    pub fn new(subcommand: &str) -> Self {
        Self { subcommand: subcommand.into(), ..Self::default() }
    }

    /// What the user has typed, as `program` has understood it.
    pub fn typed(program: &Command, matches: &ArgMatches) -> Self {
        let Some((name, matches)) = matches.subcommand() else { return Self::default() };
        let mut typed = Self::new(name);
        let own = program.find_subcommand(name).into_iter().flat_map(Command::get_arguments);
        for argument in own
            .filter(|own| !own.is_global_set())
            .chain(program.get_arguments().filter(|own| own.is_global_set()))
        {
            let id = argument.get_id().as_str();
            if !matches.ids().any(|given| given == id)
                || matches.value_source(id) != Some(ValueSource::CommandLine)
            {
                continue;
            }
            let values = matches.get_raw(id).into_iter().flatten().map(OsString::from);
            match argument.get_long() {
                Some(flag) if argument.get_action().takes_values() => {
                    typed.flags.extend(values.map(|value| (flag.into(), Some(value))))
                }
                Some(flag) => typed.flags.push((flag.into(), None)),
                None if argument.is_last_set() => typed.script.extend(values),
                None => typed.files.extend(values),
            }
        }
        typed
    }

    /// Without their dashes.
    pub fn flag_names(&self) -> impl Iterator<Item = &str> {
        self.flags.iter().map(|(flag, _)| flag.as_str())
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flag_names().any(|own| own == flag)
    }

    pub fn with_file(mut self, file: impl AsRef<OsStr>) -> Self {
        self.files.push(file.as_ref().into());
        self
    }

    /// Replaces any earlier value of the flag.
    pub fn with(self, flag: &str, value: impl AsRef<OsStr>) -> Self {
        self.replacing(flag, Some(value.as_ref().into()))
    }

    pub fn with_switch(self, flag: &str) -> Self {
        self.replacing(flag, None)
    }

    fn replacing(mut self, flag: &str, value: Option<OsString>) -> Self {
        self.flags.retain(|(own, _)| own != flag);
        self.flags.push((flag.into(), value));
        self
    }

    /// Adds those of these flags that `other` has.
    pub fn with_flags_of(mut self, other: &Self, flags: &[&str]) -> Self {
        self.flags.extend(other.flags.iter().filter(|(flag, _)| flags.contains(&flag.as_str())).cloned());
        self
    }

    /// Quoted for a shell.
    pub fn to_line(&self) -> String {
        let mut words = vec!["samerun".into(), self.subcommand.clone()];
        let is_like_a_flag = |word: &OsStr| word.as_encoded_bytes().starts_with(b"-");
        for file in &self.files {
            words.push(quoted(&if is_like_a_flag(file) {
                std::path::Path::new(".").join(file).into()
            } else {
                file.clone()
            }));
        }
        words.extend(self.flags.iter().map(|(flag, value)| match value {
            // The value of `--widen` may be left out, so it must be attached.
            Some(value) if is_like_a_flag(value) || flag == "widen" => format!("--{flag}={}", quoted(value)),
            Some(value) => format!("--{flag} {}", quoted(value)),
            None => format!("--{flag}"),
        }));
        words.extend((!self.script.is_empty()).then(|| "--".into()));
        words.extend(self.script.iter().map(|word| quoted(word)));
        words.join(" ")
    }
}

pub fn quoted(word: &OsStr) -> String {
    let text = word.to_string_lossy();
    shlex::try_quote(&text).map_or_else(|_| text.to_string(), String::from)
}
