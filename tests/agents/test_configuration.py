"""The log of configuration versions, and the handover between two of them."""

from compression import zstd
from itertools import permutations
from types import SimpleNamespace

import msgspec
import pytest
from support import traffic

from trimtab.agents.configuration.handover import OffsetLimiter, compute_offset_limits
from trimtab.agents.configuration.publisher import find_changed_topics, validate_config
from trimtab.agents.configuration.shared import SharedConfig
from trimtab.agents.fetch import Fetch
from trimtab.broker.config_log import ConfigLog, ConfigVersion
from trimtab.config import NotifyConfig, load_config_file
from trimtab.errors import ConfigError, InputError
from trimtab.monitor import Monitor

DAY_SECONDS = 86_400


def build_publication(version_id, content, command="run", **end_offsets):
    version = ConfigVersion(
        id=version_id, content_hash=content, chunk_count=1, command=command, published_at=0, end_offsets=end_offsets
    )
    values = {
        f"chunk/{version_id}/0": zstd.compress(content.encode()),
        f"version/{version_id}": msgspec.json.encode(version),
    }
    return [SimpleNamespace(partition=0, key=key.encode(), value=value, timestamp=0) for key, value in values.items()]


def create_log(*records):
    log = ConfigLog()
    log.apply_records(records)
    return log


def load_shared_config(directory, text):
    (path := directory / "trimtab.toml").write_text(text)
    return SharedConfig.from_file(load_config_file(path))


def test_late_publication_by_a_starting_worker_undoes_no_later_version_but_apply_does():
    records = [*build_publication("1", "a"), *build_publication("2", "b", "config apply"), *build_publication("3", "a")]
    assert [(version.number, version.id) for version in create_log(*records).versions] == [(1, "1"), (2, "2")]
    log = create_log(*records, *build_publication("4", "a", "config apply"))
    assert (log.current_version.number, log.read_content(log.current_version)) == (3, b"a")


def test_no_order_of_concurrent_publications_deletes_a_chunk_that_becomes_current():
    publications = [build_publication("1", "a"), build_publication("2", "b"), build_publication("3", "a")]
    for indices in set(permutations([0, 0, 1, 1, 2, 2])):
        log, iterators = ConfigLog(), list(map(iter, publications))
        for index in indices:
            log.apply_records([next(iterators[index])])
            log.apply_records([SimpleNamespace(partition=0, key=key, value=None) for key in log.list_obsolete_keys(0)])
            if version := log.current_version:
                assert log.read_content(version).decode() == version.content_hash
        assert len(log.versions) == 2


def test_incomplete_and_malformed_publications_do_not_become_versions():
    abandoned_chunk, _ = build_publication("2", "b")
    malformed_record = SimpleNamespace(partition=0, key=b"version/3", value=b"{")
    log = create_log(*build_publication("1", "a"), abandoned_chunk, malformed_record)
    assert (log.current_version.id, log.list_obsolete_keys(now=60)) == ("1", [])
    assert log.list_obsolete_keys(now=2 * DAY_SECONDS) == [b"chunk/2/0"]
    log = create_log(build_publication("1", "a")[1])
    with pytest.raises(ConfigError, match="version 1 is missing"):
        log.read_content(log.current_version)


def test_worker_decodes_no_record_after_the_first_version_that_changed_its_topic():
    log = create_log(*build_publication("1", "a", q=[0]))
    log.apply_records([*build_publication("2", "b", p=[2, 9]), *build_publication("3", "c", p=[3, 9])])
    limiter = OffsetLimiter(lambda: compute_offset_limits(log.list_versions_after(log.versions[0])))
    partitions, records = [("p", 0), ("p", 1), ("p", 2), ("q", 0)], [SimpleNamespace(offset=i) for i in range(4)]
    fetch = limiter.limit_fetch(Fetch(1, 0, dict.fromkeys(partitions, records), dict.fromkeys(partitions, 7)))
    assert [len(fetch.records[partition]) for partition in partitions] == [2, 4, 0, 4]
    assert list(fetch.lag.values()) == [0, 7, 0, 7]


@pytest.mark.parametrize(
    ("added_line", "expected_topics"),
    [
        ("target_rejection = 0.2", []),
        ('labels.topic = "l"', ["p"]),
        ('predictions.id = "key"', ["p"]),
        ('exclude_features = ["email"]', ["p"]),
        ('[models.other]\npredictions.topic = "p"', ["p"]),
        ('[models.other]\npredictions.topic = "q"', []),
    ],
)
def test_only_a_change_of_decoding_needs_a_handover(added_line, expected_topics, tmp_path):
    text = '[models.m]\npredictions.topic = "p"\n'
    previous, current = load_shared_config(tmp_path, text), load_shared_config(tmp_path, text + added_line)
    assert find_changed_topics(previous, current) == expected_topics


def test_content_depends_on_the_references_rows_but_not_on_paths_order_or_local_tables(tmp_path):
    frame = traffic.make_reference(row_count=20)
    for name, rows in (("a", frame), ("b", frame), ("c", frame[1:])):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    texts = [
        '[models.m]\nreference = "a.csv"\naudit = 0.1',
        '[kafka]\nprefix = "x"\n[metrics]\nport = 1\n[notify]\n[models.m]\naudit = 0.1\nreference = "b.csv"',
        '[models.m]\nreference = "c.csv"\naudit = 0.1',
    ]
    first, equal, different = (load_shared_config(tmp_path, text).compute_content_hash() for text in texts)
    assert first == equal != different
    assert load_shared_config(tmp_path, '[kafka]\nprefix = "x"').tables == {}


def test_shared_reference_gives_the_files_naming_without_its_excluded_features(tmp_path):
    frame = traffic.make_reference(row_count=20)
    frame.insert(3, "rider.email", "private@example.com")
    frame.to_csv(tmp_path / "a.csv", index=False)
    shared = load_shared_config(tmp_path, '[models.m]\nreference = "a.csv"\nexclude_features = ["rider"]')
    assert not any(text in shared.encode_content() for text in (b"rider", b"private@"))
    file_config = load_config_file(tmp_path / "trimtab.toml").config
    config, reference = shared.build_config(file_config, tmp_path), shared.references["m"]
    feature_order = [name for name in frame if name not in ("id", "timestamp", "prediction", "label")]
    monitor = Monitor("m", config.models["m"].settings)
    monitor.set_reference(reference.predictions, reference.labels)
    assert (
        shared.build_namings(config)["m"] == file_config.models["m"].build_naming(feature_order) == monitor.get_naming()
    )


def test_reference_that_no_worker_could_load_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("x,prediction\n1,\n2,\n")
    with pytest.raises(InputError, match="the reference of m: The reference has no predictions"):
        validate_config(*load_config_and_content(tmp_path, '[models.m]\nreference = "a.csv"'))


def load_config_and_content(directory, text):
    shared = load_shared_config(directory, text)
    return load_config_file(directory / "trimtab.toml").config, shared


def test_alertmanager_urls_with_passwords_come_from_a_variable(monkeypatch):
    config = NotifyConfig(alertmanager=["http://a"], alertmanager_url_env="URLS")
    with pytest.raises(ConfigError, match="names URLS"):
        config.resolve_alertmanager_urls()
    monkeypatch.setenv("URLS", "https://user:password@b, https://c")
    assert config.resolve_alertmanager_urls() == ["http://a", "https://user:password@b", "https://c"]
