"""`minrepro gist`, against a server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from helpers import python

from minrepro.model import codec
from minrepro.model.report import Note, Report


@pytest.fixture
def github(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(
                (self.path, self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            status, headers, body = server.answer
            if status:
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.answer = [], (201, {}, {"html_url": "https://gist.example/1"})
    env = {"GITHUB_API_URL": f"http://127.0.0.1:{server.server_port}", "GH_TOKEN": "test-token", "no_proxy": "*"}
    server.gist = lambda *options: python("-m", "minrepro", "gist", *options, tmp_path, cwd=tmp_path, env=env)
    for name in ("repro.py", "issue.md", "x.npy", "private.txt"):
        (tmp_path / name).write_text(f"# about {name}\n")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_posts_a_secret_gist_once(github):
    first, second = github.gist("--yes"), github.gist("--yes")
    ((path, headers, body),) = github.posts
    assert (path, headers["Authorization"], body["public"]) == ("/gists", "Bearer test-token", False)
    assert sorted(body["files"]) == ["issue.md", "repro.py"]
    assert "# about repro.py" in first.stderr
    assert "https://gist.example/1" in first.stdout
    assert second.stdout == first.stdout


def test_public(github):
    github.gist("--yes", "--public")
    assert github.posts[0][2]["public"] is True


def test_sends_nothing_without_a_yes(github):
    assert github.gist().returncode == 2
    assert github.posts == []


@pytest.mark.parametrize(
    ("answer", "message", "posts"),
    [
        ((401, {}, {}), "rejected the token", 2),
        ((404, {}, {}), "gist scope", 2),
        ((403, {"retry-after": "17"}, {}), "in 17 seconds", 2),
        ((429, {}, {}), "in 60 seconds", 2),
        ((422, {}, {"message": "Validation Failed"}), "Validation Failed", 2),
        ((502, {}, {}), "may or may not exist", 1),
        ((0, {}, {}), "may or may not exist", 1),
    ],
)
def test_failures_and_whether_a_retry_is_safe(github, answer, message, posts):
    github.answer = answer
    done = github.gist("--yes")
    assert done.returncode == 2
    assert message in done.stderr
    github.gist("--yes")
    assert len(github.posts) == posts


def test_no_network(github):
    github.shutdown()
    github.server_close()
    assert "Nothing was published" in github.gist("--yes").stderr


def test_a_yes_alone_does_not_publish_the_users_own_code(github, tmp_path):
    report = Report("reproduced", findings=(Note("repro.py holds your own code.", "source"),), route="source")
    (tmp_path / "report.json").write_text(json.dumps(codec.encode(report)))
    refused = github.gist("--yes")
    assert (refused.returncode, github.posts) == (2, []) and "--with-source" in refused.stderr
    assert github.gist("--yes", "--with-source").returncode == 0 and len(github.posts) == 1
