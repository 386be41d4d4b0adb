"""A two-layer Bayesian neural network. Each weight is an independent Gaussian, fitted by variational inference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm

HIDDEN_UNIT_COUNT = 32
SAMPLING_RELATIVE_TOLERANCE = 0.05  # Sampling stops when a batch changes the standard deviation by less than this.
_SAMPLES_PER_BATCH = 16
_MAX_BATCH_COUNT = 64
_LAYERS = ("hidden", "output")

# Each layer has means under its name and log standard deviations under NAME_log_std. The last row is the bias.
type Weights = dict[str, jax.Array]


class BayesianNetwork:
    """A regressor that is fitted on construction to `inputs` (rows, features) and `targets` (rows,).

    Both prediction methods take one row, and return its mean and standard deviation in the units of `targets`.
    """

    def __init__(self, inputs: np.ndarray, targets: np.ndarray, seed: int, step_count: int = 4_000) -> None:
        self._input_mean, self._input_std = inputs.mean(axis=0), inputs.std(axis=0) + 1e-9
        self._target_mean, self._target_std = targets.mean(), targets.std()
        self._key = jax.random.key(seed)
        scaled_targets = (targets - self._target_mean) / self._target_std
        self._weights = _fit_weights(self._key, self._scale_inputs(inputs), scaled_targets, step_count)

    def predict_by_propagation(self, inputs: np.ndarray) -> tuple[float, float]:
        """Predict analytically, in one forward pass."""
        mean, variance = _propagate_moments(self._weights, self._scale_inputs(inputs))
        return self._unscale_output(float(mean), float(variance) ** 0.5)

    def predict_by_sampling(self, inputs: np.ndarray) -> tuple[float, float]:
        """Predict by Monte Carlo sampling of the weights, until the standard deviation converges."""
        outputs, previous_std = np.empty(0), np.inf
        for batch_index in range(_MAX_BATCH_COUNT):
            batch = _sample_outputs(self._weights, self._scale_inputs(inputs), self._key, batch_index)
            outputs = np.append(outputs, batch)
            std = outputs.std(ddof=1)
            if abs(std - previous_std) < SAMPLING_RELATIVE_TOLERANCE * std:
                break
            previous_std = std
        return self._unscale_output(outputs.mean(), std)

    def _scale_inputs(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs - self._input_mean) / self._input_std

    def _unscale_output(self, mean: float, std: float) -> tuple[float, float]:
        return float(self._target_mean + mean * self._target_std), float(std * self._target_std)


def _append_bias(values: jax.Array) -> jax.Array:
    return jnp.concatenate([values, jnp.full((*values.shape[:-1], 1), 1.0)], axis=-1)


@jax.jit
def _propagate_moments(weights: Weights, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the output's mean and variance. This is exact, because each hidden unit is a rectified Gaussian."""
    inputs = _append_bias(inputs)
    mean, std = inputs @ weights["hidden"], jnp.sqrt(inputs**2 @ jnp.exp(2 * weights["hidden_log_std"]))
    active_probability, density_term = norm.cdf(mean / std), std * norm.pdf(mean / std)
    first_moment = _append_bias(mean * active_probability + density_term)
    second_moment = _append_bias((mean**2 + std**2) * active_probability + mean * density_term)
    variance = (
        second_moment @ jnp.exp(2 * weights["output_log_std"])
        + (second_moment - first_moment**2).clip(0) @ weights["output"] ** 2
    )
    return first_moment @ weights["output"], variance


@jax.jit
def _sample_outputs(weights: Weights, inputs: jax.Array, key: jax.Array, batch_index: int) -> jax.Array:
    """Return the outputs for `_SAMPLES_PER_BATCH` samples of the weights."""

    def sample_output(sample_key: jax.Array) -> jax.Array:
        hidden_weights, output_weights = (
            weights[layer] + jnp.exp(weights[f"{layer}_log_std"]) * jax.random.normal(layer_key, weights[layer].shape)
            for layer, layer_key in zip(_LAYERS, jax.random.split(sample_key), strict=True)
        )
        return _append_bias(jax.nn.relu(_append_bias(inputs) @ hidden_weights)) @ output_weights

    return jax.vmap(sample_output)(jax.random.split(jax.random.fold_in(key, batch_index), _SAMPLES_PER_BATCH))


def _compute_loss(weights: Weights, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Return the negative evidence lower bound (ELBO) per row, with a standard normal prior."""
    mean, variance = _propagate_moments(weights, inputs)
    noise_log_std = weights["noise_log_std"]
    negative_log_likelihood = ((targets - mean) ** 2 + variance) / (2 * jnp.exp(2 * noise_log_std)) + noise_log_std
    kl_divergence = sum(
        ((weights[layer] ** 2 + jnp.exp(2 * weights[f"{layer}_log_std"])) / 2 - weights[f"{layer}_log_std"]).sum()
        for layer in _LAYERS
    )
    return (negative_log_likelihood.sum() + kl_divergence) / len(targets)


@partial(jax.jit, static_argnames="step_count")
def _fit_weights(key: jax.Array, inputs: jax.Array, targets: jax.Array, step_count: int) -> Weights:
    """Minimize the loss with `step_count` steps of full-batch Adam."""
    weights, optimizer = {"noise_log_std": jnp.array(-2.0)}, optax.adam(optax.cosine_decay_schedule(0.01, step_count))
    shapes = {"hidden": (inputs.shape[1] + 1, HIDDEN_UNIT_COUNT), "output": (HIDDEN_UNIT_COUNT + 1,)}
    for (layer, shape), layer_key in zip(shapes.items(), jax.random.split(key), strict=True):
        weights[layer] = jax.random.normal(layer_key, shape) / shape[0] ** 0.5
        weights[f"{layer}_log_std"] = jnp.full(shape, -5.0)

    def update_weights(_: int, state: tuple[Weights, optax.OptState]) -> tuple[Weights, optax.OptState]:
        weights, optimizer_state = state
        updates, optimizer_state = optimizer.update(jax.grad(_compute_loss)(weights, inputs, targets), optimizer_state)
        return optax.apply_updates(weights, updates), optimizer_state

    return jax.lax.fori_loop(0, step_count, update_weights, (weights, optimizer.init(weights)))[0]
