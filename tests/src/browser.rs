//! Drives a page in headless Chromium, over the DevTools protocol.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use crate::lab::find_program;
use crate::peers::CHROMIUM_OPTIONS;
use crate::{Lab, Process, TIMEOUT, eventually};

/// One tab. A script error in it fails the test.
pub struct Browser<'lab> {
    lab: &'lab Lab,
    /// Carries JSON messages, each ended by a zero byte.
    pipe: RefCell<BufReader<UnixStream>>,
    session: Option<Value>,
    _process: Process,
}

impl<'lab> Browser<'lab> {
    pub fn start(lab: &'lab Lab) -> Self {
        // With no route out of the namespace, the browser can load nothing from elsewhere.
        lab.host();
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(4 * TIMEOUT)).unwrap();
        let mut command = lab.command("sh");
        command
            .args(["-c", r#"exec "$0" "$@" 3<&0 4>&0 </dev/null"#])
            .arg(find_program("chromium".as_ref()))
            .args(CHROMIUM_OPTIONS)
            .args(["--remote-debugging-pipe", "about:blank"])
            .stdin(OwnedFd::from(theirs));
        let mut browser = Self {
            lab,
            pipe: RefCell::new(BufReader::new(ours)),
            session: None,
            _process: lab.spawn(&mut command),
        };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        browser.call("Runtime.enable", json!({}));
        browser
    }

    pub fn open(&self, url: &str) {
        self.eval("window.isOld = true");
        self.call("Page.navigate", json!({ "url": url }));
        self.expect("!window.isOld && document.readyState === 'complete'");
    }

    /// Returns the value of a JavaScript expression.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        let request = json!({ "expression": expression, "returnByValue": true });
        let mut answer = self.call("Runtime.evaluate", request);
        assert!(
            answer["exceptionDetails"].is_null(),
            "{expression}: {answer}"
        );
        answer["result"]["value"].take()
    }

    /// Waits until a JavaScript expression is true.
    #[track_caller]
    pub fn expect(&self, condition: &str) {
        eventually(condition, || self.eval(&format!("!!({condition})")) == true);
    }

    /// Waits until the page shows this text.
    #[track_caller]
    pub fn expect_text(&self, text: &str) {
        self.expect(&format!("document.body.innerText.includes({text:?})"));
    }

    pub fn text(&self) -> String {
        self.eval("document.body.innerText")
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// Presses the mouse on an element, runs `meanwhile`, and lets go.
    pub fn click(&self, selector: &str, meanwhile: impl FnOnce()) {
        let at = self.eval(&format!(
            "{{ const it = document.querySelector({selector:?}); it.scrollIntoView({{ block: 'center' }}); \
             const box = it.getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2] }}"
        ));
        let mouse = |kind| {
            let event =
                json!({ "type": kind, "x": at[0], "y": at[1], "button": "left", "clickCount": 1 });
            self.call("Input.dispatchMouseEvent", event);
        };
        mouse("mousePressed");
        meanwhile();
        mouse("mouseReleased");
    }

    /// Replaces the text of an input by typing.
    pub fn fill(&self, selector: &str, text: &str) {
        self.eval(&format!(
            "{{ const it = document.querySelector({selector:?}); it.focus(); it.select() }}"
        ));
        self.call("Input.insertText", json!({ "text": text }));
    }

    /// Gives the window this width, and the colour scheme `light` or `dark`.
    pub fn emulate(&self, width: u32, scheme: &str) {
        let screen =
            json!({ "width": width, "height": 844, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", screen);
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.call("Emulation.setEmulatedMedia", features);
    }

    /// Leaves a picture in the folder `LAB_SCREENSHOTS`, if that is set.
    pub fn picture(&self, name: &str) {
        let Some(folder) = std::env::var_os("LAB_SCREENSHOTS") else {
            return;
        };
        let picture = self.call("Page.captureScreenshot", json!({}));
        let encoded = self.lab.write("picture", picture["data"].as_str().unwrap());
        let decoded = self.lab.command("base64").arg("-d").arg(encoded).output();
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(
            format!("{}/{name}.png", folder.display()),
            decoded.unwrap().stdout,
        )
        .unwrap();
    }

    fn call(&self, method: &str, params: Value) -> Value {
        let mut request = json!({ "id": 1, "method": method, "params": params });
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        let mut pipe = self.pipe.borrow_mut();
        pipe.get_ref()
            .write_all(format!("{request}\0").as_bytes())
            .unwrap();
        loop {
            let mut bytes = Vec::new();
            pipe.read_until(0, &mut bytes).unwrap();
            assert_eq!(bytes.pop(), Some(0), "Chromium has ended");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            assert_ne!(message["method"], "Runtime.exceptionThrown", "{message}");
            if message["id"] == 1 {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
        }
    }
}
