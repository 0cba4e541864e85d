//! Limit, running, queued and CPU over time, as SVG: one panel for each contender.

use crate::run::Point;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 110.0;
const LEFT: f64 = 40.0;
const STEP: f64 = HEIGHT + 50.0;
const LINES: [(&str, &str); 4] =
    [("cpu", "#bbbbbb"), ("queued", "#e69f00"), ("limit", "#0072b2"), ("running", "#009e73")];

fn label(x: f64, y: f64, anchor: &str, colour: &str, text: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' text-anchor='{anchor}' fill='{colour}'>{text}</text>\n")
}

pub fn svg(title: &str, traces: &[(&str, &[Point])]) -> String {
    let points = || traces.iter().flat_map(|(_, trace)| trace.iter());
    let end = points().map(|point| point.seconds).fold(1.0, f64::max);
    let top = points()
        .map(|point| (point.running + point.queued).max(point.limit.unwrap_or(0) as usize))
        .max()
        .unwrap_or(1) as f64;
    let (width, height) = (WIDTH + 2.0 * LEFT + 10.0, STEP * traces.len() as f64 + 30.0);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    svg += &label(LEFT, 18.0, "start", "black", title);
    for (index, (name, colour)) in LINES.iter().enumerate() {
        svg += &label(LEFT + WIDTH - 60.0 * index as f64, 18.0, "end", colour, name);
    }
    for (index, (name, trace)) in traces.iter().enumerate() {
        let y = 50.0 + STEP * index as f64;
        svg += &format!(
            "<rect x='{LEFT}' y='{y}' width='{WIDTH}' height='{HEIGHT}' fill='none' stroke='#dddddd'/>\n"
        );
        svg += &label(LEFT, y - 6.0, "start", "black", name);
        svg += &label(LEFT - 4.0, y + 10.0, "end", "black", &top.to_string());
        svg += &label(LEFT + WIDTH + 4.0, y + 10.0, "start", "gray", "100%");
        for quarter in [0.0, 0.25, 0.5, 0.75, 1.0] {
            svg += &label(
                LEFT + WIDTH * quarter,
                y + HEIGHT + 14.0,
                "middle",
                "gray",
                &format!("{:.0} s", end * quarter),
            );
        }
        for (line, (_, colour)) in LINES.iter().enumerate() {
            let place = |point: &Point| {
                let counts =
                    [Some(point.queued as f64), point.limit.map(f64::from), Some(point.running as f64)];
                let share = if line == 0 { point.cpu } else { counts[line - 1]? / top };
                Some(format!("{:.0},{:.0} ", LEFT + WIDTH * point.seconds / end, y + HEIGHT * (1.0 - share)))
            };
            let path: String = trace.iter().filter_map(place).collect();
            svg += &format!("<polyline points='{path}' fill='none' stroke='{colour}' stroke-width='1.5'/>\n");
        }
    }
    svg + "</svg>\n"
}
