import dataclasses
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import sal_optax as sal
from sal_optax import plots


def test_import_loads_no_heavy_dependencies():
    heavy_modules = {"flax", "matplotlib", "sklearn", "rich", "chex"}
    code = f"import sys, sal_optax; print(sorted({heavy_modules} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("module", [sal, sal.baselines, plots])
def test_exports_are_documented_and_in_api_reference(module):
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert f".. automodule:: {module.__name__}\n" in reference
    exports = {name: getattr(module, name) for name in module.__all__}
    assert [
        name for name, export in exports.items() if callable(export) and not has_docstring(export)
    ] == []


def has_docstring(export):
    """Ignores the signature that NamedTuple and dataclass generate as a default docstring."""
    return bool(export.__doc__) and not export.__doc__.startswith(f"{export.__name__}(")


def test_has_docstring_rejects_generated_docstrings():
    class Record(NamedTuple):
        field: int

    @dataclasses.dataclass
    class Settings:
        field: int

    class Derived(Record):
        pass

    assert not any(map(has_docstring, (Record, Settings, Derived, lambda: None)))
