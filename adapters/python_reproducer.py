"""The parts that all reproducers in Python have: inputs, and the check of a wrong value."""

import math
from collections.abc import Callable, Iterable

from protocol import Json

MAX_LITERAL_VALUE_COUNT = 256

READ_INPUT_SOURCE = """\
def read_input(offset, size):
    with open(__file__.removesuffix("reproduce.py") + "inputs.bin", "rb") as file:
        file.seek(offset)
        return bytearray(file.read(size))
"""


def format_leaf(
    node: Json, get_values: Callable[[], list[float]], literal_call: str, buffer_call: str
) -> str:
    """Returns an expression for the leaf `node`.

    It is `literal_call` with a list of values for `{}`. If there are many, or if a NaN would lose
    its payload, it is `buffer_call` with the leaf's bytes from the finding's input file.
    """
    shape = tuple(node["shape"])
    if math.prod(shape) <= MAX_LITERAL_VALUE_COUNT:
        values = get_values()
        if not any(map(math.isnan, values)):
            literal = repr(values).replace("inf", "float('inf')")
            return f"{literal_call.format(literal)}.reshape({shape})"
    data = f"read_input({node['offset']}, {node['size']})"
    return f"{buffer_call.format(data)}.reshape({shape})"


def format_check(request: Json) -> list[str]:
    """Returns statements that check the wrong element, given `outputs` by node name."""
    if not (check := request.get("check")):
        return []
    condition = "actual != actual if lowest != lowest else lowest <= actual <= highest"
    if check.get("signed_zero"):
        condition = "str(actual) == str(lowest)  # -0.0 differs from 0.0."
    return [
        f"actual = float(outputs['v{check['node']}'].flatten()[{check['element']}])",
        f"lowest, highest = float({check['lowest']!r}), float({check['highest']!r})",
        f"is_correct = {condition}",
        'assert is_correct, f"the element is {actual}, expected {lowest} to {highest}"',
    ]


def make_export(source: str, statements: Iterable[str], request: Json, prefix: str = "") -> Json:
    """Returns the response to an export. `prefix` has environment variables for the command."""
    body = "".join(f"{line}\n" for line in [*statements, *format_check(request)])
    parts = [source, *([READ_INPUT_SOURCE] if "read_input(" in body else []), body]
    return {
        "extension": "py",
        "text": "\n\n".join(parts),
        "command": prefix + "python3 reproduce.py",
    }
