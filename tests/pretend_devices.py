"""Accelerators played by the CPU, to see what is sent to one, and when."""

import contextlib
import weakref

import torch


class Stream:
    def __init__(self, device):
        self.record_event, self.wait_event = object, lambda event: None


def pretend(monkeypatch, kind):
    """Tensors sent to this kind of device become copies on the CPU. Returns those alive, and the dtypes of all."""
    alive, dtypes, plain_to = weakref.WeakValueDictionary(), [], torch.Tensor.to

    def to(tensor, *args, **kwargs):
        target, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if target is None or target.type != kind:
            return plain_to(tensor, *args, **kwargs)
        if id(tensor) in alive:
            return plain_to(tensor, dtype or tensor.dtype)
        dtypes.append(tensor.dtype)
        sent = plain_to(tensor, dtype or tensor.dtype, copy=True)
        alive[id(sent)] = sent
        return sent

    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(getattr(torch, kind), "device_count", lambda: 1)
    if kind == "cuda":
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "current_stream", Stream)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    return alive, dtypes
