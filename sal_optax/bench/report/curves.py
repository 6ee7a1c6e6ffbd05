"""Tables and the chart of learning against forgetting."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sal_optax.bench.finetuning import comparison
from sal_optax.bench.finetuning.comparison import OURS, get_test_metrics
from sal_optax.bench.report.page import Section, make_table_renderer
from sal_optax.bench.report.tables import Row, format_number, group_results, print_table
from sal_optax.bench.runner import Result

_COLORS = dict(
    zip(
        (OURS, "adamw", "average", "replay", "l2", "lora", "osf", "protect", "budget"),
        ("C3", "k", "C7", "C0", "C2", "C4", "C5", "C6", "C1"),
        strict=True,
    )
)


def _select(results: list[Result], metric: str) -> dict[str, list[Result]]:
    return group_results([x for x in results if metric in x.get("test", x)], "scenario")


def build_language_rows(results: list[Result]) -> list[Row]:
    """Lists our default, AdamW at its best gain, and each other baseline at our gain."""
    rows = []
    for scenario, group in _select(results, "sample_divergence").items():
        default, adamw = comparison.get_default_point(group), comparison.get_best_adamw_point(group)
        brackets = {name: [x] for name, x in ((OURS, default), ("adamw", adamw)) if x}
        brackets |= {
            name: x for name, x in comparison.rank_baselines(group).items() if name != "adamw"
        }
        gain = get_test_metrics(group, default)[0]["gain"] if default else 0
        for name, points in brackets.items():
            metrics, seed_counts = zip(*(get_test_metrics(group, x) for x in points), strict=True)
            metrics = sorted(metrics, key=lambda x: x["gain"])
            at_gain = {
                key: np.interp(gain, [x["gain"] for x in metrics], [x[key] for x in metrics])
                for key in metrics[0]
            }
            rows.append(
                {
                    "Scenario": scenario,
                    "Method": name,
                    "Seeds": str(min(seed_counts)),
                    "Gain": f"{at_gain['gain']:.3f}",
                    "KL": f"{comparison.interpolate_forgetting(metrics, gain):.3f}",
                    "Old loss": f"{at_gain['old_loss_rise']:+.3f}",
                }
            )
    return rows


def build_budget_rows(results: list[Result]) -> list[Row]:
    """Pairs each budget with the fixed strength whose divergence on validation data it equals."""
    rows = []
    for result in (x for x in results if x["method"] == "budget"):
        peers = [
            x
            for x in results
            if (x["scenario"], x["method"], x.get("seed")) == (result["scenario"], OURS, 0)
        ]
        fixed = min(
            peers,
            key=lambda x: (
                x["rate"] != result["rate"],
                abs(x["validation"]["sample_divergence"] - result["strength"]),
            ),
        )
        rows.append(
            {
                "Scenario": result["scenario"],
                "Budget": f"{result['strength']:g}",
                "KL on fresh samples": f"{result['test']['sample_divergence']:.3f}",
                "Gain": f"{result['test']['gain']:.3f}",
                "Gain of the fixed strength": f"{fixed['test']['gain']:.3f}",
            }
        )
    return rows


def build_score_rows(results: list[Result]) -> list[Row]:
    rows = []
    for scenario, group in _select(results, "old_score").items():
        for point in (x for x in group if not x["seed"] and x["method"] != "average"):
            metrics, seed_count = get_test_metrics(group, point)
            scores = {"New": f"{metrics['new_score']:.1f}", "Old": f"{metrics['old_score']:.1f}"}
            rows.append(
                {
                    "Scenario": scenario,
                    "Method": point["method"],
                    "Rate": f"{point['rate']:g}",
                    "Seeds": str(seed_count),
                }
                | scores
            )
    return rows


def build_maze_rows(results: list[Result]) -> list[Row]:
    def format_mean(values: list[float]) -> str:
        return f"{np.mean(values):.1f} ± {np.std(values) / max(len(values) - 1, 1) ** 0.5:.1f}"

    return [
        {
            "Method": x["method"],
            "Strength": format_number(x["strength"], "g"),
            "Final": format_mean(x["final"]),
            "Lost": format_mean(x["lost"]),
        }
        for x in results
        if x["scenario"] == "mazes"
    ]


def save_curves(path: Path, results: list[Result]) -> bool:
    """Plots every point of the first seed, if there is one. A line joins each Pareto frontier."""
    if not (groups := _select(results, "gain")):
        return False
    shape = -(-len(groups) // 3), min(len(groups), 3)
    figure, legend = (
        Figure(figsize=(3.6 * shape[1] + 1.6, 3.1 * shape[0]), layout="constrained"),
        {},
    )
    for index, (scenario, group) in enumerate(groups.items()):
        axes, is_text = (
            figure.add_subplot(*shape, index + 1),
            "sample_divergence" in group[0]["test"],
        )
        for method, points in group_results([x for x in group if not x["seed"]], "method").items():
            pairs = sorted(
                ((x["test"]["gain"], x["test"]["forgetting"]) for x in points), reverse=True
            )
            lowest = itertools.accumulate((y for _, y in pairs), min)
            frontier = [pair for pair, y in zip(pairs, lowest, strict=True) if pair[1] == y]
            (legend[method],) = axes.plot(
                *np.transpose(pairs), "o", color=_COLORS[method], markersize=4
            )
            axes.plot(*np.transpose(frontier), color=_COLORS[method], linewidth=1)
        ylabel = "KL from the checkpoint" if is_text else "old score lost"
        axes.set(
            title=scenario,
            xlabel="gain on the new task",
            ylabel=ylabel,
            yscale="log" if is_text else "linear",
        )
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
    return True


def _render_chart(results: list[Result], directory: Path) -> str:
    (directory / "images").mkdir(exist_ok=True)
    is_saved = save_curves(directory / "images" / "finetuning.png", results)
    return "![Forgetting against gain for each method](images/finetuning.png)" * is_saved


_TABLES = {
    "language": build_language_rows,
    "budget": build_budget_rows,
    "scores": build_score_rows,
    "mazes": build_maze_rows,
}
SECTION = Section(
    "finetuning",
    ("scenario", "method", "rate", "strength", "seed"),
    {
        f"finetuning_{name}": make_table_renderer(build, ["scenario"])
        for name, build in _TABLES.items()
    }
    | {"finetuning_chart": _render_chart},
)


def print_results(results: list[Result]) -> None:
    for title, build_rows in _TABLES.items():
        if rows := build_rows(results):
            print_table(title, rows)
