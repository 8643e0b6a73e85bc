"""The chat page, in Chromium."""

import http.server
import json
import os
import re
import shutil
import threading

import pytest
from harness import COMPLETIONS, missing, wait_until
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import Select

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img src=x onerror=document.title=1><script>document.title=2</script><b>&amp;"


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or missing("chromium")
    driver = shutil.which("chromedriver") or missing("chromedriver")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    """`extra` joins each request, to make a random model write what a test needs."""

    def __init__(self, browser, server, **extra):
        self.browser = browser
        storage = {"origin": server.url, "storageTypes": "local_storage"}
        browser.execute_cdp_cmd("Storage.clearDataForOrigin", storage)
        browser.get_log("browser")
        browser.get(server.url)
        browser.execute_script(
            """
            const [extra, plain] = [arguments[0], fetch];
            window.sent = [];
            window.fetch = (url, init) => {
              if (!init.body) return plain(url, init);
              sent.push(JSON.parse(init.body));
              return plain(url, { ...init, body: JSON.stringify({ ...sent.at(-1), ...extra }) });
            };
            """,
            extra,
        )

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def __getitem__(self, selector):
        return self.all(selector)[-1]

    def text(self, selector):
        return self[selector].get_property("textContent")

    def configure(self, **values):
        self["#open-settings"].click()
        for name, value in values.items():
            field = self[f"[name={name}]"]
            if field.tag_name == "select":
                Select(field).select_by_value(value)
            else:
                field.clear()
                field.send_keys(str(value))
        self["#done"].click()

    def say(self, text):
        self["#message"].send_keys(text, Keys.ENTER)
        wait_until(self["#send"].is_displayed)

    def sent(self):
        return self.browser.execute_script("return sent")


def test_a_conversation_with_settings(browser, rwkv):
    letters = {str(byte): 50 for byte in b"abcdefgh"}
    page = Page(browser, rwkv, logit_bias=letters)
    wait_until(lambda: page.text("#model") == "rwkv7.bin")
    settings = {"temperature": 1.5, "top_p": 0.9, "max_tokens": 20, "seed": 4}
    settings |= {"presence_penalty": 0.5, "frequency_penalty": 0.25}
    page.configure(system="Be brief", state="poet", **settings)
    messages = [{"role": "system", "content": "Be brief"}]
    for question in "Hello", "And then?":
        page.say(question)
        messages.append({"role": "user", "content": question})
        reply = rwkv.chat(messages, {"state": "poet"}, logit_bias=letters, **settings)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        assert page.text(".answer") == messages[-1]["content"]
    assert re.fullmatch(r"20 tokens · [\d.]+ tokens/s · cut short.*", page.text(".figures"))

    page["#clear"].click()
    assert not page.all("article") and page["#welcome"].is_displayed()
    page["#message"].send_keys("One", Keys.SHIFT, Keys.ENTER)
    page.say("two")
    assert page.sent()[-1]["messages"][1:] == [{"role": "user", "content": "One\ntwo"}]

    loaded = browser.execute_script("return performance.getEntriesByType('resource')")
    assert loaded and all(entry["name"].startswith(rwkv.url + "/") for entry in loaded)
    assert browser.get_log("browser") == []
    browser.refresh()
    assert page["[name=seed]"].get_property("value") == "4"


def test_streaming_and_the_stop_button(browser, serve):
    server = serve(model="world.bin")
    page = Page(browser, server, ignore_eos=True, max_tokens=100_000)
    page["#message"].send_keys("Hello", Keys.ENTER)
    seen = wait_until(lambda: page.text(".answer"))
    wait_until(lambda: len(page.text(".answer")) > len(seen))
    wait_until(lambda: "tokens/s" in page.text(".figures"))
    assert not page["#send"].is_displayed()
    page["#stop"].click()
    server.wait_for(**{"choices_finished_total cancelled": 1})
    wait_until(page["#send"].is_displayed)
    assert page.text(".figures").endswith("stopped")
    assert page.text(".answer").startswith(seen)


def test_reasoning_folds_and_output_stays_text(browser, rwkv):
    forced = {"type": "json_schema", "json_schema": {"schema": {"const": MARKUP}}}
    page = Page(browser, rwkv, response_format=forced, thinking_budget=12, seed=1)
    page.configure(thinking="on")
    page.say(MARKUP)
    assert page.sent()[0]["thinking"] is True
    assert json.loads(page.text(".answer")) == page.text(".user") == MARKUP
    assert not page.all("#turns :is(img, script, b)") and browser.title == "Redpoll"
    assert page.text(".reasoning") and not page[".reasoning"].is_displayed()
    page["summary"].click()
    assert page[".reasoning"].is_displayed()
    # The page's policy would stop a slip in its script, too.
    with pytest.raises(Exception, match="TrustedHTML"):
        browser.execute_script("document.body.innerHTML = '<b>'")


def test_a_refused_message_comes_back(browser, llama):
    page = Page(browser, llama, top_p=7)
    page.say("Hello")
    assert "top_p" in page["#notice"].text
    assert page["#message"].get_property("value") == "Hello" and not page.all("article")


def test_it_asks_for_the_key(browser, serve):
    page = Page(browser, serve("--api-key=sesame", f"--name={MARKUP}"), max_tokens=3)
    wait_until(page["#key-hint"].is_displayed)
    page["#key"].send_keys("sesame", Keys.ENTER)
    wait_until(lambda: page.text("#model") == MARKUP)
    page.say("Hello")
    assert "token" in page.text(".figures") and not page["#notice"].is_displayed()


def test_a_model_with_no_template_continues_text(browser, untemplated):
    page = Page(browser, untemplated, max_tokens=3, logit_bias={"97": 100})
    wait_until(lambda: "continues" in page.text("#greeting"))
    page.say("Once")
    assert page.text(".answer") == "aaa"


def test_a_narrow_screen(browser, rwkv):
    phone = {"width": 320, "height": 560, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        page = Page(browser, rwkv, max_tokens=200, logit_bias={"97": 100})
        page.say("w" * 60)
        page["#open-settings"].click()
        for selector in "body", "main", "dialog":
            box = page[selector]
            assert box.get_property("scrollWidth") <= box.get_property("clientWidth") <= 320
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_another_sites_page_gets_in_only_if_allowed(browser, serve):
    class Blank(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    def post(server, **init):
        script = """
            fetch(arguments[0], { method: "POST", ...arguments[1] })
              .then((response) => response.status, () => null)
              .then(arguments[2]);
        """
        body = json.dumps({"prompt": "a", "max_tokens": 1})
        return browser.execute_async_script(script, server.url + COMPLETIONS, {"body": body, **init})

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        origin = f"http://127.0.0.1:{site.server_port}"
        browser.get(origin)
        site.shutdown()
    closed, opened = serve(), serve(f"--allow-origin={origin}")
    as_json = {"headers": {"Content-Type": "application/json"}}
    assert post(opened, **as_json) == 200
    assert post(closed, **as_json) is None
    post(closed, mode="no-cors")
    metrics = closed.metrics()
    assert metrics[f"http_responses_total {COMPLETIONS} 403"] == 2
    assert metrics["prompts_total"] == 0
