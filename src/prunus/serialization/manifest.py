"""The schema of prunus.json. A saved directory can request only what this schema lists."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from prunus.errors import PrunusError, summarize_error

FORMAT_VERSION = 1

MANIFEST_FILE = "prunus.json"
WEIGHTS_FILE = "model.safetensors"
EXTRA_STATE_FILE = "extra_state.safetensors"
REPORT_JSON_FILE = "report.json"
REPORT_HTML_FILE = "report.html"
# The files that every result has.
CORE_FILES = frozenset({MANIFEST_FILE, WEIGHTS_FILE, REPORT_JSON_FILE, REPORT_HTML_FILE})

E = TypeVar("E")

Size = Annotated[int, Field(ge=0, lt=2**31)]
PositiveSize = Annotated[int, Field(gt=0, lt=2**31)]
Integer = Annotated[int, Field(gt=-(2**31), lt=2**31)]
Shape = Annotated[tuple[Size, ...], Field(max_length=16)]
DottedName = Annotated[str, Field(max_length=1000)]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,99}$")]
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Number = bool | Integer | float | None
Numbers = Number | tuple[Number, ...]


class ManifestEntry(BaseModel):
    """An immutable, strictly validated part of the manifest."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, ser_json_inf_nan="constants"
    )


class Resize(ManifestEntry):
    """`tensor` is pruned from the shape `fresh` to `shape`."""

    edit: Literal["resize"] = "resize"
    tensor: DottedName
    fresh: Shape
    shape: Shape


class SetSize(ManifestEntry):
    """The integer `attribute` changes from `fresh` to `value`."""

    edit: Literal["set_size"] = "set_size"
    attribute: DottedName
    fresh: Integer | tuple[Integer, ...]
    value: Integer | tuple[Integer, ...]


class AddBias(ManifestEntry):
    """`module` gains a bias with `length` elements."""

    edit: Literal["add_bias"] = "add_bias"
    module: DottedName
    length: Size


class DropBlock(ManifestEntry):
    """`module` returns its input or zeros, alone or as the first of `outputs` values."""

    edit: Literal["drop"] = "drop"
    module: DottedName
    gives: Literal["input", "zeros"]
    outputs: Annotated[int, Field(ge=1, le=64)] | None


class FactorLayer(ManifestEntry):
    """The linear layer `module`, with the weight shape `fresh`, becomes two of rank `rank`."""

    edit: Literal["factor"] = "factor"
    module: DottedName
    fresh: Shape
    inputs: Size
    rank: Size
    outputs: Size
    bias: bool


class WrapModule(ManifestEntry):
    """An edit with the tag and the fields of a class in `structure.wrappers`."""

    edit: str
    module: DottedName


class WrapResizeInput(WrapModule):
    """The convolution `module` resizes its input from `original` to `size`."""

    edit: Literal["resize_input"]
    original: tuple[PositiveSize, PositiveSize]
    size: tuple[PositiveSize, PositiveSize]

    @model_validator(mode="after")
    def check_size(self) -> Self:
        if self.size[0] > self.original[0] or self.size[1] > self.original[1]:
            raise ValueError(f"size {self.size} exceeds original {self.original}")
        return self


class WrapMergeTokens(WrapModule):
    """The block `module` merges `count` of `length` tokens, except the first `protected`."""

    edit: Literal["merge_tokens"]
    length: PositiveSize
    count: PositiveSize
    protected: Size

    @model_validator(mode="after")
    def check_count(self) -> Self:
        if self.count != (self.length - self.protected) // 2:
            raise ValueError(f"count {self.count} is not half of the unprotected tokens")
        return self


class WrapWithoutSizes(WrapModule):
    """`module` computes or returns only the first token, or is exported without a mask."""

    edit: Literal["first_token_layer", "first_token_block", "omit_export_mask"]


class StoreSparse(ManifestEntry):
    """`tensor` is stored as a bit mask and its nonzero values."""

    edit: Literal["sparse"] = "sparse"
    tensor: DottedName
    shape: Shape


class StoreInt8(ManifestEntry):
    """The weight of `module` is stored in int8."""

    edit: Literal["int8"] = "int8"
    module: DottedName


class StorePacked(ManifestEntry):
    """The weight of `module` is stored in `bits` bits, and is read as `dtype`.

    If it is `unpacked`, its integers are an int8 matrix instead of int32 words.
    """

    edit: Literal["packed"] = "packed"
    module: DottedName
    bits: Literal[4, 8]
    group_size: Literal[32, 64, 128] | None
    dtype: Literal["float16", "bfloat16", "float32", "float64"]
    unpacked: bool

    @model_validator(mode="after")
    def check_format(self) -> Self:
        if (self.bits == 8 and self.group_size) or (self.bits == 4 and self.unpacked):
            raise ValueError(f"bits={self.bits} does not allow this group_size or unpacked")
        return self


class StoreCheckpoint(ManifestEntry):
    """The weights file is a transformers checkpoint, which `from_pretrained` loads."""

    edit: Literal["checkpoint"] = "checkpoint"


# A new kind of edit is added to this union with a new tag, so existing manifests stay valid.
Edit = Annotated[
    Resize
    | SetSize
    | AddBias
    | DropBlock
    | FactorLayer
    | WrapResizeInput
    | WrapMergeTokens
    | WrapWithoutSizes
    | StoreSparse
    | StoreInt8
    | StorePacked
    | StoreCheckpoint,
    Field(discriminator="edit"),
]


class LayerDefinition(ManifestEntry):
    """A standard layer from `layers.py` and its constructor arguments."""

    kind: Identifier
    arguments: dict[Identifier, Numbers | Identifier] = {}
    children: dict[DottedName, "LayerDefinition"] = {}


class ConstructorOptions(ManifestEntry):
    """The arguments that may be passed to a library's model constructor."""

    num_classes: Size | None = None
    in_chans: Size | None = None
    global_pool: Annotated[str, Field(pattern=r"^[a-z_]{0,20}$")] | None = None
    img_size: tuple[Size, Size] | None = None
    dynamic_img_size: bool | None = None
    drop_path_rate: float | None = None
    features_only: bool | None = None
    out_indices: tuple[Integer, ...] | None = None
    image_size: Size | None = None
    aux_loss: bool | None = None
    aux_logits: bool | None = None
    add_pooling_layer: bool | None = None
    attn_implementation: Literal["eager", "sdpa"] | None = None


class Origin(ManifestEntry):
    """The unpruned model: a library architecture and the user's modifications to it."""

    library: Literal["timm", "torchvision", "transformers"]
    architecture: Identifier
    options: ConstructorOptions = ConstructorOptions()
    arguments: dict[Identifier, Numbers] = {}  # additional timm constructor arguments
    config: dict[str, JsonValue] = {}
    generation: dict[str, JsonValue] | None = None
    layers: dict[DottedName, LayerDefinition] = {}
    settings: dict[DottedName, Numbers] = {}


class Export(ManifestEntry):
    """The `files` that were exported for `runtime`."""

    runtime: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]{0,49}$")]
    files: tuple[FileName, ...]
    int8_layers: tuple[DottedName, ...] = ()


class StateValue(ManifestEntry):
    """A node of extra state: a container of `items`, or a scalar or tensor name in `value`."""

    kind: Identifier
    value: bool | int | float | str | None = None
    items: tuple["StateValue", ...] = ()


class Manifest(ManifestEntry):
    """The contents of prunus.json."""

    format: Literal[1]
    class_name: DottedName
    name: DottedName | None = None
    origin: Origin | None = None
    edits: tuple[Edit, ...] = ()
    ties: dict[DottedName, DottedName] = {}
    channels_last: tuple[DottedName, ...] = ()
    weights_sha256: Sha256
    processor_files: Annotated[tuple[FileName, ...], Field(max_length=32)] = ()
    export: Export | None = None
    extra_state: dict[DottedName, StateValue] = {}
    # Of each file other than `CORE_FILES`, so that overwriting can detect a user's modification.
    file_sha256: dict[FileName, Sha256] = {}

    def select_edits(self, kind: type[E]) -> list[E]:
        """Return the edits that are instances of `kind`."""
        return [edit for edit in self.edits if isinstance(edit, kind)]

    def serialize_json(self) -> str:
        """Return the text of prunus.json, without the optional sections that are empty."""
        empty = {name for name in ("extra_state", "file_sha256") if not getattr(self, name)}
        return self.model_dump_json(indent=1, exclude=empty)


def parse_manifest(content: bytes) -> Manifest:
    """Return the manifest in the JSON `content`, or raise a PrunusError that locates the error."""
    try:
        return Manifest.model_validate_json(content)
    except ValidationError as error:
        raise PrunusError(f"{MANIFEST_FILE} {_format_validation_error(content, error)}") from None


def _format_validation_error(content: bytes, error: ValidationError) -> str:
    try:
        data: Any = json.loads(content)
    except (ValueError, RecursionError) as cause:
        return f"is damaged: it is not JSON ({summarize_error(cause)})."
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        return (
            f"has format {version}, and this prunus reads format {FORMAT_VERSION}. Upgrade prunus."
        )
    first_error = error.errors()[0]
    if first_error["type"] == "union_tag_invalid":
        tag = first_error["ctx"]["tag"][:50]
        return f"has an unknown edit, {tag!r}. It is damaged, or from a newer prunus."
    location = ".".join(map(str, first_error["loc"]))[:200]
    return f"is damaged at {location!r}: {first_error['msg']}."
