//! Logs as files: locked, cut back, continued and replaced.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::super::compression::Compression;
use super::*;

fn numbers(path: &std::path::Path) -> Vec<u64> {
    let (steps, outcome) = read(&fs::read(path).unwrap());
    outcome.unwrap();
    steps.iter().map(|step| step.number).collect()
}

#[test]
fn a_log_has_one_writer() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log");
    let first = Writer::create(&path, false, &header()).unwrap();
    assert!(Writer::create(&path, false, &header()).is_err());
    for error in [Writer::create(&path, true, &header()).err(), check_access(&path).err()] {
        assert!(error.unwrap().to_string().contains("another process"));
    }
    drop(first);
    assert_eq!(progress(&path), Some(Progress::CutOff));
    check_access(&path).unwrap();
}

#[test]
fn a_log_goes_on_from_any_step_wherever_it_was_cut_off() {
    let folder = tempfile::tempdir().unwrap();
    let (path, steps) = (folder.path().join("log"), steps(6));
    let whole = written(&steps);
    for length in (0..=whole.len()).rev().step_by(97) {
        let Some(last) = Reader::new(Cursor::new(whole[..length].to_vec()), "".into())
            .ok()
            .and_then(|_| read(&whole[..length]).0.pop())
        else {
            continue;
        };
        for resumed_from in 0..=last.number {
            fs::write(&path, &whole[..length]).unwrap();
            let mut writer = Writer::reopen(&path, resumed_from).unwrap();
            steps[resumed_from as usize + 1..].iter().for_each(|step| writer.step(step, false).unwrap());
            writer.finish(&Ending::FINISHED).unwrap();
            assert_eq!(numbers(&path), [0, 1, 2, 3, 4, 5]);
            assert_eq!(progress(&path), Some(Progress::Ended(Ending::FINISHED)));
        }
    }
}

#[test]
fn a_replaced_log_keeps_its_link_its_compression_and_its_permissions() {
    for compression in [Compression::Gzip, Compression::Zstd] {
        let folder = tempfile::tempdir().unwrap();
        let [plain, target, link] = ["plain", "target", "link"].map(|name| folder.path().join(name));
        fs::write(&plain, written(&steps(1))).unwrap();
        compression.compress(fs::File::open(&plain).unwrap(), &fs::File::create(&target).unwrap()).unwrap();
        fs::set_permissions(&target, fs::Permissions::from_mode(0o440)).unwrap();
        std::os::unix::fs::symlink("target", &link).unwrap();
        let magic = fs::read(&target).unwrap()[..2].to_vec();

        fs::write(replace::partial(&link), written(&steps(3))).unwrap();
        replace::replace_all(std::slice::from_ref(&link)).unwrap();
        assert!(link.is_symlink() && fs::read(&target).unwrap().starts_with(&magic));
        assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o440);
        let mut reader = Reader::open(&link).unwrap();
        assert_eq!(std::iter::from_fn(|| reader.next_step().unwrap()).count(), 3);
        assert_eq!(folder.path().read_dir().unwrap().count(), 3);
    }
}

#[test]
fn if_one_log_of_a_set_cannot_be_replaced_none_is() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["a", "b", "c"].map(|name| folder.path().join(name));
    for path in &paths {
        fs::write(replace::partial(path), "new").unwrap();
    }
    fs::write(&paths[0], "old").unwrap();
    fs::create_dir(&paths[2]).unwrap();
    assert!(replace::replace_all(&paths).is_err());
    assert_eq!((fs::read(&paths[0]).unwrap(), paths[1].exists()), (b"old".into(), false));
    assert!(paths.iter().all(|path| fs::read(replace::partial(path)).unwrap() == b"new"));
}
