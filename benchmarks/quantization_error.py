"""The error of `quantize` and of ONNX Runtime's static quantizer, for pretrained classifiers.

Both get the same 16 crops of some of scikit-image's photos, and are judged on crops of others. The
error is the logits' relative L2 distance from PyTorch's in float32. ONNX Runtime quantizes either
every operator that it can or only the products, and the better of the two counts.

Usage: python -m benchmarks.quantization_error [NETWORK ...] [--crops=32] [--output=FILE]
"""

import argparse
import functools
import importlib.metadata
import importlib.resources
import json
import pathlib

import jax
import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

from benchmarks.networks import pytorch
from benchmarks.rivals import onnx_engines
from docs.examples import plain_vit, resnet
from jaxkernels import quantize

SAMPLED = "astronaut.png", "coffee.png", "rocket.jpg", "ihc.png"
HELD_OUT = "chelsea.png", "motorcycle_left.png", "camera.png", "retina.jpg"
OPERATORS = {"every operator": None, "products only": ["Conv", "Gemm", "MatMul"]}


def crops(names, count):
    """`(count, 1, 3, 224, 224)` in [0, 1]."""
    random, found = np.random.default_rng(0), []
    for number in range(count):
        path = importlib.resources.files("skimage") / "data" / names[number % len(names)]
        with Image.open(path) as photo:
            side = int(min(photo.size) * random.uniform(0.5, 1))
            left, top = (random.integers(extent - side + 1) for extent in photo.size)
            crop = photo.convert("RGB").crop((left, top, left + side, top + side))
        found.append(np.asarray(crop.resize((224, 224)), np.float32).transpose(2, 0, 1) / 255)
    return np.stack(found)[:, None]


def plain_resnet(weights, x):
    """Any of torchvision's, by the names of its weights."""

    def layer(conv, norm, x, stride=1):
        weight = weights[f"{conv}.weight"]
        x = jax.lax.conv_general_dilated(
            x, weight, (stride, stride), [(weight.shape[-1] // 2,) * 2] * 2
        )
        mean, variance, scale, bias = (
            weights[f"{norm}.{name}"][:, None, None]
            for name in ("running_mean", "running_var", "weight", "bias")
        )
        return (x - mean) * (jax.lax.rsqrt(variance + 1e-5) * scale) + bias

    x = jax.nn.relu(layer("conv1", "bn1", x, 2))
    padding = (0, 0), (0, 0), (1, 1), (1, 1)
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        y, depth = x, 3 if f"{block}.conv3.weight" in weights else 2
        for i in range(1, depth + 1):
            y = layer(f"{block}.conv{i}", f"{block}.bn{i}", y, stride if i == depth - 1 else 1)
            y = jax.nn.relu(y) if i < depth else y
        if f"{block}.downsample.0.weight" in weights:
            x = layer(f"{block}.downsample.0", f"{block}.downsample.1", x, stride)
        x = jax.nn.relu(x + y)
    return x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def timm_resnet(name):
    weights = load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))
    model = getattr(torchvision.models, name)()
    model.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    return plain_resnet, weights, model, resnet.normalise


class TorchViT(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = {name: torch.tensor(np.asarray(value)) for name, value in weights.items()}

    def forward(self, x):
        functional, weights = torch.nn.functional, self.weights

        def pair(name):
            return weights[f"{name}.weight"], weights[f"{name}.bias"]

        def norm(name, x):
            return functional.layer_norm(x, (768,), *pair(name), plain_vit.EPSILON)

        x = functional.conv2d(x, *pair("embeddings.patch_embeddings.projection"), plain_vit.PATCH)
        x = torch.cat([weights["embeddings.cls_token"], x.flatten(2).transpose(-1, -2)], 1)
        x = x + weights["embeddings.position_embeddings"]
        for layer in (f"encoder.layer.{number}" for number in range(plain_vit.LAYERS)):
            y = norm(f"{layer}.layernorm_before", x)
            query, key, value = (
                functional.linear(y, *pair(f"{layer}.attention.attention.{name}"))
                .reshape(1, -1, plain_vit.HEADS, 64)
                .transpose(1, 2)
                for name in ("query", "key", "value")
            )
            y = ((query @ key.transpose(-1, -2) / 8).softmax(-1) @ value).transpose(1, 2).flatten(2)
            x = x + functional.linear(y, *pair(f"{layer}.attention.output.dense"))
            y = norm(f"{layer}.layernorm_after", x)
            y = functional.gelu(functional.linear(y, *pair(f"{layer}.intermediate.dense")))
            x = x + functional.linear(y, *pair(f"{layer}.output.dense"))
        return functional.linear(norm("layernorm", x[:, 0]), *pair("classifier"))


def vit():
    weights = plain_vit.pretrained()
    return plain_vit.vit, weights, TorchViT(weights), lambda x: 2 * x - 1


NETWORKS = {
    "timm/resnet18.a1_in1k": functools.partial(timm_resnet, "resnet18"),
    "timm/resnet50.a1_in1k": functools.partial(timm_resnet, "resnet50"),
    "google/vit-base-patch16-224": vit,
}


def onnx_runtime(model, samples, photos):
    """Its logits, for each choice of operators."""
    exact = pytorch.to_onnx(model, samples[0])
    for name, operators in OPERATORS.items():
        rounded = onnx_engines.quantized(exact, ({"x": x} for x in samples), operators, fold=False)
        session = onnx_engines.session_of(rounded)
        yield name, [session.run(None, {"x": x})[0] for x in photos]


def measure(network, count):
    function, weights, model, normalise = NETWORKS[network]()
    samples, photos = normalise(crops(SAMPLED, 16)), normalise(crops(HELD_OUT, count))
    with torch.no_grad():
        exact = np.concatenate([model.eval()(torch.tensor(x)).numpy() for x in photos])

    def judged(logits):
        logits = np.concatenate(logits)
        return {
            "error": round(float(np.linalg.norm(logits - exact) / np.linalg.norm(exact)), 4),
            "changed top classes": int(np.sum(logits.argmax(1) != exact.argmax(1))),
        }

    run = quantize(function, weights, samples=samples, tolerance=None)
    ours = judged([*map(run, photos)]) | {"error on the samples": round(run.error, 4)}
    theirs = {name: judged(logits) for name, logits in onnx_runtime(model, samples, photos)}
    return {
        "crops": count,
        "jaxkernels": ours,
        f"onnxruntime {importlib.metadata.version('onnxruntime')}": theirs,
        "ratio": round(ours["error"] / min(own["error"] for own in theirs.values()), 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=[*NETWORKS], help=", ".join(NETWORKS))
    parser.add_argument("--crops", type=int, default=32)
    parser.add_argument(
        "--output", type=pathlib.Path, default="benchmarks/quantization-results.json"
    )
    args = parser.parse_args()
    if unknown := set(args.networks) - set(NETWORKS):
        parser.error(f"unknown network {unknown.pop()}: choose from {', '.join(NETWORKS)}")
    for network in args.networks:
        result = measure(network, args.crops)
        print(network, result, flush=True)
        results = json.loads(args.output.read_text()) if args.output.exists() else {}
        args.output.write_text(json.dumps(results | {network: result}, indent=1) + "\n")


if __name__ == "__main__":
    main()
