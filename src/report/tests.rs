//! Whole reports, as snapshots. `INSTA_UPDATE=always cargo test` rewrites them.

use std::io::Cursor;

use super::{Document, Format, Report, junit};
use crate::compare::tests::fixture::{
    BASE, Content, Run, THREADED, allowing_rounding, at, flip, ignoring, within,
};
use crate::compare::{Options, compare_logs, compare_scalars};
use crate::health::{Guards, check_log, check_nodes, check_range};
use crate::log::import::Scalars;
use crate::log::{Ending, Log, Unseen, UnseenKind};
use crate::vote::vote;

const GUARDS: Guards = Guards::DEFAULT;

fn compared(run: Run, options: Options, change: impl Fn(u64, &mut Content)) -> Report {
    Report::of_comparison(&compare_logs(BASE.log(|_, _| {}), run.log(change), options))
}

fn flipped() -> Report {
    compared(
        BASE,
        Options::default(),
        at(5, |content| flip(&mut content.values("embed.weight.grad")[47], 22)),
    )
}

/// A space ends a row.
fn table(rows: &str) -> Vec<Scalars> {
    let Log::Foreign(nodes) =
        Log::new(Cursor::new(rows.replace(' ', "\n")), "table".into(), &Default::default()).unwrap()
    else {
        panic!()
    };
    nodes
}

fn tables(reference: &str, run: &str, options: Options) -> Report {
    Report::of_comparison(&compare_scalars(&table(reference)[0], &table(run)[0], &options).unwrap())
}

/// Each report as text, under its exit code.
fn texts(reports: impl IntoIterator<Item = Report>) -> String {
    let text =
        |document: Document| format!("exit {}\n{}", document.exit_code(), document.render(Format::Text));
    let all = reports.into_iter().map(Document::from).map(text).collect::<Vec<_>>().join("\n");
    steady(&all)
}

/// Takes out what differs between machines: scratch folders, and the last digits of sums.
fn steady(text: &str) -> String {
    let filters =
        [(r"/\S*\.tmp\w+/", ""), (r"\d\.\de-7", "a few e-7"), (r#"(relative_l2": 0\.\d{3})\d+"#, "$1")];
    filters.iter().fold(text.into(), |text, (pattern, with)| {
        regex::Regex::new(pattern).unwrap().replace_all(&text, *with).into()
    })
}

#[test]
fn comparisons() {
    let drifting = |_, content: &mut Content| content.drift(2f32.powi(-22));
    let without = |name| move |_, content: &mut Content| content.tensors.retain(|tensor| tensor.name != name);
    let shown = texts([
        compared(BASE, ignoring("head"), |_, _| {}),
        flipped(),
        compared(BASE, Options::default(), at(3, |content| content.lr = 0.2)),
        compared(THREADED, allowing_rounding(), drifting),
        compared(BASE, Options::default(), without("z_first")),
        compared(Run { steps: 0..=6, ..BASE }, Options::default(), |_, _| {}),
        compared(BASE, within("5..20"), |_, _| {}),
        compared(Run { ending: Ending::failed("out of memory"), ..BASE }, Options::default(), |_, _| {}),
    ]);
    insta::assert_snapshot!(shown);
}

#[test]
fn comparisons_of_scalars() {
    let sparse = "step,loss 2,5 4,4 6,3";
    let shown = texts([
        tables("step,loss,time 1,2,7 2,1,7", "step,loss,time,acc 1,2,8,1 2,1,8,1", Options::default()),
        tables("step,loss 1,4", "step,loss 1,5", Options::default()),
        tables(sparse, "step,loss 2,5 3,9 4,4 5,9 6,3 7,nan", Options::default()),
        tables("step,loss,acc 1,2,3", "step,acc 1,3", Options::default()),
        tables("step,loss,acc 1,,3 2,1,3", "step,loss,acc 1,,3 2,7,3", within("1")),
    ]);
    insta::assert_snapshot!(shown);
}

#[test]
fn checks() {
    let broken = || BASE.log(at(9, |content| content.values("a_second")[3] = f32::NAN));
    let poisoned = BASE.log(at(9, |content| {
        ["a_second", "head.weight"].iter().for_each(|name| content.values(name)[3] = f32::NAN)
    }));
    let shown = texts([
        Report::of_check(&check_log(broken(), GUARDS, false)),
        Report::of_check(&check_log(poisoned, GUARDS, false)),
        Report::of_check(&check_nodes(
            &table("step,host,loss,grad_norm 1,a,2,500 1,b,2,1 2,a,1,1 2,b,nan,1"),
            GUARDS,
            false,
        )),
        Report::of_range(&check_range(
            BASE.log(at(2, |content| content.values("z_first")[0] = 512.0)),
            &"fp8-e4m3".parse().unwrap(),
        )),
    ]);
    insta::assert_snapshot!(shown);
}

#[test]
fn a_vote() {
    let folder = tempfile::tempdir().unwrap();
    for (name, rows) in [("a", "1,2\n2,1"), ("b", "1,2\n2,1"), ("c", "1,2\n2,3"), ("d", "1,2")] {
        std::fs::write(folder.path().join(format!("{name}.csv")), format!("step,loss\n{rows}\n")).unwrap();
    }
    let shown = texts([Report::of_vote(&vote(&[folder.path().into()], None, &Options::default()).unwrap())]);
    insta::assert_snapshot!(shown);
}

#[test]
fn every_format() {
    let document = Document::from(flipped());
    let json: serde_json::Value = document.render(Format::Json).parse().unwrap();
    let [markdown, github] = [Format::Markdown, Format::Github].map(|format| document.render(format));
    let shown = steady(
        &[format!("{json:#}\n"), markdown, github, junit::render(&document, "compare", "a b")].join("\n"),
    );
    insta::assert_snapshot!(shown);
}

#[test]
fn the_code_of_a_later_release_is_listed() {
    let unseen: Unseen = serde_json::from_str(r#"{"code": "new-kind", "subject": "x"}"#).unwrap();
    assert_eq!(unseen.code, UnseenKind::Later("new-kind".into()));
    assert_eq!(super::wording::unseen(&unseen), "what a later samerun calls new-kind x");
}
