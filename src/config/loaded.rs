//! The config files, loaded and kept up to date.

use std::path::Path;

use super::classes::Classes;
use super::document::{Document, Fault};
use super::file::{self, ConfigFiles, Source};
use super::general::{General, Mode};
use super::gitaly;
use super::plan::{Machine, Plan};
use super::reader::{self, Reader, Setting};
use super::switch::Switch;
use super::{decode, overrides, planner, properties};
use crate::sys::folder::Folder;

#[derive(Clone, Debug)]
pub struct Config {
    source: Source,
    files: ConfigFiles,
    document: Document,
    pub general: General,
    /// The mode that the files give, and the switch that wins over it.
    written_mode: Mode,
    switch: Option<Switch>,
}

impl Config {
    pub fn load(source: Source) -> Self {
        let (files, document) = file::load(&source);
        Self::new(source, files, document)
    }

    /// From the bytes of a properties file, for the fuzzer.
    pub fn of_properties(bytes: &[u8]) -> Self {
        Self::new(
            Source::Search { user_folder: None },
            ConfigFiles::default(),
            properties::parse(&decode::text(bytes)),
        )
    }

    /// From the bytes of a TOML file, for the fuzzer.
    pub fn of_toml(bytes: &[u8]) -> Self {
        let document = super::toml::parse(&decode::text(bytes));
        Self::new(Source::Search { user_folder: None }, ConfigFiles::default(), document)
    }

    fn new(source: Source, files: ConfigFiles, mut document: Document) -> Self {
        let mut reader = Reader::new(&document);
        let general = General::read(&mut reader);
        let faults = reader.faults;
        document.faults.extend(faults);
        Self { source, files, document, written_mode: general.mode, general, switch: None }
    }

    pub fn switch(&self) -> Option<&Switch> {
        self.switch.as_ref()
    }

    /// Returns whether that is a change.
    pub fn set_switch(&mut self, switch: Option<Switch>) -> bool {
        self.general.mode = switch.as_ref().map_or(self.written_mode, |switch| switch.mode);
        std::mem::replace(&mut self.switch, switch) != self.switch
    }

    /// The mode that the files give, and `FILE:LINE` if one of them sets it.
    pub fn written_mode(&self) -> (Mode, Option<String>) {
        (self.written_mode, Reader::new(&self.document).line("mode").map(|line| self.document.place(line)))
    }

    /// Loads the file again if it has been edited, made or removed. Returns whether it was.
    pub fn refresh(&mut self) -> bool {
        let files = file::find(&self.source);
        let changed = files != self.files && !files.found.iter().any(file::Found::is_just_emptied);
        if changed {
            *self = Self::load(self.source.clone());
        }
        changed
    }

    pub fn path(&self) -> Option<&Path> {
        self.files.main.as_deref().or(self.source.named())
    }

    /// Whether root has left out paths that the clients use, so that it may be looking at another pool than theirs.
    pub fn lacks_paths(&self) -> bool {
        self.document.lacks_paths
    }

    /// A number that is the same for all processes that read the same file, whichever version of it they have read.
    pub fn identity(&self) -> u64 {
        let path = self.path().and_then(|path| std::path::absolute(path).ok()).unwrap_or_default();
        let is_unreadable = self.document.faults.iter().any(|fault| fault.line.is_none());
        crate::text::fingerprint(path.as_os_str().as_encoded_bytes()) ^ u64::from(is_unreadable)
    }

    /// Whether the file has all of `words`, found without parsing it.
    pub fn mentions(source: &Source, words: &[&str]) -> bool {
        let text = file::text(source);
        words.iter().all(|word| text.contains(word))
    }

    /// With a state `folder` to keep the result in, the classes are parsed only after an edit.
    pub fn classes(&self, folder: Option<&Folder>) -> Classes {
        let mut classes = self.unlocated_classes(folder);
        classes.faults = self.document.located(classes.faults);
        classes
    }

    fn unlocated_classes(&self, folder: Option<&Folder>) -> Classes {
        let General { throttle_commands, page_commands, unauthenticated, .. } = &self.general;
        let text = &self.document.classes;
        let commands = || [&throttle_commands[..], page_commands].concat();
        let mut classes = match folder {
            _ if text.is_empty() => Classes::default(),
            Some(folder) => Classes::load(text, &commands(), folder),
            None => Classes::parse(text, &commands()),
        };
        if let Some(rule) = unauthenticated {
            classes.append(rule.clone());
        }
        classes
    }

    /// Whether any class may have a budget. The classes are not parsed, so only a no is certain.
    pub fn has_budgets(&self) -> bool {
        self.document.classes.contains("budget")
    }

    /// What the operator should know of settings that are no faults.
    pub fn remarks(&self, settings: &[Setting]) -> Vec<Fault> {
        let mut remarks: Vec<Fault> = settings.iter().filter_map(Setting::remark).collect();
        remarks.extend(gitaly::remarks(&self.document));
        remarks.extend(overrides::of_keys(&self.document));
        remarks.extend(overrides::of_classes(&self.document, &self.unlocated_classes(None)));
        remarks.extend(overrides::of_files(&self.source, &self.files));
        remarks.extend(self.switch.iter().map(|switch| overrides::of_switch(switch, self.written_mode().1)));
        remarks
    }

    /// The file that a class's `line` is in, and its number there.
    pub fn locate(&self, line: usize) -> (Option<String>, Option<usize>) {
        let mut file = None;
        let mut line = Some(line);
        self.document.locate(&mut file, &mut line);
        (file, line)
    }

    /// The pools' rules on `machine`, with every fault of the file but those of its classes.
    pub fn plan(&self, machine: &Machine) -> Plan {
        let mut plan = planner::plan(&mut Reader::new(&self.document), &self.general, machine);
        plan.faults.extend(self.document.faults.iter().cloned());
        plan.faults.extend(reader::strays(&self.document, &[]));
        plan.faults = self.document.located(plan.faults);
        plan
    }

    /// Like [`Config::plan`], with each setting and its origin, and suggestions for misspelt keys.
    pub fn explain(&self, machine: &Machine) -> (Plan, Vec<Setting>) {
        let mut reader = Reader::recording(&self.document);
        // This only records the general settings. Their faults are in the document already.
        General::read(&mut reader);
        reader.faults.clear();
        let mut plan = planner::plan(&mut reader, &self.general, machine);
        let mut settings = reader.settings.unwrap_or_default();
        plan.faults.extend(self.document.faults.iter().cloned());
        plan.faults.extend(reader::strays(&self.document, &settings));
        plan.faults.extend(self.unlocated_classes(None).faults);
        plan.faults.sort_by_key(|fault| fault.line);
        plan.faults = self.document.located(plan.faults);
        for setting in &mut settings {
            self.document.locate(&mut setting.file, &mut setting.line);
        }
        (plan, settings)
    }
}
