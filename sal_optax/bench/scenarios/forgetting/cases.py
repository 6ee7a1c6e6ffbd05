"""The streams and methods of the benchmarks page, in order of importance."""

from typing import Any, NamedTuple

from sal_optax.bench.scenarios.forgetting.experiments import Options

CAPACITY = 200
_MINIMAL = ("adam", "joint", "protect")
_REHEARSAL = ("rehearse", "protect-rehearse")
_DER = ("der", "der-eighth")
_STANDARD = (*_MINIMAL, "online-ewc", "l2", "protect-told")
_REGULARIZERS = (*_STANDARD, "si", "mas", "running-ewc", "streaming-ewc", "upgd")
_CNN = (*_STANDARD, *_DER, *_REHEARSAL)
_WITH_REPLAY = (*_REGULARIZERS, *_DER, "replay", *_REHEARSAL)


class Case(NamedTuple):
    """A stream, the methods that run on it, and overrides of its protocol."""

    stream: str
    methods: tuple[str, ...] = _MINIMAL
    options: Options = Options()
    is_plotted: bool = False
    capacity: int = CAPACITY


_OVERRIDES: dict[str, dict[str, Any]] = {
    "sgd": {"optimizer": "sgd"},
    "uneven": {"steps": (300, 5000, 600, 1500, 300)},
    "norm": {"model": "mlp-norm", "standardise": True},
    "small-batch": {"batch_size": 16},
    "large-batch": {"batch_size": 512, "steps": (500,)},
    "clip": {"clip": 1.0},
    "adamw": {"optimizer": "adamw", "learning_rate": 0.003, "schedule": "cosine", "warmup": 100},
    "restarts": {"learning_rate": 0.0003, "schedule": "restarts"},
}
_BF16_ANCHOR = Options(settings=(("anchor_dtype", "bfloat16"),))

CASES = {
    "permuted": Case("permuted", _REGULARIZERS),
    "rotated": Case("rotated", (*_WITH_REPLAY, "protect-outputs"), is_plotted=True),
    "split-domain": Case("split-domain", _REGULARIZERS),
    "split-class": Case("split-class", _WITH_REPLAY, is_plotted=True),
    "regression": Case("regression", _REGULARIZERS),
    "blurred": Case("blurred"),
    "rotated-2000": Case("rotated", (*_DER, *_REHEARSAL), capacity=2000),
    "split-class-2000": Case("split-class", (*_DER, *_REHEARSAL), capacity=2000),
    "split-class-sgd": Case("split-class", (*_MINIMAL, "rehearse"), Options(optimizer="sgd")),
    "still": Case("still", ("adam", "protect")),
    "permuted-50": Case("permuted-50", _STANDARD, is_plotted=True),
    "rotated-cnn": Case("rotated", _CNN, Options(model="cnn"), is_plotted=True),
    "split-class-cnn": Case("split-class", _CNN, Options(model="cnn")),
    "text-small": Case("text-small", _STANDARD + _REHEARSAL, is_plotted=True, capacity=256),
    "rotated-resnet": Case("rotated", _STANDARD, Options(model="resnet", steps=(300,))),
    "rotated-bf16": Case("rotated", ("protect",), _BF16_ANCHOR),
    "permuted-50-rank": Case("permuted-50", ("protect",), Options(settings=(("rank", 256),))),
    "permuted-200": Case("permuted-200", ("adam", "protect")),
    "text": Case("text", _MINIMAL + _REHEARSAL, capacity=256),
} | {
    f"{stream}-{name}": Case(stream, options=Options(**overrides))
    for stream in ("rotated", "permuted")
    for name, overrides in _OVERRIDES.items()
}
