"""The operations that a GPU has and a CPU has not, or has in another form. Each refuses what the real one refuses."""

import itertools

import torch
from kit.card.attach import number

aten = torch.ops.aten


def add_cuda(capability):
    # CUDA's takes integers.
    torch.histc = lambda x, *more, real=torch.histc, **named: real(x.float(), *more, **named).to(x.dtype)
    _attention(capability)
    _attention_over_rows(capability)
    _widening_softmax()
    _rms_norm()


def add_mps():
    """Attention is by plain products there, as it is in training on a Mac."""

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=value.dtype).masked_fill_(~attn_mask, -torch.inf)
        query, key, options = query.to(value.dtype), key.to(value.dtype), {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]

    torch.nn.functional.scaled_dot_product_attention = attend


def _rms_norm():
    def forward(x, shape, weight, epsilon):
        assert x.dtype == weight.dtype
        if number("dry").value:
            return torch.empty_like(x), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        inverse = x.float().square().mean(-1, keepdim=True).add(epsilon).rsqrt()
        return (x * inverse * weight).to(x.dtype), inverse

    def backward(grad, x, shape, inverse, weight, wanted):
        assert list(wanted) == [True, False]
        if number("dry").value:
            return torch.empty_like(x), None
        scaled = grad.float() * weight
        return ((scaled - x * (scaled * x).mean(-1, keepdim=True) * inverse.square()) * inverse).to(x.dtype), None

    torch.library.impl("aten::_fused_rms_norm", "cuda", forward)
    torch.library.impl("aten::_fused_rms_norm_backward", "cuda", backward)


def _attention_over_rows(capability):
    """With the checks of attention.cu and flash_api.cpp. Tensors are by token, head and width."""

    def rows(offsets, longest, *tensors):
        assert offsets.dtype == torch.int32 and offsets.is_cuda and offsets[-1] == len(tensors[0])
        bounds = list(itertools.pairwise(offsets.tolist()))
        assert longest == max(end - start for start, end in bounds)
        return [[each[None, start:end].transpose(1, 2) for each in tensors] for start, end in bounds]

    def joined(parts):
        found = [each[0].transpose(0, 1) for each in parts]
        return (torch.cat(found) if len(found) > 1 else found[0]).contiguous()

    def forward(q, k, v, offsets, longest, scale):
        assert q.dtype == k.dtype == v.dtype and q.shape[-1] % 8 == 0 and {each.stride(-1) for each in (q, k, v)} == {1}
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return map(
            joined, zip(*(fused(*row, 0.0, True, scale=scale) for row in rows(offsets, longest, q, k, v)), strict=True)
        )

    def backward(grad, q, k, v, out, sums, offsets, longest, scale):
        fused = aten._scaled_dot_product_flash_attention_for_cpu_backward
        found = (fused(*row, 0.0, True, scale=scale) for row in rows(offsets, longest, grad, q, k, v, out, sums))
        return tuple(map(joined, zip(*found, strict=True)))

    def flash(q, k, v, offsets, same, longest, _, dropout, causal, debug, scale=None, **__):
        assert capability >= (8, 0) and q.dtype != torch.float32 and q.shape[-1] <= 256 and causal and not dropout
        return *forward(q, k, v, offsets, longest, scale), q.new_empty(2), q.new_empty(0), q.new_empty(0)

    def flash_back(grad, q, k, v, out, sums, offsets, same, longest, *_, scale=None, **__):
        return backward(grad, q, k, v, out, sums, offsets, longest, scale)

    def efficient(q, k, v, bias, offsets, same, longest, _, dropout, mask_type, keeps_sums=False, scale=None, **__):
        assert len(q) == 1 and q.shape[2] == k.shape[2] and mask_type == 1 and bias is None and not dropout
        assert capability >= (8, 0) or q.dtype != torch.bfloat16
        out, sums = forward(q[0], k[0], v[0], offsets, longest, scale)
        return out[None], sums if keeps_sums else sums[:0], torch.empty(()), torch.empty(()), longest, longest

    def efficient_back(grad, q, k, v, bias, out, offsets, same, longest, _, sums, *__, scale=None, **___):
        found = backward(grad[0], q[0], k[0], v[0], out[0], sums, offsets, longest, scale)
        return *(each[None] for each in found), None

    for name, ahead, back in (("flash", flash, flash_back), ("efficient", efficient, efficient_back)):
        torch.library.impl(f"aten::_{name}_attention_forward", "cuda", ahead)
        torch.library.impl(f"aten::_{name}_attention_backward", "cuda", back)


def _widening_softmax():
    """Only CUDA's takes fp16 and gives float32."""
    for name in ("_softmax", "_log_softmax"):
        ahead, back = getattr(torch.ops.aten, name).out, getattr(torch.ops.aten, f"{name}_backward_data").out

        def forward(x, dim, widens, ahead=ahead):
            x = x.to(torch.float32 if widens else x.dtype, memory_format=torch.contiguous_format, copy=True)
            return ahead(x, dim, False, out=x) if number("dry").value else ahead(x, dim, False, out=torch.empty_like(x))

        def backward(grad, y, dim, dtype, back=back):
            out = y.new_empty(y.shape)
            return back(grad, y, dim, y.dtype, **{back._schema.arguments[-1].name: out}).to(dtype)

        torch.library.impl(f"aten::{name}", "cuda", forward)
        torch.library.impl(f"aten::{name}_backward_data", "cuda", backward)


def _attention(capability):
    """Fused where CUDA would fuse it (sdp_utils.cpp), and by plain products otherwise, with their memory."""
    plain = torch.nn.functional.scaled_dot_product_attention

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        if query.is_cuda and torch.is_autocast_enabled("cuda"):
            query, key, value = (each.to(torch.get_autocast_dtype("cuda")) for each in (query, key, value))
        grouped, new = query.shape[1] != key.shape[1], capability >= (8, 0)
        flash = new and attn_mask is None and query.dtype != torch.float32 and query.shape[-1] <= 256
        efficient = not grouped and (new or query.dtype != torch.bfloat16)
        if not (query.is_cuda and (flash or efficient)) or dropout_p or value.shape[-1] != query.shape[-1]:
            return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if attn_mask is not None:
            added = torch.zeros_like(attn_mask, dtype=query.dtype)
            attn_mask = (
                added.masked_fill_(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask.to(added)
            )
        query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]

    torch.nn.functional.scaled_dot_product_attention = attend
