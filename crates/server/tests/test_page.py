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
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select

FLAGS = [
    "--headless",
    "--window-size=1100,800",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img src=x onerror=document.title=1><script>document.title=2</script><b>"
ENDLESS = {"ignore_eos": True, "max_tokens": 100_000}

# Records each request, and adds `extra` to it. Once `scripted` is set, the test writes the replies.
INSTRUMENT = """
    const [extra, plain] = [arguments[0], fetch];
    window.sent = [];
    window.fetch = async (url, init) => {
      if (!init.body) return plain(url, init);
      sent.push(JSON.parse(init.body));
      if (!window.scripted) return plain(url, { ...init, body: JSON.stringify({ ...sent.at(-1), ...extra }) });
      const stream = new ReadableStream({ start: (controller) => (window.reply = controller) });
      return new Response(stream.pipeThrough(new TextEncoderStream()));
    };
"""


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
    """The page in the current tab. `extra` joins each request, to make a random model write what a test needs."""

    def __init__(self, browser, server, *, fresh=True, **extra):
        self.browser, self.extra = browser, extra
        if fresh:
            storage = {"origin": server.url, "storageTypes": "local_storage"}
            browser.execute_cdp_cmd("Storage.clearDataForOrigin", storage)
            browser.get_log("browser")
        browser.get(server.url)
        self.run(INSTRUMENT, extra)

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def reload(self):
        self.browser.refresh()
        self.run(INSTRUMENT, self.extra)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def __getitem__(self, selector):
        return self.all(selector)[-1]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.run(script, selector)

    def text(self, selector):
        return self.texts(selector)[-1]

    def draft(self):
        return self["#message"].get_property("value")

    def fill_settings(self, **values):
        self["#open-settings"].click()
        for name, value in values.items():
            field = self[f"[name={name}]"]
            if field.tag_name == "select":
                Select(field).select_by_value(value)
            else:
                field.clear()
                field.send_keys(str(value))

    def configure(self, **values):
        self.fill_settings(**values)
        self["#save-settings"].click()

    def type(self, *keys):
        self["#message"].send_keys(*keys)

    def wait(self):
        wait_until(lambda: not self["#send"].get_property("hidden"))

    def say(self, text):
        self.type(text, Keys.ENTER)
        self.wait()

    def start_scripted(self, question="Hello"):
        self.run("window.scripted = true; window.reply = null")
        self.type(question, Keys.ENTER)
        wait_until(lambda: self.run("return !!reply"))

    def write(self, text):
        chunk = json.dumps({"choices": [{"delta": {"content": text}}]})
        self.run("reply.enqueue(arguments[0])", f"data: {chunk}\n\n")

    def end(self):
        self.run("reply.enqueue('data: [DONE]\\n\\n')")
        self.wait()

    def converse(self, *pairs):
        for question, answer in pairs:
            self.start_scripted(question)
            self.write(answer)
            self.end()

    def sent(self):
        return self.run("return sent")

    def loaded(self):
        return self.run("return performance.getEntriesByType('resource').map(({ name }) => name)")

    def contents_sent(self):
        return [message["content"] for message in self.sent()[-1]["messages"]]

    def settle(self):
        """Waits until a change has been laid out, and its scroll events have come."""
        self.browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def distance_from_end(self):
        self.settle()
        return self.run("return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight")

    def copied_by(self, selector):
        """What a button puts on the clipboard, as pasting shows it."""
        self[selector].click()
        wait_until(lambda: self.all(f"{selector} [href='#done-icon']"))
        self.type(Keys.CONTROL, "a")
        self.type(Keys.CONTROL, "v")
        return self.draft()


@pytest.fixture
def tabs(browser):
    """Two tabs, as functions that switch to them. The first is current."""
    first = browser.current_window_handle
    browser.switch_to.new_window("tab")
    second = browser.current_window_handle
    browser.switch_to.window(first)
    yield lambda: browser.switch_to.window(first), lambda: browser.switch_to.window(second)
    browser.switch_to.window(second)
    browser.close()
    browser.switch_to.window(first)


def test_a_conversation_with_settings(browser, rwkv):
    letters = {str(byte): 50 for byte in b"abcdefgh"}
    page = Page(browser, rwkv, logit_bias=letters)
    wait_until(lambda: page.texts("#model option") == ["rwkv7.bin", "poet (rwkv7.bin)"])
    Select(page["#model"]).select_by_value("poet")
    settings = {"temperature": 1.5, "top_p": 0.9, "max_tokens": 20, "seed": 4}
    settings |= {"presence_penalty": 0.5, "frequency_penalty": 0.25}
    page.configure(system="Be brief", **settings)
    messages = [{"role": "system", "content": "Be brief"}]
    for question in "Hello", "And then?":
        page.say(question)
        messages.append({"role": "user", "content": question})
        reply = rwkv.chat(messages, {"state": "poet"}, logit_bias=letters, **settings)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        assert page.text(".answer") == messages[-1]["content"]
    figures = r"poet · 20 tokens · [\d.]+ tokens/s · first after [\d.]+ s · cut short.*"
    assert re.fullmatch(figures, page.text(".figures"))

    page["#new-chat"].click()
    assert not page.all(".turn") and page["#welcome"].is_displayed()
    page.type("One", Keys.SHIFT, Keys.ENTER)
    page.say("two")
    assert page.contents_sent() == ["Be brief", "One\ntwo"]

    assert page.loaded() and all(address.startswith(rwkv.url + "/") for address in page.loaded())
    assert browser.get_log("browser") == []
    page.reload()
    page.say("Again")
    assert page.sent()[-1].items() >= {"model": "poet", **settings}.items()


def test_chats_and_drafts_survive_a_reload(browser, rwkv):
    page = Page(browser, rwkv)
    page.converse(("Finches", "They sing."))
    page.type("About finches")
    page["#new-chat"].click()
    assert page.draft() == ""
    page.start_scripted("Owls")
    page.write("They hoo")
    wait_until(lambda: page.text(".answer"))
    page.type("About owls")

    page.reload()
    assert page.texts("#chats a") == ["Owls", "Finches"]
    assert page.text(".answer") == "They hoo" and page.draft() == "About owls"
    page["#search"].send_keys("SING")
    assert page.texts("#chats a") == ["Finches"]
    page["#chats a"].click()
    wait_until(lambda: page.text(".answer") == "They sing.")
    assert page.draft() == "About finches"
    page.start_scripted("?")
    assert page.contents_sent() == ["Finches", "They sing.", "About finches?"]


def test_a_reply_goes_on_while_another_chat_is_open(browser, rwkv):
    page = Page(browser, rwkv)
    page.start_scripted()
    page["#new-chat"].click()
    page.write("Meanwhile")
    page.end()
    wait_until(lambda: not page.all("#chats .answering"))
    assert not page.all(".turn")
    browser.back()
    wait_until(lambda: page.texts(".answer") == ["Meanwhile"])


def test_retrying_and_editing_lose_nothing(browser, rwkv):
    page = Page(browser, rwkv, max_tokens=1, logit_bias={"97": 100})
    page.converse(("One", "1"), ("Two", "2"))
    page.run("window.scripted = false")
    page[".retry"].click()
    page.wait()
    assert page.contents_sent() == ["One", "1", "Two"] and page.texts(".answer") == ["1", "a"]
    page["#undo"].click()
    assert page.texts(".answer") == ["1", "2"]

    page[".edit"].click()
    browser.switch_to.active_element.send_keys(" more", Keys.ESCAPE)
    assert page[".question"].text == "Two"
    page.all(".edit")[0].click()
    browser.switch_to.active_element.send_keys(" more", Keys.ENTER)
    page.wait()
    assert page.contents_sent() == page.texts(".question") == ["One more"]
    assert page.texts("#chats a") == ["One more", "One"]


def test_deleting_and_undoing(browser, rwkv):
    page = Page(browser, rwkv)
    page.converse(("One", "1"), ("Two", "2"))
    page.all(".delete")[0].click()
    page.reload()
    assert page.texts(".question") == ["Two"]
    page.type("Draft")
    page["#chats button"].click()
    assert not page.all(".turn, #chats li") and page.run("return localStorage.length") == 0
    page["#undo"].click()
    page.reload()
    assert page.texts(".answer") == ["2"] and page.draft() == "Draft"


def test_exporting(browser, rwkv, tmp_path):
    page = Page(browser, rwkv)
    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
    )
    page.converse(("Où/est-il?", "*Ici*"))
    for kind in "markdown", "json":
        page["#export"].click()
        page[f"#export-{kind}"].click()
    wait_until(lambda: {path.name for path in tmp_path.iterdir()} == {"Où-est-il.md", "Où-est-il.json"})
    markdown = (tmp_path / "Où-est-il.md").read_text("utf-8")
    assert markdown == "## You\n\nOù/est-il?\n\n## rwkv7.bin\n\n*Ici*\n"
    assert json.loads((tmp_path / "Où-est-il.json").read_bytes())["messages"] == [
        {"role": "user", "content": "Où/est-il?"},
        {"role": "assistant", "content": "*Ici*"},
    ]


def test_markdown_and_copying(browser, rwkv):
    code = "if a < b:\n\tprint('&amp;')"
    text = f"# Title\n3. **bold** `x` &lt;\n\n| a |\n|--:|\n| 1 |\n\n```python\n{code}\n```"
    page = Page(browser, rwkv)
    page.start_scripted("*Question*")
    # A reply that arrives in pieces ends as the same document, and keeps the nodes that were finished.
    page.write(text[:15])
    heading = wait_until(lambda: page.all(".answer h1"))[0]
    page.write(text[15:])
    page.end()
    assert heading.text == "Title"
    assert page.text("ol[start='3'] li") == "bold x <" and page.text("li strong") == "bold"
    assert page["td"].value_of_css_property("text-align") == "right"
    assert page.text("figcaption span") == "python" and page.text("pre") == code
    assert "monospace" in page["pre code"].value_of_css_property("font-family")
    assert page.copied_by(".copy-code") == code
    assert page.copied_by(".copy-answer") == text
    # As over plain HTTP from another machine.
    page.run("delete Navigator.prototype.clipboard")
    assert page.copied_by(".copy-question") == "*Question*"


def test_html_stays_text_and_images_are_not_fetched(browser, rwkv):
    page = Page(browser, rwkv)
    links = f"![a bird]({rwkv.url}/bird.png) [script](javascript:alert(1)) [file](/metrics)"
    page.converse((MARKUP, f"{MARKUP}\n\n{links}"))
    assert page.texts(".answer p")[0] == page.text(".question") == page.text("#chats a") == MARKUP
    assert not page.all(":is(#turns, #chats) :is(img, script, b)") and browser.title == "Redpoll"
    assert page.texts(".answer a") == ["Image: a bird"]
    assert not any("bird" in address for address in page.loaded())
    assert browser.get_log("browser") == []
    # The page's policy would stop a slip in its script, too.
    with pytest.raises(Exception, match="TrustedHTML"):
        page.run("document.body.innerHTML = '<b>'")


def test_streaming_and_the_stop_button(browser, serve):
    server = serve(model="world.bin")
    page = Page(browser, server, **ENDLESS, logit_bias={"98": 100})
    page.type("Hello", Keys.ENTER)
    seen = wait_until(lambda: page.text(".answer"))
    wait_until(lambda: len(page.text(".answer")) > len(seen))
    wait_until(lambda: "tokens/s" in page.text(".figures"))
    assert not page["#send"].is_displayed()
    page["#stop"].click()
    server.wait_for(**{"choices_finished_total cancelled": 1})
    page.wait()
    assert page.text(".figures").endswith("stopped")
    assert page.text(".answer").startswith(seen)


def test_reasoning_folds(browser, rwkv):
    forced = {"type": "json_schema", "json_schema": {"schema": {"const": MARKUP}}}
    page = Page(browser, rwkv, response_format=forced, thinking_budget=12, seed=1)
    page.configure(thinking="on")
    page.say("Hello")
    assert page.sent()[0]["thinking"] is True
    assert json.loads(page.text(".answer")) == MARKUP
    assert page.text(".reasoning") and not page[".reasoning"].is_displayed()
    page["summary"].click()
    assert page[".reasoning"].is_displayed()


def test_a_refused_message_stays_and_is_not_sent_again(browser, llama):
    page = Page(browser, llama, top_p=7)
    page.say("Hello")
    assert "top_p" in page[".turn .problem"].text and page.text(".question") == "Hello"
    page.say("Next")
    assert page.contents_sent() == ["Next"]


def test_a_stopped_server_loses_no_text_and_says_what_happened(browser, serve):
    server = serve()
    page = Page(browser, server, **ENDLESS, logit_bias={"97": 100})
    page.type("First", Keys.ENTER, "Draft")
    wait_until(lambda: page.text(".answer"))
    server.process.kill()
    server.process.wait()
    page.wait()
    assert "connection to the server was lost" in page[".turn .problem"].text
    assert page.text(".answer").startswith("a") and page.draft() == "Draft"

    page.type(Keys.ENTER, "Third")
    page.wait()
    assert f"127.0.0.1:{server.port} cannot be reached" in page[".turn .problem"].text
    assert page.texts(".question") == ["First", "Draft"] and page.draft() == "Third"


def test_a_double_click_counts_once_and_the_box_keeps_the_focus(browser, serve):
    server = serve()
    page = Page(browser, server, **ENDLESS, logit_bias={"97": 100})

    def double_click(selector):
        # The pause is a person's, and lets the other button appear in the same place.
        ActionChains(browser, duration=0).click(page[selector]).pause(0.1).click().perform()
        assert browser.switch_to.active_element == page["#message"]

    page.type("Hello")
    double_click("#send")
    wait_until(lambda: page.text(".answer"))
    assert page["#stop"].is_displayed()
    # A click elsewhere ends the run of clicks.
    ActionChains(browser, duration=0).click(page["#message"]).send_keys("Draft").perform()
    double_click("#stop")
    page.wait()
    assert len(page.sent()) == 1 and page.draft() == "Draft"


def test_two_tabs_share_settings_and_chats(browser, rwkv, tabs):
    to_first, to_second = tabs
    page = Page(browser, rwkv)
    to_second()
    Page(browser, rwkv, fresh=False).fill_settings(top_p=0.5)
    to_first()
    page.configure(seed=4)
    to_second()
    page["#save-settings"].click()
    to_first()
    page.start_scripted("Shared")
    assert page.sent()[0].items() >= {"seed": 4, "top_p": 0.5}.items()

    # Both tabs write to one chat at once, and neither version is lost.
    to_second()
    wait_until(lambda: page.all("#chats a"))[0].click()
    wait_until(lambda: page.all(".turn"))
    page.converse(("Second tab", "2"))
    to_first()
    page.write("1")
    page.end()
    stored = [json.loads(text) for text in page.run("return Object.values(localStorage)")]
    answers = [[turn["answer"] for turn in chat["turns"]] for chat in stored if "turns" in chat]
    assert ["1"] in answers and ["", "2"] in answers


def test_an_invalid_setting_is_never_saved(browser, rwkv):
    page = Page(browser, rwkv)
    page.configure(top_p=0.5)
    page.configure(top_p=7)
    assert page["#settings"].is_displayed()
    page["[name=top_p]"].send_keys(Keys.ESCAPE)
    wait_until(lambda: not page["#settings"].is_displayed())
    page.start_scripted()
    assert page.sent()[0]["top_p"] == 0.5


def test_storage_that_is_damaged_or_full(browser, rwkv):
    page = Page(browser, rwkv)
    old = {"settings": '{"top_p": "7", "seed": "4", "state": "gone"}', "chat:a": "{", "chat:b": "[]"}
    page.run("Object.assign(localStorage, arguments[0])", old)
    page.reload()
    page.converse(("Kept", "1"))
    assert page.sent()[0]["seed"] == 4 and not {"top_p", "state"} & set(page.sent()[0])
    page.run(
        """for (let size = 1 << 23; size; size >>= 1) {
             try { localStorage[size] = "x".repeat(size) } catch {}
           }"""
    )
    page.converse(("Too much", "2"))
    assert "storage is full" in page["#notice"].text and page.texts(".answer") == ["1", "2"]
    page.reload()
    assert page.texts(".answer") == ["1"]


def test_it_asks_for_the_key_until_it_is_right(browser, serve):
    page = Page(browser, serve("--api-key=sesame", f"--name={MARKUP}"), max_tokens=3)
    wait_until(page["#key"].is_displayed)
    page["#key"].send_keys("barley", Keys.ENTER)
    wait_until(lambda: "refused" in page["#key-problem"].text)
    browser.switch_to.active_element.send_keys("sesame", Keys.ENTER)
    wait_until(lambda: page.texts("#model option") == [MARKUP])
    page.reload()
    page.say("Hello")
    assert "token" in page.text(".figures") and not any(page.texts(".problem"))


def test_scrolling_follows_until_the_reader_leaves(browser, rwkv):
    page = Page(browser, rwkv)
    page.start_scripted()

    def grow():
        count = len(page.all(".answer p"))
        page.write("line\n\n" * 30)
        wait_until(lambda: len(page.all(".answer p")) == count + 30)

    grow()
    height = page["#message"].size["height"]
    page.type("a", Keys.SHIFT, *[Keys.ENTER] * 5)
    assert page["#message"].size["height"] > 3 * height
    grow()
    assert page.distance_from_end() <= 1

    page.run("scroller.scrollTop = 100")
    page.settle()
    grow()
    assert page.distance_from_end() > 500 and page.run("return scroller.scrollTop") == 100
    page["#to-end"].click()
    grow()
    assert page.distance_from_end() <= 1


def test_a_model_with_no_template_continues_text(browser, untemplated):
    page = Page(browser, untemplated, max_tokens=3, logit_bias={str(ord("*")): 100})
    wait_until(lambda: "continues" in page.text("#greeting"))
    page.say("Once")
    assert page.text(".answer") == "***"


def test_a_narrow_screen(browser, rwkv):
    phone = {"width": 320, "height": 560, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        page = Page(browser, rwkv)
        wide = "w" * 60
        page.converse((wide, f"{wide}\n```\n{wide}\n```\n|{wide}|\n|-|"))
        assert not page["#sidebar"].is_displayed()
        page["#open-sidebar"].click()
        wait_until(lambda: page["#sidebar"].location["x"] == 0)
        page["#chats a"].click()
        page["#open-settings"].click()
        for selector in "body", "main", "#settings":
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
