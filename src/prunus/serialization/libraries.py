"""Build timm, torchvision and transformers models from an `Origin`, and infer a model's origin."""

import inspect
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from prunus.errors import PrunusError, import_optional
from prunus.serialization.construction import limit_construction
from prunus.serialization.layers import build_layer
from prunus.serialization.manifest import ConstructorOptions, Origin
from prunus.serialization.paths import strip_paths

# Entries of a transformers config that can name code, kernels or files to fetch.
_UNSAFE_KEY = re.compile(
    r"^_|implementation|auto_map|custom_pipelines|remote_code|quantization_config"
    r"|model_args|backbone_kwargs|use_pretrained|^pretrained(_cfg|$)|_file$|_path$"
    r"|^transformers_weights$"
)
_MODEL_NAME_KEYS = ("backbone", "architecture")
# Configs allocate Python lists of these lengths before any tensor is created.
_LENGTH_KEY = re.compile(r"layers?$|depths?$|blocks$|labels$|classes$|stages$|experts$")
_MAX_LENGTH = 200_000
_TIMM_SOURCE_KEYS = ("url", "file", "state_dict", "hf_hub_filename", "source", "custom_load")


def build_model(origin: Origin, saved_bytes: float = math.inf) -> nn.Module:
    """Return the unpruned model of `origin`, with placeholder weights. Nothing is downloaded.

    Allocations are limited to a multiple of `saved_bytes`.
    """
    factories = {
        "timm": _create_timm_constructor,
        "torchvision": _create_torchvision_constructor,
        "transformers": _create_transformers_constructor,
    }
    construct_model = factories[origin.library](origin)

    def instantiate_model(meta: bool) -> nn.Module:
        with warnings.catch_warnings(action="ignore"), limit_construction(saved_bytes, meta=meta):
            model = construct_model(**origin.options.model_dump(exclude_none=True))
            for path, layer in origin.layers.items():
                model.set_submodule(path, build_layer(layer), strict=True)
        return model

    try:
        model = instantiate_model(meta=True)
    except RuntimeError:
        # Some constructors run a backbone to infer its widths, which requires allocated weights.
        model = instantiate_model(meta=False)
    for path, value in origin.settings.items():
        owner, _, name = path.rpartition(".")
        attributes = vars(model.get_submodule(owner))
        if (
            name.startswith("_")
            or name not in attributes
            or not is_numeric_setting(attributes[name])
        ):
            raise PrunusError(f"{path!r} is not a numeric setting of the model")
        as_list = isinstance(attributes[name], list) and isinstance(value, tuple)
        attributes[name] = list(value) if as_list else value  # type: ignore[arg-type]
    return model.eval()


def is_numeric_setting(value: Any) -> bool:
    """Return whether `value` is a number, a bool or None, or a list or tuple of those."""
    items = value if type(value) in (tuple, list) else [value]
    return all(item is None or type(item) in (bool, int, float) for item in items)


def infer_candidate_origins(model: nn.Module) -> Iterator[Origin]:
    """Yield origins that may build `model`, up to replaced layers and numeric settings."""
    library = type(model).__module__.partition(".")[0]
    if library == "timm":
        yield _infer_timm_origin(model)
    elif library == "transformers":
        yield _infer_transformers_origin(model)
    elif library == "torchvision":
        yield from _infer_torchvision_origins(model)


def _create_timm_constructor(origin: Origin) -> Callable[..., nn.Module]:
    timm = import_optional("timm", "vision")
    if not timm.is_model(origin.architecture):
        raise PrunusError(f"this version of timm has no model {origin.architecture!r}")
    _check_config("", origin.arguments)

    def construct_model(**options: Any) -> nn.Module:
        model = timm.create_model(
            origin.architecture, pretrained=False, **options | origin.arguments
        )
        model.pretrained_cfg = model.default_cfg = {
            key: tuple(value) if isinstance(value, list) and key != "label_names" else value
            for key, value in origin.config.items()
            if key not in _TIMM_SOURCE_KEYS
        }
        return model

    return construct_model


def _infer_timm_origin(model: Any) -> Origin:
    config = {k: v for k, v in model.pretrained_cfg.items() if k not in _TIMM_SOURCE_KEYS}
    config = strip_paths(json.loads(json.dumps(config)))
    default_origin = Origin(library="timm", architecture=config["architecture"], config=config)
    defaults = _read_timm_options(build_model(default_origin))
    options = {k: v for k, v in _read_timm_options(model).items() if v != defaults.get(k)}
    arguments = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in getattr(model, "_model_args", {}).items()
        if is_numeric_setting(value) and name not in ("num_classes", "img_size")
    }
    return default_origin.model_copy(
        update={"options": ConstructorOptions(**options), "arguments": arguments}
    )


def _read_timm_options(model: Any) -> dict[str, Any]:
    pool = getattr(getattr(model, "head", None), "global_pool", None)
    pool = getattr(model, "global_pool", pool)
    pool = getattr(pool, "pool_type", pool)
    first_convolution = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
    features = getattr(getattr(model, "feature_info", None), "out_indices", None)
    drop_rates = [m.drop_prob for m in model.modules() if type(m).__name__ == "DropPath"]
    return {
        "num_classes": getattr(model, "num_classes", None),
        "in_chans": getattr(first_convolution, "in_channels", None),
        "global_pool": pool if isinstance(pool, str) else None,
        "img_size": getattr(getattr(model, "patch_embed", None), "img_size", None),
        "dynamic_img_size": getattr(model, "dynamic_img_size", None),
        "drop_path_rate": max(drop_rates, default=0.0),
        "features_only": True if features else None,
        "out_indices": tuple(features) if features else None,
    }


def _create_torchvision_constructor(origin: Origin) -> Callable[..., nn.Module]:
    builder = import_optional("torchvision.models", "vision").get_model_builder(origin.architecture)
    weights = {"weights", "weights_backbone"} & inspect.signature(builder).parameters.keys()
    return lambda **options: builder(**dict.fromkeys(weights), **options)


def _infer_torchvision_origins(model: Any) -> Iterator[Origin]:
    models = import_optional("torchvision.models", "vision")
    options = ConstructorOptions(
        image_size=getattr(model, "image_size", None),
        aux_logits=getattr(model, "aux_logits", None),
        aux_loss=model.aux_classifier is not None if hasattr(model, "aux_classifier") else None,
    )
    for name in models.list_models():
        if inspect.signature(models.get_model_builder(name)).return_annotation is type(model):
            yield Origin(library="torchvision", architecture=name, options=options)


def _create_transformers_constructor(origin: Origin) -> Callable[..., nn.Module]:
    transformers = import_optional("transformers", "text")
    model_class: Any = getattr(transformers, origin.architecture, None)
    if not (
        isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    ):
        raise PrunusError(f"this version of transformers has no model {origin.architecture!r}")
    config_class = getattr(model_class, "config_class")  # noqa: B009
    for settings in (origin.config, origin.generation or {}):
        _check_config("", settings)

    def construct_model(**options: Any) -> nn.Module:
        with disable_hub_access():
            config = config_class.from_dict(json.loads(json.dumps(origin.config)))
            model = getattr(model_class, "_from_config")(config, **options)  # noqa: B009
        if origin.generation is not None:
            model.generation_config = transformers.GenerationConfig.from_dict(origin.generation)
        return model

    return construct_model


def _infer_transformers_origin(model: Any) -> Origin:
    attention = model.config._attn_implementation
    optional_pooler = "add_pooling_layer" in inspect.signature(type(model)).parameters
    generation = getattr(model, "generation_config", None)
    return Origin(
        library="transformers",
        architecture=type(model).__name__,
        options=ConstructorOptions(
            # "sdpa" is the default, and naming it would force it on backbones that have none.
            attn_implementation=attention if attention == "eager" else None,
            add_pooling_layer=model.pooler is not None if optional_pooler else None,
        ),
        config=_sanitize_config(model.config.to_dict()),
        generation=None if generation is None else _sanitize_config(generation.to_dict()),
    )


def _sanitize_config(config: dict[str, Any]) -> dict[str, Any]:
    def drop_unsafe_keys(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if not _UNSAFE_KEY.search(key)}

    return strip_paths(json.loads(json.dumps(config), object_hook=drop_unsafe_keys))


def _check_config(key: str, value: Any) -> None:
    is_external_model = (
        key in _MODEL_NAME_KEYS and isinstance(value, str) and re.search(r"[:/\\]", value)
    )
    if _UNSAFE_KEY.search(key) or is_external_model:
        raise PrunusError(f"its config sets {key[:100]!r}, which could fetch or run other code")
    if _LENGTH_KEY.search(key) and isinstance(value, int) and value > _MAX_LENGTH:
        raise PrunusError(f"its config sets {key[:100]} = {value:,}, above {_MAX_LENGTH:,}")
    if isinstance(value, dict):
        for child_key, item in value.items():
            _check_config(child_key, item)
    elif isinstance(value, list | tuple):
        for item in value:
            _check_config(key, item)


@contextmanager
def disable_hub_access() -> Iterator[None]:
    """Disable Hub requests, which some constructors make for a backbone or a kernel."""
    constants: Any = import_optional("huggingface_hub.constants", "text")
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
