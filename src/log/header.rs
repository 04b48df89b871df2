//! The first line of a log: what ran, and where.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Lacks;

/// Named values, in the order in which they were given.
pub type Settings = serde_json::Map<String, Value>;

/// A struct's fields as settings.
pub fn to_settings(fields: &impl Serialize) -> Result<Settings> {
    Ok(serde_json::from_value(serde_json::to_value(fields)?)?)
}

/// This machine's name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Everything about a run that is known before its first step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The program and version that wrote the log.
    pub producer: String,
    /// `train` or `record`.
    pub source: String,
    /// The machine's name. It identifies a log and is never compared.
    pub host: Option<String>,
    /// What the ranks of one distributed run share, and no other run has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// A hash of the command under `record`, by which a job that is queued again knows its log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// This process's place among `world_size` processes.
    pub rank: u32,
    /// How many processes took part.
    pub world_size: u32,
    /// Which part of the parameters it holds, if not all. Ranks with the same shard are replicas.
    pub shard: Option<String>,
    /// How the run is sharded. Two runs with the same number of ranks and the same layout compare rank by rank.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<String>,
    /// Its stages of a pipeline. A name on another stage may be another layer's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// The groups of the first step's optimizers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parameter_groups: Vec<ParameterGroup>,
    /// Whether a second run in this environment should give the same bits.
    pub repeatable: bool,
    /// Whether the model has ReLUs, maxima or routers, whose decisions rounding can flip.
    #[serde(rename = "has_kinks")]
    pub has_discrete_choices: bool,
    /// Whether some of those decisions are a router's, whose flips change the forward pass.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_routers: bool,
    /// Whether the model has a recurrent layer, which can amplify rounding errors anew at each position.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub recurrent: bool,
    /// Whether `torch.compile` hides parts of its forward pass.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub compiled: bool,
    /// Whether its steps hold the noise that twins have shown.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub calibrated: bool,
    /// What was asked for.
    pub config: Settings,
    /// What was found: versions, hardware, and flags as read back.
    pub environment: Settings,
    #[serde(default, skip_serializing_if = "super::Code::is_unknown")]
    pub code: super::Code,
    /// Faults injected on purpose, for `show`. No comparison reads them.
    pub injected: Vec<String>,
    /// The reader knows it by the log's format.
    #[serde(skip)]
    pub lacks: Lacks,
}

/// The parameters that the hyperparameters named like `optimizer2.lr[1]` govern.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParameterGroup {
    /// Such a name, with `*` for the hyperparameter.
    pub settings: String,
    pub parameters: Vec<String>,
}

impl Header {
    /// Whether each rank of this run has the tensors of the same rank of the other.
    pub fn has_layout_of(&self, reference: &Self) -> bool {
        self.world_size == reference.world_size
            && (self.world_size == 1 || reference.lacks.todays_recorder || self.layout == reference.layout)
    }

    /// Whether the two are compared rank by rank. Tokens may be dealt out otherwise within one layout.
    pub fn goes_rank_by_rank(&self, reference: &Self) -> bool {
        self.has_layout_of(reference)
            && (self.world_size == 1 || !(self.is_by_token() && reference.is_by_token()))
    }

    pub fn is_by_token(&self) -> bool {
        self.config.get("by_token").is_some_and(|flag| flag == true)
    }

    /// Whether its steps are mere calls of a model, which another run may cut its tokens into otherwise.
    pub fn is_inference_by_token(&self) -> bool {
        self.is_by_token() && self.config.get("step_on").is_some_and(|end| end == "forward")
    }

    /// Which steps the log has, and how much of each.
    pub fn sampling(&self) -> super::Sampling {
        self.config.get("sampling").and_then(|own| Deserialize::deserialize(own).ok()).unwrap_or_default()
    }

    pub fn widening(&self) -> super::Widening {
        Deserialize::deserialize(&self.config).unwrap_or_default()
    }

    /// The settings of the run, if the command `source` made it.
    pub fn config_of<Config: DeserializeOwned>(&self, source: &str) -> Result<Config> {
        ensure!(
            self.source == source,
            "the reference was made by samerun {0}, so check it with samerun {0} --compare-log",
            self.source
        );
        serde_json::from_value(Value::Object(self.config.clone())).with_context(|| {
            format!(
                "the reference, by {}, has settings that this samerun does not know; upgrade samerun",
                self.producer
            )
        })
    }

    /// A header for a single process on this machine.
    pub fn new(source: &str, config: Settings, environment: Settings) -> Self {
        Self {
            producer: concat!("samerun ", env!("CARGO_PKG_VERSION")).into(),
            source: source.into(),
            host: Some(host_name()),
            run: None,
            job: None,
            rank: 0,
            world_size: 1,
            shard: None,
            layout: None,
            stage: None,
            parameter_groups: Vec::new(),
            repeatable: true,
            has_discrete_choices: false,
            has_routers: false,
            recurrent: false,
            compiled: false,
            calibrated: false,
            config,
            environment,
            code: super::Code::default(),
            injected: Vec::new(),
            lacks: Lacks::default(),
        }
    }
}
