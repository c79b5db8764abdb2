"""Operations on a parameter at rest and on a gradient. Each gives the unsharded result, or is refused by name."""

import contextlib
import copy  # noqa: F401
import io
import pickle  # noqa: F401
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist  # noqa: F401
import torch.nn.functional as F  # noqa: F401
from torch import nn

import zeroshard
from tests import devices
from tests.reference import full

OFFLOAD = {"cpu_offloading": True}
SHAPE = (5, 7)
ROWS = torch.tensor([3, 0])
MASK = torch.arange(35).view(SHAPE) % 3 == 0


def like(t, *shape):
    """A plain operand, equal on all ranks."""
    return torch.linspace(0.5, 2, int(np.prod(shape or SHAPE)), dtype=t.dtype).view(shape or SHAPE).to(t.device)


def saved(t):
    file = io.BytesIO()
    torch.save(t, file)
    file.seek(0)
    return torch.load(file)


def ordinary(value):
    assert type(value) in (torch.Tensor, nn.Parameter)
    return value


def lines(text):
    return [line for row in text.strip().splitlines() for line in row.strip().split(" | ")]


# Each is run with `t` as the tensor and `u` as another of its kind and shape.
READS = lines("""
    t + 1 | 2 - t | t * u | t / like(t) | -t | t ** 2 | t @ u.T | t > 0 | t == u | t.abs().sqrt() | t % 0.25
    t.sum() | t.sum(0) | t.mean() | t.std() | t.var(1) | t.max() | t.min(1) | t.argmax() | t.median() | t.aminmax()
    t.norm() | t.norm(1) | t.norm(0) | t.norm(-1) | t.norm(3) | t.norm(float('inf')) | t.norm(-float('inf'))
    t.norm(dim=0) | t.norm(dim=(0, 1)) | t.norm(keepdim=True) | t.norm(dtype=torch.float64) | t[1:].norm()
    torch.linalg.vector_norm(t, keepdim=True) | torch.linalg.norm(t) | t.data.norm(2).item() | t.dist(u)
    torch.linalg.matrix_norm(t.float(), 2) | torch.linalg.svdvals(t.float()) | t.float().quantile(0.3)
    torch._foreach_norm([t, u]) | torch._foreach_norm([t, like(t)], 1) | torch._foreach_add([t, u], 1)
    torch._foreach_max([t, u]) | nn.utils.get_total_norm([t, u]) | nn.utils.parameters_to_vector([t, u])
    t.isnan().any() | t.isfinite().all() | t.count_nonzero() | t.nonzero() | t.unique() | t.float().histc(4)
    t.sort() | t.topk(2) | t.cumsum(0) | t.softmax(1) | t.tril() | t.flip(0) | t.roll(1) | t.repeat(2, 1) | t.trace()
    torch.cat([t, u]) | torch.stack([t, like(t)]) | torch.where(MASK, t, u) | torch.einsum('ij,kj', t, u)
    torch.equal(t, t) | torch.equal(t, u) | torch.allclose(t, u) | torch.testing.assert_close(t.detach(), t.clone())
    F.linear(like(t), t) | F.embedding(ROWS, t) | F.normalize(t) | F.mse_loss(t, u) | F.pad(t, (1, 1)) | F.dropout(t)
    like(t).copy_(t) | like(t).add_(t) | like(t).lerp_(t, 0.5) | torch.add(t.data, 1, out=like(t))
    t[0] | t[-1, 2] | t[:, ::2] | t[None, ..., 1] | t[ROWS] | t[MASK] | t[t > 0] | t[[0, 1], [2, 3]] | t[:0] | list(t)
    t.T | t.mT.contiguous() | t.view(-1) | t.view(7, 5).T[2] | t.reshape(7, 5) | t.T.reshape(-1) | t.flatten()
    t.unsqueeze(0).expand(2, 5, 7) | t.narrow(1, 2, 3) | t.diagonal() | t.unfold(1, 3, 2) | t.permute(1, 0).clone()
    t.split(2) | t.chunk(2, 1) | t.unbind() | t.tensor_split(3) | t.unsafe_split(2) | t.view_as(u) | t.real | t.conj()
    t.as_strided((2, 2), (1, 3), 4) | t[1].as_strided((2,), (2,)) | t.data.view(torch.uint8) | t.detach() | t.data
    t.clone() | t.contiguous() | t.cpu() | t.to('cpu', copy=True) | t.double() | t.half() | t.long() | t.bool()
    t.to(like(t)) | like(t).double().to(t) | t.type_as(ROWS) | t.to('meta').shape | t.to_sparse().to_dense() | t.type()
    t.tolist() | t[0].tolist() | t[0, 0].item() | float(t.data[1, 1]) | int(t.data[1, 1]) | bool(t[0, 0]) | 0.25 in t
    t.data.float().numpy() | t.float().numpy(force=True) | np.asarray(t.data.float()) | np.array(t.data.float()) + 1
    torch.tensor(t) | torch.as_tensor(t) | torch.asarray(t.data, copy=True) | t.new_tensor(u) | torch.Tensor(t.float())
    torch.tensor([t.data[0, 0], t.data[1, 1]]) | nn.Parameter(t.clone()) | nn.Parameter(t.data) + 1
    torch.zeros_like(t) | torch.ones_like(t.T).stride() | torch.full_like(t, 2) | torch.randn_like(t) | t.new(2).shape
    torch.empty_like(t).stride() | torch.zeros_like(t).stride() | t.new_zeros(2) | t.new_full((2,), 3) | t.is_pinned()
    t.shape | t.stride() | t.numel() | len(t) | t.dtype | t.device | t.nbytes | t.is_contiguous() | t.is_leaf
    t.is_same_size(u) | t.is_signed() | t.element_size() | t.T.stride() | t[2].storage_offset() | t.requires_grad
    repr(t.data) | str(t) | f'{t.data[0, 0]:.3f}' | f'{t.data}' | isinstance(t, nn.Parameter) | t in {t}
    ordinary(copy.deepcopy(t)) | copy.copy(t) | ordinary(pickle.loads(pickle.dumps(t))) | ordinary(saved(t))
    ordinary(saved({'a': t.data[1]})['a']) | ordinary(t.clone()) | type(saved(t)).__name__
""")

WRITES = lines("""
    t.add_(1) | t.mul_(like(t)) | t.sub_(u, alpha=2) | t.div_(like(t, 7)) | t.mul_(like(t, 5, 1)) | t.add_(t) | t.neg_()
    t.mul_(torch.tensor(0.5)) | t.mul_(like(t, 1)) | t.add_(like(t).double()) | t.mul_(MASK) | t.mul_(u[0, 0])
    t += 1 | t /= 2 | t.pow_(2) | t.abs_().sqrt_() | t.sign_() | t.round_(decimals=1) | t.nan_to_num_() | t.gt_(0)
    t.clamp_(-0.25, 0.25) | t.clamp_(min=u) | t.clip_(max=like(t) - 1) | t.clamp_min_(0) | F.relu(t, inplace=True)
    t.addcmul_(u, like(t), value=2) | t.addcdiv_(u, like(t)) | t.lerp_(u, 0.25) | t.lerp_(u, like(t) / 2)
    t.zero_() | t.fill_(2) | t.fill_(torch.tensor(3)) | t.copy_(u) | t.copy_(like(t, 7)) | t.copy_(like(t, 7, 5).T)
    t.copy_(MASK) | t.copy_(t.flip(0)) | t.copy_(like(t, 1, 5, 7)[0]) | t.add_(like(t).to_sparse()) | t.add_(u[0])
    t.masked_fill_(MASK, 2) | t.masked_fill_(t > 0, torch.tensor(1.0)) | t.masked_scatter_(MASK, like(t))
    t.normal_() | t.uniform_() | t.bernoulli_(0.5) | F.dropout(t, inplace=True) | t.add_(torch.randn_like(t))
    t.put_(ROWS, u[0, :2]) | t.tril_()
    t.cumsum_(0) | t.fill_diagonal_(2) | t.renorm_(2, 0, 0.5) | t.addmm_(like(t, 5, 5), u)
    t.index_fill_(0, ROWS, 2) | t.index_add_(0, ROWS, like(t, 2, 7)) | t.scatter_(1, ROWS[None], 2)
    t[0] = 1 | t[1, 2] = 3 | t[:, ::2] *= 2 | t[ROWS] = 0 | t[MASK] = 1 | t[t > 0] = 0 | t[0] = t[1] | t[:] = u
    t[...] = 2 | t[:0] = 1 | t.view(-1)[3:20].zero_() | t.T[1].add_(1) | t.diagonal().zero_() | t.flatten().mul_(2)
    t.reshape(7, 5).tril_() | t.T.reshape(-1).zero_() | t.contiguous().add_(1) | t.to(t.dtype).add_(1) | t.cpu().neg_()
    t.chunk(2)[1].zero_() | t.unsafe_split(2)[0].zero_() | [row.mul_(2) for row in t] | t.clone().zero_()
    t.data.mul_(2) | t.detach().add_(1) | t.data[1].data.zero_() | t.data = like(t) | t.data = t.data * 2 | t.data += 1
    t.data.view(torch.uint8).zero_() | t.as_strided((2, 2), (1, 3), 4).zero_() | nn.Parameter(t.data).data.mul_(2)
    torch.add(u, 1, out=t) | torch.mul(t, t, out=t) | torch.mm(like(t, 5, 5), u, out=t) | torch.sum(u, 0, out=t[0])
    torch.cat([u[2:], u[:2]], out=t) | torch.ones(SHAPE, out=t) | torch.randn(SHAPE, out=t.data)
    torch._foreach_mul_([t, u], 2) | torch._foreach_mul_([t, u], [2, 3]) | torch._foreach_mul_([t], torch.tensor(2.0))
    torch._foreach_add_([t, u], [like(t), like(t, 7)], alpha=2) | torch._foreach_add_([t, like(t)], 1)
    torch._foreach_zero_([t, u]) | torch._foreach_copy_([t], [u]) | torch._foreach_add_([t[0], u], 1)
    torch._foreach_addcmul_([t], [u], [u], torch.tensor([2.0])) | torch._foreach_add_([t, u], [u, t])
    nn.init.xavier_uniform_(t) | nn.init.kaiming_normal_(t) | nn.init.eye_(t) | nn.init.sparse_(t, 0.5)
    nn.init.trunc_normal_(t) | nn.init.zeros_(t) | t.dtype == torch.bfloat16 or nn.init.orthogonal_(t)
    nn.utils.vector_to_parameters(like(t, 70), [t, u])
    old = t.data; t.data = like(t); u.copy_(t); t.data = old | old = t.detach()[1]; t.data = like(t); u[0] = old
    t.data = t.data.flip(0) | torch._foreach_mul_([t], u[0, 0]) | torch._foreach_mul_([t, u], t[0, 0].clone())
    v = t[1]; t.add_(1); t[0] = v | c = t.clone(); t.zero_(); t.add_(c) | assert t.mul_(2) is t
    dist.broadcast(t.data, 0) | dist.all_reduce(t.data) | dist.all_reduce(t.data[1], async_op=True).wait()
""")

REFUSED = lines("""
    t.data_ptr() | t.share_memory_() | torch.from_dlpack(t.data) | t.data.apply_(abs)
    t.data.resize_(2) | t.data.t_() | t.data.unsqueeze_(0) | t.data.set_(like(t)) | like(t).set_(t)
    t.data = like(t, 3) | t.data = like(t).double() | torch.sum(u, 0, out=t) | t[0].data = like(t, 7)
    dist.reduce(t.data, 0) | dist.recv(t.data, 1 - min(dist.get_rank(), 1))
""")

MISTAKES = lines("""
    t.add_(like(t, 3)) | t.copy_(like(t, 2, 5, 7)) | t[9] | t.view(4) | t.mul_(1j) | t.masked_fill_(like(t), 0)
    t.item() | t.fill_(like(t)) | t.lerp_(like(t).double(), 0.5) | t[ROWS + 9] = 0 | torch._foreach_add_([t], [u, u])
""")

# Those of the lines above that are mistakes with a tensor on a device.
ONLY_ON_A_CPU = lines("""
    t.data.float().numpy() | np.asarray(t.data.float()) | np.array(t.data.float()) + 1
""")

# And those that the emulated accelerator cannot run, even on a plain tensor.
NOT_EMULATED = lines("t.to_sparse().to_dense() | t.add_(like(t).to_sparse()) | torch.from_dlpack(t.data)")


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.Parameter(torch.randn(3))  # so that the others start in the middle of a rank's range
        self.first = nn.Parameter(torch.randn(SHAPE))
        self.second = nn.Parameter(torch.randn(SHAPE))

    def forward(self):
        return self.before.sum() + (self.first * self.second).sum()


def snapshot(value):
    if isinstance(value, np.ndarray):
        return torch.tensor(value.tolist())
    if isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    return [snapshot(item) for item in value] if isinstance(value, list | tuple) else value


def outcome(line, t, u, mode):
    """What the line gives, and what it leaves in the two tensors."""
    torch.manual_seed(1)
    with mode(), warnings.catch_warnings(action="ignore"):
        names = {**globals(), "t": t, "u": u, "ROWS": ROWS.to(t.device), "MASK": MASK.to(t.device)}
        result = eval(line, names) if line in READS else exec(line, names)
        if line not in READS:
            t.mul_(1)  # a write that reached only a gathered copy is lost here
        return snapshot([result, t, u])


def assert_same(actual, expected, tolerance):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        assert actual == expected, f"{actual} is not {expected}"


def sweep(what, mode, settings):
    torch.manual_seed(0)
    model, _ = zeroshard.shard(Pair(), **settings)
    model().backward()
    tensors = [p if what == "parameter" else p.grad for p in (model.first, model.second)]
    start = [each.to(devices.current()) for each in snapshot(tensors)]
    tolerance = 2e-2 if start[0].dtype == torch.bfloat16 else 1e-5
    name = r"first(\.grad)? is sharded"
    failures = []
    mistakes = MISTAKES + ONLY_ON_A_CPU * (not start[0].is_cpu)

    def fresh():
        return [nn.Parameter(each.clone()) if what == "parameter" else each.clone() for each in start]

    for line in READS + (WRITES + REFUSED + MISTAKES) * (mode is not contextlib.nullcontext):
        if line in NOT_EMULATED and not start[0].is_cpu:
            continue
        try:
            if line in REFUSED:
                with pytest.raises(zeroshard.UnsupportedError, match=name):
                    outcome(line, *tensors, mode)
            elif line in mistakes:
                with pytest.raises((RuntimeError, IndexError, TypeError)):
                    outcome(line, *fresh(), mode)
                with pytest.raises((RuntimeError, IndexError, TypeError)):
                    outcome(line, *tensors, mode)
            else:
                assert_same(outcome(line, *tensors, mode), outcome(line, *fresh(), mode), tolerance)
            if line in REFUSED + mistakes:
                assert_same(snapshot(tensors), snapshot(start), 0)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{line}   {type(error).__name__}: {str(error)[:200]!r}")
        if line not in READS:
            with torch.no_grad():
                torch._foreach_copy_(tensors, start)
    return failures


@pytest.mark.parametrize(
    ("what", "mode", "size", "settings"),
    [
        ("parameter", contextlib.nullcontext, 2, {"stage": 3, "transport": "network"}),
        full("parameter", torch.no_grad, 3, {"stage": 3, "transport": "network"}),
        full("parameter", torch.inference_mode, 2, {"stage": 3, "transport": "shared_memory"}),
        full("parameter", torch.no_grad, 2, {"stage": 3, "transport": "shared_memory", "precision": "bf16"}),
        full("gradient", torch.no_grad, 2, {"stage": 1, "transport": "shared_memory"}),
        ("gradient", torch.inference_mode, 2, {"stage": 2, "transport": "network"}),
        full("gradient", torch.enable_grad, 2, {"stage": 3, "precision": "bf16", "reduce_dtype": "fp32"}),
        ("parameter", torch.no_grad, 2, {"stage": 3, "device": "emu"}),
        full("parameter", torch.no_grad, 2, {"stage": 3, "device": "emu", "precision": "bf16", "memory": OFFLOAD}),
        full("gradient", torch.inference_mode, 2, {"stage": 1, "device": "emu"}),
        full("gradient", torch.no_grad, 2, {"stage": 2, "device": "emu", "memory": OFFLOAD}),
    ],
)
def test_each_operation_is_right_or_refused_by_name(ranks, what, mode, size, settings):
    pool = ranks(size, settings.get("device", "cpu"))
    failures = [failure for own in pool.run(sweep, what, mode, settings) for failure in own]
    assert not failures, "\n".join(dict.fromkeys(failures))
