//! What a log keeps to explain a difference. None of it is a difference by itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Settings, Step};

/// The circumstances of one step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Context {
    /// A checksum of each global generator's state at the end of the step.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub generators: BTreeMap<String, u32>,
    /// How often each scheduler of the learning rate has been stepped, in rising order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub schedule: Vec<i64>,
    /// The entries of the header's environment that have changed since.
    #[serde(skip_serializing_if = "Settings::is_empty")]
    pub flags: Settings,
    /// What a process began with, on the first step of a resume, and on a step 0 whose optimizer had state.
    #[serde(skip)]
    pub restored: Option<Arc<Step>>,
}

impl Context {
    /// Whether a log has nothing to write of it, beside what was restored.
    pub(super) fn is_blank(&self) -> bool {
        self.generators.is_empty() && self.schedule.is_empty() && self.flags.is_empty()
    }
}

/// The code that a script ran, beyond its own file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Code {
    /// The version of each distribution that it imported.
    pub packages: BTreeMap<String, String>,
    /// A hash of each module that it imported from elsewhere than an installed distribution.
    pub files: BTreeMap<String, String>,
    pub git_commit: Option<String>,
    /// The class of each module whose name is a mere number.
    pub classes: BTreeMap<String, String>,
    /// The kinds of module in the trained models.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub modules: Vec<ModuleKind>,
    /// The words of the command under `record`, unless they may hold a secret.
    pub command: Option<Vec<String>>,
}

/// Modules of one class with the same settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModuleKind {
    pub class: String,
    /// The file's name and the line at which its `forward` begins.
    pub forward: Option<String>,
    /// Its plain numbers and switches, and those of a model's `config`.
    pub settings: Settings,
    pub paths: Vec<String>,
}

impl Code {
    /// The module that has this output, weight or gradient, and then each that holds it, with their paths.
    pub fn modules_around<'a>(&'a self, tensor: &'a str) -> impl Iterator<Item = (&'a str, &'a ModuleKind)> {
        let path = tensor.split(['#', '[']).next().unwrap_or(tensor);
        let holder = |path: &&'a str| {
            (!path.is_empty()).then(|| path.rsplit_once('.').map_or("", |(holder, _)| holder))
        };
        std::iter::successors(Some(path), holder).filter_map(|path| Some((path, self.module(path)?)))
    }

    /// The class and the line of the `forward` that gives this output. If that is a library's layer, as another
    /// file suggests, its input may be at fault, so the nearest caller follows.
    pub fn sources_of(&self, output: &str) -> Vec<(String, String)> {
        let mut around = self
            .modules_around(output)
            .filter_map(|(_, kind)| Some((kind.class.clone(), kind.forward.clone()?)));
        let Some(own) = around.next() else { return Vec::new() };
        let file = |(_, line): &(String, String)| line.split(':').next().map(String::from);
        let is_container = |(class, _): &(String, String)| {
            ["Sequential", "ModuleList", "ModuleDict"].contains(&class.as_str())
        };
        let caller = around.find(|holder| !is_container(holder)).filter(|caller| file(caller) != file(&own));
        [own].into_iter().chain(caller).collect()
    }

    pub fn module(&self, path: &str) -> Option<&ModuleKind> {
        self.modules.iter().find(|kind| kind.paths.iter().any(|own| own == path))
    }

    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    /// The class of the module that has this output, or the gradient of that.
    pub fn class_of(&self, tensor: &str) -> Option<String> {
        let output = tensor.strip_suffix(".grad").unwrap_or(tensor);
        self.classes.get(output.split(['#', '[']).next()?).cloned()
    }
}
