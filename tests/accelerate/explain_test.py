"""What `explain` says of each layer, and of a function in which nothing can be taken over."""

import pickle

import jax
import jax.numpy as jnp
import native_support
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk

_X, _W = support.random((2, 12, 11, 16)), support.random((3, 3, 16, 16), seed=1, scale=0.1)


def conv(x, weight):
    return lax.conv_general_dilated(x, weight, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def _on_explicit_mesh(count, axis="batch"):
    devices = np.array(jax.devices()[:count])
    mesh = jax.sharding.Mesh(devices, ("batch",), axis_types=(jax.sharding.AxisType.Explicit,))
    return mesh, jax.device_put(_X, jax.NamedSharding(mesh, jax.P(axis)))


class ExplainTest(support.TestCase):
    def test_rows_have_scopes_kernels_and_reasons(self):
        def model(x, weight):
            with jax.named_scope("stem"):
                x = jk.avg_pool(jax.nn.relu(conv(x, weight)), (2, 2), stride=1)
            with jax.named_scope("loop"):
                x = lax.fori_loop(0, 2, lambda _, x: conv(x, weight), x)
            return conv(x[:1, :2, :2, :1], weight[:, :, :1])

        for function in (model, jk.accelerate(model), jk.prepare(model)):
            table = jk.explain(function, jax.ShapeDtypeStruct(_X.shape, _X.dtype), _W)
            self.assertEqual([row.scope[:4] for row in table.rows], ["stem", "stem", "loop", ""])
            self.assertEqual([row.kernel[:3] for row in table.rows], ["nat", "nat", "nat", "XLA"])
            self.assertIn("so small", table.splitlines()[-1])

    def test_it_agrees_with_the_lowered_program(self):
        (row,) = jk.explain(conv, _X, _W).rows
        (kernel,) = native_support.kernels_of(jk.accelerate(conv), _X, _W)
        self.assertEqual(row.kernel.removeprefix("native "), kernel.removeprefix("conv "))

    def test_layers_that_stay_with_xla_have_their_own_names(self):
        def model(x):
            x = jax.nn.dot_product_attention(x, x, x) @ jnp.ones((2, 2))
            x = jnp.einsum("bhij,bhkj->bhik", x, x)
            return [jax.image.resize(x, (1, 6, 2, 2), method) for method in ("linear", "nearest")]

        rows = jk.explain(model, jnp.ones((1, 3, 2, 2))).rows
        names = ["attention", "dense", "matrix product", "resize"]
        self.assertEqual([*dict.fromkeys(row.operation for row in rows)], names)
        self.assertEqual([row.operation for row in rows].count("resize"), 2)
        self.assertTrue(all(row.note for row in rows if row.kernel == "XLA"))

    def test_a_note_on_a_layers_type_is_no_part_of_its_scope(self):
        def model(x, weight):
            with jax.named_scope("first"), jax.named_scope("float: it hurts most (0.2)"):
                x = conv(x, weight)
            with jax.named_scope("second"), jax.named_scope("int8"):
                return conv(x.astype(jnp.int8), weight.astype(jnp.int8))

        first, second = jk.explain(jk.prepare(model), _X, _W).rows
        self.assertEqual((first.scope, first.dtype), ("first", "float32"))
        self.assertEndsWith(first.note, "float: it hurts most (0.2)")
        self.assertEqual((second.scope, second.dtype), ("second", "int8"))

    def test_one_line_says_why_nothing_is_accelerated(self):
        exported = jax.export.export(jax.jit(conv))(_X, _W)
        mapped = jk.prepare(jax.pmap(conv, in_axes=(0, None)))
        self.assertEmpty(native_support.kernels_of(mapped, _X[:, None], _W))
        for reason, table in {
            "no convolution": jk.explain(jnp.sin, _X),
            "so small": jk.explain(conv, _X[:1, :2, :2, :1], _W[:, :, :1, :1]),
            "exported": jk.explain(exported.call, _X, _W),
            "pmap": jk.explain(mapped, _X[:, None], _W),
            "explicit axes": jk.explain(conv, _on_explicit_mesh(2)[1], _W),
        }.items():
            self.assertRegex(table.splitlines()[-1], f"^No layer is taken over: .*{reason}")
            self.assertLessEqual(max(map(len, table.splitlines())), 100)

    def test_accelerate_inside_pmap_is_the_way_out(self):
        mapped = jax.pmap(jk.accelerate(conv), in_axes=(0, None))
        self.assertNotEmpty(native_support.kernels_of(mapped, _X[:, None], _W))
        self.assertStartsWith(jk.explain(mapped, _X[:, None], _W).rows[0].kernel, "native")

    @parameterized.parameters([(None,), ("batch",)])
    def test_a_mesh_of_one_device_is_no_reason(self, axis):
        def model(x, weight):
            x = jax.nn.relu(conv(x, weight)) + x
            x = lax.fori_loop(0, 2, lambda _, x: conv(x, weight), x)
            x = x.transpose(0, 3, 1, 2).reshape(2, 16, -1)
            return jax.nn.softmax(x @ x.mT / 100) @ x

        def gradient(x, weight):
            return jax.grad(lambda x: (model(x, weight) ** 2).sum())(x)

        mesh, x = _on_explicit_mesh(1, axis)
        for function in (model, gradient):
            expected = jax.jit(function)(_X, _W)
            with jax.set_mesh(mesh):
                self.assertStartsWith(jk.explain(function, x, _W).rows[0].kernel, "native")
                result = jax.jit(jk.accelerate(function))(x, _W)
                self.assertEqual(jax.typeof(result).sharding.spec[0], axis)
            support.assert_close(result, expected)

    def test_a_long_model_fits_a_terminal_and_a_notebook(self):
        def model(x, weight):
            for i in range(200):
                with jax.named_scope(f"<net>/{'a_long_module_name/' * 6}layer{i}"):
                    x = jnp.tanh(conv(x, weight))
            return x

        table = jk.explain(model, _X, _W)
        self.assertLessEqual(max(map(len, table.splitlines())), 100)
        self.assertIn("layer199 ", table)
        self.assertEqual(table._repr_html_().count("&lt;net&gt;"), 200)
        self.assertEqual(pickle.loads(pickle.dumps(table)).rows, table.rows)


if __name__ == "__main__":
    absltest.main()
