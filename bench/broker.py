"""librdkafka's mock cluster, with each TOPIC in PARTITIONS parts. It prints its address.

`confluent_kafka` can start one too, but gives every topic four partitions, so this calls the
library that it loads.
"""

import sys
from ctypes import CDLL, c_char_p, c_size_t, c_void_p, create_string_buffer
from importlib import import_module


def main(partitions: str, *topics: str) -> None:
    library = CDLL(import_module("confluent_kafka.cimpl").__file__)
    for function in [library.rd_kafka_conf_new, library.rd_kafka_new]:
        function.restype = c_void_p
    library.rd_kafka_mock_cluster_new.restype = c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = c_char_p
    error = create_string_buffer(512), c_size_t(512)
    settings = c_void_p(library.rd_kafka_conf_new())
    library.rd_kafka_conf_set(settings, b"log_level", b"3", *error)
    client = c_void_p(library.rd_kafka_new(0, settings, *error))
    cluster = c_void_p(library.rd_kafka_mock_cluster_new(client, 1))
    for topic in topics:
        if library.rd_kafka_mock_topic_create(cluster, topic.encode(), int(partitions), 1):
            sys.exit(f"cannot create the topic {topic}")
    print(library.rd_kafka_mock_cluster_bootstraps(cluster).decode(), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
