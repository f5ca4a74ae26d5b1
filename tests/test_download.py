"""Downloads, against a server of our own."""

import hashlib
import http.server
import threading

import nltk
import pytest
import toy

import corpus

STORIES = toy.stories(200)
BODY = ("\n<|endoftext|>\n".join(STORIES) + "\n<|endoftext|>\nIt ends in the mid").encode()


class Handler(http.server.BaseHTTPRequestHandler):
    """Redirects, as the real one does. `cuts` are the bytes that the next answers stop after."""

    def do_GET(self):
        server, start = self.server, int(self.headers["Range"][6:-1]) * self.server.has_ranges
        status = server.status or (302 if self.path != "/file" else 200 + 6 * server.has_ranges)
        self.send_response(status)
        self.send_header("Location", "/file")
        self.send_header("Content-Length", str((len(BODY) - start) * (status < 300)))
        self.end_headers()
        if status < 300:
            server.starts.append(start)
            self.wfile.write(server.body[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(body=BODY, cuts=[], starts=[], status=0, has_ranges=True)
        monkeypatch.setenv("SFDIFF_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(corpus, "SIZE", len(BODY))
        monkeypatch.setattr(corpus, "SHA256", hashlib.sha256(BODY).hexdigest())
        monkeypatch.setattr(corpus, "PAUSES", (0, 0, 0))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(wanted=10**9):
    return list(corpus.read_stories(corpus.Source([corpus.download(wanted)])))


def test_a_redirect_is_followed_and_the_file_is_kept(server):
    assert fetch() == fetch() == STORIES and server.starts == [0]


@pytest.mark.parametrize(("has_ranges", "starts"), [(True, [0, 999, 999, 1499]), (False, [0] * 4)])
def test_a_cut_connection_goes_on_from_where_it_stopped(server, has_ranges, starts):
    server.cuts, server.has_ranges = [999, 0, 500], has_ranges
    assert fetch() == STORIES and server.starts == starts


def test_a_part_is_reused_for_more_and_for_less(server):
    few = fetch(3000)
    assert 20 < len(few) < 40 and few == STORIES[: len(few)]
    assert fetch() == STORIES and fetch(2000) == STORIES[: len(fetch(2000))]
    assert len(server.starts) == 2 and 2800 < server.starts[1] <= 3000


def test_a_failed_download_is_kept_but_never_counts_as_done(server):
    server.cuts = [5000, 0, 0, 0]
    with pytest.raises(ValueError, match="was cut.*run again.*--data"):
        fetch()
    assert fetch(3000) == STORIES[: len(fetch(3000))]
    assert fetch() == STORIES and server.starts == [0] + [5000] * 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"body": BODY.replace(b"dog", b"cat")}, "wrong checksum"),
        ({"status": 404}, "404"),
        ({"status": 503}, "503"),
    ],
)
def test_a_failure_says_why_and_spoils_nothing(server, change, cause):
    vars(server).update(change)
    with pytest.raises(ValueError, match=f"{cause}.*--data"):
        fetch()
    vars(server).update(body=BODY, status=0)
    assert fetch() == STORIES


def test_the_tagger_is_fetched_only_when_missing(monkeypatch):
    def refuse(*_, **__):
        raise ValueError("no\nnetwork")

    monkeypatch.setattr(nltk, "download", refuse)
    assert corpus.load_tagger().tag(["dog"]) == [("dog", "NN")]
    monkeypatch.setattr(nltk.data, "path", [])
    with pytest.raises(ValueError, match="no network.*NLTK_DATA.*NLTK_ALLOW_PROXIED_URLOPEN"):
        corpus.load_tagger()
