"""Ordinary training runs, with and without our transformation: `sal-optax bench harmless`.

Each module in this package may define `SCENARIOS`, a dict of `Scenario` by name. They are
collected here, so a new module needs no registration.
"""

import importlib
import pkgutil

from sal_optax.bench.scenarios.harmless.scenario import Scenario

SCENARIOS: dict[str, Scenario] = {
    name: scenario
    for info in pkgutil.iter_modules(__path__, f"{__name__}.")
    for name, scenario in getattr(importlib.import_module(info.name), "SCENARIOS", {}).items()
}
