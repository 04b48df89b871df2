//! Reading with a second thread.

use super::*;

#[test]
fn a_second_thread_changes_no_step_and_no_error() {
    let short = String::from_utf8(written(&steps(4))).unwrap();
    let with_notes =
        |length: usize| String::from_utf8(resealed(&short.replace("a note", &"a".repeat(length)))).unwrap();
    let text = with_notes(100_000);
    let late = |old: &str, new: &str| {
        let (start, end) = text.rsplit_once(old).unwrap();
        [start, new, end].concat()
    };
    // The last note stands before the last step's detail and the end.
    let malformed = format!("line {} of log is malformed", text.lines().count() - 2);
    for (text, complaint) in [
        (text.clone(), "Ok"),
        (text.replace('\n', "\r\n"), "Ok"),
        (with_notes(1 << 22), "Ok"),
        (text[..text.len() - 200].into(), "cut off after step 3"),
        (text.repeat(2), "goes on after its end"),
        (late("aa", "ab"), "does not match its seal"),
        (String::from_utf8(resealed(&late("\"gap\"", "\"novel\""))).unwrap(), &malformed),
    ] {
        let [alone, helped] = [|_: &mut Reader| {}, Reader::read_ahead].map(|prepare| {
            let (steps, ending) = read_with(text.as_bytes(), prepare);
            format!("{steps:?} {:?}", ending.map_err(|error| format!("{error:#}")))
        });
        assert!(alone == helped && helped.contains(complaint), "{complaint}");
    }
}

#[test]
fn a_long_log_is_read_ahead_to_its_end_by_another_thread() {
    struct Elsewhere(std::thread::ThreadId, Cursor<Vec<u8>>);
    impl Read for Elsewhere {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            let has_one_core = std::thread::available_parallelism()?.get() == 1;
            let is_inside = (1000..self.1.get_ref().len() as u64).contains(&self.1.position());
            assert!(has_one_core || !is_inside || std::thread::current().id() != self.0);
            self.1.read(&mut buffer[..1])
        }
    }
    let input = Elsewhere(std::thread::current().id(), Cursor::new(written(&steps(9))));
    let mut reader = Reader::new(BufReader::new(input), "log".into()).unwrap();
    reader.read_ahead();
    assert_eq!(std::iter::from_fn(|| reader.next_step().unwrap()).count(), 9);
}
