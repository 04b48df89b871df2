//! The JSON shape of each kind of line.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::tokens::{SamplerCheck, Tokens};
use super::{
    Attempt, Context, Ending, Guarded, Header, Microbatch, Number, Part, Phase, Role, Shape, Sums, Unseen,
};
use crate::fingerprint::Dtype;

/// How many layouts a log may hold at once, so that alternating steps need not repeat their names.
pub const LAYOUT_IDS: usize = 8;

/// What every log starts with, followed by its version.
pub const MAGIC: &[u8] = b"{\"samerun\":";

#[derive(Serialize)]
pub struct HeaderLine<'a> {
    pub samerun: u64,
    #[serde(flatten)]
    pub header: &'a Header,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
#[expect(clippy::large_enum_variant, reason = "one line exists at a time, and most are steps")]
pub enum Line<'a> {
    Layout(LayoutLine),
    Shapes(ShapesLine),
    Step(StepLine<'a>),
    Detail(DetailLine<'a>),
    /// The fingerprints of the values that the script added, on a step that has no detail.
    Added(DetailLine<'a>),
    Final(StateLine<'a>),
    Sums(Sums),
    Gap(Unseen),
    Attempt(Attempt),
    End(Ending),
}

impl<'a> Line<'a> {
    /// Goes by the leading `type` field. Serde's own dispatch would copy the whole line first.
    pub fn parse(line: &'a [u8], skips_metrics: bool, scratch: &'a mut String) -> anyhow::Result<Self> {
        let fields = line.strip_prefix(b"{\"type\":\"").unwrap_or_default();
        // Checked once, and not string by string.
        let text = simdutf8::compat::from_utf8(line)?;
        Ok(match fields.split(|&byte| byte == b'"').next().unwrap_or_default() {
            b"layout" => Self::Layout(serde_json::from_str(text)?),
            b"shapes" => Self::Shapes(serde_json::from_str(text)?),
            b"step" => Self::Step(super::step_line::parse(text, skips_metrics, scratch)?),
            b"detail" => Self::Detail(serde_json::from_str(text)?),
            b"added" => Self::Added(serde_json::from_str(text)?),
            b"final" => Self::Final(serde_json::from_str(text)?),
            b"sums" => Self::Sums(serde_json::from_str(text)?),
            b"gap" => Self::Gap(serde_json::from_str(text)?),
            b"note" => Self::Gap(Unseen::from_format_1(&serde_json::from_str::<NoteLine>(text)?.text)),
            b"attempt" => Self::Attempt(serde_json::from_str(text)?),
            b"end" => Self::End(serde_json::from_str(text)?),
            _ => anyhow::bail!("its type is unknown"),
        })
    }
}

/// Name, phase, role, microbatch, group, dtype and shape.
pub type TensorEntry = (String, Phase, Role, Option<u32>, String, Dtype, Shape);

#[derive(Serialize, Deserialize)]
pub struct LayoutLine {
    pub id: usize,
    pub tensors: Vec<TensorEntry>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parts: BTreeMap<usize, Part>,
    pub settings: Vec<String>,
    pub metrics: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ShapesLine {
    pub layout: usize,
    /// Each new shape, with the slots that have it.
    pub changed: Vec<(Shape, Vec<usize>)>,
}

#[derive(Serialize, Deserialize)]
pub struct StepLine<'a> {
    pub step: u64,
    pub layout: usize,
    pub loss: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ms: Option<f32>,
    pub microbatches: Cow<'a, [Microbatch]>,
    pub settings: Cow<'a, [String]>,
    pub metrics: Cow<'a, [Number]>,
    #[serde(borrow)]
    pub tags: Text<'a>,
    #[serde(borrow)]
    pub roles: Vec<Text<'a>>,
    pub peaks: Vec<usize>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub norms: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub noise: Option<[String; 3]>,
    /// The index and the two sums of each role that has shards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<(usize, String, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guard: Option<Box<Guarded>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Box<Tokens>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sampler: Option<Box<SamplerCheck>>,
    #[serde(default, skip_serializing_if = "Context::is_blank")]
    pub context: Context,
    #[serde(default, borrow, skip_serializing_if = "Option::is_none")]
    pub restored: Option<StateLine<'a>>,
}

#[derive(Serialize, Deserialize)]
pub struct DetailLine<'a> {
    pub step: u64,
    #[serde(borrow)]
    pub tensors: Vec<Text<'a>>,
}

/// Tensors that belong to no step.
#[derive(Serialize, Deserialize)]
pub struct StateLine<'a> {
    pub step: u64,
    pub tensors: Vec<TensorEntry>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parts: BTreeMap<usize, Part>,
    #[serde(borrow)]
    pub fingerprints: Vec<Text<'a>>,
}

#[derive(Deserialize)]
struct NoteLine {
    text: String,
}

/// A string that is borrowed from the line even inside a list.
#[derive(Serialize, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);
