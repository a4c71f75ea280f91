"""Pins the public interface, and the direction in which the package's modules import each other."""

import ast
import functools
import inspect
import pathlib
import subprocess
import sys

from absl.testing import absltest, parameterized

import jaxkernels as jk

_FORMAT = "data_format='channels_last'"
_CONV = (
    "stride=1, padding=0, dilation=1, groups=1, activation=None, negative_slope=0.01, "
    f"precision=None, {_FORMAT}"
)
_POOL = "x, window, *, stride, padding=0, dilation=1, ceil_mode=False"
_TRANSPOSED = (
    "x, weight, bias=None, *, stride=1, padding=0, output_padding=0, dilation=1, groups=1, "
    f"precision=None, {_FORMAT}"
)
_OPERATORS = {
    "conv2d": f"x, weight, bias=None, *, {_CONV}",
    "conv3d": f"x, weight, bias=None, *, {_CONV}",
    "deform_conv2d": f"x, offset, weight, bias=None, *, mask=None, {_CONV}, implementation=None",
    "deform_conv3d": f"x, offset, weight, bias=None, *, mask=None, {_CONV}",
    "conv_transpose2d": _TRANSPOSED,
    "conv_transpose3d": _TRANSPOSED,
    "max_pool_with_indices": f"{_POOL}, {_FORMAT}",
    "max_unpool": f"x, indices, size, *, {_FORMAT}",
    "max_pool": f"{_POOL}, {_FORMAT}, implementation=None",
    "avg_pool": f"{_POOL}, divisor='padded', {_FORMAT}, implementation=None",
    "adaptive_max_pool": f"x, size, *, {_FORMAT}",
    "adaptive_avg_pool": f"x, size, *, {_FORMAT}",
    "global_max_pool": f"x, *, keepdims=True, {_FORMAT}",
    "global_avg_pool": f"x, *, keepdims=True, {_FORMAT}",
    "interpolate": (
        "x, size=None, *, method, scale=None, coordinates='half_pixel', rounding='half_up', "
        f"antialias=False, cubic_coefficient=-0.75, {_FORMAT}"
    ),
    "grid_sample": f"x, grid, *, method='linear', boundary='zeros', align_corners=False, {_FORMAT}",
    "affine_grid": "theta, size, *, align_corners=False",
    "roi_align": (
        "x, boxes, batch_indices, size, *, spatial_scale=1.0, sampling_ratio=None, aligned=True, "
        f"reduction='avg', {_FORMAT}"
    ),
    "deformable_attention": "value, spatial_shapes, locations, weights",
    "relu": "x",
    "relu6": "x, *, threshold=6.0",
    "leaky_relu": "x, *, negative_slope=0.01",
    "sigmoid": "x",
    "tanh": "x",
    "swish": "x, *, beta=1.0",
    "exp": "x",
}

_PACKAGE = pathlib.Path(jk.__file__).parent
_SOURCES = {
    ".".join(path.relative_to(_PACKAGE).with_suffix("").parts): path
    for path in sorted(_PACKAGE.rglob("*.py"))
}
# Shared modules that only read arguments, and so may serve a spec or a reference.
_PARSING = {"_src.arguments", "_src.windows", "_src.conv_spec"}


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]


def _imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _imported_modules(path):
    """The package's own modules that `path` imports, as keys of `_SOURCES`."""
    for name in _imported_names(path):
        package, *parts = name.split(".")
        if package == "jaxkernels":
            prefixes = [parts[:length] for length in range(len(parts), -1, -1)]
            candidates = (".".join(p + end) for p in prefixes for end in ([], ["__init__"]))
            yield next(candidate for candidate in candidates if candidate in _SOURCES)


@functools.cache
def _exported_modules():
    return set(_imported_modules(_SOURCES["__init__"]))


def _family_and_role(module):
    """Of `_src.conv.transposed_spec`, `["conv"]` and `"spec"`. Shared modules have no family."""
    _, *family, name = module.split(".")
    if module in _exported_modules():
        return family, "api"
    return family, "reference" if name.startswith("numpy_") else name.split("_")[-1]


def _may_import(importer, imported):
    """Front ends -> api -> backends -> spec -> arguments, and families share only shared code."""
    if not importer.startswith("_src."):
        return importer.startswith("bench.") or not imported.startswith("bench.")
    if not imported.startswith("_src."):
        return False
    (family, role), (its_family, its_role) = map(_family_and_role, (importer, imported))
    if its_family and its_family != family:
        return False
    if role == "spec" or importer in _PARSING:
        return (imported in _PARSING or its_role == "spec") and importer != "_src.arguments"
    if role == "reference":
        return imported in _PARSING or its_role in ("spec", "reference")
    return its_role != "reference" and (its_role != "api" or role == "api")


class InterfaceTest(parameterized.TestCase):
    def test_exports(self):
        self.assertCountEqual(jk.__all__, [*_OPERATORS, "compat", "layout", "reference"])
        self.assertCountEqual(jk.reference.__all__, _OPERATORS)

    @parameterized.parameters(*_OPERATORS.items())
    def test_signature(self, name, signature):
        function = getattr(jk, name)
        self.assertEqual(_signature(function), signature)
        self.assertNotEmpty(function.__doc__)

    @parameterized.parameters(*_OPERATORS.items())
    def test_reference_signature(self, name, signature):
        expected = signature.replace(", precision=None", "").replace(", implementation=None", "")
        self.assertEqual(_signature(getattr(jk.reference, name)), expected)


class ImportsTest(absltest.TestCase):
    def test_imports_run_one_way(self):
        imports = [(name, m) for name, path in _SOURCES.items() for m in _imported_modules(path)]
        self.assertIn(("_src.pool.api", "_src.pool.spec"), imports)
        self.assertEmpty([pair for pair in imports if not _may_import(*pair)])

    def test_only_declared_dependencies_and_only_their_public_modules(self):
        for module, path in _SOURCES.items():
            allowed = {"jax", "numpy", *(["absl"] if module.startswith("bench.") else [])}
            for name in _imported_names(path):
                package = name.split(".")[0]
                if package != "jaxkernels" and package not in sys.stdlib_module_names:
                    self.assertIn(package, allowed, f"{module} imports {name}")
                    self.assertNotIn("._", name, f"{module} imports {name}")

    def test_importing_starts_no_backend_and_loads_no_pallas(self):
        # The number of CPU devices cannot be set once a backend has started.
        script = (
            "import sys, jax, jaxkernels; jax.config.update('jax_num_cpu_devices', 3); "
            "print('jax.experimental.pallas' in sys.modules)"
        )
        self.assertEqual(subprocess.check_output([sys.executable, "-c", script]).strip(), b"False")


if __name__ == "__main__":
    absltest.main()
