//! A draw's repositories, laid out on one server.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::draw::{Draw, Repository, Request};
use super::job::Job;
use super::templates::{State, Templates, link, link_files};

fn name(index: usize) -> String {
    format!("project-{index}.git")
}

/// The folder that the request with this `number` goes to. Each push has an empty repository of its own, since git does
/// less for objects that it has, and the cost of a push would then depend on which others came first.
pub fn name_for(number: usize, request: &Request) -> String {
    if request.job == Job::Push { format!("pushed-{number}.git") } else { name(request.repository) }
}

/// What `request` finds in its repository.
pub fn state_for<'a>(draw: &Draw, templates: &'a Templates, request: &Request) -> &'a State {
    let repository = &draw.repositories[request.repository];
    let template = templates.of(repository);
    &template.states[if repository.moves { request.moves } else { 0 }]
}

pub fn lay_out(draw: &Draw, templates: &Templates, root: &Path) -> Result<()> {
    for (index, repository) in draw.repositories.iter().enumerate() {
        let path = root.join(name(index));
        copy(repository, &templates.of(repository).states[0], &path)?;
        if let Some(parent) = repository.fork_of {
            fs::create_dir_all(path.join("objects/info"))?;
            fs::write(path.join("objects/info/alternates"), format!("../../{}/objects\n", name(parent)))?;
        }
    }
    for (number, request) in draw.requests.iter().enumerate().filter(|(_, request)| request.job == Job::Push)
    {
        let path = root.join(name_for(number, request));
        fs::create_dir_all(path.join("objects"))?;
        fs::create_dir(path.join("refs"))?;
        fs::write(path.join("HEAD"), "ref: refs/heads/main\n")?;
        fs::write(path.join("config"), "[core]\nbare = true\n")?;
    }
    Ok(())
}

/// Gives the repositories that move their commits and force-pushes, up to so many `moves`.
pub fn move_on(draw: &Draw, templates: &Templates, root: &Path, moves: usize) -> Result<()> {
    for (index, repository) in draw.repositories.iter().enumerate().filter(|(_, repository)| repository.moves)
    {
        copy(repository, &templates.of(repository).states[moves], &root.join(name(index)))?;
    }
    Ok(())
}

fn copy(repository: &Repository, state: &State, path: &Path) -> Result<()> {
    if repository.fork_of.is_none() {
        return Ok(link_files(&state.path, path)?);
    }
    fs::create_dir_all(path)?;
    for part in ["HEAD", "config", "packed-refs", "refs"] {
        link(&state.path.join(part), &path.join(part))?;
    }
    Ok(())
}
