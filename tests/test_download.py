"""Downloads, against a server of our own."""

import hashlib
import http.server
import threading

import nltk
import pytest
import toy

import data

STORIES = toy.stories(200)
BODY = ("\n<|endoftext|>\n".join(STORIES) + "\n<|endoftext|>\nIt ends in the mid").encode()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response({"/moved": 302, "/missing": 404}.get(self.path, 200))
        self.send_header("Location", "/file")
        self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()
        self.wfile.write({"/cut": BODY[:999], "/other": BODY.swapcase()}.get(self.path, BODY))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("SFDIFF_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, path, wanted=10**9):
    url = f"http://127.0.0.1:{server.server_port}{path}"
    return data.download(wanted, url, len(BODY), hashlib.sha256(BODY).hexdigest())


def test_a_redirect_is_followed_and_the_file_is_kept(server):
    path = fetch(server, "/moved")
    assert list(data.read_stories([path])) == STORIES
    assert fetch(server, "/missing") == path


def test_a_short_run_fetches_only_the_first_stories(server):
    stories = list(data.read_stories([fetch(server, "/file", wanted=3000)]))
    assert 20 < len(stories) < 40 and stories == STORIES[: len(stories)]


@pytest.mark.parametrize(
    ("path", "cause"), [("/cut", "was cut"), ("/other", "wrong checksum"), ("/missing", "404")]
)
def test_a_failure_says_why_and_leaves_nothing(server, tmp_path, path, cause):
    with pytest.raises(ValueError, match=f"{cause}.*--data"):
        fetch(server, path)
    assert not list(tmp_path.iterdir())


def test_offline(server, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(data.urllib.request, "urlopen", unreachable)
    with pytest.raises(ValueError, match="unreachable.*--data"):
        fetch(server, "/file")


def test_the_tagger_is_fetched_only_when_missing(monkeypatch):
    def refuse(*_, **__):
        raise ValueError("no\nnetwork")

    monkeypatch.setattr(nltk, "download", refuse)
    assert data.load_tagger().tag(["dog"]) == [("dog", "NN")]
    monkeypatch.setattr(nltk.data, "path", [])
    with pytest.raises(ValueError, match="no network.*NLTK_DATA.*NLTK_ALLOW_PROXIED_URLOPEN"):
        data.load_tagger()
