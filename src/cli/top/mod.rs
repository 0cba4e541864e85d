//! `top`: the snapshot, live, with its recent history.

mod order;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Paragraph, RenderDirection, Row, Sparkline, Table, TableState};
use ratatui::{DefaultTerminal, Frame};

use super::view::{self, Group, fit};
use crate::control::snapshot::{Observer, Snapshot};
use crate::setup::Setup;
use crate::sys::fd;
use crate::text;
use order::Order;

const REFRESH: Duration = Duration::from_secs(1);
const KEPT: usize = 400;
const CHARTS: [(&str, Color); 4] =
    [("limit", Color::Blue), ("running", Color::Green), ("queued", Color::Yellow), ("cpu %", Color::Magenta)];

#[derive(Default)]
struct Trend {
    /// The newest first, one value for each of [`CHARTS`].
    points: VecDeque<[u64; 4]>,
    last_change: Option<(Instant, String)>,
}

#[derive(Default)]
struct Screen {
    trends: BTreeMap<&'static str, Trend>,
    /// Which pool the charts show.
    chosen: usize,
    /// The client, repository and class of the selected row.
    selected: Option<[String; 3]>,
    asking: Option<Order>,
    /// What came of the last order.
    result: Option<String>,
}

pub fn run(setup: Setup) -> Result<()> {
    ensure!(io::stdout().is_terminal(), "top needs a terminal; in a script, use `git-throttle status`");
    let mut terminal = ratatui::try_init()?;
    let result = watch(&mut terminal, &setup);
    // Both fail if the terminal has gone, which ratatui's own clean-up would report with a panic.
    let _ = terminal.show_cursor();
    let _ = ratatui::try_restore();
    std::mem::forget(terminal);
    result
}

fn watch(terminal: &mut DefaultTerminal, setup: &Setup) -> Result<()> {
    let mut observer = Observer::new(setup.clone(), true);
    let stop = super::common::stop_flag()?;
    let mut screen = Screen::default();
    loop {
        let snapshot = observer.snapshot()?;
        screen.remember(&snapshot);
        let next = Instant::now() + REFRESH;
        terminal.draw(|frame| screen.draw(frame, &snapshot))?;
        while Instant::now() < next {
            if stop.load(Ordering::Relaxed) || fd::abandoned(fd::STDOUT) {
                return Ok(());
            }
            if !event::poll(Duration::from_millis(100))? {
                continue;
            }
            if let Event::Key(key) = event::read()? {
                let is_interrupt =
                    key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL);
                if is_interrupt || !screen.press(key.code, &snapshot, setup) {
                    return Ok(());
                }
            }
            terminal.draw(|frame| screen.draw(frame, &snapshot))?;
        }
    }
}

fn coloured(colour: Color) -> Style {
    if view::colour_is_wanted() { Style::new().fg(colour) } else { Style::new() }
}

fn rows(snapshot: &Snapshot) -> Vec<Group<'_>> {
    view::groups(snapshot.pools.values().flat_map(|pool| pool.holders.iter().chain(&pool.waiters)))
}

impl Screen {
    fn position(&self, rows: &[Group]) -> Option<usize> {
        rows.iter().position(|row| {
            self.selected.as_ref().is_some_and(|names| *names == [row.client, row.repo, row.class])
        })
    }

    /// Returns false to quit.
    fn press(&mut self, key: KeyCode, snapshot: &Snapshot, setup: &Setup) -> bool {
        let rows = rows(snapshot);
        let position = self.position(&rows);
        let select = |index: usize| {
            rows.get(index).or(rows.last()).map(|row| [row.client, row.repo, row.class].map(str::to_owned))
        };
        self.result = None;
        match (self.asking.take(), key) {
            (Some(order), KeyCode::Char('y')) => {
                self.result = Some(
                    order
                        .carry_out(setup)
                        .unwrap_or_else(|error| text::printable(format!("{error:#}").as_bytes())),
                );
            }
            (Some(_), _) => {}
            (None, KeyCode::Char('q') | KeyCode::Esc) => return false,
            (None, KeyCode::Tab) => self.chosen += 1,
            (None, KeyCode::Down | KeyCode::Char('j')) => {
                self.selected = select(position.map_or(0, |index| index + 1))
            }
            (None, KeyCode::Up | KeyCode::Char('k')) => {
                self.selected = select(position.unwrap_or(0).saturating_sub(1))
            }
            (None, KeyCode::Char(key)) => {
                self.selected = select(position.unwrap_or(0));
                self.asking = rows.get(position.unwrap_or(0)).and_then(|row| Order::for_key(key, row));
            }
            _ => {}
        }
        true
    }

    fn footer(&self) -> Line<'static> {
        match (&self.asking, &self.result) {
            (Some(order), _) => Line::from(order.question()).bold().reversed(),
            (None, Some(result)) => Line::from(result.clone()).bold(),
            (None, None) => {
                Line::from("Up, Down: select   c: cancel   b: block the client   r: block the repository")
                    .dim()
            }
        }
    }

    fn remember(&mut self, snapshot: &Snapshot) {
        let cpu = (snapshot.machine.cpu.unwrap_or(0.0) * 100.0).round() as u64;
        for (name, pool) in view::pools(snapshot) {
            let trend = self.trends.entry(name).or_default();
            let limit = u64::from(pool.limit);
            if let Some(&[before, ..]) = trend.points.front()
                && before != limit
            {
                trend.last_change = Some((Instant::now(), format!("{before} to {limit}: {}", pool.reason)));
            }
            trend.points.push_front([limit, pool.running as u64, pool.queued as u64, cpu]);
            trend.points.truncate(KEPT);
        }
    }

    fn draw(&self, frame: &mut Frame, snapshot: &Snapshot) {
        let alarms = view::alarms(snapshot)
            .into_iter()
            .map(|alarm| Line::styled(alarm, coloured(Color::Red).bold().reversed()));
        let title = Line::from(vec![
            "git-throttle  ".bold(),
            view::machine(snapshot).into(),
            "   q quits, Tab: next pool".dim(),
        ]);
        let heading: Vec<Line> = alarms
            .chain([title])
            .chain(view::budgets(snapshot, 1).into_iter().take(3).map(Line::from))
            .collect();
        // On a small terminal the charts give way to the work.
        let chart_height = if frame.area().height >= 20 && frame.area().width >= 48 { 8 } else { 0 };
        let heights =
            [heading.len() as u16, snapshot.pools.len() as u16 + 2, chart_height].map(Constraint::Length);
        let [top, pools, charts, work, footer] =
            Layout::vertical(heights.into_iter().chain([Constraint::Fill(1), Constraint::Length(1)]))
                .areas(frame.area());
        frame.render_widget(Paragraph::new(heading), top);
        frame.render_widget(pool_table(snapshot), pools);
        if let Some((name, _)) = view::pools(snapshot).nth(self.chosen % snapshot.pools.len())
            && let Some(trend) = self.trends.get(name)
        {
            draw_trend(frame, charts, name, trend);
        }
        let rows = rows(snapshot);
        let mut state = TableState::new().with_selected(self.position(&rows));
        frame.render_stateful_widget(work_table(&rows, snapshot.classes.len() > 1, work), work, &mut state);
        frame.render_widget(self.footer(), footer);
    }
}

fn pool_table(snapshot: &Snapshot) -> Table<'static> {
    let rows = view::pools(snapshot).map(|(name, pool)| {
        let counts = [pool.running, pool.queued, pool.refused as usize].map(|count| count.to_string());
        let cells = [name.into(), pool.strategy.into(), view::limit(pool)]
            .into_iter()
            .chain(counts)
            .chain([pool.reason.clone()]);
        Row::new(cells).style(if pool.queued > 0 { coloured(Color::Yellow) } else { Style::new() })
    });
    let widths = [12, 8, 5, 4, 5, 7].map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]);
    Table::new(rows, widths)
        .header(Row::new(["POOL", "STRATEGY", "LIMIT", "RUN", "QUEUE", "REFUSED", "WHY"]).bold())
}

fn draw_trend(frame: &mut Frame, area: Rect, name: &str, trend: &Trend) {
    let [caption, charts, _] = Layout::vertical([1, 6, 1].map(Constraint::Length)).areas(area);
    let change = trend.last_change.as_ref().map_or(
        "the limit has not changed while watched".into(),
        |(when, what)| {
            format!(
                "{} ago the limit went from {what}",
                text::duration(Duration::from_secs(when.elapsed().as_secs().max(1)))
            )
        },
    );
    frame.render_widget(Line::from(vec![format!("{name}: ").bold(), change.into()]), caption);
    let areas: [Rect; 4] = Layout::horizontal([Constraint::Fill(1); 4]).areas(charts);
    for (index, ((title, colour), area)) in CHARTS.into_iter().zip(areas).enumerate() {
        let values: Vec<u64> =
            trend.points.iter().take(area.width.into()).map(|point| point[index]).collect();
        let top = if title.ends_with('%') { 100 } else { values.iter().copied().max().unwrap_or(0).max(1) };
        let block = Block::bordered().title(format!(" {title} {} ", values.first().unwrap_or(&0)));
        let chart = Sparkline::default().data(values).max(top).direction(RenderDirection::RightToLeft);
        frame.render_widget(chart.style(coloured(colour)).block(block), area);
    }
}

fn work_table(groups: &[Group], has_classes: bool, area: Rect) -> Table<'static> {
    const NUMBERS: [u16; 6] = [3, 5, 4, 6, 6, 8];
    let class = if has_classes { 8 } else { 0 };
    let for_names = usize::from(area.width).saturating_sub(41 + class);
    let client = (for_names / 3).clamp(6, 24);
    let cause = if for_names >= 56 { 14 } else { 0 };
    let repo = for_names.saturating_sub(client + cause).max(10);
    let rows = groups.iter().map(|group| {
        let counts = [group.running, group.stalled, group.waiting].map(|count| count.to_string());
        let usage = [
            text::seconds(group.oldest_seconds),
            text::seconds(group.cpu_seconds),
            text::size(group.memory_bytes),
        ];
        let names = [fit(group.client, client), fit(group.repo, repo), fit(group.class, class.max(1))];
        Row::new(names.into_iter().chain(counts).chain(usage).chain(group.waiting_for.map(str::to_owned)))
    });
    let widths = [client as u16, repo as u16, class as u16]
        .into_iter()
        .chain(NUMBERS)
        .chain([cause as u16])
        .map(Constraint::Length);
    let header =
        ["CLIENT", "REPOSITORY", "CLASS", "RUN", "STALL", "WAIT", "AGE", "CPU", "MEMORY", "WAITING FOR"];
    Table::new(rows, widths).header(Row::new(header).bold()).row_highlight_style(Style::new().reversed())
}
