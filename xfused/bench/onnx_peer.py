"""ONNX Runtime as a peer on CPU."""

import importlib.util
import time

import torch

from xfused.bench.timing import race
from xfused.testing.case import OnnxGraph

OPSET = 23


def onnx_runtime_time(graph: OnnxGraph) -> float | None:
    """None if ONNX Runtime is not installed, or lacks the op in this dtype."""
    installed = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
    if not installed or any(tensor.dtype == torch.bfloat16 for tensor in graph.inputs.values()):
        return None
    import onnxruntime
    from onnx import helper
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    feed = {name: tensor.contiguous().numpy() for name, tensor in graph.inputs.items()}
    read = {name for node in graph.nodes for name in node.inputs}
    results = [name for node in graph.nodes for name in node.outputs if name not in read]
    definition = helper.make_graph(
        [helper.make_node(*node[:3], **node.attributes) for node in graph.nodes],
        "peer",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
    )
    model = helper.make_model_gen_version(
        definition, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    time.sleep(0.05)  # until PyTorch's threads stop spinning; ONNX Runtime's end with the session
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    except (errors.NotImplemented, errors.InvalidGraph):
        return None
    return race({"run": lambda: session.run(None, feed)}, "cpu")["run"]
