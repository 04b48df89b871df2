//! Any trainer's console output, read as a stream. `docs/console.md` gives the rules.
//!
//! A line becomes [`tokens`], then [`fields`], then a [`record`]. The [`sheet`] keeps the records' numbers, and at the
//! end they get their [`numbering`] and become [`series`].

mod columns;
mod fields;
mod numbering;
mod record;
mod restarts;
mod series;
mod sheet;
mod tokens;
mod vocabulary;

use std::io::{BufRead, Read};
use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;

use super::crash::Crashes;
use super::{Hints, Scalars, StepFrom, regex};
use columns::Header;
use record::Record;
use sheet::Sheet;
use vocabulary::Vocabulary;

/// A progress bar may draw a whole run without one line feed, so a line is read in pieces.
const LONGEST_PIECE: u64 = 1 << 20;
/// Lines end at these, and so does each drawing of a bar.
const ENDS: [char; 3] = ['\n', '\r', '\x08'];
/// A crash leaves zeros, a table draws its bars, and a log copied from a web page has no-break spaces.
const STAND_INS: [(char, &str); 4] = [('\0', ""), ('│', "|"), ('\u{a0}', " "), ('\u{202f}', " ")];

/// The drawn part of a bar of tqdm, Keras or rich.
static BAR: LazyLock<Regex> = LazyLock::new(|| regex(r"\d+%\|[^|]*\||\[[=>.]{8,}\]|[━╸╺]{4,}( +\d+%)?"));
/// The end of a bar of tqdm, which other output may follow in the same line.
static BAR_END: LazyLock<Regex> = LazyLock::new(|| regex(r"\[\d+:\d\d[<,:][^\[\]]*(\[[^\]]*\][^\[\]]*)*\]"));

/// The name of a checkpoint often holds a loss, behind a folder that differs from run to run.
static CHECKPOINT: LazyLock<Regex> =
    LazyLock::new(|| regex(r"[^ \t,|]*\.(ckpt|pth?|safetensors|h5|hdf5|keras)(?-u:\b)"));

/// `input` is UTF-8. `None` if no lines in it repeat with results.
pub fn read(mut input: impl BufRead, hints: &Hints) -> Result<Option<Scalars>> {
    let step = hints.step_from.as_ref().and_then(StepFrom::field);
    let mut reader = Reader {
        vocabulary: Vocabulary::new(step),
        sheet: Sheet::new(hints.wants_costs),
        header: Header::default(),
        crashes: Crashes::default(),
        line: 1,
    };
    let mut bytes = Vec::new();
    while input.by_ref().take(LONGEST_PIECE).read_until(b'\n', &mut bytes)? > 0 {
        let last_end = memchr::memrchr3(b'\n', b'\r', b'\x08', &bytes).map(|index| index + 1);
        let is_cut = bytes.len() as u64 >= LONGEST_PIECE;
        let whole = last_end.filter(|_| is_cut).unwrap_or(bytes.len());
        reader.add_piece(&String::from_utf8_lossy(&bytes[..whole]))?;
        bytes.drain(..whole);
    }
    reader.add_piece(&String::from_utf8_lossy(&bytes))?;
    series::assemble(reader.sheet, hints.step_from.as_ref())
}

struct Reader {
    vocabulary: Vocabulary,
    sheet: Sheet,
    header: Header,
    crashes: Crashes,
    /// As an editor counts, which takes all drawings of a bar for one line.
    line: usize,
}

impl Reader {
    fn add_piece(&mut self, piece: &str) -> Result<()> {
        // A progress bar rewrites its line with backspaces.
        let plain = crate::text::without_controls(&piece.replace('\x08', "\r"));
        let plain = STAND_INS.iter().fold(plain, |text, &(odd, usual)| match text.contains(odd) {
            true => text.replace(odd, usual),
            false => text,
        });
        let plain = CHECKPOINT.replace_all(&plain, "|");
        for mut text in plain.split(ENDS).filter(|text| !text.is_empty()) {
            while let Some(bar) = BAR_END.find(text) {
                self.add_line(&text[..bar.end()], true)?;
                text = &text[bar.end()..];
            }
            self.add_line(text, false)?;
        }
        self.line += usize::from(piece.ends_with('\n'));
        Ok(())
    }

    fn add_line(&mut self, text: &str, is_bar: bool) -> Result<()> {
        // A script that prints its own source prints its comments too, and those may quote a log.
        if text.trim_start().starts_with("# ") {
            return Ok(());
        }
        self.sheet.crashes.extend(self.crashes.is_shown_by(text).then_some(self.line));
        let without_bar = BAR.replace(text, " | ");
        let is_bar = is_bar || without_bar != text;
        self.header.see(&without_bar, &mut self.vocabulary);
        let text = self.header.spell_out(&without_bar).map_or(without_bar, Into::into);
        match Record::new(fields::parse(&text), is_bar, &mut self.vocabulary) {
            Some(record) => self.sheet.add(self.line, record, text.contains(['=', '"', '\''])),
            None => Ok(()),
        }
    }
}
