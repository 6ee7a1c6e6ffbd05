"""Runs the jobs of any subcommand, with caching, progress bars and optional threads."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import Progress, TaskID

from sal_optax.bench.cache import ResultCache, remove_empty_directories

type Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class JobContext:
    """The result cache and the progress bar of one job."""

    cache: ResultCache
    _label: str
    _progress: Progress
    _bar: TaskID
    _cancelled: threading.Event

    def start_phase(self, description: str, step_count: int | None = None) -> None:
        """Resets the progress bar."""
        description = f"{self._label}, {description}"
        self._progress.reset(self._bar, total=step_count, description=description)

    def advance(self, step_count: int = 1) -> None:
        """Advances the progress bar. Raises `CancelledError` if another job has failed."""
        if self._cancelled.is_set():
            raise CancelledError
        self._progress.update(self._bar, advance=step_count, refresh=True)

    def track[T](self, items: Sequence[T], description: str) -> Iterator[T]:
        """Iterates over `items` as one phase of the progress bar."""
        self.start_phase(description, len(items))
        for item in items:
            yield item
            self.advance()


class Job(NamedTuple):
    """A unit of work. `name`, such as `(scenario, method)`, is also its cache subdirectory."""

    name: tuple[str, ...]
    run: Callable[[JobContext], Iterable[Result]]


def clear_cache(jobs: Iterable[Job], cache_directory: Path) -> None:
    """Deletes the cached results of `jobs`, and keeps those of other jobs."""
    for job in jobs:
        ResultCache(cache_directory.joinpath(*job.name)).clear()
    remove_empty_directories(cache_directory)


def run_jobs(
    jobs: Sequence[Job],
    cache_directory: Path | None = None,
    on_results: Callable[[list[Result]], None] = lambda results: None,
    thread_count: int = 1,
) -> list[Result]:
    """Runs `jobs` and returns their results, in the order of `jobs`.

    Args:
        jobs: The jobs to run.
        cache_directory: The root of the result cache. `None` disables caching.
        on_results: Called with all results so far, after each new one.
        thread_count: How many jobs run concurrently.
    """
    results_by_job: list[list[Result]] = [[] for _ in jobs]
    lock, cancelled, console = threading.Lock(), threading.Event(), Console(stderr=True)
    # A refresh thread would compete with the steps that `bench speed` times.
    progress = Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    overall_bar = progress.add_task("all jobs", total=len(jobs))

    def collect_results() -> list[Result]:
        return [result for results in results_by_job for result in results]

    def run_job(index: int) -> None:
        job, label = jobs[index], ": ".join(jobs[index].name)
        cache = ResultCache(cache_directory and cache_directory.joinpath(*job.name))
        bar = progress.add_task(label, total=None)
        if progress.disable:
            console.print(f"{label} ({index + 1} of {len(jobs)})", markup=False, highlight=False)
        for result in job.run(JobContext(cache, label, progress, bar, cancelled)):
            with lock:
                results_by_job[index].append(result)
                on_results(collect_results())
        progress.remove_task(bar)
        progress.advance(overall_bar)

    pool = ThreadPoolExecutor(thread_count)
    progress.start()
    try:
        if thread_count == 1:  # in the main thread, where Ctrl-C interrupts immediately
            for index in range(len(jobs)):
                run_job(index)
        else:
            for future in as_completed([pool.submit(run_job, i) for i in range(len(jobs))]):
                future.result()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
        progress.stop()
    return collect_results()
