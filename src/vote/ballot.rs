//! One log's part in a vote: who ran it, in which setup, and a hash of all that is compared.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use crate::compare::{CompareError, Comparison, Options, compare_logs, compare_scalars, is_inert_config};
use crate::log::import::{Format, Kind, Scalars};
use crate::log::{Layout, Log, Reader, Settings, ranks};

/// Who cast a ballot.
#[derive(Clone, Debug, Serialize)]
pub struct Voter {
    /// Host, device and log in one.
    pub name: String,
    pub host: Option<String>,
    pub device: Option<String>,
    pub log: String,
}

impl Voter {
    pub fn new(path: &Path, host: Option<String>, device: Option<String>) -> Self {
        let log = path.display().to_string();
        let machine: Vec<_> = host.iter().chain(&device).map(String::as_str).collect();
        let name = if machine.is_empty() { log.clone() } else { format!("{} ({log})", machine.join(" ")) };
        Self { name, host, device, log }
    }
}

pub struct Ballot {
    pub voter: Voter,
    /// All that must be equal for two runs to owe each other the same bits.
    pub setup: Settings,
    pub hash: u64,
    pub content: Content,
}

/// No file stays open: our own logs are opened again for a comparison.
pub enum Content {
    Own(PathBuf),
    Foreign(Rc<Scalars>),
}

impl Content {
    pub fn is_console(&self) -> bool {
        matches!(self, Self::Foreign(log) if log.format == Format::Console)
    }

    /// How many values it holds, and how many digits. Of our own logs, a calibrated one holds more.
    pub fn detail(&self) -> (usize, i32) {
        let log = match self {
            Self::Own(path) => {
                return (Reader::open(path).is_ok_and(|log| log.header().calibrated).into(), 0);
            }
            Self::Foreign(log) => log,
        };
        let compared = log.series.iter().filter(|series| series.kind != Kind::Cost);
        compared.fold((0, 0), |(values, digits), series| {
            (values + series.by_step().count(), digits + series.precision.digits)
        })
    }

    pub fn compare(&self, run: &Self, options: &Options) -> Comparison {
        let compare = || match (self, run) {
            (Self::Own(reference), Self::Own(run)) => {
                Ok(compare_logs(Reader::open(reference)?, Reader::open(run)?, options.clone()))
            }
            (Self::Foreign(reference), Self::Foreign(run)) => compare_scalars(reference, run, options),
            _ => Err(CompareError::DifferentTools.into()),
        };
        compare().unwrap_or_else(Comparison::failed)
    }
}

pub fn cast(path: &Path, options: &Options) -> Result<Vec<Ballot>> {
    Ok(match Log::open(path, &options.hints)? {
        Log::Own(log) => {
            ranks::require_own_set(path, &log)?;
            vec![of_own(path, *log, options)]
        }
        Log::Foreign(nodes) => nodes.into_iter().map(|node| of_foreign(path, node)).collect(),
    })
}

fn of_own(path: &Path, mut log: Reader, options: &Options) -> Ballot {
    log.skip_metrics();
    let header = log.header();
    let device = [&header.config, &header.environment]
        .into_iter()
        .find_map(|settings| settings.get("device")?.as_str());
    let voter = Voter::new(path, header.host.clone(), device.map(String::from));
    let config = &header.config;
    let config = config.iter().filter(|(name, _)| !is_inert_config(name));
    let mut setup: Settings =
        config.chain(&header.environment).map(|(name, value)| (name.clone(), value.clone())).collect();
    setup.insert("source".into(), header.source.as_str().into());
    setup.insert("rank".into(), format!("{} of {}", header.rank, header.world_size).into());

    let mut hasher = DefaultHasher::new();
    // Holding a layout keeps its address from being used again.
    let mut layouts = HashMap::<*const Layout, (Arc<Layout>, u64)>::new();
    while let Some(step) = log.next_step().transpose() {
        let Ok(step) = step else {
            "it broke off".hash(&mut hasher);
            break;
        };
        if layouts.len() > 16 {
            layouts.clear();
        }
        let (_, layout) = layouts
            .entry(Arc::as_ptr(&step.layout))
            .or_insert_with(|| (step.layout.clone(), hash_layout(&step.layout)));
        (step.number, *layout, &step.shapes, &step.tags, &step.settings, step.digest()).hash(&mut hasher);
        step.microbatches.iter().for_each(|microbatch| microbatch.samples.hash(&mut hasher));
        if options.steps.last.is_some_and(|last| step.number >= last) {
            break;
        }
    }
    Ballot { voter, setup, hash: hasher.finish(), content: Content::Own(path.into()) }
}

fn hash_layout(layout: &Layout) -> u64 {
    let mut hasher = DefaultHasher::new();
    layout.slots.iter().for_each(|slot| (slot.identity(), slot.dtype.to_string()).hash(&mut hasher));
    layout.settings.hash(&mut hasher);
    hasher.finish()
}

fn of_foreign(path: &Path, node: Scalars) -> Ballot {
    let mut hasher = DefaultHasher::new();
    for series in node.series.iter().filter(|series| series.kind != Kind::Cost) {
        series.name.hash(&mut hasher);
        series
            .points
            .iter()
            .for_each(|point| (point.step, point.value.to_bits(), point.excess).hash(&mut hasher));
    }
    node.failure.as_ref().map(ToString::to_string).hash(&mut hasher);
    let mut setup = node.config.clone();
    // A text is often the path of this one run, which would keep it from any vote.
    setup.retain(|_, value| !(node.format.has_free_settings() && value.is_string()));
    setup.insert("source".into(), serde_json::to_value(node.format).unwrap_or(Value::Null));
    Ballot {
        voter: Voter::new(path, node.host.clone(), None),
        setup,
        hash: hasher.finish(),
        content: Content::Foreign(node.into()),
    }
}
