//! The page while someone selects, clicks, searches and scrolls.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ringway_tests::browser::Browser;
use ringway_tests::http::Endpoint;
use ringway_tests::*;

/// Whether the page is no wider than its window, and no card cuts off its text.
const FITS: &str = "[document.documentElement, ...document.querySelectorAll('.card')].every((it) => it.scrollWidth <= it.clientWidth)";

/// The least contrast of a pill's or a link's text against what is behind it, by WCAG's formula.
const LEAST_CONTRAST: &str = "{
    const canvas = document.createElement('canvas').getContext('2d');
    const luminance = (...layers) => {
        for (const layer of layers) { canvas.fillStyle = layer; canvas.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((it) => ((it / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    Math.min(...[...document.querySelectorAll('.pill, a')].map((it) => {
        const style = getComputedStyle(it);
        const ratio = luminance(style.color) / luminance(getComputedStyle(document.body).backgroundColor, style.backgroundColor);
        return Math.max(ratio, 1 / ratio);
    }))
}";

fn open<'lab>(lab: &'lab Lab, query: &str) -> Browser<'lab> {
    let browser = Browser::start(lab);
    browser.open(&format!("http://{METRICS}/{query}"));
    browser.expect_text("serving");
    browser
}

fn await_update(browser: &Browser<'_>) {
    let about = "document.getElementById('about').textContent";
    browser.expect(&format!("{about} !== {}", browser.eval(about)));
}

fn expect_cards(browser: &Browser<'_>, names: &str) {
    let shown = "[...document.querySelectorAll('h2')].map((it) => it.textContent).join(' ')";
    eventually_eq("the cards", || browser.eval(shown), names);
}

#[apply(one_engine)]
fn the_page_updates_in_place_and_shows_the_rows_that_matter(lab: &Lab) {
    let servers = [(); 20].map(|()| Server::echo());
    let named = |(server, number): (&Server, u8)| server.with(&format!("name = 'web-{number:02}'"));
    let service = Service::tcp(servers.iter().zip(1..).map(named)).named(&"n".repeat(255));
    let ringway = lab.start(service.checked("timeout = '20s'"));
    for number in 1..=8 {
        ringway
            .admin(&format!("drain {} web-{number:02}", "n".repeat(255)))
            .success();
    }
    let browser = open(lab, "");
    browser.expect_text("12 of 20 available");

    browser.eval("getSelection().selectAllChildren(document.querySelector('td'))");
    let selected = browser.eval("`${getSelection()}`");
    assert!(selected.as_str().unwrap().contains("web-01"));
    servers[19].stop();
    browser.expect_text("web-20");
    browser.expect_text("down for 2 s");
    assert_eq!(browser.eval("`${getSelection()}`"), selected);
    assert!(ringway.backends()[19]["down_seconds"].as_u64() >= Some(2));
    assert!(ringway.admin("status").success().contains("down for "));

    for (width, scheme) in [(1280, "dark"), (390, "light")] {
        browser.emulate(width, scheme);
        browser.picture(&format!("pool-{width}"));
        browser.expect(FITS);
        let contrast = browser.eval(LEAST_CONTRAST).as_f64().unwrap();
        assert!(contrast >= 4.5, "{scheme}: {contrast}");
    }
    browser.expect("document.getElementById('overview').offsetHeight < 200");

    assert!(!browser.text().contains("web-18"));
    browser.fill("#match", "web-18");
    browser.expect_text("web-18");
    browser.click("[data-fold]", || await_update(&browser));
    browser.expect_text("web-19");
    browser.picture("unfolded");
    await_update(&browser);
    browser.expect("document.activeElement.textContent === 'Show fewer'");
}

#[apply(one_engine)]
fn searches_and_filters_find_their_listeners_and_stay_in_the_address(lab: &Lab) {
    let (server, dead) = (Server::named("a"), unused());
    let filler = |number| {
        format!(
            "listener.z{number} = {{ listen = '127.0.0.2:{}', pool = 'shared' }}\n",
            19_000 + number
        )
    };
    let ringway = lab.start(format!(
        "listener.failing = {{ listen = '{FRONT6}', to = '{dead}' }}\n\
         listener.full = {{ listen = '{FRONT}', pool = 'shared', max_connections = 1 }}\n\
         listener.range = {{ listen = '127.0.0.3:19100-19109', sni = {{ '*.shop.test' = 'shared' }} }}\n\
         pool.shared.backends = ['{server}', {{ address = '{dead}', weight = 0 }}]\n\
         pool.orphan.backends = '{server}'\n{}",
        String::from_iter((10..33).map(filler))
    ));
    let _client = greeted(FRONT);
    Conn::expect_turned_away(None, FRONT6);
    assert_fields(
        &ringway.backends()[0],
        json!({ "state": "up", "failing": { "clients": 1 } }),
    );

    let browser = open(lab, "");
    browser.click("footer button:enabled", || {});
    expect_cards(&browser, "z32");
    browser.expect_text("count the traffic of 25 listeners");
    browser.click("#problems", || {});
    expect_cards(&browser, "failing full");
    browser.expect_text("failed its last client");
    browser.expect_text("max_connections is 1");
    browser.picture("problems");
    browser.open(browser.eval("location.href").as_str().unwrap());
    expect_cards(&browser, "failing full");
    browser.eval("history.back()");
    eventually("it has gone back", || {
        browser.eval("location.search") == "?offset=25"
    });
    expect_cards(&browser, "z32");

    for (text, names) in [
        ("19105", "range"),
        ("orph", "orphan"),
        ("www.shop.test", "range"),
    ] {
        browser.fill("#match", text);
        expect_cards(&browser, names);
    }
    browser.open(browser.eval("location.href").as_str().unwrap());
    expect_cards(&browser, "range");
}

#[apply(one_engine)]
fn the_chart_survives_a_reload_and_a_gateways_error_is_no_status(lab: &Lab) {
    let server = Server::named("a");
    let kept = Service::tcp([&server]).on(FRONT);
    let removed = Service::tcp([&server]).on(FRONT6).named("other");
    let ringway = lab.start(format!("{kept}{removed}"));
    greetings(FRONT6, 300);
    let is_done = Arc::new(AtomicBool::new(false));
    let stop = is_done.clone();
    let traffic = std::thread::spawn(move || {
        while !stop.load(Relaxed) {
            throughout(millis(100), || drop(greeted(FRONT)));
        }
    });
    let browser = open(lab, "");
    let points = "(document.querySelector('#overview polyline')?.points ?? [])";
    browser.expect(&format!("{points}.length"));
    let count = browser.eval(&format!("{points}.length"));
    ringway.reload(&kept);
    browser.expect(&format!("{points}.length > {count} + 1"));
    // A rate of 0 is drawn at a height of 96.
    assert_eq!(
        browser.eval(&format!("[...{points}].every((it) => it.y < 96)")),
        true
    );
    is_done.store(true, Relaxed);
    traffic.join().unwrap();

    drop(ringway);
    let gateway = Endpoint::at(METRICS, 503);
    gateway.answer(503, r#"{"message": "no upstream"}"#);
    browser.expect_text("unreachable since");
    let notice = "document.querySelector('#contact p').firstChild";
    browser.eval(&format!("window.first = [{notice}, {notice}.data]"));
    gateway.answer(200, r#"{"message": "log in"}"#);
    gateway.expect_requests(gateway.requests().len() + 2);
    browser.expect(&format!(
        "first[0] === {notice} && first[1] === {notice}.data"
    ));
}

#[apply(one_engine)]
fn the_benchmark_report_is_readable_on_a_phone(lab: &Lab) {
    let sample = include_str!("../../../../bench/tests/samples/compare-v1.json");
    lab.write("in.json", sample.replace("nginx", &"nginx".repeat(12)));
    lab.run(binary("ringway-bench"), "report in.json --html out.html")
        .success();
    let browser = Browser::start(lab);
    browser.open(&format!("file://{}", lab.path("out.html").display()));
    for words in ["leads", "forwards no plain UDP", "\"busy\" is"] {
        browser.expect_text(words);
    }
    for (width, scheme, page) in [
        (1280, "light", "255, 255, 255"),
        (390, "dark", "13, 17, 23"),
    ] {
        browser.emulate(width, scheme);
        browser.picture(&format!("report-{width}"));
        browser.expect(FITS);
        browser.expect(&format!(
            "getComputedStyle(document.body).backgroundColor === 'rgb({page})'"
        ));
        browser.expect("[...document.querySelectorAll('.plot span, .plot text')].every((it) => it.getBoundingClientRect().height >= 12)");
    }
}
