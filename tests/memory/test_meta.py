"""A model from the meta device is initialised after `shard`, and gets the weights of one unsharded process."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import zeroshard
from tests import devices
from tests.memory.measure import device_growth
from tests.meshes import layouts
from tests.models import WIDTH, Block
from tests.reference import full, sampled
from zeroshard import UnsupportedError

OFFLOAD = {"memory": {"cpu_offloading": True}}
SETUPS = [
    {"device": "cpu", "ranks": 3, "stage": 3},
    {"device": "cpu", "ranks": 2, "stage": 1},
    {"device": "cpu", "ranks": 4, "stage": 3, "shard_size": 2, "transport": "network", "precision": "bf16"},
    {"device": "cpu", "ranks": 1, "stage": 3},
    {"device": "emu", "ranks": 2, "stage": 2, "precision": "bf16", **OFFLOAD},
    {"device": "emu", "ranks": 2, "stage": 3, "activation_checkpointing": True, **OFFLOAD},
    {"device": "emu", "ranks": 3, "stage": 1, "precision": "fp16"},
]


class Pretrained(nn.Module):
    """It initialises in all the ways that scripts do."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, WIDTH, padding_idx=0), nn.Linear(WIDTH, 11)
        self.head.weight = self.embedding.weight
        self.blocks, self.norm = nn.ModuleList(Block() for _ in range(2)), nn.BatchNorm1d(WIDTH)
        self.gain, self.nothing = nn.Parameter(torch.empty(())), nn.Parameter(torch.empty(0, 2))
        self.register_buffer("noise", torch.empty(WIDTH))
        self.register_buffer("positions", torch.arange(4), persistent=False)
        self.register_buffer("best", torch.empty(()), persistent=False)

    def init_weights(self):
        self.apply(lambda module: getattr(module, "reset_parameters", tuple)())
        first, second = self.blocks
        nn.init.trunc_normal_(first.up.weight, std=0.5, a=-0.6, b=0.6)
        nn.init.trunc_normal_(first.up.bias, a=1.0, b=1.2)
        nn.init.orthogonal_(first.down.weight)
        second.up.weight.data = torch.randn_like(second.up.weight) / 7
        second.down.weight.data /= 3 * first.up.weight.abs().max().item()
        with torch.no_grad():
            second.up.weight[1:3, ::2].uniform_()
            second.up.bias[0] = first.up.bias.mean()
            self.gain.copy_(torch.rand(()))
        self.noise.normal_()
        self.best.fill_(torch.nan)
        self.positions = torch.arange(4, device=self.noise.device)

    def forward(self, tokens):
        x = self.embedding(tokens + self.positions) + self.noise
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x) * self.gain).float().square().mean()


def on_meta(make=Pretrained, *args):
    with torch.device("meta"):
        return make(*args)


def initialised(model, seed=0):
    torch.manual_seed(seed)
    model.init_weights()
    return model


def reference():
    return initialised(Pretrained().to(devices.current()))


def tokens():
    return torch.tensor([3, 0, 5, 2], device=devices.current())


def assert_same(model, expected, tolerance=0):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance, check_device=False)


def run(ranks, setup, function, *args):
    settings = dict(setup)
    return ranks(settings.pop("ranks"), settings.pop("device")).run(function, settings, *args)


def assert_trains_alike(model, optimizer, expected, settings):
    for each, its_optimizer in ((model, optimizer), (expected, torch.optim.SGD(expected.parameters(), 0.01))):
        for _ in range(2):
            each(tokens()).backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
    assert_same(model, expected, 0.05 if "precision" in settings else 1e-5)


def initialises(settings, order):
    model = on_meta()
    early = torch.optim.SGD(model.parameters(), 0.01) if order == "optimizer-first" else None
    zeroshard.shard(model, early, **settings)
    if order != "optimizer-first":
        assert model.to_empty(device=devices.current().type) is model
    torch.manual_seed(dist.get_rank())
    model.init_weights() if order != "by-hand" else Pretrained.init_weights(model)
    if order == "by-hand":  # only the method's own call can give all ranks the first one's buffers
        dist.broadcast(model.noise, 0)
    assert_same(model, expected := reference())
    assert model.head.weight is model.embedding.weight
    assert_trains_alike(model, early or torch.optim.SGD(model.parameters(), 0.01), expected, settings)
    assert model.head.weight.dtype.itemsize == (2 if "precision" in settings else 4)
    assert_same(initialised(model, dist.get_rank()), reference())


@sampled(SETUPS, order=["optimizer-first", "to-empty", "by-hand"])
def test_the_weights_are_those_of_one_process_with_the_first_ranks_seed(ranks, order, setup):
    run(ranks, setup, initialises, order)


def goes_on_initialising(settings):
    model, _ = zeroshard.shard(on_meta(), **settings)
    expected = Pretrained().to(devices.current())
    for each, seed in ((model, dist.get_rank()), (expected, 0)):
        first, second = initialised(each, seed).blocks
        nn.init.normal_(first.down.weight, std=0.01)
        second.down.weight.data.mul_(0.3)
    assert_same(model, expected)


@sampled([SETUPS[1], SETUPS[4]])
def test_writes_that_follow_init_weights_are_part_of_it(ranks, setup):
    run(ranks, setup, goes_on_initialising)


def forgets(settings, folder):
    model = on_meta()
    model.blocks[1].extra = nn.Parameter(torch.empty(3, 2, device="meta"))
    model.blocks[0].register_buffer("mask", torch.empty(2, dtype=torch.bool, device="meta"))
    _, optimizer = zeroshard.shard(model, torch.optim.SGD(model.parameters()), **settings)
    uses = [
        lambda: model(tokens()),
        lambda: model.blocks[0].forward(torch.ones(2, WIDTH, device=devices.current())),
        model.state_dict,
        optimizer.step,
        lambda: zeroshard.save(folder, model),
        lambda: zeroshard.export(model, folder),
        lambda: model.blocks[1].extra.sum(),
    ]
    initialised(model.to_empty(device=devices.current()))
    with torch.no_grad():
        model.blocks[1].extra[:2].zero_()
        model.blocks[1].extra.mul_(2)
    for use in uses:
        with pytest.raises(UnsupportedError, match=r"only in part: blocks\.1\.extra(, blocks\.0\.mask)?\. .*init_w"):
            use()
    with zeroshard.gathered(model.blocks[1]):
        if dist.get_rank() == 0:
            nn.init.ones_(model.blocks[1].extra)
    with pytest.raises(UnsupportedError, match=r"in part: blocks\.0\.mask\."):
        model(tokens())
    model.blocks[0].mask.fill_(True)
    if dist.get_rank() == dist.get_world_size() - 1:  # the first use may be one rank's alone
        with torch.no_grad():
            torch.testing.assert_close(model.eval()(tokens()), reference().eval()(tokens()), rtol=0.05, atol=0)
    dist.barrier(devices.host_group())
    model(tokens()).backward() if dist.get_rank() or dist.get_world_size() == 1 else zeroshard.skip_backward(model)
    optimizer.step()
    nn.init.constant_(model.gain, 2)
    assert model.state_dict()["blocks.1.extra"].eq(1).all()


@sampled(SETUPS, count=2)
def test_what_was_never_initialised_is_named_at_its_first_use(ranks, setup, tmp_path):
    run(ranks, setup, forgets, tmp_path)


def is_loaded(settings, way, folder):
    model, expected = on_meta(), reference()
    _, optimizer = zeroshard.shard(model, torch.optim.SGD(model.parameters(), 0.01), **settings)
    zeroshard.load(folder, expected)
    if way == "dcp":
        with pytest.raises(dcp.CheckpointException, match="never initialised"):
            dcp.save(zeroshard.sharded_state_dict(model), checkpoint_id=folder / "dcp")
        dcp.save({"model": expected.state_dict()}, checkpoint_id=folder / "dcp")
        dcp.load(zeroshard.sharded_state_dict(model), checkpoint_id=folder / "dcp")
    else:
        zeroshard.load(folder, model) if way == "checkpoint" else model.load_state_dict(expected.state_dict())
    with pytest.raises(UnsupportedError, match="in part: positions, best"):
        model(tokens())
    model.positions, model.best = expected.positions, expected.best
    assert_same(copy.deepcopy(model), expected)
    assert_trains_alike(model, optimizer, expected, settings)


@sampled(SETUPS, every=2, way=["checkpoint", "dcp", "state-dict"])
def test_it_can_be_loaded_instead(ranks, way, setup, tmp_path):
    zeroshard.save(tmp_path, reference())
    run(ranks, setup, is_loaded, way, tmp_path)


class Parallel(layouts.Model):
    def init_weights(self):
        for parameter in self.parameters():
            nn.init.trunc_normal_(parameter, std=0.3, a=-0.4, b=0.4)
        for block in self.blocks:
            block.down.weight.data[0].zero_()
            block.up.weight.data.mul_(block.down.weight.detach().abs().max())
        values = torch.linspace(-1, 1, len(bias := self.blocks[0].up.bias), device=bias.device)
        with torch.no_grad():
            bias.copy_(
                distribute_tensor(values, bias.device_mesh, bias.placements) if isinstance(bias, DTensor) else values
            )


def with_dtensors(layout, weights=False, **settings):
    experts = 3 if layout == "experts" else 0
    model, expected = on_meta(Parallel, experts), initialised(Parallel(experts).to(devices.current()))
    mesh = layouts.mesh_of(dp=2, tp=2)
    if layout == "experts":
        layouts.split_experts(model, mesh["tp"])
    else:
        layouts.split_tensors(model, mesh["tp"], sequence=layout == "sequence")
    mesh = layouts.mesh_of(all=4) if layout == "experts" else mesh["dp"]
    settings |= {"weights": expected.state_dict(), "ignore": [model.blocks[1].up]} if weights else {}
    _, optimizer = zeroshard.shard(model, layouts.adamw(model.parameters()), mesh=mesh, **settings)
    split = [isinstance(p, DTensor) for p in model.parameters()]
    if not weights:
        initialised(model.to_empty(device=devices.current()), dist.get_rank())
    assert [isinstance(p, DTensor) for p in model.parameters()] == split and any(split)
    state = {name: layouts.whole(value) for name, value in model.state_dict().items()}
    torch.testing.assert_close(state, dict(expected.state_dict()), rtol=0, atol=0, check_device=False)
    loss = model(batch := layouts.batch(0, layouts.rank_in(mesh)))
    torch.testing.assert_close(loss, expected(batch), rtol=0.05 if "precision" in settings else 1e-5, atol=0)
    assert [type(p) is DTensor for p in model.parameters()] == split
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("device", "layout", "settings"),
    [
        ("cpu", "sequence", {"stage": 3}),
        full("cpu", "experts", {"stage": 1, "precision": "bf16"}),
        ("cpu", "tensor", {"stage": 2, "weights": True}),
        full("cpu", "experts", {"stage": 3, "weights": True, "memory": {"lazy_parameter_init": False}}),
        full("emu", "tensor", {"stage": 2, "precision": "bf16", **OFFLOAD}),
        full("emu", "experts", {"stage": 3}),
    ],
)
def test_dtensors_get_their_boxes_of_the_whole_weights(ranks, device, layout, settings):
    ranks(4, device).run(with_dtensors, layout, **settings)


WRITES = [
    lambda w, other: nn.init.eye_(w),
    lambda w, other: nn.init.sparse_(w, 0.4),
    lambda w, other: nn.init.kaiming_normal_(w.T),
    lambda w, other: nn.init.xavier_uniform_(w.data, generator=torch.Generator(w.device).manual_seed(1)),
    lambda w, other: w.uniform_(-0.9, 0.9).erfinv_().clamp_(max=1),
    lambda w, other: w.exponential_().log_(),
    lambda w, other: w.copy_(other.t()),
    lambda w, other: w.copy_(w.flip(0)),
    lambda w, other: w.add_(w[0].clone()).fill_diagonal_(2),
    lambda w, other: w.masked_fill_(other > 0, 0.5),
    lambda w, other: w.__setitem__(([0, 3], [1, 1]), 7.0),
    lambda w, other: [part.normal_(std=1 + number) for number, part in enumerate(w.chunk(3, 1))],
    lambda w, other: [row.zero_() for row in list(w)[::2]],
    lambda w, other: w.view(-1)[3:11].bernoulli_(0.5),
    lambda w, other: torch.randn(w.shape, out=w.detach()),
    lambda w, other: torch.div(other, other.norm() + 1, out=w.data),
    lambda w, other: torch._foreach_mul_([w, other], 0.5),
    lambda w, other: setattr(w, "data", nn.init.trunc_normal_(w.data.float()).to(w.dtype)),
    lambda w, other: repr(w),
]


def writes_at_random(seed):
    generator, mesh = random.Random(seed), layouts.mesh_of(dp=dist.get_world_size() // 2, tp=2)
    dtype, placements = generator.choice([torch.float32, torch.float64]), [None, Replicate(), Shard(0), Shard(1)]
    blanks = [(torch.empty(5, 5, dtype=dtype, device="meta"), generator.choice(placements)) for _ in range(4)]
    model = nn.ParameterList(w if how is None else distribute_tensor(w, mesh["tp"], [how]) for w, how in blanks)
    expected = nn.ParameterList(torch.empty(5, 5, dtype=dtype, device=devices.current()) for _ in range(4))
    zeroshard.shard(model, mesh=mesh["dp"], stage=generator.randint(1, 3), precision=generator.choice([None, "bf16"]))
    program = [(write, *generator.sample(range(4), 2)) for write in generator.sample(WRITES, len(WRITES))]
    for each in (model, expected):
        torch.manual_seed(seed)
        with torch.no_grad():
            for weight in each:
                weight.normal_()
            for write, first, second in program:
                write(each[first], each[second])
    assert_same(model, expected)


@pytest.mark.parametrize(("size", "seed"), [(2, 0), *(full(2 + seed % 2 * 2, seed) for seed in range(1, 10))])
def test_any_writes_give_what_they_give_unsharded(ranks, size, seed):
    ranks(size).run(writes_at_random, seed)


def with_ignored(settings):
    model = on_meta()
    zeroshard.shard(model, optimizer := torch.optim.SGD(model.parameters(), 0.01), ignore=model.norm, **settings)
    for name, parameter in model.to_empty(device=devices.current()).named_parameters():
        nn.init.ones_(parameter) if name != "norm.bias" else None
    with pytest.raises(UnsupportedError, match=r"in part: norm\.bias, .*norm\.num_batches_tracked"):
        model(tokens())
    assert_trains_alike(initialised(model), optimizer, reference(), settings)


@sampled(SETUPS[:2], count=1)
def test_what_is_ignored_gets_memory_too(ranks, setup):
    run(ranks, setup, with_ignored)


def with_other_features(settings, feature):
    model, expected = on_meta(), reference()
    for block in model.blocks if feature == "compiled" else ():
        block.compile(fullgraph=True, backend="aot_eager")
    zeroshard.shard(model, **settings, **{"memory_budget": "1GiB"} if feature == "budget" else {})
    optimizers = [torch.optim.Adagrad(each.parameters(), eps=1e-3) for each in (model, expected)]
    running = torch.compile(model, backend="aot_eager") if feature == "compiled-whole" else model
    initialised(running)
    for each, optimizer in zip((running, expected), optimizers, strict=True):
        each(tokens()).backward()
        optimizer.step()
    assert_same(model, expected, 1e-5)
    torch.compiler.reset()


@pytest.mark.full
@pytest.mark.parametrize("feature", ["compiled", "compiled-whole", "budget"])
def test_it_combines_with_compiling_a_budget_and_an_optimizer_that_starts_with_state(ranks, feature):
    run(
        ranks, {"device": "emu" if feature == "budget" else "cpu", "ranks": 2, "stage": 3}, with_other_features, feature
    )


def of_transformers(settings):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=11, tie_word_embeddings=True, pad_token_id=0, **sizes)
    model, _ = zeroshard.shard(on_meta(transformers.LlamaForCausalLM, config), **settings)
    expected = on_meta(transformers.LlamaForCausalLM, config).to_empty(device=devices.current())
    expected.tie_weights()  # unsharded, `to_empty` has untied them
    initialised(expected)
    initialised(model, dist.get_rank())
    assert_same(model, expected)
    torch.testing.assert_close(model(tokens()[None]).logits, expected(tokens()[None]).logits)


@pytest.mark.full
@pytest.mark.parametrize("setup", [SETUPS[0], SETUPS[1]])
def test_a_model_of_transformers_initialises_itself(ranks, setup):
    run(ranks, setup, of_transformers)


def growth_while_initialising(layers):
    with device_growth() as device:
        model = on_meta(lambda: nn.Sequential(*(nn.Linear(512, 512) for _ in range(layers))))
        zeroshard.shard(model, stage=3, units=nn.Linear)
        for layer in model.to_empty(device=devices.current()):
            layer.reset_parameters()
        with torch.no_grad():
            assert model(torch.ones(512, device=devices.current())).isfinite().all()
    return device.peak


@pytest.mark.full
def test_each_further_layer_costs_a_rank_only_its_shard(ranks):
    few, many = (max(ranks(2, "emu").run(growth_while_initialising, layers)) for layers in (4, 20))
    assert many - few <= 16.2 * (4 * 512 * 513) / 2
