"""The preconditions of a job with `uniform=True`."""

from dataclasses import replace

from prunus.errors import PrunusError, summarize_error
from prunus.methods.auto import Auto
from prunus.methods.interface import Method
from prunus.methods.magnitude import Magnitude
from prunus.pipeline.inputs import PreparedInputs
from prunus.quantization.checkpoint import supports_int4_checkpoint
from prunus.serialization.config_fields import ConfigFields
from prunus.structure.edits import Edits, get_edits, is_uniform, set_uniform
from prunus.structure.validation import are_outputs_close, try_compute_outputs

_ALTERNATIVE = "omit uniform, and load the result with prunus.load."


def prepare_uniform_inputs(inputs: PreparedInputs, method: Method) -> PreparedInputs:
    """Return `inputs`, under `uniform=True` with the model that `from_pretrained` would build.

    Raises a PrunusError if `method`, the precision or the model cannot give a standard checkpoint.
    """
    config, model = inputs.config, inputs.model
    if not config.uniform:
        if is_uniform(model):  # an earlier job's result
            set_uniform(model, False)
        return inputs
    if not isinstance(method, Auto | Magnitude):
        raise PrunusError(
            f"{type(method).__name__} does not support uniform=True, because it prunes each layer "
            f'separately. Use method="auto" or "magnitude", or {_ALTERNATIVE}'
        )
    if config.precision == "int8" and config.runtime == "torch":
        raise PrunusError(
            'transformers has no format for precision="int8" in runtime="torch". With '
            f'uniform=True, use precision="int4" or another runtime, or {_ALTERNATIVE}'
        )
    try:
        if not type(model).__module__.startswith("transformers.models."):
            raise PrunusError("it is not one of transformers' model classes")
        if get_edits(model) != Edits():
            raise PrunusError("an earlier job without uniform changed its layers")
        rebuilt = ConfigFields(model).rebuild_model(model, {})
        outputs = (try_compute_outputs(each, inputs.splits.example) for each in (rebuilt, model))
        if not are_outputs_close(*outputs):
            raise PrunusError("the model that its config builds gives other outputs")
    except Exception as error:
        reason = error if isinstance(error, PrunusError) else summarize_error(error)
        raise PrunusError(
            f"uniform=True needs a model that a transformers config describes, and this "
            f"{type(model).__name__} is none: {reason}. Pass the unmodified transformers model, or "
            f"{_ALTERNATIVE}"
        ) from error
    may_use_int4 = config.precision == "int4" or (config.precision == "auto" and config.goals.size)
    if may_use_int4 and not supports_int4_checkpoint(rebuilt):
        raise PrunusError(
            f"transformers cannot load a {type(model).__name__} with int4 weights. With "
            f'uniform=True, use precision="original", or {_ALTERNATIVE}'
        )
    set_uniform(rebuilt, True)
    return replace(inputs, model=rebuilt)
