//! Who can read the page.

use podpick_harness::browser::REBOUND_HOST;

use super::*;

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn the_page_asks_for_the_token_once_and_keeps_it_out_of_urls() {
    let pods = pods(1);
    let setup = podpick().pools(pool_of(&pods)).file("token", "correct-horse");
    let controller = setup.args(["--token-file=token"]).controller().await;
    let url = format!("http://{}/", controller.admin);
    let mut tab = Tab::open(&controller.folder().join("browser"), &url).await;
    tab.until_it_shows("This controller needs its token").await;

    for (token, expected) in [("wrong", "That token is wrong."), ("correct-horse", "Pool llama")] {
        tab.evaluate(&format!("document.querySelector('form input').value = '{token}'")).await;
        tab.evaluate("document.querySelector('form button').click()").await;
        tab.until_it_shows(expected).await;
    }
    let urls = tab.evaluate("location.href + performance.getEntries().map(entry => entry.name)").await;
    assert!(urls.as_str().is_some_and(|urls| urls.contains("/status") && !urls.contains("horse")), "{urls}");

    tab.evaluate("document.body.innerText = ''; location.reload()").await;
    tab.until_it_shows("Pool llama").await;
    assert_eq!(tab.evaluate("document.querySelector('form').hidden").await, true);
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn a_page_whose_name_resolves_to_the_admin_port_can_read_nothing() {
    let pods = pods(1);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let url = format!("http://{REBOUND_HOST}:{}/", controller.admin.port());
    let mut tab = Tab::open(&controller.folder().join("browser"), &url).await;
    tab.until_it_shows("is not this port's own").await;
    for path in ["status", "history", "requests", "metrics"] {
        for headers in ["{}", "{'accept-language': ''}"] {
            let script = format!("fetch('{path}', {{headers: {headers}}}).then(response => response.status)");
            assert_eq!(tab.evaluate(&script).await, 403, "{path} with {headers}");
        }
    }
}
