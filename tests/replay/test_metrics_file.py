import pandas as pd
import pytest
from support import traffic

from trimtab.cli.main import main


def test_replay_writes_every_window_and_escapes_formulas(tmp_path):
    frame = traffic.make_regression_log(250).assign(model_version="=1+1").rename(columns={"zone": "@zone"})
    frame.to_csv(tmp_path / "log.csv", index=False)
    options = ["--metrics-window=100", "--segments=@zone"]
    main(["replay", f"--predictions={tmp_path / 'log.csv'}", f"--out={tmp_path}", *options])
    table = pd.read_csv(tmp_path / "metrics.csv")
    assert " ".join(table) == (
        "window start end model_version slice metric value estimate estimate_lower estimate_upper row_count label_count"
    )
    assert set(table.model_version) == {"'=1+1"}
    assert "'@zone=north" in set(table.slice)
    rows = table[table.slice.isna() & (table.metric == "bias")]
    assert rows.value.tolist() == pytest.approx((frame.prediction - frame.label).groupby(frame.index // 100).mean())
    assert rows.row_count.tolist() == rows.label_count.tolist() == [100, 100, 50]
    assert rows.start.iloc[0] == "2026-05-28T20:26:40.000000Z"
