"""`python -m examples NAME`: run one example with several seeds, print its tables and draw its plot."""

import argparse
from importlib import import_module
from pathlib import Path

import pandas as pd

from examples.common.report import write_report
from examples.common.trial import Example, Trial
from trimtab.errors import InputError, TrimtabError

EXAMPLE_NAMES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/experiment.py"))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples", description="Run an example system, guarded by trimtab.")
    parser.add_argument("name", choices=EXAMPLE_NAMES)
    parser.add_argument("--traces", type=Path, help="trace file or directory (default: generate a synthetic trace)")
    parser.add_argument("--out", type=Path, help="output directory for the tables and the plot (default: out/NAME)")
    parser.add_argument("--seeds", type=int, help="number of seeds (default: 5, or 1 on a real worker)")
    parser.add_argument("--first-seed", type=int, default=0, help="first random seed (default: 0)")
    parser.add_argument("--bootstrap-servers", help="run the loop on a real worker, using these Kafka brokers")
    parser.add_argument("--quick", action="store_true", help="run a short simulation, too small to compare policies")
    options = parser.parse_args(arguments)
    example: Example = import_module(f"examples.{options.name}.experiment").EXAMPLE
    default_seed_count = 1 if options.bootstrap_servers else example.default_seed_count
    seed_count = default_seed_count if options.seeds is None else options.seeds
    if seed_count < 1 or options.first_seed < 0:
        parser.error(
            f"--seeds must be at least 1 and --first-seed at least 0, got {seed_count} and {options.first_seed}"
        )
    if options.traces and not example.trace_generators:
        parser.error(f"--traces does not apply to {options.name}, which reads no trace")
    output_directory, trials = options.out or Path("out", options.name), []
    try:
        traces = {name: load_trace(example, name, options.traces) for name in example.trace_generators}
        output_directory.mkdir(parents=True, exist_ok=True)
        source = f"trace {', '.join(traces)}" if options.traces else "SYNTHETIC trace"
        title = f"{options.name}: {source}" + (", on a real worker" if options.bootstrap_servers else "")
        for seed in range(options.first_seed, options.first_seed + seed_count):
            print(f"{title}, seed {seed}", flush=True)
            trial = Trial(
                example_name=options.name,
                seed=seed,
                output_directory=output_directory,
                bootstrap_servers=options.bootstrap_servers,
                is_quick=options.quick,
            )
            example.run_trial(trial, **traces)
            trials.append(trial)
        write_report(example, trials, title, output_directory)
    except (TrimtabError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


def load_trace(example: Example, trace_name: str, traces_path: Path | None) -> pd.DataFrame:
    """Read a trace from a CSV file or a directory of them, or generate it if `traces_path` is None.

    Raises InputError unless the file has every column of the synthetic trace.
    """
    synthetic_trace = example.trace_generators[trace_name]()
    if traces_path is None:
        return synthetic_trace
    path = min(traces_path.glob(f"{trace_name}.csv*"), default=None) if traces_path.is_dir() else traces_path
    if path is None:
        raise InputError(f"{traces_path} contains no {trace_name}.csv or {trace_name}.csv.gz")
    try:
        trace = pd.read_csv(path)
    except ValueError as error:
        raise InputError(f"{path} is not a CSV file: {error}") from error
    # The suffix after a dot, as in cpu_limit.SERVICE, differs between traces and is not compared.
    required_columns, actual_columns = (
        {column.partition(".")[0] for column in frame} for frame in (synthetic_trace, trace)
    )
    if missing_columns := sorted(required_columns - actual_columns):
        raise InputError(f"{path} is missing the columns {', '.join(missing_columns)}")
    return trace


if __name__ == "__main__":
    main()
