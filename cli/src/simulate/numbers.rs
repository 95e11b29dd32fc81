//! Numbers as spreadsheets and dashboards write them.

const SPACES: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];
/// Grafana shortens large numbers so.
const MULTIPLES: [(&str, f64); 4] = [("K", 1e3), ("k", 1e3), ("M", 1e6), ("Mil", 1e6)];

/// A decimal mark. The other one may group thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Point,
    Comma,
}

/// Holds a cell's value with each decimal mark. It has at least one.
pub struct Readings([Option<f64>; 2]);

impl Readings {
    /// Reads a number of zero or more, which may have one of `units` after it.
    pub fn of(cell: &str, units: &[&str]) -> Option<Self> {
        let text = units.iter().find_map(|unit| cell.strip_suffix(unit)).unwrap_or(cell).trim_end();
        let multiple = MULTIPLES.iter().find_map(|(name, factor)| Some((text.strip_suffix(name)?.trim_end(), *factor)));
        let (text, factor) = multiple.filter(|_| !units.is_empty()).unwrap_or((text, 1.0));
        let values = [('.', ','), (',', '.')].map(|(decimal, grouping)| {
            parse(text, decimal, grouping).map(|value| value * factor).filter(|value| (0.0..1e14).contains(value))
        });
        (values != [None; 2]).then_some(Self(values))
    }

    pub fn with(&self, mark: Mark) -> Option<f64> {
        self.0[mark as usize]
    }

    /// Returns the value, unless it depends on the decimal mark.
    pub fn only(&self) -> Option<f64> {
        match self.0 {
            [Some(point), Some(comma)] if point != comma => None,
            [point, comma] => point.or(comma),
        }
    }

    /// Returns the decimal mark, if only one makes sense of the cell.
    pub fn shown_mark(&self) -> Option<Mark> {
        match self.0 {
            [Some(_), None] => Some(Mark::Point),
            [None, Some(_)] => Some(Mark::Comma),
            _ => None,
        }
    }
}

fn parse(text: &str, decimal: char, grouping: char) -> Option<f64> {
    let (whole, fraction) = text.split_once(decimal).unwrap_or((text, ""));
    let separator = whole.chars().find(|letter| *letter == grouping || SPACES.contains(letter));
    let Some(separator) = separator else { return text.replace(decimal, ".").parse().ok() };
    let groups: Vec<_> = whole.split(separator).collect();
    let is_grouped = (1..=3).contains(&groups[0].len())
        && !whole.starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()));
    format!("{}.{fraction}", groups.concat()).parse().ok().filter(|_| is_grouped)
}
