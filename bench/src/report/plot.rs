//! The plots, as SVG.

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
    let proxies = comparison.workloads.iter().flat_map(non_baseline);
    let ratios = proxies.map(|proxy| proxy.ratio);
    let (low, high) = ratios.fold((0.8, 1.25), |(low, high), ratio| {
        (ratio.q1.min(low), ratio.q3.max(high))
    });
    let low = low.max(0.25) / 1.05;
    let high = high.min(16.0) * 1.05;
    let x = |ratio: f64| {
        let share = (ratio.clamp(low, high) / low).ln() / (high / low).ln();
        470 + (share * f64::from(WIDTH - 470 - 70)) as i32
    };

    draw(bottom + 32, |canvas| {
        let title = "Ratio to each workload's baseline; further right is better";
        canvas.text(title, (8, 14), 16, INK, HPos::Left)?;
        let legend = "Dots are medians of the rounds; bars span the middle half.";
        canvas.text(legend, (8, 36), 13, FAINT, HPos::Left)?;
        for ratio in [
            0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 16.0,
        ] {
            let crowded = [0.75, 1.25].contains(&ratio) && high / low > 8.0;
            if (low..=high).contains(&ratio) && !crowded {
                let colour = if ratio == 1.0 { FAINT } else { GRID };
                canvas.line((x(ratio), TOP), (x(ratio), bottom), colour, 1)?;
                let label = format!("{ratio}×");
                canvas.text(&label, (x(ratio), bottom + 14), 12, FAINT, HPos::Center)?;
            }
        }
        let mut top = TOP;
        for workload in &comparison.workloads {
            canvas.line((8, top), (WIDTH - 8, top), GRID, 1)?;
            let metric = workload.metric.describe(workload.traffic.kind);
            let against = format!("{metric}, against {}", workload.baseline);
            canvas.text(&workload.title, (8, top + 17), 14, INK, HPos::Left)?;
            canvas.text(&against, (8, top + 35), 12, FAINT, HPos::Left)?;
            for (row, proxy) in (0..).zip(non_baseline(workload)) {
                let y = top + 17 + row * ROW;
                let colour = palette.colour(proxy);
                let ratio = proxy.ratio;
                canvas.text(&proxy.name, (460, y), 12, colour, HPos::Right)?;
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

/// One workload's metric: a bar for each proxy's median, and a dot for each of its rounds.
pub(super) fn rounds(workload: &Workload, palette: &Palette<'_>) -> Result<String> {
    const LEFT: i32 = 170;
    const BAR: i32 = 24;
    let metric = workload.metric;
    let kind = workload.traffic.kind;
    // An outlier must not flatten the bars, so it is drawn at the edge.
    let reach = |proxy: &Score| proxy.value.max.min(2.0 * proxy.value.median);
    let reaches = workload.proxies.iter().map(reach);
    let most = reaches.fold(f64::MIN_POSITIVE, f64::max);
    let x =
        |value: f64| LEFT + ((value / most).clamp(0.0, 1.0) * f64::from(WIDTH - LEFT - 100)) as i32;
    let bottom = BAR * workload.proxies.len() as i32;

    draw(bottom + 26, |canvas| {
        for (row, proxy) in (0..).zip(&workload.proxies) {
            let y = BAR / 2 + row * BAR;
            let colour = palette.colour(proxy);
            let median = proxy.value.median;
            canvas.text(&proxy.name, (LEFT - 10, y), 13, colour, HPos::Right)?;
            let bar = [(LEFT, y - 8), (x(median), y + 8)];
            let bar = Rectangle::new(bar, colour.mix(0.25).filled());
            canvas.0.draw(&bar)?;
            for round in &proxy.rounds {
                let value = metric.of(round, &workload.traffic);
                canvas.dot((x(value), y), 3, colour.mix(0.6).filled())?;
            }
            let label = metric.format(median, kind);
            canvas.text(&label, (WIDTH - 8, y), 13, colour, HPos::Right)?;
        }
        canvas.line((LEFT, 0), (LEFT, bottom), FAINT, 1)?;
        let better = if metric.advantage(2.0, 1.0) > 1.0 {
            "more"
        } else {
            "less"
        };
        let caption = format!(
            "{}, from zero; {better} is better; a dot for each round",
            metric.describe(kind)
        );
        canvas.text(&caption, (LEFT, bottom + 13), 12, FAINT, HPos::Left)
    })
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

    fn colour(&self, proxy: &Score) -> RGBColor {
        const COLOURS: [RGBColor; 6] = [
            RGBColor(0, 90, 181),
            RGBColor(0, 140, 140),
            RGBColor(200, 85, 0),
            RGBColor(130, 70, 170),
            RGBColor(180, 40, 100),
            RGBColor(100, 110, 20),
        ];
        let index = self.0.iter().position(|name| *name == proxy.name);
        COLOURS[index.unwrap_or(0) % COLOURS.len()]
    }
}

const WIDTH: i32 = 940;
const ROW: i32 = 18;
const INK: RGBColor = RGBColor(31, 35, 40);
const FAINT: RGBColor = RGBColor(89, 99, 110);
const GRID: RGBColor = RGBColor(225, 229, 234);

fn non_baseline(workload: &Workload) -> impl Iterator<Item = &Score> {
    workload
        .proxies
        .iter()
        .filter(|proxy| proxy.name != workload.baseline)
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
    Ok(svg)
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
