"""The host's time to choose and pack one step's batches, for stacked seeds and for single ones.

python -m benchmarks.batches
"""

import time

from twinlens.lab.study.data import prepare
from twinlens.lab.study.study_file import load_config
from twinlens.lab.training.batches import Order
from twinlens.lab.training.step import Trainer

SEEDS, STEPS = 8, 300


def milliseconds(trainer, train, seeds):
    orders, began = [Order(len(train), seed) for seed in seeds], time.perf_counter()
    for step in range(STEPS):
        trainer.loads([train[order.batch(trainer.recipe.batch_size, step)] for order in orders])
    return 1000 * (time.perf_counter() - began) / STEPS


if __name__ == "__main__":
    config = load_config("paper", ["data.eval_sentences=1"])
    train, member = prepare(config.task).sentences["train"], config.members["decoder-w16-s0"]
    trainer = Trainer(member.plan, member.recipe, large=True)
    single = sum(milliseconds(trainer, train, [seed]) for seed in range(SEEDS))
    stacked = milliseconds(trainer, train, range(SEEDS))
    print(
        f"{SEEDS} seeds: {stacked:.1f} ms stacked, {single:.1f} ms one by one "
        f"({stacked / single:.2f}×)"
    )
