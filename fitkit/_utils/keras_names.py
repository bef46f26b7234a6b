"""Names that Keras has and fitkit does not."""

# Keras's hooks that are never called here, and the hook that takes the place of each.
KERAS_HOOKS = {
    **{f"on_batch_{end}": f"on_train_batch_{end}" for end in ("begin", "end")},
    **{f"on_test{part}_{end}": f"on_validation_{end}" for part in ("", "_batch") for end in ("begin", "end")},
    **{f"on_predict{part}_{end}": "" for part in ("", "_batch") for end in ("begin", "end")},
}


def check_hook_names(callback: object, base: type) -> None:
    for theirs, ours in KERAS_HOOKS.items():
        # A callback that has our hook too may call the other from there.
        if hasattr(callback, theirs) and (not ours or getattr(type(callback), ours) is getattr(base, ours)):
            remedy = f"The nearest hook is {ours}." if ours else "predict runs no callbacks."
            raise TypeError(f"{type(callback).__name__} has Keras's hook {theirs}, which fitkit never calls. {remedy}")
