"""OpenVINO, with static int8."""

from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from prunus.errors import import_optional
from prunus.runtimes.file_model import Feed, Session, TemporaryDirectory, link_file
from prunus.runtimes.file_runtime import FileRuntime
from prunus.runtimes.generation_parts import DECODER, DECODER_WITH_PAST, LOGITS_TO_KEEP
from prunus.runtimes.graph import Graph
from prunus.runtimes.graph_quantizer import Int8Target

XML_FILE = "model.xml"
_PRECISION_MARK = "precise"


class OpenVinoRuntime(FileRuntime):
    """Convolutions and matrix products use calibrated activation ranges."""

    name, extra, file_names = "openvino", "openvino", (XML_FILE, "model.bin")
    part_file_format = "openvino_{}.xml"
    int8_target = Int8Target(has_dynamic_kernels=False, has_float_convolution_output=True)

    def open_session(self, file: Path, threads: int | None) -> Session:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads or torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
        }
        # A marked file is measured with the default precision, as its user will run it.
        if file.suffix != ".xml" or f'name="{_PRECISION_MARK}"' not in file.read_text("utf-8"):
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        core = import_optional("openvino", self.extra).Core()
        compiled = core.compile_model(read_network(file), "CPU", settings)
        request = compiled.create_infer_request()
        input_shapes = {
            port.get_node().get_friendly_name(): [
                size.get_length() if size.is_static else None for size in port.get_partial_shape()
            ]
            for port in compiled.inputs
        }

        def run_request(feed: Feed) -> Any:
            return request.infer(list(feed.values()), share_inputs=True).to_tuple()

        def run_async_request(feed: Feed) -> Any:
            request.start_async(list(feed.values()), share_inputs=True)
            request.wait()
            return request.results.to_tuple()

        # On one thread, a failed synchronous request returns the previous outputs with no error.
        can_fail = any(None in shape for shape in input_shapes.values())
        is_async = can_fail and settings["INFERENCE_NUM_THREADS"] == 1
        dtype = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        lowered_dtype = {"bf16": "bfloat16", "f16": "float16"}.get(dtype)
        output_names = [
            port.get_node().get_friendly_name().partition("/sink_port")[0]
            for port in compiled.outputs
        ]
        run = run_async_request if is_async else run_request
        return Session(input_shapes, output_names, run, lowered_dtype)

    def convert_graph(self, graph: Graph) -> TemporaryDirectory:
        directory = TemporaryDirectory()
        self._convert_file(graph.file, directory.path / XML_FILE)
        return directory

    def convert_parts(self, directory: TemporaryDirectory) -> TemporaryDirectory:
        converted, files = TemporaryDirectory(), {}
        for source in directory.path.glob("*.onnx"):
            files[source.stem] = converted.path / self.part_file_format.format(source.stem)
            self._convert_file(source, files[source.stem])
        if DECODER in files:
            _share_weights(files[DECODER], files[DECODER_WITH_PAST])
        return converted

    def list_schemes(self, graph: Graph) -> tuple[str, ...]:
        return ("static",)

    def _convert_file(self, source: Path, target: Path) -> None:
        openvino = import_optional("openvino", self.extra)
        openvino.save_model(openvino.Core().read_model(source), target, compress_to_fp16=False)
        _mark_precision_sensitive(target)

    def format_usage(self, directory: str) -> list[str]:
        path = f"{directory}/{XML_FILE}"
        return ["import openvino", f"compiled = openvino.Core().compile_model({path!r}, 'CPU')"]

    def format_call(self, output: str | None) -> str:
        return f"compiled(feed)[{output!r}]" if output else "compiled(feed).to_tuple()"


def read_network(file: Path) -> Any:
    """Return the network in `file`, with the optional input that OpenVINO stores as a constant."""
    openvino = import_optional("openvino", OpenVinoRuntime.extra)
    network = openvino.Core().read_model(file)
    for constant in network.get_ops():
        if constant.get_friendly_name() == LOGITS_TO_KEEP:
            parameter = openvino.opset13.parameter([1], openvino.Type.i64, LOGITS_TO_KEEP)
            constant.output(0).replace(parameter.output(0))
            parameter.set_friendly_name(LOGITS_TO_KEEP)
            network.add_parameters([parameter])
    return network


def _share_weights(first: Path, second: Path) -> None:
    """Give the networks `first` and `second` one weight file, with a hard link for each name."""
    shared, own = first.with_suffix(".bin"), second.with_suffix(".bin")
    tree = ElementTree.parse(second)

    def read_constants(root: Any, file: Path) -> Iterator[tuple[Any, bytes]]:
        with file.open("rb") as stream:
            for data in root.iterfind(".//layer[@type='Const']/data"):
                stream.seek(int(data.get("offset")))
                yield data, stream.read(int(data.get("size")))

    constants = read_constants(ElementTree.parse(first), shared)
    offsets = {sha256(content).digest(): data.get("offset") for data, content in constants}
    with shared.open("ab") as stream:
        for data, content in read_constants(tree, own):
            if (digest := sha256(content).digest()) not in offsets:
                offsets[digest] = str(stream.tell())
                stream.write(content)
            data.set("offset", offsets[digest])
    tree.write(second, encoding="utf-8", xml_declaration=True)
    own.unlink()
    link_file(shared, own)


def _mark_precision_sensitive(file: Path) -> None:
    """Mark each operation in `file`, so that OpenVINO does not lower it to 16-bit floats.

    By default OpenVINO computes in bfloat16 on a CPU that supports it. It reads no precision hint
    from a file, and its Python API for this mark is deprecated.
    """
    tree = ElementTree.parse(file)
    for layer in tree.iter("layer"):
        if layer.get("type", "").lower() == "softmax" and (data := layer.find("data")) is not None:
            # The CPU plugin would convert it to this version itself, and drop the mark.
            rank = len(layer.findall("input/port/dim"))
            if (axis := int(data.attrib["axis"])) >= 0 or rank:
                layer.set("version", "opset1")
                data.set("axis", str(axis if axis >= 0 else axis + rank))
        if layer.get("type") not in ("Const", "Parameter", "Result"):
            if (annotations := layer.find("rt_info")) is None:
                annotations = ElementTree.SubElement(layer, "rt_info")
            ElementTree.SubElement(annotations, "attribute", name=_PRECISION_MARK, version="0")
    tree.write(file, encoding="utf-8", xml_declaration=True)
