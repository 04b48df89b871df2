//! What passes between a training process, the thread that serves it, and the hub.

use serde::{Deserialize, Serialize};

use super::LaunchError;
use crate::failure::Failure;

/// Numbers the connections in the order in which they came.
pub type ProcessId = u64;

/// What the hub is told.
#[derive(Clone, Debug)]
pub enum Message {
    /// A process has taken its first step. `local_ranks` of the run's ranks are under this samerun.
    Joined {
        process: ProcessId,
        rank: u32,
        world_size: u32,
        local_ranks: u32,
    },
    /// The rank's log has taken a step. Steps that were skipped on purpose need no message.
    Took {
        process: ProcessId,
        step: u64,
        wish: Wish,
    },
    Left {
        process: ProcessId,
        departure: Departure,
    },
    /// The job's nodes stop after this step.
    Stop(super::nodes::Stop),
    /// Something has failed on samerun's side.
    Broke(Failure),
    /// The user's command has ended, with this error unless it ended well.
    CommandEnded(Option<LaunchError>),
    /// Nothing has happened until the hub's deadline.
    TimePassed,
}

/// What a rank's log wants after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wish {
    GoOn {
        next_may_stop: bool,
    },
    /// It has all the steps that the user asked for.
    Enough,
    /// It has found a divergence or a fault.
    Diverged,
}

/// How a process has left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Departure {
    Finished,
    /// The process has given this reason itself.
    Failed(String),
    /// Its connection ended without a word.
    Died,
}

/// What the hub wants done.
#[derive(Clone, Debug)]
pub enum Order {
    /// The process may write to its rank's log.
    Admit {
        process: ProcessId,
        rank: u32,
    },
    /// The process is no longer recorded, and trains on.
    Refuse(ProcessId),
    Reply(ProcessId, Reply),
    Close(Conclusion),
}

/// The answer to a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Stop = 0,
    GoOn = 1,
    /// Nothing that the next step holds can stop the run, so its reply may be read a step late.
    RunAhead = 2,
}

impl Reply {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Stop, Self::GoOn, Self::RunAhead].into_iter().find(|reply| *reply as u8 == byte)
    }
}

/// How the whole run has ended.
#[derive(Clone, Debug)]
pub struct Conclusion {
    /// What kept it from its proper end.
    pub failure: Option<Failure>,
    pub has_diverged: bool,
    /// Whether it was told to stop, so that no later process can have been part of it.
    pub was_stopped: bool,
    /// That of the latest process, since an elastic restart changes it.
    pub world_size: u32,
    /// How many ranks ran under another samerun, and how many there are in all.
    pub ranks_elsewhere: Option<[u32; 2]>,
}

/// What a process says of itself, ahead of its log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub pid: u32,
    /// How many ranks its launcher has started on this node, if it says so.
    pub local_world_size: Option<u32>,
    /// Its place among those.
    pub local_rank: Option<u32>,
    /// How many steps its optimizer had taken, if that counts them.
    pub optimizer_steps: Option<u64>,
    /// The socket in the scratch folder through which it lends its job's store.
    pub relay: Option<String>,
}

/// What a process is told when it joins a run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    /// Its first step is the one after this.
    pub resumed_from: u64,
    /// So many of its training steps cannot stop it, and so need not be waited for.
    pub steps_that_cannot_stop: u64,
    /// What its rank's log wants, now that it knows the state that the process begins with.
    pub wish: Wish,
}
