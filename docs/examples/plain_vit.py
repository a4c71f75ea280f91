"""Classifies a picture with Google's ViT-B/16 in plain JAX, before and after `jk.prepare`.

Usage: python -m docs.examples.plain_vit [PICTURE]
"""

import argparse

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file

import jaxkernels as jk
from docs.examples import plain_resnet, resnet

LAYERS, HEADS, PATCH, EPSILON = 12, 12, 16, 1e-12


def pretrained() -> dict[str, jax.Array]:
    weights = load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors"))
    return {name.removeprefix("vit."): weight for name, weight in weights.items()}


def vit(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """Takes `(N, 3, 224, 224)` in [-1, 1]. Nothing in it is from jaxkernels."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + EPSILON)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    patches = "embeddings.patch_embeddings.projection"
    x = jax.lax.conv(x, weights[f"{patches}.weight"], (PATCH, PATCH), "VALID")
    x = x.reshape(*x.shape[:2], -1).transpose(0, 2, 1) + weights[f"{patches}.bias"]
    x = jnp.concatenate([weights["embeddings.cls_token"].repeat(len(x), 0), x], 1)
    x += weights["embeddings.position_embeddings"]
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        y = norm(f"{layer}.layernorm_before", x)
        heads = (
            dense(f"{layer}.attention.attention.{name}", y).reshape(*y.shape[:2], HEADS, -1)
            for name in ("query", "key", "value")
        )
        y = jax.nn.dot_product_attention(*heads).reshape(x.shape)
        x += dense(f"{layer}.attention.output.dense", y)
        y = dense(f"{layer}.intermediate.dense", norm(f"{layer}.layernorm_after", x))
        x += dense(f"{layer}.output.dense", jax.nn.gelu(y, approximate=False))
    return dense("classifier", norm("layernorm", x[:, 0]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?")
    weights, x = pretrained(), 2 * resnet.read_picture(parser.parse_args(argv).picture, 224) - 1
    print("JAX:     ", plain_resnet.top_five(jax.jit(vit)(weights, x)))
    print("prepared:", plain_resnet.top_five(jk.prepare(vit, weights)(x)))


if __name__ == "__main__":
    main()
