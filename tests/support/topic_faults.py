"""What retention and an operator's mistakes do to topics, through a client that trimtab does not use."""

from contextlib import closing

from confluent_kafka import OFFSET_END, Consumer, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from support.deployment import wait_until


class TopicAdmin:
    def __init__(self, address):
        self._options = {"bootstrap.servers": address, "log_level": 0}
        self._client = AdminClient(self._options)

    def count_partitions(self, topic):
        description = self._client.list_topics(timeout=30).topics.get(topic)
        return sum(partition.leader >= 0 for partition in description.partitions.values()) if description else 0

    def delete_topic(self, topic):
        self._client.delete_topics([topic])[topic].result()
        wait_until(lambda: not self.count_partitions(topic))

    def recreate_topic(self, topic, partition_count=None, cleanup_policy="delete", config=None):
        partition_count = partition_count or self.count_partitions(topic)
        self.delete_topic(topic)
        new_topic = NewTopic(topic, partition_count, 1, config={"cleanup.policy": cleanup_policy} | (config or {}))
        self._client.create_topics([new_topic])[topic].result()
        wait_until(lambda: self.count_partitions(topic) == partition_count)

    def delete_records(self, topic):
        """Move each partition's start offset to its end, as retention does."""
        partitions = [TopicPartition(topic, index, OFFSET_END) for index in range(self.count_partitions(topic))]
        for future in self._client.delete_records(partitions).values():
            future.result()

    def wait_for_commits(self, group, topic):
        """Wait until `group` has committed the end of each partition."""
        partitions = [TopicPartition(topic, index) for index in range(self.count_partitions(topic))]
        with closing(Consumer(self._options | {"group.id": group})) as consumer:
            wait_until(
                lambda: all(
                    commit.offset == consumer.get_watermark_offsets(commit, 30)[1]
                    for commit in consumer.committed(partitions, 30)
                ),
                timeout_seconds=120,
            )

    def delete_group(self, group):
        """Delete the group's offsets, as Kafka does once it has been empty for `offsets.retention.minutes`."""

        def try_deletion():
            try:
                return self._client.delete_consumer_groups([group])[group].result() is None
            except KafkaException:  # Its last member has not left yet.
                return False

        wait_until(try_deletion)
