"""How the calls on one type of array are served."""

from collections.abc import Callable, Sequence
from typing import Any

from truetile import _core
from truetile._arrays import Library
from truetile._config import settings
from truetile.errors import Unsupported

# Takes the name and the keywords of a call that only torch's dispatcher can serve.
Fallback = Callable[[str, dict[str, Any]], Any]


class Backend:
    """As it stands, it serves NumPy, which has neither autocast nor gradients."""

    is_traced = False

    def __init__(self, library: Library, fallback: Fallback | None = None) -> None:
        self.library = library
        self.ops = _core.Operations(library, settings.get, fallback)
        self.autograd: Any = None  # the same methods, for calls that want a gradient
        self.direct = _core.Operations(library, settings.get, None)  # reads arrays, or refuses them

    def may_autocast(self) -> bool:
        return False

    def autocast(self, arrays: Sequence[Any], *models: Any) -> Sequence[Any]:
        """Where autocast is on, give `arrays` the dtype of the first plain float among `models`.

        Those are the arrays that cannot be cast. Without one, the dtype is autocast's own.
        """
        return arrays

    def wants_gradient(self, arrays: Sequence[Any]) -> bool:
        return False

    def refuse_gradient(self, operation: str, arrays: Sequence[Any]) -> None:
        if self.wants_gradient(arrays):
            raise Unsupported(
                f"an argument requires grad, and {operation} has no derivative; "
                "call it under torch.no_grad(), or detach() the argument"
            )
