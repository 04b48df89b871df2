//! CSV, TSV and their kin, as spreadsheets save them.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use csv::StringRecord;
use regex::Regex;

use super::rows::Rows;
use super::{Format, Hints, MOST_TITLE_LINES, Scalars, cell, names, regex};

const DELIMITERS: [u8; 5] = *b"\t;,| ";
const LONGEST_HEADER: usize = 4 << 20;

/// A number that reads either way, such as `1,234`.
static AMBIGUOUS: LazyLock<Regex> = LazyLock::new(|| regex(r"^-?[1-9]\d{0,2}[.,]\d{3}$"));
static WITH_COMMA: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^[-+\u{2212}]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?%?$"));
static WITH_POINT: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^[-+\u{2212}]?(\d*|\d{1,3}(,\d{3})+)\.\d+([eE][-+]?\d+)?%?$"));
static GROUPED: LazyLock<Regex> = LazyLock::new(|| regex(r"^-?[1-9]\d{0,2}((,\d{3})+|(\.\d{3})+)$"));

#[derive(Clone, Copy)]
struct Table<'a> {
    /// From the header on.
    text: &'a str,
    first_line: usize,
    delimiter: u8,
}

pub fn read(text: &str, hints: &Hints) -> Result<Option<Vec<Scalars>>> {
    let Some(table) = find_table(text, hints) else { return Ok(None) };
    let has_decimal_comma = table.has_decimal_comma()?;
    let mut records = table.records();
    let Some((line, mut header)) = records.next().transpose()? else { return Ok(None) };
    let Some(step_name) = step_column(&header, hints).map(|column| header[column].to_owned()) else {
        return Ok(None);
    };
    check_header(&header, line)?;
    let mut rows = Rows::new(Format::Table, &step_name, "line");
    for record in records {
        let (line, record) = record?;
        // A restart may write the header again, and with other columns.
        if record.iter().any(|name| name.eq_ignore_ascii_case(&step_name)) {
            check_header(&record, line)?;
            header = record;
        } else if !record
            .get(0)
            .is_some_and(|first| first.starts_with('#') && cell::Reading::parse(first).is_none())
        {
            ensure!(
                record.iter().skip(header.len()).all(str::is_empty),
                "line {line} has {} cells, and the header {}; if its numbers have decimal commas, save it with semicolons",
                record.len(),
                header.len()
            );
            // Under the nameless first column of a Markdown table, it would be left out in silence.
            ensure!(
                record.len() > 1 || !header[0].is_empty() || !record[0].contains(char::is_numeric),
                "line {line} is no row of the table; mend or remove it"
            );
            let texts: Vec<_> = record.iter().map(|text| with_point(text, has_decimal_comma)).collect();
            rows.add(line, &header.iter().zip(texts.iter().map(|text| &**text)).collect::<Vec<_>>())?;
        }
    }
    rows.finish().map(Some)
}

/// The losses in the header of the text's table, if that has a row.
pub fn losses(text: &str, hints: &Hints) -> Vec<String> {
    let Some(mut records) = find_table(text, hints).map(|table| table.records().flatten()) else {
        return Vec::new();
    };
    let Some(((_, header), (_, row))) = records.next().zip(records.next()) else { return Vec::new() };
    let filled = header.iter().zip(&row).filter(|(_, text)| cell::Reading::parse(text).is_some());
    filled.map(|(name, _)| name.to_owned()).filter(|name| names::is_loss(name)).collect()
}

/// The first line that names a step column and has a step below it, or else the first that names one.
fn find_table<'a>(text: &'a str, hints: &Hints) -> Option<Table<'a>> {
    let (mut rest, mut fallback) = (text, None);
    for (first_line, line) in (1..=MOST_TITLE_LINES).zip(text.split_inclusive('\n')) {
        for delimiter in DELIMITERS.into_iter().filter(|_| line.len() <= LONGEST_HEADER) {
            let table = Table { text: rest, first_line, delimiter };
            let header = Table { text: line, ..table }.records().next().and_then(Result::ok);
            let Some((_, header)) = header.filter(|(_, header)| header.len() > 1) else { continue };
            let Some(column) = step_column(&header, hints) else { continue };
            let is_step =
                |text: &str| cell::step(&text.replace(',', ".")).is_some() || GROUPED.is_match(text);
            let below = table.records().nth(1).and_then(Result::ok);
            // A sentence with the word "step" in it also splits at spaces.
            let numbers = |row: &StringRecord| row.iter().filter_map(cell::Reading::parse).count();
            let fits = |below: &StringRecord| {
                delimiter != b' '
                    || (below.len() == header.len()
                        && numbers(&header) == 0
                        && 2 * numbers(below) >= below.len())
            };
            if below.is_some_and(|(_, below)| below.get(column).is_some_and(is_step) && fits(&below)) {
                return Some(table);
            }
            fallback = fallback.or((delimiter != b' ').then_some(table));
        }
        rest = &rest[line.len()..];
    }
    fallback
}

fn step_column(header: &StringRecord, hints: &Hints) -> Option<usize> {
    let ranks = header.iter().enumerate().filter_map(|(column, name)| Some((hints.step_rank(name)?, column)));
    ranks.min().map(|(_, column)| column)
}

fn check_header(header: &StringRecord, line: usize) -> Result<()> {
    let mut seen = HashSet::new();
    match header.iter().find(|name| !name.is_empty() && !seen.insert(name.to_lowercase())) {
        Some(name) => bail!("the header on line {line} has {name} twice; rename one of them"),
        None => Ok(()),
    }
}

impl<'a> Table<'a> {
    /// The rows that are not blank, with their line numbers.
    fn records(self) -> impl Iterator<Item = Result<(usize, StringRecord)>> + 'a {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(self.delimiter).has_headers(false).flexible(true);
        let records = builder.from_reader(self.text.as_bytes()).into_records().map(move |record| {
            let record = record?;
            let position = record.position().cloned().unwrap_or_else(csv::Position::new);
            // The position is that of the blank lines before the record.
            let skipped =
                self.text.bytes().skip(position.byte() as usize).take_while(|&byte| byte == b'\n').count();
            let cells = record.iter().map(|text| text.trim().trim_matches('"'));
            let cells = cells.filter(|&text| self.delimiter != b' ' || !["", "#"].contains(&text));
            Ok((self.first_line + position.line() as usize - 1 + skipped, cells.collect::<StringRecord>()))
        });
        let is_rule = |text: &str| text.chars().all(|letter| "-:=".contains(letter));
        records.filter(move |record| !matches!(record, Ok((_, record)) if record.iter().all(is_rule)))
    }

    fn has_decimal_comma(self) -> Result<bool> {
        let (mut comma, mut point, mut unclear) = (None, None, None);
        for record in self.records().skip(1) {
            let (line, record) = record?;
            for text in &record {
                let evidence = match text.contains(',') {
                    true if AMBIGUOUS.is_match(text) => &mut unclear,
                    true if WITH_COMMA.is_match(text) => &mut comma,
                    _ if point.is_none() && WITH_POINT.is_match(text) && !AMBIGUOUS.is_match(text) => {
                        &mut point
                    }
                    _ => continue,
                };
                evidence.get_or_insert_with(|| (line, text.to_owned()));
            }
        }
        match (comma, point, unclear) {
            (Some((comma, _)), Some((point, _)), _) => {
                bail!(
                    "line {comma} has a decimal comma, and line {point} a decimal point; use one of them throughout"
                )
            }
            (None, None, Some((line, text))) if self.delimiter != b';' => bail!(
                "the comma in {text} on line {line} may mark decimals or thousands; save the file with decimal points"
            ),
            (comma, point, unclear) => Ok(comma.is_some() || (point.is_none() && unclear.is_some())),
        }
    }
}

/// The number with a decimal point, and without marks for thousands.
fn with_point(text: &str, has_decimal_comma: bool) -> Cow<'_, str> {
    match has_decimal_comma {
        true if WITH_COMMA.is_match(text) || GROUPED.is_match(text) => {
            text.replace('.', "").replace(',', ".").into()
        }
        false if text.contains(',') && (WITH_POINT.is_match(text) || GROUPED.is_match(text)) => {
            text.replace(',', "").into()
        }
        _ => text.into(),
    }
}
