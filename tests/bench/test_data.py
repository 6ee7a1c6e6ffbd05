import functools
import gzip
import hashlib
import http.server
import threading

import chex
import pooch
import pytest

from sal_optax.bench.data import fashion, text

IMAGES, LABELS, _, TEST_LABELS = fashion.CHECKSUMS


@pytest.mark.parametrize(
    "rename", [str, lambda name: name[:-3], lambda name: name[:-3].replace("-idx", ".idx")]
)
@pytest.mark.parametrize("decompress", [bytes, gzip.decompress])
def test_idx_files_load_compressed_or_not_under_common_names(
    image_directory, images, rename, decompress
):
    for path in list(image_directory.iterdir()):
        content = decompress(path.read_bytes())
        path.unlink()
        path.with_name(rename(path.name)).write_bytes(content)
    chex.assert_trees_all_equal(fashion.load_fashion_mnist(str(image_directory)), images)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        (IMAGES, lambda compressed: compressed[:100], "truncated"),
        (IMAGES, lambda compressed: compressed[:20] + bytes(50) + compressed[70:], "truncated"),
        (IMAGES, lambda compressed: gzip.decompress(compressed)[:-1], "truncated"),
        (IMAGES, lambda compressed: gzip.decompress(compressed) + b"\n", "corrupt"),
        (IMAGES, lambda compressed: b"", "not an IDX file"),
        (IMAGES, lambda compressed: b"<html>Please sign in</html>", "not an IDX file"),
        (LABELS, lambda compressed: gzip.decompress(compressed)[:-1] + b"\x0c", "label 12"),
        (LABELS, lambda compressed: bytes([0, 0, 8, 1, 0, 0, 0, 1, 3]), "has 1 labels"),
    ],
)
def test_corrupt_idx_file_is_named_with_a_remedy(image_directory, name, corrupt, message):
    (image_directory / name).write_bytes(corrupt((image_directory / name).read_bytes()))
    with pytest.raises(fashion.DataError, match=message) as error:
        fashion.load_fashion_mnist(image_directory)
    assert name in str(error.value)
    assert "dataset-fashion-mnist" in str(error.value)


def test_missing_idx_file_is_named(image_directory):
    (image_directory / TEST_LABELS).unlink()
    with pytest.raises(fashion.DataError, match="no t10k-labels"):
        fashion.load_fashion_mnist(image_directory)


@pytest.fixture
def english(tmp_path):
    for name in text.SOURCES:
        (tmp_path / f"{name}.txt").write_bytes("Grüße\n".encode() * 12_000)
    return tmp_path / "english.txt"


def test_text_saved_on_windows_reads_the_same(english):
    english.write_text("Grüße\n" * 12_000, encoding="utf-8-sig", newline="\r\n")
    corpora = text.load_corpora(english.parent)
    assert corpora["english"] == corpora["german"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.mkdir(), "directory"),
        (lambda path: path.write_text("words " * 10_000, encoding="utf-16"), "UTF-8"),
        (lambda path: path.write_bytes(b"a" * 200_001), "at most 200,000"),
        (lambda path: path.write_bytes(b"short"), "needs 81,920"),
    ],
)
def test_unusable_text_file_is_named(english, monkeypatch, make, message):
    monkeypatch.setattr(text, "MAX_FILE_SIZE", 200_000)
    english.unlink()
    make(english)
    with pytest.raises(text.DataError, match=f"english.txt.*{message}"):
        text.load_corpora(english.parent)


def test_debian_package_takes_precedence_over_download(image_directory, images, monkeypatch):
    monkeypatch.setattr(fashion, "DEBIAN_DIRECTORY", image_directory)
    chex.assert_trees_all_equal(fashion.load_fashion_mnist(), images)


@pytest.fixture
def served_directory(image_directory, tmp_path, monkeypatch):
    """The image directory, served_directory over HTTP in place of the download URL."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=image_directory)
    checksums = {
        n: f"md5:{hashlib.md5((image_directory / n).read_bytes()).hexdigest()}"
        for n in fashion.CHECKSUMS
    }
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(fashion, "DOWNLOAD_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(fashion, "CHECKSUMS", checksums)
        monkeypatch.setattr(fashion, "DEBIAN_DIRECTORY", tmp_path / "absent")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        yield image_directory
        server.shutdown()


def test_download_is_cached(served_directory, images):
    chex.assert_trees_all_equal(fashion.load_fashion_mnist(), images)
    (served_directory / IMAGES).unlink()
    chex.assert_trees_all_equal(fashion.load_fashion_mnist(), images)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [(lambda path: path.write_bytes(b"other"), "MD5"), (lambda path: path.unlink(), "404")],
)
def test_failed_download_raises_and_is_not_cached(served_directory, tmp_path, corrupt, message):
    corrupt(served_directory / IMAGES)
    with pytest.raises(fashion.DataError, match=f"(?s){message}.*--data"):
        fashion.load_fashion_mnist()
    assert not (tmp_path / "cache" / IMAGES).exists()
