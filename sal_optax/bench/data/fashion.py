"""Fashion-MNIST (Zalando Research, MIT licence) from a package, a directory or a download."""

import gzip
import math
import os
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sal_optax.bench.errors import DataError

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
DOWNLOAD_URL = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
)
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}
CLASS_COUNT = 10
_HINT = (
    "Install Debian's dataset-fashion-mnist, or pass --data with a directory that contains "
    f"{', '.join(CHECKSUMS)}, gzipped or not."
)


class Images(NamedTuple):
    """Labelled images: pixels are uint8 (examples, height, width), labels uint8 (examples,)."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray


def load_fashion_mnist(directory: str | os.PathLike[str] | None = None) -> Images:
    """Reads the four IDX files of Fashion-MNIST. Pixels run from 0 to 255.

    Args:
        directory: Contains the files, gzipped or not. By default they come from Debian's
            ``dataset-fashion-mnist``, or else are downloaded once to the user's cache.

    Raises:
        DataError: A file is missing, truncated or in another format.
    """
    if directory is None:
        directory = DEBIAN_DIRECTORY if DEBIAN_DIRECTORY.is_dir() else _download_files()
    paths = [_find_file(Path(directory).expanduser(), name) for name in CHECKSUMS]
    data = Images(*_read_split(*paths[:2]), *_read_split(*paths[2:]))
    if data.train_images.shape[1:] != data.test_images.shape[1:]:
        raise DataError(f"The images of {paths[0]} and {paths[2]} differ in size. {_HINT}")
    return data


def _download_files() -> Path:
    import pooch  # imported only when a download is needed

    cache = pooch.create(pooch.os_cache("sal-optax"), DOWNLOAD_URL, registry=CHECKSUMS)
    try:
        for name in CHECKSUMS:
            cache.fetch(name)
    except (OSError, ValueError) as error:
        raise DataError(f"Could not download Fashion-MNIST: {error}\n{_HINT}") from error
    return Path(cache.abspath)


def _find_file(directory: Path, name: str) -> Path:
    stem = name.removesuffix(".gz")
    # Archive programs restore the name stored inside, which may be train-images.idx3-ubyte.
    for candidate in (name, stem, stem.replace("-idx", ".idx")):
        if (directory / candidate).is_file():
            return directory / candidate
    raise DataError(f"{directory} has no {stem}. {_HINT}")


def _read_split(image_path: Path, label_path: Path) -> tuple[np.ndarray, np.ndarray]:
    images, labels = _read_idx(image_path, ndim=3), _read_idx(label_path, ndim=1)
    if len(images) != len(labels):
        raise DataError(
            f"{image_path} has {len(images)} images, but {label_path} has {len(labels)} labels. "
            f"{_HINT}"
        )
    if labels.max() >= CLASS_COUNT:
        raise DataError(f"{label_path} has the label {labels.max()}, outside 0 to 9. {_HINT}")
    return images, labels


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    try:
        content = path.read_bytes()
        # Browsers may decompress a download and keep its .gz suffix, so check the magic bytes.
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is truncated or unreadable ({error}). {_HINT}") from error
    header_size = 4 + 4 * ndim
    if len(content) < header_size or content[:4] != bytes([0, 0, 8, ndim]):
        raise DataError(f"{path} is not an IDX file of bytes with {ndim} axes. {_HINT}")
    shape = np.frombuffer(content, ">u4", count=ndim, offset=4).tolist()
    if len(content) - header_size != math.prod(shape) or 0 in shape:
        raise DataError(
            f"{path} is truncated or corrupt: it contains {len(content) - header_size} values, "
            f"and its header gives the shape {tuple(shape)}. {_HINT}"
        )
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)
