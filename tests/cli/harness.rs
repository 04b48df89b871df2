use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

/// A scratch folder to run commands in.
pub struct Folder(tempfile::TempDir);

pub struct Answer {
    pub code: i32,
    pub json: Value,
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    /// The binary must need no variable. The one that is set keeps idle threads off the other tests' cores.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_samerun"));
        command.args(arguments.split_whitespace()).current_dir(&self.0).env_clear();
        command.env("OMP_WAIT_POLICY", "passive");
        command
    }

    /// A line of Bash, in which `$SAMERUN` is the binary.
    pub fn shell(&self, line: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-c", line]).current_dir(&self.0).env("SAMERUN", env!("CARGO_BIN_EXE_samerun"));
        command
    }

    pub fn text(&self, arguments: &str) -> String {
        String::from_utf8(self.command(arguments).output().unwrap().stdout).unwrap()
    }

    pub fn run(&self, arguments: &str) -> Answer {
        let (command, rest) = arguments.split_once(' ').unwrap_or((arguments, ""));
        answer(&mut self.command(&format!("{command} --format json {rest}")))
    }

    #[track_caller]
    pub fn pass(&self, arguments: &str) -> Value {
        let Answer { code, json } = self.run(arguments);
        assert_eq!(code, 0, "{arguments}: {json:#}");
        json
    }

    #[track_caller]
    pub fn fail(&self, arguments: &str) -> Value {
        let Answer { code, json } = self.run(arguments);
        assert_eq!(code, 1, "{arguments}: {json:#}");
        json
    }

    #[track_caller]
    pub fn refuse(&self, arguments: &str, complaint: &str) {
        self.run(arguments).assert_refused(complaint);
    }
}

impl Answer {
    #[track_caller]
    pub fn assert_refused(&self, complaint: &str) {
        let error = self.json["error"].as_str().unwrap_or_default();
        assert!(
            self.code == 2 && error.contains(complaint),
            "wanted '{complaint}': exit {}, {:#}",
            self.code,
            self.json
        );
    }
}

pub fn answer(command: &mut Command) -> Answer {
    let output = command.output().unwrap();
    let json =
        serde_json::from_slice::<Value>(&output.stdout).unwrap_or_else(|_| panic!("no JSON: {output:?}"));
    assert_eq!(json["schema"], 1);
    Answer { code: output.status.code().unwrap(), json }
}

/// Seeded choices.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % bound
    }
}
