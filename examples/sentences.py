"""Sentences by topic from Debian's `fortunes`, embedded by all-MiniLM-L6-v2.

The model is the ONNX export on Hugging Face, so this needs huggingface_hub, onnxruntime and
tokenizers (1.0 or later), but not PyTorch.
"""

import functools
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
FORTUNES = Path("/usr/share/games/fortunes")


def load_topic(topic, limit, directory=FORTUNES):
    """Returns up to `limit` distinct short texts from one fortune file, in a fixed random order."""
    path = Path(directory, topic)
    if not path.is_file():
        raise SystemExit(f"{path} is missing. Install Debian's fortunes, or pass --fortunes.")
    texts = {" ".join(text.split()) for text in path.read_text("utf-8").split("\n%\n")}
    usable = sorted(text for text in texts if 20 < len(text) < 400 and text.isprintable())
    return [usable[i] for i in np.random.default_rng(0).permutation(len(usable))[:limit]]


@functools.cache
def load_model():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    return tokenizer, onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embed_texts(texts):
    """Returns one mean-pooled, normalized 384-dimensional embedding per text."""
    tokenizer, session = load_model()
    vectors = []
    for encoding in tokenizer.encode_batch(texts, padding=None):
        ids = np.array([encoding.ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        vectors.append(session.run(None, inputs)[0][0].mean(axis=0))
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)
