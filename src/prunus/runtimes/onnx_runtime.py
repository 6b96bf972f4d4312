"""ONNX Runtime, with static and dynamic int8."""

from pathlib import Path

import torch

from prunus.errors import import_optional
from prunus.runtimes.file_model import Session, TemporaryDirectory
from prunus.runtimes.file_runtime import FileRuntime
from prunus.runtimes.graph import ONNX_FILE, Graph
from prunus.runtimes.graph_quantizer import Int8Target

_FATAL_LOG_SEVERITY = 4


class OnnxRuntime(FileRuntime):
    """Convolutions always use calibrated activation ranges, and so do matrix products in the
    "static" scheme. The "dynamic" scheme computes theirs on each call, which tolerates outliers.
    """

    name, extra, file_names = "onnxruntime", "onnx", (ONNX_FILE,)
    part_file_format = "{}.onnx"
    int8_target = Int8Target(has_dynamic_kernels=True, has_float_convolution_output=False)

    def open_session(self, file: Path, threads: int | None) -> Session:
        onnxruntime = import_optional("onnxruntime", self.extra)
        # The environment variable has no effect if onnxruntime was imported before prunus.
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or torch.get_num_threads()
        options.log_severity_level = _FATAL_LOG_SEVERITY
        # Threads that keep spinning after a call would slow the next timed model.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        input_shapes = {
            value.name: [size if isinstance(size, int) else None for size in value.shape]
            for value in (*session.get_inputs(), *session.get_overridable_initializers())
        }
        output_names = [value.name for value in session.get_outputs()]
        return Session(input_shapes, output_names, lambda feed: session.run(None, feed))

    def convert_graph(self, graph: Graph) -> TemporaryDirectory:
        return graph.directory

    def convert_parts(self, directory: TemporaryDirectory) -> TemporaryDirectory:
        return directory

    def list_schemes(self, graph: Graph) -> tuple[str, ...]:
        op_types = [node.op_type for node in graph.select_nodes(graph.layers)[0]]
        product_count = len(op_types) - op_types.count("Conv")
        # The schemes differ too little to compare if the only matrix product is a CNN's head.
        return ("static",) if product_count <= ("Conv" in op_types) else ("dynamic", "static")

    def format_usage(self, directory: str) -> list[str]:
        path = f"{directory}/{ONNX_FILE}"
        return ["import onnxruntime", f"session = onnxruntime.InferenceSession({path!r})"]

    def format_call(self, output: str | None) -> str:
        return f"session.run([{output!r}], feed)[0]" if output else "session.run(None, feed)"
