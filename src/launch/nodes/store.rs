//! The job's key-value store, which a thread of a training process reaches for the launcher.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::launch::socket::Socket;

/// The thread needs Python's lock, which a script may hold for long.
const PATIENCE: Duration = Duration::from_secs(120);

/// `output/relay.py` carries these out.
#[derive(serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Request<'a> {
    Get((&'a str,)),
    Set(&'a str, &'a str),
    /// It answers with the new sum.
    Add(&'a str, u64),
    /// Sets the key if it has the first value, which is empty for none, and answers with what it then has.
    Swap(&'a str, &'a str, &'a str),
    Delete((&'a str,)),
}

pub trait Store: Send {
    fn ask(&mut self, request: Request) -> Result<Option<String>>;

    fn get(&mut self, key: &str) -> Result<Option<String>> {
        self.ask(Request::Get((key,)))
    }

    fn add(&mut self, key: &str, amount: u64) -> Result<u64> {
        Ok(self.ask(Request::Add(key, amount))?.unwrap_or_default().parse()?)
    }
}

pub struct Relay(BufReader<Socket>);

impl Relay {
    pub fn new(stream: UnixStream) -> Result<Self> {
        Ok(Self(BufReader::new(Socket::new(stream, PATIENCE)?)))
    }
}

impl Store for Relay {
    fn ask(&mut self, request: Request) -> Result<Option<String>> {
        let mut ask = || -> Result<_> {
            self.0.get_mut().write_all((serde_json::to_string(&request)? + "\n").as_bytes())?;
            let mut line = String::new();
            self.0.read_line(&mut line)?;
            Ok(serde_json::from_str(&line)?)
        };
        ask().ok().context("the job's store no longer answers")
    }
}
