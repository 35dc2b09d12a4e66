"""The web page: its routes, and, where Chromium is installed, the page itself."""

import functools
import http.server
import io
import json
import re
import shutil
import threading
import urllib.error
import urllib.request

import pytest
from PIL import Image

from browser import Browser
from conftest import ROOT
from scripted import END, calls
from short_memory import offloading_flags
from watching import wait_until

FROM_BROWSER = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
KEY = {"x-api-key": "sesame"}
MARKUP = '<img src="/seen" onerror="document.title = 1"><script>document.title = 2</script>'


def get(url, headers=None):
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers or {}))
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.headers, response.read().decode()


@pytest.fixture(scope="module")
def paged(serve, sluice, synth):
    """A server with room for only some of its experts, which has made one reply."""
    model = [synth("--layers", 3, "--kv-heads", 1, "--experts", 16, "--expert-width", 1024), "--max-model-len", 1024]
    model += ["--threads", 1]
    with serve(*model, "--device", "cpu", *offloading_flags(sluice, "cpu", *model)) as server:
        server.post("/v1/completions", {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True, "seed": 0})
        yield server


def test_only_browsers_get_the_page_and_it_needs_no_key_or_model(scripted):
    url = scripted(api_key="sesame", loading=True).url
    for accept in ("*/*", "application/json", "text/html, image/gif, image/jpeg, */*; q=0.2"):
        assert get(url, {"Accept": accept})[0] == 503
    assert [get(url + "/status", headers)[0] for headers in ({}, KEY)] == [401, 503]
    assert get(url + "/page/../status")[0] == get(url + "/page/")[0] == 404

    kinds = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
    for source in (ROOT / "src/server/page").iterdir():
        status, headers, text = get(url + ("/" if source.suffix == ".html" else f"/page/{source.name}"), FROM_BROWSER)
        assert (status, headers.get_content_type(), text) == (200, kinds[source.suffix], source.read_text())
        policy = headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none';")
        assert not re.search(r"unsafe|http|\*", policy.replace("style-src-attr 'unsafe-inline'", ""))


def test_status_gives_the_plan_the_experts_and_the_counts_of_the_metrics(paged):
    status = json.loads(get(paged.url + "/status")[2])
    assert (status["weights"], status["window"]) == ("random", 1024)
    assert status["totals"]["reply_tokens"] == paged.metric("vllm:generation_tokens_total") == 8
    assert status["totals"]["expert_misses"] == paged.metric("sluice:expert_misses_total") > 0

    kept, experts = map(int, re.search(r"(\d+) of (\d+) experts", paged.log).groups())
    homes = "".join(layer["homes"] for layer in status["experts"])
    assert (homes.count("h"), homes.count("d")) == (kept, experts - kept)
    assert all(len(layer["heat"]) == 16 and max(layer["heat"]) > 0 for layer in status["experts"])
    [memory] = status["memories"]
    assert memory["kind"] == "host"
    assert f"{memory['budget_bytes'] / 2**20:.1f} MiB allowed" in paged.log
    assert f"dense weights {memory['bytes']['dense'] / 2**20:.1f} MiB" in paged.log
    assert get(paged.url)[2] == '{"status":"ok"}'
    assert "/status" not in paged.log


def test_keys_that_share_a_server_do_not_see_which_experts_were_picked(serve):
    with serve("--device", "cpu", "--max-model-len", 1024, "--api-key", "sesame", "--api-key", "other") as server:
        asked = urllib.request.Request(server.url + "/v1/completions", b'{"prompt": "Hi", "ignore_eos": true}', KEY)
        urllib.request.urlopen(asked).close()
        status = json.loads(get(server.url + "/status", {"x-api-key": "other"})[2])
        assert status["totals"]["reply_tokens"] > 1
        assert status["experts"] == []
        assert status["totals"]["expert_hits"] == server.metric("sluice:expert_hits_total") == 0


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if not (program := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with Browser(program, tmp_path_factory.mktemp("chromium")) as running:
        yield running


@pytest.fixture
def browser(chromium):
    """Fails the test after any script error, breach of the policy, or request for another server."""
    chromium.imitate(1280, 800)
    chromium.events.clear()
    yield chromium
    origin = chromium.run("location.origin")
    chromium.open("about:blank")
    assert chromium.reported("Runtime.exceptionThrown") == []
    assert [note for note in chromium.reported("Log.entryAdded") if note["entry"]["source"] == "security"] == []
    urls = {sent["request"]["url"] for sent in chromium.reported("Network.requestWillBeSent")}
    assert [
        url for url in urls if not re.match(rf"data:|about:|blob:|{origin}/(page/.*|status|metrics|v1/chat/.*)?$", url)
    ] == []


def ask(browser, text, answer):
    browser.wait_for("#send")
    browser.enter("#draft", text)
    return browser.wait_for(".reply[aria-busy=false]:last-child", answer)


@pytest.fixture
def site_port(tmp_path):
    """That of another web site, on loopback."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site.server_port
        site.shutdown()


def test_only_our_own_and_listed_pages_drive_a_server_without_keys(serve, chromium, site_port):
    flags = ["--allowed-origins", f"http://friend.test:{site_port}", "--allowed-hosts", "ours.test"]
    with serve("--device", "cpu", "--max-model-len", 1024, *flags) as server:
        body = json.dumps({"prompt": "Hi", "max_tokens": 1})

        def post(base, mode):
            return f"fetch('{base}/v1/completions', {{method: 'POST', mode: '{mode}', body: '{body}'}})"

        chromium.open(f"http://foreign.test:{site_port}/")
        chromium.run(post(server.url, "no-cors"))
        frame = {"sandbox": "allow-scripts", "srcdoc": f"<script>{post(server.url, 'no-cors')}</script>"}
        chromium.run(f"document.body.append(Object.assign(document.createElement('iframe'), {json.dumps(frame)}))")
        server.wait_for_log("POST /v1/completions 403", times=2)  # the page and its frame

        chromium.open(server.url.replace("127.0.0.1", "foreign.test"))  # as after DNS rebinding
        assert "--allowed-hosts" in chromium.run("fetch('/status').then((answer) => answer.text())")
        assert chromium.run(post("", "cors") + ".then((answer) => answer.status)") == 403
        assert server.metric("vllm:prompt_tokens_total") == 0

        chromium.open(f"http://friend.test:{site_port}/")
        assert chromium.run(post(server.url, "cors") + ".then((answer) => answer.status)") == 200
        chromium.open(server.url.replace("127.0.0.1", "ours.test"))
        chromium.run("$('#temperature').value = 0")
        ask(chromium, "What is 47 + 38?", "85")
        chromium.open("about:blank")


@pytest.fixture
def pocket(serve):
    with serve("--device", "cpu", "--host-memory", "1G", "--api-key", "sesame") as server:
        yield server


def test_a_newcomers_first_visit(pocket, browser, tmp_path):
    browser.open(pocket.url)
    browser.enter("#key", "wrong")
    browser.wait_for("#key-note", "refused")
    browser.enter("#key", "sesame")
    browser.wait_for("#about", "demonstration")
    browser.run("$('#temperature').value = 0; $('#thinking').value = 'enabled'")

    browser.click("#examples button")
    browser.wait_for(".answer", "47 + 38 = 85")
    browser.wait_for(".thought", "47 + 30 = 77")

    (tmp_path / "broken.png").write_bytes(b"not a picture")
    browser.choose_file("#picker", tmp_path / "broken.png")
    browser.wait_for("#attached img")
    browser.wait_for("#send")
    browser.enter("#draft", "What is this?")
    browser.wait_for("#problem", "PNG")
    browser.click("#attached button")  # the refused message has come back to be mended
    browser.choose_file("#picker", ROOT / "models/pocket/picture.png")
    browser.wait_for("#attached img")
    ask(browser, "", "It is a blue triangle.")

    browser.click("#offer-tools")
    ask(browser, "What is 1234 * 56?", "69104")
    ask(browser, "What is the weather in Oslo?", '"Oslo"')
    browser.enter(".call textarea", "Sunny, 21 degrees")
    browser.wait_for(".reply[aria-busy=false] .answer", "Sunny, 21 degrees")

    conversation = browser.wait_for("#messages")
    browser.open(pocket.url)
    assert browser.wait_for("#messages", "Sunny") == conversation
    browser.wait_for("#memories", "of 1.0 GiB")
    browser.wait_for("#homes", "Host memory")
    assert int(browser.wait_for("#rate").replace(",", "")) > 0


@pytest.mark.parametrize(("scheme", "lightness"), [("light", range(200, 256)), ("dark", range(60))])
def test_it_fits_a_phone_and_the_map_shows_each_experts_place(browser, paged, scheme, lightness):
    browser.imitate(360, 700, scheme)
    browser.open(paged.url)
    for view, shown in (("chat", "#credit"), ("live", "#homes li")):
        browser.click(f"#show-{view}")
        browser.wait_for(shown)
        assert browser.run("$$('html, #scroller, #live, header').every((node) => node.scrollWidth <= node.clientWidth)")
    assert Image.open(io.BytesIO(browser.screenshot())).convert("L").resize((1, 1)).getpixel((0, 0)) in lightness

    homes = [layer["homes"] for layer in json.loads(get(paged.url + "/status")[2])["experts"]]
    assert set("".join(homes)) == {"h", "d"}
    drawn = Image.open(urllib.request.urlopen(browser.run("$('#map').toDataURL()")))
    cells = drawn.resize((len(homes[0]), len(homes)), Image.Resampling.NEAREST).tobytes()
    seen = ["h" if red > blue else "d" for red, blue in zip(cells[::4], cells[2::4], strict=True)]
    assert seen == list("".join(homes))


def test_nobodys_text_becomes_html(browser, scripted):
    server = scripted()
    browser.open(server.url)
    browser.click("#offer-tools")
    links = r"[one](javascript:alert(1)) ![two](http://127.0.0.1:1/two.png) [three](/status)"
    links += r" $\href{/x}{\includegraphics{/y}}$ $\nosuch " + MARKUP + "$"
    places = f"{MARKUP}\n\n# {MARKUP}\n- **{MARKUP}**\n\n```{MARKUP}\n{MARKUP}\n```\n| {MARKUP} |\n|-|\n\n{links}"
    server.reply(f"<mm:think>{MARKUP}</mm:think>{places}" + calls(("get_weather", {"city": "<b>Oslo</b>"})) + END)
    assert ask(browser, MARKUP, "<b>Oslo</b>").count(MARKUP) == 7
    server.reply("Half a reply", error=MARKUP)
    browser.enter(".call textarea", MARKUP)
    browser.wait_for("#problem", MARKUP)
    assert browser.wait_for("#messages", "Half a").count(MARKUP) == 9
    assert browser.run("[document.title, $$('main :is(img, script)').length]") == ["Sluice", 0]
    assert browser.run("$$('main a').map((link) => link.href)") == ["http://127.0.0.1:1/two.png"]


def test_markdown_and_the_calculator(browser, scripted):
    browser.open(scripted().url)
    cases = {
        "6 * 7 * 2, *so*\nnext": "<p>6 * 7 * 2, <em>so</em><br>next</p>",
        "**a** or ~~very `x<y`~~": "<strong>a</strong> or <del>very <code>x&lt;y</code></del>",
        "3. a\n   - b\n4. c": '<ol start="3">\n<li>a<ul>\n<li>b</li>',
        "a | b\n--|:-:\n1 | x\\|y": '<td align="center">x|y</td>',
        "````md\n```\n# not closed": "<pre>```\n# not closed</pre>",
        "```C++\nreturn 1;\n```": '<span class="token keyword">return</span> <span class="token number">1</span>',
        "[a][b]\n\n[b]: https://c.test": '<a href="https://c.test"',
        "From $5 to $10, or `$a$`, or $ 3 $": "<p>From $5 to $10, or <code>$a$</code>, or $ 3 $</p>",
        "$HOME/$USER": "<p>$HOME/$USER</p>",
        "So $a_1 * b_2 < c$.": '<annotation encoding="application/x-tex">a_1 * b_2 &lt; c</annotation>',
        r"So \(\vec x\).": "<mover",
        "So\n$$\nx\n=\n- y\n$$\nends": '<span class="katex-display">',
        r"\[\frac12\]": "<mfrac>",
        r"$\nosuch{x}$": r"\nosuch{x}</code>",
        "> " * 5000 + "deep": "deep",
    }
    render = """(async (texts, sums) => {
      const { showMarkdown } = await import("./page/markdown.js");
      const { resultOf } = await import("./page/tools.js");
      const node = document.createElement("div");
      return [texts.map((text) => (showMarkdown(node, text), node.innerHTML)),
              sums.map((expression) => resultOf({ name: "calculator", arguments: JSON.stringify({ expression }) }))];
    })"""
    sums = {
        "-2^2 + 2**3^2 / (1 - 5)": "-132",
        "10 - 3 - 2": "5",
        "0.1 + .2": "0.3",
        "alert(1)": 'Error: unexpected "a"',
    }
    pages, results = browser.run(f"{render}({json.dumps(list(cases))}, {json.dumps(list(sums))})")
    assert [html for html, page in zip(cases.values(), pages, strict=True) if html not in page] == []
    assert results == list(sums.values())


def test_stop_cancels_the_request_and_the_conversation_goes_on(browser, scripted):
    server = scripted()
    browser.open(server.url)
    browser.enter("#draft", "First")
    while not any("/v1/" in got["response"]["url"] for got in browser.reported("Network.responseReceived")):
        browser.wait_for("#stop")
    browser.click("#stop")
    browser.wait_for(".reply footer", "Stopped")
    browser.run("""(async () => {
      while (!(await (await fetch("metrics")).text()).includes('finished_reason="abort"} 1'));
    })()""")
    server.reply(END)
    server.reply("Here I am." + END)
    ask(browser, "Second", "Here I am.")
    assert re.search("First.*Second", server.requests[-1]["prompt"], re.DOTALL)


def test_a_long_prompt_shows_its_progress_and_the_time_left(browser, scripted):
    server = scripted()
    browser.open(server.url)
    browser.enter("#draft", "Long")
    browser.wait_for(".progress", "Waiting for the server")
    server.reply("Read." + END, progress=[[0, 0], [0, 4], *[[0, 5]] * 3])
    shown = browser.wait_for(".progress", "left")
    assert re.fullmatch(rf"Reading: [45] of {server.requests[0]['prompt_tokens']} tokens · \d+ s left", shown)
    assert "Reading" not in browser.wait_for(".reply[aria-busy=false]", "Read.")


def test_files_and_the_sampling_settings_reach_the_model(browser, scripted, tmp_path):
    server = scripted(media={})
    Image.new("RGB", (60, 60)).save(tmp_path / "scan.pdf")
    (tmp_path / "a <b>.ts").write_bytes("const é = 1;\r\n".encode("utf-16"))
    (tmp_path / "data.bin").write_bytes(bytes(range(256)))
    browser.open(server.url)
    browser.run("$('#top-p').value = 0.5; $('#seed').value = 7")
    for name, shown in [("data.bin", "#problem"), ("a <b>.ts", "#attached"), ("scan.pdf", "#attached")]:
        browser.choose_file("#picker", tmp_path / name)
        browser.wait_for(shown, name)
    server.reply("Seen." + END)
    ask(browser, "", "Seen.")
    [request] = server.requests
    assert re.search(r"\[file: a <b>.ts\].*const é = 1;.*\[file: scan.pdf\].*\[page 1\]", request["prompt"], re.DOTALL)
    assert (request["top_p"], request["seed"]) == (0.5, 7)


def test_chats_are_kept_edited_exported_and_deleted(browser, scripted, tmp_path):
    server = scripted()
    for text in ("<mm:think>Hm</mm:think>One.", "Two.", "Three.", "Four."):
        server.reply(text + END)

    def listed():
        browser.click("#open-chats")
        browser.wait_for("#chats-note")
        return browser.run("$$('#chat-list .open').map((node) => node.innerText.replace(/\\n.*· /s, ', '))")

    def exported(button, name):
        browser.click(button)
        wait_until((tmp_path / name).exists, f"there is no {name}", 30)
        return (tmp_path / name).read_text()

    browser.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path))
    browser.open(server.url)
    ask(browser, "First/<b>", "One.")
    ask(browser, "Second", "Two.")
    browser.click(".user:nth-child(3) .edit")
    browser.enter(".user textarea", " thoughts")
    browser.wait_for(".reply[aria-busy=false]", "Three.")
    assert re.search(r"One\..*Second thoughts", server.requests[-1]["prompt"], re.DOTALL)
    assert "Two." not in server.requests[-1]["prompt"]
    browser.click("#new-chat")
    browser.wait_for("#welcome")
    ask(browser, "Another", "Four.")

    browser.run("sessionStorage.clear()")  # as in a new tab
    browser.open(server.url)
    browser.wait_for("#welcome")
    assert listed() == ["Another, 1 message", "First/<b>, 2 messages", "First/<b>, 2 messages"]
    text = exported("#chat-list li:last-child .export", "First b.md")
    assert text == "## You\n\nFirst/<b>\n\n## Model\n\n> Hm\n\nOne.\n\n## You\n\nSecond\n\n## Model\n\nTwo.\n"
    chats = json.loads(exported("#all-chats .export", "sluice-chats.json"))
    assert (
        server.prompt_of("/v1/chat/completions", {"messages": chats[1]["messages"][:-1]})
        == server.requests[2]["prompt"]
    )

    browser.click("#chat-list li:last-child .open")
    browser.wait_for("#messages", "Two.")
    listed()
    for _ in range(2):  # the first press only asks
        assert browser.run("$$('#chat-list li').length") == 3
        browser.click("#chat-list li:last-child .delete")
    browser.wait_for("#chat-list li:nth-child(2):last-child")
    browser.wait_for("#welcome")
    for _ in range(2):
        browser.click("#all-chats .delete")
    browser.wait_for("#chats-note", "none")


def test_two_tabs_that_change_one_chat_keep_both_versions(browser, scripted):
    browser.open(scripted().url)
    titles = browser.run("""(async () => {
      const { newChat, saveChat, loadChat, listChats } = await import("./page/store.js");
      const turn = (text) => ({ text, pictures: [], files: [] });
      const ours = newChat([turn("ours")]);
      await saveChat(ours);
      await saveChat({ ...(await loadChat(ours.id)), turns: [turn("theirs")] });
      await Promise.all([saveChat(ours), saveChat(ours)]);
      return (await listChats()).map(({ title }) => title).sort();
    })()""")
    assert titles == ["ours", "theirs"]
