//! `computer` and the type `browser`, in the desktop image.

use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_tests::{
    Rig, Sandbox, Service, Target, eventually, image,
    loopback::{Response, Untouched},
};
use serde_json::json;

const NAMES: &str =
    "hosts = { 'site.example.com' = '127.0.0.1', 'other.example.com' = '127.0.0.1' }";

fn desktop(keys: &str) -> Sandbox {
    let rig = Rig::default();
    rig.configure(&format!(
        "[profile.default]\nsandbox.image = '{}'\n{keys}",
        image("desktop")
    ));
    Sandbox {
        id: rig
            .run(&["create", "--mode", "allow_all"])
            .ok()
            .trim()
            .into(),
        rig,
        target: Target::Debian,
    }
}

/// Takes a screenshot, and counts the pixels of each colour.
fn pixels<const N: usize>(sandbox: &Sandbox, colours: [[u8; 3]; N]) -> [usize; N] {
    let result = sandbox.call("computer_screenshot", json!({}));
    let png = BASE64_STANDARD
        .decode(result["images"][0]["data"].as_str().unwrap())
        .unwrap();
    let mut reader = png::Decoder::new(Cursor::new(png)).read_info().unwrap();
    let mut bytes = vec![0; reader.output_buffer_size().unwrap()];
    assert_eq!(
        result["data"]["width"],
        reader.next_frame(&mut bytes).unwrap().width
    );
    colours.map(|colour| bytes.chunks(3).filter(|pixel| *pixel == colour).count())
}

/// A page that fills the screen, and shows and reports the input that it receives.
const PAGE: &str = r#"<meta charset=utf-8><body style="margin: 0; height: 9000px">
<textarea id=box style="position: fixed; width: 100%; height: 50%; font-size: 90px; color: #00f; background: #f00; caret-color: transparent"></textarea>
<script>
let told = Promise.resolve()
const tell = text => told = told.then(() => fetch('/told', {method: 'POST', body: text}))
for (const kind of ['click', 'dblclick', 'contextmenu', 'mousedown', 'mouseup'])
  addEventListener(kind, event => { tell(`${kind} ${event.screenX},${event.screenY}`); if (event.button) event.preventDefault() })
addEventListener('wheel', event => tell(`wheel ${Math.sign(event.deltaY)}`))
box.onclick = () => box.style.background = '#0f0'
box.oninput = () => tell(`text ${box.value}`)
</script>"#;

#[test]
#[ignore = "run by tests/run full"]
fn slow_docker_clicks_and_keys_reach_a_real_window_and_the_screenshot_shows_them() {
    let site = Service::new(|_, _| Response::new(200, "text/html", PAGE));
    let address = site
        .url
        .trim_start_matches("http://")
        .replace("127.0.0.1", "site.example.com");
    let sandbox = desktop(&format!(
        "computer = true\nnetwork = {{ allow_private = ['{address}'], {NAMES} }}"
    ));
    let act = |input| drop(sandbox.data("computer", input));
    let told = |words: &str| {
        eventually(words, || {
            site.seen()
                .iter()
                .any(|request| request.body == words.as_bytes())
        })
    };
    const COLOURS: [[u8; 3]; 3] = [[255, 0, 0], [0, 255, 0], [0, 0, 255]];
    sandbox.data(
        "bash",
        json!({"command": format!("chromium --kiosk http://{address}/"), "background": true}),
    );
    eventually("the page shows", || pixels(&sandbox, COLOURS)[0] > 300_000);
    assert_eq!(pixels(&sandbox, COLOURS)[1..], [0, 0]);

    act(json!({"action": "click", "x": 200, "y": 210}));
    told("click 200,210");
    act(json!({"action": "type", "text": "Héllo, $(世界)\n-1"}));
    told("text Héllo, $(世界)\n-1");
    eventually(
        "the click and the text show",
        || matches!(pixels(&sandbox, COLOURS), [0, green, blue] if green > 300_000 && blue > 2000),
    );
    act(json!({"action": "key", "key": "ctrl+a"}));
    act(json!({"action": "key", "key": "Backspace"}));
    told("text ");
    for (input, words) in [
        (
            json!({"action": "double_click", "x": 300, "y": 600}),
            "dblclick 300,600",
        ),
        (
            json!({"action": "drag", "x": 50, "y": 650, "to_x": 500, "to_y": 660}),
            "mouseup 500,660",
        ),
        (json!({"action": "scroll", "direction": "up"}), "wheel -1"),
    ] {
        act(input);
        told(words);
    }
    act(json!({"action": "move", "x": 400, "y": 620}));
    act(json!({"action": "right_click"}));
    told("contextmenu 400,620");

    for input in [
        json!({"action": "click", "x": 9000, "y": 1}),
        json!({"action": "click", "x": -1, "y": 1}),
        json!({"action": "drag", "x": 1, "y": 1}),
        json!({"action": "key", "key": "ctrl+nonsense"}),
        json!({"action": "type", "text": "a", "x": 1, "y": 1}),
        json!({"action": "dance"}),
    ] {
        sandbox.failure("computer", input, "invalid_input");
    }
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_docker_a_browser_runs_scripts_and_reaches_only_allowed_hosts() {
    let other = Untouched::default();
    let page = format!(
        "<title>Made</title><img src='http://other.example.com:{}/'><p id=p></p><script>p.textContent = 'Sum: ' + 6 * 7</script>",
        other.port()
    );
    let site = Service::new(move |_, _| Response::new(200, "text/html", page.clone()));
    let address = site
        .url
        .trim_start_matches("http://")
        .replace("127.0.0.1", "site.example.com");
    let sandbox = desktop(&format!(
        "tools = ['render']\nnetwork = {{ allow_private = ['{address}'], {NAMES} }}\n\
         [tool.render]\ntype = 'browser'\ndescription = 'Renders a page.'"
    ));
    let text = sandbox.text("render", json!({"url": format!("http://{address}/$(id)")}));
    assert!(
        text.contains("Title: Made") && text.contains("Sum: 42"),
        "{text}"
    );
    assert!(site.seen().iter().any(|request| request.path == "/$(id)"));
    sandbox.failure(
        "render",
        json!({"url": format!("http://other.example.com:{}/", other.port())}),
        "blocked_address",
    );
    sandbox.failure(
        "render",
        json!({"url": "file:///etc/passwd"}),
        "invalid_input",
    );
    other.check();
}
