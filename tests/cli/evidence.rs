//! No command passes what it has not looked at, and no flag is ignored in silence.

use crate::harness::Folder;

#[test]
fn inference_under_another_split_has_nothing_to_compare() {
    let folder = Folder::new();
    for model in ["llama-nano", "resnet-nano"] {
        folder.pass(&format!(
            "train --model {model} --model-action inference --num-steps 4 --generate-log {model}"
        ));
        let command = format!("train --compare-log {model} --allow rounding --microbatch-size 2");
        folder.refuse(&format!("{command} --inject bit-flip@3"), "no gradient to compare");
    }
}

#[test]
fn an_initial_state_is_no_evidence_of_training() {
    let folder = Folder::new();
    folder.pass("train --model lenet --num-steps 2 --generate-log log");
    folder.pass("compare log log --steps 0");
    folder.refuse("compare log log --ignore *", "nothing was compared");
}

#[test]
fn a_loss_must_be_compared_over_all_of_the_range() {
    let folder = Folder::new();
    let late = |loss| format!("step,acc,loss\n1,1,\n2,1,\n3,1,\n4,1,{loss}\n");
    folder.write("a.csv", late(1));
    folder.write("b.csv", late(2));
    folder.refuse("compare a.csv b.csv --steps 1..3", "holds no loss");
    folder.refuse("compare a.csv a.csv --steps 1..4", "pass --steps 4..4");
    folder.pass("compare a.csv b.csv --steps 1..3 --ignore loss");

    folder.write("state.json", r#"{"log_history": [{"step": 4, "acc": 1}]}"#);
    for sides in ["a.csv state.json", "state.json a.csv"] {
        folder.refuse(&format!("compare {sides} --steps 4"), "(loss)");
        folder.pass(&format!("compare {sides} --steps 4 --ignore loss"));
    }
}

#[test]
fn other_metrics_do_not_stand_in_for_a_loss() {
    let folder = Folder::new();
    let row = |step| format!("{step},{},1\n", if (4..38).contains(&step) { "" } else { "1" });
    folder.write("hole", "step,loss,val_loss\n".to_owned() + &(1..=40).map(row).collect::<String>());
    folder.refuse("compare hole hole --steps 10..20", "holds no loss");
    folder.refuse("compare hole hole --steps 1..40", "pass --steps 1..3");

    folder.write("both.csv", "step,loss,eval_loss\n1,1,1\n");
    folder.write("state.json", r#"{"log_history": [{"step": 1, "loss": 1}]}"#);
    folder.refuse("compare both.csv state.json", "(eval_loss)");
    folder.pass("compare state.json both.csv");
    folder.write("broken.csv", "step,loss,grad_norm\n1,1,nan\n");
    folder.refuse("compare state.json broken.csv", "grad_norm");
}

#[test]
fn a_breakdown_between_the_steps_that_the_reference_logs_is_no_pass() {
    let folder = Folder::new();
    let rows = |steps: &mut dyn Iterator<Item = u32>, broken: std::ops::Range<u32>, column| {
        let row = |step| {
            let mut cells = ["1"; 2];
            cells[column] = if broken.contains(&step) { "nan" } else { "1" };
            format!("{step},{}\n", cells.join(","))
        };
        "step,loss,grad_norm\n".to_owned() + &steps.map(row).collect::<String>()
    };
    folder.write("sparse", rows(&mut [10, 20, 30].into_iter(), 0..0, 0));
    for (broken, column, code) in
        [(0..0, 0, 0), (31..40, 0, 2), (15..16, 0, 2), (15..16, 1, 0), (31..40, 1, 2)]
    {
        folder.write("dense", rows(&mut (1..40), broken.clone(), column));
        for sides in ["sparse dense", "dense sparse"] {
            assert_eq!(folder.run(&format!("compare {sides}")).code, code, "{broken:?} in column {column}");
        }
    }
}

#[test]
fn a_stray_byte_matters_only_in_a_name_that_is_compared() {
    let folder = Folder::new();
    folder.write("clean", "step,loss\n1,2\n");
    folder.write("titled", b"# M\xfcller\x92s run\nstep,loss,time \xb5s\n1,2,3\n");
    folder.write("named", b"# A run\nstep,loss,pr\xe9cision\n1,2,3\n");
    folder.pass("compare clean titled");
    folder.refuse("compare named named", "line 2 is not UTF-8 text; save the file as UTF-8");
    folder.pass("compare named named --ignore pr*");
    folder.write("text", b"One line.\r\nCaf\xe9.\r\n");
    folder.refuse("train --data text", "line 2 is not UTF-8 text; save the file as UTF-8");
}

#[test]
fn a_flag_without_effect_gets_a_warning_and_no_error() {
    let folder = Folder::new();
    let train = "train --model lenet --num-steps 2";
    folder.pass(&format!("{train} --generate-log log --save-checkpoint saved.safetensors"));
    folder.write("table", "step,loss\n1,2\n");
    for (command, flags, use_for_them) in [
        (train, "--shuffled", "--check-health"),
        (train, "--max_grad_norm=5", "--check-health"),
        (train, "--check-frequency 5", "--generate-log new --force"),
        (train, "--force", "--generate-log new"),
        ("train --model lenet --generate-log new --force", "--check-step 3 --num-steps 2", "--check-step 2"),
        ("train --num-steps 1", "--momentum 0.5", "--optimizer sgd"),
        ("train --num-steps 1 --lr 0.1", "--model-action inference", ""),
        ("check saved.safetensors", "--max-loss 3", ""),
        ("check table", "--max-grad-norm 3", ""),
        ("check log --range fp16", "--loss-jump 3", ""),
        ("compare saved.safetensors saved.safetensors", "--keep-going", ""),
        ("compare table table", "--allow rounding", ""),
    ] {
        let warns = |more: &str| {
            let output = folder.command(&format!("{command} {more}")).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stderr).unwrap().contains("has no effect")
        };
        assert!(warns(flags), "{command} {flags}");
        let with_a_use = match use_for_them {
            "" => String::new(),
            "--check-step 2" => "--check-step 2 --num-steps 2".into(),
            _ => format!("{flags} {use_for_them}"),
        };
        assert!(!warns(&with_a_use), "{command} {with_a_use}");
    }
}
