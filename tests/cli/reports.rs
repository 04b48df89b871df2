use serde_json::json;

use crate::harness::Folder;

const HOSTILE: &str = "=1+1 <img src=x>]]>&amp; ``` [a](b) \u{1b}]0;t\u{7}\u{9b}\u{202e}\u{ffff}\n::stop-commands::x ##[error]%0A;@A1";

fn hostile_logs() -> Folder {
    let folder = Folder::new();
    for (name, value) in [("a", 1), ("b", 2), ("c", 1)] {
        folder.write(name, json!({"step": 1, HOSTILE: value, "::error::x": 1}).to_string());
    }
    folder
}

#[test]
fn hostile_names_drive_no_terminal_runner_or_spreadsheet() {
    let folder = hostile_logs();
    let commands = ["compare a b", "vote a b c", "check a", "show a", "show a --step 1"];
    for (command, format) in commands
        .iter()
        .flat_map(|command| ["text", "json", "markdown", "github"].map(|format| (command, format)))
    {
        let output = folder.text(&format!("{command} --format {format} --html page --junit xml"));
        assert!(output.contains("<img src=x>"), "{command} {format}: {output}");
        for text in [output, folder.read("page"), folder.read("xml")] {
            assert!(
                !text.contains(['\u{1b}', '\u{7}', '\u{9b}', '\u{202e}', '\u{ffff}'])
                    && !text.contains("##["),
                "{text}"
            );
            let mut commands = text.lines().filter(|line| line.trim_start().starts_with("::"));
            assert!(
                commands.all(|line| line.starts_with("::error title=samerun::") && line.contains("%250A")),
                "{text}"
            );
        }
        assert!(!folder.read("page").contains("<img") && !folder.read("xml").contains("<img"));
    }
    assert_eq!(folder.fail("compare a b")["first"]["tensor"], HOSTILE);
    let csv = folder.text("show a --format csv");
    assert!(csv.starts_with("step,'=1+1") && csv.contains(";'@A1") && csv.lines().count() == 2, "{csv}");
}

#[test]
fn in_markdown_hostile_names_are_only_ever_code() {
    use pulldown_cmark::{Event, Parser, Tag, TagEnd};
    let markdown = hostile_logs().text("compare a b --format markdown");
    let (mut is_in_block, mut prose, mut code) = (false, String::new(), 0);
    for event in Parser::new(&markdown) {
        match event {
            Event::Start(Tag::CodeBlock(_)) => is_in_block = true,
            Event::End(TagEnd::CodeBlock) => is_in_block = false,
            Event::Text(text) if !is_in_block => prose += &text,
            Event::Text(text) | Event::Code(text) => {
                code += text.matches("<img src=x>]]>&amp; ``` [a](b)").count()
            }
            Event::Html(_) | Event::InlineHtml(_) | Event::Start(Tag::Link { .. }) => panic!("{markdown}"),
            _ => {}
        }
    }
    assert_eq!((prose.as_str(), code), ("❌ samerun diverged at step 1Name: Likely cause: ", 2));
}

#[test]
fn junit_has_a_case_for_each_verdict_even_after_an_error() {
    let folder = hostile_logs();
    for (command, expected) in [
        ("compare a c", &[""][..]),
        ("compare a b", &["failure"]),
        ("compare a absent", &["error"]),
        ("vote a b c absent", &["failure", "error", "", ""]),
        ("vote a b", &["failure"]),
    ] {
        folder.run(&format!("{command} --junit xml"));
        let xml = folder.read("xml");
        let xml = roxmltree::Document::parse(&xml).unwrap();
        let cases = xml.descendants().filter(|node| node.has_tag_name("testcase"));
        let outcomes: Vec<_> = cases
            .map(|case| case.first_element_child().map_or("", |child| child.tag_name().name()))
            .collect();
        assert_eq!(outcomes, expected, "{command}");
    }
}

#[test]
fn a_report_replaces_no_log_and_one_that_is_lost_is_no_pass() {
    let folder = hostile_logs();
    let log = folder.read("a");
    folder.refuse("compare a c --html a", "is no earlier report");
    assert_eq!(folder.read("a"), log);
    folder.write("pom.xml", "<project/>");
    folder.refuse("compare a c --junit pom.xml", "is no earlier report");
    folder.refuse("compare a c --junit absent/xml", "there is no folder");
    assert_eq!(folder.run("compare a c --junit /dev/full").code, 2);
}

#[test]
fn the_page_changes_no_finding() {
    let folder = Folder::new();
    folder.pass("train --model lenet --num-steps 30 --generate-log a");
    folder.pass("train --model lenet --num-steps 30 --generate-log b --inject lr-spike@25");
    for (command, drawn) in
        [("compare a b", "Distance between"), ("check b", "Size of the update<span class=\"alarm\"")]
    {
        let mut with_page = folder.fail(&format!("{command} --html page"));
        with_page["rows"] = serde_json::json!([]);
        assert_eq!(with_page, folder.fail(command));
        assert!(folder.read("page").contains(drawn) && folder.read("page").contains("onset: step 25"));
    }
}

#[test]
fn every_command_has_an_example_and_is_completed() {
    let folder = hostile_logs();
    let help = folder.text("--help");
    let listed = help.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    let commands: Vec<_> = listed
        .filter_map(|line| line.split(' ').nth(2))
        .filter(|&name| !["", "help"].contains(&name))
        .collect();
    assert_eq!(commands.len(), 11);
    for command in commands {
        assert!(
            folder
                .text(&format!("{command} --help"))
                .split("Example")
                .nth(1)
                .unwrap()
                .contains(&format!("samerun {command}"))
        );
    }
    let complete = "source <(\"$SAMERUN\" completions bash); COMP_WORDS=(samerun vote --rt); COMP_CWORD=2; \
                    _samerun samerun --rt vote; echo $COMPREPLY";
    assert_eq!(folder.shell(complete).output().unwrap().stdout, b"--rtol\n");
}

#[test]
fn no_color_wins() {
    let folder = hostile_logs();
    let is_coloured = |variables: &[&str]| {
        let output = folder.command("compare a c").envs(variables.iter().map(|name| (name, "1"))).output();
        output.unwrap().stdout.contains(&0x1b)
    };
    assert_eq!(
        [&[][..], &["CLICOLOR_FORCE"], &["CLICOLOR_FORCE", "NO_COLOR"]].map(is_coloured),
        [false, true, false]
    );
}

#[test]
fn a_report_does_not_repeat_the_arguments_of_a_wrapped_command() {
    let folder = Folder::new();
    folder.refuse("record --compare-log absent --html page --junit xml -- true --token secret", "absent");
    for report in [folder.read("page"), folder.read("xml")] {
        assert!(report.contains("record --compare-log absent") && !report.contains("secret"));
    }
}
