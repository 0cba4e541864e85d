//! Remarks on whatever wins over something in another file. Each names both files.

use super::classes::Classes;
use super::document::{Document, Fault};
use super::file::{self, ConfigFiles, Source};
use super::switch::Switch;

const KEEP_ONE: &str = "remove the one that you do not mean";

fn file_of(document: &Document, line: usize) -> Option<String> {
    let mut file = None;
    document.locate(&mut file, &mut Some(line));
    file
}

/// `None` if both lines are in one file.
fn remark(document: &Document, winner: usize, loser: usize, words: String) -> Option<Fault> {
    let fault = Fault::new(Some(winner), format!("{words} in {}", document.place(loser)), KEEP_ONE);
    let is_apart = file_of(document, winner) != file_of(document, loser);
    document.located(vec![fault]).pop().filter(|_| is_apart)
}

pub fn of_keys(document: &Document) -> Vec<Fault> {
    let all = &document.assignments;
    let overridden = all.iter().filter(|loser| loser.asked.get()).filter_map(|loser| {
        let winner =
            all.iter().rfind(|other| other.key == loser.key).filter(|winner| winner.value != loser.value)?;
        remark(document, winner.line, loser.line, format!("{} overrides the value", winner.key))
    });
    overridden.collect()
}

pub fn of_classes(document: &Document, classes: &Classes) -> Vec<Fault> {
    let overridden = classes.ignored.iter().filter_map(|loser| {
        let winner = classes.rules.iter().find(|rule| rule.name == loser.name)?;
        remark(document, winner.line, loser.line, format!("class `{}` overrides the one", winner.name))
    });
    overridden.collect()
}

/// An account's own config file is read in place of the system's.
pub fn of_files(source: &Source, files: &ConfigFiles) -> Option<Fault> {
    let system = file::find(&Source::Search { user_folder: None }).main?;
    let is_hidden = source.named().is_none() && files.main.as_ref() != Some(&system);
    let cause = format!("this file is read in place of {} and its conf.d", system.display());
    is_hidden.then(|| Fault::new(None, cause, "keep all settings in the system's files"))
}

/// `written` is where a config file sets the mode.
pub fn of_switch(switch: &Switch, written: Option<String>) -> Fault {
    let mode: &str = switch.mode.into();
    let loser = written.map_or("the default".into(), |place| format!("the value in {place}"));
    let cause = format!("`git-throttle mode` has set the mode to {mode}, which overrides {loser}");
    let fault = Fault::new(None, cause, "`git-throttle mode config` hands the choice back");
    Fault { file: Some(switch.file.display().to_string()), ..fault }
}
