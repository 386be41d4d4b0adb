"""The scheduler's view of tasks and nodes."""

import msgspec

MILLI_PER_GPU = 1_000


class Task(msgspec.Struct, frozen=True, kw_only=True):
    """A task's resource requests and placement preferences. The audit record uses these field names."""

    name: str
    cpu: int  # Millicores.
    memory: int  # MiB.
    gpus: int  # The number of GPUs.
    gpu_share: int  # Thousandths of each of those GPUs.
    gpu_types: tuple[str, ...] = ()  # Empty allows any type.
    data_pool: str | None = None  # The pool that stores the task's data.
    service_class: str = ""


class Node(msgspec.Struct, kw_only=True):
    """A node's free resources and latest sensor readings. A reading is None while its sensor is unavailable."""

    name: str
    pool: str  # The GPU type.
    cpu: int  # Millicores.
    free_cpu: int  # Millicores.
    free_memory: int  # MiB.
    free_gpus: list[int]  # Free thousandths of each GPU.
    service_classes: list[str] = []  # One entry per running task.
    is_healthy: bool = True
    temperature: float | None = 40.0  # °C.
    cpu_load: float | None = 0.0  # From 0 to 1.

    def select_gpus(self, task: Task) -> list[int]:
        """Return the indices of the best-fit GPUs for `task`. There may be fewer than `task.gpus`."""
        fitting_indices = [index for index, free_milli in enumerate(self.free_gpus) if free_milli >= task.gpu_share]
        return sorted(fitting_indices, key=self.free_gpus.__getitem__)[: task.gpus]

    def compute_gpu_utilization(self, extra_milli: int = 0) -> float:
        """Return the allocated fraction of the node's GPUs, after allocating `extra_milli` thousandths of a GPU."""
        if not self.free_gpus:
            return 1.0
        return 1 - (sum(self.free_gpus) - extra_milli) / (MILLI_PER_GPU * len(self.free_gpus))
