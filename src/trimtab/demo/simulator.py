"""Simulated delivery orders, and the model and the fallback that predict their delivery times."""

import msgspec
import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from trimtab.columnar.table import Array

FEATURE_NAMES = ("distance_km", "traffic", "kitchen_queue", "basket_value", "courier_load")


class DeliverySimulator(msgspec.Struct):
    """The distribution of orders. The demo changes these fields to cause drift."""

    basket_value: float = 25.0  # The mean price, which does not affect the delivery time.
    suburb_share: float = 0.0  # The share of orders from beyond the distances in the first model's training data.
    suburb_km: float = 14.0  # The minimum distance of those orders.
    is_courier_load_missing: bool = False

    def generate_orders(self, rng: np.random.Generator, order_count: int) -> tuple[Array, Array]:
        """Return a matrix with the columns FEATURE_NAMES, and each order's true delivery time in minutes."""
        is_suburban = rng.random(order_count) < self.suburb_share
        suburb_distance_km = self.suburb_km + rng.uniform(0, 8, order_count)
        distance_km = np.where(is_suburban, suburb_distance_km, rng.uniform(0.5, 7, order_count))
        traffic = rng.beta(2, 3, order_count)
        kitchen_queue = rng.poisson(4, order_count)
        basket_value = rng.normal(self.basket_value, 5, order_count)
        courier_load = rng.uniform(0, 1, order_count)
        if self.is_courier_load_missing:
            courier_load[:] = np.nan
        features = np.column_stack([distance_km, traffic, kitchen_queue, basket_value, courier_load])
        noise = rng.normal(0, 0.8 + 5 * traffic**2)
        return features, 6 + distance_km * (1.8 + 1.2 * traffic) + 1.1 * kitchen_queue + noise


def train_model(features: Array, delivery_minutes: Array) -> HistGradientBoostingRegressor:
    return HistGradientBoostingRegressor(max_iter=80, random_state=0).fit(features, delivery_minutes)


def predict_fallback(features: Array) -> Array:
    """Return minutes from a linear rule on the distance. It is less accurate than the model, but it extrapolates."""
    return np.asarray(10 + 2.3 * features[:, 0])
