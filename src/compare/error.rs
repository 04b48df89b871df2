//! Why two files cannot be compared as the user asked.

use crate::spelling::Suggestion;
use crate::text::NotUtf8;

/// Each message names the cause, and then the remedy.
#[derive(Debug, thiserror::Error)]
pub enum CompareError {
    #[error("the run in float64 is sharded otherwise than the real one")]
    TruthOfOtherLayout,
    #[error(
        "{0} is another in float64 than in the real run; if the script draws it from a generator of its own, seed that"
    )]
    TruthOfOtherData(String),
    #[error("the real run and the one in float64 have no step in common")]
    TruthWithoutSteps,
    #[error(
        "--metric pairs the metrics of other tools' logs; two samerun logs are compared by their tensors"
    )]
    MetricOfOwnLogs,
    #[error("--metric pairs {reference} or {run} twice; give each metric one partner")]
    MetricPairedTwice { reference: String, run: String },
    #[error("--metric: {log} has no {metric} (samerun show lists its metrics){suggestion}")]
    UnknownMetric { log: String, metric: String, suggestion: Suggestion },
    #[error("cannot read the name {metric} in {log}")]
    DamagedName { log: String, metric: String, source: NotUtf8 },
    #[error("{log} lacks {node}, and its own nodes disagree; find the odd one with samerun vote")]
    NodeWithoutReference { log: String, node: String },
    #[error("--allow and --steps need logs: a checkpoint has no history")]
    HistoryOfCheckpoints,
    #[error("--rtol, --atol and --metric need logs: checkpoints are compared bit for bit")]
    ToleranceOfCheckpoints,
    #[error("the two logs are of different tools; vote among the logs of one")]
    DifferentTools,
    #[error("--rename pairs the tensors of samerun's own logs; pair metrics with --metric A=B")]
    RenameOfScalars,
    #[error("--rename {0} pairs nothing; samerun show LOG --step 0 lists each side's names")]
    RenamePairsNothing(String),
    #[error(
        "the ranks of {0} took different steps, so their shards cannot be put together; compare the steps before with --steps"
    )]
    RanksOutOfStep(String),
    #[error(
        "the reference's replicas of {tensor} differ at step {step}, so it is faulty itself; see samerun check"
    )]
    FaultyReference { tensor: String, step: u64 },
    #[error(
        "a light log has no single tensors, so it compares only with a run of its own layout; record both without --light"
    )]
    LightAcrossLayouts,
}
