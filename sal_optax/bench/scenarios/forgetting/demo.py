"""The demo: permuted handwritten digits, which need no download."""

import numpy as np

from sal_optax.bench.data.fashion import Images
from sal_optax.bench.runner import Job
from sal_optax.bench.scenarios.forgetting.experiments import Options, load_experiment
from sal_optax.bench.scenarios.forgetting.jobs import make_job

METHOD_NAMES = ("adam", "online-ewc", "protect", "rehearse")
TEST_IMAGE_COUNT = 400
TASK_COUNT, TASK_LENGTH = 8, 400
# What tuning selects for these two sizes, in ten runs. For other sizes the demo runs them.
_TUNED_STRENGTHS = {"online-ewc": [("normalised", 10**-1.5)]}


def make_demo_jobs(task_count: int, task_length: int) -> list[Job]:
    """Returns one job per method on scikit-learn's 8 x 8 digits (Alpaydin and Kaynak, UCI)."""
    from sklearn.datasets import load_digits  # slow to import

    pixels, labels = map(np.asarray, load_digits(return_X_y=True))
    images = np.rint(pixels * 255 / 16).astype(np.uint8).reshape(-1, 8, 8)
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [TEST_IMAGE_COUNT])
    digits = Images(images[train], labels[train], images[test], labels[test])
    options = Options(tasks=task_count, steps=(task_length,), batch_size=32)
    experiment = load_experiment("permuted", options, digits)._replace(name="permuted digits")
    strengths = _TUNED_STRENGTHS if (task_count, task_length) == (TASK_COUNT, TASK_LENGTH) else {}
    return [
        make_job(experiment, name, [0], strengths=strengths.get(name, ()), max_scan_length=25)
        for name in METHOD_NAMES
    ]
