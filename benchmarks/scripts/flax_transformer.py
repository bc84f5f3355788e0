"""A two-layer language model in Flax Linen, with dropout, on sequences that count in strides."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

VOCABULARY, LENGTH, WIDTH, BATCH = 64, 64, 128, 16


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask, train):
        x += nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
        return x + nn.Dropout(0.1, deterministic=not train)(nn.Dense(WIDTH)(hidden))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens, train):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        for _ in range(2):
            x = Block()(x, nn.make_causal_mask(tokens), train)
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def sequences(rng):
    starts, strides = rng.integers(VOCABULARY, size=(BATCH, 1)), rng.integers(1, 5, size=(BATCH, 1))
    return (starts + strides * np.arange(LENGTH + 1)) % VOCABULARY


@jax.jit
def step(state, tokens, key):
    def cross_entropy(params):
        rngs = {"dropout": jax.random.fold_in(key, state.step)}
        logits = state.apply_fn({"params": params}, tokens[:, :-1], train=True, rngs=rngs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, gradient = jax.value_and_grad(cross_entropy)(state.params)
    return state.apply_gradients(grads=gradient), loss


rng = np.random.default_rng(0)
init_key, dropout_key = jax.random.split(jax.random.key(0))
model = Transformer()
params = model.init(init_key, sequences(rng)[:, :-1], train=False)["params"]
schedule = optax.warmup_cosine_decay_schedule(0, 1e-3, warmup_steps=10, decay_steps=100)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)
for _ in range(6):
    for _ in range(5):
        state, loss = step(state, sequences(rng), dropout_key)
    print(f"step {state.step}, loss {loss:.4f}")
