//! Whether the page can be read: with many servers, long names, a small screen and either colour scheme.

use super::*;

const LONG_NAME: &str = "llama-3-70b-instruct-decode-7d9f8b6c5d";

/// The lowest contrast of any text with the background, as WCAG defines that.
const LOWEST_CONTRAST: &str = "(() => {
    const linear = value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
    const luminance = colour => colour.match(/\\d+/g).slice(0, 3).reduce((sum, part, i) => sum + linear(part / 255) * [0.2126, 0.7152, 0.0722][i], 0.05);
    const back = luminance(getComputedStyle(document.documentElement).backgroundColor);
    const texts = [...document.querySelectorAll('header :not(input), main *')].map(node => luminance(getComputedStyle(node).color));
    return Math.min(...texts.map(text => Math.max(text / back, back / text)));
})()";

fn with_long_names(pods: &[Pod]) -> Value {
    let endpoint =
        |(pod, number): (&Pod, _)| json!({"address": pod.address(), "name": format!("{LONG_NAME}-{number}")});
    json!({"pools": [{"name": "llama", "endpoints": Value::from_iter(pods.iter().zip(0..).map(endpoint))}]})
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium: make test-monitoring"]
async fn among_200_servers_a_dead_one_comes_first_and_the_list_can_be_sorted_and_filtered() {
    let mut pods = pods(200);
    let controller = podpick().pools(with_long_names(&pods)).controller().await;
    let (mut tab, names) = (open(&controller).await, column("pool llama", "Server"));
    let is_first =
        |number: u32| move |names: &Value| starts_with(&names[0], &format!("{LONG_NAME}-{number}\n"));
    pods.remove(150);
    tab.until(&names, is_first(150)).await;
    for number in [0, 199] {
        tab.evaluate("document.querySelector('th button').click()").await;
        tab.until(&names, is_first(number)).await;
    }
    tab.evaluate("document.querySelector('#filter').focus()").await;
    tab.call("Input.insertText", json!({"text": "SILENT"})).await;
    tab.until(&names, |names| is_first(150)(names) && names[1].is_null()).await;
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn on_a_phone_names_and_states_are_in_view_and_a_refresh_keeps_the_scroll_and_the_selection() {
    let pods = pods(2);
    let podpick = podpick().pools(with_long_names(&pods)).run(WORKERS).await;
    let mut tab = open(&podpick).await;
    let phone = json!({"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": false});
    tab.call("Emulation.setDeviceMetricsOverride", phone).await;
    let is_whole = "[...document.querySelector('tbody tr').cells].slice(0, 2).map(cell =>
        cell.getBoundingClientRect().right <= 390 && cell.scrollWidth <= cell.clientWidth)";
    assert_eq!(tab.evaluate(is_whole).await, json!([true, true]));
    assert_eq!(tab.evaluate("document.documentElement.scrollWidth <= 390").await, true);

    tab.evaluate("document.querySelector('.scroll').scrollLeft = 200").await;
    tab.evaluate("getSelection().selectAllChildren(document.querySelector('td .dim'))").await;
    podpick.send(chat("otters", 1)).await.ok();
    tab.until(&column("pool llama", "Served"), |counts| counts.to_string().contains('1')).await;
    let_it_refresh(&mut tab).await;
    let kept =
        tab.evaluate("[document.querySelector('.scroll').scrollLeft, String(getSelection()).trim()]").await;
    assert_eq!(kept, json!([200, pods[0].address()]));
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn all_text_has_enough_contrast_in_light_and_in_dark() {
    let pods = pods(3);
    let mut file = with_long_names(&pods);
    file["pools"][0]["endpoints"][1]["cordoned"] = true.into();
    pods[2].set_fault(Fault::Asleep);
    let controller = podpick().pools(file).controller().await;
    let mut tab = open(&controller).await;
    tab.until("['good', 'warn', 'bad'].every(look => document.querySelector(`td .${look}`))", |all| {
        *all == true
    })
    .await;
    for scheme in ["light", "dark"] {
        tab.call(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        )
        .await;
        let lowest = tab.evaluate(LOWEST_CONTRAST).await;
        assert!(lowest.as_f64() >= Some(4.5), "{scheme}: {lowest}");
    }
}
