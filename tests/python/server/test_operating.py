"""A server that runs for a long time: TLS, proxies, reloads, systemd's protocol, and logs."""

import contextlib
import datetime
import http.client
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess

import pytest

from conftest import ROOT
from scripted import END
from watching import address_of, free_port, is_listening, running, wait_until

SMALL = ["--device", "cpu", "--max-model-len", 8192]
CHAT = "/v1/chat/completions"
SUM = {"messages": [{"role": "user", "content": "What is 47 + 38?"}], "seed": 0}
ENDLESS = {"prompt": "A", "stream": True, "max_tokens": 8000, "ignore_eos": True}
FROM_BROWSER = {"Accept": "text/html,application/xhtml+xml"}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """A folder with NAME.crt and NAME.key, each self-signed for 127.0.0.1."""
    folder = tmp_path_factory.mktemp("my certificates")
    for name in ("first", "second", "client"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    command = "openssl pkey -in first.key -aes128 -passout pass:word -out locked.key"
    subprocess.run(command.split(), cwd=folder, check=True)
    return folder


def plain(server):
    return contextlib.closing(http.client.HTTPConnection(*address_of(server), timeout=60))


def secure(address, trusted, own=None):
    context = ssl.create_default_context(cafile=trusted)
    if own:
        context.load_cert_chain(own.with_suffix(".crt"), own.with_suffix(".key"))
    return contextlib.closing(http.client.HTTPSConnection(*address, context=context, timeout=60))


def ask(connection, path, body=None, headers=None):
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers or {})
    with connection.getresponse() as response:
        response.text = response.read().decode()
    return response


def reload(server, said):
    before = server.log.count(said)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.log.count(said) > before, f"the log does not say '{said}'", 30)


def test_tls_carries_large_bodies_and_streams_and_sees_a_client_leave(serve, pems):
    with serve(*SMALL, "--ssl-certfile", pems / "first.crt", "--ssl-keyfile", pems / "first.key") as server:
        assert server.url.startswith("https://")
        with secure(address_of(server), pems / "first.crt") as client:
            assert "47 + 38 = 85" in ask(client, CHAT, SUM).text
            tokens = json.loads(ask(client, "/tokenize", {"prompt": "Zebra, " * 400_000}).text)["tokens"]
            assert json.loads(ask(client, "/detokenize", {"tokens": tokens}).text)["prompt"] == "Zebra, " * 400_000
            client.request("POST", "/v1/completions", json.dumps(ENDLESS | {"stream": False, "n": 16}))
            with secure(address_of(server), pems / "first.crt") as other:
                other.request("POST", "/v1/completions", json.dumps(ENDLESS))
                with other.getresponse() as stream:
                    assert stream.readline().startswith(b"data: ")
        server.wait_for_log("connection lost", times=2)
        with plain(server) as client:
            refusal = ask(client, "/health")
        assert (refusal.status, "https://" in refusal.text) == (400, True)


def test_a_client_may_have_to_show_a_certificate(serve, pems, tmp_path):
    both = tmp_path / "both.pem"
    text = (pems / "first.crt").read_text() + (pems / "first.key").read_text()
    both.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    with serve(*SMALL, "--ssl-certfile", both, "--ssl-ca-certs", pems / "client.crt", "--ssl-cert-reqs", 2) as server:
        for own in (None, pems / "second"):
            with secure(address_of(server), pems / "first.crt", own) as client, pytest.raises(OSError):  # noqa: PT011
                ask(client, "/health")
        with secure(address_of(server), pems / "first.crt", pems / "client") as client:
            assert ask(client, "/health").status == 200


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--ssl-certfile absent.crt", "absent.crt is missing"),
        ("--ssl-certfile first.key", "--ssl-certfile: first.key must be a chain of certificates"),
        ("--ssl-certfile first.crt", "--ssl-keyfile: first.crt must be the private key"),
        ("--ssl-certfile first.crt --ssl-keyfile second.key", "key values mismatch"),
        ("--ssl-certfile first.crt --ssl-keyfile locked.key", "without a password"),
        ("--ssl-certfile first.crt --ssl-keyfile first.key --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-certfile first.crt --ssl-keyfile first.key --ssl-ciphers BEST", "--ssl-ciphers: BEST must be"),
        ("--ssl-cert-reqs 2", "needs --ssl-certfile"),
    ],
)
def test_a_bad_certificate_is_named_before_the_model_is_opened(sluice, pems, flags, complaint):
    command = [sluice, "serve", "./absent", "--port", "0", *flags.split()]
    assert complaint in subprocess.run(command, cwd=pems, capture_output=True, text=True, timeout=60).stderr


def test_a_hangup_reads_keys_and_certificates_again_unless_they_are_bad(serve, pems, tmp_path):
    keys, config, certificate, secret = (tmp_path / name for name in ("keys", "config", "tls.crt", "tls.key"))
    keys.write_text("ann\nbob\n")
    config.write_text("api-key: cat\n")
    shutil.copy(pems / "first.crt", certificate)
    shutil.copy(pems / "first.key", secret)

    def keys_that_work(trusted):
        with secure(address_of(server), pems / trusted) as client:
            tried = ("ann", "bob", "cat", "dan", "")
            return [key for key in tried if ask(client, "/v1/models", headers={"x-api-key": key}).status == 200]

    flags = ["--config", config, "--api-key-file", keys, "--ssl-certfile", certificate, "--ssl-keyfile", secret]
    with serve(*SMALL, *flags) as server, secure(address_of(server), pems / "first.crt") as old:
        assert keys_that_work("first.crt") == ["ann", "bob", "cat"]
        assert ask(old, "/health").status == 200

        shutil.copy(pems / "second.crt", certificate)
        for text in ("dan\nKEY=x\n", ""):
            keys.write_text(text)
            reload(server, "error: the certificate stays as it was")
            assert keys_that_work("first.crt") == ["ann", "bob", "cat"]
        assert f"error: the API keys stay as they were: {keys}, line 2" in server.log

        keys.write_text("bob\ndan\n")
        config.write_text("")
        shutil.copy(pems / "second.key", secret)
        reload(server, "reloaded the certificate")
        assert keys_that_work("second.crt") == ["bob", "dan"]
        assert [ask(old, CHAT, SUM, {"x-api-key": key}).status for key in ("bob", "ann")] == [200, 401]


def test_a_reload_never_opens_the_server_and_certificates_can_refresh_themselves(serve, pems, tmp_path):
    config, link = tmp_path / "config", tmp_path / "live"
    for name in ("first", "second"):
        (tmp_path / name).write_text((pems / f"{name}.crt").read_text() + (pems / f"{name}.key").read_text())
    os.utime(tmp_path / "first", (0, 0))
    link.symlink_to("first")
    config.write_text("api-key: ann\n")
    with serve(*SMALL, "--config", config, "--ssl-certfile", link, "--enable-ssl-refresh") as server:
        link.unlink()
        link.symlink_to("second")
        wait_until(lambda: "reloaded the certificate" in server.log, "the change is not seen", 30)
        config.write_text("# api-key: ann\n")
        reload(server, "no key is left")
        with secure(address_of(server), pems / "second.crt") as client:
            assert ask(client, "/v1/models").status == 401


def test_a_unix_socket_replaces_only_a_dead_one(serve, sluice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind("my.sock")
    (tmp_path / "notes").write_text("mine")
    with serve(*SMALL, "--uds", "my.sock") as server:
        for taken in ("my.sock", "notes"):
            second = subprocess.run([sluice, "serve", "--uds", taken], capture_output=True, text=True, timeout=60)
            assert "another server or file is there" in second.stderr
        with contextlib.closing(http.client.HTTPConnection("localhost")) as client:
            client.sock = socket.socket(socket.AF_UNIX)
            client.sock.connect("my.sock")
            assert "47 + 38 = 85" in ask(client, CHAT, SUM).text
        assert "--unix-socket 'my.sock'" in server.log
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "mine"}


def test_a_root_path_may_be_there_or_not(serve):
    with serve(*SMALL, "--root-path", "/a/llm/") as server, plain(server) as client:
        paths = ["/a/llm/v1/models/pocket", "/v1/models", "/a/llm/page/app.js", "/a/llmv1/models"]
        assert [ask(client, path).status for path in paths] == [200, 200, 200, 404]
        assert ask(client, "/a/llm", headers=FROM_BROWSER).headers["Location"] == "./llm/"
        assert "<title>Sluice" in ask(client, "/a/llm/", headers=FROM_BROWSER).text
        assert json.loads(ask(client, "/a/llm/openapi.json").text)["servers"] == [{"url": "/a/llm"}]


def test_the_example_for_nginx_streams(peer, scripted, pems, tmp_path):
    server, port = scripted(api_key="ann", root_path="/llm", ping_ms=20), free_port()
    site = (ROOT / "packaging/nginx.conf").read_text()
    for theirs, ours in {
        "443": f"127.0.0.1:{port}",
        "/etc/ssl/llm/fullchain.pem": f'"{pems}/first.crt"',
        "/etc/ssl/llm/privkey.pem": f'"{pems}/first.key"',
        "http://127.0.0.1:8000": server.url,
    }.items():
        site = site.replace(theirs, ours)
    folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    settings = (
        f"daemon off; user root; master_process off; pid pid; events {{}} http {{ access_log off; {folders}\n{site} }}"
    )
    (tmp_path / "nginx.conf").write_text(settings)
    with running(peer("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"):
        wait_until(lambda: is_listening(port), "nginx does not listen", 30)
        with secure(("127.0.0.1", port), pems / "first.crt") as client:
            assert [ask(client, f"/llm/{path}").status for path in ("health", "v1/models", "metrics")] == [
                200,
                401,
                404,
            ]
            body = json.dumps(SUM | {"stream": True}) + " " * 3_000_000
            client.request("POST", "/llm" + CHAT, body, {"x-api-key": "ann", "Origin": f"https://127.0.0.1:{port}"})
            with client.getresponse() as stream:
                assert stream.readline() == b": ping\n"  # while the reply is still to be written
                server.reply("Through nginx." + END)
                assert stream.read().endswith(b"data: [DONE]\n\n")


def test_systemd_hears_of_readiness_life_and_the_stop(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("notify")
        manager.settimeout(60)
        with serve(*SMALL):
            heard = [manager.recv(256).split()[0] for _ in range(4)]
        assert heard == [b"STATUS=Loading", b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        while not manager.recv(256).startswith(b"STOPPING=1"):
            pass


def test_each_line_of_a_json_log_is_an_object_and_a_request_has_its_fields(serve):
    flags = ["--trust-remote-code", "--log-format", "json", "--api-key", "sesame name=Zoë"]
    with serve(*SMALL, *flags) as server, plain(server) as client:
        reply = ask(client, CHAT, SUM | {'odd"\n': 1}, {"x-api-key": "sesame", "X-Request-Id": 'a"1'})
        refusal = ask(client, "/v1/models", headers={"X-Forwarded-For": "forged, 192.0.2.7"})
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert {line["level"] for line in lines} == {"info", "warning"}
    age = datetime.datetime.now(datetime.timezone.utc) - datetime.datetime.fromisoformat(lines[0]["time"])
    assert datetime.timedelta(0) < age < datetime.timedelta(minutes=10)
    by_id = {line.get("request_id"): line for line in lines}
    usage = json.loads(reply.text)["usage"]
    expected = {"path": CHAT, "status": 200, "key": "Zoë", "completion_tokens": usage["completion_tokens"]}
    assert expected.items() <= by_id['a"1'].items()
    assert {"error": "invalid_api_key", "peer": "192.0.2.7"}.items() <= by_id[refusal.headers["X-Request-Id"]].items()
    assert "sesame" not in server.log
