"""The Python loop that `nj.torch.scan` must agree with."""

import copy

import jax
import torch

import nerv_jax as nj


def python_loop(cell, carry, xs):
    ys = []
    for step in range(len(jax.tree.leaves(xs)[0])):
        carry, y = cell(carry, jax.tree.map(lambda x, step=step: x[step].clone(), xs))
        ys.append(jax.tree.map(torch.clone, y))
    return carry, jax.tree.map(lambda *own: torch.stack(own), *ys)


def drawn(seed, *shape, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return values.requires_grad_()


def results(scan, cell, carry, xs, others=()):
    """The loop's results, and the gradients of a fixed function of them."""
    given = [*jax.tree.leaves([carry, xs]), *others, *getattr(cell, "parameters", list)()]
    found = scan(cell, jax.tree.map(torch.clone, carry), xs)
    total = sum((y + 1).sin().sum() for y in jax.tree.leaves(found) if y.requires_grad)
    wanted = [x for x in given if x.requires_grad]
    return found, torch.autograd.grad(total, wanted, materialize_grads=True, retain_graph=True)


def assert_twins(cell, carry, xs, others=(), tolerance=2e-4):
    twin = copy.deepcopy(cell)  # of a module, with buffers of its own
    ours = results(nj.torch.scan, cell, carry, xs, others)
    plain = results(python_loop, twin, carry, xs, others)
    assert jax.tree.structure(ours) == jax.tree.structure(plain)
    buffers = [list(getattr(own, "buffers", list)()) for own in (cell, twin)]
    pairs = (jax.tree.leaves(own) for own in zip((ours, plain), buffers, strict=True))
    torch.testing.assert_close(*pairs, rtol=tolerance, atol=tolerance)
