"""What a sample of a fit's data shows that its curves cannot, for `History.diagnose`."""

import torch
from torch import Tensor

from fitkit._utils import private
from fitkit._utils.layers import end_layer
from fitkit.data.batch import Batch, map_tensors
from fitkit.data.fit_data import FitData
from fitkit.diagnosis import DataFacts
from fitkit.objectives.constant import constant_loss
from fitkit.objectives.objective import Objective

SAMPLE_BYTES = 1 << 18
LARGE = 20.0  # as a root mean square, where standardized numbers have 1


@torch.no_grad()
def facts_of(data: FitData, objective: Objective) -> DataFacts:
    facts: DataFacts = {}
    schema, head = data.schema, objective.heads.sole
    sample = data.train.sample(SAMPLE_BYTES) or Batch(None)
    scales_itself = isinstance(end_layer(schema.module, 0), private.BatchNorm) or schema.keeps_integers
    if isinstance(x := sample.x, Tensor) and x.is_floating_point() and not scales_itself:
        size, place = _sizes(x).max(dim=0)
        if size > LARGE:
            names = schema.feature_names.get("x")
            column = f"column {repr(names[place]) if names else int(place)} of x" if x.ndim == 2 else "x"
            facts["unscaled"] = f"{column} has values of about {float(size):,.0f}"
    if not (head and objective.is_torch and isinstance(sample.y, Tensor)):
        return facts
    if head.loss.works_in_any_units and not head.has_ignored and (size := _sizes(sample.y).max()) > LARGE:
        facts.setdefault("unscaled", f"the targets have values of about {float(size):,.0f}")
    if val := data.val and data.val.sample(SAMPLE_BYTES, with_inputs=False):
        loss = constant_loss(head, map_tensors(lambda part: part.to(schema.device), val))
        facts |= {} if loss is None else {"constant_loss": loss, "is_regression": head.spec.kind == "values"}
    return facts


def _sizes(values: Tensor) -> Tensor:
    columns = values.reshape(-1, values.shape[1] if values.ndim == 2 else 1).float()
    return columns.nan_to_num(0, 0, 0).square().mean(dim=0).sqrt()
