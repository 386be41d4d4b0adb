from contextlib import ExitStack

from support.brokers import start_broker
from support.deployment import Deployment, wait_until


def test_an_idle_worker_is_not_ready_while_kafka_is_down(tmp_path):
    """It has no model, so like a worker with no partitions it has no message to send."""
    with ExitStack() as broker_stack:
        broker = broker_stack.enter_context(start_broker("embedded", tmp_path))
        with Deployment(broker, "idle", tmp_path) as deployment:
            deployment.write_config()
            worker = deployment.start_worker()
            wait_until(lambda: deployment.scrape_metrics(worker)["trimtab_worker_ready",] == 1)
            broker_stack.close()
            wait_until(lambda: deployment.scrape_metrics(worker)["trimtab_worker_ready",] == 0)
