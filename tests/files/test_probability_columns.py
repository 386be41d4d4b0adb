"""Which columns are probabilities, of which classes, and on which scale."""

from pathlib import Path

import duckdb
import pytest
from support.decoding import get_column_values
from support.files import read_events

from trimtab.errors import ConfigError, InputError


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_text(text, *arguments, **options):
    """`text` is CSV with | between its lines."""
    Path("p.csv").write_text(text.replace("|", "\n"))
    return read_events("p.csv", *arguments, **options)


@pytest.mark.parametrize(
    ("text", "expected_classes", "expected_features"),
    [
        ("prediction,p_value|0,.7|1,.1", [], ["p_value"]),
        ("prediction,p_0,p_1,p_value|0,.7,.3,.01|1,.1,.9,0", ["0", "1"], ["p_value"]),
        ("prediction,P_Fraud,p_score|ok,.2,.3|fraud,.9,.6", ["fraud"], ["p_score"]),
        ("prediction,label,p_fraud|ok,ok,.2|ok,fraud,.7", ["fraud"], []),
        ("prediction,p_fraud|ok,.2|ok,.1", ["fraud"], []),
        ("prediction,p_a,p_b,p_rare,p_value|a,.7,.2,.1,.5|b,.1,.899,.001,.5", ["a", "b", "rare"], ["p_value"]),
        ("prediction,p_1,p_2|1,900,910|3,905,920|4,1,1|5,1,1", [], ["p_1", "p_2"]),
        ("prediction,label,p_1|1.5,1,.2", [], ["p_1"]),
        ("label,p_a,p_b|a,.7,.3|a,.4,.6", ["a", "b"], []),
    ],
)
def test_prefixed_column_is_a_probability_only_if_it_names_a_class(text, expected_classes, expected_features):
    predictions = read_text(text).predictions
    assert (list(predictions.probabilities), list(predictions.features)) == (expected_classes, expected_features)


def test_other_files_show_which_classes_occur():
    Path("other.csv").write_text("id,prediction,label,p_fraud\n1,fraud,fraud,.95\n")
    for paths in (["other.csv"], [None, "other.csv"]):
        assert read_text("id,prediction,p_fraud|1,ok,.7", *paths).get_probabilities() == {"fraud": [0.7]}


@pytest.mark.parametrize(
    ("text", "flags", "expected_predictions", "expected_probabilities"),
    [
        ("label,s|0,.2|1,.9", ["s"], [0, 1], {"1": [0.2, 0.9]}),
        ("label,s|spam,.8|ham,.1", ["s"], ["spam", "ham"], {"spam": [0.8, 0.1]}),
        ("label,s|spam,.2|ham,.9", ["ham=s"], ["spam", "ham"], {"ham": [0.2, 0.9]}),
        ("prediction,s|0,.9|1,.2", ["s"], [0, 1], {"0": [0.9, 0.2]}),
        ("prediction,s|a,.9|b,.6|b,.95", ["s"], ["a", "b", "b"], {"a": [0.9, None, None], "b": [None, 0.6, 0.95]}),
        ("x,y|.3,.7", ["<=50K=x", ">50K=y"], [">50K"], {"<=50K": [0.3], ">50K": [0.7]}),
        ("prob_a,prob_b|75,25", ["prob_*"], ["a"], {"a": [0.75], "b": [0.25]}),
        ("s|[0.25 0.75]", ["s"], [1], {"0": [0.25], "1": [0.75]}),
        ('prediction|"[0.25, 0.75]"', [], [1], {"0": [0.25], "1": [0.75]}),
        ("prediction|\"{'a': 0.75, 'b': 0.25}\"", [], ["a"], {"a": [0.75], "b": [0.25]}),
        ("prediction|[1.5]|tensor(2.5)|3", [], [1.5, 2.5, 3], {}),
        ('prediction|[UNK]|"(0, 5]"', [], ["[UNK]", "(0, 5]"], {}),
        ("prediction,p_0,p_1|0,99.5,.5|1,0,100", [], [0, 1], {"0": [0.995, 0], "1": [0.005, 1]}),
    ],
)
def test_outputs_are_read_in_each_form(text, flags, expected_predictions, expected_probabilities):
    events = read_text(text, probability_columns=flags)
    assert get_column_values(events.predictions.prediction) == expected_predictions
    assert (events.get_probabilities(), events.predictions.features) == (expected_probabilities, {})


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("prediction,p_1|0,.5|1,73", [], "column 'p_1' has 73 in data row 2"),
        ("prediction,p_0,p_1|0,2.5,-1.5|1,0,3", [], "column 'p_0' has 2.5"),
        ("prediction,p_0,p_1|0,700,300", [], "column 'p_0' has 700"),
        ("label,score|0,-2", ["score"], "column 'score' has -2"),
        ("label,score|0,low|1,high", ["score"], "column 'score' has 'low'"),
        ("label,score|a,.2|b,.3|c,.4", ["score"], "CLASS=NAME"),
        ("score|.2", ["fraud=score"], "requires one other class, but it has 0"),
        ("prediction,s|cat,[.9 .1]", ["s"], "predicts classes such as 'cat', but its probabilities are of .*'0'"),
        ("guess,p_value|1,.5", [], "no column 'prediction'.*'guess'"),
        ('prediction|"[3, 4]"', [], r"Several outputs need one model each.*'prediction\[0\]'"),
        ('prediction,label|1,"(3.0, 4.0)"', [], "column 'label'.*Several outputs"),
    ],
)
def test_outputs_that_cannot_be_read_are_refused(text, flags, message):
    with pytest.raises(InputError, match=message):
        read_text(text, probability_columns=flags)


def test_rare_third_label_does_not_become_the_negative_class():
    events = read_text("label,s|0.5,.4" + "|0,.2|1,.9" * 20, probability_columns=["s"])
    assert get_column_values(events.predictions.prediction)[:3] == [0, 0, 1]
    assert {name: values[0] for name, values in events.get_probabilities().items()} == {"0": 0.6, "1": 0.4}


def test_several_probability_columns_need_their_classes():
    with pytest.raises(ConfigError, match="its own class"):
        read_text("a,b|.5,.5", probability_columns=["a", "b"])


@pytest.mark.parametrize("name", ["p.csv", "p.json", "p.parquet"])
def test_one_of_several_outputs_can_be_selected(name):
    duckdb.sql(f"COPY (SELECT 1 AS id, [3.5, 4.5] AS prediction, [5.5, 6.5] AS label, 7 AS x) TO '{name}'")
    with pytest.raises(InputError, match="Several outputs"):
        read_events(name)
    events = read_events(name, reference=name, prediction="prediction[1]", label="label[-1]")
    assert (events.predictions.prediction.numbers[0], events.labels.label.numbers[0]) == (4.5, 6.5)
    assert list(events.predictions.features) == ["x"]
