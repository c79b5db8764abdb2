"""Training programs, drawn from a seed. A program is plain data: a model, settings, and each rank's actions.

Ranks share only what the contract asks them to share: their meetings, and the user's collectives between each two.
"""

import random
from dataclasses import dataclass

WIDTH = 3


@dataclass(frozen=True)
class Layer:
    hidden: int
    model: int  # which of the sharded models holds it
    frozen: bool
    tied_to: int | None  # an earlier layer of the same model, whose scale it shares


@dataclass(frozen=True)
class Program:
    seed: int
    layers: list[Layer]
    settings: list[dict]  # of each model
    strict: str | None  # the kind of strict transport, if any
    optimizer: str
    blocking: bool  # whether the user's collectives hold up the rank; NCCL's do not
    actions: list[list[tuple]]  # of each rank; `running.Runner` has a method for each kind

    @property
    def ranks(self):
        return len(self.actions)


def generate(seed):
    rng = random.Random(seed)
    ranks = rng.choices([1, 2, 3, 4], [1, 12, 5, 2])[0]
    models = rng.choice([1, 1, 1, 1, 2])
    layers = []
    for index in range(rng.choice([2, 2, 3, 4])):
        tied_to = index - models if index >= models and rng.random() < 0.15 else None
        layers.append(Layer(rng.choice([1, 2, 5]), index % models, index >= models and rng.random() < 0.15, tied_to))
    alike = rng.random() < 0.08  # all ranks do the same, and may promise it
    settings = [_settings(rng, ranks, promised=alike) for _ in range(models)]
    strict = rng.choice([None, None, "collective", "collective", "direct"])
    actions = _Writer(rng, 1 if alike else ranks, len(layers), subgroup=ranks > 2 and not alike).program()
    optimizer = rng.choice(["sgd", "sgd", "adamw", "adafactor"])
    return Program(seed, layers, settings, strict, optimizer, rng.random() < 0.6, actions * ranks if alike else actions)


def _settings(rng, ranks, promised):
    stage = rng.choice([1, 2, 3, 3])
    return {
        "stage": stage,
        "transport": rng.choice(["shared_memory", "network"]),
        "shard_size": rng.choice([ranks] * 4 + [size for size in (1, 2) if ranks % size == 0]),
        "reshard_after_forward": stage < 3 or rng.random() < 0.7,
        "activation_checkpointing": rng.random() < 0.15,
        "overlap": {
            "enabled": rng.random() < 0.8,
            "max_pending_syncs": rng.choice([1, 2, 4]),
            "detect_unused_parameters": not promised,
            "sync_timeout_secs": 60,
        },
        "memory": {"memory_defragmentation": rng.random() < 0.8, "cpu_offloading": rng.random() < 0.15},
        "units": rng.random() < 0.6,  # each layer is a unit, or else they are automatic
    }


class _Writer:
    def __init__(self, rng, ranks, layers, subgroup):
        self._rng = rng
        self._layers = layers
        self._subgroup = subgroup
        self._actions = [[] for _ in range(ranks)]

    def program(self):
        rng = self._rng
        for _ in range(rng.choice([1, 1, 2])):
            for _ in range(1 + (rng.random() < 0.15)):
                self._stretch(self._passes)
                self._stretch(lambda: self._reads(gradients=True))
            if rng.random() < 0.3:
                self._all(("clip", rng.choice([2.0, float("inf")])))
            self._all(("step",))
            self._stretch(lambda: self._reads(gradients=True))
            if rng.random() < 0.9:
                self._all(("zero_grad", rng.random() < 0.7))
            if rng.random() < 0.1:
                self._all((rng.choice(["shrink", "shrink_gathered"]), self._layer()))
        return self._actions

    def _all(self, action):
        for actions in self._actions:
            actions.append(action)

    def _stretch(self, draw):
        """Actions that each rank draws for itself, with the same collectives at places of its own among them."""
        rng = self._rng
        count = rng.choice([0, 0, 1, 1, 2] if draw == self._passes else [0] * 7 + [1])
        groups = ["pair" if self._subgroup and rng.random() < 0.3 else "world" for _ in range(count)]
        for rank, actions in enumerate(self._actions):
            drawn = draw()
            places = sorted(rng.randint(0, max(len(drawn) - 1, 0)) for _ in groups)
            for group, place in reversed(list(zip(groups, places, strict=True))):
                if group == "world" or rank < 2:
                    self._insert(drawn, place, group, inside=places.count(place) == 1)
            actions += drawn

    def _insert(self, actions, place, group, inside):
        """Before an action or, if that is a pass, perhaps in the middle of its forward or backward."""
        if inside and actions and actions[place][0] in ("accumulate", "backward") and self._rng.random() < 0.6:
            path = actions[place][1]
            path.insert(self._rng.randint(1, len(path)), (self._rng.choice(["collective", "collective_back"]), group))
        else:
            actions.insert(place, ("collective", group))

    def _passes(self):
        rng = self._rng
        actions = [("accumulate", self._path()) for _ in range(rng.choice([0, 0, 0, 1, 2]))]
        actions += self._reads(gradients=False)
        rng.shuffle(actions)
        return [*actions, ("backward", self._path()) if rng.random() < 0.85 else ("skip",)]

    def _reads(self, gradients):
        rng = self._rng
        choices = [("read", self._layer()), ("evaluate", self._path()), ("forget", self._path()), ("state_dict",)]
        choices += [("gradient", self._layer()), ("norm",)] * 2 * gradients
        return rng.sample(choices, rng.choice([0, 0, 0, 0, 1, 2]))

    def _path(self):
        """Calls of layers, of which one has parameters to train: a pass that reaches none is no meeting."""
        rng = self._rng
        layers = [self._layer() for _ in range(rng.randint(0, 2))]
        layers.insert(rng.randint(0, len(layers)), 0)
        if rng.random() < 0.3:
            layers = list(range(self._layers))
        hows = ["call"] * 5 + ["half", "checkpoint", "reentrant", "outside"]
        return [(rng.choice(hows), layer) for layer in layers]

    def _layer(self):
        return self._rng.randrange(self._layers)
