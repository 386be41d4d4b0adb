"""Write the demo's report from the records that the guard and the worker published."""

from pathlib import Path

import msgspec

from trimtab.broker.statuses import StatusTable
from trimtab.config import KafkaConfig
from trimtab.demo.service import MODEL_NAME
from trimtab.files.reference import read_reference
from trimtab.monitor import MonitorOutput
from trimtab.protocol.blocks import Block, Labels, Predictions, decode_block
from trimtab.protocol.policy import PolicyBundle
from trimtab.report.page import write_report
from trimtab.report.recorder import ReportRecorder
from trimtab.settings import Settings
from trimtab.status import Alert


def write_demo_report(path: Path, kafka: KafkaConfig, reference_path: Path, first_policy: PolicyBundle | None) -> None:
    topics, recorder = kafka.topics, ReportRecorder()
    with kafka.create_cluster_client().open_reader([topics.blocks, topics.alerts, topics.status]) as reader:
        records = list(reader.read_to_end())
    blocks = [decode_block(record.value) for record in records if record.topic == topics.blocks]
    alerts = [msgspec.json.decode(record.value, type=Alert) for record in records if record.topic == topics.alerts]
    status = StatusTable().apply_records(record for record in records if record.topic == topics.status)[MODEL_NAME]
    predictions = Predictions.concat([block.predictions for block in blocks if block.predictions])
    labels = Labels.concat([block.labels for block in blocks if block.labels])
    recorder.set_reference(*read_reference(reference_path, Settings()), first_policy)
    merged_block = Block(format=1, model=MODEL_NAME, predictions=predictions, labels=labels)
    recorder.add_block(merged_block, MonitorOutput(alerts=alerts))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_report(path, recorder.build_report_data(), status, "the demo")
