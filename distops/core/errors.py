"""The errors that distops raises."""


class DistopsError(Exception):
    """Something that the user can mend. The message gives the cause and the remedy."""


def positive(name: str, value: object) -> int:
    """An argument that has to be a whole number from 1."""
    index = getattr(value, "__index__", None)
    if index is None or isinstance(value, bool) or index() < 1:
        raise DistopsError(f"{name}={value!r} will not do: give a whole number from 1.")
    return int(index())
