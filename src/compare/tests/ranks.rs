//! Sets of logs, one for each rank.

use std::path::PathBuf;

use super::fixture::*;
use crate::compare::*;
use crate::health::check_replicas;
use crate::log::import::Unread;
use crate::log::{Ending, Header, Reader, Writer, ranks};
use crate::report::Report;
use crate::verdict::{CauseKind, Verdict};

type Change = fn(u64, &mut Content);

const SAME: Change = |_, _| {};
const OTHER_DATA: Change = |step, content| content.scale_if(step > 0, "x", 2.0);
const OTHER_START: Change = |_, content| content.scale("head.weight", 2.0);
const OFF_FROM_3: Change = |step, content| content.scale_if(step >= 3, "head.weight", 2.0);
const FURTHER_FROM_3: Change = |step, content| content.scale_if(step >= 3, "head.weight", 3.0);
const OFF_FROM_5: Change = |step, content| content.scale_if(step >= 5, "head.weight", 2.0);
const FLIPPED: Change =
    |step, content| at(4, |content| flip(&mut content.values("head.weight")[7], 3))(step, content);

struct Set {
    _folder: tempfile::TempDir,
    path: PathBuf,
}

impl Set {
    fn new(changes: &[Change]) -> Self {
        Self::sharded(changes, |_| None)
    }

    fn sharded(changes: &[Change], shard: fn(u32) -> Option<String>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        for (rank, change) in (0..).zip(changes) {
            let mut log = BASE.log(change);
            let header =
                Header { rank, world_size: changes.len() as u32, shard: shard(rank), ..log.header().clone() };
            let mut writer = Writer::create(&ranks::path(&path, rank), false, &header).unwrap();
            while let Some(step) = log.next_step().unwrap() {
                writer.step(&step, true).unwrap();
            }
            writer.finish(&Ending::FINISHED).unwrap();
        }
        Self { _folder: folder, path }
    }

    fn compare(&self, run: &Self, rank: u32) -> anyhow::Result<Reported> {
        let [reference, run] = [self, run].map(|set| ranks::path(&set.path, rank));
        compare_files(&reference, &run, &Options::default()).map(|(comparison, _)| comparison.into())
    }
}

fn place(findings: &Reported) -> Option<(u64, u32)> {
    findings.first.as_ref().map(|first| (first.step.unwrap(), first.rank.unwrap()))
}

#[test]
fn the_earliest_divergence_of_any_rank_speaks_for_a_set() {
    let (reference, run) = (Set::new(&[SAME; 3]), Set::new(&[SAME, OFF_FROM_5, OFF_FROM_3]));
    let whole = reference.compare(&run, 0).unwrap();
    assert_eq!(
        (place(&whole), whole.comparison.identical_steps, whole.not_compared.len()),
        (Some((3, 2)), Some([0, 2]), 0)
    );
    let one = reference.compare(&run, 1).unwrap();
    assert!(place(&one) == Some((5, 1)) && one.not_compared[0].contains("all ranks but 1"));
    assert_eq!(compare_files(&run.path, &run.path, &Options::default()).unwrap().1.unwrap(), "train");
}

#[test]
fn a_set_that_lacks_a_rank_never_passes() {
    let (reference, run) = (Set::new(&[SAME; 2]), Set::new(&[SAME; 2]));
    assert!(reference.compare(&run, 0).unwrap().passed);
    std::fs::remove_file(ranks::path(&run.path, 1)).unwrap();
    assert_no_verdict(&reference.compare(&run, 0).unwrap(), "needs the logs of all its 2 ranks");
}

#[test]
fn the_replica_that_parts_from_the_others_is_named() {
    for (changes, expected) in [
        (&[SAME, OTHER_DATA][..], None),
        (&[SAME, OTHER_START], Some((0, 1, CauseKind::Init))),
        (&[SAME, SAME, FLIPPED], Some((4, 2, CauseKind::Corruption))),
        (&[OFF_FROM_3, SAME, SAME], Some((3, 0, CauseKind::Unknown))),
        (&[SAME, OFF_FROM_5, OFF_FROM_3], Some((3, 2, CauseKind::Unknown))),
        (&[SAME, OFF_FROM_3, FURTHER_FROM_3], Some((3, 1, CauseKind::Unknown))),
        (&[SAME, OFF_FROM_3, OFF_FROM_3, OFF_FROM_5], Some((3, 1, CauseKind::Unknown))),
    ] {
        let outcome = check_replicas(&Set::new(changes).path, changes.len() as u32).unwrap().unwrap().outcome;
        let found =
            outcome.finding().map(|found| (found.location.step, found.location.rank, found.cause.kind()));
        assert_eq!(found, expected);
        assert!(outcome.is(if expected.is_some() { Verdict::Faulty } else { Verdict::Healthy }));
    }
    let cut = Set::new(&[SAME; 2]);
    let file = std::fs::File::options().write(true).open(ranks::path(&cut.path, 1)).unwrap();
    file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    let view = Report::of_check(&check_replicas(&cut.path, 2).unwrap().unwrap()).view().clone();
    assert!(!view.passed && view.error.unwrap().contains("cut off") && view.not_compared.is_empty());
    let shards = Set::sharded(&[SAME, OTHER_START], |rank| Some(rank.to_string()));
    assert!(check_replicas(&shards.path, 2).unwrap().is_none());
}

#[test]
fn beside_a_table_a_set_is_the_loss_of_one_rank() {
    let notes = |changes: &[Change]| {
        crate::log::import::Scalars::of_own(Reader::open(&Set::new(changes).path).unwrap()).unwrap().unread
    };
    assert!(notes(&[SAME]).is_empty());
    assert!(matches!(notes(&[SAME; 2])[..], [Unread::OtherRanks { rank: 0, .. }]));
}
