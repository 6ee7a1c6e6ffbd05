"""Runs `protect()` on benchmark streams with one component disabled at a time.

python examples/ablation.py --without pull shock --stream rotated split-class
"""

import argparse
import dataclasses

from rich import print
from rich.table import Table

from sal_optax.bench.models import MODELS
from sal_optax.bench.runner import run_jobs
from sal_optax.bench.scenarios.forgetting.experiments import PROTOCOLS, Options, load_experiment
from sal_optax.bench.scenarios.forgetting.jobs import make_job
from sal_optax.detection import InputWatch
from sal_optax.protection import Settings

ABLATIONS = {
    "nothing": {},
    "pull": {"pull": 0.0},
    "flatness": {"flatness_power": 0.0},
    "own-flatness": {"own_flatness": (1.0, 1.0)},
    "sensitivity": {"sensitivity_power": 0.0},
    "crowding": {"crowded_stiffness": 1.0},
    "shock": {"most_shock": 1.0},
    "early-weight": {"early_weight": 0.0},
    "averaging": {"average_rate": 1.0},
    "outlier": {"outlier": 1e9},
    "throttle": {"detector": InputWatch(most_gradient=1e9)},
    "shock-credit": {"detector": InputWatch(shock_credit=0.0)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--without", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    parser.add_argument("--stream", nargs="+", choices=PROTOCOLS, default=["rotated"])
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="smoke test with one component")
    args = parser.parse_args()
    options = Options(model=args.model)
    if args.short:
        args.without, options = ["pull"], Options(tasks=2, steps=(300,))
    table = Table("without", *args.stream)
    for component in args.without:
        options = dataclasses.replace(
            options, settings=(("settings", Settings(**ABLATIONS[component])),)
        )
        streams = [load_experiment(name, options) for name in args.stream]
        results = run_jobs([make_job(stream, "protect", range(args.seeds)) for stream in streams])
        table.add_row(component, *(f"{result['score']:.{result['digits']}f}" for result in results))
    print(table)


if __name__ == "__main__":
    main()
