//! Sorts tensors into groups by their names.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::LazyLock;

use anyhow::{Context, Error, Result, ensure};

use crate::log::Role;
use crate::pattern::Pattern;

/// A user's own rule: `GROUP=PATTERN`.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct GroupRule {
    group: String,
    pattern: Pattern,
}

impl FromStr for GroupRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (group, pattern) =
            text.split_once('=').context("write it as GROUP=PATTERN, such as 'adapter=*.lora_*'")?;
        ensure!(!group.is_empty() && group != "all", "a group needs a name other than 'all'");
        Ok(Self { group: group.into(), pattern: pattern.parse()? })
    }
}

impl TryFrom<String> for GroupRule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<GroupRule> for String {
    fn from(rule: GroupRule) -> Self {
        format!("{}={}", rule.group, rule.pattern)
    }
}

/// The first that matches wins. Each is looked for between dots, digits and underscores.
const BUILT_IN: [(&str, &str); 10] = [
    ("norm", r"ln|bn|gn|\w*norm|downsample\.1"),
    ("embed", r"wte|wpe|emb|\w*embed\w*"),
    ("attn_qkv", r"c_attn|[qkv]_proj|[qkv]_lin|w[qkv]|w?qkv|query|key|value|in_proj"),
    ("attn_out", r"(attn|attention)\.(c_proj|proj|output|dense)|o_proj|out_proj|out_lin|wo"),
    (
        "mlp_in",
        r"c_fc|gate_proj|up_proj|gate_up_proj|intermediate|w1|w3|(mlp|ffn)\.(fc1|lin1|0|act)|linear1|h_to_4h|wi",
    ),
    ("mlp_out", r"(mlp|ffn)\.(c_proj|fc2|lin2|3)|down_proj|output\.dense|w2|linear2|4h_to_h"),
    ("router", r"router|(moe|mlp)\.gate"),
    ("rnn", r"lstm|gru|rnn"),
    ("conv", r"conv|downsample\.0"),
    ("head", r"heads?|classifier|pooler|score|cls|^fc"),
];

static BUILT_IN_PATTERNS: LazyLock<regex::RegexSet> = LazyLock::new(|| {
    let patterns = BUILT_IN.map(|(_, words)| format!(r"(?i-u)(^|[._])({words})($|[._#\[0-9])"));
    regex::RegexSet::new(patterns).unwrap_or_default()
});

pub struct Groups {
    rules: Vec<GroupRule>,
    suggested: HashMap<String, String>,
    known: HashMap<String, String>,
}

impl Groups {
    pub fn new(rules: Vec<GroupRule>) -> Self {
        Self { rules, suggested: HashMap::new(), known: HashMap::new() }
    }

    pub fn suggest(&mut self, path: &str, group: &str) {
        self.suggested.insert(path.into(), group.into());
    }

    pub fn of(&mut self, name: &str, role: &Role) -> &str {
        if matches!(role, Role::Input | Role::Generator | Role::Loss) {
            return "other";
        }
        if !self.known.contains_key(name) {
            self.known.insert(name.into(), self.infer(name).into());
        }
        &self.known[name]
    }

    fn infer(&self, name: &str) -> &str {
        let own = self.rules.iter().find(|rule| rule.pattern.matches(name)).map(|rule| rule.group.as_str());
        let built_in = || BUILT_IN_PATTERNS.matches(name).iter().next().map(|index| BUILT_IN[index].0);
        let ends = name.rmatch_indices(['.', '#', '[']).map(|(end, _)| end);
        let suggested = [name.len()].into_iter().chain(ends).find_map(|end| self.suggested.get(&name[..end]));
        own.or(suggested.map(String::as_str)).or_else(built_in).unwrap_or("other")
    }
}
