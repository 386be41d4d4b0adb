"""Write the plot, and tables of each metric's mean and standard deviation over the seeds."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from examples.common.trial import Example, Trial


def collect_results(trials: list[Trial]) -> pd.DataFrame:
    """Return one row per recorded value, with the columns `seed`, `table`, `row`, `measure` and `value`."""
    return pd.DataFrame([result for trial in trials for result in trial.results])


def write_report(example: Example, trials: list[Trial], title: str, output_directory: Path) -> None:
    """Write results.csv, results.md and NAME.png to `output_directory`, and print the tables."""
    results = collect_results(trials)
    results.assign(run=title).to_csv(output_directory / "results.csv", index=False)
    caption = f"Mean ± standard deviation over {len(trials)} seeds." if len(trials) > 1 else "One seed."
    tables = [f"## {name}\n\n{format_markdown_table(rows)}" for name, rows in results.groupby("table", sort=False)]
    text = "\n\n".join([f"# {title}", caption, *tables]) + "\n"
    (output_directory / "results.md").write_text(text, encoding="utf-8")
    figure = Figure(figsize=(13, 8.5), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    example.plot_results(figure, trials)
    figure.savefig(plot_path := output_directory / f"{trials[0].example_name}.png", dpi=110)
    print(f"\n{text}\nWrote {plot_path}, and results.md and results.csv in the same directory.")


def format_markdown_table(results: pd.DataFrame) -> str:
    """Format the results of one table, with one column per metric and each cell aggregated over the seeds."""
    cells = results.groupby(["row", "measure"], sort=False).value.agg(_format_mean_and_std)
    metrics = list(results.measure.unique())
    rows = [["", *metrics]]
    rows += [[row, *[cells.get((row, metric), "") for metric in metrics]] for row in results.row.unique()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _format_mean_and_std(values: pd.Series) -> str:
    magnitude = max(abs(values.mean()), values.std(ddof=0))
    decimals = 0 if magnitude >= 100 or not magnitude else 1 if magnitude >= 1 else 2
    return f"{values.mean():z.{decimals}f}" + (f" ± {values.std():.{decimals}f}" if len(values) > 1 else "")
