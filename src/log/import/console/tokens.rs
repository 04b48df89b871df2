//! Cuts a line of console output into words, numbers and marks.

/// Each holds a piece of the line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    Word(&'a str),
    Number(Numeral<'a>),
    /// A date, a time of day, a duration such as `0:12:33`, or a version.
    Clock(&'a str),
    Mark(char),
    /// A tab, or several spaces.
    Gap,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Numeral<'a> {
    pub digits: &'a str,
    /// The letters that touch it, as in `30ms`.
    pub unit: &'a str,
    /// The 100 of `12/100`.
    pub total: Option<u64>,
}

#[derive(Clone)]
pub struct Tokens<'a> {
    line: &'a str,
    /// Where the latest token starts.
    pub start: usize,
    /// Where it ends.
    pub end: usize,
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let blanks = self.end..self.skip_bytes(self.end, |byte| byte == b' ' || byte == b'\t');
        (self.start, self.end) = (blanks.end, blanks.end);
        if blanks.len() > 1 || &self.line[blanks] == "\t" {
            return Some(Token::Gap);
        }
        let first = self.rest().chars().next()?;
        if let Some(token) = self.number() {
            return Some(token);
        }
        if first.is_alphanumeric() || first == '_' {
            self.end = self.end_of_word(self.start);
            return Some(Token::Word(&self.line[self.start..self.end]));
        }
        self.end += first.len_utf8();
        Some(Token::Mark(first))
    }
}

impl<'a> Tokens<'a> {
    pub fn new(line: &'a str) -> Self {
        Self { line, start: 0, end: 0 }
    }

    /// What follows the latest token.
    pub fn rest(&self) -> &'a str {
        &self.line[self.end..]
    }

    /// The next token that is no gap.
    pub fn next_solid(&mut self) -> Option<Token<'a>> {
        self.find(|token| *token != Token::Gap)
    }

    fn byte(&self, index: usize) -> u8 {
        self.line.as_bytes().get(index).copied().unwrap_or(0)
    }

    fn skip_bytes(&self, from: usize, is_skipped: impl Fn(u8) -> bool) -> usize {
        from + self.line.as_bytes()[from..].iter().take_while(|&&byte| is_skipped(byte)).count()
    }

    fn skip_digits(&self, from: usize) -> usize {
        self.skip_bytes(from, |byte| byte.is_ascii_digit())
    }

    /// Whether `mark` stands at `index`, with a digit after it.
    fn joins(&self, index: usize, marks: &[u8]) -> bool {
        marks.contains(&self.byte(index)) && self.byte(index + 1).is_ascii_digit()
    }

    fn end_of_word(&self, from: usize) -> usize {
        let is_letter = |letter: char| letter.is_alphanumeric() || letter == '_';
        let mut letters = self.line[from..].char_indices().peekable();
        while let Some((index, letter)) = letters.next() {
            let joins = "/.@-'".contains(letter) && letters.peek().is_some_and(|&(_, next)| is_letter(next));
            if !is_letter(letter) && !joins {
                return from + index;
            }
        }
        self.line.len()
    }

    fn number(&mut self) -> Option<Token<'a>> {
        let start = self.start;
        let follows_text = start > 0 && self.byte(start - 1).is_ascii_alphanumeric();
        let first = start + usize::from(b"+-".contains(&self.byte(start)) && !follows_text);
        let whole_end = self.skip_digits(first);
        if let Some(end) = self.end_of_clock(first, whole_end) {
            self.end = self.skip_bytes(end, |byte| byte.is_ascii_alphabetic());
            return Some(Token::Clock(&self.line[first..end]));
        }
        let end = match whole_end > first || (self.joins(first, b".") && !follows_text) {
            true => self.end_of_digits(first, whole_end),
            false => self.end_of_non_finite(first)?,
        };
        let digits = &self.line[start..end];
        if let Some((total, end)) = self.total_after(end).filter(|_| end == whole_end) {
            self.end = end;
            return Some(Token::Number(Numeral { digits, unit: "", total: Some(total) }));
        }
        let is_rate = ["/s", "/sec"].contains(&&self.line[end..self.end_of_word(end)]);
        let unit_end = match self.byte(end) {
            b'%' => end + 1,
            b'/' | b'.' | b'-' | b'@' if !is_rate => end,
            _ => self.end_of_word(end),
        };
        let unit = &self.line[end..unit_end];
        // Letters and digits in turns are a name, such as a hash.
        if end == whole_end && unit.contains(|letter: char| letter.is_ascii_digit()) {
            return None;
        }
        self.end = unit_end;
        Some(Token::Number(Numeral { digits, unit, total: None }))
    }

    fn end_of_digits(&self, first: usize, mut end: usize) -> usize {
        let is_group = |end| self.joins(end, b",") && self.skip_digits(end + 1) == end + 4;
        if end - first <= 3 {
            while is_group(end) {
                end += 4;
            }
        }
        let has_decimal_comma = self.joins(end, b",")
            && self.byte(self.skip_digits(end + 1)) != b'.'
            && !b"[(,".contains(&self.byte(first.wrapping_sub(1)));
        if self.joins(end, b".") || has_decimal_comma {
            end = self.skip_digits(end + 1);
        }
        if b"eE".contains(&self.byte(end)) {
            let exponent = end + 1 + usize::from(b"+-".contains(&self.byte(end + 1)));
            end = if self.byte(exponent).is_ascii_digit() { self.skip_digits(exponent) } else { end };
        }
        end
    }

    fn end_of_non_finite(&self, first: usize) -> Option<usize> {
        if !b"nNiI".contains(&self.byte(first)) {
            return None;
        }
        let word = &self.line[first..self.end_of_word(first)];
        let starts =
            |name: &&str| word.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
        let name = ["nan", "infinity", "inf"].into_iter().find(starts)?;
        ["", "ms", "s", "z"].contains(&&word[name.len()..]).then_some(first + name.len())
    }

    fn total_after(&self, end: usize) -> Option<(u64, usize)> {
        let skip_spaces = |from| self.skip_bytes(from, |byte| byte == b' ');
        let after = &self.line[skip_spaces(end)..];
        let first =
            skip_spaces(self.line.len() - after.strip_prefix('/').or(after.strip_prefix("of "))?.len());
        let last = self.skip_digits(first);
        Some((self.line[first..last].parse().ok().filter(|_| !self.joins(last, b"."))?, last))
    }

    fn end_of_clock(&self, first: usize, whole_end: usize) -> Option<usize> {
        let is_time = |colon| self.joins(colon, b":") && self.skip_digits(colon + 1) == colon + 3;
        let mark = self.byte(whole_end);
        if whole_end == first || !self.joins(whole_end, b":-/.") {
            return None;
        }
        let second_end = self.skip_digits(whole_end + 1);
        let is_day_and_time = mark != b'.'
            && (whole_end, second_end) == (first + 2, first + 5)
            && b" -_".contains(&self.byte(second_end))
            && self.byte(second_end + 1).is_ascii_digit()
            && is_time(second_end + 3);
        let mut end = match () {
            _ if is_time(whole_end) || (mark != b':' && self.joins(second_end, &[mark])) => whole_end,
            _ if is_day_and_time => second_end + 3,
            _ => return None,
        };
        while self.joins(end, b":-/.,_T") {
            end = self.skip_digits(end + 1);
        }
        Some(end)
    }
}
