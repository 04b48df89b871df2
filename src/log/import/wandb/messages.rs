//! The fields of `wandb_internal.proto` that hold a run's history, its summary, its config and its end.

use anyhow::Result;
use prost::{Message, Oneof};

use crate::log::import::json;

#[derive(Message)]
pub struct Record {
    #[prost(message, tag = "2")]
    pub history: Option<Row>,
    /// A change of the summary has the same fields as one of the config.
    #[prost(message, tag = "3")]
    pub summary: Option<Config>,
    #[prost(message, tag = "5")]
    pub config: Option<Config>,
    #[prost(message, tag = "17")]
    pub run: Option<Run>,
    #[prost(message, tag = "18")]
    pub exit: Option<Exit>,
}

#[derive(Message)]
pub struct Row {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Item>,
    #[prost(message, tag = "2")]
    pub step: Option<Step>,
}

#[derive(Message)]
pub struct Step {
    #[prost(int64, tag = "1")]
    pub number: i64,
}

#[derive(Message)]
pub struct Config {
    #[prost(message, repeated, tag = "1")]
    pub updated: Vec<Item>,
    #[prost(message, repeated, tag = "2")]
    pub removed: Vec<Item>,
}

#[derive(Message)]
pub struct Run {
    #[prost(message, tag = "4")]
    pub config: Option<Config>,
}

#[derive(Message)]
pub struct Exit {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(bool, tag = "3")]
    pub is_incomplete: bool,
}

/// An item of the config has the same fields as one of the history, but for the typed value.
#[derive(Message)]
pub struct Item {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, repeated, tag = "2")]
    path: Vec<String>,
    #[prost(oneof = "Typed", tags = "3, 4, 5, 6, 7, 8")]
    typed: Option<Typed>,
    #[prost(string, tag = "16")]
    json: String,
}

#[derive(Oneof)]
enum Typed {
    #[prost(int32, tag = "3")]
    Null(i32),
    #[prost(bool, tag = "4")]
    Boolean(bool),
    #[prost(sint64, tag = "5")]
    Integer(i64),
    #[prost(double, tag = "6")]
    Number(f64),
    #[prost(string, tag = "7")]
    Text(String),
    #[prost(string, tag = "8")]
    Json(String),
}

impl Item {
    pub fn name(&self) -> String {
        if self.path.is_empty() { self.key.clone() } else { self.path.join(".") }
    }

    /// Each plain value in it as text, under a name such as `train.loss` or `norms[2]`.
    pub fn leaves(self) -> Result<Vec<(String, String)>> {
        let name = self.name();
        let text = match self.typed {
            None => return json::leaves(name, &self.json),
            Some(Typed::Json(text)) => return json::leaves(name, &text),
            Some(Typed::Null(_)) => "null".into(),
            Some(Typed::Boolean(value)) => value.to_string(),
            Some(Typed::Integer(value)) => value.to_string(),
            Some(Typed::Number(value)) => format!("{value:?}"),
            Some(Typed::Text(text)) => text,
        };
        Ok(vec![(name, text)])
    }
}
