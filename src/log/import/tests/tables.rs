//! CSV and JSON with a column of steps.

use std::io::Write;

use super::{brief, only, read};

const CLEAN: &str = "step,loss,acc\n1,2.5,0.125\n2,1.25,\n1000,NaN,0.75\n";
const CLEAN_READ: &str = "loss 1:2.5 2:1.25 1000:NaN; acc 1:0.125 1000:0.75";

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(CLEAN.as_bytes()).unwrap();
    let texts = [
        CLEAN.into(),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace("2.5", "\"tensor(2.5, device='cuda:0')\"").replace("NaN", "np.float32(nan)"),
        CLEAN.replace(',', ";").replace('.', ","),
        format!("sep=;\n{}", CLEAN.replace(',', ";").replace('.', ",").replace("1000", "1.000")),
        format!("Loss at each step, run 3\n\n{}", CLEAN.replace('\n', "\n,,\n\n")),
        CLEAN.replace("step,loss,acc", " Global Step , LOSS ,\"Acc\""),
        CLEAN.replace("2.5", "\x1b[32m2.5\x1b[0m").replace("1000", "\"1,000\"").replace("NaN", "-nan(ind)"),
        CLEAN.replace("2.5", "\"2,5\"").replace("0.125", "\"0,125\"").replace("1.25", "\"1,25\"").replace("0.75", "\"0,75\""),
        CLEAN.replace("2,1.25,\n", "2,9,\n1000,8,7\nstep,loss\n2.0,1.25\nstep,loss,acc\n"),
        "# step  loss  acc\n1  2.5  0.125\n2  1.25  -\n1000  nan  7.5e-1\n".into(),
        "| step | loss | acc |\n|---|---|---|\n| 1 | 2.5 | 0.125 |\n| 2 | 1.25 | |\n| 1000 | nan | 0.75 |".into(),
        "tag,step,value\nloss,1,2.5\nacc,1,0.125\nloss,2,1.25\nloss,1000,nan\nacc,1000,0.75".into(),
        "A title\n{\"seed\": 3}\n{\"step\": 1, \"loss\": 2.5, \"acc\": 0.125, \"note\": \"NaN, {\"}\n\n\
         {\"step\": 2, \"loss\": 1.25, \"acc\": null}\n{\"acc\": \"0.75\", \"loss\": NaN, \"step\": 1e3}"
            .into(),
        r#"[{"_step": 1, "loss": 2.5, "acc": 0.125}, {"_step": 2, "loss": 1.25}, {"_step": 1000, "loss": "nan", "acc": 0.75}]"#.into(),
    ];
    let binary = [
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_le_bytes),
        utf16(CLEAN, u16::to_be_bytes),
        [b"R\xe9sultats\n", CLEAN.as_bytes()].concat(),
        gzip.finish().unwrap(),
        zstd::encode_all(CLEAN.as_bytes(), 1).unwrap(),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain(binary) {
        assert_eq!(brief(bytes.clone()), CLEAN_READ, "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn an_ambiguous_file_is_refused_with_its_cause_and_line() {
    for (text, complaint) in [
        ("step,loss\n1,2,5\n", "line 2 has 3 cells"),
        ("title\n\nstep;loss\n1;2,5\n\n2;2.5\n", "line 4 has a decimal comma, and line 6 a decimal point"),
        ("step\tloss\n1\t1,234\n", "1,234 on line 2 may mark decimals or thousands"),
        ("step,loss,Loss\n1,2,3\n", "line 1 has Loss twice"),
        ("step,loss\n1,2\n2,oops\n", "line 3 has oops under loss"),
        ("step,loss\n1,2\n,3\n", "line 3 has a value of loss but no step"),
        ("step,loss\n1,2\n1.5,3\n", "line 3 has 1.5 where a step number belongs"),
        ("epoch,step,loss\n0,0,3\n0,1,2\n1,0,1\n", "at line 4 the steps start again"),
        ("{\"step\": 1, \"loss\": 2}\n{\"step\": 2, \"lo", "cut off in line 2"),
        ("{\"step\": 1, \"loss\": 2}\n{\"step\" 2}\n", "line 2 is malformed"),
        ("1 2.5\n2 2.5 3\n", "line 2 is not a step and a loss"),
        ("{\"type\":\"step\",\"step\":1,\"loss\":2,\"seal\":\"x\"}\n", "edited or damaged"),
        ("step,loss,acc\n1,oops,2\n", "line 2 has oops under loss"),
        ("{\"step\": 1, \"loss\": 2}\n\n{\"step\": 2, \"loss\": \"x\"}\n", "line 3 has x under loss"),
        ("1 oops\n2 2.5\n", "line 1 has oops where a number belongs"),
        ("step,loss\n", "holds no number"),
        ("time,loss\n1,2\n", "with a column named step"),
    ] {
        assert!(brief(text).contains(complaint), "{text}: {}", brief(text));
    }
}

#[test]
fn rows_fall_to_their_runs_and_metrics() {
    for (text, expected) in [
        ("step,host,loss\n1,a,2\n1,b,3\n", "a; loss 1:2 | b; loss 1:3"),
        ("step,epoch,a - loss\n1,0,2\n", "a; loss 1:2"),
        ("step,acc,a - loss\n1,0,2\n", "acc 1:0 | a; loss 1:2"),
        ("step,epoch,a - lr,b - lr\n1,0,2,3\n", "a; lr 1:2 | b; lr 1:3"),
        ("step,lr\n1,2\n", "lr 1:2"),
        ("step,key,loss\n1,7,2\n", "key 1:7; loss 1:2"),
        ("step,key,value\n1,7,2\n", "7 1:2"),
        ("step,acc,value\n1,7,2\n", "acc 1:7; value 1:2"),
        ("step;loss\n1;1,234\n", "loss 1:1.234"),
        ("step;loss;lr\n1;2,5;1.e3\n", "loss 1:2.5; lr 1:1000"),
        ("step;loss;version\n1;2,5;1.2.3\n", "loss 1:2.5"),
        ("step,loss\n1,2\n1,3\n2,4\n2,5\n", "loss 1:2 1:3 2:4 2:5"),
        ("step,loss\n1,2\n2,3\n2,4\n", "loss 1:2 2:4"),
        ("epoch,step,loss\n0,1,2\n1,1,3\n1,2,4\n1,3,5\n1,2,6\n", "epoch 1:1 2:1 3:1; loss 1:3 2:6 3:5"),
        ("step\n1\nstep,loss\n1,2\n", "loss 1:2"),
        ("the next step\n1 2 3 4\nstep,loss\n1,2\n", "loss 1:2"),
        ("step,size\nlarge,3\nstep,loss\n1,2\n", "loss 1:2"),
    ] {
        assert_eq!(brief(text), expected, "{text}");
    }
}

#[test]
fn what_is_not_read_is_noted_unless_it_is_a_timing() {
    let node = only("step,loss,remark,date,best,epoch\n1,2,fine,today,,\n,,,,3,4\n");
    use crate::log::import::Unread::{Text, ValuesWithoutStep};
    assert_eq!(node.unread, [Text(vec!["remark".into()]), ValuesWithoutStep(vec!["best".into()])]);
    assert!(only("step,loss\n1,2\n").unread.is_empty());
}

#[test]
fn only_a_loss_written_as_null_may_be_a_nan() {
    let has_nulls = |row: &str| only(&format!("step,loss,acc\n{row}\n2,1,1\n")).has_nulls;
    assert_eq!(["1,NA,1", "1,,1", "1,1,NA", "1,1,1"].map(has_nulls), [true, false, false, false]);
}

#[test]
fn a_loss_that_is_missing_twice_at_the_end_is_a_failure() {
    let fails = |steps: &[u32], end: u32| {
        let rows =
            steps.iter().fold("step,lr,loss\n".to_owned(), |text, step| text + &format!("{step},1,2\n"));
        only(&format!("{rows}{end},1,\n"))
            .failure
            .is_some_and(|failure| failure.to_string().contains("loss ends at step"))
    };
    assert_eq!([39, 40].map(|end| fails(&[20, 25, 30], end)), [false, true]);
    assert_eq!([29, 30].map(|end| fails(&[10], end)), [false, true]);
}

#[test]
fn only_brackets_outside_strings_count_as_nesting() {
    let nested = |depth: usize| format!("{}1{}", "[".repeat(depth), "]".repeat(depth));
    let row = |value: &str| format!("{{\"step\": 1, \"loss\": 2, \"x\": {value}}}\n");
    assert!(read(row(&nested(63)).repeat(2)).is_ok());
    assert!(read(row(&format!("\"\\\"{}\"", nested(99)))).is_ok());
    let list = |item: &str, count: usize| brief(format!("{{\"step\" [{}", item.repeat(count)));
    assert!(list("[],", 1 << 21).contains("more items than the limit"));
    assert!(brief(row(&nested(64))).contains("nested deeper than the limit"));
}

#[test]
fn a_blank_among_rows_that_have_a_loss_may_be_a_nan() {
    let failure = |losses: &str| {
        let rows = (1..).zip(losses.split(',')).map(|(step, loss)| format!("{step},{loss},0.1\n"));
        only(&format!("step,loss,lr\n{}", rows.collect::<String>()))
            .failure
            .map(|failure| failure.to_string())
    };
    assert!(failure("4,3,,1").unwrap().contains("line 4 has no loss"));
    assert!(failure("4,3,2,").unwrap().contains("line 5 has no loss"));
    assert!(failure("7,,5,4,3,2").unwrap().contains("line 3 has no loss"));
    assert!(only("step,loss\n1,4\n2,3\n3,2\n4,\n5,\n").failure.is_some());
    assert_eq!([",,2,1", "4,,2,,1", "4,3,,,2,,,1"].map(failure), [None, None, None]);
}

#[test]
fn a_row_of_validation_without_an_iteration_has_that_of_the_row_before() {
    let rows = "{\"loss\": 2, \"iter\": 20, \"step\": 20}\n{\"top1\": 50, \"step\": 1}\n";
    assert_eq!(brief(rows), "loss 20:2; iter 20:20; top1 20:50");
}

#[test]
fn a_tensor_of_one_number_is_that_number() {
    assert_eq!(
        brief("step,loss\n1,tensor([1.5])\n2,\"tensor([[nan]], device='cuda:0')\""),
        "loss 1:1.5 2:NaN"
    );
    assert!(brief("step,loss\n1,\"tensor([1.5, 2.5])\"").contains("where a number belongs"));
}
