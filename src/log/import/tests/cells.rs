//! Single numbers and names.

use approx::assert_relative_eq;

use super::only;
use crate::log::import::cell::Reading;
use crate::log::import::{Kind, names};

#[test]
fn every_spelling_of_nan_and_infinity_is_read() {
    let value = |text| Reading::parse(text).map(|reading| reading.value);
    for text in "nan NaN NAN -nan +nan nan(0x7ff) -nan(ind) 1.#QNAN -1.#IND00 #NUM! .nan sNaN nan%".split(' ')
    {
        assert!(value(text).unwrap().is_nan(), "{text}");
    }
    for text in "inf +Inf Infinity 1.#INF .inf ∞ 1e999".split(' ') {
        assert_eq!(value(text), Some(f64::INFINITY), "{text}");
    }
    assert_eq!([value("−Infinity"), value("nano"), value("--1")], [Some(f64::NEG_INFINITY), None, None]);
}

#[test]
fn names_tell_results_from_timings_and_counters() {
    let all =
        |names: &str, kind| names.split(',').for_each(|name| assert_eq!(names::kind(name), kind, "{name}"));
    all(
        "lm loss,num-zeros,grad_norm,val_acc_epoch,time_loss,sentiment,train_mse_step,val_ms_ssim,batch_mse,loss_time_weighted,\
         loss_mem,speed_reward,second_moment,power_loss,loss_duration,time_embedding_norm,codebook_utilization,memory_bank_sim,\
         time_decay,duration_pred_std,expert_allocated,signal_power,agent_speed,codebook/utilization,perf/accuracy,sec_struct_q3,\
         episode_duration,eval/survival_time,feet_air_time",
        Kind::Result,
    );
    all(
        "iteration-time,mem-allocated-bytes,eval_runtime,train_samples_per_second,tokens/s,_timestamp,stepTime,loss_time,it_s,\
         power/gpu,gpu_temp,timing_s/reward,step (ms),ms/batch,data,train_wall,gpu_util,max_mem,memory/max_active(%),\
         time/rollout,time to first token,time_data,charts/SPS,created_at,wall_clock,peak_mem_reserved,words per second,\
         perf/mfu,sec_per_step,step_seconds,tokens_per_sec_per_gpu,sec/step,samples/sec,time_per_episode",
        Kind::Cost,
    );
    all("epoch,lr-AdamW,learning_rate", Kind::Bookkeeping);
    let loss = |names: &str| names::find_loss(names.split(','));
    assert_eq!(
        [loss("train_loss,eval_loss,loss"), loss("val/loss,loss-scale,ce_loss"), loss("g_loss,d_loss")],
        [Some(2), Some(2), None]
    );
}

#[test]
fn a_gradient_norm_is_known_by_its_end() {
    assert_eq!(
        ["train/Grad Norm", "gnorm", "grad_norm_limit"].map(names::is_gradient_norm),
        [true, true, false]
    );
}

#[test]
fn the_last_printed_digit_has_its_worth() {
    for (text, value, worth) in
        [("12.50", 12.5, 0.01), ("12.50", 1250.0, 1.0), ("12.50", 0.5, 0.01), ("1.25e-3", 1.25e-3, 1e-5)]
    {
        assert_relative_eq!(
            Reading::parse(text).unwrap().precision.quantum(value),
            worth,
            max_relative = 1e-12
        );
    }
    let [narrow, wide] = [Reading::float32(1.0), Reading::float64(1.0)].map(|reading| reading.precision);
    assert_eq!([narrow.finer(narrow).is_float32, narrow.finer(wide).is_float32], [true, false]);
}

#[test]
fn a_whole_number_keeps_the_digits_that_a_float_drops() {
    for text in ["749931980199534315", "-749931980199534315", "7", "2.5"] {
        assert_eq!(only(&format!("step,hash\n1,{text}")).series[0].points.first().unwrap().to_string(), text);
    }
}

#[test]
fn the_interval_is_the_usual_gap_between_steps() {
    for (steps, interval) in
        [("5 10", 0), ("5 10 15", 5), ("5 5 5 10 10 15", 5), ("1 2 4 7 11 16", 3), ("1 10 20 30 31", 9)]
    {
        let text = steps.split(' ').fold("step,loss\n".to_owned(), |text, step| text + step + ",1\n");
        assert_eq!(only(&text).series[0].interval(), interval, "{steps}");
    }
}
