"""ONNX Runtime's WebGPU attention, as a peer."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
import onnxruntime_ep_webgpu
from onnx import helper, numpy_helper


def chain(q: Any, k: Any, v: Any, causal: bool, length: int) -> Callable[[], Any]:
    """Runs `length` attention nodes on "bshd" arrays. Each one's output is the next one's Q."""
    batch, tokens, heads, _ = q.shape
    feeds = {name: x.reshape(*x.shape[:2], -1) for name, x in (("q0", q), ("k", k), ("v", v))}
    element = helper.np_dtype_to_tensor_dtype(q.dtype)
    constants = {"last_keys": np.full(batch, tokens - 1, np.int32), "total": np.int32(tokens)}

    def node(i: int) -> Any:
        if not causal:
            inputs, outputs = [f"q{i}", "k", "v"], [f"q{i + 1}"]
            return helper.make_node(
                "MultiHeadAttention", inputs, outputs, domain="com.microsoft", num_heads=heads
            )
        return helper.make_node(
            "GroupQueryAttention",
            [f"q{i}", "k", "v", "", "", *constants],
            [f"q{i + 1}", f"k_cache{i}", f"v_cache{i}"],
            domain="com.microsoft",
            num_heads=heads,
            kv_num_heads=k.shape[2],
        )

    graph = helper.make_graph(
        [node(i) for i in range(length)],
        "attention",
        [helper.make_tensor_value_info(name, element, x.shape) for name, x in feeds.items()],
        [helper.make_tensor_value_info(f"q{length}", element, feeds["q0"].shape)],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items() if causal],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices([_device()], {})
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feeds)[0].reshape(q.shape)


@cache
def _device() -> Any:
    library = onnxruntime_ep_webgpu.get_library_path()
    onnxruntime.register_execution_provider_library("webgpu", library)
    name = onnxruntime_ep_webgpu.get_ep_name()
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == name:
            return device
    raise SystemExit("ONNX Runtime's WebGPU provider finds no GPU.")
