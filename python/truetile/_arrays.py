"""What truetile needs from an array library. Neither is imported before the caller has."""

from collections.abc import Sequence
from typing import Any

from truetile.errors import InvalidArgument

SEEDS = 2**63 - 1


class Library:
    """NumPy, and the interface of the others. The bindings read the types and the API once."""

    is_torch = False
    exchange_api: object = None
    parameter_type: type | None = None
    storage_type: type | None = None
    empty_makes_scratch = False  # even beside an exchange API, so that a test can see scratch

    def __init__(self, module: Any, array_type: type) -> None:
        self.type = array_type
        self.module = module

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
        return self.module.empty(shape, like.dtype if dtype is None else self.dtype(dtype))

    def scalar(self, like: Any, number: float) -> Any:
        array = self.empty(like, (), "float32")
        array[...] = number
        return array

    def dtype(self, name: str) -> Any:
        """The dtype of this name, or uint8 in place of a narrow one that the library lacks."""
        import ml_dtypes

        if name == "bool":  # which NumPy lacks before 2.0
            return self.module.bool_
        return getattr(self.module, name, None) or getattr(ml_dtypes, name, self.module.uint8)

    def device(self, array: Any) -> Any:
        return "cpu"

    def move(self, array: Any, device: Any) -> Any:
        if str(device) != "cpu":
            raise InvalidArgument(f"device is {device!r}; NumPy arrays accept only 'cpu'")
        return array

    def stays_on_kind(self, array: Any, device: Any) -> bool:
        """Whether `device` is of the same type as that of the array."""
        return True

    def stored(self, name: str, array: Any, dtype: str) -> Any:
        """The array's bits as a contiguous array of `dtype`, copied only if it has to be."""
        return self.module.asarray(array.view(self.dtype(dtype)), order="C")

    def on_cpu(self, values: Any, dtype: str) -> Any:
        return self.module.array(values, self.dtype(dtype))

    def draw_seed(self, like: Any) -> Any:
        """One random int64 beside `like`."""
        return self.module.random.randint(SEEDS, size=1, dtype=self.module.int64)

    def require_memory(self, name: str, array: Any) -> None:
        """For an array of which a view is taken before _core has checked it."""

    def mark_written(self, arrays: list[Any]) -> None:
        """Note that the caller's arrays were changed in place."""

    def must_be_deterministic(self) -> bool:
        return False
