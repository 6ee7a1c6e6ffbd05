"""Real text from Debian's packages."""

import gzip
import re
from pathlib import Path

from sal_optax.bench.data.text import load_corpora
from sal_optax.bench.errors import DataError

_DEBIAN_SOURCES = {
    "dictionary": ("/usr/share/dictd", "gcide.dict.dz", "dict-gcide"),
    "manuals": ("/usr/share/man/man7", "[a-f]*.7.gz", "manpages"),
    "wordnet": ("/usr/share/wordnet", "data.noun", "wordnet-base"),
}


def read_corpus(name: str, directory: Path | None, length: int | None = 2_500_000) -> str:
    """Returns up to `length` characters. `directory` replaces the corpora of the text stream."""
    if name not in _DEBIAN_SOURCES:
        return load_corpora(directory)[name].decode(errors="replace")[:length]
    root, pattern, package = _DEBIAN_SOURCES[name]
    if not (paths := sorted(Path(root).glob(pattern))):
        raise DataError(f"{root}/{pattern} does not exist. Install Debian's {package}.")
    if name == "wordnet":
        return paths[0].read_text(encoding="utf-8")[:length]
    text = b"".join(gzip.decompress(path.read_bytes()) for path in paths).decode(errors="replace")
    if name == "manuals":  # drop roff's requests and font changes
        text = re.sub(r"^[.'].*\n|\\f.|\\", "", text, flags=re.MULTILINE)
    return text[:length]
