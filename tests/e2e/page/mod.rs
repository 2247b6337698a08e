//! The admin page, in a real browser.

mod access;
mod content;
mod incidents;
mod layout;

use podpick_harness::browser::Tab;
use podpick_harness::client::{chat, streamed_chat};
use podpick_harness::pods;
use podpick_sim::Fault;
use serde_json::{Value, json};

use crate::*;

async fn open(podpick: &Podpick) -> Tab {
    let mut tab = Tab::open(&podpick.folder().join("browser"), &format!("http://{}/", podpick.admin)).await;
    tab.until_it_shows("Recent requests").await;
    tab
}

/// An expression for the texts in one column of a section's table.
fn column(section: &str, title: &str) -> String {
    format!(
        "(table => {{
            const place = [...table.rows[0].cells].findIndex(cell => cell.textContent === '{title}');
            return [...table.tBodies[0].rows].map(row => row.cells[place].innerText.trim());
        }})(document.querySelector('[data-key=\"{section}\"] table'))"
    )
}

fn starts_with(text: &Value, start: &str) -> bool {
    text.as_str().is_some_and(|text| text.starts_with(start))
}

/// Waits until the page has shown two more answers.
async fn let_it_refresh(tab: &mut Tab) {
    tab.evaluate("performance.clearResourceTimings()").await;
    let asked = "performance.getEntries().filter(entry => entry.name.endsWith('/status')).length";
    tab.until(asked, |count| count.as_u64() > Some(2)).await;
}
