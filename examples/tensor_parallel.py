"""Tensor parallelism by heads: each rank runs its own heads of a layer, and one all-reduce joins them.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py

Heads share nothing between the input and the output projection, so a rank's part is itself a `GatedDeltaLayer`, with a
cache of its own. It uses NCCL where every rank has a GPU, and otherwise gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist

import flashdelta as fd


def shard(layer, rank, ranks):
    """This rank's heads of a GDN layer. Value heads follow their key head."""
    if layer.key_heads % ranks:
        raise ValueError(f"{ranks} ranks cannot share {layer.key_heads} key heads")
    part = fd.GatedDeltaLayer(
        layer.hidden_size,
        key_heads=layer.key_heads // ranks,
        value_heads=layer.value_heads // ranks,
        key_dim=layer.key_dim,
        value_dim=layer.value_dim,
        device=layer.conv_weight.device,
        dtype=layer.conv_weight.dtype,
    )

    def own(tensor, *blocks):
        """Each block of rows is in head order."""
        return torch.cat([block.chunk(ranks)[rank] for block in tensor.split(blocks)])

    heads = layer.value_heads
    keys, values = layer.key_heads * layer.key_dim, heads * layer.value_dim
    weights = {
        "in_proj.weight": own(layer.in_proj.weight, keys, keys, values, values, heads, heads),
        "conv_weight": own(layer.conv_weight, keys, keys, values),
        "A_log": own(layer.A_log, heads),
        "dt_bias": own(layer.dt_bias, heads),
        "norm_weight": layer.norm_weight,
        "out_proj.weight": own(layer.out_proj.weight.T, values).T,
    }
    part.load_state_dict(weights)
    return part


def serve(layer, prompts, tokens):
    """A prefill, then a decode for each later token."""
    cache = layer.new_cache(len(prompts))
    yield layer.prefill(prompts, cache)
    for token in tokens:
        yield layer.decode(token, cache)


def compare(device):
    """The worst relative difference between the sharded layer's outputs and the whole one's."""
    torch.manual_seed(0)  # every rank draws the same layer and inputs
    layer = fd.GatedDeltaLayer(128, key_heads=4, value_heads=8, key_dim=32, value_dim=32).to(device)
    inputs = torch.randn(2, 40, 128).to(device), torch.randn(4, 2, 128).to(device)
    part, errors = shard(layer, dist.get_rank(), dist.get_world_size()), []
    for whole, partial in zip(serve(layer, *inputs), serve(part, *inputs), strict=True):
        dist.all_reduce(partial)
        errors.append((partial - whole).norm() / whole.norm())
    return torch.stack(errors).max().item()


def main():
    has_cards = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_cards:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_cards else "gloo")
    error = compare("cuda" if has_cards else "cpu")
    assert error < 1e-4, f"the sharded layer differs from the whole one by {error:.1e}"
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks match the whole layer to {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
