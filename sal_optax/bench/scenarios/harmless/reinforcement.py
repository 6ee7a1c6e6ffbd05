"""Reinforcement learning on one task. Returns are noisy, so these use more seeds."""

import functools

from sal_optax.bench.scenarios.harmless.scenario import RETURN, Scenario
from sal_optax.bench.training.dqn import DQNRun
from sal_optax.bench.training.ppo import PPORun

_make_scenario = functools.partial(Scenario, metric=RETURN, seed_count=8)

SCENARIOS = {
    "dqn": _make_scenario("DQN on CartPole", DQNRun()),
    "dqn-fast-sync": _make_scenario(
        "DQN with tighter clipping and more frequent target updates",
        DQNRun(clip=1.0, target_update_period=150),
        held_out=True,
    ),
    "ppo": _make_scenario("PPO on CartPole", PPORun()),
    "ppo-annealed": _make_scenario(
        "PPO with a larger, annealed rate", PPORun(learning_rate=1e-3, anneal=True), held_out=True
    ),
}
