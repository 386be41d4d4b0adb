"""The progress bar of commands that read for long."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import MofNCompleteColumn, Progress


@contextmanager
def open_progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the completed and total counts. The bar is shown only on a terminal."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task_id = progress.add_task(description, total=None)
        yield lambda completed, total: progress.update(task_id, completed=completed, total=total)
