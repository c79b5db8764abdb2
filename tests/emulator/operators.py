"""Operators that PyTorch expects of an accelerator, and that the CPU has no kernel for."""

import warnings

import torch

_library = torch.library.Library("aten", "IMPL")


def install():
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, "PrivateUse1")
    _library.impl("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward, "PrivateUse1")
    _library.impl("_thnn_fused_gru_cell", _gru_cell, "PrivateUse1")
    _library.impl("_thnn_fused_gru_cell_backward", _gru_cell_backward, "PrivateUse1")
    _library.impl("silu_backward", _silu_backward, "PrivateUse1")
    _library.impl("_scaled_dot_product_efficient_attention", _attention, "PrivateUse1")
    _library.impl("_scaled_dot_product_efficient_attention_backward", _attention_backward, "PrivateUse1")
    with warnings.catch_warnings(action="ignore"):  # it takes the place of the CPU's kernel
        _library.impl("histc", _histc, "PrivateUse1")


def _histc(values, bins=100, min=0, max=0):
    """CUDA's takes integers, and mixtures of experts count their tokens with it."""
    wide = values if values.is_floating_point() else values.double()
    return torch.histc(wide, bins, min, max, out=wide.new_empty(bins)).to(values.dtype)


def _silu_backward(grad, x):
    """CUDA's is one kernel. PyTorch's formula for other devices takes several temporaries."""
    return torch.ops.aten.silu_backward.grad_input(grad, x, grad_input=grad.new_empty(0))


def _attention(query, key, value, attn_bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    """CUDA's memory-efficient kernel. It pads the logarithms of its sums to a multiple of 32 queries."""
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, sums = fused(query, key, value, dropout_p, is_causal, attn_mask=attn_bias, scale=scale)
    seed, offset = torch.zeros(2, dtype=torch.long)
    return output, torch.nn.functional.pad(sums, (0, -sums.size(-1) % 32)), seed, offset


def _attention_backward(
    grad, query, key, value, attn_bias, out, sums, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None
):
    fused, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward, sums[..., : query.size(-2)]
    return *fused(grad, query, key, value, out, sums, dropout_p, is_causal, attn_mask=attn_bias, scale=scale), None


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    enter, forget, candidate, leave = enter.sigmoid(), forget.sigmoid(), candidate.tanh(), leave.sigmoid()
    new_cell = forget * cell + enter * candidate
    return leave * new_cell.tanh(), new_cell, torch.cat([enter, forget, candidate, leave], 1)


def _lstm_cell_backward(hidden_grad, cell_grad, cell, new_cell, saved, has_bias):
    enter, forget, candidate, leave = saved.chunk(4, 1)
    hidden_grad, cell_grad = (torch.zeros_like(cell) if grad is None else grad for grad in (hidden_grad, cell_grad))
    squashed = new_cell.tanh()
    cell_grad = cell_grad + hidden_grad * leave * (1 - squashed**2)
    parts = [
        cell_grad * candidate * enter * (1 - enter),
        cell_grad * cell * forget * (1 - forget),
        cell_grad * enter * (1 - candidate**2),
        hidden_grad * squashed * leave * (1 - leave),
    ]
    gates_grad = torch.cat(parts, 1)
    return gates_grad, cell_grad * forget, gates_grad.sum(0) if has_bias else None


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, hidden, hidden_new], 1)


def _gru_cell_backward(grad, saved, has_bias):
    reset, update, new, hidden, hidden_new = saved.chunk(5, 1)
    update_grad = grad * (hidden - new) * update * (1 - update)
    new_grad = grad * (1 - update) * (1 - new**2)
    reset_grad = new_grad * hidden_new * reset * (1 - reset)
    input_grad = torch.cat([reset_grad, update_grad, new_grad], 1)
    hidden_grad = torch.cat([reset_grad, update_grad, new_grad * reset], 1)
    bias_grads = (input_grad.sum(0), hidden_grad.sum(0)) if has_bias else (None, None)
    return input_grad, hidden_grad, grad * update, *bias_grads
