"""Give each container to the service where the load's quantiles say that it averts the most overload."""

import numpy as np

QUANTILE_LEVELS = [0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995]
# Both prices are in overloaded steps. A container must lower the probability of overload by more than its price.
CONTAINER_PRICE, SCALING_CHANGE_PRICE = 0.004, 0.005
_LEVEL_INCREMENTS = np.diff(QUANTILE_LEVELS, prepend=0)


def allocate_containers(current_counts: np.ndarray, load_quantiles: np.ndarray) -> np.ndarray:
    """Return, per service, the count that minimizes the expected overloaded steps plus the prices.

    `load_quantiles` is in containers, and has shape (services, horizons, levels). Its last horizon is the first step
    at which a new container is ready. All services pay the same price, which is the Lagrange multiplier of the total
    count: no other split of that total has a lower sum of expected overload and scaling change prices.
    """
    required_counts, current_counts = np.ceil(load_quantiles).clip(1), current_counts[:, None]
    # The minimum is at a quantile or at the current count. Without the median as a lower limit, a service with a very
    # uncertain load would get no containers.
    candidates = np.hstack([*required_counts.swapaxes(0, 1), current_counts]).clip(required_counts[:, -1, :1])
    ready_counts = np.minimum(candidates, current_counts)[:, :, None].repeat(required_counts.shape[1], axis=2)
    ready_counts[:, :, -1] = candidates
    served_steps = ((ready_counts[..., None] >= required_counts[:, None]) @ _LEVEL_INCREMENTS).sum(axis=2)
    costs = CONTAINER_PRICE * candidates + SCALING_CHANGE_PRICE * (candidates != current_counts) - served_steps
    return candidates[np.arange(len(candidates)), costs.argmin(axis=1)]
