mod cells;
mod console;
mod events;
mod formats;
mod tables;
mod trackers;

use super::{Scalars, UNDATED};
use crate::log::Log;

fn read(bytes: impl Into<Vec<u8>>) -> anyhow::Result<Vec<Scalars>> {
    match Log::new(std::io::Cursor::new(bytes.into()), "file".into(), &Default::default())? {
        Log::Foreign(nodes) => Ok(nodes),
        Log::Own(_) => panic!("taken for a samerun log"),
    }
}

fn brief(bytes: impl Into<Vec<u8>>) -> String {
    let node = |node: &Scalars| {
        let series = node.series.iter().map(|series| {
            let step = |step| if step == UNDATED { "mean".into() } else { format!("{step}") };
            let points = series.latest().map(|point| format!(" {}:{}", step(point.step), point.value));
            series.name.to_lowercase() + &points.collect::<String>()
        });
        node.host.iter().cloned().chain(series).collect::<Vec<_>>().join("; ")
    };
    match read(bytes) {
        Ok(nodes) => nodes.iter().map(node).collect::<Vec<_>>().join(" | "),
        Err(error) => format!("{error:#}"),
    }
}

fn only(text: &str) -> Scalars {
    let [node] = read(text).unwrap().try_into().unwrap();
    node
}
