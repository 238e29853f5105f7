"""The built-in datasets, from `STOPWELL_DATA` and from a server on loopback."""

import gzip
import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from helpers import SHARED, write_kaggle_digits
from stopwell import StopwellError
from stopwell.data import downloads, sources
from stopwell.data.columns.image import get_pixels

IMAGES = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


def make_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


FILES = {name: make_idx(IMAGES if "images" in name else np.uint8([7, 2])) for name in sources.IDX_SHA256["mnist"]}
FIRST_FILE = next(iter(FILES))


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        failure = self.server.failures.pop(0) if self.server.failures else None
        body = gzip.compress(b"other" if failure == "corrupt" else FILES[self.path.rpartition("/")[2]])
        self.send_response(503 if failure == "busy" else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[:9] if failure == "truncated" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A server that replaces MNIST's two mirrors. Each of its `failures` spoils one response."""
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as http_server:
        http_server.requests = []
        http_server.failures = []
        urls = [f"http://127.0.0.1:{http_server.server_port}/{site}/" for site in ("main", "mirror")]
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
        monkeypatch.setitem(sources.IDX_URLS, "mnist", urls)
        monkeypatch.setitem(sources.IDX_SHA256, "mnist", hashes)
        monkeypatch.setattr(downloads, "RETRY_DELAY_SECONDS", 0)
        monkeypatch.setattr(downloads, "user_cache_path", lambda _: tmp_path / "cache")
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


@pytest.mark.slow
def test_download_is_retried_and_cached(server, capsys):
    server.failures = ["busy", "truncated", "corrupt"]
    for _ in range(2):
        train = sources.SOURCES["mnist"]()["train"]
        assert np.array_equal(get_pixels(train.inputs["pixels"])[..., 0], IMAGES)
        assert train.labels.tolist() == [7, 2]
    assert len(server.requests) == 3 + len(FILES)
    assert server.requests[:2] == [f"/main/{FIRST_FILE}", f"/mirror/{FIRST_FILE}"]
    assert "100%" in capsys.readouterr().err


@pytest.mark.slow
def test_damaged_cached_file_is_downloaded_again(server, tmp_path):
    sources.SOURCES["mnist"]()
    (tmp_path / "cache/mnist" / FIRST_FILE).write_bytes(b"damaged")
    assert len(sources.SOURCES["mnist"]()["train"]) == 2
    assert len(server.requests) == len(FILES) + 1


@pytest.mark.slow
def test_failed_download_leaves_no_file_and_gives_instructions(server, tmp_path):
    server.failures = ["corrupt"] * 9
    with pytest.raises(
        StopwellError, match=rf"(?s)checksum.*save it as DIR/mnist/{FIRST_FILE}, then set STOPWELL_DATA=DIR"
    ):
        sources.SOURCES["mnist"]()
    assert not list((tmp_path / "cache/mnist").iterdir())


@pytest.mark.slow
def test_stopwell_data_takes_precedence_over_downloads(server, tmp_path, monkeypatch):
    (tmp_path / "data/mnist").mkdir(parents=True)
    for name, content in FILES.items():
        (tmp_path / "data/mnist" / name.removesuffix(".gz")).write_bytes(content)
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    monkeypatch.setenv("STOPWELL_DATA", "data")
    assert len(sources.SOURCES["mnist"]()["test"]) == 2

    (tmp_path / "data/mnist" / FIRST_FILE).write_bytes(gzip.compress(b"other"))
    with pytest.raises(StopwellError, match="is damaged, or is not mnist's file"):
        sources.SOURCES["mnist"]()
    monkeypatch.setenv("STOPWELL_DATA", "absent")
    with pytest.raises(StopwellError, match="not a directory"):
        sources.SOURCES["mnist"]()
    assert not server.requests


def test_newsgroups_archive_is_validated_by_post_counts(tmp_path, monkeypatch):
    (tmp_path / "newsgroups").mkdir()
    with tarfile.open(tmp_path / "newsgroups/20news-bydate.tar.gz", "w:gz") as archive:
        for name in ("train/sci.med/2", "train/alt.a/1", "train/alt.a/.DS_Store", "test/sci.med/3"):
            member = tarfile.TarInfo(f"20news-bydate-{name}")
            member.size = 4
            archive.addfile(member, io.BytesIO("café".encode("latin-1")))
    monkeypatch.setenv("STOPWELL_DATA", str(tmp_path))
    with pytest.raises(StopwellError, match="11314"):
        sources.load_newsgroups()
    monkeypatch.setattr(sources, "NEWSGROUPS_POSTS", {"train": 2, "test": 1})
    test = sources.load_newsgroups()["test"]
    assert test.schema.classes == ["alt.a", "sci.med"]
    assert test.labels.tolist() == [1]
    assert test.inputs["text"].tolist() == ["café"]


def test_kaggle_digits_load_from_local_files_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("STOPWELL_DATA", str(tmp_path))
    with pytest.raises(StopwellError, match=r"(?s)needs a login.*digit-recognizer/train\.csv"):
        sources.load_kaggle_digits()
    images = write_kaggle_digits(tmp_path, train=5, test=3)
    with pytest.raises(StopwellError, match="42,000 rows, but found 5"):
        sources.load_kaggle_digits()
    monkeypatch.setattr(sources, "KAGGLE_DIGITS_ROWS", {"train": 5, "test": 3})
    parts = sources.load_kaggle_digits()
    assert np.array_equal(get_pixels(parts["test"].inputs["pixels"]).reshape(3, -1), images[5:])
    assert parts["train"].labels.tolist() == [0, 1, 2, 3, 4]
    assert not parts["test"].labeled_mask.any()


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "data").exists(), reason="the full datasets are not beside the checkout")
@pytest.mark.parametrize(("source", "sizes"), [("mnist", [60_000, 10_000]), ("newsgroups", [11_314, 7_532])])
def test_real_files_pass_validation(monkeypatch, source, sizes):
    monkeypatch.setenv("STOPWELL_DATA", str(SHARED / "data"))
    assert [len(rows) for rows in sources.SOURCES[source]().values()] == sizes
