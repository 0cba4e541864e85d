//! The command line, and which command it runs.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use super::common::{FAILED, FAULTY, pool_name, warn};
use super::{
    block, cache, cancel, config, disable, doctor, enable, forget, health, install_shims, metrics, mode,
    pause, repack, report, shell, simulate, status, storm, top,
};
use crate::config::Places;
use crate::policy::pool::Pool;
use crate::setup::Setup;
use crate::shim::{cgi, command as under_ticket, net};

/// Keeps a git server responsive under a storm of clones.
#[derive(Parser)]
#[command(name = "git-throttle", bin_name = "git-throttle", version, max_term_width = 100)]
#[command(after_help = "To see it work: git-throttle storm. The manual: man git-throttle")]
pub struct Cli {
    /// The config file, TOML or *.properties [env: GIT_THROTTLE_CONFIG]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The folder of the shared pool [env: GIT_THROTTLE_STATE_DIR]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Put git-throttle in front of a server, or list the servers here
    Enable(enable::Arguments),
    /// Undo what enable did
    Disable(disable::Arguments),
    /// Show the pools: limits and why, who runs, who waits
    Status(status::Arguments),
    /// Watch the pools live
    Top,
    /// Show what happened, who used the machine, and what to do about it
    Report(report::Arguments),
    /// Check whether this server is really protected
    Doctor(doctor::Arguments),
    /// Show every setting in force and where it came from
    Config(config::Arguments),
    /// Print Prometheus metrics
    Metrics(metrics::Arguments),
    /// Print a line for HAProxy's agent check
    Health,
    /// Show the mode, or switch to enforce, observe or off
    Mode(mode::Arguments),
    /// Let running work finish, and make new work queue; or do so around a command
    Pause(pause::Arguments),
    /// End a pause
    Resume,
    /// End work that runs or waits
    Cancel(cancel::Arguments),
    /// Refuse a client, a range of addresses, a repository, a user agent or a class
    Block(block::BlockArguments),
    /// Lift a block
    Unblock(block::UnblockArguments),
    /// Erase a client or a repository from the history, the log and the state
    Forget(forget::Arguments),
    /// Show or clear the pack cache
    Cache(cache::Arguments),
    /// Repack a repository with a bitmap, as its owner and under a ticket
    Repack(repack::Arguments),
    /// Run any command under a ticket
    Run {
        /// The pool to take the ticket from
        #[arg(long, value_name = "NAME", default_value = "hosting", value_parser = pool_name())]
        pool: Pool,
        /// The command and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Run a CGI program such as cgit under a ticket, and refuse in HTTP
    Cgi {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        command: Vec<OsString>,
    },
    /// Serve SSH_ORIGINAL_COMMAND if it is a git service, as sshd's ForceCommand
    Shell(shell::Arguments),
    /// Take a ticket for a pack, as git's uploadpack.packObjectsHook
    PackObjectsHook {
        /// The command that builds the pack; git supplies it
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Make a folder of shims, ready for PATH or GIT_EXEC_PATH
    InstallShims(install_shims::Arguments),
    /// Run a load test with real clones, throttled beside unthrottled
    Storm(storm::Arguments),
    /// Replay samples from standard input through the real controller
    Simulate(simulate::Arguments),
    /// Print completions for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// The commands as `--help` lists them.
const GROUPS: [(&str, &str); 4] = [
    ("Every day", "status top report doctor"),
    ("Taking charge", "mode pause resume cancel block unblock forget cache repack"),
    ("Setting up", "enable disable config storm metrics health"),
    (
        "Plumbing, for servers and scripts",
        "run cgi shell pack-objects-hook install-shims simulate completions",
    ),
];

/// Clap has no headings for subcommands.
fn with_groups(cli: clap::Command) -> clap::Command {
    let mut list = String::new();
    for (heading, names) in GROUPS {
        list += &format!("{heading}:\n");
        for command in names.split(' ').filter_map(|name| cli.find_subcommand(name)) {
            list += &format!("  {:<18} {}\n", command.get_name(), command.get_about().unwrap_or_default());
        }
        list += "\n";
    }
    cli.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{list}Options:\n{{options}}{{after-help}}"
    ))
}

/// Returns the exit status.
pub fn main(argv: Vec<OsString>) -> u8 {
    let matches = with_groups(Cli::command()).try_get_matches_from(argv);
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print().and_then(|()| io::stdout().flush());
            return if error.use_stderr() { FAULTY } else { 0 };
        }
    };
    let places = || Places::new(cli.config.clone(), cli.state_dir.clone());
    match cli.command {
        Command::Run { pool, command } => under_ticket::run(command, pool, places()),
        Command::Cgi { command } => cgi::run(command, places()),
        Command::Shell(arguments) => {
            shell::run(&arguments, Places::ignoring_environment(cli.config, cli.state_dir))
        }
        Command::PackObjectsHook { command } => net::run(command, places()),
        ref command => {
            crate::sys::fd::plug_closed_streams();
            crate::sys::signal::shield();
            let mut out = io::BufWriter::new(io::stdout());
            let status = operate(command, &cli, Setup::load(places()), &mut out);
            let flushed = out.flush();
            match (status, flushed) {
                (Ok(status), Ok(())) => status,
                (Err(error), _) => complain(command, &error),
                (Ok(_), Err(error)) => complain(command, &error.into()),
            }
        }
    }
}

fn operate(command: &Command, cli: &Cli, setup: Setup, out: &mut impl Write) -> Result<u8> {
    use Command::{Block, Cache, Cancel, Pause, Report, Resume, Status, Top, Unblock};
    let is_about_the_pool = matches!(
        command,
        Status(_) | Top | Report(_) | Cache(_) | Pause(_) | Resume | Cancel(_) | Block(_) | Unblock(_)
    );
    let is_about_every_account = matches!(command, Cache(arguments) if arguments.clears());
    if is_about_every_account {
        setup.ensure_has_paths()?;
    } else if is_about_the_pool || matches!(command, Command::Health) {
        setup.ensure_reaches_git()?;
    }
    let could_mislead = match command {
        // From a timer, a warning at every run would be noise.
        Command::Metrics(_) => !setup.state_dir.exists() && !nix::unistd::geteuid().is_root(),
        _ => is_about_the_pool && !is_about_every_account,
    };
    if could_mislead && let Some((account, other)) = setup.other_pools().first() {
        warn(format_args!(
            "{} is another account's pool; to reach it, run this as {account}",
            other.display()
        ));
    }
    match command {
        Command::Config(arguments) => return config::run(arguments, &setup, cli.state_dir.is_some(), out),
        Command::Doctor(arguments) => return doctor::run(arguments, &setup, out),
        Command::Simulate(arguments) => return simulate::run(arguments, &setup, out),
        Command::Repack(arguments) => return repack::run(arguments, &setup),
        Command::Status(arguments) => status::run(arguments, setup, out),
        Command::Report(arguments) => report::run(arguments, &setup, out),
        Command::Enable(arguments) => enable::run(arguments, &setup, out),
        Command::Disable(arguments) => disable::run(arguments, &setup, out),
        Command::Top => top::run(setup),
        Command::Metrics(arguments) => metrics::run(arguments, setup, out),
        Command::Health => health::run(setup, out),
        Command::Pause(arguments) => return pause::pause(arguments, &setup, out),
        Command::Mode(arguments) => mode::run(arguments, setup, out),
        Command::Resume => pause::resume(&setup, out),
        Command::Cancel(arguments) => cancel::run(arguments, &setup, out),
        Command::Block(arguments) => block::block(arguments, &setup, out),
        Command::Unblock(arguments) => block::unblock(arguments, &setup, out),
        Command::Forget(arguments) => forget::run(arguments, &setup, out),
        Command::Cache(arguments) => cache::run(arguments, setup, out),
        Command::InstallShims(arguments) => install_shims::run(arguments, &setup, out),
        Command::Storm(arguments) => storm::run(arguments, &setup, out),
        Command::Completions { shell } => {
            // clap_complete panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "git-throttle", &mut script);
            Ok(out.write_all(&script)?)
        }
        Command::Run { .. } | Command::Cgi { .. } | Command::Shell(_) | Command::PackObjectsHook { .. } => {
            unreachable!("these exec")
        }
    }
    .map(|()| 0)
}

/// A command that only shows something may have its reader leave, as `head` does. Any other has then been cut short, perhaps
/// before it could say that it has failed.
fn complain(command: &Command, error: &anyhow::Error) -> u8 {
    use Command::{Cache, Completions, Config, Health, Metrics, Report, Simulate, Status, Top};
    let only_shows = match command {
        Cache(arguments) => !arguments.clears(),
        _ => matches!(
            command,
            Status { .. }
                | Top
                | Report { .. }
                | Config { .. }
                | Metrics { .. }
                | Health
                | Simulate { .. }
                | Completions { .. }
        ),
    };
    if only_shows
        && error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
    {
        return 0;
    }
    warn(format_args!("{error:#}"));
    FAILED
}
