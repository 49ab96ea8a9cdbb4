"""Stands in for `vllm serve`: UCM's own loader reads --kv-transfer-config, and its real Posix store keeps a block."""

import argparse
import json
import mmap
import os
import signal
import time
from types import SimpleNamespace

import numpy
from ucm.store.factory_v1 import UcmConnectorFactoryV1
from ucm.utils import Config

BLOCK_BYTES = 256 << 10


def open_store(transfer_config):
    (connector,) = Config(SimpleNamespace(**transfer_config)).get_config()["ucm_connectors"]
    given = connector["ucm_connector_config"]
    from_vllm = dict.fromkeys(("tensor_size", "shard_size", "block_size"), BLOCK_BYTES) | {"device_id": 0}
    settings = given | from_vllm | {"storage_backends": given["storage_backends"].split(":")}
    return UcmConnectorFactoryV1.create_connector(connector["ucm_connector_name"], settings)


def aligned_block():
    return numpy.frombuffer(mmap.mmap(-1, BLOCK_BYTES), numpy.uint8)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kv-transfer-config", type=json.loads)
    store = open_store(parser.parse_known_args()[0].kv_transfer_config)
    keys, written, read = [os.urandom(16)], aligned_block(), aligned_block()
    written[:] = 7
    store.wait(store.dump_data(keys, [0], [[written.ctypes.data]]))
    while not all(store.lookup(keys)):
        time.sleep(0.01)
    store.wait(store.load_data(keys, [0], [[read.ctypes.data]]))
    assert (read == written).all()
    print("the store gave the block back", flush=True)
    signal.pause()
