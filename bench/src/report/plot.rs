//! The summary plot as an SVG file, and the scale and colours that it shares with the page.

use anyhow::{Result, bail};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::format::{Body, Comparison, Document, Score, Workload};

/// Every proxy's ratio to the baseline in every workload, on a logarithmic scale.
pub(super) fn summary(document: &Document) -> Result<String> {
    const TOP: i32 = 62;
    let Body::Compare(comparison) = &document.body else {
        bail!("only comparisons have a plot");
    };
    let palette = Palette::new(comparison);
    let height = |workload| ROW * non_baseline(workload).count().max(2) as i32 + 16;
    let bottom = TOP + comparison.workloads.iter().map(height).sum::<i32>();
    let scale = Scale::new(comparison);
    let x = |ratio: f64| 470 + (scale.share(ratio) * f64::from(WIDTH - 470 - 70)) as i32;

    draw(bottom + 32, |canvas| {
        let title = "Ratio to each workload's baseline; further right is better";
        canvas.text(title, (8, 14), 16, INK, HPos::Left)?;
        let legend = "Dots are medians of the rounds; bars span the middle half.";
        canvas.text(legend, (8, 36), 13, FAINT, HPos::Left)?;
        for ratio in scale.ticks() {
            let colour = if ratio == 1.0 { FAINT } else { GRID };
            canvas.line((x(ratio), TOP), (x(ratio), bottom), colour, 1)?;
            let label = format!("{ratio}×");
            canvas.text(&label, (x(ratio), bottom + 14), 12, FAINT, HPos::Center)?;
        }
        let mut top = TOP;
        for workload in &comparison.workloads {
            canvas.line((8, top), (WIDTH - 8, top), GRID, 1)?;
            let metric = workload.metric.describe(workload.traffic.kind);
            let against = format!("{metric}, against {}", workload.baseline);
            canvas.text(
                &shorten(&workload.title, 46),
                (8, top + 17),
                14,
                INK,
                HPos::Left,
            )?;
            canvas.text(&shorten(&against, 56), (8, top + 35), 12, FAINT, HPos::Left)?;
            for (row, proxy) in (0..).zip(non_baseline(workload)) {
                let y = top + 17 + row * ROW;
                let colour = COLOURS[palette.index(proxy)][0];
                let ratio = proxy.ratio;
                canvas.text(&shorten(&proxy.name, 18), (460, y), 12, colour, HPos::Right)?;
                canvas.line((x(ratio.q1), y), (x(ratio.q3), y), colour, 2)?;
                canvas.dot((x(ratio.median), y), 4, colour.filled())?;
                let label = format!("{:.2}×", ratio.median);
                canvas.text(&label, (WIDTH - 8, y), 12, colour, HPos::Right)?;
            }
            top += height(workload);
        }
        Ok(())
    })
}

/// The logarithmic scale of the ratios.
pub(super) struct Scale {
    low: f64,
    high: f64,
}

impl Scale {
    pub(super) fn new(comparison: &Comparison) -> Self {
        let proxies = comparison.workloads.iter().flat_map(non_baseline);
        let (low, high) = proxies.fold((0.8, 1.25), |(low, high), proxy| {
            (proxy.ratio.q1.min(low), proxy.ratio.q3.max(high))
        });
        Self {
            low: low.max(0.25) / 1.05,
            high: high.min(16.0) * 1.05,
        }
    }

    /// Returns how far along the scale a ratio lies, from 0 to 1. An outlier lies at the edge.
    pub(super) fn share(&self, ratio: f64) -> f64 {
        (ratio.clamp(self.low, self.high) / self.low).ln() / (self.high / self.low).ln()
    }

    /// Lists the ratios to label, far enough apart for a narrow screen.
    pub(super) fn ticks(&self) -> impl Iterator<Item = f64> {
        let ticks: &[f64] = if self.high / self.low > 4.0 {
            &[0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0]
        } else {
            &[0.35, 0.5, 0.8, 1.0, 1.25, 2.0, 3.0]
        };
        ticks
            .iter()
            .copied()
            .filter(|it| (self.low..=self.high).contains(it))
    }
}

/// Gives a proxy the same colour in every plot.
pub(super) struct Palette<'a>(Vec<&'a str>);

impl<'a> Palette<'a> {
    pub(super) fn new(comparison: &'a Comparison) -> Self {
        let mut names = Vec::new();
        for proxy in comparison.workloads.iter().flat_map(|it| &it.proxies) {
            if !names.contains(&proxy.name.as_str()) {
                names.push(&proxy.name);
            }
        }
        Self(names)
    }

    /// Returns the number of the proxy's colour.
    pub(super) fn index(&self, proxy: &Score) -> usize {
        let index = self.0.iter().position(|name| *name == proxy.name);
        index.unwrap_or(0) % COLOURS.len()
    }
}

/// The colours of the proxies, on a light background and on a dark one.
pub(super) const COLOURS: [[RGBColor; 2]; 6] = [
    [RGBColor(0, 90, 181), RGBColor(107, 170, 255)],
    [RGBColor(0, 120, 120), RGBColor(70, 200, 200)],
    [RGBColor(185, 75, 0), RGBColor(255, 160, 90)],
    [RGBColor(130, 70, 170), RGBColor(195, 155, 240)],
    [RGBColor(180, 40, 100), RGBColor(250, 135, 180)],
    [RGBColor(100, 110, 20), RGBColor(185, 200, 90)],
];
const WIDTH: i32 = 940;
const ROW: i32 = 18;
const INK: RGBColor = RGBColor(31, 35, 40);
const FAINT: RGBColor = RGBColor(89, 99, 110);
const GRID: RGBColor = RGBColor(225, 229, 234);

pub(super) fn non_baseline(workload: &Workload) -> impl Iterator<Item = &Score> {
    workload
        .proxies
        .iter()
        .filter(|proxy| proxy.name != workload.baseline)
}

/// Cuts the middle out of a long label, since the names of variants differ at their ends.
fn shorten(text: &str, max_chars: usize) -> String {
    let chars = Vec::from_iter(text.chars());
    if chars.len() <= max_chars {
        return text.to_owned();
    }
    let (start, end) = (
        &chars[..max_chars / 2],
        &chars[chars.len() - (max_chars - 1) / 2..],
    );
    String::from_iter(start.iter().chain(&['…']).chain(end))
}

pub(super) fn hex(RGBColor(red, green, blue): RGBColor) -> String {
    format!("#{red:02X}{green:02X}{blue:02X}")
}

/// Returns a style sheet that swaps each colour for its dark counterpart.
fn dark_mode() -> String {
    let neutral = [
        [WHITE, RGBColor(13, 17, 23)],
        [INK, RGBColor(230, 237, 243)],
        [FAINT, RGBColor(152, 161, 171)],
        [GRID, RGBColor(48, 54, 61)],
    ];
    let rules = neutral.into_iter().chain(COLOURS).map(|pair| {
        let [light, dark] = pair.map(hex);
        format!("[fill='{light}'] {{ fill: {dark} }} [stroke='{light}'] {{ stroke: {dark} }}\n")
    });
    let rules = String::from_iter(rules);
    format!("<style>@media (prefers-color-scheme: dark) {{\n{rules}}}</style>\n")
}

fn draw(height: i32, paint: impl FnOnce(&Canvas<'_>) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    {
        let backend = SVGBackend::with_string(&mut svg, (WIDTH as u32, height as u32));
        let canvas = Canvas(backend.into_drawing_area());
        canvas.0.fill(&WHITE)?;
        paint(&canvas)?;
        canvas.0.present()?;
    }
    Ok(svg.replace("</svg>", &(dark_mode() + "</svg>")))
}

struct Canvas<'a>(DrawingArea<SVGBackend<'a>, Shift>);

type Point = (i32, i32);

impl Canvas<'_> {
    fn text(&self, text: &str, at: Point, pixels: u8, colour: RGBColor, align: HPos) -> Result<()> {
        // The SVG backend divides font sizes by this.
        const SHRINK: f64 = 1.24;
        let font = ("sans-serif", f64::from(pixels) * SHRINK).into_font();
        let style = font.color(&colour).pos(Pos::new(align, VPos::Center));
        let text = text.replace(char::is_control, " ");
        Ok(self.0.draw_text(&text, &style, at)?)
    }

    fn line(&self, from: Point, to: Point, colour: RGBColor, width: u32) -> Result<()> {
        let line = PathElement::new([from, to], colour.stroke_width(width));
        Ok(self.0.draw(&line)?)
    }

    fn dot(&self, at: Point, radius: i32, style: ShapeStyle) -> Result<()> {
        Ok(self.0.draw(&Circle::new(at, radius, style))?)
    }
}
