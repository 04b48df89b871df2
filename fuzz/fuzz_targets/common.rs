//! Takes the fuzzer's bytes through all that a command would do with them.

use std::io::Cursor;

use samerun::checkpoint::Checkpoint;
use samerun::compare::{Comparison, Options, compare_logs, compare_scalars};
use samerun::health::{Guards, check_checkpoint, check_log, check_nodes};
use samerun::log::{Log, Reader};
use samerun::report::overview::{LogOverview, ScalarsOverview, StepOverview};
use samerun::report::{Document, Format, Report, html};

const GUARDS: Guards = Guards { shuffled: true, ..Guards::DEFAULT };

fn options() -> Options {
    Options { trace: true, keep_going: true, ..Options::default() }
}

fn render(report: Report) {
    let document = Document::from(report);
    html::render(&document, "");
    document.render(Format::Markdown);
}

fn render_comparison(comparison: Comparison) {
    render(Report::of_comparison(&comparison));
}

fn assert_equals_itself(comparison: Comparison) {
    assert!(comparison.first_difference().is_none(), "{comparison:?}");
}

pub fn own_log(bytes: &[u8], reference: &[u8]) -> Option<()> {
    let open = |bytes: &[u8]| Reader::new(Cursor::new(bytes.to_vec()), "log".into()).ok();
    assert_equals_itself(compare_logs(open(bytes)?, open(bytes)?, options()));
    render_comparison(compare_logs(open(reference)?, open(bytes)?, options()));
    let mut helped = open(bytes)?;
    helped.read_ahead();
    render_comparison(compare_logs(helped, open(reference)?, Options::default()));
    render(Report::of_check(&check_log(open(bytes)?, GUARDS, true)));
    LogOverview::read(open(bytes)?).lines();
    StepOverview::read(open(bytes)?, 1).ok().map(|step| drop(step.lines()))
}

pub fn foreign_log(bytes: &[u8]) {
    let read = |bytes: &[u8]| match Log::new(Cursor::new(bytes.to_vec()), "log".into(), &Default::default()) {
        Ok(Log::Foreign(nodes)) => nodes,
        _ => Vec::new(),
    };
    let (nodes, other) = (read(bytes), read(b"step,loss\n1,2.50\n2,nan\n3,0\n"));
    _ = ScalarsOverview::new(&nodes, None).map(|overview| overview.lines());
    for node in nodes.iter().take(2) {
        compare_scalars(node, node, &options()).into_iter().for_each(assert_equals_itself);
        compare_scalars(node, &other[0], &options()).into_iter().for_each(render_comparison);
        render(Report::of_check(&check_nodes(std::slice::from_ref(node), GUARDS, true)));
    }
}

pub fn checkpoint(bytes: &[u8]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    _ = Checkpoint::open(file.path()).and_then(|checkpoint| check_checkpoint(&checkpoint));
}
