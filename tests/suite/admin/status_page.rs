//! The page at `/`, in a real browser.

mod using;

use ringway_tests::http::Endpoint;
use ringway_tests::peers::chromium;
use ringway_tests::*;

/// The page once its script has run, without that script's own text.
fn rendered(lab: &Lab, picture: &str) -> String {
    let document = chromium(lab, &format!("http://{METRICS}/"), picture);
    let parts = document
        .split("<script")
        .map(|part| part.rsplit("</script>").next().unwrap());
    parts.collect()
}

#[apply(one_engine)]
fn the_page_shows_health_and_charts_and_keeps_names_as_text(lab: &Lab) {
    const NAME: &str = "<img src=x onerror=alert(1)></script><b>web";
    let (well, sick) = (Endpoint::at(unused(), 200), Endpoint::at(unused(), 503));
    let backends = [
        well.server.with("name = 'well'"),
        sick.server.with("name = '<i>sick</i>'"),
    ];
    let ringway = lab.start(
        Service::tcp(backends)
            .named(NAME)
            .checked("kind = 'http', timeout = '10s'"),
    );
    http::get(FRONT, "/").ok();
    eventually("both are probed", || {
        !ringway.status().to_string().contains("checking")
    });

    let page = rendered(lab, "html-names");
    let escaped = NAME.replace('<', "&lt;").replace('>', "&gt;");
    for text in [
        &escaped,
        "&lt;i&gt;sick&lt;/i&gt;",
        "well",
        &FRONT.to_string(),
        "down",
        "503",
        "<svg",
    ] {
        assert!(page.contains(text), "no {text} in:\n{page}");
    }
    for markup in ["<img", "<b>web", "<i>sick"] {
        assert!(!page.contains(markup), "{markup} in:\n{page}");
    }
}

#[apply(one_engine)]
fn the_page_names_no_outside_asset(lab: &Lab) {
    let _ringway = lab.start(Service::tcp([unused()]));
    let response = http::get(METRICS, "/");
    assert!(response.head.contains("content-type: text/html"));
    // An XML namespace only looks like an address.
    let page = response.ok().replace("http://www.w3.org/", "");
    assert!(!page.contains("http://") && !page.contains("https://") && !page.contains("=\"//"));
}

#[apply(one_engine)]
fn with_ten_thousand_listeners_the_page_stays_small_and_each_can_be_found(lab: &Lab) {
    lab.host();
    lab.needs_descriptors(12_000);
    let backend = Server::echo();
    let listener = |index| {
        format!(
            "[listener.tenant-{index}]\nlisten = 'tcp://127.0.0.2:{}'\nto = ['{backend}']\n",
            20_000 + index
        )
    };
    let ringway = lab
        .launch((0..10_000).map(listener).collect::<String>())
        .spawn();
    within(TIMEOUT * 4, "Ringway is healthy", || {
        http::serves(HEALTH, "/healthz")
    });
    Conn::open(addr("127.0.0.2:29999")).ping();
    ringway.expect_metric("ringway_connections_total{listener=tenant-9999}", 1);

    let page = rendered(lab, "ten-thousand");
    assert!(
        page.contains("tenant-0") && page.contains("10,000"),
        "{page}"
    );
    assert!(page.len() < MIB, "the document has {} bytes", page.len());
    let found =
        serde_json::from_str(&http::get(METRICS, "/status.json?match=tenant-9999").ok()).unwrap();
    assert_fields(
        &found,
        json!({ "listeners": [{ "name": "tenant-9999" }], "pools": [{ "name": "tenant-9999" }] }),
    );
}

#[apply(one_engine)]
fn the_demo_shows_a_backend_failing_and_coming_back(lab: &Lab) {
    let demo = lab.ringway("demo").start();
    let any_down = || {
        demo.backends()
            .iter()
            .any(|backend| backend["state"] == "down")
    };
    eventually("a backend is down", any_down);
    eventually("it is back", || !any_down());
}
