"""Imitations of Liger's kernels, which write to their operands where torch cannot see it."""

import ctypes

import numpy
import torch


def raw(tensor, pointer_of=lambda tensor: tensor.data_ptr()):
    """Returns an array on the tensor's memory, through which NumPy imitates a raw kernel."""
    address = ctypes.cast(pointer_of(tensor), ctypes.POINTER(ctypes.c_float))
    return numpy.ctypeslib.as_array(address, tuple(tensor.shape))


class Rotation(torch.autograd.Function):
    """Overwrites its input in forward and its gradient in backward, as Liger's RoPE does."""

    @staticmethod
    def forward(ctx, x):
        raw(x)[:] *= 1.5
        return x

    @staticmethod
    def backward(ctx, grad):
        raw(grad := grad.contiguous())[:] *= 1.5
        return grad


class Gate(torch.autograd.Function):
    """Writes its gradients over the tensors that it has saved, as Liger's SwiGLU does."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        raw(result := torch.empty_like(a))[:] = numpy.tanh(raw(a)) * raw(b)
        return result

    @staticmethod
    def backward(ctx, grad):
        (a, b), grad = ctx.saved_tensors, grad.contiguous()
        gate = numpy.tanh(raw(a))
        raw(a)[:], raw(b)[:] = raw(grad) * raw(b) * (1 - gate**2), raw(grad) * gate
        return a, b


class Norm(torch.autograd.Function):
    """Writes its input's gradient over its output's, as Liger's RMSNorm does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        raw(result := torch.empty_like(x))[:] = raw(x) / numpy.sqrt(1 + raw(x) ** 2)
        return result

    @staticmethod
    def backward(ctx, grad):
        raw(grad := grad.contiguous())[:] /= (1 + raw(ctx.saved_tensors[0]) ** 2) ** 1.5
        return grad
