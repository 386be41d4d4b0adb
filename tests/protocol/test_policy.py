import msgspec
import pytest

from trimtab.protocol.policy import Rule


@pytest.mark.parametrize("level_count", [0, 13])
def test_rule_accepts_no_threshold_levels_or_all_of_them(level_count):
    assert len(Rule(1.0, threshold_levels=[(1.0, 0.0)] * level_count).threshold_levels) == level_count


def test_rule_rejects_any_other_number_of_threshold_levels():
    with pytest.raises(ValueError, match="`threshold_levels` must have 0 or 13 entries, got 7"):
        Rule(1.0, threshold_levels=[(1.0, 0.0)] * 7)


def test_decoding_rejects_a_ratio_above_one():
    assert msgspec.json.decode('{"threshold": 1, "target": 1}', type=Rule).target_rejection == 1
    with pytest.raises(msgspec.ValidationError, match=r"<= 1\.0 - at `\$\.target`"):
        msgspec.json.decode('{"threshold": 1, "target": 1.5}', type=Rule)
