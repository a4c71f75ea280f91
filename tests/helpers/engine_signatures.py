"""Reads a module's public surface, so that tests can pin it."""

import inspect


def of(module):
    """Each public function's signature without annotations. It must be listed in `__all__`."""
    signatures = {}
    for name, value in vars(module).items():
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__:
            parameters = inspect.signature(value).parameters.values()
            plain = [p.replace(annotation=p.empty) for p in parameters]
            signatures[name] = str(inspect.Signature(plain))
    assert sorted(signatures) == sorted(module.__all__), module.__all__
    return signatures
