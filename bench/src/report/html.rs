//! A comparison as one page that needs no other file, script or network.

use std::fmt::Write;

use anyhow::{Result, bail};

use super::format::{Body, Document, Workload};
use super::{plot, table, text};

pub(super) fn page(document: &Document) -> Result<String> {
    let Body::Compare(comparison) = &document.body else {
        bail!("only comparisons have a page");
    };
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>Proxy comparison</title>\n<style>\n{}</style>\n<h1>Proxy comparison</h1>\n",
        include_str!("page.css")
    );
    paragraphs(&mut page, "note", &text::environment(document, comparison))?;
    let arguments = comparison.arguments.iter().map(String::as_str);
    let arguments = escape(&shlex::try_join(arguments).unwrap_or_default());
    writeln!(
        page,
        "<p class=\"note\"><code>ringway-bench {arguments}</code></p>"
    )?;
    paragraphs(&mut page, "warning", &comparison.warnings)?;
    page += &plot::summary(document)?;
    let palette = plot::Palette::new(comparison);
    for workload in &comparison.workloads {
        section(&mut page, workload, &palette)?;
    }
    Ok(page + "</html>\n")
}

fn section(page: &mut String, workload: &Workload, palette: &plot::Palette<'_>) -> Result<()> {
    let (title, name) = (escape(&workload.title), escape(&workload.name));
    writeln!(page, "<h2>{title} <code>{name}</code></h2>")?;
    let caption = format!("Ratio: {}.", table::caption(workload));
    paragraphs(page, "note", &[caption])?;
    page.push_str("<div class=\"scroll\"><table>\n");
    for (index, row) in table::rows(workload).iter().enumerate() {
        let tag = if index == 0 { "th" } else { "td" };
        page.push_str("<tr>");
        for cell in row {
            write!(page, "<{tag}>{}</{tag}>", escape(cell))?;
        }
        page.push_str("</tr>\n");
    }
    page.push_str("</table></div>\n");
    page.push_str(&plot::rounds(workload, palette)?);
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
