"""The parts of the suite that `./run test --check NAME` runs.

Each maps the start of a test's name to how many of each such test's cases run.
"""

import collections

ALL = None
# The default: every operator, on every implementation.
QUICK = {
    # XLA, against stored results of PyTorch and torchvision, and against the reference.
    "ops/golden_test.py::GoldenTest::test_kernel": ALL,
    "contracts/transformations_test.py::TransformationsTest::test_vmap_of_each_argument": ALL,
    "ops/nms_test.py::TorchvisionTest": 2,
    # The native kernels.
    "contracts/property_test.py::NativeTest": ALL,
    "backends/native_cache_test.py::DispatchTest": ALL,
    "backends/native_conv_test.py::GuardTest": ALL,
    # Whole functions. How they read a jaxpr depends on the version of JAX.
    "accelerate/drawn_programs_test.py": 4,
    "accelerate/fusion_test.py": 1,
    "accelerate/prepare_test.py": 1,
    "accelerate/semantics_test.py": 2,
    "accelerate/versions_test.py": ALL,
    "accelerate/explain_test.py": 1,
    "accelerate/integers_test.py": 2,
    "accelerate/last_bits_test.py": 1,
    "accelerate/precision_test.py": 1,
    "accelerate/prepare_test.py::PrepareTest::test_weights_stay_packed_inside_another_jit": ALL,
    "accelerate/profile_test.py": 1,
    "accelerate/quantize_test.py": 1,
    "accelerate/resize_test.py": 1,
    "accelerate/snapshot_test.py": 1,
    "accelerate/transformers_test.py": 1,
    "ops/conv_activation_test.py::ActivationTest::test_is_fused": 3,
    # The Pallas kernels, in their interpreters and on a GPU or TPU if there is one.
    "backends/gpu_access_test.py": 1,
    **{
        f"backends/{file}_test.py::{kind}{test}": 1
        for kind in ("Interpreted", "Real")
        for file, test in (
            ("pallas_gpu", "DeformConvTest::test_values_and_gradients"),
            ("pallas_gpu", "PoolTest::test_max_values_and_gradients"),
            ("pallas_gpu", "PoolTest::test_average_values_and_gradients"),
            ("gpu_sampler", "SamplerTest::test_pytorch"),
            ("gpu_sampler", "SamplerTest::test_deformable_attention"),
            ("gpu_sampler", "SamplerTest::test_a_pyramid_against_torchvision"),
        )
    },
    "backends/pallas_tpu_test.py::CheckedDeformConvTest::test_an_image_of_one_pixel": 1,
    "backends/pallas_tpu_test.py::RealDeformConvTest::test_values_and_gradients": 1,
    # The front ends.
    "compat/porting_test.py": ALL,
    # What differs between versions of JAX, since CI gives the later ones only this check.
    "backends/gpu_product_test.py::MosaicInterpreterTest": ALL,
    "backends/gpu_sampler_test.py::LoweringTest": ALL,
    "backends/pallas_gpu_test.py::LoweringTest": ALL,
    "backends/pallas_gpu_test.py::RefusalTest": ALL,
    "backends/mosaic_test.py::LowerTest": ALL,
    **{
        f"contracts/{test}_conv2d_native": ALL
        for test in (
            "sharding_test.py::ShardedBatchTest::test_automatic_axes",
            "sharding_test.py::ShardedBatchTest::test_explicit_axes",
            "sharding_test.py::ShardedBatchTest::test_shard_map",
            "transformations_test.py::TransformationsTest::test_export_with_a_symbolic_batch",
            "transformations_test.py::TransformationsTest::test_remat_inside_scan",
        )
    },
}
# All that depends on the operating system or the processor.
PLATFORM = {
    "accelerate/": 2,
    "backends/native_cache_test.py": ALL,
    "backends/native_conv_test.py": 3,
    "backends/native_photos_test.py": 1,
    "backends/native_process_test.py": ALL,
    "backends/native_system_test.py": ALL,
    "backends/native_test.py": ALL,
    "backends/winograd_test.py": 1,
    "contracts/property_test.py::NativeTest": ALL,
    "ops/conv_activation_test.py": 2,
}
# The least of it that shows each mechanism at work, for an emulator.
SMOKE = {
    "accelerate/drawn_programs_test.py": 1,
    "backends/native_cache_test.py::CacheTest::test_a_damaged_entry": ALL,
    "backends/native_process_test.py::ExitTest::test_with_kernels_in_flight": 1,
    "backends/native_system_test.py::MachOTest": ALL,
    "backends/native_system_test.py::WaitingTest": ALL,
    "backends/native_test.py::ThisProcessorTest": ALL,
    "backends/native_test.py::WritingTest::test_a_large_stack_frame": ALL,
}
CHECKS = {"quick": QUICK, "platform": PLATFORM, "smoke": SMOKE}
LEFT_OUT = (
    "This was the quick check. For time, it left out most options, types, transformations and "
    "shardings, the examples and the docs: --all runs them."
)


def select(items, cases):
    """Those of pytest's `items` that `cases` names."""
    chosen, seen = [], collections.Counter()
    for item in items:
        test = item.nodeid.rstrip("0123456789")
        seen[test] += 1
        limits = (most for start, most in cases.items() if item.nodeid.startswith(f"tests/{start}"))
        chosen += [item] * any(most is ALL or seen[test] <= most for most in limits)
    return chosen
