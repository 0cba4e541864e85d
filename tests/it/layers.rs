//! The source has the shape that `docs/architecture.md` gives it.

use std::collections::{BTreeMap, BTreeSet};

use syn::UseTree;
use syn::visit::Visit;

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

type Module = Vec<String>;

/// The paths that a file names: those that it only passes on with `pub use`, and the rest.
#[derive(Default)]
struct Paths {
    passed_on: Vec<Module>,
    used: Vec<Module>,
}

fn leaves(tree: &UseTree, above: &[String]) -> Vec<Module> {
    let with = |name: &syn::Ident| [above, &[name.to_string()]].concat();
    match tree {
        UseTree::Path(path) => leaves(&path.tree, &with(&path.ident)),
        UseTree::Name(name) => vec![with(&name.ident)],
        UseTree::Rename(name) => vec![with(&name.ident)],
        UseTree::Glob(_) => vec![above.to_vec()],
        UseTree::Group(group) => group.items.iter().flat_map(|tree| leaves(tree, above)).collect(),
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let is_private = matches!(item.vis, syn::Visibility::Inherited);
        if is_private { &mut self.used } else { &mut self.passed_on }.extend(leaves(&item.tree, &[]));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.used.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }

    /// A file's own tests may use anything.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

/// The file that defines what `path` names in the file `from`.
fn definer(files: &BTreeMap<Module, Paths>, from: &[String], path: &[String]) -> Module {
    let mut module = from.to_vec();
    for name in path {
        let child = [&module[..], std::slice::from_ref(name)].concat();
        match name.as_str() {
            "crate" => module.clear(),
            "super" => _ = module.pop(),
            "self" => {}
            _ if files.contains_key(&child) => module = child,
            _ => {
                let source = files[&module].passed_on.iter().find(|path| path.last() == Some(name));
                return source.map_or(module.clone(), |source| definer(files, &module, source));
            }
        }
    }
    module
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut files = BTreeMap::new();
    for path in glob::glob(project("src/**/*.rs").to_str().unwrap()).unwrap().map(Result::unwrap) {
        let name = path.strip_prefix(project("src")).unwrap().with_extension("");
        let parts = name.iter().map(|part| part.to_str().unwrap().to_owned());
        let mut paths = Paths::default();
        paths.visit_file(&syn::parse_file(&read(&path)).unwrap());
        files.insert(parts.filter(|part| part != "mod" && part != "lib").collect(), paths);
    }
    let imports = |from: &Module| -> BTreeSet<Module> {
        files[from].used.iter().map(|path| definer(&files, from, path)).filter(|to| to != from).collect()
    };
    let mut left: BTreeMap<Module, BTreeSet<Module>> =
        files.keys().map(|file| (file.clone(), imports(file))).collect();
    assert!(left.values().map(BTreeSet::len).sum::<usize>() > files.len());
    // A file that imports none of the rest, or that none of them imports, is in no circle.
    while let Some(free) = left.keys().find(|&file| {
        !left[file].iter().any(|to| left.contains_key(to))
            || !left.values().any(|imports| imports.contains(file))
    }) {
        left.remove(&free.clone());
    }
    assert_eq!(Vec::from_iter(left.keys().map(|file| file.join("/"))), [""; 0]);
}
