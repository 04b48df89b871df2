//! A module uses only those above it in the table of `ARCHITECTURE.md`.

use std::path::{Path, PathBuf};

use regex::Regex;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The files of a module, without its tests, which may use any other.
fn sources(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        _ if path.file_stem().is_some_and(|name| name == "tests") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => {
            Vec::from_iter(path.extension().filter(|extension| *extension == "rs").map(|_| path.into()))
        }
    }
}

fn documented_order() -> Vec<String> {
    let page = std::fs::read_to_string(Path::new(ROOT).join("ARCHITECTURE.md")).unwrap();
    let rows = page
        .lines()
        .skip_while(|line| !line.starts_with("| Module |"))
        .take_while(|line| line.starts_with('|'));
    let first_cells = rows.filter_map(|row| row.split('|').nth(1));
    first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(String::from).collect()
}

#[test]
fn each_module_uses_only_those_above_it() {
    let (order, source) = (documented_order(), Path::new(ROOT).join("src"));
    let place = |module: &str| order.iter().position(|known| known == module);
    let (path_in_crate, mut uses) = (Regex::new(r"\bcrate::(\w*)").unwrap(), 0);
    for file in sources(&source) {
        let first_part = file.strip_prefix(&source).unwrap().iter().next().unwrap();
        let module = Path::new(first_part).file_stem().unwrap().to_str().unwrap();
        if ["lib", "main"].contains(&module) {
            continue;
        }
        let own = place(module).unwrap_or_else(|| panic!("the table lacks {module}"));
        for found in path_in_crate.captures_iter(&std::fs::read_to_string(&file).unwrap()) {
            assert!(
                place(&found[1]).is_some_and(|used| used <= own),
                "{} uses {}",
                file.display(),
                &found[0]
            );
            uses += 1;
        }
    }
    assert!(uses > 100, "only {uses} uses were found");
}
