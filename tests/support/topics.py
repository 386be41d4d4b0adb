"""In-memory topics, to test `init` and `check` without a broker."""

import tomllib
from pathlib import Path

import pytest

from support.decoding import build_records, decode_records
from trimtab.broker.schema_registry import RegistryConfig, SchemaRegistry
from trimtab.config import ModelConfig, convert_config, parse_config
from trimtab.discovery.check import check_model
from trimtab.discovery.config_inference import ConfigBuilder
from trimtab.discovery.config_writer import format_config
from trimtab.discovery.diagnostics import Diagnostic
from trimtab.discovery.init_options import InitOptions
from trimtab.discovery.sampler import TopicSampler


class InMemoryTopics:
    """A fake OffsetRangeReader. Each keyword is a topic with one partition, and lists its record bodies or Messages."""

    def __init__(self, registry_url=None, **values_by_topic):
        self.registry_url = registry_url
        self.topics = {topic: build_records(*values, topic=topic) for topic, values in values_by_topic.items()}
        self.questions = []  # Every question that `run_init` was asked.

    def get_offset_ranges(self, topics):
        return {(topic, 0): range(len(self.topics[topic])) for topic in topics}

    def read_ranges(self, ranges):
        return [(topic, self.topics[topic][offsets.start : offsets.stop]) for (topic, _), offsets in ranges.items()]

    def create_sampler(self):
        return TopicSampler(self, SchemaRegistry(RegistryConfig(url=self.registry_url)) if self.registry_url else None)

    def run_init(self, *answers, **init_options):
        """Return the models' tables, parsed from the TOML that `init` writes. Fails if `answers` run out."""
        remaining_answers = iter(answers)

        def answer_question(question):
            self.questions.append(question)
            return next(remaining_answers, None) or pytest.fail(f"unexpected question: {question}")

        builder = ConfigBuilder(self.create_sampler(), list(self.topics), InitOptions(**init_options), answer_question)
        text = format_config({"models": builder.infer_models()})
        parse_config(tomllib.loads(text), Path())
        return tomllib.loads(text)["models"]

    def decode_topics(self, table, model_name="eta"):
        """Decode all records with the model's `table`."""
        all_records = [record for records in self.topics.values() for record in records]
        return decode_records(all_records, table, self.registry_url, model_name=model_name)

    def run_check(self, table, model_name="eta", record_count=10_000):
        """Return the text of the report, and the messages of its errors."""
        lines = list(check_model(self.create_sampler(), model_name, convert_config(table, ModelConfig), record_count))
        errors = [line.message for line in lines if isinstance(line, Diagnostic) and line.is_error]
        return "\n".join(line.message if isinstance(line, Diagnostic) else line for line in lines), errors
