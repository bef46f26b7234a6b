"""The conventions of Hugging Face's models, recognised without importing transformers."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fitkit.objectives.outputs import IGNORED

_LANGUAGE_MODELS = (
    "ForCausalLM",
    "LMHeadModel",
    "WithLMHead",
    "ForConditionalGeneration",
    "Decoder",
    "DoubleHeadsModel",
)


def pretrained_model_in(module: nn.Module) -> Any:
    """The outermost transformers model in a module, which peft or the user may have wrapped. `None` if it has none."""
    return next((layer for layer in module.modules() if hasattr(layer, "base_model_prefix") and _classes(layer)), None)


def is_causal(model: Any) -> bool:
    """Whether a model scores position t against label t + 1. Decoders such as BART's take shifted labels instead."""
    if model is None or getattr(model.config, "is_encoder_decoder", False):
        return False
    kind = _classes(model)[0]
    code = inspect.unwrap(kind.forward).__code__
    shifts = "loss_function" in code.co_names or any("shift" in name for name in code.co_varnames)
    return kind.__name__.endswith(_LANGUAGE_MODELS) and shifts


def is_wrapped(output: Any) -> bool:
    return not isinstance(output, Tensor) and hasattr(output, "logits") and hasattr(output, "loss")


def without_wrapping(output: Any) -> Any:
    """Return the logits of a Hugging Face result, and any other output unchanged."""
    return output.logits if is_wrapped(output) else output


def predictions_in(output: Any) -> Any:
    """Return the logits of a Hugging Face result or, if it has none, every field except the loss."""
    if isinstance(output, Mapping) and hasattr(output, "to_tuple") and not is_wrapped(output):
        return {name: part for name, part in output.items() if name != "loss"}
    return without_wrapping(output)


def has_their_forward(module: nn.Module) -> bool:
    """Whether the module's `forward` is that of transformers or peft, and so takes `labels` as they do."""
    return type(module).forward.__module__.startswith(("transformers", "peft"))


def with_own_padding(model: Any, labels: Any, ignore_index: int | None) -> Any:
    """Replace ignored labels with the value that the model's own loss ignores."""
    own = void_label(model) or IGNORED
    if ignore_index in (None, IGNORED, own) or not isinstance(labels, Tensor):
        return labels
    return labels.masked_fill(labels == ignore_index, own)


def are_the_tokens(x: Any, labels: Any, ahead: int) -> bool:
    """Whether the labels that are not ignored are the input's own tokens, or with `ahead=1` the next ones."""
    tokens = x.get("input_ids") if isinstance(x, Mapping) else x[0] if isinstance(x, tuple) else x
    if not (isinstance(tokens, Tensor) and isinstance(labels, Tensor) and tokens.shape == labels.shape):
        return False
    tokens, labels = tokens[..., ahead:], labels[..., : labels.shape[-1] - ahead]
    return bool((labels >= 0).any() and ((labels == tokens) | (labels < 0)).all())


def predicts_tokens(model: Any, returned: Any, has_own_loss: bool) -> bool:
    """Whether a module returned a language model's own result: its loss, or logits over its vocabulary."""
    if not is_wrapped(returned):
        return has_own_loss and isinstance(returned, tuple)
    return has_own_loss or returned.logits.shape[-1] == model.config.get_text_config().vocab_size


def void_label(model: Any) -> int | None:
    """The label that a segmentation model's own loss ignores."""
    is_segmenter = model is not None and _classes(model)[0].__name__.endswith("ForSemanticSegmentation")
    return getattr(model.config, "semantic_loss_ignore_index", None) if is_segmenter else None


def _classes(model: nn.Module) -> list[Any]:
    kinds = (kind for kind in type(model).__mro__ if issubclass(kind, nn.Module))
    return [kind for kind in kinds if kind.__module__.startswith("transformers")]
