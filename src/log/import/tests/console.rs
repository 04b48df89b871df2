//! Console output.

use super::{brief, only};
use crate::log::Log;
use crate::log::import::{Format, Hints, Kind, Scalars, StepSource, Unread};

/// Three lines, in which `S` is the step and `L` the loss.
fn three(line: &str) -> String {
    [("10", "2.5"), ("20", "1.25"), ("30", "nan")]
        .map(|(step, loss)| line.replace("$S", step).replace("$L", loss) + "\n")
        .concat()
}

/// Each series that is compared.
fn compared(log: &Scalars) -> String {
    let series = log.series.iter().filter(|series| series.kind != Kind::Cost).map(|series| {
        let points = series.latest().map(|point| format!(" {}:{}", point.step, point.value));
        series.name.to_lowercase() + &points.collect::<String>()
    });
    series.collect::<Vec<_>>().join("; ")
}

fn results(text: &str) -> String {
    compared(&only(text))
}

fn with_step_from(text: &str, name: &str) -> String {
    let hints = Hints { step_from: Some(name.to_owned().into()), ..Hints::default() };
    match Log::new(std::io::Cursor::new(text.to_owned()), "file".into(), &hints) {
        Ok(Log::Foreign(nodes)) => compared(&nodes[0]),
        Ok(Log::Own(_)) => unreachable!(),
        Err(error) => format!("{error:#}"),
    }
}

const READ: &str = "loss 10:2.5 20:1.25 30:NaN";

#[test]
fn every_spelling_of_a_line_reads_the_same() {
    for line in [
        "step: $S  loss: $L",
        "step=$S, loss=$L",
        "step $S loss $L",
        "loss = $L, step = $S (0.5 sec)",
        "| iteration   $S/   90 | loss $L |",
        "iter $S: loss $L, time 30.5ms, mfu -100.00%",
        "Step $S of 90, loss is $L",
        "Loss at step $S: $L",
        "{'loss': '$L', 'global_step': $S, 'time': 0.$S}",
        "INFO {\"step\": $S, \"loss\": $L}",
        "step $S loss tensor($L, device='cuda:0', grad_fn=<MeanBackward0>)",
        "step $S loss: tensor([$L])",
        "[$S/90] loss: $L",
        "loss: $L  [ $S/60000]",
        "[$S]\tloss:$L",
        "n=$S loss=$L",
        "Train: 0 [ $S/900 ( 1%)]  Loss: $L (+nanz)  Time: 0.3$S s, 4$S.5/s",
        "  Step   GPU_mem   loss\nnoise\n  $S   4.$SG   $L",
        " 11%|█  | $S/90 [00:01<00:09, 9.1it/s]{'loss': $L}",
        "[rank0]:[job] 2026-05-19 22:08:$S,039 - root - INFO - \x1b[31mstep: $S \x1b[38;2;1;2;3mloss: $L\x1b[39m",
        "I0102 03:04:$S.123456 1399$S train.py:77] step $S, loss: $L",
        "05/$S 10:11:12 - mine - INFO - Iter(train) [ $S/90]  eta: 0:$S:33  loss: $L",
        "(Worker pid=4$S) step:$S - loss:$L - timing_s/reward:0.$S",
        "node7:47$S step $S | loss $L | 3$S.5 ms | 1,3$S tok/s | memory: 1$S.5GiB(9.1%) | 2$S W",
        "step:$S/90 loss:$L step_avg:nanms",
        "step $S | elapsed per iteration (ms): 7$S.0 | loss: $L | samples per second: 2.$S | power/gpu: 6$S.5",
        "  3%|▎  5 | 0/90 [00:00<?, ?it/s]\r 11%|█  | $S/90 [00:01<00:09,  9.1it/s, loss=$L, v_num=$S]",
        "$S/90 [==>...........] - ETA: 5s - loss: $L\x08\x08\x08",
        "step $S loss $L | eta -1h30m\nsaved, +2m13s\nSaving to /tmp/$S/loss=0.$S.pt",
        "Starting epoch 1 of 3\nstep $S | loss $L | loss_fn 3.$Sms | toks_s 1$S.5",
        "Saved 4 shards at step $S\nstep $S loss $L\nKilling subprocess 4$S\nWrote it in 3.$S seconds",
    ] {
        assert_eq!(results(&three(line)), READ, "{line}");
    }
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let clean = three("step $S loss $L");
    let source = "import torch\nval_loss = 0.0\nbest = dict(step=0, loss=9.5)\n# step 10 loss 7.5\n\
                  print(f\"step {step} loss {loss:.4f}\")\n{\n \"layers\": 2\n}\nepoch,step\n";
    let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        clean.replace('\n', "\r\n"),
        clean.trim().into(),
        clean.replace('.', ","),
        clean.replacen(' ', "\u{a0} ", 3),
        clean.replace(' ', "\u{202f}"),
        source.to_owned() + &clean,
    ];
    for bytes in
        texts.map(String::into_bytes).into_iter().chain([utf16, [b"R\xe9\n", clean.as_bytes()].concat()])
    {
        assert_eq!(brief(bytes.clone()), READ, "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn json_lines_among_other_output_are_read() {
    let log = only(&three("{\"step\": $S, \"loss\": $L}\nWarning: the cache is cold"));
    assert_eq!((compared(&log), log.format), (READ.into(), Format::Console));
}

#[test]
fn every_result_of_a_line_is_kept() {
    for (line, expected) in [
        ("step 1 Loss 2.5 (3.5) Acc@1 40.0", "loss 1:2.5; loss[1] 1:3.5; acc@1 1:40"),
        ("step 1 loss 2.5 valid's l2: 0.5", "loss 1:2.5; valid's l2 1:0.5"),
        ("step 1 loss 2.5\nRecall @[ area=all ] = 0.5", "loss 1:2.5; recall 1:0.5"),
        ("step=1, loss=2.5, lr=[0.1, 0.2]", "loss 1:2.5; lr 1:0.1; lr[1] 1:0.2"),
        (
            "step 1 | lm loss: 2.5 | number of nan iterations: 0",
            "lm loss 1:2.5; number of nan iterations 1:0",
        ),
        (
            "step 1 loss 2.5 skew nan time_loss 0.5 tokens 1.5K",
            "loss 1:2.5; skew 1:NaN; time_loss 1:0.5; tokens 1:1500",
        ),
        (
            "step 1 solved 70/100 loss 2.5 (id: 0.5) logits/min 0.25",
            "solved 1:70; loss 1:2.5; id 1:0.5; logits/min 1:0.25",
        ),
        ("x {'step': 1, 'loss': 2.5, 'val': {'loss': 3.5}}", "loss 1:2.5; val.loss 1:3.5"),
    ] {
        assert_eq!(results(line), expected);
    }
    assert_eq!(only("step 1 loss 2.5 | 0.75").unread, [Unread::NumbersWithoutName { line: 1 }]);
    let hashed = only("step 1 loss 2.5 weights_hash 0e12ab");
    assert_eq!(hashed.hash(hashed.series[1].points.first().unwrap()), Some("0e12ab"));
}

#[test]
fn a_result_outside_the_main_lines_is_compared_or_listed() {
    let main = three("step $S loss $L");
    for (line, expected) in [
        ("Test F1: 0.5", "test f1 30:0.5"),
        ("mmlu: 0.5", "mmlu 30:0.5"),
        ("Loss on validation set: nan", "loss on validation set 30:NaN"),
        ("│ test_acc │ 0.5 │", "test_acc 30:0.5"),
        ("val_loss - 0.5", "val_loss 30:0.5"),
        ("dice [np.float32(0.5), np.float32(0.25)]", "dice 30:0.5; dice[1] 30:0.25"),
        ("cifar: acc 0.75\nsvhn: acc 0.5", "acc 30:0.75 30:0.5"),
        ("val loss epoch: 3.5", "val loss epoch 30:3.5"),
    ] {
        assert_eq!(results(&format!("{main}{line}")), format!("{READ}; {expected}"));
    }
    for (lines, expected) in [
        ("val loss 3.5\n", "val loss 9:3.5"),
        (
            "iter: 1 loss: 4.5\niter: 2 loss: 3.5\niter: 3 loss: nan\n",
            "loss[earlier lines] 1:4.5 2:3.5 3:NaN",
        ),
    ] {
        assert_eq!(results(&format!("{lines}{main}step 40 loss 0.5")), format!("{expected}; {READ} 40:0.5"));
    }
    assert_eq!(only(&format!("{main}|task|acc|↑|0.5|")).unread, [Unread::NumbersWithoutName { line: 4 }]);
    assert_eq!(only(&format!("{main}sparsity 0.5")).unread, [Unread::StrayNumbers(vec!["sparsity".into()])]);
}

#[test]
fn lines_between_the_rows_of_a_table_do_not_take_its_place() {
    let rows = three("| $S | $L |\nval loss $L");
    assert_eq!(results(&format!("| step | loss |\n|---|---|\n{rows}")), format!("{READ}; val {READ}"));
    assert!(brief(format!("step,loss\n{}", three("$S,$L\nval loss $L"))).contains("line 3"));
}

#[test]
fn two_bars_within_one_step_are_both_kept() {
    let bar = |loss| {
        format!("\rVal:  50%|# | 1/2 [00:01<00:01, loss=9.5]\rVal: 100%|##| 2/2 [00:02<00:00, loss={loss}]\n")
    };
    let log = three("step $S loss $L") + &bar(0.5) + &bar(0.25);
    assert_eq!(results(&log), format!("{READ}; val loss 30:0.5 30:0.25"));
}

#[test]
fn an_evaluation_has_the_step_of_the_line_before_it_unless_it_names_one() {
    let log = "val loss 9.5\nstep 5 loss 3.5\nTest: [0/2] loss 7.5\nTest: [1/2] loss 6.5\nstep 10 loss 2.5\nval loss 8.5\n\
               validation at step 12 | loss: 5.5\nloss: 3.0\n";
    assert_eq!(
        results(log),
        "val loss 4:9.5 10:8.5; loss 5:3.5 10:2.5; test loss 5:7.5 5:6.5; validation loss 12:5.5; loss[other lines] 10:3"
    );
}

#[test]
fn steps_count_on_through_the_epochs() {
    for (log, steps) in [
        ("Epoch: [0][0/4] Loss 1.5\nEpoch: [0][2/4] Loss 1.5\nEpoch: [1][0/4] Loss 1.5\n", [0, 2, 4]),
        ("Epoch [3][2/4] loss 1.5\nEpoch [3][4/4] loss 1.5\nEpoch [5][2/4] loss 1.5\n", [10, 12, 18]),
        ("[1,  50] loss: 1.5\n[1, 100] loss: 2.5\n[2,  50] loss: 1.5\n", [50, 100, 150]),
        (
            "Epoch 1/3\n9/9 - 1s - loss: 1.5\nEpoch 2/3\n9/9 - 1s - loss: 1.5\nEpoch 3/3\n9/9 - 1s - loss: 1.5\n",
            [9, 18, 27],
        ),
        (
            "epoch 1 step 5 updates 5 loss 1.5\nepoch 1 step 9 updates 9 loss 1.5\nepoch 2 step 1 updates 11 loss 1.5\n",
            [5, 9, 11],
        ),
        ("epoch 1 loss 1.5\nepoch 2 loss 1.5\nepoch 3 loss 1.5\n", [1, 2, 3]),
        ("[batch=2/9]:\n loss: 1.5\n[batch=4/9]:\n loss: 1.6\n[batch=6/9]:\n loss: 1.7\n", [2, 4, 6]),
    ] {
        let log = only(log);
        assert_eq!(
            log.series[log.loss().unwrap()].points.iter().map(|point| point.step).collect::<Vec<_>>(),
            steps
        );
    }
}

#[test]
fn lines_without_a_step_are_counted_and_a_timestamp_is_no_step() {
    let log = only(&three("17000000$S {'loss': $L, 'epoch': 0.$S}"));
    assert_eq!(compared(&log), "loss 1:2.5 2:1.25 3:NaN; epoch 1:0.1 2:0.2 3:0.3");
    assert_eq!(log.numbering.unwrap().source, StepSource::Order);
}

#[test]
fn ranks_are_kept_apart_or_sorted() {
    let log = "[rank1]: step 1 loss 4.5\n[rank1]: step 2 loss 3.5\n[rank0]: step 1 loss 2.5\n[rank0]: step 2 loss 1.5\n";
    assert_eq!(results(log), "loss 1:2.5 2:1.5; loss[rank 1] 1:4.5 2:3.5");
    assert_eq!(
        results("step 1 loss 4.5\nstep 1 loss 2.5\nstep 2 loss 1.5\nstep 2 loss 3.5\n"),
        "loss 1:2.5 1:4.5 2:1.5 2:3.5"
    );
}

#[test]
fn what_reads_in_two_ways_is_refused_until_a_flag_settles_it() {
    let bar = |count, loss| format!("\r 10%|# | {count}/9 [00:01<00:09, loss={loss}]");
    let lagging = [bar(0, 4.5), bar(0, 3.5), bar(0, 2.5), bar(3, 2.5), bar(3, 1.5)].concat();
    for (log, complaint, name, settled) in [
        (
            three("step $S loss $L") + "step 10 loss 0.5\n",
            "line 4 goes back to step 10",
            "step",
            "loss 10:0.5 20:1.25 30:NaN",
        ),
        (
            three("a=$S b=1$S loss=$L"),
            "line 1 has no step, and both a and b count up",
            "a",
            "b 10:110 20:120 30:130; loss 10:2.5 20:1.25 30:NaN",
        ),
        (lagging, "several steps under one count", "order", "loss 1:4.5 2:3.5 3:2.5 4:1.5"),
    ] {
        let refusal = brief(log.clone());
        assert!(refusal.contains(complaint) && refusal.contains("--step-from"), "{refusal}");
        assert_eq!(with_step_from(&log, name), settled);
    }
    assert!(with_step_from(&three("step $S loss $L"), "iter").contains("they have step, loss"));
}

#[test]
fn a_run_that_never_trained_is_no_log() {
    for text in [
        "Namespace(step=0, lr=0.1, loss_scale=1024.0)\nTraining starts at step 1\nTraceback (most recent call last):\n",
        "val_loss = 0.0\nx = 1\nval_loss = 0.0\n",
        "{\n \"dropout\": 0.1,\n \"inner\": {\n  \"dropout\": 0.2\n }\n}\n",
        "step 1 took 3.5 s\nstep 2 took 3.6 s\n",
    ] {
        assert!(brief(text).contains("not a samerun log"), "{text}");
    }
}

#[test]
fn a_log_beyond_the_head_is_read_to_its_end() {
    let log = "unrelated text\r".repeat(700_000) + &three("step $S loss $L");
    assert_eq!(results(&log), READ);
}

proptest::proptest! {
    #[test]
    fn no_line_makes_the_reader_panic(text in r"(step|loss|epoch|nan|tensor|hash|ms|é|[0-9]{1,3}|[-+.,:=/|%e'()\[\]{} \n\r]| of ){0,60}") {
        _ = super::read(format!("{text}\n{text}"));
    }
}

#[test]
fn bare_numbers_on_other_lines_are_no_epoch() {
    let leg = |steps: [u32; 3]| steps.map(|step| format!("iter {step} loss {step}.5\n")).concat();
    for noise in ["return f(a[0], b[0])\nGPU 0,1,2,3,4,5", "[1, 2]\n[2, 3]", "epochs: 10\nepochs: 20"] {
        let (first, second) = noise.split_once('\n').unwrap();
        let log = format!("{first}\n{}{}{second}\n{}", leg([1, 2, 3]), leg([4, 5, 6]), leg([5, 6, 7]));
        assert_eq!(results(&log), "loss 1:1.5 2:2.5 3:3.5 4:4.5 5:5.5 6:6.5 7:7.5", "{noise}");
    }
    let with_process = [(71, 1), (71, 2), (71, 3), (71, 4), (95, 4), (95, 3), (95, 4)];
    let log = with_process.map(|(process, step)| format!("[{process}] [{step}/9] loss {step}.5\n")).concat();
    assert_eq!(results(&log), "loss 1:1.5 2:2.5 3:3.5 4:4.5");
}

#[test]
fn settings_that_a_restart_prints_again_are_no_metrics() {
    let settings = "max_grad_norm: 1.0\nmomentum: 0.9\n";
    let leg = |first: u32| format!("{settings}step {first} loss 2.5\nstep {} loss 1.5\n", first + 1);
    assert_eq!(results(&[1, 3, 5].map(leg).concat()), "loss 1:2.5 2:1.5 3:2.5 4:1.5 5:2.5 6:1.5");
    // A result that never changes is still one.
    assert!(results(&three("acc: 0.5\nsparsity: 0.25\nstep $S loss $L")).contains("acc 9:0.5 10:0.5 20:0.5"));
    assert!(results(&format!("acc: 0.5\n{}acc: 0.5\n", three("step $S loss $L"))).contains("acc"));
}

#[test]
fn a_generated_sentence_is_no_metric() {
    let with = |line: &str| only(&format!("step 1 loss 2.5\n{line}\nstep 2 loss 1.5\n"));
    let log = with("Sample: The firm said that it had a loss of 3.5 million in the year");
    assert_eq!(compared(&log), "loss 1:2.5 2:1.5");
    assert!(matches!(log.unread[..], [Unread::StrayNumbers(_)]));
    for line in ["The accuracy of the model: 0.5", "The accuracy of the model on the test set is 0.5"] {
        assert_eq!(with(line).series.len(), 2, "{line}");
    }
}

#[test]
fn a_run_that_dies_without_a_traceback_has_crashed_too() {
    for notice in [
        "run.sh: line 3:  4711 Killed                  python train.py",
        "Segmentation fault (core dumped)",
        "2026-01-02T03:04:05Z Terminated",
        "zsh: killed     python train.py",
        "srun: error: n1: tasks 0-7: Killed",
        "srun: error: n1: task 0: Exited with exit code 1",
        "[launch.py:325] ['python', 'train.py'] exits with return code = -9",
        "slurmstepd: error: *** JOB 12 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***",
        "╭──── Traceback (most recent call last) ────╮",
    ] {
        assert!(only(&(three("step $S loss $L") + notice)).failure.is_some(), "{notice}");
    }
    assert!(
        only(&(three("step $S loss $L") + "Sample: On a Segmentation fault, run gdb.")).failure.is_none()
    );
}
