"""One sequence-to-sequence network for all services. Madu's variant adds stochastic attention and a variance output.

A GRU encoder reads the last three hours and the same hours of the previous day. A GRU decoder reads the loads that
followed on the previous day. Each window is normalized by its own scale, so services of any size can share a batch.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples.autoscaler.loads import HORIZON_STEPS, STEPS_PER_DAY, get_future_loads

ENCODER_WINDOW_STEPS = 18
MIN_HISTORY_STEPS = STEPS_PER_DAY + ENCODER_WINDOW_STEPS
_HIDDEN_SIZE, _EMBEDDING_SIZE = 24, 4
_BATCH_SIZE = 128
_ATTENTION_SAMPLE_COUNT = 8  # Per forecast.
_MIN_NORMALIZED_STD = 0.01  # Keeps the likelihood finite for a constant load.
_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())

type Weights = dict[str, jax.Array]  # The last row of each layer is its bias.
type Inputs = tuple[np.ndarray, np.ndarray, np.ndarray]  # Encoder inputs, decoder inputs and service indices.


@dataclass(frozen=True)
class ForecastNetwork:
    """An immutable load forecaster. Its methods take `loads` of shape (steps, services), in requests per second."""

    weights: Weights
    mean_loads: np.ndarray  # Per service, when the network was created.
    is_madu: bool  # If False, it has no attention and no variance output, and is trained on the squared error.
    seed: int

    @classmethod
    def create_untrained(cls, loads: np.ndarray, is_madu: bool, seed: int) -> Self:
        rng = np.random.default_rng(seed)
        shapes = {
            "encoder": (3 + _EMBEDDING_SIZE, 3 * _HIDDEN_SIZE),
            "encoder_recurrent": (_HIDDEN_SIZE, 3 * _HIDDEN_SIZE),
            "decoder": (2 + _EMBEDDING_SIZE, 3 * _HIDDEN_SIZE),
            "decoder_recurrent": (_HIDDEN_SIZE, 3 * _HIDDEN_SIZE),
            "attention": (_HIDDEN_SIZE, 2 * _HIDDEN_SIZE),
            "head": (2 * _HIDDEN_SIZE + 2, _HIDDEN_SIZE),
            "output": (_HIDDEN_SIZE, 2),
        }
        weights = {
            name: rng.normal(0, fan_in**-0.5, (fan_in + 1, fan_out)) for name, (fan_in, fan_out) in shapes.items()
        }
        weights["output"] *= 0.1  # The initial forecast is then close to the last value.
        weights["id_embedding"] = rng.normal(0, 0.1, (loads.shape[1], _EMBEDDING_SIZE))  # One row per service.
        return cls(jax.device_put(weights), loads.mean(axis=0), is_madu, seed)

    def fit_copy(self, loads: np.ndarray, batch_count: int, learning_rate: float = 0.01) -> Self:
        """Return a copy that is trained on `batch_count` more batches, with cosine decay of `learning_rate`.

        Each batch is sampled from the windows of all services.
        """
        origins = np.arange(MIN_HISTORY_STEPS, len(loads) - HORIZON_STEPS + 1)
        rng = np.random.default_rng([self.seed, len(loads)])
        inputs, last_load, scale = self._build_inputs(loads, origins)
        targets = ((get_future_loads(loads, origins) - last_load) / scale).reshape(-1, HORIZON_STEPS)
        weights, optimizer_state = self.weights, jax.jit(_OPTIMIZER.init)(self.weights)
        for decayed_rate in learning_rate * (1 + np.cos(np.linspace(0, np.pi, batch_count))) / 2:
            indices = rng.integers(len(targets), size=_BATCH_SIZE)
            noise = rng.standard_normal((_BATCH_SIZE, HORIZON_STEPS, ENCODER_WINDOW_STEPS), np.float32)
            batch = tuple(array[indices] for array in inputs)
            weights, optimizer_state = _update_weights(
                weights, optimizer_state, batch, targets[indices], noise, decayed_rate, self.is_madu
            )
        return replace(self, weights=weights)

    def forecast_loads(self, loads: np.ndarray, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return means and standard deviations, of shape (origins, services, horizons).

        Each forecast uses only the loads before its origin.
        """
        inputs, last_load, scale = self._build_inputs(loads, origins)
        noise_shape = (_ATTENTION_SAMPLE_COUNT, 1, HORIZON_STEPS, ENCODER_WINDOW_STEPS)
        noise = np.random.default_rng(self.seed).standard_normal(noise_shape, np.float32)
        # One batch per origin keeps the shape constant, so JAX compiles once.
        batches = zip(*(np.split(array, len(origins)) for array in inputs), strict=True)
        mean, std = np.stack([_predict_moments(self.weights, batch, noise, self.is_madu) for batch in batches], axis=1)
        return (last_load + scale * mean).clip(0), scale * std

    def _build_inputs(self, loads: np.ndarray, origins: np.ndarray) -> tuple[Inputs, np.ndarray, np.ndarray]:
        """Return the inputs, `last_load` and `scale`. The network predicts `(load - last_load) / scale`."""
        steps = origins[:, None] + np.arange(-ENCODER_WINDOW_STEPS, 0)
        today, yesterday = loads[steps].swapaxes(1, 2), loads[steps - STEPS_PER_DAY].swapaxes(1, 2)
        yesterday_future = get_future_loads(loads, origins - STEPS_PER_DAY)
        last_load, mean_load = today[..., -1:], self.mean_loads[:, None]
        scale = today.mean(axis=2, keepdims=True) + 0.25 * mean_load
        encoder_features = [
            (today - last_load) / scale,
            (yesterday - yesterday[..., -1:]) / scale,
            np.log(scale / mean_load) / 4,
        ]
        decoder_features = [(yesterday_future - yesterday[..., -1:]) / scale, (yesterday_future - last_load) / scale]
        # The transform amplifies small changes and compresses bursts.
        encoder_inputs, decoder_inputs = (
            np.concatenate(np.arcsinh(4 * np.stack(np.broadcast_arrays(*features), axis=-1)))
            for features in (encoder_features, decoder_features)
        )
        service_indices = np.tile(np.arange(loads.shape[1]), len(origins))
        return (encoder_inputs, decoder_inputs, service_indices), last_load, scale


def _apply_linear(matrix: jax.Array, inputs: jax.Array) -> jax.Array:
    return inputs @ matrix[:-1] + matrix[-1]


def _run_gru(
    weights: Weights, layer: str, initial_state: jax.Array, inputs: jax.Array, service_indices: jax.Array
) -> jax.Array:
    """Return the state of a gated recurrent unit after each step, of shape (batch, steps, _HIDDEN_SIZE)."""

    def update_state(state: jax.Array, input_term: jax.Array) -> tuple[jax.Array, jax.Array]:
        state_term = _apply_linear(weights[f"{layer}_recurrent"], state)
        reset_gate, update_gate = jnp.split(jax.nn.sigmoid((input_term + state_term)[:, _HIDDEN_SIZE:]), 2, axis=1)
        state = update_gate * state + (1 - update_gate) * jnp.tanh(
            input_term[:, :_HIDDEN_SIZE] + reset_gate * state_term[:, :_HIDDEN_SIZE]
        )
        return state, state

    embeddings = weights["id_embedding"][service_indices, None].repeat(inputs.shape[1], axis=1)
    input_terms = _apply_linear(weights[layer], jnp.concatenate([inputs, embeddings], axis=-1))
    return jax.lax.scan(update_state, initial_state, input_terms.swapaxes(0, 1))[1].swapaxes(0, 1)


def _run_forward_pass(weights: Weights, inputs: Inputs, noise: jax.Array, is_madu: bool) -> tuple[jax.Array, jax.Array]:
    """Return the normalized mean and standard deviation for one sample of the attention `noise`."""
    encoder_inputs, decoder_inputs, service_indices = inputs
    initial_state = jnp.zeros((len(encoder_inputs), _HIDDEN_SIZE))
    encoded = _run_gru(weights, "encoder", initial_state, encoder_inputs, service_indices)
    decoded = _run_gru(weights, "decoder", encoded[:, -1], decoder_inputs, service_indices)
    queries = jnp.split(_apply_linear(weights["attention"], decoded) / _HIDDEN_SIZE**0.5, 2, axis=-1)
    score_mean, score_raw_std = (query @ encoded.swapaxes(1, 2) for query in queries)
    # The plain network masks the attention instead of skipping it, so both variants share one compiled function.
    context = jnp.where(is_madu, jax.nn.softmax(score_mean + jax.nn.softplus(score_raw_std) * noise) @ encoded, 0)
    hidden = jax.nn.relu(_apply_linear(weights["head"], jnp.concatenate([decoded, context, decoder_inputs], axis=-1)))
    output = _apply_linear(weights["output"], hidden)
    return output[..., 0] / 4, _MIN_NORMALIZED_STD + jnp.exp(output[..., 1]) / 4


@jax.jit
def _predict_moments(weights: Weights, inputs: Inputs, noise: jax.Array, is_madu: bool) -> jax.Array:
    """Return the mean and the standard deviation over the samples of `noise`, by the law of total variance."""
    means, stds = jax.vmap(partial(_run_forward_pass, weights, inputs, is_madu=is_madu))(noise)
    return jnp.stack([means.mean(axis=0), jnp.sqrt((stds**2).mean(axis=0) + means.var(axis=0))])


@jax.jit
def _update_weights(
    weights: Weights,
    optimizer_state: optax.OptState,
    inputs: Inputs,
    targets: jax.Array,
    noise: jax.Array,
    learning_rate: float,
    is_madu: bool,
) -> tuple[Weights, optax.OptState]:
    """Take one Adam step on the Gaussian negative log-likelihood."""

    def compute_loss(weights: Weights) -> jax.Array:
        mean, std = _run_forward_pass(weights, inputs, noise, is_madu)
        return -jax.scipy.stats.norm.logpdf(targets, mean, jnp.where(is_madu, std, 0.25)).mean()

    updates, optimizer_state = _OPTIMIZER.update(jax.grad(compute_loss)(weights), optimizer_state)
    return jax.tree.map(lambda weight, update: weight - learning_rate * update, weights, updates), optimizer_state
