//! The source has the shape that `docs/architecture.md` gives it.

use crate::support::*;

#[test]
fn each_folder_uses_only_those_listed_below_it() {
    let page = read(project("docs/architecture.md"));
    let table = page.split("| In `src/` |").nth(1).unwrap().split("\n\n").next().unwrap();
    let layers: Vec<&str> =
        table.lines().filter_map(|row| row.strip_prefix("| `")?.split(['/', '.']).next()).collect();
    assert_eq!(layers.len() + 1, project("src").read_dir().unwrap().count());
    for path in glob::glob(project("src/*/**/*.rs").to_str().unwrap()).unwrap().map(Result::unwrap) {
        let folder = path.strip_prefix(project("src")).unwrap().iter().next().unwrap();
        let above = &layers[..layers.iter().position(|layer| folder == *layer).unwrap()];
        for layer in above {
            assert!(!read(&path).contains(&format!("crate::{layer}::")), "{} uses {layer}", path.display());
        }
    }
}
