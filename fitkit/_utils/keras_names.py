"""Names that Keras has and fitkit does not."""

# Keras's hooks that are never called here, and the hook that takes the place of each.
KERAS_HOOKS = {
    **{f"on_batch_{end}": f"on_train_batch_{end}" for end in ("begin", "end")},
    **{f"on_test{part}_{end}": f"on_validation_{end}" for part in ("", "_batch") for end in ("begin", "end")},
    **{f"on_predict{part}_{end}": "" for part in ("", "_batch") for end in ("begin", "end")},
}
