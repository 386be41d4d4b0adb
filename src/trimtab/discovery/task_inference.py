"""Turn what `trimtab.streams.inference` makes of a model's sample into its settings `task` and `classes`."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from trimtab.columnar.column import Column
from trimtab.config import ModelConfig, convert_config
from trimtab.discovery.decoded_sample import DecodedSample, decode_model_sample
from trimtab.discovery.init_options import TomlTable
from trimtab.discovery.questions import PromptFunction, Question
from trimtab.discovery.sampler import INFERENCE_RECORD_COUNT, TopicSampler
from trimtab.errors import InputError
from trimtab.estimators.tasks import TASKS
from trimtab.protocol.blocks import Predictions
from trimtab.streams.inference.description import format_name_list
from trimtab.streams.inference.sample import SampleInference

_MAX_LIKELY_CLASS_COUNT = 20  # With more distinct integers than this, a task without classes is offered first.


def infer_task_settings(
    sampler: TopicSampler, model_name: str, table: TomlTable, score_path: str | None, prompt_user: PromptFunction
) -> tuple[TomlTable, SampleInference | None]:
    """Return the model's `table` with `task`, and with `classes` if they are needed, and what they make of the sample.

    `score_path` is the path of the model's only output, or None if it has several or the user has mapped it. If it
    holds scores whose classes are known, the result maps it to `probabilities`.
    """
    sample, inference = _decode_sample(sampler, model_name, table)
    has_single_score = bool(sample.predictions and len(sample.predictions.probabilities) == 1)
    if score_path and has_single_score:  # As a prediction, it gets its classes from labels, and not from its position.
        keys = {key: value for key, value in table["predictions"].items() if key != "probabilities"}
        keys |= {"prediction": score_path} | ({"probabilities": False} if score_path == "probabilities" else {})
        table = {"task": "classification"} | table | {"predictions": keys}
        sample, inference = _decode_sample(sampler, model_name, table)
    if inference and inference.task.awaits_labels:
        return table, inference  # A worker decides when labels arrive.
    task_name = table.get("task") or (inference and inference.task.task_name)
    settings: TomlTable = {"task": task_name or _prompt_for_task(sample, model_name, prompt_user)}
    task = TASKS.get(settings["task"])  # The user may have typed an invalid name, which `parse_config` reports later.
    if inference and (rule := inference.task.score_rule):
        settings["classes"] = list(rule.classes)
        if score_path and "decision_threshold" not in table:
            table = table | {"predictions": table["predictions"] | {"prediction": False, "probabilities": score_path}}
    elif task and task.has_classes and "classes" not in table:
        if has_single_score and len(_list_observed_classes(sample)) > 2:  # No class is known to be the score's.
            table = table | {"predictions": table["predictions"] | {"probabilities": False}}
        elif classes := _infer_class_order(sample, model_name, prompt_user):
            settings["classes"] = classes
    table = settings | table
    return table, _decode_sample(sampler, model_name, table)[1] if task else None


def _decode_sample(
    sampler: TopicSampler, model_name: str, table: TomlTable
) -> tuple[DecodedSample, SampleInference | None]:
    model = convert_config(table, ModelConfig, f"models.{model_name}")
    sample = decode_model_sample(sampler, model_name, model, model.build_naming([]), INFERENCE_RECORD_COUNT)
    return sample, sample.infer_model(model)


def _list_observed_classes(sample: DecodedSample) -> list[str]:
    """Return the labels, and the predictions unless they are positions in the probability vector."""
    predicted_classes = set(sample.predictions.prediction.list_classes() if sample.predictions else ())
    positions = _list_positions(sample.predictions)
    names = [*(sample.labels.label.list_classes() if sample.labels else ())]
    names += () if predicted_classes <= set(positions) else predicted_classes
    # A label may differ from the predicted class in letter case.
    return sorted({name.casefold(): name for name in names}.values())


def _list_positions(predictions: Predictions | None) -> list[str]:
    return [str(index) for index in range(max(len(predictions.probabilities) if predictions else 0, 2))]


def _prompt_for_task(sample: DecodedSample, model_name: str, prompt_user: PromptFunction) -> str:
    predictions = sample.predictions
    has_few_values = bool(predictions and len(predictions.prediction.list_classes()) <= _MAX_LIKELY_CLASS_COUNT)
    options = sorted(TASKS, key=lambda task_name: TASKS[task_name].has_classes != has_few_values)
    text = f"The predictions of {model_name} are integers. What is its task?"
    return prompt_user(Question(text, "--task {}", options))


def _infer_class_order(sample: DecodedSample, model_name: str, prompt_user: PromptFunction) -> list[str] | None:
    """Return the class of each position in the probability vector.

    Returns None if no order is needed: the probabilities have names, or the classes are the positions.
    """
    if not (predictions := sample.predictions) or not predictions.probabilities:
        return None
    positions, classes = _list_positions(predictions), _list_observed_classes(sample)
    has_named_predictions = not set(predictions.prediction.list_classes()) <= set(positions)
    if not set(predictions.probabilities) <= set(positions) or set(classes) <= set(positions):
        return None
    if len(classes) == len(positions):
        if has_named_predictions:
            return _match_classes_to_positions(predictions, predictions.prediction, classes, positions)
        if joined := sample.join_labels():
            joined_predictions, joined_labels = joined
            return _match_classes_to_positions(joined_predictions, joined_labels.label, classes, positions)
    # There is no default answer: a guess would give a probability to the wrong class.
    text = (
        f"Which classes do the {len(positions)} probabilities of {model_name} belong to, in order? "
        f"The records have: {format_name_list(classes)}."
    )
    answer = [name.strip() for name in prompt_user(Question(text, "--classes {}", [])).split(",")]
    if len(set(answer) - {""}) != len(positions):
        raise InputError(f"{model_name} needs {len(positions)} distinct classes, separated by commas, got {answer}.")
    return answer


def _match_classes_to_positions(
    predictions: Predictions, outcomes: Column, classes: list[str], positions: list[str]
) -> list[str]:
    """Order `classes` by linear sum assignment, to maximize the mean probability of each row's class in `outcomes`."""
    columns = predictions.probabilities
    # A single score is at position 1, and position 0 is its complement.
    probabilities = np.nan_to_num(
        [columns[position].numbers if position in columns else 1 - columns["1"].numbers for position in positions]
    )
    folded_names = [name.casefold() for name in classes]
    class_indices = outcomes.to_classes().map_categories(lambda name: folded_names.index(name.casefold()), -1)
    class_masks = [class_indices == index for index in range(len(classes))]
    mean_probabilities = np.array([probabilities[:, mask].sum(axis=1) / max(mask.sum(), 1) for mask in class_masks])
    return [classes[index] for index in linear_sum_assignment(mean_probabilities.T, maximize=True)[1]]
