//! Medians, spreads and tables.

pub use git_throttle::load::{median, percentile};

/// The median, with the least and the most if there is more than one value.
pub fn spread(values: &[f64], decimals: usize) -> String {
    let [least, middle, most] = [0.0, 0.5, 1.0].map(|share| percentile(values.iter().copied(), share));
    if values.len() == 1 {
        return format!("{middle:.decimals$}");
    }
    format!("{middle:.decimals$} ({least:.decimals$}-{most:.decimals$})")
}

pub fn row<T: AsRef<str>>(cells: impl IntoIterator<Item = T>) {
    let cells: Vec<String> = cells.into_iter().map(|cell| cell.as_ref().to_owned()).collect();
    println!("| {} |", cells.join(" | "));
}

pub fn table(title: &str, columns: &[&str]) {
    println!("\n### {title}\n");
    row(columns);
    println!("{}|", "|---".repeat(columns.len()));
}

/// One line for a figure that has a bound.
pub fn target(what: &str, value: f64, bound: std::ops::RangeInclusive<f64>) {
    if value.is_nan() {
        return println!("- {what}: not measured");
    }
    let wanted = if bound.end().is_finite() {
        format!("at most {}", bound.end())
    } else {
        format!("at least {}", bound.start())
    };
    println!("- {what}: {value:.3} ({wanted}: {})", if bound.contains(&value) { "met" } else { "MISSED" });
}
