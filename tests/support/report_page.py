"""Replay a frame, and parse its report."""

import html
import json
import re

import pandas as pd

from trimtab.cli.main import main


class ReportPage:
    """A parsed report.html. `charts` has the plotly figures, by their accessible label."""

    def __init__(self, path):
        self.path, self.markup = path, path.read_text().partition("<script>")[0]
        self.charts = {
            html.unescape(label): json.loads(figure)
            for label, figure in re.findall(r"aria-label=\"(.*?)\".*?data-figure='(.*?)'", self.markup)
        }

    def get_text(self, tag):
        """Return the text of the first element with this tag."""
        content = re.search(f"<{tag}(?: [^>]*)?>(.*?)</{tag}>", self.markup, re.DOTALL)[1]
        return " ".join(html.unescape(re.sub("<.*?>", "", content)).split())

    def get_table(self, element_id):
        """Return the cells of the first table in the element with this id, as text by row."""
        table = re.search(f'id="{element_id}".*?</table>', self.markup, re.DOTALL)[0]
        rows = (re.findall("<t[hd].*?>(.*?)</t[hd]>", row) for row in re.findall("<tr>(.*?)</tr>", table, re.DOTALL))
        return [[html.unescape(re.sub("<small>.*</small>|<.*?>", "", cell)) for cell in row] for row in rows]

    def get_overall_rates(self, panel_name):
        """Return a panel's "overall" column, by legend label."""
        table = re.search(f"<h3>{panel_name}</h3>.*?</table>", self.markup, re.DOTALL)[0]
        return {name: float(percent) / 100 for name, percent in re.findall(r"</i>([\w ]+)</th><td>([\d.]+)%", table)}


def run_replay(directory, frame, reference=None, options=()):
    """Return the report, and `frame` joined with its decisions."""
    tables = {"predictions": frame.drop(columns="label", errors="ignore"), "reference": reference}
    if "label" in frame:
        tables["labels"] = frame[["id", "label"]].assign(timestamp=frame.timestamp + 10).dropna()
    options = [f"--out={directory}", *options]
    for name, table in tables.items():
        if table is not None:
            table.to_csv(directory / f"{name}.csv", index=False)
            options.append(f"--{name}={directory / name}.csv")
    main(["replay", *options])
    decisions = pd.read_csv(directory / "decisions.csv", dtype={"classes": str}).drop(columns="timestamp")
    return ReportPage(directory / "report.html"), frame.merge(decisions, on="id")
