//! A comparison as one page that needs no other file, script or network.

use std::fmt::Write;

use anyhow::{Result, bail};

use super::format::{Body, Comparison, Document, Score, Workload};
use super::plot::{self, Palette, Scale};
use super::{table, text, verdict};

pub(super) fn page(document: &Document) -> Result<String> {
    let Body::Compare(comparison) = &document.body else {
        bail!("only comparisons have a page");
    };
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>Proxy comparison</title>\n<style>\n{}{}</style>\n<h1>Proxy comparison</h1>\n",
        include_str!("page.css"),
        colours()
    );
    paragraphs(&mut page, "note", &text::environment(document, comparison))?;
    let arguments = comparison.arguments.iter().map(String::as_str);
    let arguments = escape(&shlex::try_join(arguments).unwrap_or_default());
    writeln!(
        page,
        "<p class=\"note\"><code>ringway-bench {arguments}</code></p>"
    )?;
    paragraphs(&mut page, "warning", &comparison.warnings)?;
    let plots = Plots {
        palette: Palette::new(comparison),
        scale: Scale::new(comparison),
    };
    summary(&mut page, comparison, &plots)?;
    for workload in &comparison.workloads {
        section(&mut page, comparison, workload, &plots)?;
    }
    Ok(page + "</html>\n")
}

fn summary(page: &mut String, comparison: &Comparison, plots: &Plots<'_>) -> std::fmt::Result {
    page.push_str("<h2>Summary</h2>\n");
    let legend = "Each proxy's ratio to the workload's baseline in the same round; further right is \
                  better. A large dot is the median, and its bar spans the middle half of the rounds.";
    paragraphs(page, "note", &[legend.to_owned(), verdict::BUSY.to_owned()])?;
    for workload in &comparison.workloads {
        let verdict =
            verdict::winner(workload).unwrap_or_else(|| format!("only {} ran", workload.baseline));
        let (title, verdict) = (escape(&workload.title), escape(&verdict));
        writeln!(page, "<h3>{title}: <span>{verdict}</span></h3>")?;
        for proxy in plot::non_baseline(workload) {
            plots.row(page, workload, proxy, &[])?;
        }
    }
    plots.axis(page)
}

fn section(
    page: &mut String,
    comparison: &Comparison,
    workload: &Workload,
    plots: &Plots<'_>,
) -> std::fmt::Result {
    let (title, name) = (escape(&workload.title), escape(&workload.name));
    writeln!(page, "<h2>{title} <code>{name}</code></h2>")?;
    paragraphs(page, "verdict", verdict::winner(workload).as_slice())?;
    let caption = format!("Ratio: {}.", table::caption(workload));
    paragraphs(page, "note", &[caption])?;
    paragraphs(page, "note", &verdict::absences(comparison, workload))?;
    page.push_str("<div class=\"scroll\" tabindex=\"0\"><table>\n");
    for (index, row) in table::rows(workload).iter().enumerate() {
        let tag = if index == 0 { "th" } else { "td" };
        page.push_str("<tr>");
        for cell in row {
            write!(page, "<{tag}>{}</{tag}>", escape(cell))?;
        }
        page.push_str("</tr>\n");
    }
    page.push_str("</table></div>\n");
    let baseline = workload
        .proxies
        .iter()
        .find(|it| it.name == workload.baseline);
    if let Some(baseline) = baseline.filter(|_| workload.proxies.len() > 1) {
        for proxy in plot::non_baseline(workload) {
            plots.row(page, workload, proxy, &workload.ratios(proxy, baseline))?;
        }
        plots.axis(page)?;
        paragraphs(
            page,
            "note",
            &["Each small dot is the ratio of one round.".to_owned()],
        )?;
    }
    paragraphs(page, "warning", &workload.warnings)?;
    for proxy in workload.proxies.iter().filter(|it| !it.settings.is_empty()) {
        let (name, settings) = (escape(&proxy.name), escape(&proxy.settings.join("; ")));
        writeln!(
            page,
            "<p class=\"note\">{name}: <code>{settings}</code></p>"
        )?;
    }
    Ok(())
}

/// Draws plots whose labels are text of the page, so that they wrap and keep their size.
struct Plots<'a> {
    palette: Palette<'a>,
    scale: Scale,
}

impl Plots<'_> {
    /// Draws a proxy's median ratio and quartiles, and a small dot for each of `rounds`.
    fn row(
        &self,
        page: &mut String,
        workload: &Workload,
        proxy: &Score,
        rounds: &[f64],
    ) -> std::fmt::Result {
        let (colour, name) = (self.palette.index(proxy), escape(&proxy.name));
        write!(
            page,
            "<div class=\"plot c{colour}\"><span>{name}</span><svg aria-hidden=\"true\">"
        )?;
        for tick in self.scale.ticks() {
            let (x, class) = (self.x(tick), if tick == 1.0 { "one" } else { "tick" });
            write!(
                page,
                "<line class=\"{class}\" x1=\"{x}\" x2=\"{x}\" y2=\"100%\"/>"
            )?;
        }
        for x in rounds.iter().map(|&ratio| self.x(ratio)) {
            write!(
                page,
                "<circle class=\"round\" cx=\"{x}\" cy=\"50%\" r=\"3\"/>"
            )?;
        }
        let ratio = proxy.ratio;
        let [q1, median, q3] = [ratio.q1, ratio.median, ratio.q3].map(|it| self.x(it));
        writeln!(
            page,
            "<line x1=\"{q1}\" x2=\"{q3}\" y1=\"50%\" y2=\"50%\"/><circle cx=\"{median}\" cy=\"50%\" r=\"5\"/>\
             </svg><span><b>{:.2}×</b> against {}</span></div>",
            ratio.median,
            escape(&workload.baseline)
        )
    }

    fn axis(&self, page: &mut String) -> std::fmt::Result {
        page.push_str("<div class=\"plot axis\"><svg aria-hidden=\"true\">");
        for tick in self.scale.ticks() {
            write!(page, "<text x=\"{}\" y=\"15\">{tick}×</text>", self.x(tick))?;
        }
        writeln!(page, "</svg></div>")
    }

    fn x(&self, ratio: f64) -> String {
        format!("{:.1}%", 100.0 * self.scale.share(ratio))
    }
}

/// Returns a class for each colour of the palette.
fn colours() -> String {
    let rules = plot::COLOURS.iter().enumerate().map(|(index, pair)| {
        let [light, dark] = pair.map(plot::hex);
        format!(
            ".c{index} {{ color: {light}; }} \
             @media (prefers-color-scheme: dark) {{ .c{index} {{ color: {dark}; }} }}\n"
        )
    });
    rules.collect()
}

fn paragraphs(page: &mut String, class: &str, texts: &[String]) -> std::fmt::Result {
    for text in texts {
        writeln!(page, "<p class=\"{class}\">{}</p>", escape(text))?;
    }
    Ok(())
}

/// Escapes text between tags. That is enough, since no outside text goes into an attribute.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}
