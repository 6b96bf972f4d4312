"""Intercept a model's torch calls and give each an identifier that is stable across runs."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Calls that read only a tensor's metadata.
_METADATA_OPS = frozenset(
    "shape size numel nelement dim ndim ndimension len dtype device layout stride "  # noqa: SIM905
    "requires_grad grad grad_fn is_leaf is_cuda is_cpu is_meta is_mps is_xpu is_nested is_sparse "
    "is_quantized is_contiguous is_floating_point is_complex is_inference element_size data_ptr "
    "storage_offset untyped_storage get_device hash _version _base _set_grad_enabled".split()
)
_CACHE_FIELDS = ("past_key_values", "mems")
_BINARY_OPERATORS = frozenset(
    "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
)


class CallSite(NamedTuple):
    """Call number `call_index` of `op` since use `use_index` of the state tensor `anchor`.

    Counting from the most recent parameter or buffer keeps a site stable across batches that take
    different branches, such as whether a padding mask is built.
    """

    anchor: str
    use_index: int
    op: str
    call_index: int


def get_raw_op_name(func: Any) -> str:
    """Return the name of `func`, such as `add_`, or `library::name` outside of torch."""
    packet = getattr(func, "overloadpacket", func)
    if name := getattr(packet, "_qualified_op_name", None) or getattr(func, "_qualname", None):
        return str(name).removeprefix("aten::")
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        return str(getattr(func.__self__, "__name__", name))
    library = (getattr(func, "__module__", None) or "torch").partition(".")[0]
    return name if library == "torch" else f"{library}::{name}"


def normalize_op_name(raw: str) -> str:
    """Return the name that `raw` shares with its method, operator and in-place forms."""
    if raw.startswith("__"):
        name = raw.strip("_")
        return name[1:] if name[0] in "ri" and name[1:] in _BINARY_OPERATORS else name
    return raw.removesuffix("_")


def flatten_tree(tree: Any, kind: type = Tensor) -> list[Any]:
    """Return the instances of `kind` in the nested containers `tree`, in order."""
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    elif isinstance(tree, slice):
        tree = (tree.start, tree.stop, tree.step)
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in flatten_tree(item, kind)]
    return []


def map_tree(tree: Any, kind: Any, transform: Callable[[Any], Any]) -> Any:
    """Return `tree` with `transform` applied to each instance of `kind`, in flattened order."""
    if isinstance(tree, kind):
        return transform(tree)
    if isinstance(tree, dict):
        return {key: map_tree(item, kind, transform) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_tree((tree.start, tree.stop, tree.step), kind, transform))
    if isinstance(tree, list | tuple):
        items = [map_tree(item, kind, transform) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def iter_output_tensors(output: Any, depth: int = 8) -> Iterator[Tensor]:
    """Yield the tensors in `output`, except key-value caches, up to `depth` objects deep."""
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, list | tuple):
        for item in output:
            yield from iter_output_tensors(item, depth)
    elif depth and not isinstance(output, nn.Module | type) and not _is_cache(output):
        if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
            output = {f.name: getattr(output, f.name) for f in dataclasses.fields(output)}
        parts = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        for name, item in parts.items():
            if name not in _CACHE_FIELDS:
                yield from iter_output_tensors(item, depth - 1)


def _is_cache(output: Any) -> bool:
    return type(output).__name__.endswith("Cache")


class Interceptor(TorchFunctionMode):
    """Passes each torch call in one run of `model` to `handle_call`, with its call site."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        state = [*model.named_parameters(), *model.named_buffers()]
        self.state_names = {id(tensor): name for name, tensor in state}
        self._state = state  # prevents reuse of the object ids
        self._use_counts: Counter[str] = Counter()
        self._op_counts: Counter[str] = Counter()
        self._anchor = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = normalize_op_name(get_raw_op_name(func))
        if op in _METADATA_OPS:
            return self.handle_metadata_call(op, func, args, kwargs)
        for tensor in flatten_tree((args, kwargs)):
            if anchor := self.state_names.get(id(tensor)):
                self._anchor = anchor
                self._use_counts[anchor] += 1
                self._op_counts.clear()
                break
        self._op_counts[op] += 1
        site = CallSite(self._anchor, self._use_counts[self._anchor], op, self._op_counts[op])
        return self.handle_call(site, func, args, kwargs)

    def handle_metadata_call(self, op: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of `func`, a call named `op` that reads only tensor metadata."""
        return func(*args, **kwargs)

    def handle_call(self, site: CallSite, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of `func(*args, **kwargs)`, which is the call at `site`."""
        return func(*args, **kwargs)
