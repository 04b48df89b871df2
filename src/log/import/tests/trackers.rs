//! Weights & Biases and MLflow's database, on files that the real libraries have written.

use std::io::Read;
use std::path::Path;

use rusqlite::Connection;

use super::{brief, read};
use crate::log::import::{Hints, Scalars, Unread, read_in_place};

const BLOCK: usize = 32 << 10;
const HISTORY: u8 = 2 << 3 | 2;
const SUMMARY: u8 = 3 << 3 | 2;

fn sample(name: &str) -> Vec<u8> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/data/trackers/{name}.gz"));
    let mut bytes = Vec::new();
    crate::log::compression::open(&path).unwrap().read_to_end(&mut bytes).unwrap();
    bytes
}

fn field(tag: &[u8], bytes: &[u8]) -> Vec<u8> {
    let mut field = tag.to_vec();
    prost::encode_length_delimiter(bytes.len(), &mut field).unwrap();
    [&field, bytes].concat()
}

/// Its items have JSON text, as older versions write it.
fn record(tag: u8, items: &[(&str, &str)]) -> Vec<u8> {
    let item = |(key, json): &(&str, &str)| {
        field(&[0x0a], &[field(&[0x0a], key.as_bytes()), field(&[0x82, 1], json.as_bytes())].concat())
    };
    let fragment = [vec![1], field(&[tag], &items.iter().flat_map(item).collect::<Vec<_>>())].concat();
    [&crc32fast::hash(&fragment).to_le_bytes()[..], &(fragment.len() as u16 - 1).to_le_bytes(), &fragment]
        .concat()
}

fn run_with(rows: &[&[(&str, &str)]]) -> Vec<u8> {
    b":W&B\xe1\xbe\0".iter().copied().chain(rows.iter().flat_map(|row| record(HISTORY, row))).collect()
}

#[test]
fn a_run_has_its_trainers_steps_whether_its_values_are_text_or_typed() {
    for name in ["run-whole.wandb", "run-again.wandb"] {
        let text = brief(sample(name));
        let mut series: Vec<_> = text.split("; ").collect();
        series.sort_unstable();
        let loss = "train/loss 10:10 20:5 30:3.3333333333333335 40:2.5 50:2";
        assert_eq!(series, ["eval/acc 20:0.5", "layer.norm 10:2.5 20:5 30:7.5 40:10 50:12.5", loss]);
        let run = read(sample(name)).unwrap().remove(0);
        assert!(run.failure.is_none() && run.config["optimizer.name"] == "adam");
        assert_eq!(run.unread, [Unread::OtherEvents, Unread::Text(vec!["sample".into()])]);
    }
}

#[test]
fn a_counter_that_goes_back_or_is_missing_is_no_step() {
    let with = |counts: [&str; 3]| {
        let rows = counts.map(|count| [("loss", "2"), ("step", count)]);
        brief(run_with(&rows.each_ref().map(|row| &row[..])))
    };
    assert_eq!(with(["5", "6", "7"]), "loss 5:2 6:2 7:2");
    assert_eq!(with(["5", "5", "6"]), "loss 5:2 5:2 6:2");
    assert_eq!(with(["5", "6", "5"]), "loss 0:2 1:2 2:2; step 0:5 1:6 2:5");
    assert_eq!(with(["5", "null", "7"]), "loss 0:2 1:2 2:2; step 0:5 2:7");
    let rolled_back = [("1", "5"), ("2", "9"), ("3", "9"), ("2", "4"), ("3", "3")];
    let rows = rolled_back.map(|(step, loss)| [("loss", loss), ("global_step", step)]);
    assert_eq!(brief(run_with(&rows.each_ref().map(|row| &row[..]))), "loss 1:5 2:4 3:3");
}

#[test]
fn what_only_the_summary_has_is_read_at_the_last_step() {
    let mut file =
        run_with(&[&[("loss", "3"), ("answer", "\"42\"")], &[("loss", "2"), ("answer", "\"Paris\"")]]);
    file.extend(record(SUMMARY, &[("loss", "2"), ("test_acc", "0.9"), ("_wandb", r#"{"runtime": 3}"#)]));
    assert_eq!(brief(file), "loss 0:3 1:2; test_acc 1:0.9");
}

#[test]
fn json_values_are_read_to_their_leaves() {
    let row = [
        ("_step", "7"),
        ("a", r#"{"loss": "NaN", "b": [-Infinity]}"#),
        ("c", r#"{"_type": "image", "size": 3}"#),
    ];
    assert_eq!(brief(run_with(&[&row])), "a.loss 7:NaN; a.b[0] 7:-inf");
    assert!(brief(run_with(&[&[("a", &"[".repeat(99))]])).contains("nested deeper than the limit"));
    assert!(brief(run_with(&[&[("a", "{\"b\"")]])).contains("in record 1: a is malformed JSON"));
    assert!(brief(run_with(&[&[("loss", "2")], &[("loss", "\"high\"")]])).contains("text in others"));
}

#[test]
fn a_run_that_is_cut_or_changed_anywhere_is_not_whole() {
    let file = sample("run-whole.wandb");
    let is_whole = |bytes: &[u8]| read(bytes).is_ok_and(|runs| runs[0].failure.is_none());
    let is_near_frame = |&place: &usize| (place + 16) % BLOCK < 32 || place + 200 > file.len();
    assert!(is_whole(&file));
    for place in (7..file.len()).filter(|place| place % 211 == 0 || is_near_frame(place)) {
        let mut changed = file.clone();
        changed[place] ^= 1;
        assert!(!is_whole(&file[..place]) && !is_whole(&changed), "byte {place}");
    }
    assert!(brief([&file[..6], &[2], &file[7..]].concat()).contains("version 2"));
}

fn with_store(change: &str) -> anyhow::Result<Vec<Scalars>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mlflow.db");
    std::fs::write(&path, sample("mlflow.db")).unwrap();
    // The connection stays open, as that of a job does.
    let job = Connection::open(&path).unwrap();
    job.execute_batch(change).unwrap();
    read_in_place(&path, &Hints::default()).map(Option::unwrap)
}

#[test]
fn a_store_has_each_run_that_is_not_deleted() {
    let text = brief(sample("mlflow.db"));
    assert!(
        text.contains("| nan; loss 10:10 20:5 30:3.3333333333333335 40:NaN 50:NaN; best 10:inf 20:0.5 |")
    );
    let runs = read(sample("mlflow.db")).unwrap();
    assert_eq!(
        runs.iter().map(|run| (run.node_name(), run.failure.is_some())).collect::<Vec<_>>(),
        [("whole", false), ("again", false), ("drifted", false), ("nan", false), ("failed", true)]
    );
}

#[test]
fn a_store_is_read_as_far_as_its_job_has_committed() {
    for journal in ["delete", "wal"] {
        let change = format!(
            "PRAGMA journal_mode = {journal}; UPDATE runs SET status = 'RUNNING'; BEGIN; DELETE FROM metrics;"
        );
        let run = with_store(&change).unwrap().remove(0);
        assert!(run.series[0].points.len() == 5 && run.failure.unwrap().to_string().contains("RUNNING"));
    }
}

#[test]
fn a_long_run_is_read_to_its_end() {
    let change = "WITH RECURSIVE steps(step) AS (SELECT 100 UNION ALL SELECT step + 1 FROM steps LIMIT 45000)
        INSERT INTO metrics SELECT 'loss', 1.5, 0, run_uuid, step, 0 FROM steps, runs WHERE name = 'whole'";
    assert_eq!(with_store(change).unwrap()[0].series[0].points.len(), 45_005);
}

#[test]
fn a_damaged_store_is_refused() {
    let complaint = |change| format!("{:#}", with_store(change).unwrap_err());
    assert!(complaint("UPDATE metrics SET value = 'high'").contains("it is damaged"));
    assert!(complaint("DROP TABLE metrics").contains("not a samerun log"));
    let endless = "DROP TABLE params; CREATE VIEW params(key, value, run_uuid) AS
        WITH RECURSIVE own(n) AS (SELECT 1 UNION ALL SELECT n FROM own) SELECT n, n, n FROM own";
    assert!(complaint(endless).contains("not as MLflow writes it"));
    let store = sample("mlflow.db");
    for end in (100..store.len() - 4096).step_by(50_021) {
        assert!(brief(&store[..end]).contains("it is damaged"), "{end} bytes");
    }
}
