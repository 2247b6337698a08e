//! Headless Chromium, which reaches nothing but loopback.

use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

use crate::{PATIENCE, eventually, given};

/// A name that resolves to loopback, as a hostile page's own name would.
pub const REBOUND_HOST: &str = "rebound.example";

/// Its descriptors 3 and 4, which carry the DevTools protocol, are standard input and output.
pub fn chromium(profile: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$@" 3<&0 4>&1"#, "sh"]).arg(given("CHROMIUM"));
    command.args(["--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"]);
    command.args(["--disable-background-networking", "--no-proxy-server"]);
    command.arg(format!(
        "--host-resolver-rules=MAP {REBOUND_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    ));
    command.arg(format!("--user-data-dir={}", profile.display())).kill_on_drop(true);
    command
}

/// One tab, in which a test can run scripts.
pub struct Tab {
    browser: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
}

impl Tab {
    pub async fn open(profile: &Path, url: &str) -> Self {
        let mut command = chromium(profile);
        command.arg("--remote-debugging-pipe");
        let mut browser =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let replies = BufReader::new(browser.stdout.take().unwrap());
        let mut tab = Self { browser, replies, session: None };
        let target = tab.call("Target.createTarget", json!({"url": url})).await["targetId"].take();
        let mut attached =
            tab.call("Target.attachToTarget", json!({"targetId": target, "flatten": true})).await;
        tab.session = Some(attached["sessionId"].take());
        tab
    }

    /// The value of a JavaScript expression, or of the promise that it gives. Null if it throws.
    pub async fn evaluate(&mut self, expression: &str) -> Value {
        let parameters = json!({"expression": expression, "awaitPromise": true, "returnByValue": true});
        self.call("Runtime.evaluate", parameters).await["result"]["value"].take()
    }

    pub async fn until_it_shows(&mut self, text: &str) {
        eventually(async || match self.evaluate("document.body.innerText").await {
            Value::String(shown) if shown.contains(text) => Ok(()),
            shown => Err(format!("no {text:?} in {shown}")),
        })
        .await;
    }

    /// Waits until a JavaScript expression gives a value that satisfies `condition`.
    pub async fn until(&mut self, expression: &str, condition: impl Fn(&Value) -> bool) -> Value {
        eventually(async || {
            let value = self.evaluate(expression).await;
            if condition(&value) { Ok(value) } else { Err(format!("{expression} is {value}")) }
        })
        .await
    }

    /// Any command of the DevTools protocol.
    pub async fn call(&mut self, method: &str, parameters: Value) -> Value {
        let mut message = json!({"id": 1, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        self.browser.stdin.as_mut().unwrap().write_all(format!("{message}\0").as_bytes()).await.unwrap();
        loop {
            let mut bytes = Vec::new();
            tokio::time::timeout(PATIENCE, self.replies.read_until(0, &mut bytes)).await.unwrap().unwrap();
            let mut reply: Value = serde_json::from_slice(bytes.strip_suffix(&[0]).unwrap()).unwrap();
            // Events have no id.
            if reply["id"] == 1 {
                return reply["result"].take();
            }
        }
    }
}
