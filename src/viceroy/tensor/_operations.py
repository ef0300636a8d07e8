"""The functions behind the methods of `Tensor` and `Stream`.

They make tensors, so their modules import those classes, and the classes cannot import them in turn. The
package fills in this table when it is imported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from ._borrows import Borrow
    from ._collectives import Slicing
    from ._tensor import Tensor

dispatch: Callable[[Any, Any, Any], Any]
reduce_one: Callable[..., Tensor]
send: Callable[..., Tensor]
slice_mesh: Callable[..., Slicing[Tensor]]
reshard: Callable[..., Tensor]
common_value: Callable[[Tensor], torch.Tensor]
send_with_call: Callable[..., tuple[Any, ...]]
borrow: Callable[..., tuple[Tensor, Borrow]]
