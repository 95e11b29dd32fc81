"""The one input and the one output that every model in `triton_models/` has. This runs inside Triton."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton


def number(request: Any) -> int:
    return int(triton.get_input_tensor_by_name(request, "IN").as_numpy().item())


def response(value: int) -> Any:
    return triton.InferenceResponse([triton.Tensor("OUT", np.array([[value]], np.int32))])
