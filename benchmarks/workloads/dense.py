"""Matrix products, convolutions and the networks made of them."""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import resnet
from benchmarks.workloads.program import Program, Random, Workloads, linear, normal
from examples.sentence_embedding import encoder as bert


def matmul(left: tuple[int, ...], right: tuple[int, ...], random: Random) -> Program:
    return Program(jnp.matmul, (normal(random, *left), normal(random, *right)))


def matmul_transposed(
    subscripts: str, left: tuple[int, ...], right: tuple[int, ...], random: Random
) -> Program:
    return Program(partial(jnp.einsum, subscripts), (normal(random, *left), normal(random, *right)))


def matmul_f64(left: tuple[int, ...], right: tuple[int, ...], random: Random) -> Program:
    return Program(jnp.matmul, (random.standard_normal(left), random.standard_normal(right)), tolerance=1e-13)


def causal_attention(batch: int, heads: int, length: int, depth: int, random: Random) -> Program:
    def attend(query, key, value):
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, key) / depth**0.5
        scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -jnp.inf)
        return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(scores), value)

    arguments = tuple(normal(random, batch, heads, length, depth) for _ in range(3))
    return Program(attend, arguments, tolerance=3e-5)


def mlp_training(batch: int, widths: tuple[int, ...], random: Random) -> Program:
    def loss(layers, x, labels):
        for matrix, bias in layers[:-1]:
            x = jax.nn.gelu(x @ matrix + bias)
        matrix, bias = layers[-1]
        log_probabilities = jax.nn.log_softmax(x @ matrix + bias)
        return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()

    def step(layers, x, labels):
        value, gradients = jax.value_and_grad(loss)(layers, x, labels)
        return value, jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, layers, gradients)

    layers = [linear(random, *pair) for pair in pairwise(widths)]
    labels = random.integers(widths[-1], size=batch, dtype=np.int32)
    return Program(step, (layers, normal(random, batch, widths[0]), labels))


def encoder(
    batch: int, length: int, random: Random, activation: bert.Activation = bert.exact_gelu
) -> Program:
    """all-MiniLM-L6-v2 with untrained weights and a smaller vocabulary."""
    weights = bert.random_weights(random, vocabulary=1000, length=length)
    tokens = random.integers(1000, size=(batch, length), dtype=np.int32)
    mask = (np.arange(length) < random.integers(length // 2, length, size=(batch, 1))).astype(np.int32)
    return Program(partial(bert.embed, activation=activation), (weights, tokens, mask), tolerance=3e-5)


def decoding_step(batch: int, length: int, heads: int, depth: int, random: Random) -> Program:
    """One token through a four-layer decoder whose key-value cache is donated."""
    count, width, vocabulary = 4, heads * depth, 4000

    def norm(x):
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)

    def step(caches, layers, embedding, tokens, position):
        x, updated = embedding[tokens], []
        for (keys, values), layer in zip(caches, layers, strict=True):
            query, key, value = jnp.split((norm(x) @ layer["qkv"]).reshape(batch, 3 * heads, depth), 3, 1)
            keys = jax.lax.dynamic_update_index_in_dim(keys, key, position, axis=2)
            values = jax.lax.dynamic_update_index_in_dim(values, value, position, axis=2)
            updated.append((keys, values))
            scores = jnp.einsum("bhd,bhkd->bhk", query, keys) / depth**0.5
            shares = jax.nn.softmax(jnp.where(jnp.arange(length) <= position, scores, -jnp.inf))
            x += jnp.einsum("bhk,bhkd->bhd", shares, values).reshape(batch, width) @ layer["merge"]
            x += jax.nn.silu(norm(x) @ layer["expand"]) @ layer["contract"]
        return updated, norm(x) @ embedding.T

    factors = {"qkv": (1, 3), "merge": (1, 1), "expand": (1, 4), "contract": (4, 1)}
    layers = [
        {name: linear(random, rows * width, columns * width)[0] for name, (rows, columns) in factors.items()}
        for _ in range(count)
    ]
    caches = [tuple(normal(random, batch, heads, length, depth) for _ in range(2)) for _ in range(count)]
    tokens = random.integers(vocabulary, size=batch, dtype=np.int32)
    arguments = caches, layers, normal(random, vocabulary, width), tokens, np.array(length - 3, np.int32)
    traffic = sum(array.nbytes for array in jax.tree.leaves(arguments))
    return Program(step, arguments, carried={index: index for index in range(2 * count)}, traffic=traffic)


def resnet18(layout: str, batch: int, size: int, random: Random) -> Program:
    arguments = resnet.random_weights(random, layout), resnet.random_images(random, layout, batch, size)
    return Program(partial(resnet.classify, layout=layout), arguments, tolerance=3e-5)


def depthwise(batch: int, size: int, channels: int, window: int, stride: int, random: Random) -> Program:
    def function(x, kernel, bias):
        layouts = "NHWC", "HWIO", "NHWC"
        x = jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), "SAME", dimension_numbers=layouts, feature_group_count=channels
        )
        return jax.nn.relu6(x + bias)

    kernel = normal(random, window, window, 1, channels, scale=1 / window)
    return Program(function, (normal(random, batch, size, size, channels), kernel, normal(random, channels)))


PRODUCTS: Workloads = {
    "matmul/1024": partial(matmul, (1024, 1024), (1024, 1024)),
    "matmul/257x301x259": partial(matmul, (257, 301), (301, 259)),
    "matmul_skinny/4x2048x2048": partial(matmul, (4, 2048), (2048, 2048)),
    "matmul_skinny/5003x301x7": partial(matmul, (5003, 301), (301, 7)),
    "matmul_batched/64x128x64x128": partial(matmul, (64, 128, 64), (64, 64, 128)),
    "matmul_batched/1001x9x13x11": partial(matmul, (1001, 9, 13), (1001, 13, 11)),
    "matmul_transposed/right512": partial(matmul_transposed, "mk,nk->mn", (512, 512), (512, 512)),
    "matmul_transposed/left301x1009x197": partial(matmul_transposed, "km,kn->mn", (1009, 301), (1009, 197)),
    "matmul_f64/512": partial(matmul_f64, (512, 512), (512, 512)),
    "matmul_f64/199x301x203": partial(matmul_f64, (199, 301), (301, 203)),
}

NETWORKS: Workloads = {
    "causal_attention/1x8x1024x64": partial(causal_attention, 1, 8, 1024, 64),
    "causal_attention/3x5x197x40": partial(causal_attention, 3, 5, 197, 40),
    "mlp_training/256x512": partial(mlp_training, 256, (784, 512, 512, 10)),
    "mlp_training/37x101": partial(mlp_training, 37, (50, 101, 67, 7)),
    "encoder/1x128": partial(encoder, 1, 128),
    "encoder/5x37": partial(encoder, 5, 37),
    "decoding_step/1x1024": partial(decoding_step, 1, 1024, 8, 64),
    "decoding_step/3x333": partial(decoding_step, 3, 333, 5, 40),
    "resnet18_nhwc/1x224": partial(resnet18, "NHWC", 1, 224),
    "resnet18_nhwc/3x97": partial(resnet18, "NHWC", 3, 97),
    "resnet18_nchw/1x224": partial(resnet18, "NCHW", 1, 224),
    "resnet18_nchw/3x97": partial(resnet18, "NCHW", 3, 97),
    "depthwise/1x112x96": partial(depthwise, 1, 112, 96, 3, 1),
    "depthwise/3x37x50": partial(depthwise, 3, 37, 50, 5, 2),
}
