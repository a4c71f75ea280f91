"""Makes the core's errors readable to the caller of a front end, who knows other names."""

import contextlib
import re
from collections.abc import Iterator

# A front end has no `data_format` to change.
_FORMAT_HINT = re.compile(r" \(data_format='channels_first'\).*")


@contextlib.contextmanager
def known_as(**names: str) -> Iterator[None]:
    """Adds to an error what the front end calls each of the core's arguments that it mentions."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error).__module__.partition(".")[0] in ("builtins", "jaxkernels"):
            message = _FORMAT_HINT.sub("", str(error))
            found = [
                f"{core} is {own}"
                for core, own in names.items()
                if _mentions(message, core) and not _mentions(message, own)
            ]
            error.args = (f"{message} (here {', '.join(found)})" if found else message,)
        raise


def _mentions(message: str, name: str) -> bool:
    return re.search(rf"(?<!batch )\b{name}\b", message) is not None
