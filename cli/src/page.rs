//! Pages of plots that need no script and no other file.

/// Colour-blind readers can tell these colours, Okabe and Ito's, apart.
const COLOURS: [&str; 7] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777"];
const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 220.0;

/// Holds a line's name, and its values against hours.
pub type Line = (String, Vec<(f64, f64)>);

pub fn document(title: &str, body: &str) -> String {
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>
<title>Gleaner: {}</title><style>{}</style>\n{body}</html>\n",
        escape(title),
        include_str!("page.css"),
    )
}

/// Draws lines, which break wherever points are more than `gap` hours apart. `label` names an hour on the axis.
pub fn plot(lines: &[Line], gap: f64, label: impl Fn(f64) -> String) -> String {
    let points = || lines.iter().flat_map(|(_, points)| points);
    let x_end = points().map(|it| it.0).fold(1e-9, f64::max);
    let y_ticks = ticks(points().map(|it| it.1).fold(1e-3, f64::max), 4.0);
    let y_end = y_ticks[y_ticks.len() - 1];
    let x = |value: f64| WIDTH * value / x_end;
    let y = |value: f64| HEIGHT * (1.0 - value / y_end);
    let mut parts = Vec::new();
    for tick in y_ticks {
        let y = y(tick);
        parts.push(format!("<path class=grid d='M0 {y:.1}H{WIDTH}'/><text class=y x=-8 y={y:.1}>{tick}</text>"));
    }
    for tick in hour_ticks(x_end).into_iter().filter(|tick| *tick <= x_end) {
        parts.push(format!("<text class=x x={:.1} y={}>{}</text>", x(tick), HEIGHT + 20.0, escape(&label(tick))));
    }
    let coloured: Vec<_> = lines.iter().zip(COLOURS.into_iter().cycle()).collect();
    for ((name, points), colour) in coloured.iter().rev() {
        let stretches = points.chunk_by(|before, after| after.0 - before.0 <= gap).map(|stretch| {
            let points: String = stretch.iter().map(|point| format!("{:.1},{:.1} ", x(point.0), y(point.1))).collect();
            // The empty stroke at the end makes a lone point show.
            format!("M{points}h0")
        });
        let path: String = stretches.collect();
        parts.push(format!("<path class=line stroke='{colour}' d='{path}'><title>{}</title></path>", escape(name)));
    }
    let legend =
        coloured.iter().map(|((name, _), colour)| format!("<li style='border-color:{colour}'>{}", escape(name)));
    format!(
        "<ul>{}</ul><svg role=img viewBox='-60 -10 {} {}'>{}</svg>",
        legend.collect::<String>(),
        WIDTH + 110.0,
        HEIGHT + 40.0,
        parts.concat()
    )
}

/// Returns ticks on whole days once there are several.
fn hour_ticks(hours: f64) -> Vec<f64> {
    let unit = if hours > 100.0 { 24.0 } else { 1.0 };
    ticks((hours / unit).max(1e-3), 8.0).into_iter().map(|tick| tick * unit).collect()
}

/// Returns about `count` round numbers, from zero to `highest` or beyond.
fn ticks(highest: f64, count: f64) -> Vec<f64> {
    let decade = 10f64.powf((highest / count).log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|it| it * decade * count >= highest).unwrap_or(10.0) * decade;
    (0..=(highest / step).ceil() as u32).map(|index| (f64::from(index) * step * 1e6).round() / 1e6).collect()
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\'', "&#39;").replace('"', "&quot;")
}
