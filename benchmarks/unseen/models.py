"""Training scripts on real model code. Each takes one step, with a gradient penalty if it is of second order."""

from __future__ import annotations

import random

_TEXT = "vocab_size=97, hidden_size={width}, num_hidden_layers=2, num_attention_heads=4, intermediate_size=56"
_TOKENS = "inputs_embeds=x", "{batch}, {length}, {width}"
_PIXELS = "pixel_values=x", "{batch}, 3, 32, 32"
_VISION = "hidden_size={width}, num_hidden_layers=2, num_attention_heads=4, intermediate_size=56, image_size=32"
_TRANSFORMERS = {
    "Bert": (_TEXT, *_TOKENS),
    "Llama": (_TEXT + ", num_key_value_heads=2", *_TOKENS),
    "GPTNeoX": (_TEXT, *_TOKENS),
    "DebertaV2": (_TEXT, *_TOKENS),
    "GPT2": ("vocab_size=97, n_embd={width}, n_layer=2, n_head=4", *_TOKENS),
    "ViT": (_VISION + ", patch_size=8", *_PIXELS),
    "Swin": ("image_size=32, embed_dim=12, depths=[2, 1], num_heads=[2, 3], window_size=4", *_PIXELS),
    "ConvNext": ("num_stages=2, hidden_sizes=[12, {width}], depths=[1, 1]", *_PIXELS),
    "ResNet": ("embedding_size=8, hidden_sizes=[16, {width}], depths=[1, 1]", *_PIXELS),
    "MobileNetV2": ("depth_multiplier=0.25, image_size=32", *_PIXELS),
}
_TORCH = """import torch
from transformers import {name}Config, {name}Model

torch.manual_seed(0)
model = {name}Model({name}Config({config})).train()
optimizer = torch.optim.AdamW(model.parameters())
x = torch.randn({shape}, requires_grad={is_second})
loss = model({call}).last_hidden_state.square().mean()
if {is_second}:
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    loss = loss + slope.square().sum()
loss.backward()
optimizer.step()
"""
_FLAX_LAYERS = (
    "x = nn.Conv({width}, (3, 3), strides=2)(x)",
    "x = nn.ConvTranspose(6, (2, 2), strides=(2, 2))(x)",
    "x = nn.max_pool(x, (2, 2), (2, 2), 'SAME')",
    "x = nn.avg_pool(x, (2, 2), padding='SAME')",
    "x = nn.GroupNorm(2)(x)",
    "x = nn.gelu(nn.LayerNorm()(x))",
    "x = x + nn.SelfAttention(2)(x)",
    "x = nn.softplus(nn.Dense({width})(x))",
    "x = nn.RNN(nn.GRUCell(6))(x)",
    "x = jnp.cumsum(nn.RMSNorm()(x), 1)",
)
_FLAX = """import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        {layers}
        return nn.log_softmax(nn.Dense(5)(x.mean((1, 2))))[:, 0].mean()


def loss(params, x):
    if {is_second}:
        return jnp.square(jax.grad(Net().apply, 1)(params, x)).sum()
    return Net().apply(params, x)


rng = np.random.default_rng(0)
x = rng.standard_normal(({batch}, 12, {length}, 4), np.float32)
shapes = jax.eval_shape(lambda: Net().init(jax.random.key(0), x))
params = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), shapes)
step = jax.jit(jax.value_and_grad(loss))
print(step(params, x)[0])
"""
_KERAS_LAYERS = (
    "Conv2D({width}, 3, padding='same', activation='elu')",
    "Conv2DTranspose(6, 2, strides=2)",
    "DepthwiseConv2D(3, padding='same')",
    "MaxPooling2D(padding='same')",
    "AveragePooling2D(padding='same')",
    "BatchNormalization()",
    "LayerNormalization()",
    "Dense({width}, activation='softplus')",
    "UpSampling2D(interpolation='bilinear')",
)
_KERAS = """import keras
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
model = keras.Sequential([{layers}, layers.GlobalAveragePooling2D(), layers.Dense(5, activation="softmax")])
x = tf.random.normal(({batch}, 12, {length}, 4))
with tf.GradientTape() as outer:
    with tf.GradientTape() as inner:
        inner.watch(x)
        loss = tf.reduce_mean(tf.square(model(x, training=True)))
    if {is_second}:
        loss += tf.reduce_sum(tf.square(inner.gradient(loss, x)))
print(len(outer.gradient(loss, model.trainable_variables)))
"""


def script(family: str, rng: random.Random) -> tuple[str, str]:
    """Return a name for the model, and its script."""
    sizes = {"batch": rng.randint(2, 7), "length": rng.randint(9, 20), "width": 8 * rng.randint(3, 6)}
    is_second = rng.random() < 0.4
    order = "second order" if is_second else "first order"
    if family == "transformers":
        name = rng.choice(sorted(_TRANSFORMERS))
        config, call, shape = (part.format(**sizes) for part in _TRANSFORMERS[name])
        config += ", attn_implementation='eager'" if is_second else ""  # the fused one has no second derivative
        return f"{name}, {order}", _TORCH.format(name=name, config=config, call=call, shape=shape, is_second=is_second)
    if family == "flax":
        layers = "\n        ".join(rng.sample(_FLAX_LAYERS, 4)).format(**sizes)
        return f"Flax, {order}", _FLAX.format(layers=layers, is_second=is_second, **sizes)
    layers = ", ".join(f"layers.{layer}" for layer in rng.sample(_KERAS_LAYERS, 4)).format(**sizes)
    return f"Keras, {order}", _KERAS.format(layers=layers, is_second=is_second, **sizes)
