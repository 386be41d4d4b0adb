"""Request and response bodies from the model servers' serializers.

Usage: `python servers.py PACKAGES_DIRECTORY SERVER_NAME`. Each server needs a separate process, because their protobuf
definitions conflict. The script reads a JSON list of batches from standard input. For each batch it writes a list of
the request, the response and any other output of that server, with bytes in base64.
"""

import json
import os
import sys
import types
from base64 import b64encode

import numpy as np
import pandas as pd


def stub_package_imports(packages_directory):
    """Bypass the packages' `__init__` files, which import the whole server."""
    sys.path.insert(0, packages_directory)
    os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"  # Seldon's generated code is too old for upb.
    packages = "mlserver mlserver.kafka mlserver.grpc kserve kserve.protocol kserve.protocol.rest seldon_core"
    for package in packages.split():
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [f"{packages_directory}/{package.replace('.', '/')}"]


def build_mlserver_pair(batch):
    from mlserver.codecs import NumpyCodec, PandasCodec
    from mlserver.types import InferenceResponse

    features = pd.DataFrame(batch["features"]).astype({"zone": object})  # MLServer predates pandas' string dtype.
    request = PandasCodec.encode_request(features, use_bytes=False)
    request.id = batch["id"]
    output = NumpyCodec.encode_output("predict", np.array(batch["predictions"]))
    return request, InferenceResponse(model_name="eta", id=batch["id"], outputs=[output])


def serialize_mlserver_kafka(batch):
    """Return the request, the response and the response's headers."""
    from mlserver.cloudevents import CloudEventsMiddleware
    from mlserver.kafka.message import KafkaMessage

    request, response = build_mlserver_pair(batch)
    middleware = CloudEventsMiddleware.__new__(CloudEventsMiddleware)  # Its `__init__` looks for Kubernetes.
    middleware._settings, middleware._namespace = types.SimpleNamespace(server_name="mlserver"), None
    middleware.response_middleware(response, types.SimpleNamespace(name="eta"))
    headers, response.parameters.headers = response.parameters.headers, None
    values = [KafkaMessage.from_types(batch["id"], message, {}).encoded_value for message in (request, response)]
    return [*values, headers]


def serialize_mlserver_grpc(batch):
    from mlserver.grpc.converters import ModelInferRequestConverter, ModelInferResponseConverter

    request, response = build_mlserver_pair(batch)
    for tensor in request.inputs:
        if tensor.datatype == "BYTES":
            tensor.data = [text.encode() for text in tensor.data]
    use_raw = len(batch["predictions"]) % 2 == 0
    return [
        ModelInferRequestConverter.from_types(request, "eta", use_raw=use_raw).SerializeToString(),
        ModelInferResponseConverter.from_types(response, use_raw=use_raw).SerializeToString(),
    ]


def build_kserve_pair(batch, is_binary):
    # orjson has no wheel for Python 3.15. KServe calls it only for the JSON that precedes binary tensors.
    sys.modules.setdefault("orjson", types.SimpleNamespace(dumps=lambda body: json.dumps(body).encode()))
    from kserve.protocol.infer_type import InferInput, InferOutput, InferRequest, InferResponse

    def build_tensor(tensor_class, name, values):
        array = np.array(values, object if isinstance(values[0], str) else float)
        tensor = tensor_class(name, list(array.shape), "BYTES" if array.dtype == object else "FP64")
        tensor.set_data_from_numpy(array, binary_data=is_binary)
        return tensor

    inputs = [build_tensor(InferInput, name, values) for name, values in batch["features"].items()]
    outputs = [build_tensor(InferOutput, "output-0", batch["predictions"])]
    return InferRequest("eta", inputs, batch["id"]), InferResponse(
        batch["id"], "eta", outputs, use_binary_outputs=is_binary
    )


def serialize_kserve_rest(batch):
    return [json.dumps(message.to_rest()[0]).encode() for message in build_kserve_pair(batch, is_binary=False)]


def serialize_kserve_binary_rest(batch):
    return [message.to_rest()[0] for message in build_kserve_pair(batch, is_binary=True)]


def serialize_kserve_grpc(batch):
    return [message.to_grpc().SerializeToString() for message in build_kserve_pair(batch, is_binary=True)]


def serialize_seldon_rest(batch):
    """Return the request, the response and the feedback."""
    from seldon_core import utils
    from seldon_core.proto.prediction_pb2 import Feedback, SeldonMessage

    features, predictions = pd.DataFrame(batch["features"]), np.array(batch["predictions"])[:, None]
    response_type = "tensor" if len(predictions) % 2 else "ndarray"
    request = SeldonMessage(data=utils.array_to_grpc_datadef("ndarray", features.to_numpy(), list(features)))
    response = SeldonMessage(data=utils.array_to_grpc_datadef(response_type, predictions, ["t:0"]))
    truth = SeldonMessage(data=utils.array_to_grpc_datadef("ndarray", np.array(batch["labels"])))
    bodies = [*map(utils.seldon_message_to_json, (request, response)), utils.feedback_to_json(Feedback(truth=truth))]
    return [json.dumps(body).encode() for body in bodies]


BATCH_SERIALIZERS = frozendict(
    {
        "mlserver": serialize_mlserver_kafka,
        "mlserver-grpc": serialize_mlserver_grpc,
        "kserve": serialize_kserve_rest,
        "kserve-binary": serialize_kserve_binary_rest,
        "kserve-grpc": serialize_kserve_grpc,
        "seldon": serialize_seldon_rest,
    }
)

if __name__ == "__main__":
    _, packages_directory, server_name = sys.argv
    stub_package_imports(packages_directory)
    results = list(map(BATCH_SERIALIZERS[server_name], json.load(sys.stdin)))
    json.dump(results, sys.stdout, default=lambda value: b64encode(value).decode())
