"""Pins the public interface, and the direction in which the package's modules import each other."""

import ast
import graphlib
import inspect
import pathlib
import re
import subprocess
import sys

import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jaxkernels as jk

_FORMAT = "data_format='channels_last'"
_CONV = (
    "stride=1, padding=0, dilation=1, groups=1, activation=None, negative_slope=0.01, "
    f"precision=None, {_FORMAT}, implementation=None"
)
_PADDED = _CONV.replace("padding=0", "padding=0, boundary='zeros'")
_POOL = "x, window, *, stride, padding=0, dilation=1, ceil_mode=False"
_TRANSPOSED = (
    "x, weight, bias=None, *, stride=1, padding=0, output_padding=0, dilation=1, groups=1, "
    f"activation=None, negative_slope=0.01, precision=None, {_FORMAT}, implementation=None"
)
_WHOLE_FUNCTIONS = {
    "accelerate": "fun, *, precision=None",
    "prepare": "fun, *weights, precision=None",
    "quantize": "fun, *weights, samples, tolerance=0.05",
    "explain": "fun, *args, **kwargs",
    "profile": "fun, *args, **kwargs",
}
_OPERATORS = {
    "conv1d": f"x, weight, bias=None, *, {_PADDED}",
    "conv2d": f"x, weight, bias=None, *, {_PADDED}",
    "conv3d": f"x, weight, bias=None, *, {_PADDED}",
    "deform_conv2d": f"x, offset, weight, bias=None, *, mask=None, {_CONV}",
    "deform_conv3d": f"x, offset, weight, bias=None, *, mask=None, {_CONV}",
    "conv_transpose1d": _TRANSPOSED,
    "conv_transpose2d": _TRANSPOSED,
    "conv_transpose3d": _TRANSPOSED,
    "max_pool_with_indices": f"{_POOL}, {_FORMAT}, implementation=None",
    "max_unpool": f"x, indices, size, *, {_FORMAT}, implementation=None",
    "max_pool": f"{_POOL}, {_FORMAT}, implementation=None",
    "avg_pool": f"{_POOL}, divisor='padded', {_FORMAT}, implementation=None",
    "adaptive_max_pool": f"x, size, *, {_FORMAT}, implementation=None",
    "adaptive_avg_pool": f"x, size, *, {_FORMAT}, implementation=None",
    "global_max_pool": f"x, *, rank=None, keepdims=True, {_FORMAT}, implementation=None",
    "global_avg_pool": f"x, *, rank=None, keepdims=True, {_FORMAT}, implementation=None",
    "interpolate": (
        "x, size=None, *, method, scale=None, coordinates='half_pixel', rounding='half_up', "
        f"antialias=False, cubic_coefficient=None, {_FORMAT}, implementation=None"
    ),
    "grid_sample": (
        f"x, grid, *, method='linear', boundary='zeros', fill=0, align_corners=False, {_FORMAT}, "
        "implementation=None"
    ),
    "affine_grid": "theta, size, *, align_corners=False, dtype=None",
    "perspective_grid": f"matrix, size, *, align_corners=False, dtype={jnp.float32!r}",
    "roi_align": (
        "x, boxes, batch_indices, size, *, spatial_scale=1.0, sampling_ratio=None, aligned=True, "
        f"reduction='avg', {_FORMAT}, implementation=None"
    ),
    "multiscale_roi_align": (
        "features, boxes, batch_indices, size, *, spatial_scales, levels=None, "
        f"sampling_ratio=None, aligned=True, {_FORMAT}, implementation=None"
    ),
    "box_iou": "a, b, *, kind='iou'",
    "nms": (
        "boxes, scores, *, iou_threshold, max_outputs, score_threshold=None, classes=None, "
        "implementation=None"
    ),
    "paste_masks": "masks, boxes, size, *, implementation=None",
    "deformable_attention": "value, spatial_shapes, locations, weights, *, implementation=None",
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
_PARSING = {"_src.arguments", "_src.batch_axes", "_src.windows"}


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


def _family_and_role(module):
    """Of `_src.ops.pool.gpu.kernels`, `"pool"` and `"gpu"`. Shared modules have no family."""
    if module.startswith("_src.ops.") and module != "_src.ops.__init__":
        family, role = module.split(".")[2:4]
        return family, role
    roles = {"_src.reference_utils": "reference"}
    return None, roles.get(module, "shared")


def _may_import(importer, imported):
    """Front ends -> accelerate -> api -> backends -> spec -> arguments.

    Families share only shared code, except that deformable convolution builds on convolution.
    """
    if not importer.startswith("_src."):
        return importer.startswith("bench.") or not imported.startswith("bench.")
    if not imported.startswith("_src."):
        return False
    (family, role), (its_family, its_role) = map(_family_and_role, (importer, imported))
    if importer.startswith("_src.accelerate."):
        return its_role != "reference"
    if imported.startswith("_src.accelerate."):
        return False
    if its_family and its_family != family and (family, its_family) != ("deform_conv", "conv"):
        return False
    if role == "spec" or importer in _PARSING:
        return (imported in _PARSING or its_role == "spec") and importer != "_src.arguments"
    if role == "reference":
        return imported in _PARSING or its_role in ("spec", "reference")
    return its_role != "reference" and (its_role != "api" or role == "api")


class InterfaceTest(parameterized.TestCase):
    def test_exports(self):
        # Its signature and its reference are lax's, as conv_general_dilated_test.py checks.
        drop_in = "conv_general_dilated"
        modules = "compat", "layout", "reference"
        self.assertCountEqual(jk.__all__, [*_OPERATORS, *_WHOLE_FUNCTIONS, drop_in, *modules])
        self.assertCountEqual(jk.reference.__all__, _OPERATORS)

    @parameterized.parameters(*_OPERATORS.items(), *_WHOLE_FUNCTIONS.items())
    def test_signature(self, name, signature):
        function = getattr(jk, name)
        self.assertEqual(_signature(function), signature)
        self.assertNotEmpty(function.__doc__)

    @parameterized.parameters(*_OPERATORS.items())
    def test_reference_signature(self, name, signature):
        expected = re.sub(r"(, \*)?, implementation=None|, precision=None", "", signature)
        self.assertEqual(_signature(getattr(jk.reference, name)), expected)


class ImportsTest(absltest.TestCase):
    def test_imports_run_one_way(self):
        imports = [(name, m) for name, path in _SOURCES.items() for m in _imported_modules(path)]
        self.assertIn(("_src.ops.pool.api", "_src.ops.pool.spec"), imports)
        self.assertEmpty([pair for pair in imports if not _may_import(*pair)])

    def test_imports_form_no_circle(self):
        graph = {name: set(_imported_modules(path)) - {name} for name, path in _SOURCES.items()}
        self.assertLen(list(graphlib.TopologicalSorter(graph).static_order()), len(_SOURCES))

    def test_nothing_is_imported_by_a_string(self):
        texts = {name: path.read_text(encoding="utf-8") for name, path in _SOURCES.items()}
        self.assertEmpty(
            [n for n, text in texts.items() if re.search("import_module|__import__", text)]
        )

    def test_every_family_has_the_same_files(self):
        roles = set(map(_family_and_role, _SOURCES))
        families = {family for family, _ in roles if family}
        self.assertIn("pool", families)
        wanted = [(f, role) for f in families for role in ("api", "spec", "reference", "xla")]
        self.assertContainsSubset(wanted, roles)

    def test_only_declared_dependencies_and_only_their_public_modules(self):
        for module, path in _SOURCES.items():
            allowed = {"jax", "numpy", *(["absl"] if module.startswith("bench.") else [])}
            allowed |= {"llvmlite"} if module.startswith("_src.native.") else set()
            allowed |= {"tqdm"} if module == "_src.accelerate.quantize.api" else set()
            allowed |= {"jaxlib"} if module == "_src.pallas.gpu.access" else set()
            allowed |= (
                {"keras"} if module.startswith(("keras.", "_src.accelerate.keras")) else set()
            )
            allowed |= {"flax"} if module.startswith(("nnx.", "_src.accelerate.modules")) else set()
            for name in _imported_names(path):
                package = name.split(".")[0]
                if package != "jaxkernels" and package not in sys.stdlib_module_names:
                    self.assertIn(package, allowed, f"{module} imports {name}")
                    self.assertNotIn("._", name, f"{module} imports {name}")

    def test_importing_starts_no_backend_and_loads_no_optional_package(self):
        # The number of CPU devices cannot be set once a backend has started.
        script = (
            "import sys, jax, jaxkernels; jax.config.update('jax_num_cpu_devices', 3); "
            "print(bool({'jax.experimental.pallas', 'llvmlite', 'flax', 'keras'} "
            "& sys.modules.keys()))"
        )
        self.assertEqual(subprocess.check_output([sys.executable, "-c", script]).strip(), b"False")

    def test_front_ends_and_reports_load_on_first_use(self):
        script = (
            "import sys, jaxkernels as jk; print(*sys.modules); "
            "assert set(jk.__all__) <= set(dir(jk)) and not hasattr(jk, 'missing'); "
            "jk.compat.torch.conv2d, jk.reference.conv2d; from jaxkernels import *; profile"
        )
        loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
        self.assertIn("jaxkernels._src.accelerate.api", loaded)
        lazy = re.compile(r"jaxkernels\..*(compat|reference|reports|quantize)")
        self.assertEmpty([*filter(lazy.match, loaded)])


if __name__ == "__main__":
    absltest.main()
